// The threads that run one native call, as each kernel sees them.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define KILN_EXPORT extern "C" __attribute__((visibility("default")))

namespace kiln {

struct Range {
  int64_t begin, end;
};

// Every thread of the team enters each kernel with the same arguments and its own Team.
// A small kernel gets a team of one. The caller puts barriers between kernels that depend on each other;
// independent kernels follow one another without one, so a thread may be a kernel ahead of the rest.
struct Team {
  int rank, size;
  void* state;  // The runner's.
  void (*wait)(const Team&);
  void* (*reserve)(const Team&, size_t bytes);
  void (*report)(const Team&, int fault);
  void** posts;  // A slot for each rank, in which it can show the others something between two barriers.

  void barrier() const {
    if (size > 1) wait(*this);
  }

  // This thread's own memory, 64-byte aligned, valid until the kernel returns or asks again.
  // Null when there is none to be had; the fault is then already reported.
  void* scratch(size_t bytes) const { return reserve(*this, bytes); }

  // The call raises in Python once this kernel has ended.
  void fail(int fault) const { report(*this, fault); }

  // This thread's part of `count` equal items.
  Range share(int64_t count) const { return {count * rank / size, count * (rank + 1) / size}; }
};

using Kernel = void (*)(const Team&, const int64_t* arguments);

}  // namespace kiln
