// The AVX512-BF16 and AMX intrinsics that csrc/bf16_linear.cpp uses, in plain C++, as Intel's
// manual specifies them. A misuse that would fault on the processor aborts.
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));

inline float widened(uint16_t half) { return std::bit_cast<float>(uint32_t(half) << 16); }
inline __m512i _mm512_set1_epi32(int32_t value) { return __m512i{} + value; }
inline void _mm512_storeu_ps(void* to, __m512 value) { std::memcpy(to, &value, 64); }

inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  for (int i = 0; i < 16; i++)
    for (int half : {1, 0}) sums[i] += widened(a[2 * i + half]) * widened(b[2 * i + half]);
  return sums;
}

union EmulatedTile {
  float sums[16][16];
  uint16_t halves[16][32];
};

inline thread_local EmulatedTile emulated_tiles[8];
inline thread_local bool tiles_configured = false;

inline EmulatedTile& emulated(int tile) {
  if (!tiles_configured || tile < 0 || tile > 7) std::abort();
  return emulated_tiles[tile];
}

// Only palette 1 with eight whole tiles is emulated.
inline void _tile_loadconfig(const void* config) {
  struct {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } whole;
  if (std::memcmp(config, &whole, 64)) std::abort();
  tiles_configured = true;
}

inline void _tile_release() { tiles_configured = false; }
inline void _tile_zero(int tile) { emulated(tile) = {}; }

inline void _tile_loadd(int tile, const void* from, int64_t stride) {
  for (int r = 0; r < 16; r++)
    std::memcpy(emulated(tile).halves[r], static_cast<const char*>(from) + r * stride, 64);
}

inline void _tile_stored(int tile, void* to, int64_t stride) {
  for (int r = 0; r < 16; r++)
    std::memcpy(static_cast<char*>(to) + r * stride, emulated(tile).sums[r], 64);
}

inline void _tile_dpbf16ps(int to, int left, int right) {
  if (to == left || to == right || left == right) std::abort();
  auto &sums = emulated(to), &a = emulated(left), &b = emulated(right);
  for (int m = 0; m < 16; m++)
    for (int k = 0; k < 32; k++)
      for (int n = 0; n < 16; n++)
        sums.sums[m][n] += widened(a.halves[m][k]) * widened(b.halves[k / 2][2 * n + k % 2]);
}
