// What generated code hands to the matmul, convolution and attention routines. Strides count elements.
#pragma once
#include "team.h"

namespace kiln {

// A finished block of the result, still in cache: data[i * stride + j] is result[batch, row + i, column + j].
struct Tile {
  const float* data;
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

// result[batch] (rows x columns) = left[batch] (rows x depth) @ right[batch] (depth x columns). No size is 0.
struct Matmul {
  int64_t batches, rows, columns, depth;
  Matrices left, right;
};

struct Window {
  int64_t input, output, kernel, stride, padding, dilation;
};

// The result is [image, output channel, y * width.output + x]. A 1-D convolution has a height of 1.
struct Convolution {
  int64_t images, groups, input_channels, output_channels;  // Channels of all groups together.
  Window height, width;
  const float* input;   // Each height x width plane is contiguous.
  int64_t image_stride, channel_stride;
  const float* weight;  // Dense [output, input / groups, height, width], or with the input channel innermost.
  int64_t weight_channels_last;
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
};

template <class Problem>
using Routine = void (*)(const Team&, const Problem&, const Epilogue&);

}  // namespace kiln
