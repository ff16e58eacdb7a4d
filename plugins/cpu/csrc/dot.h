// Dot products of bytes, four to a 32-bit lane, on each kind of integer unit.
//
// `add<Codes, STEPS>(sums, weights, x)` adds to each lane of sums[side] the products of its four
// bytes in weights[step][side] with x[4 * step] to x[4 * step + 3], for every step. The sums are
// exact, so all kinds give the same bits. Weights are codes less `SHIFT<Codes>`, and |x| <= 127.
#pragma once

#include "integers.h"

namespace core {

using Int16s = int16_t __attribute__((vector_size(4 * LANES)));

CORE_INLINE Ints splat_four(const int8_t* x) { return load_as<int32_t>(x) + Ints{}; }

// The dot products of a processor with no instruction for them, from 16-bit multiplies.
struct WideningDot {
  template <class Codes>
  static constexpr int SHIFT = Codes::LARGEST > 127 ? 128 : 0;

  template <class Codes, int STEPS, int SIDES>
  static CORE_INLINE void add(Ints (&sums)[SIDES], const Bits (&weights)[STEPS][SIDES],
                              const int8_t* x) {
    // How many steps may be summed in 16 bits.
    constexpr int RUN =
        std::min<int>(STEPS, std::bit_floor(32767u / (2 * 127 * std::min(128, Codes::LARGEST))));
    CORE_UNROLL for (int first = 0; first < STEPS; first += RUN) {
      Int16s runs[SIDES] = {};
      CORE_UNROLL for (int step = first; step < first + RUN; step++)
        CORE_UNROLL for (int side = 0; side < SIDES; side++)
          runs[side] += pairs<SHIFT<Codes> != 0>(weights[step][side], splat_four(x + 4 * step));
      CORE_UNROLL for (int side = 0; side < SIDES; side++) sums[side] += widen(runs[side]);
    }
  }

 private:
  // The sums of adjacent pairs of products. x86 multiplies unsigned by signed bytes, so the sign of
  // a SIGNED weight moves to its input.
  template <bool SIGNED>
  static CORE_INLINE Int16s pairs(Bits weights, Ints inputs) {
#if defined(CORE_AVX512)
    __m512i w = __m512i(weights), x = __m512i(inputs);
    if constexpr (SIGNED)
      x = __m512i(Bytes(w) > 127 ? -Bytes(x) : Bytes(x)), w = _mm512_abs_epi8(w);
    return Int16s(_mm512_maddubs_epi16(w, x));
#elif defined(CORE_AVX2)
    __m256i w = __m256i(weights), x = __m256i(inputs);
    if constexpr (SIGNED) x = _mm256_sign_epi8(x, w), w = _mm256_abs_epi8(w);
    return Int16s(_mm256_maddubs_epi16(w, x));
#else
    Int16s w = Int16s(weights), x = Int16s(inputs);
    return (w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8);
#endif
  }

  static CORE_INLINE Ints widen(Int16s pairs) {
#if defined(CORE_AVX512)
    return Ints(_mm512_madd_epi16(__m512i(pairs), __m512i(Int16s{} + 1)));
#elif defined(CORE_AVX2)
    return Ints(_mm256_madd_epi16(__m256i(pairs), __m256i(Int16s{} + 1)));
#else
    return (Ints(pairs) << 16 >> 16) + (Ints(pairs) >> 16);
#endif
  }
};

#if defined(CORE_AVX512) && defined(__AVX512F__)
// AVX-512 VNNI's dot products, of unsigned weights. They are in assembly so that the compiler can
// still target plain AVX-512, whose processors use `WideningDot`.
struct NativeDot {
  template <class Codes>
  static constexpr int SHIFT = 0;

  template <class Codes, int STEPS, int SIDES>
  static CORE_INLINE void add(Ints (&sums)[SIDES], const Bits (&weights)[STEPS][SIDES],
                              const int8_t* x) {
    CORE_UNROLL for (int step = 0; step < STEPS; step++) {
      const Ints inputs = splat_four(x + 4 * step);
      CORE_UNROLL for (int side = 0; side < SIDES; side++)
        asm("vpdpbusd %2, %1, %0" : "+v"(sums[side]) : "v"(weights[step][side]), "v"(inputs));
    }
  }
};
#elif defined(CORE_NEON)
// Armv8.2's dot products, of signed weights. They are in assembly so that the compiler can still
// target Armv8.0, whose processors use `WideningDot`.
struct NativeDot {
  template <class Codes>
  static constexpr int SHIFT = WideningDot::SHIFT<Codes>;

  template <class Codes, int STEPS, int SIDES>
  static CORE_INLINE void add(Ints (&sums)[SIDES], const Bits (&weights)[STEPS][SIDES],
                              const int8_t* x) {
    CORE_UNROLL for (int step = 0; step < STEPS; step += 4)
      CORE_UNROLL for (int side = 0; side < SIDES; side++)
        asm(".arch armv8.2-a+dotprod\n"
            "sdot %0.4s, %2.16b, %1.4b[0]\n"
            "sdot %0.4s, %3.16b, %1.4b[1]\n"
            "sdot %0.4s, %4.16b, %1.4b[2]\n"
            "sdot %0.4s, %5.16b, %1.4b[3]"
            : "+&w"(sums[side])
            : "w"(load_as<Ints>(x + 4 * step)), "w"(weights[step][side]),
              "w"(weights[step + 1][side]), "w"(weights[step + 2][side]),
              "w"(weights[step + 3][side]));
  }
};
#else
using NativeDot = WideningDot;
#endif

}  // namespace core
