// Repacks integer weights into the layout of integers.h, and decodes them to fp32.
#include "integers.h"

#include "threads.h"

namespace core {
namespace {

enum class E8m0 : uint8_t {};

// Calls `body` with a value of the C++ type that stores `type`.
template <class Body>
CORE_INLINE void with_scale_type(ScaleType type, Body body) {
  switch (type) {
    case ScaleType::none: return;
    case ScaleType::float32: return body(float{});
    case ScaleType::float16: return body(Half{});
    case ScaleType::bfloat16: return body(BFloat{});
    case ScaleType::e8m0: return body(E8m0{});
    case ScaleType::e4m3: return body(Float8{});
    case ScaleType::int8: return body(int8_t{});
    case ScaleType::uint8: return body(uint8_t{});
  }
}

template <class T>
CORE_INLINE Vec load_scale(const T* from) {
  if constexpr (std::is_same_v<T, E8m0>)
    return Vec(load_bytes(from) << 23);
  else if constexpr (std::is_same_v<T, uint8_t>)
    return to_floats(Ints(load_bytes(from)));
  else if constexpr (std::is_same_v<T, int8_t>)
    return to_floats(load_signed_bytes(from));
  else if constexpr (std::is_same_v<T, Float8>)
    return load(from) * LOAD_SCALE<T>;
  else
    return load(from);
}

template <class T>
CORE_INLINE void read(Vec (&to)[2], const ScaleCursor& from) {
  const T* at = reinterpret_cast<const T*>(from.array) + from.item * PANEL;
  __builtin_prefetch(at + 32 * PANEL);
  to[0] = load_scale(at), to[1] = load_scale(at + LANES);
}

// Stores `factor` times the items of `inner` and `outer`, for every `step` inputs of [k, end).
CORE_INLINE void expand(Vec (*to)[2], ScaleCursor& inner, ScaleCursor& outer, float factor,
                        int64_t k, int64_t end, int step) {
  ScaleCursor cursor = inner;  // a local copy, which no store can alias
  while (k < end) {
    Vec common[2] = {splat(1), splat(1)};
    outer.move_to(k);
    with_scale_type(outer.type, [&]<class T>(T) { read<T>(common, outer); });
    const Vec left = common[0] * factor, right = common[1] * factor;
    const int64_t stop = outer.item == outer.last ? end : std::min(end, outer.until);
    with_scale_type(cursor.type, [&]<class T>(T) {
      // Most formats have an item for every step, and those are read without the cursor.
      if (cursor.group == step && stop - k == SLICE) {
        cursor.move_to(k);
        if (const int64_t count = SLICE / step; cursor.item + count - 1 <= cursor.last) {
          const T* at = reinterpret_cast<const T*>(cursor.array) + cursor.item * PANEL;
          for (int64_t done = 0; done < count; done += SLICE / CHUNK) {
            CORE_UNROLL for (int i = 0; i < SLICE / CHUNK; i++, at += PANEL, to++) {
              if (i * PANEL * sizeof(T) % LINE == 0) __builtin_prefetch(at + 32 * PANEL);
              (*to)[0] = load_scale(at) * left, (*to)[1] = load_scale(at + LANES) * right;
            }
          }
          cursor.item += count - 1, cursor.until += SLICE - step, k = stop;
        }
      }
      for (Vec values[2]; k < stop; k += step, to++) {
        cursor.move_to(k), read<T>(values, cursor);
        (*to)[0] = values[0] * left, (*to)[1] = values[1] * right;
      }
    });
  }
  inner.item = cursor.item, inner.until = cursor.until;
}

// Reads up to 8 bytes, as a little-endian number.
CORE_INLINE uint64_t load_within(const uint8_t* from, const uint8_t* end) {
  if (end - from >= 8) return load_as<uint64_t>(from);
  uint64_t value = 0;
  std::memcpy(&value, from, end - from);
  return value;
}

}  // namespace

[[gnu::flatten]] void PanelScales::next(int64_t depth, int step) {
  const bool zero_points = offsets_.type == ScaleType::uint8;
  expand(scales, scales_, outer_scales_, unit_, k_, k_ + depth, step);
  if (has_offsets())
    expand(offsets, offsets_, outer_offsets_, zero_points ? -1 : 1, k_, k_ + depth, step);
  for (int64_t j = 0; zero_points && j * step < depth; j++)
    offsets[j][0] *= scales[j][0], offsets[j][1] *= scales[j][1];
  k_ += depth;
}

void dequantize_panel(float* out, const IntegerPanels& panels, int64_t panel, int64_t k,
                      int64_t depth) {
  PanelScales slice(panels, panel, k);
  const int zero = panels.zero;
  panels.with_codes([&]<class Codes>(Codes) {
    const char* unit = panels.at(panel, k);
    for (int64_t done = 0; done < depth; done += UNIT, unit += Codes::BYTES, out += UNIT * PANEL) {
      const int j = done % SLICE / UNIT;
      if (j == 0) slice.next(std::min<int64_t>(SLICE, depth - done), UNIT);
      CORE_UNROLL for (int v = 0; v < 8; v++) {
        const Bits codes = Codes::get(unit, v);
        const Vec scale = slice.scales[j][v % 2];
        const Vec offset = slice.has_offsets() ? slice.offsets[j][v % 2] : Vec{};
        CORE_UNROLL for (int i = 0; i < 4; i++)
            store(out + (v / 2 * 4 + i) * PANEL + v % 2 * LANES,
                  fma(to_floats(Ints(codes >> 8 * i & 0xff) - zero), scale, offset));
      }
    }
  });
}

void repack_integers(void* packed, const uint8_t* rows, int64_t bits, int64_t outputs,
                     int64_t units) {
  const int64_t row_bytes = units * 2 * bits;
  const uint8_t* end = rows + outputs * row_bytes;
  parallel_for(ceil_div(outputs, PANEL), [&](int64_t panel) {
    char* to = static_cast<char*>(packed) + panel * PANEL * row_bytes;
    uint32_t words[4][PANEL] = {};  // each has four codes of one output, still bit-packed
    for (int64_t unit = 0; unit < units; unit++) {
      for (int64_t column = 0; column < std::min<int64_t>(PANEL, outputs - panel * PANEL); column++)
        for (int half = 0; half < 2; half++) {
          uint64_t eight = load_within(
              rows + (panel * PANEL + column) * row_bytes + (2 * unit + half) * bits, end);
          words[2 * half][column] = eight, words[2 * half + 1][column] = eight >> 4 * bits;
        }
      Bits codes[8] = {};
      for (int v = 0; v < 8; v++)
        for (int i = 0; i < 4; i++)
          codes[v] |=
              (load_as<Bits>(&words[v / 2][v % 2 * LANES]) >> int(i * bits) & ((1 << bits) - 1))
              << 8 * i;
      for (int width = 8, low = 0; width; low += bits & width, width /= 2)
        for (int v = 0; bits & width && v < 8; to += sizeof(Bits)) {
          Bits plane{};
          for (int shift = 0; shift < 8; shift += width, v++)
            plane |= (codes[v] >> low & 0x01010101u * ((1 << width) - 1)) << shift;
          std::memcpy(to, &plane, sizeof plane);
        }
    }
  });
}

}  // namespace core
