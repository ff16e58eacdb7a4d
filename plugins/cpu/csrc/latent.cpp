// Latent attention in absorbed form, and its indexer.
#include <numeric>

#include "kernels.h"
#include "latent.h"

namespace core {
namespace {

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
