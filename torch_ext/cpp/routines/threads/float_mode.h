// Whether denormals are flushed, and how results round. `torch.set_flush_denormal` sets that for one thread alone.
#pragma once
#include <stdint.h>

namespace kiln {

#if defined(__x86_64__)
inline uint64_t float_mode() { return __builtin_ia32_stmxcsr() & ~0x3f; }  // Those bits only record exceptions.
inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
inline uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
inline uint64_t float_mode() { return 0; }
inline void set_float_mode(uint64_t) {}
#endif

}  // namespace kiln
