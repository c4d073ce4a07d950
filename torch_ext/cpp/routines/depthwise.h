// Convolutions in which each output channel reads one input channel. There is no product of matrices to be had.
//
// A thread copies a piece of the input into its first-level cache, with the padding written out and each row dealt
// into one phase for each step of the stride. Every tap is then a plain vector load, whatever the window.
#pragma once
#include "patches.h"

namespace kiln {

class Depthwise {
 public:
  explicit Depthwise(const Convolution& convolution)
      : convolution(convolution),
        height(convolution.height),
        width(convolution.width),
        multiplier(convolution.output_channels / convolution.groups),
        phase_pitch(round_up(width.output, width_lanes) +
                    round_up((width.kernel - 1) * width.dilation / width.stride, width_lanes)),
        row_pitch(phase_pitch * width.stride),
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
    const Range items = team.share(convolution.images * channels * plane_pieces);
    for (int64_t item = items.begin, count; item < items.end; item += count) {
      const int64_t plane = item / plane_pieces, image = plane / channels, channel = plane % channels;
      const int64_t top = item % plane_pieces * piece_rows, rows = lesser(piece_rows, height.output - top);
      count = lesser(piece_channels, lesser(channels - channel, items.end - item));
      // All are staged before any is read, since a load that straddles two recent stores stalls.
      for (int64_t i = 0; i < count; ++i) {
        const float* input = convolution.input + image * convolution.image_stride +
                             (channel + i) / multiplier * convolution.channel_stride;
        const auto copy = width.stride == 1   ? &Depthwise::copy_padded<1>
                          : width.stride == 2 ? &Depthwise::copy_padded<2>
                                              : &Depthwise::copy_padded<0>;
        (this->*copy)(input, top, flat ? rows : round_up(rows, tile_rows), buffers[stage] + i * stage_stride);
      }
      for (int64_t i = 0; i < count; ++i) {
        filter(buffers[stage] + i * stage_stride, convolution.weight + (channel + i) * height.kernel * width.kernel,
               rows, buffers[sums] + i * sums_stride);
      }
      epilogue.apply(team, epilogue.arguments,
                     {buffers[sums], sums_stride, image, channel, count, top * width.output, rows * width.output});
    }
  }

 private:
  // Wider vectors would leave lanes idle on small maps, and straddle two lines at nearly every tap.
  static constexpr int width_lanes = lesser(lane_count, 8);
  using Pixels = Vec<float, width_lanes>;

  static constexpr int64_t stage_budget = 12 * 1024 / sizeof(float);
  static constexpr int64_t largest_stage = 1024 * 1024 / sizeof(float);

  int64_t input_rows(int64_t rows) const { return (rows - 1) * height.stride + (height.kernel - 1) * height.dilation + 1; }
  int64_t staged_floats(int64_t rows) const { return input_rows(rows) * row_pitch; }

  // Stages what `rows` output rows from `top` read. Element j of a phase is input column j * stride + phase - padding.
  template <int Stride>
  void copy_padded(const float* input, int64_t top, int64_t rows, float* stage) const {
    const int64_t stride = Stride ? Stride : width.stride, input_pitch = width.input, pitch = row_pitch;
    const int64_t first_row = top * height.stride - height.padding, count = input_rows(rows);
    const Range inside = {clamped(-first_row, 0, count), clamped(height.input - first_row, 0, count)};
    for (int64_t phase = 0; phase < stride; ++phase) {
      const int64_t shift = width.padding - phase;
      const Range live = {divide_up(shift, stride), divide_up(shift + width.input, stride)};
      for (int64_t j = 0; j < phase_pitch; j += width_lanes) {
        const Mask<width_lanes> mask = lanes_between<width_lanes>(live.begin - j, live.end - j);
        const float* from = input + (first_row + inside.begin) * input_pitch + j * stride - shift;
        float* to = stage + phase * phase_pitch + j;
        int64_t row = 0;
        for (; row < inside.begin; ++row, to += pitch) store(to, Pixels{});
        for (; row < inside.end; ++row, to += pitch, from += input_pitch) {
          store(to, load_strided<Stride, width_lanes>(from, stride, mask));
        }
        for (; row < count; ++row, to += pitch) store(to, Pixels{});
      }
    }
  }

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
  const Window height, width;
  const int64_t multiplier, phase_pitch, row_pitch, tile_rows;
  const bool flat;  // Too few rows for a tile, which then lies along one row.
};

}  // namespace kiln
