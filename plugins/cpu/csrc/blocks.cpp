// The indexer of block-sparse attention.
#include <numeric>

#include "queries.h"
#include "threads.h"

namespace core {
namespace {

// The largest q . key over the positions [begin, end).
template <class T>
float block_score(const Query& query, const float* q, const T* keys, int64_t head_dim, int64_t begin,
                  int64_t end) {
  constexpr int RUN = 8;  // keys scored at once
  float best = -INFINITY;
  for (int64_t at = begin; at < end; at += RUN) {
    const T* rows[RUN];
    for (int i = 0; i < RUN; i++)  // the last run repeats its last key
      rows[i] = keys + query.slot(std::min(at + i, end - 1)) * padded(head_dim);
    Vec sums[RUN] = {};
    for (int64_t d = 0; d < head_dim; d += LANES) {
      Vec part = load(q + d, head_dim - d);
      CORE_UNROLL for (int i = 0; i < RUN; i++) sums[i] = fma(part, load(rows[i] + d), sums[i]);
    }
    CORE_UNROLL for (int i = 0; i < RUN; i++) best = std::max(best, sum_lanes(sums[i]));  // skips NaN
  }
  return best;
}

}  // namespace

void select_blocks(int32_t* out, const float* q, int64_t q_stride, const void* keys, Element element,
                   const int32_t* page_table, int64_t table_stride, const int32_t* rows,
                   const int32_t* query_starts, const int32_t* context_lens, int64_t requests,
                   int64_t page_size, int64_t heads, int64_t head_dim, int64_t block_size,
                   int64_t top_blocks, int64_t local_blocks) {
  auto queries =
      queries_of(page_table, table_stride, rows, query_starts, context_lens, requests, page_size);
  parallel_for(queries.size() * heads, [&](int64_t task) {
    const Query& query = queries[task / heads];
    const int64_t head = task % heads, blocks = ceil_div(query.visible, block_size);
    std::vector<int32_t> order(blocks);
    std::iota(order.begin(), order.end(), 0);
    if (blocks > top_blocks) {
      std::vector<float> scores(blocks, INFINITY);
      with_element(element, [&]<class T>(T) {
        for (int64_t block = 0; block < blocks - local_blocks; block++)
          scores[block] = block_score(query, q + query.token * q_stride + head * head_dim,
                                      static_cast<const T*>(keys), head_dim, block * block_size,
                                      std::min<int64_t>((block + 1) * block_size, query.visible));
      });
      keep_best(order, scores, top_blocks);
    }
    order.resize(top_blocks, -1);
    std::copy(order.begin(), order.end(), out + (query.token * heads + head) * top_blocks);
  });
}

}  // namespace core
