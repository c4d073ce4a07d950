// One head of an attention.
#pragma once
#include "view.h"

namespace kiln {

struct Head {
  int64_t batch;
  View<float> query, key, value, mask;  // The mask's data is null where there is none.
  View<int32_t> blocks;
};

inline Head locate_head(const Attention& attention, int64_t batch, const Epilogue& epilogue) {
  const auto view = [&](const Matrices& matrices, int64_t rows, int64_t columns) {
    return Batch<float>::of(matrices, rows, columns, epilogue)[batch];
  };
  return {batch, view(attention.query, attention.queries, attention.depth),
          view(attention.key, attention.keys, attention.depth),
          view(attention.value, attention.keys, attention.value_depth),
          attention.mask.locate ? view(attention.mask, attention.queries, attention.keys) : View<float>{},
          attention.blocks.locate ? Batch<int32_t>::of(attention.blocks, 0, 0, epilogue)[batch] : View<int32_t>{}};
}

inline int64_t visible_keys(const Attention& attention, int64_t queries_end) {
  return attention.causal ? lesser(attention.keys, queries_end) : attention.keys;
}

}  // namespace kiln
