// The native kernels. Activations are fp32; a `stride` is the distance between rows, in elements.
//
// Every kernel computes a row with the same operations in the same order, whatever other rows
// come with it and however many threads run. That is what makes results independent of batching.
#pragma once

#include <cstdint>

#include "simd.h"

namespace core {

// These numberings are mirrored in core_cpu/abi.py.
enum class Element : int64_t { float32, float16, bfloat16, float8, codes };
enum class Activation { silu, gelu_tanh, gelu, relu };

// Calls `body` with a value of the C++ type that stores `element`.
template <class Body>
void with_element(Element element, Body body) {
  switch (element) {
    case Element::float32: return body(float{});
    case Element::float16: return body(Half{});
    case Element::bfloat16: return body(BFloat{});
    case Element::float8: return body(Float8{});
    case Element::codes: return;  // no type holds one of these
  }
}

// Weights are repacked into panels of so many outputs. See panels.h.
constexpr int PANEL = 2 * LANES;

struct Layout {
  Element element;
  int64_t bits, mantissa;
  int64_t group_shift;  // input k has scale number k >> group_shift
  int64_t byte_scales;  // whether scales are e8m0, and not fp32
  int64_t outputs, inputs;
};

// From [outputs][items] to [outputs / PANEL][items][PANEL], padded with zeros. If `paired`, a panel's
// outputs c and c + LANES lie side by side.
void repack(void* packed, const void* rows, int64_t item_bytes, bool paired, int64_t outputs,
            int64_t items);

void linear(float* out, const float* x, int64_t stride, const void* data, const void* scales,
            const Layout* layout, const float* bias, int64_t rows);

// Only in the AVX-512 build, and only for a processor with bf16 units. It rounds x to bfloat16.
void paired_linear(float* out, const float* x, int64_t stride, const void* data, const float* bias,
                   bool amx, int64_t rows, int64_t outputs, int64_t inputs);

// Rows [offsets[g], offsets[g + 1]) meet matrix g of a stack.
void grouped_linear(float* out, const float* x, const int32_t* offsets, const void* data,
                    const void* scales, const Layout* layout, int64_t groups);

// Head h of each token meets matrix h of a stack.
void head_linear(float* out, const float* x, int64_t token_stride, int64_t head_stride,
                 const void* data, const void* scales, const Layout* layout, int64_t tokens,
                 int64_t heads);

void embedding(float* out, const int32_t* ids, const void* data, const void* scales,
               const Layout* layout, int64_t rows);

// RMSNorm, or LayerNorm if `centre`, of each head of x + residual, which is written to `total`.
// `residual` with `total`, and `bias`, may be null. With a `weight_stride`, each head has its own.
void norm(float* out, float* total, const float* x, int64_t stride, const float* residual,
          const float* weight, const float* bias, int64_t weight_stride, float eps, bool centre,
          int64_t tokens, int64_t heads, int64_t width);

// `table` holds, for each position, rotary / 2 cosines and then as many sines.
void rope(float* out, const float* x, int64_t token_stride, int64_t head_stride,
          const int32_t* positions, const float* table, bool interleaved, int64_t rows,
          int64_t heads, int64_t head_dim, int64_t rotary);

// If `gated`, a row of x holds `width` gates and then `width` values.
void activation(float* out, const float* x, Activation kind, bool gated, int64_t rows,
                int64_t width);

// Keys are cached as [page][head][page_size / LANES][head_dim][LANES], and values as
// [page][head][page_size][head_dim rounded up to LANES].
void write_cache(void* keys, void* values, Element element, const float* k, int64_t k_stride,
                 const float* v, int64_t v_stride, const int32_t* slots, int64_t tokens,
                 int64_t kv_heads, int64_t head_dim, int64_t page_size, float k_scale, float v_scale);

// Causal attention over the cache. A `window` of 0 means the whole context.
void attention(float* out, const float* q, int64_t q_stride, const void* keys, const void* values,
               Element element, const int32_t* page_table, int64_t table_stride,
               const int32_t* rows, const int32_t* query_starts, const int32_t* context_lens,
               int64_t requests, int64_t heads, int64_t kv_heads, int64_t head_dim,
               int64_t page_size, int64_t window, float scale, float k_scale, float v_scale);

// Latents, rope keys and index keys are each cached as [slot][width rounded up to 16].
void write_rows(void* cache, Element element, const float* x, int64_t stride, const int32_t* slots,
                int64_t tokens, int64_t width, float scale);

// `selected` is null, or what `select_tokens` wrote.
void latent_attention(float* out, const float* q_latent, const float* q_rope, const void* latents,
                      const void* keys, Element element, const int32_t* selected, int64_t top_k,
                      const int32_t* page_table, int64_t table_stride, const int32_t* rows,
                      const int32_t* query_starts, const int32_t* context_lens, int64_t requests,
                      int64_t page_size, int64_t heads, int64_t latent_dim, int64_t rope_dim,
                      float scale, float latent_scale, float key_scale);

void select_tokens(int32_t* out, const float* q, const float* weights, const void* keys,
                   Element element, int64_t top_k, const int32_t* page_table, int64_t table_stride,
                   const int32_t* rows, const int32_t* query_starts, const int32_t* context_lens,
                   int64_t requests, int64_t page_size, int64_t heads, int64_t head_dim);

// The rest take what their ops in core/ops take.
void advance(int32_t* token_ids, int32_t* positions, int32_t* slots, const int32_t* page_table,
             int64_t table_stride, const int32_t* rows, const int32_t* query_starts,
             int32_t* context_lens, int64_t requests, int64_t page_size, const int32_t* tokens,
             int64_t tokens_stride, int32_t* computed, int64_t null_row, int64_t last_position);

void route(int32_t* ids, float* weights, const float* logits, const float* bias, int64_t tokens,
           int64_t experts, int64_t top_k, bool sigmoid, int64_t groups, int64_t top_groups,
           int64_t group_best, float norm, float scale);

void dispatch(float* copies, int32_t* offsets, int32_t* places, const float* x, const int32_t* ids,
              int64_t tokens, int64_t top_k, int64_t experts, int64_t width);

void combine(float* out, const float* y, const int32_t* places, const float* weights,
             const float* shared, int64_t tokens, int64_t top_k, int64_t width);

void lookup(int32_t* drafts, int32_t* offered, const int32_t* history, int64_t history_stride,
            const int32_t* rows, const int32_t* newest, int64_t count, int64_t shortest,
            int64_t longest, int64_t most);

void penalize(float* logits, const int32_t* history, int64_t history_stride, const int32_t* rows,
              const int32_t* prompt_lens, const int32_t* positions, const float* repetition,
              const float* frequency, const float* presence, int64_t count, int64_t vocabulary);

void sample(int32_t* out, const float* logits, const float* temperature, const float* top_k,
            const float* top_p, const float* min_p, const int64_t* keys, const int32_t* positions,
            int64_t count, int64_t vocabulary);

void logprobs(float* chosen, int32_t* ranks, int32_t* top_ids, float* top_values,
              const float* logits, const int32_t* tokens, int64_t top, int64_t count,
              int64_t vocabulary);

}  // namespace core

// Applies `each` to the name of every kernel that all builds have.
#define CORE_KERNELS(each)                                                          \
  each(repack) each(linear) each(grouped_linear) each(head_linear) each(embedding)  \
  each(norm) each(rope) each(activation) each(write_cache) each(attention)          \
  each(write_rows) each(latent_attention) each(select_tokens) each(advance)         \
  each(route) each(dispatch) each(combine) each(lookup) each(penalize) each(sample) \
  each(logprobs)
