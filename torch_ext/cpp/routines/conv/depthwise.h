// Convolutions in which each output channel reads one input channel. There is no product of matrices to be had.
#pragma once
#include "staging.h"

namespace kiln {

class Depthwise : Staging {
 public:
  explicit Depthwise(const Convolution& convolution)
      : Staging(convolution),
        convolution(convolution),
        multiplier(convolution.output_channels / convolution.groups),
        // Whichever leaves fewer rows unused.
        tile_rows(round_up(height.output, 7) < round_up(height.output, 8) ? 7 : 8),
        flat(height.output < 4) {}

  // With many outputs to a channel the general routine shares its packing well enough, and it takes any width.
  bool suits() const {
    return convolution.groups == convolution.input_channels && multiplier < short_strip_rows &&
           staged_floats(flat ? height.output : tile_rows) <= largest_stage;
  }

  void run(const Team& team, const Epilogue& epilogue) const {
    // A piece is some rows of one channel, or all rows of several.
    const int64_t fitting_rows = greater(stage_budget / (row_pitch * height.stride), 1);
    const int64_t piece_rows = flat ? height.output : even_piece(height.output, fitting_rows, tile_rows);
    const int64_t plane_pieces = divide_up(height.output, piece_rows), stage_stride = staged_floats(piece_rows);
    const int64_t piece_channels = greater(plane_pieces == 1 ? stage_budget / stage_stride : 1, 1);
    const int64_t sums_stride = round_up(piece_rows * width.output + 8 * width_lanes, line_floats);
    enum { stage, sums };
    float* buffers[2];
    if (!reserve_buffers(team, {piece_channels * stage_stride + 8 * width_lanes, piece_channels * sums_stride}, buffers)) {
      return;
    }

    const int64_t channels = convolution.output_channels;
    for (const Range items : team.shares(convolution.images * channels * plane_pieces)) {
      for (int64_t item = items.begin, count; item < items.end; item += count) {
        const int64_t plane = item / plane_pieces, image = plane / channels, channel = plane % channels;
        const int64_t top = item % plane_pieces * piece_rows, rows = lesser(piece_rows, height.output - top);
        count = lesser(piece_channels, lesser(channels - channel, items.end - item));
        // All are staged before any is read, since a load that straddles two recent stores stalls.
        for (int64_t i = 0; i < count; ++i) {
          const float* input = convolution.input + image * convolution.image_stride +
                               (channel + i) / multiplier * convolution.channel_stride;
          copy(input, top, flat ? rows : round_up(rows, tile_rows), buffers[stage] + i * stage_stride);
        }
        for (int64_t i = 0; i < count; ++i) {
          filter(buffers[stage] + i * stage_stride, convolution.weight + (channel + i) * height.kernel * width.kernel,
                 rows, buffers[sums] + i * sums_stride);
        }
        epilogue.apply(team, epilogue.arguments,
                       {buffers[sums], sums_stride, image, channel, count, top * width.output, rows * width.output});
      }
    }
  }

 private:
  static constexpr int64_t largest_stage = 1024 * 1024 / sizeof(float);

  // Sums `Rows` vectors, `step` apart in the stage and `out_step` apart in `out`. Where those are consecutive rows
  // of the stage, each load serves up to `Taps` of them, which is then the window's height.
  template <int Rows, int Taps>
  KILN_NOINLINE void filter_tile(const float* stage, int64_t step, const float* weight, float* out,
                                             int64_t out_step) const {
    Pixels sums[Rows];
    KILN_UNROLL for (int r = 0; r < Rows; ++r) sums[r] = Pixels{};
    for (int64_t ky = 0; ky < height.kernel; ky += Taps, stage += height.dilation * row_pitch) {
      for (int64_t kx = 0, phase = 0, j = 0; kx < width.kernel; ++kx, ++weight) {
        Pixels factors[Taps];
        KILN_UNROLL for (int t = 0; t < Taps; ++t) factors[t] = splat<width_lanes>(weight[t * width.kernel]);
        const float* from = stage + phase * phase_pitch + j;
        KILN_UNROLL for (int i = 0; i < Rows + Taps - 1; ++i, from += step) {
          const Pixels pixels = load<width_lanes>(from);
          KILN_UNROLL for (int t = 0; t < Taps; ++t) {
            if (i - t >= 0 && i - t < Rows) sums[i - t] = fma(pixels, factors[t], sums[i - t]);
          }
        }
        for (phase += width.dilation; phase >= width.stride; phase -= width.stride) ++j;
      }
    }
    KILN_UNROLL for (int r = 0; r < Rows; ++r) store(out + r * out_step, sums[r]);
  }

  template <int Rows>
  auto choose_tile() const {
    const int64_t taps = height.stride == 1 && height.dilation == 1 ? height.kernel : 1;
    return taps == 3   ? &Depthwise::filter_tile<Rows, 3>
           : taps == 5 ? &Depthwise::filter_tile<Rows, 5>
           : taps == 7 ? &Depthwise::filter_tile<Rows, 7>
                       : &Depthwise::filter_tile<Rows, 1>;
  }

  // The spare lanes at the end of a row spill into the next one, so both orders below write that one later.
  void filter(const float* stage, const float* weight, int64_t rows, float* out) const {
    const int64_t step = height.stride * row_pitch;
    if (flat) {
      for (int64_t y = 0; y < rows; ++y) {
        for (int64_t x = 0; x < width.output; x += 8 * width_lanes) {
          filter_tile<8, 1>(stage + y * step + x, width_lanes, weight, out + y * width.output + x, width_lanes);
        }
      }
      return;
    }
    const auto tile = tile_rows == 7 ? choose_tile<7>() : choose_tile<8>();
    for (int64_t y = 0; y < rows; y += tile_rows) {
      for (int64_t x = (width.output - 1) / width_lanes * width_lanes; x >= 0; x -= width_lanes) {
        (this->*tile)(stage + y * step + x, step, weight, out + y * width.output + x, width.output);
      }
    }
  }

  const Convolution& convolution;
  const int64_t multiplier, tile_rows;
  const bool flat;  // Too few rows for a tile, which then lies along one row.
};

}  // namespace kiln
