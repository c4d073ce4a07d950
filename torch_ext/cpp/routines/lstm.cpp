// The steps of an LSTM layer. Each part keeps the weights of its own units packed in its thread's cache, and each step
// is a stage, after which the parts exchange the hidden state. A small layer gives each part whole rows instead.
#include "elementary.h"
#include "packed_gemm.h"
#include "pack.h"

namespace kiln {
namespace {

constexpr int64_t worth_a_stage = 64 * 64 * 4;  // Weights.

class Recurrence {
 public:
  Recurrence(const Team& team, const Lstm& problem, const Epilogue& epilogue, Range rows, Range units)
      : team(team),
        problem(problem),
        epilogue(epilogue),
        rows(rows),
        units(units),
        width(round_up(length(units), panel_width)),
        stride(round_up(problem.units, panel_width)) {}

  // With `parts`, the memory is shared, and has a slice of each buffer for each. They all use one hidden state.
  bool reserve(int64_t parts = 1) {
    const int64_t widest = round_up(divide_up(stride, parts), panel_width);
    const int64_t slices[] = {4 * widest * problem.units, length(rows) * 4 * widest, length(rows) * widest};
    const int64_t floats[] = {parts * slices[0], parts * slices[1], parts * slices[2], 2 * (length(rows) + lane_count) * stride};
    if (!reserve_buffers(team, floats, buffers, parts > 1)) return false;
    for (int i = 0; i < states_buffer && parts > 1; ++i) buffers[i] += team.rank * slices[i];
    return true;
  }

  void start(bool writes_state) {
    const View<float> weight = matrix(problem.weight, 4 * problem.units, problem.units, 0);
    float* panel = buffers[weights_buffer];
    for (int64_t gate = 0; gate < 4; ++gate) {
      for (int64_t unit = units.begin; unit < units.end; unit += panel_width, panel += panel_width * problem.units) {
        const int64_t first = gate * problem.units + unit, count = lesser(units.end - unit, panel_width);
        if (count < panel_width) __builtin_memset(panel, 0, panel_width * problem.units * sizeof(float));
        for (int64_t k = 0; k < problem.units; k += lane_count) {  // In pieces, since a copy writes whole vectors.
          alignas(line_bytes) float piece[lane_count * panel_width] = {};
          const int64_t depth = lesser(problem.units - k, lane_count);
          copy_matrix(weight.slice({first, first + count}, {k, k + depth}).transposed(), piece, panel_width);
          __builtin_memcpy(panel + k * panel_width, piece, depth * panel_width * sizeof(float));
        }
      }
    }
    copy_rows(matrix(problem.cell, problem.rows, problem.units, 0).slice(rows, units), buffers[cells_buffer], width);
    if (!writes_state) return;
    copy_rows(matrix(problem.hidden, problem.rows, problem.units, 0).slice(rows, {0, problem.units}),
              buffers[states_buffer], stride);
  }

  void step(int64_t number) {
    float* const states = buffers[states_buffer];  // Two matrices, which the steps read and write in turn.
    const int64_t position = problem.is_reversed ? problem.steps - 1 - number : number, size = length(rows) * stride;
    const View<float> hidden = {states + number % 2 * size, length(rows), problem.units, stride, 1};
    const View<float> gates = matrix(problem.gates, problem.rows, 4 * problem.units, position);
    const Microkernel& kernel = microkernel<Broadcast<InFloat32>>;
    Prefetcher nothing;
    Tiling(kernel, length(rows), 4 * width, panel_vectors)
        .multiply(hidden, PackedWeights(kernel, buffers[weights_buffer], problem.units), 0, 0, longest_chain,
                  {buffers[sums_buffer], 4 * width, false}, nothing);
    float* next = states + (number + 1) % 2 * size + units.begin;
    for (int64_t row = 0; row < length(rows); ++row) {
      for (int64_t j = 0; j < length(units); j += lane_count) {
        const auto gate = [&](int64_t which) {
          const float* given = gates.at(rows.begin + row, which * problem.units + units.begin + j);
          return load<lane_count>(buffers[sums_buffer] + (4 * row + which) * width + j) +
                 load<lane_count>(given, lesser(length(units) - j, lane_count));
        };
        float* cell = buffers[cells_buffer] + row * width + j;
        const Floats kept = sigmoid(gate(1)) * load<lane_count>(cell) + sigmoid(gate(0)) * tanh(gate(2));
        store(cell, kept);
        store(next + row * stride + j, sigmoid(gate(3)) * tanh(kept));
      }
    }
    deliver(position, next, stride);
    if (number + 1 == problem.steps) deliver(problem.steps, buffers[cells_buffer], width);
  }

 private:
  View<float> matrix(const Matrices& matrices, int64_t rows, int64_t columns, int64_t batch) const {
    return Batch<float>::of(matrices, rows, columns, epilogue)[batch];
  }

  void deliver(int64_t batch, const float* data, int64_t pitch) const {
    epilogue.apply(team, epilogue.arguments, {data, pitch, batch, rows.begin, length(rows), units.begin, length(units)});
  }

  enum { weights_buffer, sums_buffer, cells_buffer, states_buffer };
  const Team& team;
  const Lstm& problem;
  const Epilogue& epilogue;
  const Range rows, units;
  const int64_t width, stride;
  float* buffers[4];
};

}  // namespace

KILN_EXPORT void kiln_lstm(const Team& team, const Lstm& problem, const Epilogue& epilogue) {
  const int64_t weights = 4 * problem.units * problem.units;
  const bool divides_rows = weights <= worth_a_stage || (problem.rows >= 12 * team.size && weights * 4 <= 2 * weights_budget);
  if (team.size == 1 || divides_rows || problem.steps >= max_stages) {
    const Range rows = team.share(problem.rows);
    Recurrence own(team, problem, epilogue, rows, {0, problem.units});
    if (length(rows) <= 0 || !own.reserve()) return;
    own.start(true);
    for (int64_t step = 0; step < problem.steps; ++step) own.step(step);
    return;
  }
  const Range units = part_of(problem.units, panel_width, team.rank, team.size);
  Recurrence own(team, problem, epilogue, {0, problem.rows}, units);
  if (length(units) <= 0 || !own.reserve(team.size)) return;
  team.stage == 0 ? own.start(units.begin == 0) : own.step(team.stage - 1);
  if (team.stage < problem.steps) team.repeat();
}

}  // namespace kiln
