// The part of <omp.h> that kernels use, for Clang (which often comes without one) and for builds without OpenMP.
#pragma once

#ifdef _OPENMP
extern "C" {
__attribute__((visibility("default"))) int omp_get_thread_num();
__attribute__((visibility("default"))) int omp_get_num_threads();
__attribute__((visibility("default"))) int omp_get_num_procs();
__attribute__((visibility("default"))) int omp_get_proc_bind();
}
#else
inline int omp_get_thread_num() { return 0; }
inline int omp_get_num_threads() { return 1; }
#endif
