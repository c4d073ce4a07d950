// The gradients of scaled dot-product attention. Weights are computed again from the scores and their logsumexp,
// a block at a time, so that memory grows with the length and not with its square. A thread takes whole heads.
#include "head.h"
#include "pack.h"
#include "softmax.h"

namespace kiln {
namespace {

class AttentionGradients {
 public:
  AttentionGradients(const Team& team, const AttentionGradient& problem, const Epilogue& epilogue)
      : team(team),
        problem(problem),
        attention(problem.attention),
        epilogue(epilogue),
        depth{0, attention.depth},
        value_depth{0, attention.value_depth},
        block_queries(even_piece(attention.queries, 72, 2 * strip_rows)),
        block_keys(even_piece(attention.keys, 128, panel_columns)),
        stride(round_up(depth.end, lane_count)),
        value_stride(round_up(value_depth.end, lane_count)),
        scores_stride(block_keys | line_floats) {}

  bool reserve() {
    const int64_t floats[buffer_count] = {
        attention.queries,
        (attention.queries + spare_rows) * stride,
        (block_keys + spare_rows) * stride,
        (block_keys + spare_rows) * value_stride,
        round_up(attention.queries, lane_count) * stride,
        round_up(attention.queries, lane_count) * value_stride,
        round_up(block_keys, lane_count) * stride,
        packed_floats(depth.end, block_keys),
        packed_floats(value_depth.end, block_keys),
        (block_queries + spare_rows) * scores_stride,
        (block_queries + spare_rows) * scores_stride,
    };
    return reserve_buffers(team, floats, buffers);
  }

  void differentiate(int64_t batch) {
    const auto view = [&](const Matrices& matrices, int64_t columns) {
      return Batch<float>::of(matrices, attention.queries, columns, epilogue)[batch];
    };
    Head head = locate_head(attention, batch, epilogue);
    head.query = compact(head.query, queries_buffer);
    gradient = compact(view(problem.gradient, value_depth.end), gradient_buffer);
    logsumexp = view(problem.logsumexp, 1);
    find_means(view(problem.output, value_depth.end));
    clear(query_sums, attention.queries * stride);
    for (int64_t key = 0; key < attention.keys; key += block_keys) {
      add_keys(head, {key, lesser(key + block_keys, attention.keys)});
    }
    epilogue.apply(team, epilogue.arguments, {buffers[query_sums], stride, batch, 0, attention.queries, 0, depth.end});
  }

 private:
  enum Buffer {
    means_buffer,
    query_sums,
    key_sums,
    value_sums,
    queries_buffer,
    gradient_buffer,
    keys_buffer,
    key_panels,
    value_panels,
    weights_buffer,
    slopes_buffer,
    buffer_count
  };

  // Rows of whole vectors, side by side. Those of interleaved heads would crowd into a few cache sets.
  View<float> compact(const View<float>& matrix, Buffer buffer) const {
    const int64_t width = round_up(matrix.columns, lane_count);
    copy_matrix(matrix, buffers[buffer], width);
    return {buffers[buffer], matrix.rows, matrix.columns, width, 1};
  }

  void clear(Buffer buffer, int64_t floats) const { __builtin_memset(buffers[buffer], 0, floats * sizeof(float)); }

  // For each query, the weighted mean of the gradients of its weights, which is output . gradient.
  void find_means(const View<float>& output) const {
    for (int64_t query = 0; query < output.rows; ++query) {
      Floats sum = {};
      for (int64_t j = 0; j < output.columns; j += lane_count) {
        const Floats elements = load_masked(output.at(query, j), first_lanes<lane_count>(output.columns - j));
        sum = fma(elements, load<lane_count>(gradient.at(query, j)), sum);
      }
      buffers[means_buffer][query] = reduce_sum(sum);
    }
  }

  void add_keys(const Head& head, Range block) {
    const View<float> keys = compact(head.key.slice(block, depth), keys_buffer);
    Panels<float> key_columns = pack_panels(keys.transposed(), buffers[key_panels]);
    Panels<float> value_columns = pack_panels(head.value.slice(block, value_depth).transposed(), buffers[value_panels]);
    clear(key_sums, length(block) * stride);
    clear(value_sums, length(block) * value_stride);

    for (int64_t first = attention.causal ? block.begin : 0; first < attention.queries; first += block_queries) {
      const Range queries = {first, lesser(first + block_queries, attention.queries)};
      const int64_t seen = lesser(block.end, visible_keys(attention, queries.end)) - block.begin;
      const View<float> query = head.query.slice(queries, depth), outer = gradient.slice(queries, value_depth);
      const View<float> weights = {buffers[weights_buffer], length(queries), seen, scores_stride, 1};
      const View<float> slopes = {buffers[slopes_buffer], length(queries), seen, scores_stride, 1};
      key_columns.columns = value_columns.columns = seen;
      multiply(query, 0, key_columns, {buffers[weights_buffer], scores_stride, false}, upcoming);
      multiply(outer, 0, value_columns, {buffers[slopes_buffer], scores_stride, false}, upcoming);
      weigh(head, queries, {block.begin, block.begin + seen});
      if (problem.value_gradient) add_product(weights.transposed(), outer, buffers[value_sums]);
      if (problem.key_gradient) add_product(slopes.transposed(), query, buffers[key_sums]);
      add_product(slopes, keys, buffers[query_sums] + first * stride);
    }
    const int64_t seen = visible_keys(attention, attention.queries) - block.begin;
    write(problem.key_gradient, head.batch, block, {buffers[key_sums], seen, depth.end, stride, 1});
    write(problem.value_gradient, head.batch, block, {buffers[value_sums], seen, value_depth.end, value_stride, 1});
  }

  // The sums have the stride of `right`. Only the last block of queries is uneven, and so has spare rows.
  void add_product(const View<float>& left, const View<float>& right, float* sums) {
    multiply(left, 0, as_panels(right), {sums, right.row_stride, true}, upcoming);
  }

  // Turns scores into weights, and the gradients of the weights into those of the scores: the slopes.
  void weigh(const Head& head, Range queries, Range keys) const {
    const Floats scale = splat<lane_count>(attention.scale);
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      float* weights = buffers[weights_buffer] + (query - queries.begin) * scores_stride;
      float* slopes = buffers[slopes_buffer] + (query - queries.begin) * scores_stride;
      const Floats shift = splat<lane_count>(*logsumexp.at(query, 0));
      const Floats mean = splat<lane_count>(buffers[means_buffer][query]);
      const int64_t seen = lesser(visible_keys(attention, query + 1), keys.end) - keys.begin;
      const float* addends = head.mask.data ? head.mask.at(query, keys.begin) : nullptr;
      for (int64_t j = 0; j < length(keys); j += lane_count) {
        Floats score = load<lane_count>(weights + j) * scale;
        if (addends) {
          score += head.mask.column_stride ? load_masked(addends + j, first_lanes<lane_count>(length(keys) - j))
                                           : splat<lane_count>(*addends);
        }
        // No score exceeds the logsumexp, unless the forward pass rounded it differently.
        Floats weight = exp_of_negative(select(score > shift, Floats{}, score - shift));
        if (j + lane_count > seen) weight = select(first_lanes<lane_count>(seen - j), weight, Floats{});
        store(weights + j, weight);
        store(slopes + j, weight * (load<lane_count>(slopes + j) - mean) * scale);
      }
    }
  }

  // Keys past the rows of `sums` are seen by no query.
  void write(float* result, int64_t batch, Range keys, const View<float>& sums) const {
    if (!result) return;
    const int64_t heads = problem.heads;
    result += ((batch / heads * attention.keys + keys.begin) * heads + batch % heads) * sums.columns;
    for (int64_t row = 0; row < length(keys); ++row, result += heads * sums.columns) {
      for (int64_t j = 0; j < sums.columns; j += lane_count) {
        const Floats sum = row < sums.rows ? load<lane_count>(sums.at(row, j)) : Floats{};
        store(result + j, sum, lesser(sums.columns - j, lane_count));
      }
    }
  }

  const Team& team;
  const AttentionGradient& problem;
  const Attention& attention;
  const Epilogue& epilogue;
  const Range depth, value_depth;
  const int64_t block_queries, block_keys, stride, value_stride, scores_stride;
  View<float> gradient, logsumexp;  // Of the head at hand.
  float* buffers[buffer_count];
  Upcoming upcoming;
};

}  // namespace

KILN_EXPORT void kiln_attention_gradient(const Team& team, const AttentionGradient& problem, const Epilogue& epilogue) {
  AttentionGradients routine(team, problem, epilogue);
  if (length(team.share(problem.attention.batches)) <= 0 || !routine.reserve()) return;
  for (const Range batches : team.shares(problem.attention.batches)) {
    for (int64_t batch = batches.begin; batch < batches.end; ++batch) routine.differentiate(batch);
  }
}

}  // namespace kiln
