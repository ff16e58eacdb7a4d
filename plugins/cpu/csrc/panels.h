// How repacked weights lie in memory, and how each kind of element becomes fp32 in registers.
//
// A matrix is cut into panels of PANEL outputs. A panel holds, for each item along the inputs, that
// item of each of its outputs. An item is one weight or, for packed codes, a word of a row's codes.
// Scales lie the same way, with one item for each group of inputs.
#pragma once

#include <numeric>
#include <type_traits>

#include "kernels.h"

namespace core {

// Rows are padded with zeros to whole chunks, and a group is a whole number of them.
constexpr int CHUNK = 32;
constexpr int TILE_ROWS = ACCUMULATORS / 2;

struct Panels : Layout {
  const char *data, *scales;
  int64_t padded, panel_bytes, groups;

  Panels(const void* data, const void* scales, const Layout* layout)
      : Layout(*layout),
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

// Those of the first or the second half of a panel.
CORE_INLINE Vec load_scales(const char* at, int side, bool bytes) {
  if (bytes) return Vec(load_bytes(at + side * LANES) << 23);
  return load(reinterpret_cast<const float*>(at) + side * LANES);
}

// A reader decodes the STEP inputs that lie in BYTES bytes of a panel: `get` one of them into
// registers, or `stage` all of them into memory, as its type Stage. Up to DIRECT_ROWS rows are
// multiplied as the weights are decoded; for more, it may pay to stage a stretch once, in the L1
// cache. If SCALED, the sum over each chunk is then multiplied by its group's scale.
struct Defaults {
  using Stage = float;
  static constexpr int STEP = 8, DIRECT_ROWS = TILE_ROWS;
  static constexpr int STREAMS = 4;  // the most panels to read at once
  static constexpr bool SCALED = false, STAGES = true;
};

template <class W, bool GROUPED = false>
struct Plain : Defaults {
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

// Readers that stage fp16 have no `get`: it widens about twice as fast from memory as from a register.
template <bool GROUPED>
struct Plain<Float8, GROUPED> : Defaults {
  using Stage = Half;
  static constexpr int BYTES = STEP * PANEL;
  static constexpr bool SCALED = GROUPED;

  CORE_INLINE void stage(Half* to, const char* at) const {
    CORE_UNROLL for (int i = 0; i < BYTES; i += PANEL)
      to_halves<PANEL>(to + i, reinterpret_cast<const Float8*>(at) + i);
  }
};

// Minifloats of any split. Each lane holds its own output's string of codes.
template <int BITS>
struct Codes : Defaults {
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

  // Reads every code as a normal number v. Where it is subnormal it means 2v - least_normal, which
  // is less than v just there. No fp32 subnormal arises, since those are slow.
  CORE_INLINE Vec compute(Bits code) const {
    Vec normal = Vec(((code & ((1 << (BITS - 1)) - 1)) << shift_) + rebias_);
    Vec subnormal = fma(normal, splat(2), -least_normal_);
    return Vec(Bits(subnormal < normal ? subnormal : normal) | (code << (32 - BITS) & 0x80000000));
  }

 private:
  // The code in the low bits of each lane, below whatever follows it.
  static CORE_INLINE Bits code(const char* at, int i) {
    int word = i * BITS / 32, offset = i * BITS % 32;
    Bits low = load_as<Bits>(at + word * 4 * PANEL) >> offset;
    if (offset + BITS > 32) low |= load_as<Bits>(at + (word + 1) * 4 * PANEL) << (32 - offset);
    return low;
  }

  CORE_INLINE Vec decode(Bits code) const {
    if constexpr (BITS <= TABLE_BITS) return look_up<BITS>(table_, code);
    // One bit too many for the table: the sign. Its entries cancel the other bits that come with it.
    if constexpr (BITS == TABLE_BITS + 1)
      return Vec(Bits(look_up<BITS - 1>(table_, code)) ^ code << (32 - BITS));
    return compute(code);
  }

  Vec table_[2], least_normal_;
  Bits shift_, rebias_;
};

#if defined(CORE_AVX2)
// AVX2 looks up 32 bytes faster than 8 floats, and a 4-bit code's value fits the high byte of an
// fp16. An item is 16 bits.
struct Nibbles : Defaults {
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
      __m256i two = _mm256_shuffle_epi8(table_, __m256i(codes));  // with the input two away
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

// Calls `body` with the reader for these panels.
template <class Body>
void with_reader(const Panels& panels, Body body) {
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

// Decodes inputs [k, k + depth) of a panel, as `Plain<Stage>` reads them.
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
