// The innermost multiply: a few rows by a few panels, summed in registers.
//
// An output is one chain of multiply-adds over the inputs in order, in every tile shape. With scales
// by group, it is a chain over the chunks, each of which is such a chain.
#pragma once

#include "panels.h"

namespace core {

constexpr int LINE = 64;

// A few rows leave registers for several panels, and several streams read memory faster than one.
template <class Reader>
constexpr int panels_for(int rows) {
  return std::min(TILE_ROWS / rows, Reader::STEP > 8 ? 2 : 4);
}

struct Tile {
  const float* x;  // [depth / CHUNK][row][CHUNK]
  const char* weights;
  const Panels* panels;
  int64_t panel, k, depth;
  float* out;  // holds the sums of earlier passes, if k is not 0
  int64_t out_stride, columns;
  const float *scales, *bias;  // applied at the end, unless null
  const char* ahead;           // weights to prefetch for later tiles, `ahead_step` bytes per step
  int64_t ahead_step;
};

// Writes sums [rows][width] out, where that takes more than whole stores.
[[gnu::noinline]] inline void finish(const Tile& tile, const float* sums, int rows, int width) {
  for (int64_t c = 0, left = tile.columns; c < width && left > 0; c += LANES, left -= LANES) {
    Vec scale = tile.scales ? load(tile.scales + c) : splat(1);
    Vec bias = tile.bias ? load(tile.bias + c, left) : Vec{};
    for (int r = 0; r < rows; r++)
      store(tile.out + r * tile.out_stride + c, load(sums + r * width + c) * scale + bias, left);
  }
}

// Adds `depth` inputs to the sums.
template <class Reader, int ROWS, int PANELS>
CORE_INLINE void accumulate(Vec (&sums)[ROWS][2 * PANELS], const Reader& reader, const float* x,
                            int64_t depth, const char*& weights, int64_t stride, const char*& ahead,
                            int64_t ahead_step) {
  for (const float* end = x + depth; x < end;
       x += Reader::STEP, weights += Reader::BYTES, ahead += ahead_step)
    CORE_UNROLL for (int p = 0; p < PANELS; p++) {
      CORE_UNROLL for (int line = 0; line < Reader::BYTES; line += LINE)
        __builtin_prefetch(ahead + p * stride + line, 0, 2);
      CORE_UNROLL for (int i = 0; i < Reader::STEP; i++) {
        Vec left, right;
        reader.get(weights + p * stride, i, left, right);
        CORE_UNROLL for (int r = 0; r < ROWS; r++) {
          Vec input = splat(x[r * CHUNK + i]);
          sums[r][2 * p] = fma(input, left, sums[r][2 * p]);
          sums[r][2 * p + 1] = fma(input, right, sums[r][2 * p + 1]);
        }
      }
    }
}

template <class Reader, int ROWS, int PANELS>
void multiply(const Reader& shared, const Tile& given) {
  const Reader reader = shared;  // copies, which no store can alias
  const Tile tile = given;
  Vec sums[ROWS][2 * PANELS] = {};
  if (tile.k)
    CORE_UNROLL for (int r = 0; r < ROWS; r++)
      CORE_UNROLL for (int c = 0; c < 2 * PANELS; c++)
        sums[r][c] = load(tile.out + r * tile.out_stride + c * LANES, tile.columns - c * LANES);

  const char *weights = tile.weights, *ahead = tile.ahead;
  const int64_t stride = tile.panels->panel_bytes;
  for (int64_t k = 0; k < tile.depth; k += CHUNK) {
    Vec chunk[ROWS][2 * PANELS] = {};
    accumulate<Reader, ROWS, PANELS>(Reader::SCALED ? chunk : sums, reader, tile.x + k * ROWS,
                                     std::min<int64_t>(CHUNK, tile.depth - k), weights, stride,
                                     ahead, tile.ahead_step);
    if constexpr (Reader::SCALED)
      CORE_UNROLL for (int p = 0; p < PANELS; p++) {
        Vec left, right;
        tile.panels->load_scales(tile.panel + p, tile.k + k, left, right);
        CORE_UNROLL for (int r = 0; r < ROWS; r++) {
          sums[r][2 * p] = fma(chunk[r][2 * p], left, sums[r][2 * p]);
          sums[r][2 * p + 1] = fma(chunk[r][2 * p + 1], right, sums[r][2 * p + 1]);
        }
      }
  }

  float sink[ROWS][PANELS * PANEL];
  bool plain = tile.columns >= PANELS * PANEL && !tile.scales && !tile.bias;
  float* to = plain ? tile.out : sink[0];
  const int64_t to_stride = plain ? tile.out_stride : PANELS * PANEL;
  CORE_UNROLL for (int r = 0; r < ROWS; r++)
    CORE_UNROLL for (int c = 0; c < 2 * PANELS; c++) store(to + r * to_stride + c * LANES, sums[r][c]);
  if (!plain) finish(given, sink[0], ROWS, PANELS * PANEL);
}

// `multiply` for a shape known only at run time.
template <class Reader, int ROWS = 1, int PANELS = 1>
CORE_INLINE void multiply_shape(const Reader& reader, int rows, int panels, const Tile& tile) {
  if constexpr (ROWS < Reader::DIRECT_ROWS && PANELS == 1)
    if (rows > ROWS) return multiply_shape<Reader, ROWS + 1, 1>(reader, rows, panels, tile);
  if constexpr (PANELS < panels_for<Reader>(ROWS))
    if (panels > PANELS) return multiply_shape<Reader, ROWS, PANELS + 1>(reader, rows, panels, tile);
  multiply<Reader, ROWS, PANELS>(reader, tile);
}

}  // namespace core
