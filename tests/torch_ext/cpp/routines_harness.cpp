// Stands in for the runner and for generated code: calls a routine and stores what it delivers.
#include "contraction.h"
#include "stand_in_worker.h"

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

template <int Operand>
const void* locate(const int64_t* arguments, int64_t batch) {
  return reinterpret_cast<const Call*>(arguments)->matrices[Operand][batch];
}

void store_tile(const Team&, const int64_t* arguments, const Tile& tile) {
  const Call& call = *reinterpret_cast<const Call*>(arguments);
  for (int64_t i = 0; i < tile.rows; ++i) {
    const int64_t first = (tile.batch * call.rows + tile.row + i) * call.columns + tile.column;
    memcpy(call.result + first, tile.data + i * tile.stride, tile.columns * sizeof(float));
    for (int64_t j = 0; j < tile.columns; ++j) ++call.deliveries[first + j];
  }
  // Generated code may read this far, which a sanitizer then checks.
  const volatile float* end = tile.data + (tile.rows - 1) * tile.stride + tile.columns;
  (void)end[15];
}

}  // namespace

KILN_EXPORT const void* locator(int operand) {
  const decltype(Matrices::locate) locators[] = {locate<0>, locate<1>, locate<2>, locate<3>, locate<4>, locate<5>, locate<6>};
  return reinterpret_cast<const void*>(locators[operand]);
}

KILN_EXPORT void run(Routine<char> routine, const char* problem, const Call* call, int threads) {
  StandIn::run(threads, call->out_of_memory ? 0 : 4 << 20, [&](const Team& team) {
    routine(team, *problem, {store_tile, reinterpret_cast<const int64_t*>(call)});
  });
}
