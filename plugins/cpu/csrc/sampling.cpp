// Drafting, penalties, sampling, XTC and logprobs, none of which sorts the vocabulary.
#include <functional>
#include <utility>

#include "kernels.h"
#include "logits.h"
#include "threads.h"

namespace core {
namespace {

// Long sums run in fp32 within a block and in fp64 across blocks.
constexpr int64_t BLOCK = 256;

float largest(const float* x, int64_t count) {
  Vec highest = splat(-INFINITY);
  for (int64_t i = 0; i < count; i += LANES) highest = max(load(x + i, count - i, -INFINITY), highest);
  return max_lanes(highest);
}

// The first index that holds `value`, or 0 if none does, as in a row of NaN.
int32_t index_of(const float* x, int64_t count, float value) {
  return (std::find(x, x + count, value) - x) % count;
}

// The splitmix64 of core/ops/sampling.py, in [0, 1).
double uniform(uint64_t key, uint64_t position) {
  uint64_t z = key + position * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return ((z ^ z >> 31) >> 11) * 0x1p-53;
}

// Unnormalised probabilities in [0, 1], padded with zeros to whole blocks.
struct Probabilities {
  float* values;
  int64_t count;

  double block_sum(int64_t begin, float floor) const {
    Vec sum{};
    for (int64_t i = begin; i < begin + BLOCK; i += LANES) {
      Vec weight = load(values + i);
      sum += weight >= floor ? weight : Vec{};
    }
    return sum_lanes(sum);
  }

  double sum(float floor) const {
    double total = 0;
    for (int64_t i = 0; i < count; i += BLOCK) total += block_sum(i, floor);
    return total;
  }

  // The weight at which `measure`, summed from the largest weight down, reaches `target`.
  // Positive floats sort like their bit patterns, so a histogram finds the one bucket to sort.
  template <class Measure>
  float cutoff(float floor, double target, Measure measure) const {
    auto bucket = [](float weight) { return int(std::bit_cast<uint32_t>(weight) >> 19); };
    std::vector<double> histogram(bucket(1.f) + 1);
    for (int64_t i = 0; i < count; i++)
      if (values[i] >= floor) histogram[bucket(values[i])] += measure(values[i]);
    int edge = bucket(1.f);
    for (; edge > 0 && histogram[edge] < target; edge--) target -= histogram[edge];

    std::vector<float> members;
    for (int64_t i = 0; i < count; i++)
      if (bucket(values[i]) == edge && values[i] >= floor) members.push_back(values[i]);
    std::sort(members.begin(), members.end(), std::greater());
    for (float weight : members)
      if ((target -= measure(weight)) <= 0) return weight;
    return members.empty() ? floor : members.back();
  }

  // The least weight that the filters keep.
  float filter(float top_k, float top_p, float min_p) const {
    float floor = std::max(min_p, 0x1p-126f);
    if (top_k > 0) floor = cutoff(floor, top_k, [](float) { return 1.0; });
    if (top_p < 1) floor = cutoff(floor, top_p * sum(floor), [](float weight) { return weight; });
    return floor;
  }

  // Inverts the CDF of the weights that are at least `floor`, at `quantile`.
  int32_t pick(float floor, double quantile) const {
    double left = quantile * sum(floor);
    int64_t begin = 0;
    for (int64_t i = 0; i < count; i += BLOCK) {
      double mass = block_sum(i, floor);
      if (mass > 0) begin = i;
      if (left < mass) break;
      left -= mass;
    }
    int32_t token = 0;
    for (int64_t i = begin; i < begin + BLOCK && left >= 0; i++)
      if (values[i] >= floor) token = i, left -= values[i];
    return token;
  }
};

Probabilities unnormalised_softmax(const float* logits, int64_t vocabulary, float max_logit,
                                   float temperature) {
  thread_local Scratch scratch;
  int64_t count = round_up(vocabulary, BLOCK);
  float* values = scratch.get<float>(count);
  for (int64_t i = 0; i < count; i += LANES) {
    Vec weight = exp_negative((load(logits + i, vocabulary - i, -INFINITY) - max_logit) / temperature);
    store(values + i, weight <= 1.f ? weight : Vec{});  // NaN must not index the histogram
  }
  return {values, count};
}

}  // namespace

void lookup(int32_t* drafts, int32_t* offered, const int32_t* history, int64_t history_stride,
            const int32_t* rows, const int32_t* newest, int64_t count, int64_t shortest,
            int64_t longest, int64_t draft_count) {
  for (int64_t i = 0; i < count; i++) {
    const int32_t* tokens = history + rows[i] * history_stride;
    int64_t last = newest[i], best = 0, best_end = 0;
    for (int64_t end = last - 1; end >= 0 && best < longest; end--) {
      int64_t length = 0;
      while (length < longest && length <= end && tokens[end - length] == tokens[last - length])
        length++;
      if (length > best) best = length, best_end = end;
    }
    offered[i] = best >= shortest ? draft_count : 0;
    for (int64_t j = 0; j < draft_count; j++)
      drafts[i * draft_count + j] = offered[i] ? tokens[best_end + 1 + j % (last - best_end)] : 0;
  }
}

void penalize(float* logits, const int32_t* history, int64_t history_stride, const int32_t* rows,
              const int32_t* prompt_lens, const int32_t* positions, const float* repetition,
              const float* frequency, const float* presence, int64_t count, int64_t vocabulary) {
  parallel_for(count, [&](int64_t i) {
    if (repetition[i] == 1 && frequency[i] == 0 && presence[i] == 0) return;
    // 0 for an unseen token, else 1 + its count in the output. The second loop zeroes it again.
    thread_local std::vector<int32_t> seen;
    seen.resize(std::max<size_t>(seen.size(), vocabulary));
    const int32_t* tokens = history + rows[i] * history_stride;
    for (int32_t at = 0; at < positions[i]; at++)
      seen[tokens[at]] = std::max(seen[tokens[at]], 1) + (at >= prompt_lens[i]);
    for (int32_t at = 0; at < positions[i]; at++) {
      int32_t generated = std::exchange(seen[tokens[at]], 0) - 1;
      if (generated < 0) continue;
      float& logit = logits[i * vocabulary + tokens[at]];
      logit = logit > 0 ? logit / repetition[i] : logit * repetition[i];
      logit -= frequency[i] * generated + presence[i] * (generated > 0);
    }
  });
}

void sample(int32_t* out, const float* logits, const float* temperature, const float* top_k,
            const float* top_p, const float* min_p, const int64_t* keys, const int32_t* positions,
            int64_t count, int64_t vocabulary) {
  for_each_row(count, vocabulary, [&](int64_t i) {
    const float* row = logits + i * vocabulary;
    float max_logit = largest(row, vocabulary);
    if (temperature[i] == 0) {
      out[i] = index_of(row, vocabulary, max_logit);
      return;
    }
    Probabilities weights = unnormalised_softmax(row, vocabulary, max_logit, temperature[i]);
    float floor = weights.filter(top_k[i], top_p[i], min_p[i]);
    out[i] = weights.pick(floor, uniform(keys[i], positions[i]));
  });
}

void exclude_top_choices(const LogitsBatch& batch) {
  batch.for_each([](const LogitsRow& row) {
    float threshold = row.real(0), chance = row.real(1), temperature = row.real(2);
    float top_k = row.real(3), top_p = row.real(4), min_p = row.real(5);
    bool filters = top_k > 0 || top_p < 1 || min_p > 0;
    bool excludes = uniform(row.seed, row.length + (int64_t{1} << 32)) < chance;
    if (!filters && !excludes) return;
    float max_logit = largest(row.logits, row.vocabulary), least = INFINITY;
    Probabilities weights = unnormalised_softmax(row.logits, row.vocabulary, max_logit, temperature);
    float floor = weights.filter(top_k, top_p, min_p);
    float likely = std::max<float>(floor, threshold * weights.sum(floor));
    for (int64_t id = 0; excludes && id < row.vocabulary; id++)
      if (weights.values[id] >= likely) least = std::min(least, row.logits[id]);
    for (int64_t id = 0; id < row.vocabulary; id++)
      if (row.logits[id] > least || (filters && weights.values[id] < floor)) row.logits[id] = -INFINITY;
  });
}

void logprobs(float* chosen, int32_t* ranks, int32_t* top_ids, float* top_values,
              const float* logits, const int32_t* tokens, int64_t top, int64_t count,
              int64_t vocabulary) {
  parallel_for(count, [&](int64_t i) {
    const float* row = logits + i * vocabulary;
    float max_logit = largest(row, vocabulary), chosen_logit = row[tokens[i]];
    float log_total = std::log(unnormalised_softmax(row, vocabulary, max_logit, 1).sum(0));
    chosen[i] = chosen_logit - max_logit - log_total;
    ranks[i] = 1 + std::count_if(row, row + vocabulary, [&](float x) { return x > chosen_logit; });

    // Insertion into a short sorted list; of equal logits the lower id comes first.
    int32_t* ids = top_ids + i * top;
    float* values = top_values + i * top;
    for (int64_t id = 0; top && id < vocabulary; id++) {
      if (id >= top && !(row[id] > values[top - 1])) continue;
      int64_t at = std::min(id, top - 1);
      for (; at && row[id] > values[at - 1]; at--) values[at] = values[at - 1], ids[at] = ids[at - 1];
      values[at] = row[id], ids[at] = id;
    }
    for (int64_t at = 0; at < top; at++) values[at] = values[at] - max_logit - log_total;
  });
}

}  // namespace core
