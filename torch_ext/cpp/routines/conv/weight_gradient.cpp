// The gradient of a convolution's weight, as the GEMM im2col[tap, pixel] @ gradient[pixel, filter] for each group.
//
// Here a tap is one input channel at one place in the window. A thread keeps the sums for a block of taps and
// filters, and passes over its pixels a chunk at a time. Im2col are broadcast, and filters lie along the vectors.
#include "correlation.h"
#include "blocking.h"

namespace kiln {
namespace {

class PatchGradient {
 public:
  PatchGradient(const Team& team, const WeightGradient& problem, const Epilogue& epilogue)
      : team(team),
        problem(problem),
        convolution(problem.convolution),
        epilogue(epilogue),
        im2col(convolution),
        filters(convolution.output_channels / convolution.groups),
        pixels(convolution.height.output * convolution.width.output) {}

  void run() {
    const int64_t taps = im2col.depth(), window = convolution.height.kernel * convolution.width.kernel;
    const int64_t block_filters = even_piece(filters, widest_filters, lane_count);
    const int64_t filter_blocks = divide_up(filters, block_filters), blocks = convolution.groups * filter_blocks;
    // Whole channels share the work of finding a window's borders.
    const int64_t tap_unit = window <= 64 ? window : 1;
    const Range span = part_of(problem.parts * blocks * taps, tap_unit, team.rank, team.size);
    if (length(span) <= 0) return;

    const int64_t block_taps = even_piece(lesser(length(span), taps), max_taps, tap_unit);
    // Even, or its spare rows would add to the next band.
    band_taps = even_piece(block_taps, max_band_taps, 2 * tap_unit);
    sums_stride = odd_lines(block_filters);
    result_stride = odd_lines(block_taps);
    const int64_t floats[buffer_count] = {band_taps * chunk_stride, packed_floats(chunk_stride, block_filters),
                                          (block_taps + spare_rows) * sums_stride, lane_count * result_stride};
    if (!reserve_buffers(team, floats, buffers)) return;

    Tasks tasks = team.tasks({0, divide_up(length(span), block_taps)});
    for (int64_t position = span.begin, count; position < span.end; position += count) {
      const int64_t tap = position % taps, block = position / taps % blocks;
      count = lesser(block_taps, lesser(taps - tap, span.end - position));
      if (!tasks.includes((position - span.begin) / block_taps)) continue;
      const int64_t group = block / filter_blocks, first = group * filters;
      const int64_t filter = block % filter_blocks * block_filters;
      sum_block(position / taps / blocks,
                {group, {tap, tap + count}, {first + filter, first + lesser(filter + block_filters, filters)}});
    }
  }

 private:
  static constexpr int64_t widest_filters = packed_budget / 384, max_taps = 576, max_band_taps = 144;
  // Packing writes whole vectors past a chunk's end. An odd number of lines spreads the rows over the cache sets.
  static constexpr int64_t longest_chunk = 256, chunk_stride = longest_chunk + line_floats;

  enum Buffer { im2col_buffer, gradient_buffer, sums_buffer, result_buffer, buffer_count };

  struct Block {
    int64_t group;
    Range taps, filters;  // Within the group, and among those of all groups.
  };

  void sum_block(int64_t part, const Block& block) {
    const Range share = part_of(convolution.images * pixels, lane_count, part, problem.parts);
    const float* sums = buffers[sums_buffer];
    __builtin_memset(buffers[sums_buffer], 0, (length(block.taps) + spare_rows) * sums_stride * sizeof(float));
    const int64_t size = even_piece(length(share), longest_chunk, lane_count);
    for (int64_t first = share.begin; first < share.end; first += size) {
      const int64_t end = lesser(first + size, share.end);
      add_chunk(block, {first, end}, {end, lesser(end + size, share.end)});
    }
    for (int64_t filter = block.filters.begin; filter < block.filters.end; filter += lane_count, sums += lane_count) {
      const int64_t count = lesser(block.filters.end - filter, lane_count), taps = length(block.taps);
      copy_matrix<float>({sums, count, taps, 1, sums_stride}, buffers[result_buffer], result_stride);
      epilogue.apply(team, epilogue.arguments,
                     {buffers[result_buffer], result_stride, part, filter, count, block.taps.begin, taps});
    }
  }

  void add_chunk(const Block& block, Range chunk, Range next) {
    const Panels<float> panels = pack_gradient(block.filters, chunk);
    Upcoming upcoming;
    if (length(next) > 0) {
      const int64_t steps = count_steps(length(block.taps), length(chunk), panels.columns);
      upcoming = {Prefetcher(im2col.source(block.group, block.taps, next), steps),
                  Prefetcher(gradient(block.filters, next), steps)};
    }
    for (int64_t tap = block.taps.begin; tap < block.taps.end; tap += band_taps) {
      const View<float> band = pack_im2col(block.group, {tap, lesser(tap + band_taps, block.taps.end)}, chunk);
      float* sums = buffers[sums_buffer] + (tap - block.taps.begin) * sums_stride;
      multiply(band, 0, panels, {sums, sums_stride, true}, upcoming);
    }
  }

  Panels<float> pack_gradient(Range some_filters, Range chunk) const {
    const Panels<float> panels = packed_layout(buffers[gradient_buffer], chunk_stride, length(some_filters));
    for (int64_t first = chunk.begin; first < chunk.end; first = round_up(first + 1, pixels)) {
      const View<float> piece = gradient(some_filters, {first, chunk.end}).transposed();
      float* out = buffers[gradient_buffer] + (first - chunk.begin) * panels.depth_stride;
      for (int64_t column = 0; column < piece.columns; column += panel_columns, out += panels.panel_stride) {
        const Range columns = {column, lesser(column + panel_columns, piece.columns)};
        copy_matrix(piece.slice({0, piece.rows}, columns), out, panels.depth_stride);
      }
    }
    return panels;
  }

  View<float> pack_im2col(int64_t group, Range taps, Range chunk) const {
    float* buffer = buffers[im2col_buffer];
    if (im2col.pointwise() && pixels >= lane_count) {
      for (int64_t first = chunk.begin; first < chunk.end; first = round_up(first + 1, pixels)) {
        copy_matrix(im2col.source(group, taps, {first, chunk.end}), buffer + first - chunk.begin, chunk_stride);
      }
    } else {
      im2col.fill(group, taps, chunk, buffer, {buffer, length(chunk), chunk_stride, panel_columns});
    }
    return {buffer, length(taps), length(chunk), chunk_stride, 1};
  }

  // A row for each filter, with those of the pixels that lie in their first image.
  View<float> gradient(Range some_filters, Range some_pixels) const {
    const int64_t image = some_pixels.begin / pixels, pixel = some_pixels.begin % pixels;
    return {problem.gradient + image * problem.image_stride + some_filters.begin * problem.channel_stride + pixel,
            length(some_filters), lesser(length(some_pixels), pixels - pixel), problem.channel_stride, 1};
  }

  const Team& team;
  const WeightGradient& problem;
  const Convolution& convolution;
  const Epilogue& epilogue;
  const Im2col im2col;
  const int64_t filters, pixels;  // Of one group, and of one image.
  int64_t band_taps, sums_stride, result_stride;
  float* buffers[buffer_count];
};

}  // namespace

KILN_EXPORT void kiln_weight_gradient(const Team& team, const WeightGradient& problem, const Epilogue& epilogue) {
  if (const Correlation correlation(problem); correlation.suits()) return correlation.run(team, epilogue);
  PatchGradient(team, problem, epilogue).run();
}

}  // namespace kiln
