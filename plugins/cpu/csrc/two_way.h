// Attention in which the tokens of an image see each other. It is defined in attention.cpp.
#pragma once

#include "kernels.h"

namespace core {

// As `attention`, but token t also sees the later positions before span_ends[t], if that is not
// null. Those are in this step, so they are in the cache already.
void two_way_attention(const int32_t* span_ends, float* out, const float* q, int64_t q_stride,
                       const void* keys, const void* values, Element element,
                       const int32_t* page_table, int64_t table_stride, const int32_t* rows,
                       const int32_t* query_starts, const int32_t* context_lens, int64_t requests,
                       int64_t heads, int64_t kv_heads, int64_t head_dim, int64_t page_size,
                       int64_t window, int64_t chunk, const float* sinks, float cap, float scale,
                       float k_scale, float v_scale, const int32_t* selected, int64_t block_size,
                       int64_t top_blocks);

}  // namespace core
