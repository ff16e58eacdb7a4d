// The AVX-512 intrinsics that the kernels use, lane by lane, for a processor with only AVX2.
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

// Applies an AVX2 operation to both halves.
template <class Operation>
__m512i by_halves(__m512i a, __m512i b, Operation operation) {
  __m256i in[2][2], out[2];
  std::memcpy(in[0], &a, sizeof a), std::memcpy(in[1], &b, sizeof b);
  for (int half = 0; half < 2; half++) out[half] = operation(in[0][half], in[1][half]);
  std::memcpy(&a, out, sizeof a);
  return a;
}

#undef _mm512_cvtps_ph
#undef _mm512_slli_epi16
#define LANE(type, ...) each_lane<type, 16>([&](int i) { return __VA_ARGS__; })
#define _mm512_cvtepu16_epi32 extend<uint16_t, uint32_t, 16>
#define _mm512_cvtepu8_epi32 extend<uint8_t, uint32_t, 16>
#define _mm512_cvtepi8_epi16 extend<int8_t, int16_t, 32>
#define _mm512_cvtepi8_epi32 extend<int8_t, int32_t, 16>
#define _mm512_abs_epi8(x) by_halves(x, x, [](auto a, auto) { return _mm256_abs_epi8(a); })
#define _mm512_madd_epi16(x, y) by_halves(x, y, [](auto a, auto b) { return _mm256_madd_epi16(a, b); })
#define _mm512_maddubs_epi16(x, y) by_halves(x, y, [](auto a, auto b) { return _mm256_maddubs_epi16(a, b); })
#define _mm512_shuffle_epi8(x, y) by_halves(x, y, [](auto a, auto b) { return _mm256_shuffle_epi8(a, b); })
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
