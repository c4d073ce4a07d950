// Chooses each row's next token. graph/sampling.py defines the requests and the result.
//
// Nothing is sorted. Top-k and top-p are each a least weight, which a bisection finds among the few likely tokens.
#include "softmax.h"

namespace kiln {
namespace {

constexpr int max_logprobs = 20, result_columns = 2 + 2 * max_logprobs, no_token = -1;

struct Request {
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, draw;
  int32_t top_k, logprobs, bias_count, bias_at, prompt_length, history_length, history_at, mask_at;
};

// Floats that are padded to whole lines, so that no loop over them has a tail.
struct Row {
  float* data;
  int64_t count;

  void pad(float value) const {
    for (int64_t i = count; i % line_floats; ++i) data[i] = value;
  }

  // NaN if any is.
  float largest() const {
    Floats found[2] = {splat<lane_count>(minus_infinity), splat<lane_count>(minus_infinity)};
    for (int64_t i = 0; i < count; i += lane_count) {
      found[0] = maximum(found[0], load<lane_count>(data + i));
      const Floats other = found[1];  // Two chains hide each other's latency.
      found[1] = found[0], found[0] = other;
    }
    return reduce_max(maximum(found[0], found[1]));
  }

  template <class Visit>
  void for_each_at_least(const float& bound, Visit visit) const {
    for (int64_t i = 0; i < count; i += lane_count) {
      if (!any(load<lane_count>(data + i) >= bound)) continue;
      for (int64_t j = i; j < lesser(i + lane_count, count); ++j) {
        if (data[j] >= bound && !visit(j)) return;
      }
    }
  }

  // Of those at or above the bound: their number, or their sum.
  double measure(float bound, bool counts) const {
    double total = 0;
    for (int64_t first = 0; first < count; first += 1024) {
      Floats sums = {};
      for (int64_t i = first; i < lesser(first + 1024, count); i += lane_count) {
        const Floats x = load<lane_count>(data + i);
        sums += select(x >= bound, counts ? Floats{} + 1 : x, Floats{});
      }
      total += reduce_sum(sums);
    }
    return total;
  }
};

class Sampler {
 public:
  Sampler(int64_t vocabulary, const int32_t* table, float* const* buffers)
      : table(table), scores{buffers[0], vocabulary}, weights{buffers[1], vocabulary}, spare(buffers[2]) {}

  void sample(const float* logits, const Request& request, float* result) const {
    for (int i = 0; i < result_columns; ++i) result[i] = 0;
    __builtin_memcpy(scores.data, logits, scores.count * sizeof(float));
    scores.pad(minus_infinity);
    const float log_total = request.logprobs < 0 ? 0 : list_likeliest(request.logprobs, result + 2);
    penalize(logits, request);
    bias_and_mask(request);
    const float largest = scores.largest();
    int64_t token = no_token;
    if (largest - largest == 0 && request.temperature > 0) {
      token = draw(request, largest);
    } else if (largest - largest == 0) {
      scores.for_each_at_least(largest, [&](int64_t id) { return token = id, false; });
    }
    result[0] = token;
    if (token != no_token && request.logprobs >= 0) result[1] = logits[token] - log_total;
  }

 private:
  static constexpr float least_weight = 0x1p-126f;

  void exponentiate(float largest, float temperature) const {
    for (int64_t i = 0; i < round_up(scores.count, line_floats); i += lane_count) {
      store(weights.data + i, exp_of_negative((load<lane_count>(scores.data + i) - largest) / temperature));
    }
  }

  // Returns the logarithm of the softmax's divisor.
  float list_likeliest(int64_t wanted, float* pairs) const {
    const float largest = scores.largest();
    exponentiate(largest, 1);
    const float log_total = largest + log(float(weights.measure(least_weight, false)));
    int64_t count = 0;
    float bound = minus_infinity;
    if (wanted == 0) return log_total;
    scores.for_each_at_least(bound, [&](int64_t id) {
      if (count == wanted && scores.data[id] == bound) return true;
      int64_t place = count < wanted ? count++ : count - 1;
      for (; place > 0 && pairs[2 * place - 1] < scores.data[id]; --place) {
        pairs[2 * place] = pairs[2 * place - 2], pairs[2 * place + 1] = pairs[2 * place - 1];
      }
      pairs[2 * place] = id, pairs[2 * place + 1] = scores.data[id];
      if (count == wanted) bound = pairs[2 * count - 1];
      return true;
    });
    for (int64_t i = 0; i < count; ++i) pairs[2 * i + 1] -= log_total;
    return log_total;
  }

  void penalize(const float* logits, const Request& request) const {
    const int32_t* history = table + request.history_at;
    for (int64_t i = 0; i < request.history_length; ++i) spare[history[i]] = 0;
    for (int64_t i = request.prompt_length; i < request.history_length; ++i) ++spare[history[i]];
    for (int64_t i = 0; i < request.history_length; ++i) {
      const float logit = logits[history[i]], count = spare[history[i]];
      scores.data[history[i]] = (logit < 0 ? logit * request.repetition_penalty : logit / request.repetition_penalty) -
                                (count * request.frequency_penalty + (count > 0) * request.presence_penalty);
    }
  }

  void bias_and_mask(const Request& request) const {
    const int32_t *ids = table + request.bias_at, *mask = table + request.mask_at;
    const auto* values = reinterpret_cast<const float*>(ids + request.bias_count);
    for (int64_t i = 0; i < request.bias_count; ++i) scores.data[ids[i]] += values[i];
    for (int64_t i = 0; request.mask_at && i < scores.count; i += lane_count) {
      const auto allowed = (splat<lane_count>(mask[i / 32] >> i % 32) >> iota<int32_t, lane_count>() & 1) != 0;
      store(scores.data + i, select(allowed, load<lane_count>(scores.data + i), splat<lane_count>(minus_infinity)));
    }
  }

  // The greatest bound, from `low` up, at or above which the weights come to the goal in number or in sum.
  float bound_for(double goal, bool counts, float low) const {
    float floor = 0x1p-7f;
    while (floor > low && weights.measure(floor, counts) < goal) floor *= floor;
    floor = maximum(floor, low);
    Row likely = {spare, 0};
    weights.for_each_at_least(floor, [&](int64_t id) { return spare[likely.count++] = weights.data[id], true; });
    likely.pad(0);
    int32_t enough = bit_cast<int32_t>(floor), too_high = bit_cast<int32_t>(1.f) + 1;  // Floats order as their bits do.
    while (too_high - enough > 1) {
      const int32_t middle = enough + (too_high - enough) / 2;
      (likely.measure(bit_cast<float>(middle), counts) >= goal ? enough : too_high) = middle;
    }
    return bit_cast<float>(enough);
  }

  int64_t draw(const Request& request, float largest) const {
    exponentiate(largest, request.temperature);
    float bound = least_weight;
    if (request.top_k > 0 && request.top_k < weights.count) bound = bound_for(request.top_k, true, bound);
    if (request.top_p < 1) bound = bound_for(request.top_p * weights.measure(bound, false), false, bound);
    bound = maximum(bound, request.min_p);
    // The draw falls in one segment, and only there are tokens added one by one.
    constexpr int64_t segment = 256;
    double rest = request.draw * weights.measure(bound, false);
    int64_t token = no_token, first = 0;
    for (int64_t next = 0; next < weights.count; next += segment) {
      const double sum = Row{weights.data + next, lesser(weights.count - next, segment)}.measure(bound, false);
      if (sum > 0) first = next;
      if (sum > rest) break;
      rest -= sum;
    }
    Row{weights.data + first, lesser(weights.count - first, segment)}.for_each_at_least(bound, [&](int64_t id) {
      return token = first + id, (rest -= weights.data[token]) >= 0;
    });
    return token;
  }

  const int32_t* table;
  const Row scores, weights;
  float* spare;
};

}  // namespace

KILN_EXPORT void kiln_sampling(const Team& team, const Sampling& problem, const Epilogue& epilogue) {
  const int64_t vocabulary = problem.vocabulary;
  float* buffers[4];
  if (length(team.share(problem.rows)) == 0) return;
  if (!reserve_buffers(team, {vocabulary, vocabulary, vocabulary, result_columns}, buffers)) return;
  const auto* table = static_cast<const int32_t*>(problem.table.locate(epilogue.arguments, 0));
  const auto* logits = static_cast<const float*>(problem.logits.locate(epilogue.arguments, 0));
  const Sampler sampler(vocabulary, table, buffers);
  for (const Range rows : team.shares(problem.rows)) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      sampler.sample(logits + row * problem.logits.row_stride, reinterpret_cast<const Request*>(table + table[1])[row], buffers[3]);
      epilogue.apply(team, epilogue.arguments, {buffers[3], result_columns, 0, row, 1, 0, result_columns});
    }
  }
}

}  // namespace kiln
