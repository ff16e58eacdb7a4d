// A batch as a list of query tokens, for the kernels that compute each token on its own.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.h"

namespace core {

// The width of a row that `write_rows` has cached.
constexpr int64_t padded(int64_t width) { return round_up(width, 16); }

// A query token, with its request's pages and the number of positions that it attends to.
struct Query {
  const int32_t* pages;
  int64_t page_size;
  int32_t token, visible;

  int64_t slot(int64_t position) const {
    return pages[position / page_size] * page_size + position % page_size;
  }
};

inline std::vector<Query> queries_of(const int32_t* page_table, int64_t table_stride,
                                     const int32_t* rows, const int32_t* starts,
                                     const int32_t* lengths, int64_t requests, int64_t page_size) {
  std::vector<Query> all;
  for (int64_t r = 0; r < requests; r++)
    for (int32_t token = starts[r]; token < starts[r + 1]; token++)
      all.push_back({page_table + rows[r] * table_stride, page_size, token,
                     lengths[r] - (starts[r + 1] - token) + 1});
  return all;
}

// Moves the `count` indices with the best scores to the front, ascending. Ties go to the earlier.
inline void keep_best(std::vector<int32_t>& order, const std::vector<float>& scores, int64_t count) {
  std::nth_element(order.begin(), order.begin() + count, order.end(), [&](int a, int b) {
    return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
  });
  std::sort(order.begin(), order.begin() + count);
}

}  // namespace core
