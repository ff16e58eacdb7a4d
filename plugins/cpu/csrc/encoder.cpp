// Two-way attention within packed sequences, and pooling.
//
// In attention each lane holds one query, and keys and values are broadcast. A softmax then needs no
// sum across lanes, and a query's bits cannot depend on its neighbours.
#include "encoder.h"

#include "simd.h"
#include "threads.h"

namespace core {
namespace {

constexpr int TILE = ACCUMULATORS >= 16 ? 8 : 4;  // keys, or value columns, in a register tile
constexpr int64_t KEY_BLOCK = 128;                // keys in each step of the online softmax
constexpr int64_t TASK_QUERIES = 256;

// One head of one sequence. Its keys and values are copied together, since rows of a fused
// projection are often a multiple of 4 KiB apart, and would evict each other from the cache.
struct Head {
  const float *keys, *values;  // [length][padded], with zeros up to whole tiles both ways
  int64_t length, width, padded;
};

const float* pack(Scratch& scratch, const float* from, int64_t stride, const Head& head) {
  const int64_t size = round_up(head.length, TILE) * head.padded;
  float* to = scratch.get<float>(size);
  for (int64_t row = 0; row < head.length; row++) {
    float* end = std::copy_n(from + row * stride, head.width, to + row * head.padded);
    std::fill_n(end, head.padded - head.width, 0.f);
  }
  std::fill(to + head.length * head.padded, to + size, 0.f);
  return to;
}

// Attends for up to VECTORS * LANES queries.
template <int VECTORS>
void attend(float* out, int64_t out_stride, const float* q, int64_t q_stride, int64_t count,
            const Head head, float scale) {
  using Row = Vec[VECTORS];  // a value for each query
  thread_local Scratch scratch;
  Row *queries = scratch.get<Row>(2 * head.padded), *result = queries + head.padded;
  std::memset(queries, 0, 2 * head.padded * sizeof(Row));
  for (int64_t i = 0; i < count; i++)
    for (int64_t d = 0; d < head.width; d++)
      queries[d][i / LANES][i % LANES] = q[i * q_stride + d] * scale;

  Row scores[KEY_BLOCK], peak, total = {}, rescale;
  for (Vec& each : peak) each = splat(-1e30f);
  for (int64_t first = 0; first < head.length; first += KEY_BLOCK) {
    const int64_t keys = std::min(KEY_BLOCK, head.length - first);
    for (int64_t key = 0; key < keys; key += TILE) {
      Vec sums[TILE][VECTORS] = {};
      const float* tile = head.keys + (first + key) * head.padded;
      for (int64_t d = 0; d < head.width; d++)
        add_outer(sums, tile + d, head.padded, [&](int c) { return queries[d][c]; });
      CORE_UNROLL for (int r = 0; r < TILE; r++)
        CORE_UNROLL for (int c = 0; c < VECTORS; c++) scores[key + r][c] = sums[r][c];
    }
    for (int c = 0; c < VECTORS; c++) {
      Vec highest = peak[c], sum{};
      for (int64_t key = 0; key < keys; key++) highest = max(highest, scores[key][c]);
      for (int64_t key = 0; key < keys; key++)
        sum += scores[key][c] = exp_negative(scores[key][c] - highest);
      rescale[c] = exp_negative(peak[c] - highest);
      total[c] = fma(total[c], rescale[c], sum), peak[c] = highest;
    }
    for (int64_t d = 0; d < head.padded; d += TILE) {
      Vec sums[TILE][VECTORS];
      CORE_UNROLL for (int r = 0; r < TILE; r++)
        CORE_UNROLL for (int c = 0; c < VECTORS; c++) sums[r][c] = result[d + r][c] * rescale[c];
      const float* tile = head.values + first * head.padded + d;
      for (int64_t key = 0; key < keys; key++)
        add_outer(sums, tile + key * head.padded, 1, [&](int c) { return scores[key][c]; });
      CORE_UNROLL for (int r = 0; r < TILE; r++)
        CORE_UNROLL for (int c = 0; c < VECTORS; c++) result[d + r][c] = sums[r][c];
    }
  }

  for (int64_t d = 0; d < head.width; d++)
    for (int c = 0; c < VECTORS; c++) result[d][c] /= total[c];
  for (int64_t i = 0; i < count; i++)
    for (int64_t d = 0; d < head.width; d++) out[i * out_stride + d] = result[d][i / LANES][i % LANES];
}

float divisor(Pooling mode, float length) {
  switch (mode) {
    case Pooling::mean:
      return length;
    case Pooling::mean_sqrt_len:
      return std::sqrt(length);
    case Pooling::weighted_mean:
      return length * (length + 1) / 2;
    default:
      return 1;
  }
}

}  // namespace

void encoder_attention(float* out, const float* q, int64_t q_stride, const float* k, int64_t k_stride,
                       const float* v, int64_t v_stride, const int32_t* starts, int64_t sequences,
                       int64_t heads, int64_t kv_heads, int64_t head_dim, float scale) {
  struct Span {
    int64_t sequence, begin, end;
  };
  std::vector<Span> spans;
  for (int64_t s = 0; s < sequences; s++)
    for (int64_t begin = starts[s]; begin < starts[s + 1]; begin += TASK_QUERIES)
      spans.push_back({s, begin, std::min<int64_t>(begin + TASK_QUERIES, starts[s + 1])});

  // Tasks go head by head, so that each thread gets the same mix of long and short sequences.
  parallel_for(heads * std::ssize(spans), [&](int64_t task) {
    thread_local Scratch keys, values;
    const auto [sequence, begin, end] = spans[task % spans.size()];
    const int64_t h = task / spans.size(), first = starts[sequence];
    const int64_t column = h * head_dim, kv_column = h / (heads / kv_heads) * head_dim;
    Head head{nullptr, nullptr, starts[sequence + 1] - first, head_dim, round_up(head_dim, TILE)};
    head.keys = pack(keys, k + first * k_stride + kv_column, k_stride, head);
    head.values = pack(values, v + first * v_stride + kv_column, v_stride, head);
    for (int64_t at = begin; at < end; at += 2 * LANES) {
      const int64_t count = std::min<int64_t>(2 * LANES, end - at);
      (count > LANES ? attend<2> : attend<1>)(out + at * heads * head_dim + column, heads * head_dim,
                                              q + at * q_stride + column, q_stride, count, head, scale);
    }
  });
}

// Tokens are folded in one at a time, so the result does not depend on how a prompt is chunked.
void pool_tokens(float* out, const float* hidden, int64_t stride, float* state, const int32_t* rows,
                 const int32_t* starts, const int32_t* lengths, int64_t requests, int64_t width,
                 Pooling mode) {
  parallel_for(requests, [&](int64_t request) {
    float* kept = state + rows[request] * width;
    const int64_t end = starts[request + 1], length = lengths[request];
    for (int64_t token = mode == Pooling::last ? end - 1 : starts[request]; token < end; token++) {
      const int64_t position = length - (end - token);
      if (mode == Pooling::cls && position) break;
      const float weight = mode == Pooling::weighted_mean ? position + 1 : 1;
      for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        Vec x = load(hidden + token * stride + i, left) * weight;
        if (position && mode != Pooling::last)
          x = mode == Pooling::max ? max(load(kept + i, left), x) : load(kept + i, left) + x;
        store(kept + i, x, left);
      }
    }
    const float by = divisor(mode, length);
    for (int64_t i = 0; i < width; i++) out[request * width + i] = kept[i] / by;
  });
}

}  // namespace core
