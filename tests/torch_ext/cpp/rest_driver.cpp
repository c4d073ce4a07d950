// Plays a thread that calls every millisecond, and prints how many of its calls went to the helpers.
#include <stdio.h>

#include "threads/rest.h"

using kiln::millisecond;

// Arguments: the calls, those of them from one stall to the next, and the share of a core that ATen's work and spinning
// take on a thread of the pool, in percent.
int main(int, char** arguments) {
  const int calls = atoi(arguments[1]), stall_period = atoi(arguments[2]), aten_share = atoi(arguments[3]);
  kiln::Rest rest;
  int64_t used = 0, spins_until = 0, helped = 0;
  for (int call = 0; call < calls; ++call) {
    const int64_t now = (10'000 + call) * millisecond;
    if (rest.goes_on(now, [&] { return used; })) {
      ++helped;
    } else {
      spins_until = now + 30 * millisecond;
      if (call % stall_period == 0) rest.after_stall(now);
    }
    used += now < spins_until ? millisecond : millisecond * aten_share / 100;
  }
  printf("%d", int(helped));
}
