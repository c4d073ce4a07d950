// The barrier between two kernels. Waits are mostly microseconds long, so threads spin first.
//
// GNU OpenMP's own stops spinning once the process has more pooled threads than cores, as it has when two Python threads
// have run parallel code. A step of a language model then spends a sixth of its time waking threads.
#pragma once
#include <sched.h>
#include <time.h>

namespace kiln {

class Barrier {
 public:
  void wait(int threads) {
    const int round = __atomic_load_n(&rounds, __ATOMIC_RELAXED);
    if (__atomic_add_fetch(&arrived, 1, __ATOMIC_ACQ_REL) == threads) {
      __atomic_store_n(&arrived, 0, __ATOMIC_RELAXED);
      return __atomic_store_n(&rounds, round + 1, __ATOMIC_RELEASE);
    }
    for (long tries = 0; __atomic_load_n(&rounds, __ATOMIC_ACQUIRE) == round; ++tries) pause(tries);
  }

 private:
  // A late thread may be waiting for this very core. After a millisecond or so, it is in a long kernel of its own.
  static void pause(long tries) {
    constexpr long spins = 1024, yields = 4096;
    constexpr timespec nap = {0, 50000};
    if (tries >= spins + yields) {
      nanosleep(&nap, nullptr);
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

  alignas(64) int arrived = 0;
  int rounds = 0;
};

}  // namespace kiln
