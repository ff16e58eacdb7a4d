// The memory layout of repacked weights, and the readers that decode each format to fp32.
//
// As in BLAS, a matrix is cut into panels of PANEL outputs, and a panel is stored as [item][output].
// An item is one weight or, for packed codes, one word of an output's codes. Scales have the same
// layout, with one item for each group of inputs.
#pragma once

#include <numeric>
#include <type_traits>

#include "weights.h"

namespace core {

// Rows are padded with zeros to whole chunks, and a minifloat's scale group is whole chunks too.
constexpr int CHUNK = 32;
constexpr int LINE = 64;  // bytes of a cache line
constexpr int TILE_ROWS = ACCUMULATORS / 2;

// A repacked weight, or a stack of them, with the arithmetic that finds a panel's data.
struct Panels : WeightLayout {
  const char *data, *scales;
  int64_t padded, panel_bytes, groups;

  Panels(const void* data, const void* scales, const WeightLayout* layout)
      : WeightLayout(*layout),
        data(static_cast<const char*>(data)),
        scales(static_cast<const char*>(scales)),
        padded(round_up(inputs, CHUNK)),
        panel_bytes(padded * bits * PANEL / 8),
        groups(((inputs - 1) >> group_shift) + 1) {}

  int64_t per_matrix() const { return ceil_div(outputs, PANEL); }
  const char* at(int64_t panel, int64_t k) const {
    return data + panel * panel_bytes + k * bits * (PANEL / 8);
  }

  int64_t scale_bytes() const { return PANEL * (byte_scales ? 1 : sizeof(float)); }
  const char* scales_at(int64_t panel, int64_t k) const {
    return scales + (panel * groups + (k >> group_shift)) * scale_bytes();
  }
};

// Loads the scales of a panel's first (side 0) or second (side 1) half.
CORE_INLINE Vec load_scales(const char* at, int side, bool bytes) {
  if (bytes) return Vec(load_bytes(at + side * LANES) << 23);
  return load(reinterpret_cast<const float*>(at) + side * LANES);
}

// A reader decodes one format, STEP inputs (BYTES bytes of a panel) at a time. It has either `get`,
// which decodes one input into registers, or `stage`, which writes all STEP to memory as `Stage`.
// Up to DIRECT_ROWS rows are multiplied while the weights are decoded. For more rows, a reader with
// STAGES first decodes a slice of the panel into the L1 cache, so that it is decoded only once.
// If SCALED, the sum over each chunk is multiplied by its group's scale.
struct ReaderDefaults {
  using Stage = float;
  static constexpr int STEP = 8, DIRECT_ROWS = TILE_ROWS;
  static constexpr int STREAMS = 4;  // the most panels to read at once
  static constexpr bool SCALED = false, STAGES = true;
};

// The reader for weights of the C++ type W. GROUPED means that they have scales by group.
template <class W, bool GROUPED = false>
struct Plain : ReaderDefaults {
  static constexpr int BYTES = STEP * PANEL * sizeof(W);
  static constexpr bool SCALED = GROUPED, STAGES = false;

  CORE_INLINE void get(const char* at, int i, Vec& left, Vec& right) const {
    const W* weights = reinterpret_cast<const W*>(at) + i * PANEL;
    if constexpr (std::is_same_v<W, BFloat>) {  // outputs c and c + LANES share 32 bits
      Bits pairs = load_as<Bits>(weights);
      left = Vec(pairs << 16), right = Vec(pairs & 0xffff0000);
    } else {
      left = load(weights), right = load(weights + LANES);
    }
  }
};

// The reader for fp8. It stages because fp16 widens twice as fast from memory as from a register.
template <bool GROUPED>
struct Plain<Float8, GROUPED> : ReaderDefaults {
  using Stage = Half;
  static constexpr int BYTES = STEP * PANEL;
  static constexpr bool SCALED = GROUPED;

  CORE_INLINE void stage(Half* to, const char* at) const {
    CORE_UNROLL for (int i = 0; i < BYTES; i += PANEL)
      to_halves<PANEL>(to + i, reinterpret_cast<const Float8*>(at) + i);
  }
};

// The reader for minifloats of BITS bits, with any mantissa. Each lane holds one output's codes.
template <int BITS>
struct Codes : ReaderDefaults {
  static constexpr int STEP = 32 / std::gcd(BITS, 32), BYTES = STEP * BITS / 8 * PANEL;
  static constexpr int DIRECT_ROWS = BITS == 4 ? TILE_ROWS / 2 : 1, STREAMS = STEP > 8 ? 2 : 4;
  static constexpr bool SCALED = true;

  explicit Codes(int mantissa) {
    int bias = (1 << (BITS - 2 - mantissa)) - 1;
    shift_ = Bits{} + (23 - mantissa);
    rebias_ = Bits{} + ((127 - bias) << 23);
    least_normal_ = splat(std::ldexp(1.f, 1 - bias));
    for (int half = 0; half < 2; half++) {
      Bits codes = Bits(lane_numbers() + half * LANES);
      table_[half] = compute(codes);
      if (BITS > TABLE_BITS) table_[half] = Vec(Bits(table_[half]) ^ codes << (32 - BITS));
    }
  }

  CORE_INLINE void get(const char* at, int i, Vec& left, Vec& right) const {
    left = decode(code(at, i)), right = decode(code(at + sizeof(Bits), i));
  }

  // Decodes without a table. Read as a normal number a code is v, and as a subnormal one it is
  // 2v - least_normal. The smaller of the two is right. This avoids fp32 subnormals, which are slow.
  CORE_INLINE Vec compute(Bits code) const {
    Vec normal = Vec(((code & ((1 << (BITS - 1)) - 1)) << shift_) + rebias_);
    Vec subnormal = fma(normal, splat(2), -least_normal_);
    return Vec(Bits(subnormal < normal ? subnormal : normal) | (code << (32 - BITS) & 0x80000000));
  }

 private:
  // Returns code i in the low bits of each lane. The higher bits hold later codes.
  static CORE_INLINE Bits code(const char* at, int i) {
    int word = i * BITS / 32, offset = i * BITS % 32;
    Bits low = load_as<Bits>(at + word * 4 * PANEL) >> offset;
    if (offset + BITS > 32) low |= load_as<Bits>(at + (word + 1) * 4 * PANEL) << (32 - offset);
    return low;
  }

  CORE_INLINE Vec decode(Bits code) const {
    if constexpr (BITS <= TABLE_BITS) return lookup_table<BITS>(table_, code);
    // The table covers all but the sign. XOR with the shifted code sets the sign; it also flips
    // lower bits, which the constructor has flipped in the table beforehand.
    if constexpr (BITS == TABLE_BITS + 1)
      return Vec(Bits(lookup_table<BITS - 1>(table_, code)) ^ code << (32 - BITS));
    return compute(code);
  }

  Vec table_[2], least_normal_;
  Bits shift_, rebias_;
};

#if defined(CORE_AVX2)
// The reader for 4-bit codes on AVX2, which looks up 32 bytes faster than 8 floats. A code's value
// fits in the high byte of an fp16. An item is 16 bits.
struct Nibbles : ReaderDefaults {
  using Stage = Half;
  static constexpr int BYTES = STEP * PANEL / 2;
  static constexpr bool SCALED = true;

  explicit Nibbles(int mantissa) {
    const Codes<4> format(mantissa);
    uint8_t table[32];
    for (uint32_t code = 0; code < 32; code++)
      table[code] = _cvtss_sh(format.compute(Bits{} + code)[0], _MM_FROUND_TO_NEAREST_INT) >> 8;
    table_ = load_as<__m256i>(table);
  }

  CORE_INLINE void stage(Half* __restrict to, const char* at) const {
    CORE_UNROLL for (int i = 0; i < STEP; i++) {
      Bits codes = load_as<Bits>(at + i / 4 * sizeof(Bits)) >> i % 2 * 4 & 0x0f0f0f0f;
      __m256i two = _mm256_shuffle_epi8(table_, __m256i(codes));  // inputs i and i ^ 2
      __m256i halves = i & 2 ? two & _mm256_set1_epi16(0xff00) : _mm256_slli_epi16(two, 8);
      std::memcpy(to + i * PANEL, &halves, sizeof halves);
    }
  }

 private:
  __m256i table_;
};
#else
using Nibbles = Codes<4>;
#endif

// Calls `body` with the reader for these panels of floats.
template <class Body>
void with_float_reader(const Panels& panels, Body body) {
  if (panels.element == Element::float8 && panels.groups > 1) return body(Plain<Float8, true>{});
  if (panels.element != Element::codes)
    return with_element(panels.element, [&]<class W>(W) { body(Plain<W>{}); });
  switch (panels.bits) {
    case 2: return body(Codes<2>(panels.mantissa));
    case 3: return body(Codes<3>(panels.mantissa));
    case 4: return body(Nibbles(panels.mantissa));
    case 5: return body(Codes<5>(panels.mantissa));
    case 6: return body(Codes<6>(panels.mantissa));
    case 7: return body(Codes<7>(panels.mantissa));
    case 12: return body(Codes<12>(panels.mantissa));
  }
}

// Decodes inputs [k, k + depth) of a panel, into the layout that `Plain<Stage>` reads.
template <class Reader>
void stage_panel(typename Reader::Stage* __restrict out, const Reader& shared, const Panels& panels,
                 int64_t panel, int64_t k, int64_t depth) {
  const Reader reader = shared;
  const char* at = panels.at(panel, k);
  for (; depth > 0; depth -= Reader::STEP, at += Reader::BYTES, out += Reader::STEP * PANEL) {
    if constexpr (requires { reader.stage(out, at); }) {
      reader.stage(out, at);
    } else {
      CORE_UNROLL for (int i = 0; i < Reader::STEP; i++) {
        Vec left, right;
        reader.get(at, i, left, right);
        store(out + i * PANEL, left), store(out + i * PANEL + LANES, right);
      }
    }
  }
}

}  // namespace core
