// One vector type and its operations, for the instruction set this build targets.
//
// The kernels are written once against this header and compiled once per instruction set.
// Builds use -ffp-contract=off: only `fma` below may fuse, so that every loop shape rounds alike.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(CORE_AVX512) || defined(CORE_AVX2)
#define CORE_X86
#include <immintrin.h>
#elif defined(CORE_NEON)
#include <arm_neon.h>
#endif

#define CORE_INLINE inline __attribute__((always_inline))
#define CORE_UNROLL _Pragma("GCC unroll 32")
#define CORE_ROLLED _Pragma("GCC unroll 1")

namespace core {

// ACCUMULATORS is how many vector registers a multiply tile may fill, leaving room for operands.
#if defined(CORE_AVX512)
constexpr int LANES = 16, ACCUMULATORS = 24;
#elif defined(CORE_AVX2)
constexpr int LANES = 8, ACCUMULATORS = 12;
#elif defined(CORE_NEON)
constexpr int LANES = 4, ACCUMULATORS = 16;
#else
constexpr int LANES = 4, ACCUMULATORS = 8;
#endif

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class Float8 : uint8_t {};  // e4m3

// `load` returns the stored value divided by this factor. Callers fold it into their scale.
template <class T>
constexpr float LOAD_SCALE = sizeof(T) == 1 ? 256 : 1;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class V>
CORE_INLINE V load_as(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

CORE_INLINE Vec splat(float x) { return x - Vec{}; }
CORE_INLINE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }
CORE_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
CORE_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
CORE_INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }
CORE_INLINE Vec load(const float* from) { return load_as<Vec>(from); }

CORE_INLINE Vec load(const BFloat* from) {
#if defined(CORE_AVX512)
  return Vec(Bits(_mm512_cvtepu16_epi32(load_as<__m256i>(from))) << 16);
#elif defined(CORE_AVX2)
  return Vec(Bits(_mm256_cvtepu16_epi32(load_as<__m128i>(from))) << 16);
#else
  return Vec(__builtin_convertvector(load_as<Shorts>(from), Bits) << 16);
#endif
}

CORE_INLINE Vec load(const Half* from) {
#if defined(CORE_AVX512)
  return _mm512_cvtph_ps(load_as<__m256i>(from));
#elif defined(CORE_AVX2)
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#elif defined(CORE_NEON)
  return vcvt_f32_f16(load_as<float16x4_t>(from));
#else
  Bits half = __builtin_convertvector(load_as<Shorts>(from), Bits);
  Bits magnitude = half & 0x7fff;
  Bits normal = (magnitude << 13) + (112u << 23);
  Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Vec) * 0x1p-24f);
  Bits bits = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000;
  return Vec(bits | (half & 0x8000) << 16);
#endif
}

// Widens e4m3 to fp16 by a shift. The result is exactly 1/256 of the value, subnormals included.
template <int COUNT>
CORE_INLINE void to_halves(Half* to, const Float8* from) {
#if defined(CORE_AVX512)
  if constexpr (COUNT == 32) {
    __m512i wide = _mm512_slli_epi16(_mm512_cvtepi8_epi16(load_as<__m256i>(from)), 7);
    return _mm512_storeu_si512(to, wide & _mm512_set1_epi16(0xbf80));
  }
#endif
#if defined(CORE_X86)
  if constexpr (COUNT == 16) {
    __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_as<__m128i>(from)), 7);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), wide & _mm256_set1_epi16(0xbf80));
  } else {
    __m128i wide = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), wide & _mm_set1_epi16(0xbf80));
  }
#else
  for (int i = 0; i < COUNT; i++) to[i] = Half(uint16_t(int8_t(from[i])) << 7 & 0xbf80);
#endif
}

CORE_INLINE Vec load(const Float8* from) {
  Half halves[LANES];
  to_halves<LANES>(halves, from);
  return load(halves);
}

CORE_INLINE Bits load_bytes(const void* from) {
#if defined(CORE_AVX512)
  return Bits(_mm512_cvtepu8_epi32(load_as<__m128i>(from)));
#elif defined(CORE_AVX2)
  return Bits(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#else
  const uint8_t* bytes = static_cast<const uint8_t*>(from);
  return Bits{bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

CORE_INLINE Ints load_signed_bytes(const int8_t* from) {
#if defined(CORE_AVX512)
  return Ints(_mm512_cvtepi8_epi32(load_as<__m128i>(from)));
#elif defined(CORE_AVX2)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

// Stores the lowest byte of each lane.
CORE_INLINE void store_low_bytes(int8_t* to, Ints values) {
#if defined(CORE_AVX2)
  const __m256i fours = _mm256_shuffle_epi8(__m256i(values), _mm256_set1_epi32(0x0c080400));
  const __m128i low = _mm256_castsi256_si128(fours), high = _mm256_extracti128_si256(fours, 1);
  _mm_storeu_si64(to, _mm_unpacklo_epi32(low, high));
#else
  using Narrow = int8_t __attribute__((vector_size(LANES)));
  const Narrow bytes = __builtin_convertvector(values, Narrow);
  std::memcpy(to, &bytes, LANES);
#endif
}

// Looks up the low BITS <= TABLE_BITS bits of each lane in a table that is held in two vectors.
// A table shorter than a vector must be repeated to fill it.
#if defined(CORE_AVX512)
constexpr int TABLE_BITS = 5;
template <int BITS>
CORE_INLINE Vec lookup_table(const Vec* table, Bits index) {
  if constexpr (BITS <= 4) return _mm512_permutexvar_ps(__m512i(index), table[0]);
  return _mm512_permutex2var_ps(table[0], __m512i(index), table[1]);
}
#elif defined(CORE_AVX2)
constexpr int TABLE_BITS = 3;
template <int BITS>
CORE_INLINE Vec lookup_table(const Vec* table, Bits index) {
  return _mm256_permutevar8x32_ps(table[0], __m256i(index));
}
#else
constexpr int TABLE_BITS = 0;
template <int BITS>
Vec lookup_table(const Vec* table, Bits index);
#endif

CORE_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(CORE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(CORE_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(CORE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sums[r][c] += scalars[r * scalar_stride] * vector(c). The shorter operand is kept in registers.
template <int ROWS, int VECTORS, class Load>
CORE_INLINE void add_outer(Vec (&sums)[ROWS][VECTORS], const float* scalars, int64_t scalar_stride,
                           Load vector) {
  constexpr bool BY_ROW = ROWS >= VECTORS;
  Vec held[BY_ROW ? VECTORS : ROWS];
  if constexpr (BY_ROW) {
    CORE_UNROLL for (int c = 0; c < VECTORS; c++) held[c] = vector(c);
    CORE_UNROLL for (int r = 0; r < ROWS; r++) {
      Vec scalar = splat(scalars[r * scalar_stride]);
      CORE_UNROLL for (int c = 0; c < VECTORS; c++) sums[r][c] = fma(scalar, held[c], sums[r][c]);
    }
  } else {
    CORE_UNROLL for (int r = 0; r < ROWS; r++) held[r] = splat(scalars[r * scalar_stride]);
    CORE_UNROLL for (int c = 0; c < VECTORS; c++) {
      Vec loaded = vector(c);
      CORE_UNROLL for (int r = 0; r < ROWS; r++) sums[r][c] = fma(held[r], loaded, sums[r][c]);
    }
  }
}

[[gnu::noinline]] inline Vec load_tail(const float* from, int64_t count, float fill) {
  Vec value = splat(fill);
  for (int i = 0; i < count; i++) value[i] = from[i];
  return value;
}

[[gnu::noinline]] inline void store_tail(float* to, Vec value, int64_t count) {
  for (int i = 0; i < count; i++) to[i] = value[i];
}

// Loads and stores at the ragged end of a row. `count` may exceed LANES or be negative.
CORE_INLINE Vec load(const float* from, int64_t count, float fill = 0) {
  return count >= LANES ? load(from) : load_tail(from, count, fill);
}

CORE_INLINE void store(float* to, Vec value, int64_t count) {
  count >= LANES ? store(to, value) : store_tail(to, value, count);
}

CORE_INLINE Ints lane_numbers() {
  Ints numbers{};
  CORE_UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

// Folds the lanes pairwise, in a fixed order.
template <class Combine>
CORE_INLINE float reduce(Vec value, Combine combine) {
  CORE_UNROLL for (int width = LANES / 2; width; width /= 2) {
#if defined(__clang__)
    Vec other = value;
    for (int i = 0; i < LANES; i++) other[i] = value[i ^ width];
#else
    Vec other = __builtin_shuffle(value, lane_numbers() ^ width);
#endif
    value = combine(value, other);
  }
  return value[0];
}

CORE_INLINE float sum_lanes(Vec v) { return reduce(v, [](Vec a, Vec b) { return a + b; }); }
CORE_INLINE float max_lanes(Vec v) { return reduce(v, [](Vec a, Vec b) { return max(a, b); }); }

// e^x for x <= 0, to about one unit in the last place. Exactly 0 below -87 and exactly 1 at 0.
CORE_INLINE Vec exp_negative(Vec x) {
  constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Vec shifted = fma(x, splat(1.44269504f), splat(ROUNDER));
  Vec n = shifted - ROUNDER;
  Vec r = fma(n, splat(-0.693359375f), x);  // x - n ln 2, with ln 2 in two parts
  r = fma(n, splat(2.12194440e-4f), r);
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = fma(series, r, splat(term));
  return x < -87.f ? Vec{} : series * Vec((Bits(shifted) + 127) << 23);
}

CORE_INLINE Vec sigmoid(Vec x) {
  Vec small = exp_negative(x > 0 ? -x : x);
  return (x > 0 ? splat(1) : small) / (1 + small);
}

CORE_INLINE Vec silu(Vec x) { return x * sigmoid(x); }

// Near 0, 1 - e^-2x would cancel, so the Taylor series is used there.
CORE_INLINE Vec tanh(Vec x) {
  Vec size = x > 0 ? x : -x, small = exp_negative(-2 * size), far = (1 - small) / (1 + small);
  Vec series = splat(62.f / 2835);
  for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = fma(series, x * x, splat(term));
  return size < 0.25f ? x * series : x > 0 ? far : -far;
}

// Stores one fp32 value in a narrower type, rounded to nearest even.
CORE_INLINE void narrow(float* to, float x) { *to = x; }

CORE_INLINE void narrow(BFloat* to, float x) {
  uint32_t bits = std::bit_cast<uint32_t>(x);
  *to = BFloat(x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0);
}

// These two saturate, so that one outlier cannot put an infinity in the cache.
CORE_INLINE void narrow(Float8* to, float x) {
  float size = std::min(448.f, std::fabs(x));
  uint32_t bits = std::bit_cast<uint32_t>(size);
  uint32_t normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  uint32_t subnormal = std::bit_cast<uint32_t>(size + 0x1p14f) & 0xf;  // 2^14's ulp is 2^-9
  *to = Float8((size < 0x1p-6f ? subnormal : normal) | (std::signbit(x) ? 0x80 : 0));
}

CORE_INLINE void narrow(Half* to, float x) {
  x = std::clamp(x, -65504.f, 65504.f);
#if defined(CORE_X86)
  *to = Half(_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CORE_NEON)
  *to = std::bit_cast<Half>(static_cast<__fp16>(x));
#else
  uint32_t bits = std::bit_cast<uint32_t>(std::fabs(x));
  uint32_t normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  uint32_t subnormal = std::bit_cast<uint32_t>(std::fabs(x) + 0.5f) & 0x7ff;  // 0.5's ulp is 2^-24
  uint32_t magnitude = x != x ? 0x7e00 : bits < (113u << 23) ? subnormal : normal;
  *to = Half(magnitude | (std::signbit(x) ? 0x8000 : 0));
#endif
}

// The same for a whole vector.
template <class T>
CORE_INLINE void narrow(T* to, Vec x) {
#if defined(CORE_X86)
  if constexpr (std::is_same_v<T, Half>) {
    x = x < -65504.f ? splat(-65504) : x > 65504.f ? splat(65504) : x;
#if defined(CORE_AVX512)
    auto halves = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
    auto halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#endif
    return void(std::memcpy(to, &halves, sizeof halves));
  }
#endif
  for (int i = 0; i < LANES; i++) narrow(to + i, x[i]);
}

}  // namespace core
