// Attention over a paged key-value cache, for any mix of prompts and single tokens. graph/paging.py has the layouts.
//
// The queries that share a key-value head are the rows of one small GEMM, so that head is read once for all of them.
// Each block of keys gets a softmax of its own, and blocks are merged in order. Blocks start at fixed positions, so a
// row's result is the same to the last bit, whichever rows share its step and whichever threads take its blocks.
#include "microkernel.h"
#include "softmax.h"

namespace kiln {
namespace {

constexpr int page_tokens = 16, block_pages = 8, block_keys = block_pages * page_tokens;
constexpr int item_rows = 48;        // They pass over a block while it is in the first-level cache.
constexpr int max_shared_rows = 16;  // Tasks divide the blocks of an item this small. Larger ones are many.
constexpr int reading_cost = 3;      // Of a block, in the time that one row takes over it.
constexpr int task_cost = 256;       // In the same unit. Each task walks all items.
constexpr int query_pitch = 512 + line_floats, scores_pitch = block_keys + 5 * line_floats;

struct Span {
  int32_t rows, position, pages_at, source_length, source_pages_at;
};

// Some tokens of one span, for one key-value head. Its rows run over the tokens, and within those over query heads.
struct Item {
  int64_t key_head, first_row, position, tokens, rows;
  const int32_t* pages;
  Range keys;  // Those that any of its rows sees.

  Range blocks() const { return {keys.begin / block_keys, divide_up(keys.end, block_keys)}; }
};

// A softmax and its weighted values for each row, over one block or all blocks so far.
struct Partial {
  float *largest, *total, *sums;
};

// A run of the right operand's depth, and the same run of the next block, which is fetched meanwhile.
template <class T>
struct Piece {
  const T *data, *ahead;
  int64_t depth;
};

// With a few rows, more vectors keep enough sums in flight.
constexpr int tile_vectors(int rows) { return rows <= 2 ? 4 : panel_vectors; }

// out = left @ right. Vector v of the right operand is `lanes[v]` elements into each piece's row.
template <int Rows, int Pitch, class T>
KILN_NOINLINE void tile(const float* left, const Piece<T>* pieces, int count, const int64_t* lanes,
                        const int64_t* lanes_ahead, int64_t stride, float* out, int64_t out_stride) {
  constexpr int vectors = tile_vectors(Rows);
  Floats sums[Rows][vectors] = {};
  for (const Piece<T>* piece = pieces; piece < pieces + count; ++piece) {
    const T *right[vectors], *ahead[vectors];
    KILN_UNROLL for (int v = 0; v < vectors; ++v) right[v] = piece->data + lanes[v], ahead[v] = piece->ahead + lanes_ahead[v];
    int64_t offset = 0;
    for (const float* end = left + piece->depth; left < end; ++left, keep_in_register(offset += stride)) {
      Floats row[vectors];
      KILN_UNROLL for (int v = 0; v < vectors; ++v) {
        if (v * lane_count % page_tokens == 0) __builtin_prefetch(ahead[v] + offset);
        row[v] = load<lane_count>(right[v] + offset);
      }
      KILN_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats element = splat<lane_count>(left[r * Pitch]);
        KILN_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = fma(element, row[v], sums[r][v]);
      }
    }
  }
  KILN_UNROLL for (int r = 0; r < Rows; ++r) {
    KILN_UNROLL for (int v = 0; v < vectors; ++v) store(out + r * out_stride + v * lane_count, sums[r][v]);
  }
}

template <int Pitch, class T>
constexpr decltype(&tile<1, Pitch, T>) tiles[strip_rows] = {tile<1, Pitch, T>, tile<2, Pitch, T>, tile<3, Pitch, T>,
                                                            tile<4, Pitch, T>, tile<5, Pitch, T>, tile<6, Pitch, T>};

template <class T>
class PagedRoutine {
 public:
  PagedRoutine(const Team& team, const PagedAttention& problem, const Epilogue& epilogue)
      : team(team),
        problem(problem),
        epilogue(epilogue),
        table(matrix<int32_t>(problem.table)),
        spans(reinterpret_cast<const Span*>(table + 2)),
        layer(const_cast<T*>(matrix<T>(problem.cache)) + matrix<int32_t>(problem.place)[0]),
        window(matrix<int32_t>(problem.place)[1]),
        is_causal(problem.key.locate),
        group(problem.heads / problem.key_heads),
        value_pitch(round_up(problem.value_depth, 16)),
        sums_pitch(round_up(value_pitch, 4 * lane_count)),
        head_elements(page_tokens * (problem.depth + value_pitch)) {}

  void store_new_tokens() const {
    int64_t rows = 0;
    for (int64_t s = 0; s < table[0]; ++s) rows += spans[s].rows;
    const Range mine = team.share(problem.key_heads * rows);
    for (int64_t head = mine.begin / rows; head * rows < mine.end; ++head) {
      const float *keys = matrix<float>(problem.key, head), *values = matrix<float>(problem.value, head);
      for (int64_t s = 0, first = 0; s < table[0]; first += spans[s++].rows) {
        const int64_t end = lesser(first + spans[s].rows, mine.end - head * rows);
        for (int64_t row = greater(first, mine.begin - head * rows); row < end; ++row) {
          const int64_t position = spans[s].position + row - first;
          store_token(page(table + spans[s].pages_at, position / page_tokens, head), position % page_tokens,
                      keys + row * problem.key.row_stride, values + row * problem.value.row_stride);
        }
      }
    }
  }

  // Counts what `attend` divides, and finds memory for the items that it may cut. False if there is none.
  bool prepare() {
    int64_t floats = 0;
    for_each_item([&](const Item& item) {
      total_cost += cost_of(item) * length(item.blocks());
      if (may_cut(item)) ++cuttable, floats += length(item.blocks()) * partial_floats(item);
    });
    return cuttable == 0 || reserve_buffers(team, {cuttable, floats}, posts, true);
  }

  bool has_posts() const { return cuttable > 0; }
  void clear_posts() const { __builtin_memset(posts[counts_buffer], 0, cuttable * sizeof(int32_t)); }

  // All blocks of all items are laid end to end, and each task is an equal share of their cost.
  void attend() {
    if (!reserve()) return;
    const Range part = team.share(total_cost);
    for (const Range task : team.tasks({0, divide_up(length(part), task_cost)})) {
      const Range share = {part.begin + task.begin * task_cost, lesser(part.begin + task.end * task_cost, part.end)};
      int64_t start = 0;
      Post post = {reinterpret_cast<int32_t*>(posts[counts_buffer]), posts[partials_buffer]};
      for_each_item([&](const Item& item) {
        const Range blocks = item.blocks();
        const int64_t count = length(blocks), cost = cost_of(item);
        const auto before = [&](int64_t bound) {
          if (bound <= start || !may_cut(item)) return bound > start ? count : 0;
          return lesser(divide_up(bound - start, cost), count);
        };
        const Range mine = {blocks.begin + before(share.begin), blocks.begin + before(share.end)};
        if (length(mine) > 0) length(mine) == count ? attend_whole(item) : attend_some(item, mine, post);
        start += cost * count;
        if (may_cut(item)) ++post.finished, post.partials += count * partial_floats(item);
      });
    }
  }

 private:
  enum { queries_buffer, scores_buffer, block_buffer, merged_buffer, buffer_count };
  enum { counts_buffer, partials_buffer };

  // Where the tasks that share an item leave its blocks.
  struct Post {
    int32_t* finished;
    float* partials;
  };

  bool may_cut(const Item& item) const {
    return team.size > 1 && item.rows <= max_shared_rows && length(item.blocks()) > 1;
  }

  void attend_whole(const Item& item) const {
    gather_queries(item);
    begin(item);
    for (int64_t block = item.blocks().begin; block < item.blocks().end; ++block) {
      attend_block(item, block, partial_at(buffers[block_buffer], item));
      merge(item, partial_at(buffers[block_buffer], item));
    }
    deliver(item);
  }

  // Whoever finishes the item's last block merges them all.
  void attend_some(const Item& item, Range some, const Post& post) const {
    const Range blocks = item.blocks();
    const auto posted = [&](int64_t block) {
      return partial_at(post.partials + (block - blocks.begin) * partial_floats(item), item);
    };
    gather_queries(item);
    for (int64_t block = some.begin; block < some.end; ++block) attend_block(item, block, posted(block));
    if (__atomic_add_fetch(post.finished, length(some), __ATOMIC_ACQ_REL) < length(blocks)) return;
    begin(item);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) merge(item, posted(block));
    deliver(item);
  }

  template <class S>
  const S* matrix(const Matrices& matrices, int64_t batch = 0) const {
    return static_cast<const S*>(matrices.locate(epilogue.arguments, batch));
  }

  T* page(const int32_t* pages, int64_t number, int64_t key_head) const {
    return layer + pages[number] * problem.page_elements + key_head * head_elements;
  }

  void store_token(T* head, int64_t slot, const float* key, const float* value) const {
    for (int64_t i = 0; i < problem.depth; i += lane_count) {
      const int count = lesser(problem.depth - i, lane_count);
      T rounded[lane_count];
      store(rounded, load<lane_count>(key + i, count));
      for (int lane = 0; lane < count; ++lane) head[(i + lane) * page_tokens + slot] = rounded[lane];
    }
    T* row = head + problem.depth * page_tokens + slot * value_pitch;
    for (int64_t i = 0; i < problem.value_depth; i += lane_count) {
      store(row + i, load<lane_count>(value + i, lesser(problem.value_depth - i, lane_count)));
    }
  }

  template <class Visit>
  void for_each_item(Visit visit) const {
    const int64_t most = greater(item_rows / group, 1);
    for (int64_t s = 0, first_row = 0; s < table[0]; first_row += spans[s++].rows) {
      const Span& span = spans[s];
      for (int64_t head = 0; head < problem.key_heads; ++head) {
        for (int64_t token = 0; token < span.rows; token += most) {
          const int64_t tokens = lesser(span.rows - token, most), position = span.position + token;
          const Range keys = is_causal ? Range{greater(position + 1 - window, 0), position + tokens}
                                       : Range{0, span.source_length};
          visit(Item{head, first_row + token, position, tokens, tokens * group,
                     table + (is_causal ? span.pages_at : span.source_pages_at), keys});
        }
      }
    }
  }

  static int64_t cost_of(const Item& item) { return item.rows + reading_cost; }
  int64_t partial_floats(int64_t rows) const { return 2 * round_up(rows, line_floats) + rows * sums_pitch; }
  int64_t partial_floats(const Item& item) const { return partial_floats(item.rows); }

  static Partial partial_at(float* memory, const Item& item) {
    const int64_t padded = round_up(item.rows, line_floats);
    return {memory, memory + padded, memory + 2 * padded};
  }

  bool reserve() {
    const int64_t rows = greater(group, item_rows);
    const int64_t floats[] = {rows * query_pitch, strip_rows * scores_pitch, partial_floats(rows), partial_floats(rows)};
    return reserve_buffers(team, floats, buffers);
  }

  void gather_queries(const Item& item) const {
    for (int64_t head = 0; head < group; ++head) {
      const float* queries = matrix<float>(problem.query, item.key_head * group + head);
      for (int64_t token = 0; token < item.tokens; ++token) {
        __builtin_memcpy(buffers[queries_buffer] + (token * group + head) * query_pitch,
                         queries + (item.first_row + token) * problem.query.row_stride, problem.depth * sizeof(float));
      }
    }
  }

  // A sink is one more key, whose value is zero.
  void begin(const Item& item) const {
    const Partial merged = partial_at(buffers[merged_buffer], item);
    __builtin_memset(merged.largest, 0, partial_floats(item) * sizeof(float));
    const float* sinks = problem.sinks.locate ? matrix<float>(problem.sinks) + item.key_head * group : nullptr;
    for (int64_t row = 0; row < item.rows; ++row) {
      merged.largest[row] = sinks ? sinks[row % group] : minus_infinity;
      merged.total[row] = sinks != nullptr;
    }
  }

  Range keys_seen(const Item& item, int64_t row) const {
    const int64_t end = item.position + row / group + 1;
    return is_causal ? Range{greater(end - window, 0), end} : item.keys;
  }

  void attend_block(const Item& item, int64_t block, const Partial& out) const {
    const int64_t first_page = block * block_pages, last_page = (item.keys.end - 1) / page_tokens;
    const bool is_last = block + 1 == item.blocks().end, has_next_head = item.key_head + 1 < problem.key_heads;
    const int64_t next_page = (is_last ? item.blocks().begin : block + 1) * block_pages;
    const T *pages[block_pages], *ahead[block_pages];
    for (int i = 0; i < block_pages; ++i) {
      pages[i] = page(item.pages, lesser(first_page + i, last_page), item.key_head);
      ahead[i] = page(item.pages, lesser(next_page + i, last_page), item.key_head + (is_last && has_next_head));
    }
    const int64_t origin = block * block_keys;
    const auto in_block = [&](int64_t begin, int64_t end) {
      return Range{clamped(begin - origin, 0, block_keys), clamped(end - origin, 0, block_keys)};
    };
    for (int64_t row = 0, rows; row < item.rows; row += rows) {
      rows = next_strip_rows(item.rows - row);
      const Range keys = in_block(keys_seen(item, row).begin, keys_seen(item, row + rows - 1).end);
      score(row, rows, keys, pages, row ? pages : ahead);
      for (int64_t each = row; each < row + rows; ++each) {
        const Range seen = keys_seen(item, each);
        float* scores = buffers[scores_buffer] + (each - row) * scores_pitch;
        if (problem.softcap || problem.distances) adjust(item, each, scores, keys, seen.end - 1 - origin);
        weigh(scores, keys, in_block(seen.begin, seen.end), out.largest[each], out.total[each]);
      }
      sum_values(rows, keys, pages, row ? pages : ahead, out.sums + row * sums_pitch);
    }
  }

  void score(int64_t row, int64_t rows, Range keys, const T* const* pages, const T* const* ahead) const {
    const int vectors = tile_vectors(rows);
    const Piece<T> piece = {pages[0], ahead[0], problem.depth};
    for (int64_t key = keys.begin / lane_count * lane_count; key < keys.end; key += vectors * lane_count) {
      int64_t lanes[4], lanes_ahead[4];
      for (int v = 0; v < vectors; ++v) {
        const uint64_t first = lesser(key + v * lane_count, block_keys - lane_count);
        lanes[v] = pages[first / page_tokens] - pages[0] + first % page_tokens;
        lanes_ahead[v] = ahead[first / page_tokens] - ahead[0];
      }
      tiles<query_pitch, T>[rows - 1](buffers[queries_buffer] + row * query_pitch, &piece, 1, lanes, lanes_ahead,
                                      page_tokens, buffers[scores_buffer] + key, scores_pitch);
    }
  }

  // Scales the scores, caps them and adds the bias. `own` is the place of the row's own token in the block.
  void adjust(const Item& item, int64_t row, float* scores, Range keys, int64_t own) const {
    for (int64_t key = keys.begin / lane_count * lane_count; key < keys.end; key += lane_count) {
      const Floats scaled = load<lane_count>(scores + key) * problem.scale;
      store(scores + key, problem.softcap ? tanh(scaled / problem.softcap) * problem.softcap : scaled);
    }
    if (!problem.distances) return;
    const float* bias = matrix<float>(problem.bias) + (item.key_head * group + row % group) * problem.bias.row_stride;
    for (int64_t key = keys.begin; key < keys.end; ++key) scores[key] += bias[clamped(own - key, 0, problem.distances - 1)];
  }

  // Turns the scores of `keys` into weights, which are zero outside `seen`.
  void weigh(float* scores, Range keys, Range seen, float& largest, float& total) const {
    const int64_t first = keys.begin / lane_count * lane_count;
    const float scale = problem.softcap || problem.distances ? 1 : problem.scale;
    const Floats hidden = splat<lane_count>(minus_infinity);
    Floats top = hidden;
    for (int64_t key = first; key < keys.end; key += lane_count) {
      Floats score = load<lane_count>(scores + key) * scale;
      if (key < seen.begin || key + lane_count > seen.end) {
        score = select(lanes_between<lane_count>(seen.begin - key, seen.end - key), score, hidden);
      }
      store(scores + key, score);
      top = larger(top, score);
    }
    largest = detail::fold(top, [](auto a, auto b) { return a > b ? a : b; });
    const RunningSoftmax softmax = {splat<lane_count>(largest), Floats{}};
    total = reduce_sum(softmax.weigh(scores + first, divide_up(keys.end - first, lane_count), lane_count));
  }

  void sum_values(int64_t rows, Range keys, const T* const* pages, const T* const* ahead, float* out) const {
    Piece<T> pieces[block_pages];
    int count = 0;
    for (uint64_t key = keys.begin; int64_t(key) < keys.end; key += pieces[count++].depth) {
      const int64_t offset = problem.depth * page_tokens + key % page_tokens * value_pitch;
      pieces[count] = {pages[key / page_tokens] + offset, ahead[key / page_tokens] + offset,
                       lesser(page_tokens - key % page_tokens, keys.end - key)};
    }
    const int vectors = tile_vectors(rows);
    for (int64_t column = 0; column < value_pitch; column += vectors * lane_count) {
      int64_t lanes[4];
      for (int v = 0; v < vectors; ++v) lanes[v] = lesser(column + v * lane_count, value_pitch - lane_count);
      tiles<scores_pitch, T>[rows - 1](buffers[scores_buffer] + keys.begin, pieces, count, lanes, lanes, value_pitch,
                                       out + column, sums_pitch);
    }
  }

  void merge(const Item& item, const Partial& block) const {
    const Partial merged = partial_at(buffers[merged_buffer], item);
    for (int64_t first = 0; first < item.rows; first += lane_count) {
      const int count = lesser(item.rows - first, lane_count);
      RunningSoftmax softmax = {load<lane_count>(merged.largest + first), load<lane_count>(merged.total + first)};
      const Floats largest = load<lane_count>(block.largest + first, count), earlier = softmax.raise(largest);
      const Floats factor = exp_of_negative(largest - softmax.shift());
      store(merged.largest + first, softmax.largest);
      store(merged.total + first, softmax.total + load<lane_count>(block.total + first, count) * factor);
      for (int lane = 0; lane < count; ++lane) {
        float* sums = merged.sums + (first + lane) * sums_pitch;
        const float* added = block.sums + (first + lane) * sums_pitch;
        for (int64_t i = 0; i < value_pitch; i += lane_count) {
          store(sums + i, load<lane_count>(sums + i) * earlier[lane] + load<lane_count>(added + i) * factor[lane]);
        }
      }
    }
  }

  void deliver(const Item& item) const {
    const Partial merged = partial_at(buffers[merged_buffer], item);
    for (int64_t row = 0; row < item.rows; ++row) {
      float* sums = merged.sums + row * sums_pitch;
      const float factor = 1 / merged.total[row];
      for (int64_t i = 0; i < value_pitch; i += lane_count) store(sums + i, load<lane_count>(sums + i) * factor);
    }
    for (int64_t head = 0; head < group; ++head) {
      epilogue.apply(team, epilogue.arguments,
                     {merged.sums + head * sums_pitch, group * sums_pitch, item.key_head * group + head, item.first_row,
                      item.tokens, 0, problem.value_depth});
    }
  }

  const Team& team;
  const PagedAttention& problem;
  const Epilogue& epilogue;
  const int32_t* table;
  const Span* spans;
  T* layer;
  const int64_t window;
  const bool is_causal;
  const int64_t group, value_pitch, sums_pitch, head_elements;
  int64_t total_cost = 0, cuttable = 0;
  float *buffers[buffer_count] = {}, *posts[2] = {};
};

template <class T>
void run(const Team& team, const PagedAttention& problem, const Epilogue& epilogue) {
  PagedRoutine<T> routine(team, problem, epilogue);
  if (!problem.query.locate) {
    static const float zeros[2 * line_floats] = {};
    if (problem.key.locate) routine.store_new_tokens();
    if (team.rank == 0) epilogue.apply(team, epilogue.arguments, {zeros, 1, 0, 0, 1, 0, 1});
    return;
  }
  if (!routine.prepare()) return;
  if (team.stage > 0 || !(problem.key.locate || routine.has_posts())) return routine.attend();
  if (problem.key.locate) routine.store_new_tokens();
  if (team.rank == 0 && routine.has_posts()) routine.clear_posts();
  team.repeat();
}

}  // namespace

KILN_EXPORT void kiln_paged_attention(const Team& team, const PagedAttention& problem, const Epilogue& epilogue) {
  (problem.is_half ? run<Half> : run<float>)(team, problem, epilogue);
}

}  // namespace kiln
