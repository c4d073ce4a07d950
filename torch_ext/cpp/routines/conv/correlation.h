// The weight's gradient where a group has too few filters to fill a vector, as in a depthwise convolution.
// Each input channel is correlated with the gradient of each of its filters, with pixels along the vectors.
#pragma once
#include "staging.h"

namespace kiln {

class Correlation : Staging {
 public:
  explicit Correlation(const WeightGradient& problem)
      : Staging(problem.convolution),
        problem(problem),
        convolution(problem.convolution),
        channels(convolution.input_channels / convolution.groups),
        filters(convolution.output_channels / convolution.groups),
        taps(height.kernel * width.kernel),
        padded_taps(round_up(taps, tile_taps)) {}

  bool suits() const { return filters <= 4; }

  void run(const Team& team, const Epilogue& epilogue) const {
    const int64_t piece_rows = even_piece(height.output, greater(stage_budget / (row_pitch * height.stride), 1), 1);
    const int64_t stage_stride = staged_floats(piece_rows), sums_stride = filters * padded_taps * width_lanes;
    const int64_t piece_channels = clamped(stage_budget / (stage_stride + sums_stride), 1, convolution.input_channels);
    enum { stage, sums, result };
    float* buffers[3];
    const int64_t floats[] = {piece_channels * stage_stride, piece_channels * sums_stride, filters * taps};
    if (!reserve_buffers(team, floats, buffers)) return;

    for (const Range items : team.shares(problem.parts * convolution.input_channels)) {
      for (int64_t item = items.begin, count; item < items.end; item += count) {
        const int64_t part = item / convolution.input_channels, first = item % convolution.input_channels;
        count = lesser(piece_channels, lesser(convolution.input_channels - first, items.end - item));
        __builtin_memset(buffers[sums], 0, count * sums_stride * sizeof(float));
        const Range share = part_of(convolution.images * height.output, 1, part, problem.parts);
        for (int64_t row = share.begin, rows; row < share.end; row += rows) {
          const int64_t image = row / height.output, top = row % height.output;
          rows = lesser(piece_rows, lesser(height.output - top, share.end - row));
          const float* input = convolution.input + image * convolution.image_stride + first * convolution.channel_stride;
          const float* gradient = problem.gradient + image * problem.image_stride + top * width.output;
          // Staging reads down the columns, which hardware prefetchers do not follow.
          const int64_t first_input = greater(top * height.stride - height.padding, 0) * width.input;
          prefetch(input + first_input, input_rows(rows) * width.input);
          prefetch(gradient + first / channels * filters * problem.channel_stride, rows * width.output);
          // All are staged before any is read, since a load that straddles two recent stores stalls.
          for (int64_t i = 0; i < count; ++i) {
            copy(input + i * convolution.channel_stride, top, rows, buffers[stage] + i * stage_stride);
          }
          for (int64_t i = 0; i < count; ++i) {
            const int64_t first_filter = (first + i) / channels * filters;
            for (int64_t filter = 0; filter < filters; ++filter) {
              correlate(buffers[stage] + i * stage_stride, gradient + (first_filter + filter) * problem.channel_stride,
                        rows, buffers[sums] + i * sums_stride + filter * padded_taps * width_lanes);
            }
          }
        }
        for (int64_t i = 0; i < count; ++i) {
          add_lanes(buffers[sums] + i * sums_stride, buffers[result]);
          const int64_t group = (first + i) / channels, channel = (first + i) % channels;
          epilogue.apply(team, epilogue.arguments,
                         {buffers[result], taps, part, group * filters, filters, channel * taps, taps});
        }
      }
    }
  }

 private:
  // Enough sums to hide the latency of a multiply-add. The last tile of a window repeats its last tap.
  static constexpr int tile_taps = 9;

  static void prefetch(const float* data, int64_t count) {
    for (int64_t i = 0; i < count; i += line_floats) __builtin_prefetch(data + i);
  }

  // Adds to a vector of sums for each tap.
  KILN_NOINLINE void correlate(const float* stage, const float* gradient, int64_t rows, float* sums) const {
    const int64_t whole = width.output / width_lanes * width_lanes;
    const Mask<width_lanes> rest = first_lanes<width_lanes>(width.output - whole);
    for (int64_t tap = 0, kx = 0, phase = 0, j = 0; tap < taps; sums += tile_taps * width_lanes) {
      const float* places[tile_taps];
      for (int t = 0; t < tile_taps; ++t, ++tap) {
        places[t] = stage + phase * phase_pitch + j;
        if (tap + 1 >= taps) continue;
        for (phase += width.dilation; phase >= width.stride; phase -= width.stride) ++j;
        if (++kx == width.kernel) kx = phase = j = 0, stage += height.dilation * row_pitch;
      }
      Pixels tile[tile_taps];
      KILN_UNROLL for (int t = 0; t < tile_taps; ++t) tile[t] = Pixels{};
      for (int64_t y = 0; y < rows; ++y) {
        const float* row = gradient + y * width.output;
        const int64_t offset = y * height.stride * row_pitch;
        for (int64_t x = 0; x < whole; x += width_lanes) {
          const Pixels factors = load<width_lanes>(row + x);
          KILN_UNROLL for (int t = 0; t < tile_taps; ++t) {
            tile[t] = fma(load<width_lanes>(places[t] + offset + x), factors, tile[t]);
          }
        }
        if (whole == width.output) continue;
        const Pixels factors = load_masked(row + whole, rest);
        KILN_UNROLL for (int t = 0; t < tile_taps; ++t) {
          tile[t] = fma(load_masked(places[t] + offset + whole, rest), factors, tile[t]);
        }
      }
      KILN_UNROLL for (int t = 0; t < tile_taps; ++t) {
        store(sums + t * width_lanes, load<width_lanes>(sums + t * width_lanes) + tile[t]);
      }
    }
  }

  void add_lanes(const float* sums, float* result) const {
    for (int64_t filter = 0; filter < filters; ++filter, sums += padded_taps * width_lanes) {
      for (int64_t tap = 0; tap < taps; ++tap) *result++ = reduce_sum(load<width_lanes>(sums + tap * width_lanes));
    }
  }

  const WeightGradient& problem;
  const Convolution& convolution;
  const int64_t channels, filters, taps, padded_taps;  // The first two of one group.
};

}  // namespace kiln
