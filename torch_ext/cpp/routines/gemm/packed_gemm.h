// The GEMM over packed weights of any format: activations[row, depth] @ weights[depth, column].
//
// A block of the weights stays in the second-level cache while bands of rows pass over it, and the next block is fetched
// meanwhile. A linear layer or 1 x 1 convolution reads its rows in place. Any other convolution copies them out (im2col).
#pragma once
#include "broadcast_microkernel.h"

namespace kiln {

constexpr int64_t weights_budget = 128 * 1024;  // Bytes.
constexpr int64_t pixels_budget = (lane_count >= 16 ? 384 : 256) * 1024 / sizeof(float);
constexpr int64_t widest_block = 256;
// One row reads each weight once, so its blocks need fit no cache. Its streams start cold in each.
constexpr int64_t row_budget = 1024 * 1024, widest_row_block = 1024;
constexpr int64_t min_block_rows = 192;  // Each block of rows reads the weights again.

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

class PackedGemmRunner {
 public:
  PackedGemmRunner(const Microkernel& kernel, const Team& team, const PackedGemm& problem, const Epilogue& epilogue)
      : kernel(kernel),
        team(team),
        problem(problem),
        epilogue(epilogue),
        channels(problem.input_channels / problem.groups),
        filters(problem.output_channels / problem.groups),
        row_words(channels * problem.height.kernel * problem.width.kernel),
        depth(divide_up(row_words, kernel.input_words)),
        group_panels(divide_up(filters, panel_width)),
        band_rows(kernel.band_rows),
        in_place(is_matrix(problem) && row_words == depth * kernel.input_words) {}

  // Multiplies these rows by the weights of one expert, which for an ordinary layer is the first.
  KILN_NOINLINE void run(int64_t expert, Range all_rows) {
    const float row_cost = problem.groups > 1 ? 0 : kernel.prepare ? 2 : in_place ? 0.25f : 0.4f;
    const Part part = packed_part(team, problem, length(all_rows), problem.groups * group_panels, row_cost);
    const Range panels = part.columns;
    if (part.empty() || !reserve(length(part.rows), lesser(length(panels) * panel_width, filters))) return;
    // An item is a block of rows by a block of columns, through the whole depth.
    const Range groups = {panels.begin / group_panels, divide_up(panels.end, group_panels)};
    const int64_t column_blocks = divide_up(lesser(length(panels) * panel_width, filters), block_columns);
    Tasks tasks = team.tasks({0, divide_up(length(part.rows), block_rows) * length(groups) * column_blocks});
    for (int64_t row = part.rows.begin, item = 0; row < part.rows.end; row += block_rows) {
      const Range rows = {all_rows.begin + row, all_rows.begin + lesser(row + block_rows, part.rows.end)};
      for (int64_t group = groups.begin; group < groups.end; ++group, item += column_blocks) {
        const int64_t first = group * group_panels;
        const Range columns = {greater(panels.begin - first, 0) * panel_width,
                               lesser((panels.end - first) * panel_width, filters)};
        PackedWeights weights(kernel, problem.weight, depth);
        weights.data += (expert + group) * group_panels * weights.panel_bytes;
        multiply_rows(tasks, item, group, weights, rows, columns, row + block_rows < part.rows.end);
      }
    }
  }

 private:
  static bool is_matrix(const PackedGemm& problem) {
    const auto is_pointwise = [](const Window& w) { return w.kernel == 1 && w.stride == 1 && w.padding == 0; };
    const int64_t row = problem.width.input * problem.pixel_stride, image = problem.height.input * row;
    return is_pointwise(problem.height) && is_pointwise(problem.width) &&
           (problem.height.input == 1 || problem.row_stride == row) &&
           (problem.images == 1 || problem.image_stride == image);
  }

  // Chooses the blocks for one part's rows and columns.
  bool reserve(int64_t rows, int64_t columns) {
    widens = kernel.widen && rows >= kernel.widened_rows;
    const int64_t group_bytes = widens ? kernel.input_words * line_bytes : kernel.group_bytes;
    chain = even_piece(depth, kernel.widen ? longest_chain / kernel.input_words : longest_chain * line_bytes / group_bytes,
                       kernel.depth_unit);
    // A few rows go down each panel to its end, so that the weights are read in the order that they lie.
    block_depth = rows <= streaming_rows ? depth : chain;
    const int64_t run = rows == 1 ? gemv_columns : greater(widest_tile(problem) * lane_count, panel_width);
    const int64_t fitting = rows == 1 ? lesser(row_budget * panel_width / (depth * group_bytes), widest_row_block)
                                      : lesser(weights_budget * panel_width / (chain * group_bytes), widest_block);
    block_columns = even_piece(columns, greater(fitting, run) / run * run, run);
    // Weights that stay in cache cost nothing to read again, and then small blocks of rows stay in cache too.
    stay_cached = depth * group_bytes * divide_up(columns, panel_width) <= 2 * weights_budget && problem.groups == 1;
    const int64_t left_words = depth * kernel.left_words;
    block_rows = !stay_cached ? even_piece(rows, greater(pixels_budget / left_words, min_block_rows), 1)
                              : lesser((widens ? 4 : 2) * band_rows, rows);
    is_warm = false, widened_block = nullptr;
    sums_stride = odd_lines(lesser(block_columns, columns));
    im2col_stride = odd_lines(depth * kernel.input_words + lane_count);
    prepared_stride = odd_lines(left_words);
    const int64_t floats[] = {(block_depth < depth ? block_rows : band_rows) * sums_stride,
                              in_place ? 0 : block_rows * im2col_stride, kernel.prepare ? block_rows * prepared_stride : 0,
                              widens ? block_depth * kernel.input_words * block_columns : 0};
    return reserve_buffers(team, floats, buffers);
  }

  void multiply_rows(Tasks& tasks, int64_t item, int64_t group, const PackedWeights& weights, Range rows, Range columns,
                     bool more_rows) {
    View<float> left = {};
    const auto columns_from = [&](int64_t first) { return Range{first, lesser(first + block_columns, columns.end)}; };
    const auto depth_from = [&](int64_t first) { return Range{first, lesser(first + block_depth, depth)}; };
    for (Range some = columns_from(columns.begin); length(some) > 0; some = columns_from(some.end)) {
      if (!tasks.includes(item++)) continue;
      if (left.rows == 0) left = prepared(activations(group, rows));
      for (Range piece = depth_from(0); length(piece) > 0; piece = depth_from(piece.end)) {
        const bool is_last = piece.end == depth;
        const Range next = !is_last ? some : columns_from(some.end == columns.end && more_rows ? columns.begin : some.end);
        const bool fetches = !is_warm && left.rows > streaming_rows;  // The tiles of fewer rows fetch for themselves.
        multiply_block({&problem, rows.begin, group * filters + some.begin}, left, weights, piece, some,
                       fetches ? weights.memory(depth_from(is_last ? 0 : piece.end), next) : View<char>{});
      }
    }
    is_warm |= stay_cached && left.rows > 0;
  }

  // `piece` counts K groups, and `next` is the memory of the block after this one.
  void multiply_block(Destination place, const View<float>& left, PackedWeights weights, Range piece, Range columns,
                      const View<char>& next) {
    const bool is_first = piece.begin == 0, is_last = piece.end == depth;
    const Range words = {piece.begin * kernel.left_words, piece.end * kernel.left_words};
    const Microkernel& used = widens ? microkernel<Broadcast<InFloat32>> : kernel;
    if (widens) {
      const char* block = weights.at(piece.begin, columns.begin);  // A layer of one block keeps it for all its rows.
      if (block != widened_block) widened(kernel, weights, piece, columns, buffers[widened_buffer]), widened_block = block;
      piece = {0, length(words)}, columns = {0, length(columns)};
      weights = PackedWeights(used, buffers[widened_buffer], length(words));
    }
    const int64_t widest = widest_tile(problem), first_row = place.row;
    Prefetcher upcoming;
    if (next.rows > 0) upcoming = Prefetcher(next, Tiling(used, left.rows, length(columns), widest).steps(length(piece)));
    for (Range band = {0, 0}; band.end < left.rows;) {
      const int64_t rest = left.rows - band.end;
      band = {band.end, band.end + (rest <= band_rows ? rest : rest < band_rows * 3 / 2 ? band_rows / 2 : band_rows)};
      float* sums = buffers[sums_buffer] + (block_depth < depth ? band.begin * sums_stride : 0);
      place.row = first_row + band.begin;
      Tiling(used, length(band), length(columns), widest)
          .multiply(left.slice(band, words), weights, piece.begin, columns.begin, widens ? length(piece) : chain,
                    {sums, sums_stride, !is_first}, upcoming, is_last ? &place : nullptr);
      if (!is_last) continue;
      epilogue.apply(team, epilogue.arguments,
                     {sums, sums_stride, 0, place.row, length(band), place.column, length(columns)});
    }
  }

  View<float> prepared(const View<float>& rows) const {
    if (!kernel.prepare) return rows;
    for (int64_t row = 0; row < rows.rows; ++row) {
      kernel.prepare(rows.at(row, 0), depth, buffers[prepared_buffer] + row * prepared_stride);
    }
    return {buffers[prepared_buffer], rows.rows, depth * kernel.left_words, prepared_stride, 1};
  }

  // Copied rows end in zeros, up to a whole K group.
  View<float> activations(int64_t group, Range rows) const {
    const float* input = problem.input + group * channels;
    const int64_t words = depth * kernel.input_words;
    if (in_place) return {input + rows.begin * problem.pixel_stride, length(rows), words, problem.pixel_stride, 1};
    const int64_t across = problem.width.output, down = problem.height.output;
    for (int64_t row = rows.begin, count; row < rows.end; row += count) {
      const int64_t x = row % across, y = row / across % down;
      count = lesser(rows.end - row, across - x);
      im2col(input + row / across / down * problem.image_stride, y, {x, x + count},
             buffers[im2col_buffer] + (row - rows.begin) * im2col_stride);
    }
    for (int64_t row = 0; row < length(rows) && words > row_words; ++row) {
      append_padding(buffers[im2col_buffer] + row * im2col_stride + row_words, Floats{}, words - row_words);
    }
    return {buffers[im2col_buffer], length(rows), words, im2col_stride, 1};
  }

  // The windows of some pixels of one output row, as [y, x, channel]. Where a window's row is dense, it is copied as one.
  void im2col(const float* image, int64_t output_y, Range pixels, float* out) const {
    const Window height = problem.height, width = problem.width;
    const int64_t count = channels, run = width.kernel * count, step = problem.pixel_stride, pitch = im2col_stride;
    const Floats padding = (Floats)splat<lane_count>(int32_t(problem.padding));
    const int64_t last_dense = width.dilation == 1 && step == count ? width.input - width.kernel : -1;
    for (int64_t i = 0, y = output_y * height.stride - height.padding; i < height.kernel; ++i, y += height.dilation) {
      const float* row = image + y * problem.row_stride;
      float* patch = out + i * run;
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

  enum { sums_buffer, im2col_buffer, prepared_buffer, widened_buffer };
  const Microkernel& kernel;
  const Team& team;
  const PackedGemm& problem;
  const Epilogue& epilogue;
  const int64_t channels, filters, row_words, depth, group_panels;  // Of one group of filters. The depth counts K groups.
  const int64_t band_rows;
  const bool in_place;
  bool widens, stay_cached, is_warm;
  const char* widened_block;
  int64_t block_rows, block_depth, block_columns, chain, sums_stride, im2col_stride, prepared_stride;
  float* buffers[4];
};

inline void run_packed_gemm(const Microkernel& kernel, const Team& team, const PackedGemm& problem,
                            const Epilogue& epilogue) {
  const auto multiply = [&](const Team& team, int64_t expert, Range rows) {
    PackedGemmRunner(kernel, team, problem, epilogue).run(expert, rows);
    if (kernel.finish) kernel.finish();
  };
  const int64_t rows = problem.images * problem.height.output * problem.width.output;
  if (!problem.experts.ends) return multiply(team, 0, {0, rows});
  for_each_expert(team, problem.experts, rows, problem.output_channels, epilogue, multiply);
}

}  // namespace kiln
