// Strided matrices, and the integer and vector helpers that all routines share.
#pragma once
#include "arithmetic.h"
#include "contraction.h"
#include "loops.h"

// For what is called from many places: one copy builds sooner.
#define KILN_NOINLINE __attribute__((noinline))

namespace kiln {

#if defined(KILN_EMULATE_AVX512)  // So that tests can run the shapes of its tiles on any processor.
constexpr int lane_count = 16, register_count = 32;
#else
constexpr int lane_count = vector_bytes / sizeof(float), register_count = vector_registers;
#endif

constexpr int line_bytes = 64;
constexpr int line_floats = line_bytes / sizeof(float);

using Floats = Vec<float, lane_count>;

constexpr int64_t clamped(int64_t value, int64_t low, int64_t high) { return lesser(greater(value, low), high); }
constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }
constexpr int64_t length(Range range) { return range.end - range.begin; }

// An odd number of lines, so that rows this far apart fall into different cache sets.
constexpr int64_t odd_lines(int64_t floats) { return round_up(floats, line_floats) | line_floats; }

// The size of the fewest near-equal pieces of `count`, each a multiple of `unit` and about `limit` at most.
constexpr int64_t even_piece(int64_t count, int64_t limit, int64_t unit) {
  return round_up(count <= limit ? count : divide_up(count, divide_up(count, limit)), unit);
}

// Piece `index` of `count` items cut into `parts` at multiples of `unit`.
constexpr Range part_of(int64_t count, int64_t unit, int64_t index, int64_t parts) {
  if (parts == 1) return {0, count};
  const int64_t units = divide_up(count, unit);
  return {units * index / parts * unit, lesser(units * (index + 1) / parts * unit, count)};
}

template <class T>
struct View {
  const T* data;
  int64_t rows, columns, row_stride, column_stride;

  const T* at(int64_t row, int64_t column) const { return data + row * row_stride + column * column_stride; }
  View transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  View slice(Range some_rows, Range some_columns) const {
    return {at(some_rows.begin, some_columns.begin), length(some_rows), length(some_columns), row_stride,
            column_stride};
  }
};

// A batch of equally shaped matrices, which generated code locates one at a time.
template <class T>
struct Batch {
  const void* (*locate)(const int64_t* arguments, int64_t batch);
  const int64_t* arguments;
  View<T> shape;

  // The stride of an axis of one element means nothing, so such an axis counts as contiguous.
  static Batch of(const Matrices& matrices, int64_t rows, int64_t columns, const Epilogue& epilogue) {
    const int64_t row_stride = rows == 1 ? 1 : matrices.row_stride;
    const int64_t column_stride = columns == 1 ? 1 : matrices.column_stride;
    return {matrices.locate, epilogue.arguments, {nullptr, rows, columns, row_stride, column_stride}};
  }

  // A batch of one matrix, whose address stands in for the arguments.
  static Batch of(const View<T>& matrix) {
    const auto itself = [](const int64_t* data, int64_t) -> const void* { return data; };
    const Epilogue address = {nullptr, reinterpret_cast<const int64_t*>(matrix.data)};
    return of({itself, matrix.row_stride, matrix.column_stride}, matrix.rows, matrix.columns, address);
  }

  Batch transposed() const { return {locate, arguments, shape.transposed()}; }
  View<T> operator[](int64_t batch) const {
    View<T> matrix = shape;
    matrix.data = static_cast<const T*>(locate(arguments, batch));
    return matrix;
  }
};

// Carves a thread's scratch, or what the team shares, into line-aligned buffers of the given sizes. Each is followed by
// a spare line, which is what an epilogue may read past a tile. False when there is no memory.
template <int Count>
bool reserve_buffers(const Team& team, const int64_t (&floats)[Count], float* (&buffers)[Count], bool is_shared = false) {
  int64_t offsets[Count + 1] = {};
  for (int i = 0; i < Count; ++i) offsets[i + 1] = offsets[i] + round_up(floats[i], line_floats) + line_floats;
  const size_t bytes = offsets[Count] * sizeof(float);
  float* memory = static_cast<float*>(is_shared ? team.shared(bytes) : team.scratch(bytes));
  if (!memory) return false;
  for (int i = 0; i < Count; ++i) buffers[i] = memory + offsets[i];
  return true;
}

}  // namespace kiln
