// Runs the packed GEMMs on problems from standard input, so that a build for another processor can be emulated.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <initializer_list>

#if defined(MODELLED)
#include "instruction_models.h"
#endif

#include "formats.h"  // The test writes it, from the table of formats.
#include "stand_in_worker.h"

using namespace kiln;

namespace {

struct Header {
  int64_t routine, threads, input_bytes, weight_bytes, rows;
  PackedGemm problem;
} header;
int32_t* result;

// Of exactly that size, for a sanitizer.
template <class T>
const T* read_bytes(int64_t count) {
  void* data = malloc(count);
  return fread(data, count, 1, stdin) == 1 ? static_cast<const T*>(data) : nullptr;
}

void store_tile(const Team&, const int64_t*, const Tile& tile) {
  for (int64_t i = 0; i < tile.rows; ++i) {
    int32_t* row = result + (tile.row + i) * header.problem.output_channels;
    memcpy(row + tile.column, tile.data + i * tile.stride, 4 * tile.columns);
  }
}

}  // namespace

// It takes the CPU's extensions. With a second argument, it only lists the microkernels and their verdicts.
int main(int count, char** arguments) {
  const Routine<PackedGemm> routines[] = {ROUTINES};
#if defined(__linux__) && defined(__x86_64__)
  syscall(SYS_arch_prctl, 0x1023, 18);  // The permission for AMX tiles does not pass on to a new program.
#endif
  kiln_use_dot_products(atoi(arguments[1]));
  for (const auto judge : {JUDGES}) {
    for (int index = 0, verdict; const char* name = count > 2 ? judge(index, &verdict) : nullptr; ++index) {
      printf("%s,%d\n", name, verdict);
    }
  }
  while (count == 2 && fread(&header, sizeof header, 1, stdin) == 1) {
    header.problem.input = read_bytes<float>(header.input_bytes);
    header.problem.weight = read_bytes<char>(header.weight_bytes);
    if (Experts& experts = header.problem.experts; experts.count) experts.ends = read_bytes<int32_t>(4 * experts.count);
    const int64_t count = header.rows * header.problem.output_channels;
    result = static_cast<int32_t*>(calloc(count, 4));
    StandIn::run(header.threads, SIZE_MAX, [&](const Team& team) {
      routines[header.routine](team, header.problem, {store_tile, nullptr});
    });
    fwrite(result, 4, count, stdout);
  }
}
