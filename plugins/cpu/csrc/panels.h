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

// Quantised rows are padded with zeros to whole chunks, and a group is a whole number of them.
constexpr int CHUNK = 32;
constexpr int TILE_ROWS = ACCUMULATORS / 2;

struct Panels : Layout {
  const char *data, *scales;
  int64_t panel_bytes, groups;

  Panels(const void* data, const void* scales, const Layout* layout)
      : Layout(*layout),
        data(static_cast<const char*>(data)),
        scales(static_cast<const char*>(scales)),
        panel_bytes((scales ? round_up(inputs, CHUNK) : inputs) * bits * PANEL / 8),
        groups(((inputs - 1) >> group_shift) + 1) {}

  int64_t per_matrix() const { return ceil_div(outputs, PANEL); }
  const char* at(int64_t panel, int64_t k) const {
    return data + panel * panel_bytes + k * bits * (PANEL / 8);
  }

  int64_t first_scale(int64_t panel, int64_t k) const {
    return (panel * groups + (k >> group_shift)) * PANEL;
  }

  float scale(int64_t panel, int64_t k, int64_t column) const {
    if (!scales) return 1;
    int64_t index = first_scale(panel, k) + column;
    if (byte_scales) return std::bit_cast<float>(uint32_t(uint8_t(scales[index])) << 23);
    return reinterpret_cast<const float*>(scales)[index];
  }

  CORE_INLINE void load_scales(int64_t panel, int64_t k, Vec& left, Vec& right) const {
    int64_t first = first_scale(panel, k);
    if (byte_scales) {
      left = Vec(load_bytes(scales + first) << 23);
      right = Vec(load_bytes(scales + first + LANES) << 23);
    } else {
      left = load(reinterpret_cast<const float*>(scales) + first);
      right = load(reinterpret_cast<const float*>(scales) + first + LANES);
    }
  }
};

// A reader decodes input i of the STEP inputs that lie in BYTES bytes of a panel. If SCALED, the
// sum over each chunk is then multiplied by its group's scale. Up to DIRECT_ROWS rows are multiplied
// as the weights are decoded; for more, it pays to decode a stretch once, into the L1 cache.

template <class W, bool GROUPED = false>
struct Plain {
  static constexpr int STEP = 1, BYTES = PANEL * sizeof(W);
  static constexpr int DIRECT_ROWS = sizeof(W) > 1 ? TILE_ROWS : TILE_ROWS / 2;
  static constexpr bool SCALED = GROUPED;

  CORE_INLINE void get(const char* at, int, Vec& left, Vec& right) const {
    if constexpr (std::is_same_v<W, BFloat>) {  // outputs c and c + LANES share 32 bits
      Bits pairs = load_as<Bits>(at);
      left = Vec(pairs << 16), right = Vec(pairs & 0xffff0000);
    } else if constexpr (std::is_same_v<W, Float8>) {
      load_two(reinterpret_cast<const W*>(at), left, right);
    } else {
      left = load(reinterpret_cast<const W*>(at));
      right = load(reinterpret_cast<const W*>(at) + LANES);
    }
  }
};

// Minifloats of any split. Each lane holds its own output's string of codes.
template <int BITS>
struct Codes {
  static constexpr int STEP = 32 / std::gcd(BITS, 32), BYTES = STEP * BITS / 8 * PANEL;
  static constexpr int DIRECT_ROWS = BITS == 4 ? TILE_ROWS / 2 : 1;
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
// AVX2 looks up 32 bytes in the time that it takes for 8 floats. A 4-bit code's value fits a
// bfloat16, so each half of that has a table. An item is 16 bits, and the halves of a panel take
// turns in runs of 4, which the unpacking undoes.
struct Nibbles {
  static constexpr int STEP = 4, BYTES = 2 * PANEL, DIRECT_ROWS = TILE_ROWS / 2;
  static constexpr bool SCALED = true;

  explicit Nibbles(int mantissa) {
    const Codes<4> format(mantissa);
    uint8_t low[32], high[32];
    for (uint32_t code = 0; code < 32; code++) {
      uint32_t value = Bits(format.compute(Bits{} + code))[0];
      low[code] = value >> 16, high[code] = value >> 24;
    }
    low_ = load_as<__m256i>(low), high_ = load_as<__m256i>(high);
  }

  CORE_INLINE void get(const char* at, int i, Vec& left, Vec& right) const {
    __m256i codes = __m256i(load_as<Bits>(at) >> i % 2 * 4 & 0x0f0f0f0f);
    __m256i low = _mm256_shuffle_epi8(low_, codes), high = _mm256_shuffle_epi8(high_, codes);
    auto widen = [i](__m256i pair) { return Vec(i < 2 ? Bits(pair) << 16 : Bits(pair) & 0xffff0000); };
    left = widen(_mm256_unpacklo_epi8(low, high)), right = widen(_mm256_unpackhi_epi8(low, high));
  }

 private:
  __m256i low_, high_;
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

// Decodes inputs [k, k + depth) of a panel, rounded up to whole steps, as `Plain<float>` reads them.
template <class Reader>
void decode_panel(float* __restrict out, const Reader& shared, const Panels& panels, int64_t panel,
                  int64_t k, int64_t depth) {
  const Reader reader = shared;
  const char* at = panels.at(panel, k);
  for (int64_t done = 0; done < depth; done += Reader::STEP, at += Reader::BYTES)
    CORE_UNROLL for (int i = 0; i < Reader::STEP; i++, out += PANEL) {
      Vec left, right;
      reader.get(at, i, left, right);
      store(out, left), store(out + LANES, right);
    }
}

}  // namespace core
