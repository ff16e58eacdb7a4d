// The memory layout of integer weights, and the decoding of their codes and scales.
//
// A panel is stored in units of UNIT inputs. A unit decodes to 8 vectors of bytes: vector v has
// inputs 4 * (v / 2) to 4 * (v / 2) + 3 of the panel's first or second half (its side, v % 2), with
// one output in each 32-bit lane. That is the operand of every processor's int8 dot product.
//
// A unit of B-bit codes takes B vectors. Eight bits are stored as they are. Fewer are cut into
// planes of 4, 2 and 1 bits, lowest first, and a byte of a plane holds that field of 2, 4 or 8
// consecutive vectors. So decoding takes only shifts and masks, and never crosses lanes.
#pragma once

#include "panels.h"

namespace core {

constexpr int UNIT = 16;
constexpr int SLICE = 256;  // inputs whose scales are decoded at once

using Bytes = uint8_t __attribute__((vector_size(4 * LANES)));

// The decoder of unsigned codes of BITS bits. A code means its value less the layout's `zero`.
template <int BITS>
struct Planes {
  static constexpr int BYTES = BITS * sizeof(Bits), LARGEST = (1 << BITS) - 1;

  static CORE_INLINE Bits get(const char* unit, int v) {
    if constexpr (BITS == 8) return load_as<Bits>(unit + v * sizeof(Bits));
    return field<4>(unit, v) | field<2>(unit, v) | field<1>(unit, v);
  }

 private:
  // The bits of vector v that are in the plane of this width, in their place in a code.
  template <int WIDTH>
  static CORE_INLINE Bits field(const char* unit, int v) {
    if constexpr (!(BITS & WIDTH)) return Bits{};
    constexpr int LOW = BITS & 7 & -2 * WIDTH;  // the bits in wider planes
    const Bits plane = load_as<Bits>(unit + (LOW + v * WIDTH / 8) * sizeof(Bits));
    const int shift = v * WIDTH % 8 - LOW;
    return (shift < 0 ? plane << -shift : plane >> shift) & 0x01010101u * ((1 << WIDTH) - 1) << LOW;
  }
};

// The decoder of e2m1. Twice its value is an integer from -12 to 12, to which this adds 12.
struct E2m1 {
  static constexpr int BYTES = Planes<4>::BYTES, LARGEST = 24;

  static CORE_INLINE Bits get(const char* unit, int v) {
    const Bytes codes = Bytes(Planes<4>::get(unit, v));
#define CORE_E2M1 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
#if defined(CORE_AVX512)
    constexpr Bytes table{CORE_E2M1, CORE_E2M1, CORE_E2M1, CORE_E2M1};
    return Bits(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
#elif defined(CORE_AVX2)
    return Bits(_mm256_shuffle_epi8(__m256i(Bytes{CORE_E2M1, CORE_E2M1}), __m256i(codes)));
#elif defined(CORE_NEON)
    return Bits(vqtbl1q_u8(uint8x16_t{CORE_E2M1}, uint8x16_t(codes)));
#else
    Bytes size = codes & 7;  // 5, 6 and 7 become 6, 8 and 12
    size += (Bytes(size > 4) & (size - 4)) + (Bytes(size == 7) & 2);
    return Bits(codes > 7 ? 12 - size : 12 + size);
#endif
#undef CORE_E2M1
  }
};

// A repacked integer weight, or a stack of them, with the arithmetic that finds a panel's data.
struct IntegerPanels : IntegerLayout {
  const char *data, *arrays;
  int64_t panel_bytes;

  IntegerPanels(const void* data, const void* arrays, const WeightLayout* layout)
      : IntegerLayout(*static_cast<const IntegerLayout*>(layout)),
        data(static_cast<const char*>(data)),
        arrays(static_cast<const char*>(arrays)),
        panel_bytes(round_up(inputs, CHUNK) * bits * PANEL / 8) {}

  int64_t per_matrix() const { return ceil_div(outputs, PANEL); }
  const char* at(int64_t panel, int64_t k) const {
    return data + panel * panel_bytes + k * bits * (PANEL / 8);
  }

  // The input that each column of a matrix multiplies, or null if they are in order.
  const int32_t* order(int64_t matrix) const {
    if (order_start < 0) return nullptr;
    return reinterpret_cast<const int32_t*>(arrays + order_start) + matrix * inputs;
  }

  // Calls `body` with the decoder of these codes.
  template <class Body>
  void with_codes(Body body) const {
    if (e2m1) return body(E2m1{});
    switch (bits) {
      case 2: return body(Planes<2>{});
      case 3: return body(Planes<3>{});
      case 4: return body(Planes<4>{});
      case 5: return body(Planes<5>{});
      case 6: return body(Planes<6>{});
      case 7: return body(Planes<7>{});
      case 8: return body(Planes<8>{});
    }
  }
};

// Loads the inputs that columns k to k + LANES - 1 multiply, with zeros past the last column.
CORE_INLINE Vec load_inputs(const float* row, const int32_t* order, int64_t k, int64_t columns) {
  if (!order) return load(row + k, columns - k);
  Vec inputs{};
  for (int i = 0; i < std::min<int64_t>(LANES, columns - k); i++) inputs[i] = row[order[k + i]];
  return inputs;
}

// A position in one of a panel's arrays of scales or offsets, which moves along the inputs.
struct ScaleCursor {
  ScaleType type;
  const char* array;
  int64_t item, last;    // the current item, and the row's last, which also covers the padding
  int64_t group, until;  // `until` is the first input of the next item

  ScaleCursor(const IntegerPanels& panels, const ScaleArray& of, int64_t panel, int64_t k)
      : type(of.type), array(panels.arrays + of.start), group(of.group) {
    const int64_t index = k ? std::min(k / group, of.count - 1) : 0;
    item = panel * of.count + index, last = (panel + 1) * of.count - 1, until = (index + 1) * group;
  }

  CORE_INLINE void move_to(int64_t k) {
    if (k >= until) item += item < last, until += group;
  }
};

// Walks along a panel, and holds one slice's scales and offsets in fp32. With them, a weight is
// (code - zero) * scale + offset.
class PanelScales {
 public:
  Vec scales[SLICE / UNIT][2], offsets[SLICE / UNIT][2];

  PanelScales(const IntegerPanels& of, int64_t panel, int64_t k)
      : k_(k),
        unit_(of.e2m1 ? 0.5f : 1),
        scales_(of, of.scales, panel, k),
        outer_scales_(of, of.outer_scales, panel, k),
        offsets_(of, of.offsets, panel, k),
        outer_offsets_(of, of.outer_offsets, panel, k) {}

  bool has_offsets() const { return offsets_.type != ScaleType::none; }

  // Decodes the next `depth` inputs, into an entry for every `step` of them.
  void next(int64_t depth, int step);

 private:
  int64_t k_;
  float unit_;  // what one step of the codes is worth
  ScaleCursor scales_, outer_scales_, offsets_, outer_offsets_;
};

// Decodes inputs [k, k + depth) of a panel to fp32 [depth][PANEL]. Both are multiples of CHUNK.
void dequantize_panel(float* out, const IntegerPanels& panels, int64_t panel, int64_t k,
                      int64_t depth);

// The reader that the fp32 kernels use for integer weights. It always stages them, scales included.
struct Dequantized : ReaderDefaults {
  static constexpr int STEP = UNIT, DIRECT_ROWS = 0;
  static constexpr int BYTES = Planes<4>::BYTES;  // at the usual width; it only paces prefetches
  IntegerPanels integers;
};

inline void stage_panel(float* out, const Dequantized& reader, const Panels&, int64_t panel,
                        int64_t k, int64_t depth) {
  dequantize_panel(out, reader.integers, panel, k, depth);
}

}  // namespace core
