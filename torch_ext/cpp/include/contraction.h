// What generated code hands to the matmul, convolution and attention routines. Strides count elements.
#pragma once
#include "team.h"

namespace kiln {

// A finished block of the result, still in cache: data[i * stride + j] is result[batch, row + i, column + j].
struct Tile {
  const float* data;  // Doubles, where the problem says so.
  int64_t stride, batch, row, rows, column, columns;
};

// Routines never store their result: they pass each element exactly once to generated code, which finishes and
// stores it. That code reads whole vectors, so a tile's last row is followed by 64 readable bytes.
struct Epilogue {
  void (*apply)(const Team&, const int64_t* arguments, const Tile&);
  const int64_t* arguments;
};

// A batch of matrices. Generated code locates each one, so batches may be broadcast, repeated or of any rank.
struct Matrices {
  const void* (*locate)(const int64_t* arguments, int64_t batch);  // Takes the epilogue's arguments.
  int64_t row_stride, column_stride;                               // Any value from 0 up.
};

// A mixture of experts. Expert e has its own right operand, and takes the rows from ends[e - 1] up to ends[e].
struct Experts {
  const int32_t* ends;  // Null for an ordinary product.
  int64_t count;
};

// result[batch] (rows x columns) = left[batch] (rows x depth) @ right[batch] (depth x columns). No size is 0.
// With experts there is one batch, and they are the batches of `right`.
struct Matmul {
  int64_t batches, rows, columns, depth;
  Matrices left, right;
  int64_t left_is_half, right_is_half;  // In the routine's 16-bit type, and not in float32.
  Experts experts;
};

// result[row, :] = the places of that row's first `count` keys in order, as int32. Keys are doubles or int64.
struct Sort {
  int64_t rows, length, count, is_descending, is_stable, is_sorted, has_float_keys;
  Matrices keys;
};

// SDDMM: result[entry] = left[rows[entry], :] . right[columns[entry], :], as one row.
// Here and in the next, each operand is one matrix with a column stride of 1, and indices are int32.
struct Sddmm {
  int64_t entries, depth, dense_elements, is_double;
  Matrices left, right, rows, columns;
};

// SpMM: result[row, :] = the sum of values[entry] * dense[columns[entry], :], from starts[row] up to starts[row + 1].
struct Spmm {
  int64_t rows, width, dense_elements, is_double;
  Matrices values, starts, columns, dense;
};

// result[batch] = source[batch], whose row stride is 1. No size is 0.
struct Transposition {
  int64_t batches, rows, columns;
  Matrices source;
};

// The padding comes before the input and may be negative. Whatever lies outside the input counts as zero.
struct Window {
  int64_t input, output, kernel, stride, padding, dilation;
};

// The result is [image, output channel, y * width.output + x]. A 1-D convolution has a height of 1.
struct Convolution {
  int64_t images, groups, input_channels, output_channels;  // Channels of all groups together.
  Window height, width;
  const float* input;   // Each height x width plane is contiguous.
  int64_t image_stride, channel_stride;
  const float* weight;  // Of the routine's type. Dense [output, input / groups, height, width], or channels last.
  int64_t weight_channels_last;
};

// A large matrix that an epilogue reads or writes at each tile's own rows and columns. Null where there is none.
struct Stream {
  const void* data;
  int64_t row_bytes, element_bytes;
};

// A GEMM over packed weights, as a convolution of channels-last images: a matrix product is a 1 x 1 convolution over one
// row of pixels. The result has a row for each pixel of all images, and a column for each output channel.
// Activations of fewer than 32 bits share words, which the input's channels and strides then count.
struct PackedGemm {
  int64_t images, groups, input_channels, output_channels;  // Channels of all groups together.
  Window height, width;
  const float* input;
  int64_t image_stride, row_stride, pixel_stride;
  const void* weight;          // Panels of the routine's format, as weights/formats.py lays them out.
  int64_t winograd;            // The side of an output tile.
  int64_t vectors, row_parts;  // The microkernel's width, and the threads that divide the rows. 0 leaves it open.
  int64_t padding;             // The word that stands for zeros.
  Experts experts;             // Their panels follow one another.
  Stream streams[2];           // Fetched while their tile is being computed.
};

// The gradient of a convolution's weight: [part, output channel, (channel in its group, y, x)].
// The output pixels of all images are cut into `parts` shares, each with a sum of its own.
struct WeightGradient {
  Convolution convolution;  // Without a weight.
  const float* gradient;    // Of the convolution's result. Each plane is contiguous.
  int64_t image_stride, channel_stride;
  int64_t parts;
};

// result[batch] (queries x value_depth) = softmax(scale * query @ key.T + mask) @ value. A batch is one head.
// Query, key, value and mask have one row a position, and a column stride of 1 (the mask's may be 0 or 1).
struct Attention {
  int64_t batches, queries, keys, depth, value_depth;
  Matrices query, key, value;
  Matrices mask;      // Additive float32; `locate` is null where there is none.
  int64_t causal;     // Query i sees keys 0 to i.
  float scale;
  float* logsumexp;   // Dense [batch, query], or null.
  // FlexAttention. With this, a query that sees no key has a logsumexp of minus infinity.
  Epilogue score_mod;  // Rewrites a tile of unscaled scores [key, query] in place. Its `apply` may be null.
  Matrices blocks;     // int32 [block of queries, block of keys]: zero where nothing is seen.
  int64_t query_block, key_block;
};

// One layer in one direction. result[step] is the hidden state at each position, and result[steps] the last cell state.
// `gates` is what the input adds to them at each step. All matrices have a column stride of 1.
struct Lstm {
  int64_t steps, rows, units, is_reversed;
  Matrices gates, weight, hidden, cell;  // The weight is [4 * units, units], for the gates i, f, g and o.
};

// The result is the gradient of the query. All matrices have a column stride of 1.
struct AttentionGradient {
  Attention attention;                   // Its own `logsumexp` is null.
  Matrices output, gradient, logsumexp;  // Of the attention's result. The last has one column.
  int64_t heads;                         // Batches that lie side by side in the next two.
  float *key_gradient, *value_gradient;  // Dense [batch / heads, key, batch % heads, depth], or null.
};

// result[head] (rows x value_depth), over a paged cache. graph/paging.py defines the operands, which have a column
// stride of 1. One that is left out has a null `locate`. With no query, it only stores, and the result is one zero.
struct PagedAttention {
  int64_t heads, key_heads, depth, value_depth, distances, page_elements, is_half;
  Matrices query, key, value, cache, table, place, sinks, bias;
  float scale, softcap;
};

// result[row, :] = the token that is chosen from logits[row, :], as graph/sampling.py defines it.
struct Sampling {
  int64_t rows, vocabulary;
  Matrices logits, table;
};

template <class Problem>
using Routine = void (*)(const Team&, const Problem&, const Epilogue&);

// A SpMM whose values are made on the way: `finish_entries` stores them from the SDDMM.
struct OuterProduct {
  Sddmm sampled;
  Spmm sparse;
  Routine<Sddmm> sample;
  Routine<Spmm> multiply;
  Epilogue finish_entries;
};

}  // namespace kiln
