// Attention over cached rows that all heads share, so that the vector lanes hold different heads.
// Each query token is computed on its own, prefill and decode alike.
#pragma once

#include "queries.h"
#include "segments.h"

namespace core {

constexpr int RUN = 12;     // tokens scored at once
constexpr int PIECE = 128;  // values of each token that are widened to fp32 at once

// Writes `count` heads, each `width` wide and `stride` apart, as [width][LANES].
inline void heads_to_lanes(float* to, const float* from, int64_t stride, int count, int64_t width,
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
  int start = 0;  // the first of its `query.visible` positions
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
      slots[t] = query.slot(selected ? selected[query.token * top_k + at] : tile.start + at);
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

}  // namespace core
