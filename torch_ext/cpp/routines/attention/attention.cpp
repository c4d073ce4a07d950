// Scaled dot-product attention, a block of keys at a time, so that no length needs more memory than another.
#include "axpy.h"
#include "dot.h"
#include "head.h"
#include "pack.h"
#include "softmax.h"

namespace kiln {
namespace {

// Works on the transposed problem, with a query in each lane: scores.T = key @ query.T and result.T = value.T @
// weights.T. Keys and values are then broadcast where they lie, and the softmax needs no sum across lanes.
class ManyQueries {
 public:
  static constexpr int64_t block_queries = 128;

  ManyQueries(const Team& team, const Attention& attention, const Epilogue& epilogue)
      : team(team), attention(attention), epilogue(epilogue) {}

  bool reserve() {
    // A panel's scores stay in the first-level cache.
    block_keys = even_piece(is_flex() ? lesser(attention.keys, attention.key_block) : attention.keys,
                            lesser(16 * 1024 / sizeof(float) / panel_columns * 3 / 2, 128), 16);
    const int64_t queries = lesser(round_up(attention.queries, panel_columns), block_queries);
    result_stride = round_up(attention.value_depth, lane_count);
    sums_floats = (attention.value_depth + spare_rows) * panel_columns;
    const int64_t floats[buffer_count] = {
        packed_floats(attention.depth, queries),
        (block_keys + spare_rows) * panel_columns,
        block_keys * panel_columns,
        divide_up(attention.value_depth, strip_rows) * strip_floats(block_keys),
        queries / panel_columns * sums_floats,
        lane_count * result_stride,
    };
    return reserve_buffers(team, floats, buffers);
  }

  // Heads often lie interleaved, in runs too short for the hardware to foresee.
  void expect(const Head& next, int64_t queries) {
    if (attention.keys > 4 * block_queries) return;  // A long head soon repays the wait for its first pass.
    const int64_t steps = count_steps(attention.keys, attention.depth, queries);
    upcoming = {Prefetcher(next.key, steps), Prefetcher(next.value, steps)};
    next_queries = Prefetcher(next.query.slice({0, lesser(attention.queries, block_queries)}, {0, attention.depth}), 1);
  }

  void attend(const Head& head, Range queries) {
    const Range depth = {0, attention.depth}, value_depth = {0, attention.value_depth};
    const Panels<float> packed = pack_panels(head.query.slice(queries, depth).transposed(), buffers[queries_buffer]);
    const int64_t width = packed.depth_stride;
    for (int64_t v = 0; v * lane_count < packed.columns; ++v) softmaxes[v] = RunningSoftmax::start();

    const int64_t keys_end = visible_keys(attention, queries.end);
    if (is_flex()) __builtin_memset(buffers[sums_buffer], 0, divide_up(packed.columns, panel_columns) * sums_floats * 4);
    for (Range block = {0, 0}; block.end < keys_end;) {
      block = {block.end, lesser(block.end + block_keys, keys_end)};
      if (is_flex()) block.end = lesser(block.end, round_up(block.begin + 1, attention.key_block));
      if (!sees_any(head, queries, block.begin)) continue;
      View<float> values = head.value.slice(block, value_depth).transposed();
      int64_t strip_stride = 0;
      if (wants_packed_strips(values) && packed.columns > 2 * lane_count) {
        values = pack_strips(values, buffers[values_buffer]);
        strip_stride = strip_floats(length(block));
      }
      for (int64_t column = 0; column < packed.columns; column += panel_columns) {
        const Range panel = {queries.begin + column, lesser(queries.begin + column + panel_columns, queries.end)};
        const Range keys = {block.begin, lesser(block.end, visible_keys(attention, panel.end))};
        if (length(keys) <= 0 || !sees_any(head, panel, keys.begin)) continue;
        float* scores = buffers[scores_buffer];
        float* sums = buffers[sums_buffer] + column / panel_columns * sums_floats;
        multiply(head.key.slice(keys, depth), 0,
                 Panels<float>{packed.data + packed.offset(column), length(panel), width, 0}, {scores, width, false},
                 upcoming);
        if (is_flex()) modify(head, panel, keys, width);
        weigh(head, panel, keys, softmaxes + column / lane_count, sums, width);
        values.columns = length(keys);
        multiply(values, strip_stride, Panels<float>{scores, length(panel), width, 0},
                 {sums, width, block.begin > 0 || is_flex()}, upcoming);
      }
    }

    for (int64_t column = 0; column < packed.columns; column += lane_count) {
      float* sums = buffers[sums_buffer] + column / panel_columns * sums_floats + column % panel_columns;
      const Range some = {queries.begin + column, lesser(queries.begin + column + lane_count, queries.end)};
      deliver(head.batch, some, softmaxes[column / lane_count], sums, width);
    }
  }

 private:
  enum Buffer { queries_buffer, scores_buffer, mask_buffer, values_buffer, sums_buffer, result_buffer, buffer_count };

  bool is_flex() const { return attention.score_mod.apply; }

  // Whether the block mask lets any of these queries see the key.
  bool sees_any(const Head& head, Range queries, int64_t key) const {
    if (!is_flex()) return true;
    for (int64_t row = queries.begin / attention.query_block; row * attention.query_block < queries.end; ++row) {
      if (*head.blocks.at(row, key / attention.key_block)) return true;
    }
    return false;
  }

  void modify(const Head& head, Range queries, Range keys, int64_t width) const {
    float* scores = buffers[scores_buffer];
    attention.score_mod.apply(team, attention.score_mod.arguments,
                              {scores, width, head.batch, keys.begin, length(keys), queries.begin, length(queries)});
    for (Range some = {0, queries.begin}; some.end < queries.end;) {  // A panel may reach into a masked block.
      some = {some.end, lesser(round_up(some.end + 1, attention.query_block), queries.end)};
      if (sees_any(head, some, keys.begin)) continue;
      for (int64_t key = 0; key < length(keys); ++key) {
        for (int64_t query = some.begin; query < some.end; ++query) scores[key * width + query - queries.begin] = minus_infinity;
      }
    }
  }

  // Scales and masks a vector of queries' scores, and returns the largest.
  template <class Adjust>
  static Floats adjust_scores(float* scores, int64_t count, int64_t stride, Adjust adjust) {
    Floats largest = splat<lane_count>(minus_infinity);
    for (int64_t key = 0; key < count; ++key, scores += stride) {
      const Floats score = adjust(load<lane_count>(scores), key);
      store(scores, score);
      largest = larger(largest, score);
    }
    return largest;
  }

  // Turns a panel's scores into weights, and brings its earlier sums to the same scale.
  void weigh(const Head& head, Range queries, Range keys, RunningSoftmax* softmax, float* sums, int64_t width) const {
    const View<float> mask = head.mask.slice(queries, keys).transposed();
    const bool shared_mask = mask.column_stride == 0;
    if (head.mask.data && !shared_mask) copy_matrix(mask, buffers[mask_buffer], width);
    const Floats scale = splat<lane_count>(attention.scale);

    for (int64_t column = 0; column < length(queries); column += lane_count, ++softmax) {
      float* scores = buffers[scores_buffer] + column;
      const float* addends = buffers[mask_buffer] + column;
      // Lane i sees the first `seen_by_all + i` keys of the block.
      const int64_t seen_by_all = visible_keys(attention, queries.begin + column + 1) - keys.begin;
      const auto hide_future = [&](Floats score, int64_t key) {
        if (key < seen_by_all) return score;
        return select(first_lanes<lane_count>(key - seen_by_all + 1), splat<lane_count>(minus_infinity), score);
      };
      const auto adjust = [&](auto scaled) {
        return adjust_scores(scores, length(keys), width,
                             [&](Floats score, int64_t key) { return hide_future(scaled(score, key), key); });
      };
      Floats largest;
      if (!head.mask.data) {
        largest = adjust([&](Floats score, int64_t) { return score * scale; });
      } else if (shared_mask) {
        largest = adjust([&](Floats score, int64_t key) { return score * scale + *mask.at(key, 0); });
      } else {
        largest = adjust([&](Floats score, int64_t key) { return score * scale + load<lane_count>(addends + key * width); });
      }
      const Floats factor = softmax->raise(largest);
      if (keys.begin > 0) scale_sums(sums + column, width, factor);
      next_queries.step();
      softmax->total += softmax->weigh(scores, length(keys), width);
      next_queries.step();
    }
  }

  void scale_sums(float* sums, int64_t stride, Floats factor) const {
    for (int64_t i = attention.value_depth; i > 0; --i, sums += stride) store(sums, load<lane_count>(sums) * factor);
  }

  void deliver(int64_t batch, Range queries, const RunningSoftmax& softmax, float* sums, int64_t stride) const {
    scale_sums(sums, stride, 1.f / softmax.divisor());
    copy_matrix<float>({sums, length(queries), attention.value_depth, 1, stride}, buffers[result_buffer], result_stride);
    if (attention.logsumexp) {
      const Floats logsumexp = is_flex() ? softmax.shift() + log(softmax.total) : softmax.logsumexp();
      store(attention.logsumexp + batch * attention.queries + queries.begin, logsumexp, length(queries));
    }
    epilogue.apply(team, epilogue.arguments,
                   {buffers[result_buffer], result_stride, batch, queries.begin, length(queries), 0,
                    attention.value_depth});
  }

  const Team& team;
  const Attention& attention;
  const Epilogue& epilogue;
  int64_t block_keys, sums_floats, result_stride;
  float* buffers[buffer_count];
  RunningSoftmax softmaxes[block_queries / lane_count];
  Upcoming upcoming;
  mutable Prefetcher next_queries;
};

// Where the part of this rank starts, among the queries of all heads laid end to end and padded to `unit`.
// Under a causal mask later queries take longer, so shares are equal in keys seen and not in queries.
int64_t share_start(const Attention& attention, int64_t unit, int rank, int size) {
  const int64_t units = divide_up(attention.queries, unit), position = attention.batches * rank;
  if (!attention.causal) return position * units / size * unit;
  int64_t work = 0;
  for (int64_t i = 1; i <= units; ++i) work += visible_keys(attention, i * unit);
  int64_t start = 0;
  for (int64_t due = work * (position % size) / size; due > 0; due -= visible_keys(attention, start)) start += unit;
  return position / size * units * unit + start;
}

void attend_by_panels(const Team& team, const Attention& attention, const Epilogue& epilogue) {
  const int64_t unit = 2 * lane_count, padded = round_up(attention.queries, unit);
  const Range span = {share_start(attention, unit, team.rank, team.size),
                      share_start(attention, unit, team.rank + 1, team.size)};
  ManyQueries routine(team, attention, epilogue);
  if (length(span) <= 0 || !routine.reserve()) return;
  Tasks tasks = team.tasks({0, divide_up(length(span), routine.block_queries)});
  for (int64_t batch = span.begin / padded; batch * padded < span.end; ++batch) {
    const int64_t end = lesser(span.end - batch * padded, attention.queries);
    Head head = {-1};
    for (int64_t first = greater(span.begin - batch * padded, 0); first < end; first += routine.block_queries) {
      if (!tasks.includes((batch * padded + first - span.begin) / routine.block_queries)) continue;
      if (head.batch != batch) {
        head = locate_head(attention, batch, epilogue);
        if ((batch + 1) * padded < span.end) routine.expect(locate_head(attention, batch + 1, epilogue), end);
      }
      routine.attend(head, {first, lesser(first + routine.block_queries, end)});
    }
  }
}

// Too few queries to fill lanes, as in decoding: each is on its own, and its scores lie along the vectors.
void attend_one_by_one(const Team& team, const Attention& attention, const Epilogue& epilogue) {
  constexpr int64_t block_keys = 256;
  const Range depth = {0, attention.depth}, value_depth = {0, attention.value_depth};
  enum { scores, partial, sums };
  float* buffers[3];
  if (!reserve_buffers(team, {block_keys, value_depth.end, value_depth.end}, buffers)) return;

  const Range items = team.share(attention.batches * attention.queries);
  Tasks tasks = team.tasks(items);
  for (int64_t item = items.begin; item < items.end; ++item) {
    if (!tasks.includes(item)) continue;
    const Head head = locate_head(attention, item / attention.queries, epilogue);
    const int64_t query = item % attention.queries, keys_end = visible_keys(attention, query + 1);
    RunningSoftmax softmax = RunningSoftmax::start();  // The same in all lanes.
    for (int64_t j = 0; j < value_depth.end; j += lane_count) store(buffers[sums] + j, Floats{});

    for (int64_t first_key = 0; first_key < keys_end; first_key += block_keys) {
      const Range keys = {first_key, lesser(first_key + block_keys, keys_end)};
      multiply_by_dots(head.query.slice({query, query + 1}, depth), head.key.slice(keys, depth), buffers[scores], 0);
      Floats largest = splat<lane_count>(minus_infinity);
      for (int64_t j = 0; j < length(keys); j += lane_count) {
        const Mask<lane_count> live = first_lanes<lane_count>(length(keys) - j);
        Floats score = load_masked(buffers[scores] + j, live) * attention.scale;
        if (head.mask.data) {
          const float* addends = head.mask.at(query, first_key + j);
          score += head.mask.column_stride ? load_masked(addends, live) : splat<lane_count>(*addends);
        }
        score = select(live, score, splat<lane_count>(minus_infinity));
        store(buffers[scores] + j, score);
        largest = larger(largest, score);
      }
      const Floats factor = softmax.raise(splat<lane_count>(reduce_max(largest)));
      softmax.total += reduce_sum(softmax.weigh(buffers[scores], divide_up(length(keys), lane_count), lane_count));
      multiply_by_axpy({buffers[scores], 1, length(keys), 0, 1}, head.value.slice(keys, value_depth), buffers[partial], 0);
      for (int64_t j = 0; j < value_depth.end; j += lane_count) {
        float* sum = buffers[sums] + j;
        store(sum, fma(load<lane_count>(sum), factor, load<lane_count>(buffers[partial] + j)));
      }
    }

    const Floats factor = 1.f / softmax.divisor();
    for (int64_t j = 0; j < value_depth.end; j += lane_count) {
      store(buffers[sums] + j, load<lane_count>(buffers[sums] + j) * factor);
    }
    if (attention.logsumexp) attention.logsumexp[item] = softmax.logsumexp()[0];
    epilogue.apply(team, epilogue.arguments, {buffers[sums], value_depth.end, head.batch, query, 1, 0, value_depth.end});
  }
}

}  // namespace

KILN_EXPORT void kiln_attention(const Team& team, const Attention& attention, const Epilogue& epilogue) {
  if (attention.queries <= lane_count / 4 && !attention.score_mod.apply) return attend_one_by_one(team, attention, epilogue);
  attend_by_panels(team, attention, epilogue);
}

}  // namespace kiln
