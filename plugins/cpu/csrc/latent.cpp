// Latent attention in absorbed form, and its indexer.
//
// Every head reads the same cached rows, so the vector lanes hold different heads. Each query token is
// computed on its own, prefill and decode alike.
#include <numeric>

#include "kernels.h"
#include "queries.h"
#include "segments.h"

namespace core {
namespace {

constexpr int RUN = 12;     // tokens scored at once
constexpr int PIECE = 128;  // values of each token that are widened to fp32 at once

// Writes `count` heads, each `width` wide and `stride` apart, as [width][LANES].
void heads_to_lanes(float* to, const float* from, int64_t stride, int count, int64_t width,
                    float scale) {
  for (int64_t d = 0; d < width; d++)
    for (int h = 0; h < LANES; h++) to[d * LANES + h] = h < count ? from[h * stride + d] * scale : 0;
}

// sums[t] += queries . the cached row at slots[t], for RUN tokens.
template <class T>
CORE_INLINE void score(Vec (&sums)[RUN], const float* queries, const T* cache, const int64_t* slots,
                       int64_t width) {
  alignas(64) float wide[RUN][PIECE];
  for (int64_t begin = 0; begin < width; begin += PIECE) {
    int64_t count = std::min<int64_t>(PIECE, width - begin);
    for (int t = 0; t < RUN; t++)
      for (int64_t d = 0; d < count; d += LANES)
        store(wide[t] + d, load(cache + slots[t] * padded(width) + begin + d));
    for (int64_t d = 0; d < count; d++) {
      Vec heads = load(queries + (begin + d) * LANES);
      CORE_UNROLL for (int t = 0; t < RUN; t++) sums[t] = fma(splat(wide[t][d]), heads, sums[t]);
    }
  }
}

// Up to LANES heads of one token.
struct HeadTile {
  Query query;
  int first_head, rows, segments;
};

// The arguments of `latent_attention`, in the form that `attend_tiles` takes.
template <class T>
struct LatentProblem {
  float* out;
  const float *q_latent, *q_rope;
  const T *latents, *keys;
  const int32_t* selected;
  int64_t top_k, heads, latent_dim, rope_dim;
  float latent_scale, rope_scale, value_scale;

  int64_t value_dim() const { return padded(latent_dim); }
  int64_t first(const HeadTile& tile) const { return tile.query.token * heads + tile.first_head; }
  float* output(const HeadTile& tile, int r) const { return out + (first(tile) + r) * latent_dim; }

  const float* queries(const HeadTile& tile) const {
    thread_local Scratch scratch;
    float* lanes = scratch.get<float>((latent_dim + rope_dim) * LANES);
    heads_to_lanes(lanes, q_latent + first(tile) * latent_dim, latent_dim, tile.rows, latent_dim,
                   latent_scale);
    heads_to_lanes(lanes + latent_dim * LANES, q_rope + first(tile) * rope_dim, rope_dim, tile.rows,
                   rope_dim, rope_scale);
    return lanes;
  }

  void attend(const HeadTile& tile, const float* queries, int segment, SoftmaxState result) const {
    const Query& query = tile.query;
    const int base = segment * SEGMENT, count = std::min(SEGMENT, query.visible - base);
    int64_t slots[SEGMENT + RUN];
    for (int t = 0; t < count + RUN; t++) {
      int at = base + std::min(t, count - 1);  // the last run repeats its last token
      slots[t] = query.slot(selected ? selected[query.token * top_k + at] : at);
    }

    alignas(64) float weights[(SEGMENT + RUN) * LANES];
    Vec max_score = splat(-INFINITY), denominator{};
    for (int t = 0; t < count; t += RUN) {
      Vec sums[RUN] = {};
      score(sums, queries, latents, slots + t, latent_dim);
      score(sums, queries + latent_dim * LANES, keys, slots + t, rope_dim);
      CORE_UNROLL for (int i = 0; i < RUN; i++) {
        store(weights + (t + i) * LANES, sums[i]);
        max_score = max(max_score, sums[i]);
      }
    }
    for (int t = 0; t < count; t++) {
      Vec weight = exp_negative(load(weights + t * LANES) - max_score);
      store(weights + t * LANES, weight);
      denominator += weight;
    }
    store(result.max_score, max_score), store(result.denominator, denominator);

    constexpr int VECTORS = std::max(1, 8 / LANES);  // enough sums to hide the latency of each
    const int64_t width = value_dim();
    for (int64_t column = 0; column < width; column += VECTORS * LANES) {
      Vec sums[LANES][VECTORS] = {};
      for (int t = 0; t < count; t++)
        CORE_UNROLL for (int c = 0; c < VECTORS; c++) {
          Vec value = load(latents + slots[t] * width + column + c * LANES);
          CORE_UNROLL for (int h = 0; h < LANES; h++)
            sums[h][c] = fma(splat(weights[t * LANES + h]), value, sums[h][c]);
        }
      CORE_UNROLL for (int h = 0; h < LANES; h++)
        CORE_UNROLL for (int c = 0; c < VECTORS; c++)
          store(result.sums + h * width + column + c * LANES, sums[h][c]);
    }
  }
};

// Adds the weighted ReLU scores of `count` heads to `scores`, for each visible position.
template <class T>
void index_scores(float* scores, const Query& query, const float* q, const float* weights,
                  int count, const T* keys, int64_t head_dim) {
  thread_local Scratch scratch;
  float* queries = scratch.get<float>(head_dim * LANES);
  heads_to_lanes(queries, q, head_dim, count, head_dim, 1);
  Vec weight = load(weights, count);
  for (int t = 0; t < query.visible; t += RUN) {
    int64_t slots[RUN];
    for (int i = 0; i < RUN; i++) slots[i] = query.slot(std::min(t + i, query.visible - 1));
    Vec sums[RUN] = {};
    score(sums, queries, keys, slots, head_dim);
    CORE_UNROLL for (int i = 0; i < RUN; i++) scores[t + i] += sum_lanes(max(sums[i], Vec{}) * weight);
  }
}

}  // namespace

void write_rows(void* cache, Element element, const float* x, int64_t stride, const int32_t* slots,
                int64_t tokens, int64_t width, float scale) {
  with_element(element, [&]<class T>(T) {
    for_each_row(tokens, 4 * width, [&](int64_t token) {
      T* to = static_cast<T*>(cache) + slots[token] * padded(width);
      for (int64_t d = 0; d < width; d++) narrow(to + d, x[token * stride + d] / scale);
    });
  });
}

void latent_attention(float* out, const float* q_latent, const float* q_rope, const void* latents,
                      const void* keys, Element element, const int32_t* selected, int64_t top_k,
                      const int32_t* page_table, int64_t table_stride, const int32_t* rows,
                      const int32_t* query_starts, const int32_t* context_lens, int64_t requests,
                      int64_t page_size, int64_t heads, int64_t latent_dim, int64_t rope_dim,
                      float scale, float latent_scale, float key_scale) {
  std::vector<HeadTile> tiles;
  for (Query query :
       queries_of(page_table, table_stride, rows, query_starts, context_lens, requests, page_size)) {
    if (selected) {
      const int32_t* listed = selected + query.token * top_k;
      auto is_used = [](int position) { return position >= 0; };
      query.visible = std::partition_point(listed, listed + top_k, is_used) - listed;
    }
    for (int head = 0; head < heads; head += LANES)
      tiles.push_back({query, head, std::min<int>(LANES, heads - head),
                       int(ceil_div(query.visible, SEGMENT))});
  }
  with_element(element, [&]<class T>(T) {
    LatentProblem<T> problem{out, q_latent, q_rope,
                             static_cast<const T*>(latents), static_cast<const T*>(keys),
                             selected, top_k, heads, latent_dim, rope_dim,
                             scale * latent_scale * LOAD_SCALE<T>, scale * key_scale * LOAD_SCALE<T>,
                             latent_scale * LOAD_SCALE<T>};
    attend_tiles(problem, tiles, latent_dim);
  });
}

void select_tokens(int32_t* out, const float* q, const float* weights, const void* keys,
                   Element element, int64_t top_k, const int32_t* page_table, int64_t table_stride,
                   const int32_t* rows, const int32_t* query_starts, const int32_t* context_lens,
                   int64_t requests, int64_t page_size, int64_t heads, int64_t head_dim,
                   const int32_t* positions, int64_t ratio) {
  auto queries =
      queries_of(page_table, table_stride, rows, query_starts, context_lens, requests, page_size);
  parallel_for(queries.size(), [&](int64_t i) {
    Query& query = queries[i];
    if (ratio > 1) query.visible = (positions[query.token] + 1) / ratio;
    std::vector<int32_t> order(query.visible);
    std::iota(order.begin(), order.end(), 0);
    if (query.visible > top_k) {
      std::vector<float> scores(query.visible + RUN);
      for (int64_t head = 0, first = query.token * heads; head < heads; head += LANES)
        with_element(element, [&]<class T>(T) {
          index_scores(scores.data(), query, q + (first + head) * head_dim, weights + first + head,
                       std::min<int>(LANES, heads - head), static_cast<const T*>(keys), head_dim);
        });
      for (float& score : scores) score = score == score ? score : 0;  // NaN has no order
      keep_best(order, scores, top_k);
    }
    order.resize(top_k, -1);
    std::copy(order.begin(), order.end(), out + query.token * top_k);
  });
}

}  // namespace core
