// The gradient of a convolution's weight, as patches[tap, pixel] @ gradient[pixel, filter] for each group.
//
// Here a tap is a row of the patches of all groups together: one input channel at one place in the window.
// A thread keeps the sums for a block of taps and filters, and passes over its pixels a chunk at a time.
#include "dot.h"
#include "patches.h"
#include "plan.h"

namespace kiln {
namespace {

Convolution as_one_group(Convolution convolution) {
  convolution.groups = 1;
  return convolution;
}

class WeightGradients {
 public:
  WeightGradients(const Team& team, const WeightGradient& problem, const Epilogue& epilogue)
      : team(team),
        problem(problem),
        convolution(problem.convolution),
        epilogue(epilogue),
        patches(as_one_group(convolution)),
        group_taps(patches.depth() / convolution.groups),
        filters(convolution.output_channels / convolution.groups),
        pixels(convolution.height.output * convolution.width.output),
        by_dots(filters <= lane_count / 4) {}

  void run() {
    const int64_t taps = patches.depth(), window = convolution.height.kernel * convolution.width.kernel;
    const int64_t block_filters = even_piece(filters, packed_budget / 384, lane_count);
    const int64_t filter_blocks = divide_up(filters, block_filters);
    // Whole channels share the work of finding a window's borders.
    const int64_t tap_unit = window <= 64 ? window : 1;
    const Range span = part_of(problem.parts * filter_blocks * taps, tap_unit, team.rank, team.size);
    if (length(span) <= 0) return;

    const int64_t most_taps = lesser(length(span), taps);
    const int64_t block_taps = even_piece(most_taps, by_dots ? lesser(16 * window, 288) : 576, tap_unit);
    band_taps = even_piece(block_taps, 144, 2 * tap_unit);  // Even, or its spare rows would add to the next band.
    sums_stride = by_dots ? round_up(block_taps + dot_rows, lane_count) : block_filters | line_floats;
    result_stride = round_up(block_taps + dot_rows, lane_count);
    const int64_t floats[buffer_count] = {
        band_taps * chunk_stride,
        by_dots ? filters * chunk_stride : packed_floats(chunk_stride, block_filters),
        (by_dots ? filters : block_taps + spare_rows) * sums_stride,
        lane_count * result_stride,
    };
    if (!reserve_buffers(team, floats, buffers)) return;

    for (int64_t position = span.begin, count; position < span.end; position += count) {
      const int64_t tap = position % taps, filter = position / taps % filter_blocks * block_filters;
      const int64_t end = by_dots ? taps : round_up(tap + 1, group_taps);
      count = lesser(block_taps, lesser(end - tap, span.end - position));
      sum_block(position / taps / filter_blocks, {tap, tap + count}, {filter, lesser(filter + block_filters, filters)});
    }
  }

 private:
  // Packing writes whole vectors past a chunk's end. An odd number of lines spreads the rows over the cache sets.
  static constexpr int64_t longest_chunk = 256, chunk_stride = longest_chunk + line_floats;

  enum Buffer { patches_buffer, gradient_buffer, sums_buffer, result_buffer, buffer_count };

  void sum_block(int64_t part, Range taps, Range some_filters) {
    const Range share = part_of(convolution.images * pixels, lane_count, part, problem.parts);
    const int64_t sums_floats = (by_dots ? filters : length(taps) + spare_rows) * sums_stride;
    __builtin_memset(buffers[sums_buffer], 0, sums_floats * sizeof(float));
    const int64_t size = even_piece(length(share), longest_chunk, lane_count);
    for (int64_t first = share.begin; first < share.end; first += size) {
      const Range chunk = {first, lesser(first + size, share.end)};
      if (by_dots) {
        add_dots(taps, chunk);
      } else {
        add_product(taps, some_filters, chunk, {chunk.end, lesser(chunk.end + size, share.end)});
      }
    }
    for_each_group(taps, [&](int64_t group, Range some) {
      const int64_t column = some.begin - group * group_taps;
      const float* sums = buffers[sums_buffer];
      if (by_dots) return deliver({sums + some.begin - taps.begin, sums_stride, part, group * filters, filters, column, length(some)});
      for (int64_t filter = some_filters.begin; filter < some_filters.end; filter += lane_count, sums += lane_count) {
        const int64_t count = lesser(some_filters.end - filter, lane_count);
        copy_matrix<float>({sums, count, length(some), 1, sums_stride}, buffers[result_buffer], result_stride);
        deliver({buffers[result_buffer], result_stride, part, group * filters + filter, count, column, length(some)});
      }
    });
  }

  // For taps of one group. The patches are broadcast and the filters lie along the vectors.
  void add_product(Range taps, Range some_filters, Range chunk, Range next) {
    const int64_t first_filter = taps.begin / group_taps * filters + some_filters.begin, count = length(some_filters);
    const Panels<float> panels = packed_layout(buffers[gradient_buffer], chunk_stride, count);
    for_each_image(chunk, [&](Range piece) {
      for (int64_t column = 0; column < count; column += panel_columns) {
        const View<float> rows = gradient(first_filter + column, lesser(count - column, panel_columns), piece);
        float* out = buffers[gradient_buffer] + panels.offset(column) + (piece.begin - chunk.begin) * panels.depth_stride;
        copy_matrix(rows.transposed(), out, panels.depth_stride);
      }
    });
    Upcoming upcoming;
    if (length(next) > 0) {
      const int64_t steps = count_steps(length(taps), length(chunk), count);
      upcoming = {Lookahead(patches.source(0, taps, next), steps), Lookahead(gradient(first_filter, count, next), steps)};
    }
    for (int64_t tap = taps.begin; tap < taps.end; tap += band_taps) {
      const Sums sums = {buffers[sums_buffer] + (tap - taps.begin) * sums_stride, sums_stride, true};
      multiply(pack_patches({tap, lesser(tap + band_taps, taps.end)}, chunk), 0, panels, sums, upcoming);
    }
  }

  // For groups with too few filters to fill a vector, as in a depthwise convolution. The pixels lie along the vectors.
  void add_dots(Range taps, Range chunk) {
    for (int64_t tap = taps.begin; tap < taps.end; tap += band_taps) {
      const Range band = {tap, lesser(tap + band_taps, taps.end)};
      const View<float> rows = pack_patches(band, chunk);
      for_each_group(band, [&](int64_t group, Range some) {
        View<float> vectors = gradient(group * filters, filters, chunk);
        if (vectors.columns < length(chunk)) {
          for_each_image(chunk, [&](Range piece) {
            copy_matrix(gradient(group * filters, filters, piece), buffers[gradient_buffer] + piece.begin - chunk.begin, chunk_stride);
          });
          vectors = {buffers[gradient_buffer], filters, length(chunk), chunk_stride, 1};
        }
        multiply_by_dots(vectors, rows.slice({some.begin - tap, some.end - tap}, {0, rows.columns}), buffers[result_buffer], result_stride);
        for (int64_t filter = 0; filter < filters; ++filter) {
          float* sums = buffers[sums_buffer] + filter * sums_stride + some.begin - taps.begin;
          for (int64_t i = 0; i < length(some); ++i) sums[i] += buffers[result_buffer][filter * result_stride + i];
        }
      });
    }
  }

  KILN_NOINLINE View<float> pack_patches(Range taps, Range chunk) const {
    float* buffer = buffers[patches_buffer];
    if (patches.pointwise() && pixels >= lane_count) {
      for_each_image(chunk, [&](Range piece) {
        copy_matrix(patches.source(0, taps, piece), buffer + piece.begin - chunk.begin, chunk_stride);
      });
    } else {
      patches.fill(0, taps, chunk, buffer, {buffer, length(chunk), chunk_stride, panel_columns});
    }
    return {buffer, length(taps), length(chunk), chunk_stride, 1};
  }

  // A row for each filter, with those of the pixels that lie in their first image.
  View<float> gradient(int64_t first_filter, int64_t count, Range some_pixels) const {
    const int64_t image = some_pixels.begin / pixels, pixel = some_pixels.begin % pixels;
    return {problem.gradient + image * problem.image_stride + first_filter * problem.channel_stride + pixel, count,
            lesser(length(some_pixels), pixels - pixel), problem.channel_stride, 1};
  }

  template <class Visit>
  static void for_each_piece(Range whole, int64_t size, Visit visit) {
    for (int64_t index = whole.begin / size; index * size < whole.end; ++index) {
      visit(index, Range{greater(index * size, whole.begin), lesser((index + 1) * size, whole.end)});
    }
  }

  template <class Visit>
  void for_each_group(Range taps, Visit visit) const {
    for_each_piece(taps, group_taps, visit);
  }

  template <class Visit>
  void for_each_image(Range chunk, Visit visit) const {
    for_each_piece(chunk, pixels, [&](int64_t, Range piece) { visit(piece); });
  }

  void deliver(const Tile& tile) const { epilogue.apply(team, epilogue.arguments, tile); }

  const Team& team;
  const WeightGradient& problem;
  const Convolution& convolution;
  const Epilogue& epilogue;
  const Patches patches;
  const int64_t group_taps, filters, pixels;  // Of one group, and of one image.
  const bool by_dots;
  int64_t band_taps, sums_stride, result_stride;
  float* buffers[buffer_count];
};

}  // namespace

KILN_EXPORT void kiln_weight_gradient(const Team& team, const WeightGradient& problem, const Epilogue& epilogue) {
  WeightGradients(team, problem, epilogue).run();
}

}  // namespace kiln
