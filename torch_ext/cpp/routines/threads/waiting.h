// How a thread waits, and how it shares its core with other processes.
#pragma once
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

namespace kiln {

constexpr int64_t millisecond = 1'000'000;

inline int64_t nanoseconds(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time = {};  // The clock of a thread that has ended gives this.
  clock_gettime(clock, &time);
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

inline void nap() {
  constexpr timespec length = {0, 50'000};
  nanosleep(&length, nullptr);
}

static const char* const wait_policy = getenv("OMP_WAIT_POLICY");
static const bool is_passive = wait_policy && strcasecmp(wait_policy, "passive") == 0;
static const long spins = is_passive ? 0 : 1024, yields = is_passive ? 16 : 4096;

// Most waits are microseconds long. In a longer one, the thread that is late may need this very core.
inline void pause(long tries) {
  if (tries >= spins + yields) {
    nap();
  } else if (tries >= spins) {
    sched_yield();
  } else {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

// A thread that the system pauses in the middle of a task holds up all others, for a whole time slice. So between two
// tasks, it offers its core before the system would take it.
class Turn {
 public:
  bool is_over(int64_t work) {
    if ((untimed_work += work) < work_between_clocks) return false;
    const int64_t now = nanoseconds();
    untimed_work = 0, start = start ? start : now;
    return now - start > millisecond;
  }

  void pass() { sched_yield(), start = nanoseconds(); }

 private:
  static constexpr int64_t work_between_clocks = 500'000;
  int64_t untimed_work = 0, start = 0;
};

}  // namespace kiln
