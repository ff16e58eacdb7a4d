// Routing tokens to experts, and gathering their outputs. The grouped GEMM is in linear.cpp.
#include <numeric>

#include "kernels.h"
#include "threads.h"

namespace core {
namespace {

// Returns the index of the largest value, the first on a tie, and sets that value to -infinity.
int64_t pop_max(std::vector<float>& values) {
  auto best = std::max_element(values.begin(), values.end());
  *best = -INFINITY;
  return best - values.begin();
}

// An expert's score. A softmax is not yet divided by its sum.
float score(Scoring scoring, float logit, float max_logit) {
  if (scoring == Scoring::softmax) return std::exp(logit - max_logit);
  if (scoring == Scoring::sigmoid) return 1 / (1 + std::exp(-logit));
  return std::sqrt(std::max(logit, 0.f) + std::log1p(std::exp(-std::fabs(logit))));
}

}  // namespace

void route(int32_t* ids, float* weights, const float* logits, const float* bias,
           const int32_t* table, const int32_t* token_ids, int64_t tokens, int64_t experts,
           int64_t top_k, Scoring scoring, int64_t groups, int64_t top_groups, int64_t group_best,
           float norm, float scale) {
  for_each_row(tokens, 16 * experts, [&](int64_t token) {
    const float* row = logits + token * experts;
    std::vector<float> scores(experts), biased(experts);
    float max_logit = *std::max_element(row, row + experts), total = 0;
    for (int64_t e = 0; e < experts; e++) total += scores[e] = score(scoring, row[e], max_logit);
    for (int64_t e = 0; e < experts; e++) {
      if (scoring == Scoring::softmax) scores[e] /= total;
      biased[e] = scores[e] + (bias ? bias[e] : 0);
    }

    if (top_groups < groups) {
      int64_t size = experts / groups;
      std::vector<float> group_scores(groups), allowed(experts, -INFINITY);
      for (int64_t g = 0; g < groups; g++) {
        std::vector<float> members(&biased[g * size], &biased[g * size] + size);
        for (int64_t i = 0; i < group_best; i++) group_scores[g] += biased[g * size + pop_max(members)];
      }
      for (int64_t i = 0; i < top_groups; i++) {
        int64_t first = pop_max(group_scores) * size;
        std::copy_n(&biased[first], size, &allowed[first]);
      }
      biased = allowed;
    }

    int32_t* chosen = ids + token * top_k;
    float powers = 0;
    for (int64_t i = 0; i < top_k; i++) {
      chosen[i] = table ? table[token_ids[token] * top_k + i] : pop_max(biased);
      powers += std::pow(scores[chosen[i]], norm);
    }
    float divisor = norm ? std::pow(powers, 1 / norm) + 1e-20f : 1;
    for (int64_t i = 0; i < top_k; i++)
      weights[token * top_k + i] = scores[chosen[i]] / divisor * scale;
  });
}

void dispatch(float* copies, int32_t* offsets, int32_t* places, const float* x, const int32_t* ids,
              int64_t tokens, int64_t top_k, int64_t experts, int64_t width) {
  auto expert = [&](int64_t i) { return std::clamp<int64_t>(ids[i], 0, experts); };
  std::fill_n(offsets, experts + 1, 0);
  int32_t remote = 0;
  for (int64_t i = 0; i < tokens * top_k; i++)
    places[i] = expert(i) < experts ? offsets[expert(i) + 1]++ : remote++;
  std::partial_sum(offsets, offsets + experts + 1, offsets);
  for_each_row(tokens * top_k, width / 2, [&](int64_t i) {
    places[i] += offsets[expert(i)];
    std::copy_n(x + i / top_k * width, width, copies + places[i] * width);
  });
}

void combine(float* out, const float* y, const int32_t* places, const float* weights,
             const float* shared, int64_t tokens, int64_t top_k, int64_t width) {
  for_each_row(tokens, top_k * width, [&](int64_t token) {
    for (int64_t d = 0, left = width; left > 0; d += LANES, left -= LANES) {
      Vec sum = shared ? load(shared + token * width + d, left) : Vec{};
      for (int64_t i = token * top_k; i < (token + 1) * top_k; i++)
        if (weights[i]) sum = fma(splat(weights[i]), load(y + places[i] * width + d, left), sum);
      store(out + token * width + d, sum, left);
    }
  });
}

}  // namespace core
