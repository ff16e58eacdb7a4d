// Linear layers on the units that multiply pairs of bfloat16 into fp32 sums: AVX512-BF16 and AMX.
//
// Weights are stored as [panel][pair of inputs][WIDTH outputs], and activations as
// [strip][chunk][STRIP rows][CHUNK inputs], so that both units load contiguous operands.
#include "kernels.h"
#include "threads.h"

namespace core {
namespace {

constexpr int WIDTH = 32, STRIP = 16, CHUNK = 32;
constexpr int HEIGHT = 2 * STRIP;    // rows per call of a microkernel
constexpr int64_t BLOCK_ROWS = 128;  // rows per task, whose activations stay in the L2 cache
constexpr int64_t TASK_PANELS = 4;
constexpr int CHUNK_BYTES = CHUNK * WIDTH * sizeof(BFloat);

using Sums = float[HEIGHT][WIDTH];

// The inputs of one call of a microkernel: up to HEIGHT rows, and one panel.
struct Operands {
  const BFloat* x;
  const char* weights;
  int64_t chunks;
  bool first;  // whether these are the first rows to be multiplied by this panel

  const BFloat* row(int r, int64_t chunk) const {
    return x + ((r / STRIP * chunks + chunk) * STRIP + r % STRIP) * CHUNK;
  }

  // Prefetches a chunk's worth of the next panel, as four streams, which read faster than one.
  CORE_INLINE void prefetch(int64_t chunk) const {
    constexpr int QUARTER = CHUNK_BYTES / 4;
    for (int part = 0; first && part < 4; part++)
      for (int line = 0; line < QUARTER; line += 64)
        __builtin_prefetch(weights + ((4 + part) * chunks + chunk) * QUARTER + line, 0, 2);
  }
};

template <int ROWS = 1>
void multiply_vectors(Sums& out, const Operands& in, int first, int rows) {
  if constexpr (ROWS < STRIP / 2)
    if (rows > ROWS) return multiply_vectors<ROWS + 1>(out, in, first, rows);
  __m512 sums[ROWS][2] = {};
  const char* weights = in.weights;
  for (int64_t chunk = 0; chunk < in.chunks; chunk++) {
    if (!first) in.prefetch(chunk);
    const BFloat* x = in.row(first, chunk);
    for (int k = 0; k < CHUNK; k += 2, weights += 128) {
      auto left = load_as<__m512bh>(weights), right = load_as<__m512bh>(weights + 64);
      CORE_UNROLL for (int r = 0; r < ROWS; r++) {
        auto pair = __m512bh(_mm512_set1_epi32(load_as<int32_t>(x + r * CHUNK + k)));
        sums[r][0] = _mm512_dpbf16_ps(sums[r][0], pair, left);
        sums[r][1] = _mm512_dpbf16_ps(sums[r][1], pair, right);
      }
    }
  }
  CORE_UNROLL for (int r = 0; r < ROWS; r++)
    CORE_UNROLL for (int c = 0; c < 2; c++) _mm512_storeu_ps(out[first + r] + 16 * c, sums[r][c]);
}

// A compiler barrier. The tile intrinsics do not declare the memory that they touch.
CORE_INLINE void compiler_barrier(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }

// A guard that configures this thread's eight AMX tiles as 16 rows of 64 bytes, and releases them.
struct TileConfig {
  TileConfig() {
    alignas(64) uint8_t config[64] = {1};  // the palette
    for (int tile = 0; tile < 8; tile++) config[16 + 2 * tile] = 64, config[48 + tile] = STRIP;
    compiler_barrier(config);
    _tile_loadconfig(config);
  }
  ~TileConfig() { _tile_release(); }
};

// Tiles 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights. A strip's spare rows hold
// anything: no row's sums depend on another.
void multiply_tiles(Sums& out, const Operands& in, int rows) {
  _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
  for (int64_t chunk = 0; chunk < in.chunks; chunk++) {
    in.prefetch(chunk);
    _tile_loadd(4, in.row(0, chunk), 64);
    _tile_loadd(6, in.weights + chunk * CHUNK_BYTES, 128);
    _tile_loadd(7, in.weights + chunk * CHUNK_BYTES + 64, 128);
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    if (rows <= STRIP) continue;
    _tile_loadd(5, in.row(STRIP, chunk), 64);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, out[0], sizeof out[0]);
  _tile_stored(1, &out[0][16], sizeof out[0]);
  _tile_stored(2, out[STRIP], sizeof out[0]);
  _tile_stored(3, &out[STRIP][16], sizeof out[0]);
  compiler_barrier(out);
}

}  // namespace

void bf16_linear(float* out, const float* x, int64_t stride, const void* data, const float* bias,
                 bool amx, int64_t rows, int64_t outputs, int64_t inputs) {
  const int64_t chunks = ceil_div(inputs, CHUNK), panels = ceil_div(outputs, WIDTH);
  thread_local Scratch scratch;
  BFloat* rounded = scratch.get<BFloat>(round_up(rows, STRIP) * chunks * CHUNK);
  for_each_row(rows, inputs, [&](int64_t r) {
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
      BFloat* to = rounded + ((r / STRIP * chunks + chunk) * STRIP + r % STRIP) * CHUNK;
      const float* from = x + r * stride + chunk * CHUNK;
      const int count = std::min<int64_t>(CHUNK, inputs - chunk * CHUNK);
      for (int k = 0; k < count; k++) narrow(to + k, from[k]);
      std::fill(to + count, to + CHUNK, BFloat{});
    }
  });

  const int64_t groups = ceil_div(panels, TASK_PANELS);
  auto run = [&](int64_t task) {
    const int64_t top = task / groups * BLOCK_ROWS, bottom = std::min(rows, top + BLOCK_ROWS);
    const int64_t first = task % groups * TASK_PANELS;
    for (int64_t panel = first; panel < std::min(panels, first + TASK_PANELS); panel++)
      for (int64_t row = top; row < bottom; row += HEIGHT) {
        const char* weights = static_cast<const char*>(data) + panel * chunks * CHUNK_BYTES;
        const Operands in{rounded + row * chunks * CHUNK, weights, chunks, row == top};
        const int height = std::min<int64_t>(HEIGHT, bottom - row);
        const int width = std::min<int64_t>(WIDTH, outputs - panel * WIDTH);
        alignas(64) Sums sums;
        if (amx) multiply_tiles(sums, in, height);
        else for (int r = 0; r < height; r += STRIP / 2) multiply_vectors(sums, in, r, height - r);
        for (int r = 0; r < height; r++) {
          float* to = out + (row + r) * outputs + panel * WIDTH;
          for (int c = 0; c < width; c++) to[c] = sums[r][c] + (bias ? bias[panel * WIDTH + c] : 0);
        }
      }
  };
  parallel_for(ceil_div(rows, BLOCK_ROWS) * groups, [&](int64_t task) {
    if (!amx) return run(task);
    const TileConfig configured;
    run(task);
  });
}

}  // namespace core
