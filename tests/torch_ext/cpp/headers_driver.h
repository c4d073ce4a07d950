// The program that test_headers.py talks to. It is a process of its own so that it can run under an emulator,
// and so that touching a guard page fails one test.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernel.h"

using namespace kiln;

#ifndef LOOP_BYTES
#define LOOP_BYTES vector_bytes
#endif

// Reads `count` elements of each operand, one operand after the other, and writes the results.
using Case = void (*)(const char* operands, int64_t count);

template <int N, class S> auto load_lanes(const char* p, int64_t i) {
  if constexpr (N == 1) return load((const S*)p + i);
  else return load<N>((const S*)p + i);
}

template <int N, class Out, class A, class B, class C, class Function>
void apply(Function function, const char* a, int64_t count, Out* results) {
  const char *b = a + count * sizeof(A), *c = b + count * sizeof(B);
  for (int64_t i = 0; i < count; i += N)
    store(results + i, function(load_lanes<N, A>(a, i), load_lanes<N, B>(b, i), load_lanes<N, C>(c, i)));
}

// Three rows of results: from scalars, from the vectors of a loop that holds a 64-bit value, and from the widest.
template <class Out, class A, class B, class C, class Function>
void elementwise(const char* operands, int64_t count, Function function) {
  constexpr bool wide = sizeof(Out) == 8 || sizeof(A) == 8 || sizeof(B) == 8;
  Out* results = (Out*)malloc(3 * count * sizeof(Out));
  apply<1, Out, A, B, C>(function, operands, count, results);
  apply<LOOP_BYTES / 8, Out, A, B, C>(function, operands, count, results + count);
  if constexpr (wide) __builtin_memcpy(results + 2 * count, results + count, count * sizeof(Out));
  else apply<LOOP_BYTES / 4, Out, A, B, C>(function, operands, count, results + 2 * count);
  fwrite(results, sizeof(Out), 3 * count, stdout);
  free(results);
}

// uniform() at each counter and the following lanes: a row from scalars and a row from vectors.
inline void draws(const char* operands, int64_t count) {
  const int64_t *seeds = (const int64_t*)operands, *counters = seeds + count;
  for (int vectors = 0; vectors < 2; ++vectors)
    for (int64_t i = 0; i < count; ++i) {
      constexpr int n = LOOP_BYTES / 4;
      float row[16];
      for (int lane = 0; lane < 16; lane += vectors ? n : 1)
        if (vectors) store(row + lane, uniform<n>(seeds[i], counters[i] + lane));
        else row[lane] = uniform(seeds[i], counters[i] + lane);
      fwrite(row, sizeof row, 1, stdout);
    }
}

#define CHECK(condition)                                                               \
  if (!(condition)) {                                                                  \
    fprintf(stderr, "line %d of %s: %s\n", __LINE__, __PRETTY_FUNCTION__, #condition); \
    exit(1);                                                                           \
  }

// One page between two that fault.
struct GuardedPage {
  char *begin, *end;

  GuardedPage() {
    long size = sysconf(_SC_PAGESIZE);
    begin = (char*)mmap(nullptr, 3 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + size;
    end = begin + size;
    CHECK(mprotect(begin, size, PROT_READ | PROT_WRITE) == 0);
  }
};

template <class S> __attribute__((noinline)) double value_at(const S* p) { return load(p); }

template <class S> __attribute__((noinline)) void fill(S* p, int count, int first, int step) {
  for (int i = 0; i < count; ++i) store(p + i, decltype(load(p))(first + i * step));
}

// Lanes in [begin, end) are p[lane * step], and the others zero.
template <class S, class V> __attribute__((noinline)) bool holds(V v, const S* p, int step, int begin, int end) {
  for (int lane = 0; lane < lanes<V>; ++lane) {
    double expected = lane >= begin && lane < end ? value_at(p + lane * step) : 0;
    if (v[lane] != (detail::same<S, bool> ? -expected : expected)) return false;
  }
  return true;
}

template <class S, int N> void check_memory(const char*, int64_t) {
  GuardedPage page;
  S *first = (S*)page.begin, *last = (S*)page.end, source[2 * N];
  auto reversed = [](int lane) { return -int64_t(lane); };
  fill(source, 2 * N, 1, 1);
  for (int count = 1; count <= N; ++count) {
    fill(first, 2 * N, 0, 1);
    fill(last - 2 * N, 2 * N, -2, 1);
    // Each is done with the spare lanes beyond the page's end, and the masked ones also before its beginning.
    S* p = last - count;
    CHECK(holds(load<N>(p, count), p, 1, 0, count));
    for (int skipped : (int[]){0, N - count}) {
      Mask<N> mask = lanes_between<N>(skipped, skipped + count);
      p = skipped ? first - skipped : last - count;
      CHECK(holds(load_masked(p, mask), p, 1, skipped, skipped + count));
      p = skipped ? first - 2 * skipped : last - (2 * count - 1);
      CHECK(holds(load_every_other(p, mask), p, 2, skipped, skipped + count));
    }
    auto checked = [=](int lane) {
      CHECK(lane < count);
      return reversed(lane);
    };
    p = first + count - 1;
    CHECK(holds(gather(p, checked, first_lanes<N>(count)), p, -1, 0, count));
    scatter(p, checked, load<N>(source), first_lanes<N>(count));
    CHECK(holds(load<N>(source, count), p, -1, 0, count));

    for (S* target : (S*[]){last - count, first}) {
      fill(first, N, 0, 0);
      store(target, load<N>(source), count);
      CHECK(holds(load<N>(source, count), target, 1, 0, target == first ? N : count));
    }
  }
  CHECK(holds(load_every_other<N>(last - (2 * N - 1)), last - (2 * N - 1), 2, 0, N));
  CHECK(holds(gather<N>(last - 1, reversed), last - 1, -1, 0, N));
  CHECK(holds(load_masked(last, first_lanes<N>(0)), last, 1, 0, 0));
  scatter(first, [](int) { return int64_t(0); }, load<N>(source));
  CHECK(value_at(first) == value_at(source + N - 1));
}

template <int N> void check_masks(const char*, int64_t) {
  const int64_t bounds[] = {INT64_MIN, -(int64_t(1) << 32) + 1, -1, 0, 1, N - 1, N, N + 1, int64_t(1) << 32, INT64_MAX};
  for (int64_t begin : bounds)
    for (int64_t end : bounds) {
      Mask<N> mask = lanes_between<N>(begin, end);
      int set = 0;
      for (int lane = 0; lane < N; ++lane) {
        CHECK(mask[lane] == -(lane >= begin && lane < end));
        set -= mask[lane];
      }
      CHECK(any(mask) == (set > 0) && reduce_any(mask) == (set > 0) && reduce_all(mask) == (set == N));
    }
  CHECK(reduce_all(splat<N>(true)) && !any(splat<N>(false)) && any(true) && !any(false));
  CHECK(reduce_all(signbit(splat<N>(-0.f))) && reduce_all(signbit(splat<N>(-0.0))));
}

template <class T, int N> void check_reductions(const char*, int64_t) {
  CHECK(reduce_sum(iota<T, N>()) == N * (N - 1) / 2);
  for (int lane = 0; lane < N; ++lane) {
    Vec<T, N> v = splat<N>(T(1));
    v[lane] = 3;
    CHECK(reduce_sum(v) == N + 2 && reduce_prod(v) == 3 && reduce_max(v) == 3 && reduce_min(v) == 1);
    v[lane] = 0;
    CHECK(reduce_max(v) == 1 && reduce_min(v) == 0);
    if constexpr (is_floating<T>) {
      v[lane] = __builtin_nanf("");
      CHECK(__builtin_isnan(reduce_max(v)) && __builtin_isnan(reduce_min(v)));
    }
  }
}

template <int N> void check_transpose(const char*, int64_t) {
  Vec<float, N> rows[N];
  for (int row = 0; row < N; ++row) rows[row] = iota<float, N>() + float(row * N);
  transpose(rows);
  for (int row = 0; row < N; ++row)
    for (int lane = 0; lane < N; ++lane) CHECK(rows[row][lane] == lane * N + row);
}

// A request is a case's number, its count and the size of its operands, then the operands. One byte ends the answer.
inline int serve(const Case* cases) {
  int64_t request[3];
  while (fread(request, sizeof request, 1, stdin) == 1) {
    // A case loads three operands, however many it uses.
    char* operands = (char*)calloc(request[2] + 16 * request[1] + 1, 1);
    CHECK(fread(operands, 1, request[2], stdin) == size_t(request[2]));
    cases[request[0]](operands, request[1]);
    free(operands);
    putchar('.');
    fflush(stdout);
  }
  return 0;
}
