// When a calling thread leaves OpenMP's pool alone, and runs its calls with our helpers.
//
// A pool that has kept a call waiting gets a rest, which is the longer the sooner it stalls again. But a pool that ATen
// uses between our calls, as an optimizer does, spins on the cores that the helpers need. Such a pool gets no rest.
#pragma once
#include "waiting.h"

namespace kiln {

class Rest {
 public:
  void after_stall(int64_t now) {
    if (now < needed_until) return;
    length = now - until >= length ? shortest : 2 * length < longest ? 2 * length : longest;
    until = now + length, sampled_at = now, last_used = unknown;
  }

  // `used()` gives the processor time that one of the pool's threads has had so far.
  template <class Clock>
  bool goes_on(int64_t now, Clock used) {
    if (now < until && now - sampled_at > period) {
      const int64_t total = used();
      if (last_used != unknown && total - last_used > (now - sampled_at) / 4) until = 0, needed_until = now + longest;
      sampled_at = now, last_used = total;
    }
    return now < until;
  }

 private:
  static constexpr int64_t shortest = 250 * millisecond, longest = 4000 * millisecond;
  static constexpr int64_t period = 50 * millisecond;
  static constexpr int64_t unknown = -1;  // In a rest's first period, the pool still spins from our own call.
  int64_t length = 0, until = 0, needed_until = 0, sampled_at = 0, last_used = unknown;
};

}  // namespace kiln
