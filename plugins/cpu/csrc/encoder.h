// The kernels of embedding and scoring models. They take the arguments of the ops in
// core/ops/encoder.py, and are batch-invariant like those of kernels.h.
#pragma once

#include <cstdint>

namespace core {

// This numbering is mirrored in core_cpu/encoder.py.
enum class Pooling { cls, last, mean, max, mean_sqrt_len, weighted_mean };

void encoder_attention(float* out, const float* q, int64_t q_stride, const float* k, int64_t k_stride,
                       const float* v, int64_t v_stride, const int32_t* starts, int64_t sequences,
                       int64_t heads, int64_t kv_heads, int64_t head_dim, float scale);

void pool_tokens(float* out, const float* hidden, int64_t stride, float* state, const int32_t* rows,
                 const int32_t* starts, const int32_t* lengths, int64_t requests, int64_t width,
                 Pooling mode);

}  // namespace core

#define CORE_ENCODER_KERNELS(each) each(encoder_attention) each(pool_tokens)
