// The inputs of the logits processors, which core/ops/logits.py specifies.
#pragma once

#include <bit>
#include <span>

#include "threads.h"

namespace core {

// One row of logits, with its request's tokens and arguments.
struct LogitsRow {
  float* logits;
  int64_t vocabulary;
  const int32_t* tokens;
  int64_t length, prompt_len, seed;
  std::span<const int32_t> arguments;

  float real(int64_t at) const { return std::bit_cast<float>(arguments[at]); }

  // One list of the list of lists that begins at argument `at`.
  std::span<const int32_t> list(int64_t at, int64_t index) const {
    int32_t start = arguments[at + 1 + index], end = arguments[at + 2 + index];
    return arguments.subspan(start, end - start);
  }
};

struct LogitsBatch {
  float* logits;
  int64_t vocabulary, samples;
  const int32_t *indices, *rows, *prompt_lens, *starts, *ends, *arguments, *positions, *history;
  int64_t history_stride;
  const int64_t* seeds;

  template <class Body>
  void for_each(Body body) const {
    for_each_row(samples, vocabulary, [&](int64_t i) {
      body(LogitsRow{logits + indices[i] * vocabulary, vocabulary, history + rows[i] * history_stride,
                     positions[indices[i]], prompt_lens[i], seeds[rows[i]],
                     {arguments + starts[i], arguments + ends[i]}});
    });
  }
};

void exclude_top_choices(const LogitsBatch& batch);  // in sampling.cpp, whose filters it shares

}  // namespace core
