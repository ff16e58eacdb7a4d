// The GEMM microkernel: a few rows times a few panels, accumulated in registers.
//
// In every tile shape, an output is accumulated over the inputs in order, so its bits do not depend
// on the shape. With scales by group, each chunk is summed that way, then scaled and added in order.
#pragma once

#include "panels.h"

namespace core {

// A few rows leave registers for several panels, and several streams read memory faster than one.
template <class Reader>
constexpr int panels_for(int rows) {
  return std::min(TILE_ROWS / rows, Reader::STREAMS);
}

// The reader for weights that `stage_panel` has decoded into the L1 cache.
template <class W, bool GROUPED>
struct Staged : Plain<W, GROUPED> {
  static constexpr int STREAMS = 1;
};

// Bytes to prefetch in each step. Staged tiles prefetch the packed weights, which are smaller, and
// divide that work among them.
template <class Reader>
constexpr int PREFETCHED = Reader::BYTES;
template <class W, bool GROUPED>
constexpr int PREFETCHED<Staged<W, GROUPED>> = ReaderDefaults::STEP * PANEL / 2;

// The arguments of one call of the microkernel.
struct Tile {
  const float* x;  // [depth / CHUNK][row][CHUNK]
  const char* weights;
  const Panels* panels;
  int64_t panel, spacing;  // the first panel, and the distance between the tile's panels
  int64_t k, depth;
  float* out;  // holds the sums of earlier passes, if k is not 0
  int64_t out_stride, columns;
  const float *scales, *bias;  // applied at the end, unless null
  const char* ahead;           // weights to prefetch for later tiles, `ahead_step` bytes per step
  int64_t ahead_step;
};

// The epilogue: stores sums [rows][panels][PANEL] with their scales, bias and ragged last columns.
[[gnu::noinline]] inline void epilogue(const Tile& tile, const float* sums, int rows, int panels) {
  for (int side = 0; side < 2 * panels; side++) {
    int64_t c = side / 2 * tile.spacing * PANEL + side % 2 * LANES, left = tile.columns - c;
    Vec scale = tile.scales ? load(tile.scales + c) : splat(1);
    Vec bias = tile.bias ? load(tile.bias + c, left) : Vec{};
    for (int r = 0; r < rows; r++) {
      Vec sum = load(sums + r * panels * PANEL + side * LANES);
      store(tile.out + r * tile.out_stride + c, sum * scale + bias, left);
    }
  }
}

// Adds one step's inputs to the sums. It is fully unrolled, because a hyperthreaded core runs out of
// instruction slots before it runs out of multipliers.
template <class Reader, int ROWS, int PANELS>
CORE_INLINE void accumulate(Vec (&sums)[ROWS][2 * PANELS], const Reader& reader, const float* x,
                            const char* weights, int64_t stride) {
  if constexpr (requires(Vec& side) { reader.get(weights, 0, side, side); }) {
    CORE_UNROLL for (int i = 0; i < Reader::STEP; i++)
      CORE_UNROLL for (int p = 0; p < PANELS; p++) {
        Vec left, right;
        reader.get(weights + p * stride, i, left, right);
        CORE_UNROLL for (int r = 0; r < ROWS; r++) {
          Vec input = splat(x[r * CHUNK + i]);
          sums[r][2 * p] = fma(input, left, sums[r][2 * p]);
          sums[r][2 * p + 1] = fma(input, right, sums[r][2 * p + 1]);
        }
      }
  } else {
    alignas(LINE) Half staged[PANELS][Reader::STEP * PANEL];
    CORE_UNROLL for (int p = 0; p < PANELS; p++) reader.stage(staged[p], weights + p * stride);
    asm("" : "+m"(staged));  // stops the compiler from keeping it in registers
    const char* bytes = reinterpret_cast<const char*>(staged);
    accumulate<Plain<Half>, ROWS, PANELS>(sums, {}, x, bytes, sizeof staged[0]);
  }
}

template <class Reader, int ROWS, int PANELS>
void multiply(const Reader& shared, const Tile& given) {
  const Reader reader = shared;  // local copies, so that no store can alias them
  const Tile tile = given;
  const Panels panels = *tile.panels;
  Vec sums[ROWS][2 * PANELS] = {};
  if (PANELS == 1 && tile.k)  // several panels are always taken in one pass
    CORE_UNROLL for (int r = 0; r < ROWS; r++)
      CORE_UNROLL for (int c = 0; c < 2 * PANELS; c++)
        sums[r][c] = load(tile.out + r * tile.out_stride + c * LANES, tile.columns - c * LANES);

  CORE_UNROLL for (int r = 0; r < ROWS; r++) __builtin_prefetch(tile.out + r * tile.out_stride, 1);

  const char *weights = tile.weights, *ahead = tile.ahead;
  const int64_t stride = tile.spacing * panels.panel_bytes;
  const int64_t panel_scales = panels.groups * panels.scale_bytes();
  for (int64_t k = 0; k < tile.depth; k += CHUNK) {
    if constexpr (Reader::SCALED) asm("" : "+m"(sums));  // frees the registers for `chunk`
    Vec chunk[ROWS][2 * PANELS] = {};
    const float* x = tile.x + k * ROWS;
    CORE_ROLLED for (const float* end = x + CHUNK; x != end; x += Reader::STEP) {
      CORE_UNROLL for (int p = 0; p < PANELS; p++)
        CORE_UNROLL for (int line = 0; line < PREFETCHED<Reader>; line += LINE)
          __builtin_prefetch(ahead + p * stride + line, 0, 2);
      accumulate<Reader, ROWS, PANELS>(Reader::SCALED ? chunk : sums, reader, x, weights, stride);
      weights += Reader::BYTES, ahead += tile.ahead_step;
    }
    if constexpr (Reader::SCALED) {
      const char* scales = panels.scales_at(tile.panel, tile.k + k);
      CORE_UNROLL for (int p = 0; p < PANELS; p++, scales += tile.spacing * panel_scales) {
        __builtin_prefetch(scales + panel_scales, 0, 2);
        CORE_UNROLL for (int c = 2 * p; c < 2 * p + 2; c++) {
          Vec scale = load_scales(scales, c % 2, panels.byte_scales);
          CORE_UNROLL for (int r = 0; r < ROWS; r++) sums[r][c] = fma(chunk[r][c], scale, sums[r][c]);
        }
      }
    }
  }

  float buffer[ROWS][PANELS * PANEL];
  bool plain = PANELS == 1 && tile.columns >= PANEL && !tile.scales && !tile.bias;
  float* to = plain ? tile.out : buffer[0];
  const int64_t to_stride = plain ? tile.out_stride : PANELS * PANEL;
  CORE_UNROLL for (int r = 0; r < ROWS; r++)
    CORE_UNROLL for (int c = 0; c < 2 * PANELS; c++) store(to + r * to_stride + c * LANES, sums[r][c]);
  if (!plain) epilogue(given, buffer[0], ROWS, PANELS);
}

// Calls the `multiply` that was instantiated for this many rows and panels.
template <class Reader, int ROWS = 1, int PANELS = 1>
CORE_INLINE void multiply_shape(const Reader& reader, int rows, int panels, const Tile& tile) {
  if constexpr (ROWS < Reader::DIRECT_ROWS && PANELS == 1)
    if (rows > ROWS) return multiply_shape<Reader, ROWS + 1, 1>(reader, rows, panels, tile);
  if constexpr (PANELS < panels_for<Reader>(ROWS))
    if (panels > PANELS) return multiply_shape<Reader, ROWS, PANELS + 1>(reader, rows, panels, tile);
  multiply<Reader, ROWS, PANELS>(reader, tile);
}

}  // namespace core
