// Paged causal attention, for prefill and decode alike.
#include "kernels.h"
#include "segments.h"
#include "two_way.h"

namespace core {
namespace {

constexpr int TILE_ROWS = ACCUMULATORS / 2;

constexpr int UNROLLED = 4;  // the unroll factor of the inner loops

constexpr int vectors_for(int rows) { return ACCUMULATORS / rows >= 4 ? 4 : 2; }

// The cache layouts of kernels.h. `token` counts tokens from the start of either tensor.
struct PageLayout {
  int64_t kv_heads, head_dim, page_size;

  int64_t value_dim() const { return round_up(head_dim, LANES); }
  int64_t token(int64_t page, int64_t head, int64_t offset) const {
    return (page * kv_heads + head) * page_size + offset;
  }
};

// Up to TILE_ROWS queries that read one KV head of one request. A row is a (token, head) pair.
struct Tile {
  int32_t request, kv_head, first_row, rows;
  int32_t first_segment, segments;
};

// scores[r][run * LANES ...] = queries[r] . keys, for RUNS runs of LANES tokens.
// Meanwhile those tokens' values are prefetched.
template <class T, int ROWS, int RUNS>
CORE_INLINE void score(float* scores, const float* queries, const T* const* keys,
                       const T* const* values, int64_t head_dim) {
  Vec sums[ROWS][RUNS] = {};
  auto add = [&](int64_t d) __attribute__((always_inline)) {
    add_outer(sums, queries + d * TILE_ROWS, 1, [&](int c) { return load(keys[c] + d * LANES); });
  };
  constexpr int PER_LINE = 64 / sizeof(T), PREFETCHED = ROWS < TILE_ROWS ? UNROLLED * LANES : 0;
  int64_t d = 0;
  for (; d + UNROLLED <= head_dim; d += UNROLLED) {
    CORE_UNROLL for (int c = 0; c < RUNS; c++)
      CORE_UNROLL for (int i = 0; i < PREFETCHED; i += PER_LINE)
        __builtin_prefetch(values[c] + d * LANES + i, 0, 2);
    CORE_UNROLL for (int i = 0; i < UNROLLED; i++) add(d + i);
  }
  CORE_ROLLED for (; d < head_dim; d++) add(d);
  CORE_UNROLL for (int r = 0; r < ROWS; r++)
    CORE_UNROLL for (int c = 0; c < RUNS; c++) store(scores + r * SEGMENT + c * LANES, sums[r][c]);
}

// out[r][column ...] = weights[r] . values over tokens [begin, end), for VECTORS * LANES columns.
template <class T, int ROWS, int VECTORS>
CORE_INLINE void sum_values(float* out, const float* weights, const T* const* values, int begin,
                            int end, int64_t column, int64_t value_dim) {
  Vec sums[ROWS][VECTORS] = {};
  auto row_of = [&](unsigned t) { return values[t / LANES] + t % LANES * value_dim + column; };
  auto add = [&](int64_t t, const T* row) __attribute__((always_inline)) {
    add_outer(sums, weights + t, SEGMENT, [&](int c) { return load(row + c * LANES); });
  };
  int64_t t = begin;
  for (; t + UNROLLED <= end; t += UNROLLED) {
    const T* row = row_of(t);
    CORE_UNROLL for (int i = 0; i < UNROLLED; i++) add(t + i, row + i * value_dim);
  }
  CORE_ROLLED for (; t < end; t++) add(t, row_of(t));
  CORE_UNROLL for (int r = 0; r < ROWS; r++)
    CORE_UNROLL for (int c = 0; c < VECTORS; c++)
      store(out + r * value_dim + column + c * LANES, sums[r][c]);
}

void cap_scores(float* scores, int begin, int end, float cap) {
  for (int t = begin; t < end; t += LANES) store(scores + t, cap * tanh(load(scores + t) / cap));
}

// Turns scores [begin, end) into exp(score - max_score), and zero outside the visible [from, to).
void exponentiate(float* scores, int begin, int end, int from, int to, float& max_score,
                  float& denominator) {
  end = round_up(end, LANES);
  from = std::clamp(from, begin, end), to = std::clamp(to, from, end);
  if (from == to) {
    std::fill(scores + begin, scores + end, 0.f);
    denominator = 0;
    return;
  }
  std::fill(scores + begin, scores + from, -INFINITY);
  std::fill(scores + to, scores + end, -INFINITY);
  Vec highest = splat(-INFINITY), sum{};
  for (int t = begin; t < end; t += LANES) highest = max(highest, load(scores + t));
  float top = max_lanes(highest);
  for (int t = begin; t < end; t += LANES) {
    Vec weight = exp_negative(load(scores + t) - top);
    store(scores + t, weight);
    sum += weight;
  }
  max_score = top, denominator = sum_lanes(sum);
}

// The arguments of `attention`, in the form that `attend_tiles` takes.
template <class T>
struct Problem {
  float* out;
  const float* q;
  int64_t q_stride;
  const T *keys, *values;
  const int32_t* page_table;
  int64_t table_stride;
  const int32_t *table_rows, *query_starts, *context_lens;
  const float* sinks;
  int heads, group, window, chunk;
  float scale, value_scale, cap;
  PageLayout layout;
  const int32_t* selected;  // if not null, a tile has one token, and a segment is one of its blocks
  int block_size, top_blocks;
  const int32_t* span_ends;

  int token(const Tile& tile, int r) const {
    return query_starts[tile.request] + (tile.first_row + r) / group;
  }
  int head(const Tile& tile, int r) const {
    return tile.kv_head * group + (tile.first_row + r) % group;
  }
  int64_t value_dim() const { return layout.value_dim(); }
  float* output(const Tile& tile, int r) const {
    return out + (int64_t(token(tile, r)) * heads + head(tile, r)) * layout.head_dim;
  }
  int causal_end(const Tile& tile, int r) const {
    return context_lens[tile.request] - (query_starts[tile.request + 1] - token(tile, r)) + 1;
  }
  // Row r sees positions [visible_from, visible_to). Neither falls from one row to the next.
  int visible_to(const Tile& tile, int r) const {
    return std::max(causal_end(tile, r), span_ends ? span_ends[token(tile, r)] : 0);
  }
  int visible_from(const Tile& tile, int r) const {
    int to = causal_end(tile, r);
    if (chunk) return (to - 1) / chunk * chunk;
    return window ? std::max(0, to - window) : 0;
  }

  const int32_t* blocks(const Tile& tile) const {
    return selected + (int64_t(token(tile, 0)) * layout.kv_heads + tile.kv_head) * top_blocks;
  }

  // A sink is one more score in the softmax, whose value is zero.
  void add_sinks(const Tile& tile, SoftmaxState state) const {
    for (int r = 0; sinks && r < tile.rows; r++)
      state.max_score[r] = sinks[head(tile, r)], state.denominator[r] = 1;
  }

  std::vector<Tile> tiles(int requests) const {
    std::vector<Tile> all;
    // Ordered by head, so that requests with a shared prefix find it in the processor's cache.
    for (int kv_head = 0; kv_head < layout.kv_heads; kv_head++)
      for (int request = 0; request < requests; request++) {
        int rows = (query_starts[request + 1] - query_starts[request]) * group;
        for (int first = 0; first < rows; first += all.back().rows) {
          int left = selected ? group - first % group : rows - first;
          Tile tile{request, kv_head, first, std::min(TILE_ROWS, left), 0, 0};
          if (selected) {
            tile.segments = std::min<int>(top_blocks, ceil_div(visible_to(tile, 0), block_size));
          } else {
            tile.first_segment = visible_from(tile, 0) / SEGMENT;
            tile.segments = ceil_div(visible_to(tile, tile.rows - 1), SEGMENT) - tile.first_segment;
          }
          all.push_back(tile);
        }
      }
    return all;
  }

  // The tile's scaled queries, as [head_dim][TILE_ROWS].
  const float* queries(const Tile& tile) const {
    thread_local Scratch scratch;
    float* transposed = scratch.get<float>(layout.head_dim * TILE_ROWS);
    for (int r = 0; r < tile.rows; r++) {
      const float* from = q + token(tile, r) * q_stride + head(tile, r) * layout.head_dim;
      for (int64_t d = 0; d < layout.head_dim; d++) transposed[d * TILE_ROWS + r] = from[d] * scale;
    }
    return transposed;
  }

  template <int ROWS = 1>
  void attend(const Tile& tile, const float* queries, int segment, SoftmaxState result) const {
    if constexpr (ROWS < TILE_ROWS)
      if (tile.rows > ROWS) return attend<ROWS + 1>(tile, queries, segment, result);
    constexpr int WIDE = vectors_for(ROWS);
    const int64_t head_dim = layout.head_dim, value_dim = layout.value_dim();
    const int length = selected ? block_size : SEGMENT, page_size = layout.page_size;
    const int base = (selected ? blocks(tile)[segment] : tile.first_segment + segment) * length;
    const int begin = std::max(0, visible_from(tile, 0) - base) / LANES * LANES;
    const int end = std::min(length, visible_to(tile, ROWS - 1) - base);

    const int32_t* pages = page_table + table_rows[tile.request] * table_stride;
    const T *key_runs[SEGMENT / LANES], *value_runs[SEGMENT / LANES];
    int page = (base + begin) / page_size, offset = (base + begin) % page_size;
    for (int t = begin; t < end; t += LANES, offset += LANES) {
      if (offset == page_size) page++, offset = 0;
      int64_t at = layout.token(pages[page], tile.kv_head, offset);
      key_runs[t / LANES] = keys + at * head_dim;
      value_runs[t / LANES] = values + at * value_dim;
    }

    alignas(64) float scores[ROWS * SEGMENT];
    int run = begin / LANES, runs = ceil_div(end, LANES);
    for (; run + WIDE <= runs; run += WIDE)
      score<T, ROWS, WIDE>(scores + run * LANES, queries, key_runs + run, value_runs + run, head_dim);
    for (; run < runs; run++)
      score<T, ROWS, 1>(scores + run * LANES, queries, key_runs + run, value_runs + run, head_dim);

    for (int r = 0; r < ROWS; r++) {
      if (cap) cap_scores(scores + r * SEGMENT, begin, end, cap);
      exponentiate(scores + r * SEGMENT, begin, end, visible_from(tile, r) - base,
                   visible_to(tile, r) - base, result.max_score[r], result.denominator[r]);
    }

    int64_t column = 0;
    for (; column + WIDE * LANES <= value_dim; column += WIDE * LANES)
      sum_values<T, ROWS, WIDE>(result.sums, scores, value_runs, begin, end, column, value_dim);
    for (; column < value_dim; column += LANES)
      sum_values<T, ROWS, 1>(result.sums, scores, value_runs, begin, end, column, value_dim);
  }
};

}  // namespace

void advance(int32_t* token_ids, int32_t* positions, int32_t* slots, const int32_t* page_table,
             int64_t table_stride, const int32_t* rows, const int32_t* query_starts,
             int32_t* context_lens, int64_t requests, int64_t page_size, const int32_t* tokens,
             int64_t tokens_stride, int32_t* computed, int64_t null_row, int64_t last_position) {
  for (int64_t request = 0; request < requests; request++) {
    int64_t row = rows[request], at = computed[row];
    for (int64_t i = query_starts[request]; i < query_starts[request + 1]; i++, at++) {
      token_ids[i] = tokens[row * tokens_stride + at];
      positions[i] = std::min(at, last_position);
      slots[i] = page_table[row * table_stride + at / page_size] * page_size + at % page_size;
    }
    context_lens[request] = at;
    if (row != null_row) computed[row] = at;
  }
}

void write_cache(void* keys, void* values, Element element, const float* k, int64_t k_stride,
                 const float* v, int64_t v_stride, const int32_t* slots, int64_t tokens,
                 int64_t kv_heads, int64_t head_dim, int64_t page_size, float k_scale, float v_scale) {
  PageLayout layout{kv_heads, head_dim, page_size};
  with_element(element, [&]<class T>(T) {
    // One thread per head, since neighbouring tokens' keys share cache lines.
    for_each_row(kv_heads, 8 * tokens * head_dim, [&](int64_t head) {
      for (int64_t token = 0; token < tokens; token++) {
        int64_t at = layout.token(slots[token] / page_size, head, slots[token] % page_size);
        T* key = static_cast<T*>(keys) + (at - at % LANES) * head_dim + at % LANES;
        T* value = static_cast<T*>(values) + at * layout.value_dim();
        for (int64_t d = 0, left = head_dim; left > 0; d += LANES, left -= LANES) {
          T narrowed[LANES];
          narrow(narrowed, load(k + token * k_stride + head * head_dim + d, left) / k_scale);
          narrow(value + d, load(v + token * v_stride + head * head_dim + d, left) / v_scale);
          for (int i = 0; i < std::min<int64_t>(LANES, left); i++) key[(d + i) * LANES] = narrowed[i];
        }
      }
    });
  });
}

void attention(float* out, const float* q, int64_t q_stride, const void* keys, const void* values,
               Element element, const int32_t* page_table, int64_t table_stride,
               const int32_t* rows, const int32_t* query_starts, const int32_t* context_lens,
               int64_t requests, int64_t heads, int64_t kv_heads, int64_t head_dim,
               int64_t page_size, int64_t window, int64_t chunk, const float* sinks, float cap,
               float scale, float k_scale, float v_scale, const int32_t* selected,
               int64_t block_size, int64_t top_blocks) {
  two_way_attention(nullptr, out, q, q_stride, keys, values, element, page_table, table_stride, rows,
                    query_starts, context_lens, requests, heads, kv_heads, head_dim, page_size,
                    window, chunk, sinks, cap, scale, k_scale, v_scale, selected, block_size,
                    top_blocks);
}

void two_way_attention(const int32_t* span_ends, float* out, const float* q, int64_t q_stride,
                       const void* keys, const void* values, Element element,
                       const int32_t* page_table, int64_t table_stride, const int32_t* rows,
                       const int32_t* query_starts, const int32_t* context_lens, int64_t requests,
                       int64_t heads, int64_t kv_heads, int64_t head_dim, int64_t page_size,
                       int64_t window, int64_t chunk, const float* sinks, float cap, float scale,
                       float k_scale, float v_scale, const int32_t* selected, int64_t block_size,
                       int64_t top_blocks) {
  with_element(element, [&]<class T>(T) {
    Problem<T> problem{out, q, q_stride, static_cast<const T*>(keys), static_cast<const T*>(values),
                       page_table, table_stride, rows, query_starts, context_lens, sinks,
                       int(heads), int(heads / kv_heads), int(window), int(chunk),
                       scale * k_scale * LOAD_SCALE<T>, v_scale * LOAD_SCALE<T>, cap,
                       {kv_heads, head_dim, page_size}, selected, int(block_size), int(top_blocks),
                       span_ends};
    attend_tiles(problem, problem.tiles(requests), head_dim);
  });
}

}  // namespace core
