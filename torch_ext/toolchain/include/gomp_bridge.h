// Clang lowers OpenMP pragmas to calls into LLVM's runtime, but on Linux torch's threads belong to GCC's.
// This maps the former onto the latter for `parallel` (with `num_threads`) and `barrier`.
// Any other construct leaves an undefined symbol, and the library is refused when it is loaded.
#pragma once
#include <stdarg.h>

extern "C" {
__attribute__((visibility("default"))) void GOMP_parallel(void (*)(void*), void*, unsigned threads, unsigned flags);
__attribute__((visibility("default"))) void GOMP_barrier();
}

namespace kiln::gomp_bridge {

constexpr int max_captures = 16;

// The region's body takes one pointer-sized argument for each captured variable, and ignores any surplus.
using Body = void (*)(int*, int*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                      void*, void*, void*, void*);

struct Region {
  Body body;
  void* captures[max_captures];
};

static thread_local unsigned requested_threads;  // 0 asks for the runtime's default.

static void enter(void* data) {
  const Region& region = *static_cast<Region*>(data);
  void* const* c = region.captures;
  int unused = 0;
  region.body(&unused, &unused, c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9], c[10], c[11], c[12], c[13],
              c[14], c[15]);
}

}  // namespace kiln::gomp_bridge

// Clang declares these itself, with types that C++ cannot name, so they are defined apart and aliased in assembly.
#define KILN_BRIDGE(result, name, parameters)                                                 \
  asm(".globl __kmpc_" #name "\n.hidden __kmpc_" #name "\n.set __kmpc_" #name ", kiln_" #name); \
  extern "C" __attribute__((used)) result kiln_##name parameters

KILN_BRIDGE(int, global_thread_num, (void*)) { return 0; }

KILN_BRIDGE(void, push_num_threads, (void*, int, int threads)) { kiln::gomp_bridge::requested_threads = threads; }

KILN_BRIDGE(void, barrier, (void*, int)) { GOMP_barrier(); }

KILN_BRIDGE(void, fork_call, (void*, int count, kiln::gomp_bridge::Body body, ...)) {
  using namespace kiln::gomp_bridge;
  if (count > max_captures) __builtin_trap();
  Region region = {body, {}};
  va_list captures;
  va_start(captures, body);
  for (int i = 0; i < count; ++i) region.captures[i] = va_arg(captures, void*);
  va_end(captures);
  unsigned threads = requested_threads;
  requested_threads = 0;
  GOMP_parallel(enter, &region, threads, 0);
}

#undef KILN_BRIDGE
