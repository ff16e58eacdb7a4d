// The logits processors. Each reads only its own row, so its result is the same in any batch.
#include "logits.h"

#include <map>

#include "kernels.h"

namespace core {
namespace {

bool contains(std::span<const int32_t> tokens, int32_t token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

void bias_logits(const LogitsRow& row) {
  int64_t count = row.arguments[0], min_tokens = row.arguments[1];
  for (int64_t i = 0; i < count; i++) row.logits[row.arguments[2 + i]] += row.real(2 + count + i);
  if (row.length - row.prompt_len < min_tokens)
    for (int32_t stop : row.arguments.subspan(2 + 2 * count)) row.logits[stop] = -INFINITY;
}

void mask_logits(const LogitsRow& row) {
  for (int64_t first = 0; first < row.vocabulary; first += 32) {
    uint32_t allowed = row.arguments[first / 32];
    float* logits = row.logits + first;
    int count = std::min<int64_t>(32, row.vocabulary - first);
    for (int bit = 0; bit < count; bit++) logits[bit] = allowed >> bit & 1 ? logits[bit] : -INFINITY;
  }
}

void ban_sequences(const LogitsRow& row) {
  for (int32_t index = 0; index < row.arguments[0]; index++) {
    auto sequence = row.list(0, index);
    int64_t start = row.length - (std::ssize(sequence) - 1);
    if (start >= row.prompt_len && std::equal(sequence.begin(), sequence.end() - 1, row.tokens + start))
      row.logits[sequence.back()] = -INFINITY;
  }
}

void penalize_repeats(const LogitsRow& row) {
  int64_t window = row.arguments[0], max_ngram = row.arguments[1], allowed_length = row.arguments[2];
  int64_t occurrences = row.arguments[3], early_exit = row.arguments[4];
  int64_t first = window ? std::max<int64_t>(0, row.length - window) : 0, newest = row.length - 1;
  int64_t tail = std::min(row.length - first, max_ngram + 1), longest = 0;
  auto breakers = row.arguments.subspan(7 + max_ngram);
  while (longest < tail && !contains(breakers, row.tokens[newest - longest])) longest++;
  if (std::min(longest, tail - 1) <= allowed_length) return;

  std::map<int32_t, int64_t> lengths;
  for (int64_t at = newest - 1; at >= first && occurrences; at--) {
    int64_t length = 0, most = std::min(longest, at - first + 1);
    while (length < most && row.tokens[at - length] == row.tokens[newest - length]) length++;
    occurrences -= length > 0;
    if (length < 2) continue;
    int64_t& best = lengths[row.tokens[at + 1]];
    best = std::max(best, length);
    if (length >= early_exit) break;
  }
  for (auto [token, length] : lengths) row.logits[token] -= row.real(5 + length);
}

void limit_thinking(const LogitsRow& row) {
  int64_t budget = row.arguments[0], start_len = row.arguments[1];
  int64_t end_len = row.arguments[2] - start_len;
  if (row.length - row.prompt_len < budget) return;
  // Whether the `count` tokens before `end` are the markers' tokens from `first` on.
  auto matches = [&](int64_t end, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i++)
      if (!contains(row.list(2, first + i), row.tokens[end - count + i])) return false;
    return true;
  };
  // Where the first such match after `from` ends, or else beyond the text.
  auto find = [&](int64_t from, int64_t first, int64_t count) {
    int64_t end = from + count;
    while (end <= row.length && !matches(end, first, count)) end++;
    return end;
  };
  int64_t begin = find(row.prompt_len, 0, start_len);
  if (row.length - begin < budget || find(begin, start_len, end_len) <= row.length) return;

  int64_t written = std::min(end_len - 1, row.length - begin);
  while (!matches(row.length, start_len, written)) written--;
  int32_t token = row.list(2, start_len + written).front();
  if (float logit = row.logits[token]; logit > -INFINITY) {
    std::fill_n(row.logits, row.vocabulary, -INFINITY);
    row.logits[token] = logit;
  }
}

}  // namespace

void process_logits(Processor processor, float* logits, int64_t vocabulary, int64_t samples,
                    const int32_t* indices, const int32_t* rows, const int32_t* prompt_lens,
                    const int32_t* starts, const int32_t* ends, const int32_t* arguments,
                    const int32_t* positions, const int32_t* history, int64_t history_stride,
                    const int64_t* seeds) {
  LogitsBatch batch{logits, vocabulary, samples,   indices, rows,           prompt_lens, starts,
                    ends,   arguments,  positions, history, history_stride, seeds};
  switch (processor) {
    case Processor::bias_logits: return batch.for_each(bias_logits);
    case Processor::mask_logits: return batch.for_each(mask_logits);
    case Processor::ban_sequences: return batch.for_each(ban_sequences);
    case Processor::penalize_repeats: return batch.for_each(penalize_repeats);
    case Processor::limit_thinking: return batch.for_each(limit_thinking);
    case Processor::exclude_top_choices: return exclude_top_choices(batch);
  }
}

}  // namespace core
