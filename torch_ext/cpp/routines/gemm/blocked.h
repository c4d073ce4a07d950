// The cache-blocked GEMM behind matmul and convolution.
//
// A thread packs a block of the right operand into its own second-level cache, then passes the rows of the left
// operand over it, in place, a band at a time. Threads share nothing and never wait for each other.
//
// A `Product` provides:
//   View<T> left(batch)
//   Panels<float> pack(batch, depth, columns, buffer)   a block of the right operand
//   View<T> source(batch, depth, columns)               the memory that `pack` will read
//   void deliver(tile)                                  finished sums
#pragma once
#include "dot.h"
#include "pack.h"
#include "blocking.h"

namespace kiln {

struct Block {
  int64_t batch;
  Range rows, depth, columns;

  bool has_panels_of(const Block& other) const {
    return batch == other.batch && depth.begin == other.depth.begin && columns.begin == other.columns.begin;
  }
};

// One part's blocks in order. Depth runs fastest, then columns, rows and batches. Where one block has all the depth,
// rows run before columns, and so share their packed panels.
class Schedule {
 public:
  Schedule(const Shape& shape, const Grid& grid, int rank)
      : depth(shape.depth), columns(shape.columns), padded_columns(round_up(shape.columns, lane_count)) {
    const Part part = grid.part(rank, shape.rows, shape.row_unit(), shape.batches * padded_columns, lane_count);
    rows = part.rows, span = part.columns;
    if (!empty()) sizes = choose_block_sizes(shape, length(rows), lesser(length(span), columns));
  }

  bool empty() const { return length(rows) <= 0 || length(span) <= 0; }

  Block first() const { return first_of(span.begin / padded_columns); }

  // False after the last block.
  bool advance(Block& block) const {
    if (next_piece(block.depth, sizes.depth, {0, depth})) return true;
    const bool shares_panels = sizes.depth >= depth;
    if (shares_panels && next_piece(block.rows, sizes.rows, rows)) return true;
    if (next_piece(block.columns, sizes.columns, columns_of(block.batch))) return true;
    if (!shares_panels && next_piece(block.rows, sizes.rows, rows)) return true;
    block = first_of(block.batch + 1);
    return length(block.columns) > 0;
  }

  // Blocks that differ only in their depth count as one.
  int64_t count() const {
    const int64_t first = span.begin / padded_columns, last = (span.end - 1) / padded_columns;
    const auto across = [&](int64_t batch) { return divide_up(length(columns_of(batch)), sizes.columns); };
    const int64_t later = last > first ? (last - first - 1) * across(first + 1) + across(last) : 0;
    return (across(first) + later) * divide_up(length(rows), sizes.rows);
  }

  BlockSizes sizes = {};

 private:
  static Range first_piece(int64_t size, Range whole) { return {whole.begin, lesser(whole.begin + size, whole.end)}; }

  // Wraps around to the first piece, and then returns false.
  static bool next_piece(Range& piece, int64_t size, Range whole) {
    const bool more = piece.end < whole.end;
    piece = first_piece(size, {more ? piece.end : whole.begin, whole.end});
    return more;
  }

  Range columns_of(int64_t batch) const {
    return {greater(span.begin - batch * padded_columns, 0), lesser(span.end - batch * padded_columns, columns)};
  }

  Block first_of(int64_t batch) const {
    return {batch, first_piece(sizes.rows, rows), first_piece(sizes.depth, {0, depth}),
            first_piece(sizes.columns, columns_of(batch))};
  }

  int64_t depth, columns, padded_columns;
  Range rows = {}, span = {};
};

template <class Product>
class BlockedProduct {
 public:
  BlockedProduct(const Product& product, const Shape& shape) : product(product), shape(shape) {}

  void run(const Team& team, const Grid& grid) {
    const Schedule schedule(shape, grid, team.rank);
    if (schedule.empty()) return;
    Block block = schedule.first();
    auto left = product.left(block.batch);
    widens_left = sizeof(*left.data) != sizeof(float);
    packs_strips = !widens_left && wants_packed_strips(left) && schedule.sizes.columns > lane_count;
    band_rows = shape.transposed ? 96 : packs_strips || (widens_left && left.column_stride != 1) ? 48 : 12;
    if (!reserve(team, schedule.sizes)) return;

    Tasks tasks = team.tasks({0, team.is_divisible ? schedule.count() : INT64_MAX});
    int64_t item = 0;
    for (bool more = true; more && tasks != nullptr; item += block.depth.begin == 0) {
      Block next = block;
      more = schedule.advance(next);
      const auto next_left = more && next.batch != block.batch ? product.left(next.batch) : left;
      if (tasks.includes(item)) {
        upcoming.panels = {};
        if (more && !next.has_panels_of(block)) {
          const int64_t steps = count_steps(length(block.rows), length(block.depth), length(block.columns));
          upcoming.panels = Prefetcher(product.source(next.batch, next.depth, next.columns), steps);
        }
        multiply_block(block, left, next_left.slice(more ? next.rows : Range{}, next.depth));
      }
      block = next;
      left = next_left;
    }
  }

 private:
  // A band takes in the last few rows rather than leave them a strip of their own.
  static constexpr int band_slack = 2;
  static constexpr int widened_rows = lane_count > 8 ? 48 : 24;  // Whole strips, and whole squares to transpose.
  static constexpr int max_stray_columns = lane_count / 4;

  enum Buffer { panels_buffer, sums_buffer, strips_buffer, strays_buffer, result_buffer, buffer_count };

  bool reserve(const Team& team, const BlockSizes& sizes) {
    const int64_t tallest_band = band_rows + band_slack;
    keeps_sums = sizes.depth < shape.depth;
    sums_stride = odd_lines(sizes.columns);
    result_stride = round_up(tallest_band, line_floats);
    const int64_t floats[buffer_count] = {
        packed_floats(sizes.depth, sizes.columns),
        ((keeps_sums ? sizes.rows : tallest_band) + spare_rows) * sums_stride,
        packs_strips  ? divide_up(tallest_band, strip_rows) * strip_floats(sizes.depth)
        : widens_left ? round_up(widened_rows + band_slack, lane_count) * odd_lines(round_up(sizes.depth, lane_count))
                      : 0,
        max_stray_columns * round_up(sizes.depth, lane_count),
        lane_count * result_stride,
    };
    return reserve_buffers(team, floats, buffers);
  }

  // `following` is the part of the left operand that the next block reads.
  template <class T>
  void multiply_block(const Block& block, const View<T>& left, const View<T>& following) {
    if (!block.has_panels_of(packed)) {
      packed = block, panels = product.pack(block.batch, block.depth, block.columns, buffers[panels_buffer]);
      strays = split_off_strays(panels, length(block.depth), left.column_stride == 1 || widens_left);
    }
    const int64_t rows_ahead = packs_strips ? band_rows : 2 * strip_rows;

    for (Range band = {0, block.rows.begin}; band.end < block.rows.end;) {
      const bool last = band.end + band_rows + band_slack >= block.rows.end;
      band = {band.end, last ? block.rows.end : band.end + band_rows};
      const View<T> rows = left.slice(band, block.depth);
      const View<T> ahead =
          band.begin + rows_ahead < block.rows.end
              ? left.slice({band.begin + rows_ahead, lesser(band.end + rows_ahead, block.rows.end)}, block.depth)
              : following.slice({0, lesser(following.rows, rows_ahead)}, {0, following.columns});
      upcoming.rows = Prefetcher(ahead, count_steps(rows.rows, rows.columns, length(block.columns)));

      float* data = buffers[sums_buffer] + (keeps_sums ? band.begin - block.rows.begin : 0) * sums_stride;
      const Sums sums = {data, sums_stride, block.depth.begin > 0};
      multiply_band(rows, panels, strays, sums);
      if (block.depth.end == shape.depth) {
        deliver({data, sums_stride, block.batch, band.begin, rows.rows, block.columns.begin, length(block.columns)});
      }
    }
  }

  void multiply_band(const View<float>& rows, const Panels<float>& panels, const View<float>& strays, const Sums& sums) {
    if (packs_strips) {
      multiply(pack_strips(rows, buffers[strips_buffer]), strip_floats(rows.columns), panels, sums, upcoming);
    } else {
      multiply(rows, 0, panels, sums, upcoming);
    }
    if (strays.rows > 0) multiply_strays(rows, strays, {sums.data + panels.columns, sums.stride, sums.accumulate});
  }

  // Rows of 16 bits that meet many panels are widened first, a few at a time. For one or two, the microkernel does it.
  template <class T>
  void multiply_band(const View<T>& rows, const Panels<float>& panels, const View<float>& strays, const Sums& sums) {
    if (rows.column_stride == 1 && panels.columns <= 2 * panel_columns && strays.rows == 0) {
      return multiply(rows, 0, panels, sums, upcoming);
    }
    const int64_t stride = odd_lines(round_up(rows.columns, lane_count));
    const int64_t height = rows.column_stride == 1 ? 2 * strip_rows : widened_rows;
    for (Range some = {0, 0}; some.end < rows.rows;) {
      some = {some.end, some.end + height + band_slack >= rows.rows ? rows.rows : some.end + height};
      copy_matrix(rows.slice(some, {0, rows.columns}), buffers[strips_buffer], stride);
      multiply_band(View<float>{buffers[strips_buffer], length(some), rows.columns, stride, 1}, panels, strays,
                    {sums.data + some.begin * sums.stride, sums.stride, sums.accumulate});
    }
  }

  // A few columns past the last whole vector would waste most lanes of another. They are taken out of `panels`
  // and returned as rows, to be multiplied as dot products.
  View<float> split_off_strays(Panels<float>& panels, int64_t depth, bool contiguous_rows) const {
    const int64_t count = panels.columns % lane_count, stride = round_up(depth, lane_count);
    if (count == 0 || count > max_stray_columns || !contiguous_rows || depth < 4 * lane_count) return {};
    panels.columns -= count;
    const View<float> columns = {panels.data + panels.offset(panels.columns), count, depth, 1, panels.depth_stride};
    gather_elements(columns, buffers[strays_buffer], stride);
    return {buffers[strays_buffer], count, depth, stride, 1};
  }

  template <class T>
  void multiply_strays(const View<T>& rows, const View<float>& strays, const Sums& sums) const {
    multiply_by_dots(strays, rows, buffers[result_buffer], result_stride);
    for (int64_t column = 0; column < strays.rows; ++column) {
      const float* dots = buffers[result_buffer] + column * result_stride;
      float* sum = sums.data + column;
      for (int64_t row = 0; row < rows.rows; ++row, sum += sums.stride) {
        *sum = sums.accumulate ? *sum + dots[row] : dots[row];
      }
    }
  }

  void deliver(const Tile& tile) const {
    if (!Product::may_transpose || !shape.transposed) return product.deliver(tile);
    for (int64_t column = 0; column < tile.columns; column += lane_count) {
      const int64_t count = lesser(tile.columns - column, lane_count);
      copy_matrix<float>({tile.data + column, count, tile.rows, 1, tile.stride}, buffers[result_buffer], result_stride);
      product.deliver(
          {buffers[result_buffer], result_stride, tile.batch, tile.column + column, count, tile.row, tile.rows});
    }
  }

  const Product& product;
  const Shape& shape;
  bool widens_left, packs_strips, keeps_sums;
  int64_t band_rows, sums_stride, result_stride;
  float* buffers[buffer_count];
  Upcoming upcoming;
  Block packed = {-1};  // The next two are its right operand.
  Panels<float> panels;
  View<float> strays;
};

}  // namespace kiln
