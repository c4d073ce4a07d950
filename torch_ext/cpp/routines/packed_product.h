// Matrix products and channels-last convolutions over packed weights: pixels[pixel, depth] @ weight[depth, channel].
//
// A block of the weights stays in the second-level cache while bands of pixels pass over it, and the next block is
// fetched meanwhile. A 1 x 1 convolution reads its pixels in place, and any other copies out their patches.
#pragma once
#include "packed.h"

namespace kiln {

constexpr int64_t weights_budget = 128 * 1024 / sizeof(float);
constexpr int64_t pixels_budget = (lane_count >= 16 ? 384 : 256) * 1024 / sizeof(float);
constexpr int64_t band_rows = 24, widest_block = 256;
constexpr int64_t fewest_block_rows = 192;  // Each block of rows reads the weights again.

// These two may write up to a vector past the end.
KILN_INLINE float* append(float* to, const float* from, int64_t count) {
  int64_t i = 0;
  for (; i + lane_count <= count; i += lane_count) store(to + i, load<lane_count>(from + i));
  if (i < count) store(to + i, load<lane_count>(from + i, count - i));
  return to + count;
}

KILN_INLINE float* append_padding(float* to, Floats padding, int64_t count) {
  for (int64_t i = 0; i < count; i += lane_count) store(to + i, padding);
  return to + count;
}

class PackedProduct {
 public:
  PackedProduct(const PackedTiles& kind, const Team& team, const PackedConvolution& problem, const Epilogue& epilogue)
      : kind(kind),
        team(team),
        problem(problem),
        epilogue(epilogue),
        channels(problem.input_channels / problem.groups),
        filters(problem.output_channels / problem.groups),
        patch_words(channels * problem.height.kernel * problem.width.kernel),
        depth(patch_words / kind.left_words),
        group_lines(divide_up(filters, line_floats)),
        in_place(is_matrix(problem)) {}

  void run() {
    const int64_t pixels = problem.images * problem.height.output * problem.width.output;
    const float row_cost = problem.groups > 1 ? 0 : in_place ? 0.25f : 0.4f;
    const Part part = part_for(team, problem, pixels, problem.groups * group_lines, row_cost);
    if (part.empty() || !reserve(length(part.rows), lesser(length(part.lines) * line_floats, filters))) return;
    for (int64_t row = part.rows.begin; row < part.rows.end; row += block_rows) {
      const Range rows = {row, lesser(row + block_rows, part.rows.end)};
      for (int64_t group = part.lines.begin / group_lines; group * group_lines < part.lines.end; ++group) {
        const int64_t first = group * group_lines;
        const Range columns = {greater(part.lines.begin - first, 0) * line_floats,
                               lesser((part.lines.end - first) * line_floats, filters)};
        multiply_rows(group, rows, columns, rows.end < part.rows.end);
      }
    }
  }

 private:
  static bool is_matrix(const PackedConvolution& problem) {
    const auto is_pointwise = [](const Window& w) { return w.kernel == 1 && w.stride == 1 && w.padding == 0; };
    const int64_t row = problem.width.input * problem.pixel_stride, image = problem.height.input * row;
    return is_pointwise(problem.height) && is_pointwise(problem.width) &&
           (problem.height.input == 1 || problem.row_stride == row) &&
           (problem.images == 1 || problem.image_stride == image);
  }

  bool reserve(int64_t rows, int64_t columns) {
    block_depth = even_piece(depth, longest_chain, 1);
    const int64_t panel = greater(widest_tile(problem) * lane_count, line_floats);
    block_columns = even_piece(columns, clamped(weights_budget / block_depth, panel, widest_block) / panel * panel, panel);
    // Weights that stay in cache cost nothing to read again, and then the patches stay in cache too.
    stay_cached = depth * round_up(columns, line_floats) <= 2 * weights_budget && problem.groups == 1;
    block_rows = stay_cached ? 2 * band_rows : even_piece(rows, greater(pixels_budget / patch_words, fewest_block_rows), 1);
    block_rows = lesser(block_rows, rows);
    sums_stride = odd_lines(lesser(block_columns, columns));
    patch_stride = odd_lines(patch_words + lane_count);
    const int64_t floats[] = {(block_depth < depth ? block_rows : band_rows) * sums_stride,
                              in_place ? 0 : block_rows * patch_stride};
    return reserve_buffers(team, floats, buffers);
  }

  void multiply_rows(int64_t group, Range rows, Range columns, bool more_rows) {
    const Packed weights = {problem.weight + group * group_lines * depth * line_floats, depth * line_floats};
    const View<float> pixels = operand(group, rows);
    const auto columns_from = [&](int64_t first) { return Range{first, lesser(first + block_columns, columns.end)}; };
    const auto depth_from = [&](int64_t first) { return Range{first, lesser(first + block_depth, depth)}; };
    for (Range some = columns_from(columns.begin); length(some) > 0; some = columns_from(some.end)) {
      for (Range piece = depth_from(0); length(piece) > 0; piece = depth_from(piece.end)) {
        const bool is_last = piece.end == depth;
        const Range next = !is_last ? some : columns_from(some.end == columns.end && more_rows ? columns.begin : some.end);
        // One strip reads each weight once and in order, which the hardware foresees.
        const bool fetches = !is_warm && pixels.rows > tallest_strip;
        multiply_block(group, rows, pixels, weights, piece, some,
                       fetches ? weights.memory(depth_from(is_last ? 0 : piece.end), next) : View<float>{});
      }
    }
    is_warm = stay_cached;
  }

  void multiply_block(int64_t group, Range rows, const View<float>& pixels, const Packed& weights, Range piece,
                      Range columns, const View<float>& next) const {
    const int64_t widest = widest_tile(problem);
    const Range words = {piece.begin * kind.left_words, piece.end * kind.left_words};
    Lookahead upcoming;
    if (next.rows > 0) upcoming = Lookahead(next, Tiling(kind, pixels.rows, length(columns), widest).steps(length(piece)));
    for (Range band = {0, 0}; band.end < pixels.rows;) {
      const int64_t left = pixels.rows - band.end;
      band = {band.end, band.end + (left <= band_rows ? left : left < band_rows * 3 / 2 ? band_rows / 2 : band_rows)};
      float* sums = buffers[sums_buffer] + (block_depth < depth ? band.begin * sums_stride : 0);
      const Destination place = {&problem, rows.begin + band.begin, group * filters + columns.begin};
      Tiling(kind, length(band), length(columns), widest)
          .multiply(pixels.slice(band, words), weights, piece.begin, columns.begin,
                    {sums, sums_stride, piece.begin > 0}, upcoming, piece.end == depth ? &place : nullptr);
      if (piece.end < depth) continue;
      epilogue.apply(team, epilogue.arguments,
                     {sums, sums_stride, 0, place.row, length(band), place.column, length(columns)});
    }
  }

  View<float> operand(int64_t group, Range rows) const {
    const float* input = problem.input + group * channels;
    if (in_place) return {input + rows.begin * problem.pixel_stride, length(rows), patch_words, problem.pixel_stride, 1};
    const int64_t across = problem.width.output, down = problem.height.output;
    for (int64_t row = rows.begin, count; row < rows.end; row += count) {
      const int64_t x = row % across, y = row / across % down;
      count = lesser(rows.end - row, across - x);
      copy_patches(input + row / across / down * problem.image_stride, y, {x, x + count},
                   buffers[patches_buffer] + (row - rows.begin) * patch_stride);
    }
    return {buffers[patches_buffer], length(rows), patch_words, patch_stride, 1};
  }

  // Those of some pixels of one output row, as [y, x, channel]. Where a window's row is dense, it is copied as one.
  void copy_patches(const float* image, int64_t output_y, Range pixels, float* patches) const {
    const Window height = problem.height, width = problem.width;
    const int64_t count = channels, run = width.kernel * count, step = problem.pixel_stride, pitch = patch_stride;
    const Floats padding = (Floats)splat<lane_count>(int32_t(problem.padding));
    const int64_t last_dense = width.dilation == 1 && step == count ? width.input - width.kernel : -1;
    for (int64_t i = 0, y = output_y * height.stride - height.padding; i < height.kernel; ++i, y += height.dilation) {
      const float* row = image + y * problem.row_stride;
      float* patch = patches + i * run;
      int64_t left = pixels.begin * width.stride - width.padding;
      for (int64_t n = length(pixels); n > 0; --n, left += width.stride, patch += pitch) {
        if (y < 0 || y >= height.input) {
          append_padding(patch, padding, run);
        } else if (left >= 0 && left <= last_dense) {
          append(patch, row + left * step, run);
        } else {
          float* to = patch;
          for (int64_t j = 0, x = left; j < width.kernel; ++j, x += width.dilation) {
            to = x >= 0 && x < width.input ? append(to, row + x * step, count) : append_padding(to, padding, count);
          }
        }
      }
    }
  }

  enum { sums_buffer, patches_buffer };
  const PackedTiles& kind;
  const Team& team;
  const PackedConvolution& problem;
  const Epilogue& epilogue;
  const int64_t channels, filters, patch_words, depth, group_lines;  // Of one group. The depth is the weights'.
  const bool in_place;
  bool stay_cached, is_warm = false;
  int64_t block_rows, block_depth, block_columns, sums_stride, patch_stride;
  float* buffers[2];
};

}  // namespace kiln
