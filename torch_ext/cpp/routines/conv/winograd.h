// 3 x 3 convolutions of stride 1 by Winograd's minimal filtering (Lavin and Gray 2016), over channels-last images.
//
// Each tile of the input is transformed, multiplied position by position with the transformed weights, and transformed
// back: a 4 x 4 tile of the output takes 36 products a channel instead of 144, and a 2 x 2 one 16 instead of 36.
#pragma once
#include "broadcast_microkernel.h"

namespace kiln {

// The transforms along one side. Those of the weights are in weights/winograd.py.
template <int Side>
struct Transform;

// At the points 0, 1, -1 and infinity.
template <>
struct Transform<2> {
  static KILN_INLINE void input(const Floats (&d)[4], Floats (&v)[4]) {
    v[0] = d[2] - d[0], v[1] = d[1] + d[2], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
  }
  static KILN_INLINE void output(const Floats (&m)[4], Floats (&y)[2]) {
    y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
  }
};

// At 0, a, -a, b, -b and infinity. These points round several times less than 1 and 2 do, and their powers are exact.
template <>
struct Transform<4> {
  static constexpr float a = 0.625f, b = 1.5f;

  static KILN_INLINE Floats scaled_plus(float factor, Floats x, Floats y) { return fma(splat<lane_count>(factor), x, y); }

  static KILN_INLINE void input(const Floats (&d)[6], Floats (&v)[6]) {
    const Floats even_a = scaled_plus(-b * b, d[2], d[4]), odd_a = scaled_plus(-b * b, d[1], d[3]);
    const Floats even_b = scaled_plus(-a * a, d[2], d[4]), odd_b = scaled_plus(-a * a, d[1], d[3]);
    v[0] = scaled_plus(a * a * b * b, d[0], scaled_plus(-a * a - b * b, d[2], d[4]));
    v[1] = scaled_plus(a, odd_a, even_a), v[2] = scaled_plus(-a, odd_a, even_a);
    v[3] = scaled_plus(b, odd_b, even_b), v[4] = scaled_plus(-b, odd_b, even_b);
    v[5] = scaled_plus(a * a * b * b, d[1], scaled_plus(-a * a - b * b, d[3], d[5]));
  }
  static KILN_INLINE void output(const Floats (&m)[6], Floats (&y)[4]) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = scaled_plus(a, odd_a, odd_b * b);
    y[2] = scaled_plus(a * a, even_a, even_b * (b * b));
    y[3] = scaled_plus(a * a * a, odd_a, scaled_plus(b * b * b, odd_b, m[5]));
  }
};

template <int Side>
class Winograd {
 public:
  Winograd(const Microkernel& kernel, const Team& team, const PackedGemm& problem, const Epilogue& epilogue)
      : kernel(kernel),
        team(team),
        problem(problem),
        epilogue(epilogue),
        channels(problem.input_channels),
        down(divide_up(problem.height.output, Side)),
        across(divide_up(problem.width.output, Side)),
        depth(channels / kernel.input_words),
        weights(kernel, problem.weight, positions * depth) {}

  void run() {
    const int64_t panels = divide_up(problem.output_channels, panel_width);
    const Part part = packed_part(team, problem, problem.images * down * across, panels, 0.4f);
    if (part.empty()) return;
    const Range columns = {part.columns.begin * panel_width,
                           lesser(part.columns.end * panel_width, problem.output_channels)};
    const int64_t max_tiles = clamped(tiles_budget / (positions * (channels + block_columns)), 25, 48);
    const int64_t block_tiles = even_piece(length(part.rows), max_tiles, 1);
    if (!reserve(block_tiles)) return;

    const auto columns_from = [&](int64_t first) { return Range{first, lesser(first + block_columns, columns.end)}; };
    Tasks tasks = team.tasks({0, divide_up(length(part.rows), block_tiles) * divide_up(length(columns), block_columns)});
    for (int64_t tile = part.rows.begin, item = 0; tile < part.rows.end; tile += block_tiles) {
      const Range tiles = {tile, lesser(tile + block_tiles, part.rows.end)};
      int64_t transformed = 0;
      for (Range some = columns_from(columns.begin); length(some) > 0; some = columns_from(some.end)) {
        if (!tasks.includes(item++)) continue;
        for (; transformed < length(tiles); ++transformed) transform_input(tiles.begin + transformed, transformed);
        multiply(length(tiles), some, columns_from(some.end));
        deliver(tiles, some);
      }
    }
  }

 private:
  static constexpr int span = Side + 2, positions = span * span;
  static constexpr int64_t block_columns = 64, longest_run = 8;
  static constexpr int64_t tiles_budget = 384 * 1024 / sizeof(float);

  struct Place {
    int64_t image, y, x;
  };

  Place place_of(int64_t tile) const { return {tile / across / down, tile / across % down * Side, tile % across * Side}; }

  bool reserve(int64_t tiles) {
    input_pitch = odd_lines(channels);
    input_plane = odd_lines(tiles * input_pitch);
    sums_plane = odd_lines(tiles * block_columns);
    const int64_t floats[] = {positions * input_plane, positions * sums_plane, Side * Side * longest_run * block_columns,
                              channels, kernel.widen ? channels * block_columns : 0};
    if (!reserve_buffers(team, floats, buffers)) return false;
    for (int64_t c = 0; c < channels; c += lane_count) store(buffers[zeros_buffer] + c, Floats{});
    return true;
  }

  void transform_input(int64_t tile, int64_t row) const {
    const Place place = place_of(tile);
    const float* pixels[span][span];
    for (int i = 0; i < span; ++i) {
      for (int j = 0; j < span; ++j) {
        const int64_t y = place.y + i - problem.height.padding, x = place.x + j - problem.width.padding;
        const bool is_inside = y >= 0 && y < problem.height.input && x >= 0 && x < problem.width.input;
        const int64_t offset = place.image * problem.image_stride + y * problem.row_stride + x * problem.pixel_stride;
        pixels[i][j] = is_inside ? problem.input + offset : buffers[zeros_buffer];
      }
    }
    float* out = buffers[input_buffer] + row * input_pitch;
    int64_t c = 0;
    for (; c + lane_count <= channels; c += lane_count) {
      transform_lanes([&](int i, int j) { return load<lane_count>(pixels[i][j] + c); }, out + c);
    }
    if (c == channels) return;
    transform_lanes([&](int i, int j) { return load<lane_count>(pixels[i][j] + c, channels - c); }, out + c);
  }

  template <class Read>
  KILN_INLINE void transform_lanes(Read read, float* out) const {
    const int64_t plane = input_plane;
    Floats half[span][span], line[span], done[span];
    KILN_UNROLL for (int i = 0; i < span; ++i) {
      KILN_UNROLL for (int j = 0; j < span; ++j) line[j] = read(i, j);
      Transform<Side>::input(line, half[i]);
    }
    KILN_UNROLL for (int j = 0; j < span; ++j) {
      KILN_UNROLL for (int i = 0; i < span; ++i) line[i] = half[i][j];
      Transform<Side>::input(line, done);
      KILN_UNROLL for (int i = 0; i < span; ++i, keep_in_register(out += plane)) store(out, done[i]);
    }
  }

  // Positions run along x first in the planes and in the weights' depth: position = x * span + y.
  void multiply(int64_t tiles, Range columns, Range next_columns) const {
    const bool widens = kernel.widen && tiles >= kernel.widened_rows;
    const Microkernel& used = widens ? microkernel<Broadcast<InFloat32>> : kernel;
    const Tiling tiling(used, tiles, length(columns), widest_tile(problem));
    const int64_t groups = widens ? channels : depth;
    const int64_t chain = even_piece(depth, longest_chain, 1) * (groups / depth), steps = tiling.steps(groups);
    for (int64_t position = 0; position < positions; ++position) {
      const int64_t first = position * depth, next = (position + 1) % positions * depth;
      const View<float> left = {buffers[input_buffer] + position * input_plane, tiles, channels, input_pitch, 1};
      const Sums sums = {buffers[sums_buffer] + position * sums_plane, block_columns, false};
      Prefetcher upcoming(weights.memory({next, next + depth}, next ? columns : next_columns), steps);
      if (widens) {
        tiling.multiply(left, widened(kernel, weights, {first, first + depth}, columns, buffers[widened_buffer]), 0, 0,
                        chain, sums, upcoming);
      } else {
        tiling.multiply(left, weights, first, columns.begin, chain, sums, upcoming);
      }
    }
  }

  // Tiles that stand side by side go to the epilogue together, a row of pixels at a time.
  void deliver(Range tiles, Range columns) const {
    constexpr int64_t row_pitch = Side * longest_run * block_columns;
    const int64_t height = problem.height.output, width = problem.width.output;
    for (int64_t first = tiles.begin, count; first < tiles.end; first += count) {
      const Place place = place_of(first);
      count = lesser(lesser(tiles.end - first, across - place.x / Side), longest_run);
      for (int64_t tile = 0; tile < count; ++tile) {
        for (int64_t c = 0; c < length(columns); c += lane_count) {
          transform_output(buffers[sums_buffer] + (first - tiles.begin + tile) * block_columns + c,
                           buffers[output_buffer] + tile * Side * block_columns + c, row_pitch);
        }
      }
      for (int64_t i = 0; i < lesser(Side, height - place.y); ++i) {
        const int64_t pixel = (place.image * height + place.y + i) * width + place.x;
        epilogue.apply(team, epilogue.arguments,
                       {buffers[output_buffer] + i * row_pitch, block_columns, 0, pixel,
                        lesser(count * Side, width - place.x), columns.begin, length(columns)});
      }
    }
  }

  KILN_INLINE void transform_output(const float* sums, float* out, int64_t row_pitch) const {
    const int64_t plane = sums_plane;
    Floats half[span][Side], line[span], done[Side];
    KILN_UNROLL for (int j = 0; j < span; ++j) {
      KILN_UNROLL for (int i = 0; i < span; ++i, keep_in_register(sums += plane)) line[i] = load<lane_count>(sums);
      Transform<Side>::output(line, half[j]);
    }
    KILN_UNROLL for (int i = 0; i < Side; ++i) {
      KILN_UNROLL for (int j = 0; j < span; ++j) line[j] = half[j][i];
      Transform<Side>::output(line, done);
      KILN_UNROLL for (int j = 0; j < Side; ++j) store(out + i * row_pitch + j * block_columns, done[j]);
    }
  }

  enum { input_buffer, sums_buffer, output_buffer, zeros_buffer, widened_buffer };
  const Microkernel& kernel;
  const Team& team;
  const PackedGemm& problem;
  const Epilogue& epilogue;
  const int64_t channels, down, across;  // The last two count tiles.
  const int64_t depth;  // The K groups of one position.
  const PackedWeights weights;
  int64_t input_pitch, input_plane, sums_plane;
  float* buffers[5];
};

inline void run_winograd(const Microkernel& kernel, const Team& team, const PackedGemm& problem, const Epilogue& epilogue) {
  if (problem.winograd == 2) return Winograd<2>(kernel, team, problem, epilogue).run();
  Winograd<4>(kernel, team, problem, epilogue).run();
}

}  // namespace kiln
