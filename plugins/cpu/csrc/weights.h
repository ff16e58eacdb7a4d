// The element types, and the kernels that read weights. They are apart from kernels.h because they
// are slow to compile, and so need not be rebuilt whenever another kernel changes.
#pragma once

#include <cstdint>

#include "simd.h"

namespace core {

// These numberings are mirrored in core_cpu/abi.py.
enum class Element : int64_t { float32, float16, bfloat16, float8, codes, integers };
enum class ScaleType : int64_t { none, float32, float16, bfloat16, e8m0, e4m3, int8, uint8 };

// Calls `body` with a value of the C++ type that stores `element`.
template <class Body>
void with_element(Element element, Body body) {
  switch (element) {
    case Element::float32: return body(float{});
    case Element::float16: return body(Half{});
    case Element::bfloat16: return body(BFloat{});
    case Element::float8: return body(Float8{});
    case Element::codes:
    case Element::integers: return;  // packed codes have no C++ type
  }
}

// Weights are repacked into panels of this many outputs. See panels.h.
constexpr int PANEL = 2 * LANES;

// The format and shape of a repacked weight. core_cpu/panels.py fills it in.
struct WeightLayout {
  Element element;
  int64_t bits, mantissa;
  int64_t group_shift;  // input k belongs to the scale group k >> group_shift
  int64_t byte_scales;  // whether scales are e8m0, and not fp32
  int64_t outputs, inputs;
};

// One array of an integer weight's scales or offsets, which is [panel][count][PANEL].
struct ScaleArray {
  ScaleType type;
  int64_t group, count;  // the inputs that share an item, and the items of a row
  int64_t start;         // in bytes, from the kernel's argument `scales`
};

// The layout of a weight whose element is `integers`. core_cpu/panels.py fills it in.
struct IntegerLayout : WeightLayout {
  int64_t zero;         // the code that means 0
  int64_t e2m1;         // whether the codes are 4-bit floats, which are decoded to integers
  int64_t order_start;  // where the order of permuted columns starts, or -1
  ScaleArray scales, outer_scales, offsets, outer_offsets;  // uint8 offsets are zero points
};

// Transposes [outputs][items] to [outputs / PANEL][items][PANEL], padding with zeros. If `paired`,
// a panel's outputs c and c + LANES are adjacent.
void repack(void* packed, const void* rows, int64_t item_bytes, bool paired, int64_t outputs,
            int64_t items);

// Rearranges rows of 16 * units bit-packed codes into the panels of integers.h.
void repack_integers(void* packed, const uint8_t* rows, int64_t bits, int64_t outputs, int64_t units);

void linear(float* out, const float* x, int64_t stride, const void* data, const void* scales,
            const WeightLayout* layout, const float* bias, int64_t rows);

// Only in the AVX-512 build, and only for a processor with bf16 units. It rounds x to bfloat16.
void bf16_linear(float* out, const float* x, int64_t stride, const void* data, const float* bias,
                 bool amx, int64_t rows, int64_t outputs, int64_t inputs);

// Multiplies rows [offsets[g], offsets[g + 1]) by matrix g of a stack, and adds row g of `bias`
// unless that is null.
void grouped_linear(float* out, const float* x, int64_t stride, const int32_t* offsets,
                    const void* data, const void* scales, const WeightLayout* layout,
                    const float* bias, int64_t groups);

// For integer weights, with x rounded to int8: `grouped_linear` over `count` matrices or, if
// `offsets` is null, `linear` over `count` rows. `native_dot` needs VNNI or Arm's dotprod.
void int8_linear(float* out, const float* x, int64_t stride, const int32_t* offsets, const void* data,
                 const void* scales, const WeightLayout* layout, const float* bias, int64_t count,
                 bool native_dot);

// Multiplies head h of each token by matrix h of a stack.
void head_linear(float* out, const float* x, int64_t token_stride, int64_t head_stride,
                 const void* data, const void* scales, const WeightLayout* layout, int64_t tokens,
                 int64_t heads);

void embedding(float* out, const int32_t* ids, const void* data, const void* scales,
               const WeightLayout* layout, int64_t rows);

}  // namespace core
