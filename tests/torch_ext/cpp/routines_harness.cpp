// Stands in for the runner and for generated code: calls a routine on real threads and stores what it delivers.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "contraction.h"

using namespace kiln;

namespace {

// What the epilogue's `arguments` point to. test_routines.py declares the same.
struct Call {
  const void* const* matrices[7];  // For each operand, where each batch lies.
  float* result;                   // Dense [batch, rows, columns].
  int32_t* deliveries;             // Of each element.
  int64_t rows, columns;
  int64_t out_of_memory;
};

struct Member {
  Team team;
  Routine<char> routine;
  const char* problem;
  const Call* call;
  void* scratch;
  pthread_t thread;
};

template <int Operand>
const void* locate(const int64_t* arguments, int64_t batch) {
  return reinterpret_cast<const Call*>(arguments)->matrices[Operand][batch];
}

void store_tile(const Team&, const int64_t* arguments, const Tile& tile) {
  const Call& call = *reinterpret_cast<const Call*>(arguments);
  for (int64_t i = 0; i < tile.rows; ++i) {
    const int64_t first = (tile.batch * call.rows + tile.row + i) * call.columns + tile.column;
    memcpy(call.result + first, tile.data + i * tile.stride, tile.columns * sizeof(float));
    for (int64_t j = 0; j < tile.columns; ++j) __atomic_add_fetch(call.deliveries + first + j, 1, __ATOMIC_RELAXED);
  }
  // Generated code may read this far, which a sanitizer then checks.
  const volatile float* end = tile.data + (tile.rows - 1) * tile.stride + tile.columns;
  (void)end[15];
}

// Exactly as much as is asked for, and full of NaN, so that any use of stale scratch shows.
void* reserve(const Team& team, size_t bytes) {
  Member& member = *static_cast<Member*>(team.state);
  free(member.scratch);
  member.scratch = nullptr;
  if (member.call->out_of_memory || bytes > (4 << 20) || posix_memalign(&member.scratch, 64, bytes)) return nullptr;
  return memset(member.scratch, 0xff, bytes);
}

void* work(void* state) {
  Member& member = *static_cast<Member*>(state);
  member.routine(member.team, *member.problem, {store_tile, reinterpret_cast<const int64_t*>(member.call)});
  free(member.scratch);
  return nullptr;
}

}  // namespace

KILN_EXPORT const void* locator(int operand) {
  const decltype(Matrices::locate) locators[] = {locate<0>, locate<1>, locate<2>, locate<3>, locate<4>, locate<5>, locate<6>};
  return reinterpret_cast<const void*>(locators[operand]);
}

// The team has no barrier to offer: routines never wait.
KILN_EXPORT void run(Routine<char> routine, const char* problem, const Call* call, int threads) {
  Member* members = new Member[threads];
  for (int rank = 0; rank < threads; ++rank) {
    members[rank] = {{rank, threads, members + rank, nullptr, reserve, nullptr}, routine, problem, call, nullptr, {}};
    pthread_create(&members[rank].thread, nullptr, work, members + rank);
  }
  for (int rank = 0; rank < threads; ++rank) pthread_join(members[rank].thread, nullptr);
  delete[] members;
}
