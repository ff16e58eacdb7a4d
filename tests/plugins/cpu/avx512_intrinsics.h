// The AVX-512 intrinsics that csrc/simd.h uses, lane by lane, for a processor with only AVX2.
#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>

template <class T, int COUNT>
using Lanes [[gnu::vector_size(sizeof(T) * COUNT)]] = T;

template <class T, int COUNT, class Lane>
auto each_lane(Lane lane) {
  Lanes<T, COUNT> out;
  for (int i = 0; i < COUNT; i++) out[i] = lane(i);
  return out;
}

template <class From, class To, int COUNT, class Vector>
__m512i extend(Vector from) {
  return __m512i(__builtin_convertvector(Lanes<From, COUNT>(from), Lanes<To, COUNT>));
}

inline __m512 permute(__m512 low, __m512i index, __m512 high) {
  return __builtin_shuffle(low, high, Lanes<int32_t, 16>(index));
}

#undef _mm512_cvtps_ph
#undef _mm512_slli_epi16
#define LANE(type, ...) each_lane<type, 16>([&](int i) { return __VA_ARGS__; })
#define _mm512_cvtepu16_epi32 extend<uint16_t, uint32_t, 16>
#define _mm512_cvtepu8_epi32 extend<uint8_t, uint32_t, 16>
#define _mm512_cvtepi8_epi16 extend<int8_t, int16_t, 32>
#define _mm512_cvtph_ps(x) LANE(float, _cvtsh_ss(Lanes<uint16_t, 16>(x)[i]))
#define _mm512_cvtps_ph(x, mode) LANE(uint16_t, _cvtss_sh(x[i], mode))
#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_permutexvar_ps(index, table) permute(table, index, table)
#define _mm512_permutex2var_ps permute
#define _mm512_set1_epi16(x) __m512i(Lanes<uint16_t, 32>{} + x)
#define _mm512_slli_epi16(x, bits) __m512i(Lanes<uint16_t, 32>(x) << bits)
#define _mm512_storeu_si512 emulated_store

[[gnu::noinline]] inline __m512 emulated_fmadd(__m512 a, __m512 b, __m512 c) {
  return LANE(float, std::fma(a[i], b[i], c[i]));
}

inline void emulated_store(void* to, __m512i value) { std::memcpy(to, &value, sizeof value); }
