// The kernel of the `lora` op, which core/ops/lora.py specifies.
#pragma once

#include "weights.h"

namespace core {

// A token has `width` rows in x and in out. A stride of x may be 0. `ids` and `places` may be null.
void lora(float* out, int64_t out_token, int64_t out_row, const float* x, int64_t x_token,
          int64_t x_row, const void* a, const void* b, Element element, const int32_t* ranks,
          const int32_t* bounds, int64_t matrices, int64_t sections, int64_t max_rank,
          int64_t inputs, const int32_t* slots, const int32_t* ids, const int32_t* places,
          int64_t tokens, int64_t width);

}  // namespace core
