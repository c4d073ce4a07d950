// Memory that stays with its thread, so that it is neither allocated nor faulted in on each call.
#pragma once
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

namespace kiln {

// The first address from `memory` on that suits a T.
template <class T, uintptr_t Alignment = alignof(T)>
T* aligned(void* memory) {
  return reinterpret_cast<T*>((uintptr_t(memory) + Alignment - 1) & ~(Alignment - 1));
}

class Memory {
 public:
  // Aligned to a cache line, or null. Growing loses what it held.
  void* at_least(size_t bytes) {
    if (!block || bytes > size) {
      free(block);
      block = malloc((size = bytes) + 64);
    }
    return aligned<char, 64>(block);
  }

  void release() { free(block); }

 private:
  void* block;
  size_t size;
};

struct ThreadMemory {
  Memory scratch, shared;  // All threads use the second, in the calls that this one makes.

  // Null when there is no memory even for this.
  static ThreadMemory* own() {
    void* found = pthread_getspecific(key);
    if (!found) pthread_setspecific(key, found = calloc(1, sizeof(ThreadMemory)));
    return static_cast<ThreadMemory*>(found);
  }

 private:
  static void destroy(void* memory) {
    static_cast<ThreadMemory*>(memory)->scratch.release();
    static_cast<ThreadMemory*>(memory)->shared.release();
    free(memory);
  }

  static inline const pthread_key_t key = [] {
    pthread_key_t created;
    return pthread_key_create(&created, destroy), created;
  }();
};

}  // namespace kiln
