// The native kernels. Activations are fp32; a `stride` is the distance between rows, in elements.
//
// Every kernel computes a row with the same operations in the same order, whatever other rows are
// in the batch and however many threads run. That is what makes results batch-invariant.
#pragma once

#include <cstdint>

#include "weights.h"

namespace core {

// These numberings are mirrored in core_cpu/abi.py.
enum class Activation { silu, gelu_tanh, gelu, relu, relu2, sigmoid, identity };
enum class Scoring { softmax, sigmoid, sqrtsoftplus };

// RMSNorm, or LayerNorm if `subtract_mean`, of each head of x + residual. That sum is written to
// `total` unless `residual` is null. `bias` may be null. Head h's weights start at h * weight_stride.
void norm(float* out, float* total, const float* x, int64_t stride, const float* residual,
          const float* weight, const float* bias, int64_t weight_stride, float eps,
          bool subtract_mean, int64_t tokens, int64_t heads, int64_t width);

// `table` holds, for each position, rotary / 2 cosines and then as many sines.
void rope(float* out, const float* x, int64_t token_stride, int64_t head_stride,
          const int32_t* positions, const float* table, bool interleaved, int64_t rows,
          int64_t heads, int64_t head_dim, int64_t rotary);

// If `gated`, a row of x holds `width` gates and then `width` values.
void activation(float* out, const float* x, Activation kind, bool gated, int64_t rows,
                int64_t width);

// The clamped SwiGLU of `ops.Swiglu`. A row of x holds `width` gates and then `width` values.
void swiglu(float* out, const float* x, float limit, float alpha, float offset, int64_t rows,
            int64_t width);

// x times the activated gate. If `broadcast`, a row has one gate. A `gate_stride` of 0 is allowed.
void gated_mul(float* out, const float* x, int64_t stride, const float* gate, int64_t gate_stride,
               bool broadcast, Activation kind, int64_t rows, int64_t width);

void soft_cap(float* out, const float* x, int64_t stride, float cap, int64_t rows, int64_t width);

// a + b or a * b, of shape [outer][middle][width]. A stride of 0 broadcasts; the last is 0 or 1.
void add_or_multiply(float* out, const float* a, int64_t a_outer, int64_t a_middle, int64_t a_last,
                     const float* b, int64_t b_outer, int64_t b_middle, int64_t b_last,
                     bool multiply, int64_t outer, int64_t middle, int64_t width);

// out[row][i] = x[row][indices[i]]. Indices are int64 if `wide`, else int32. A negative one counts
// from the end, and one that is out of range gives NaN.
void gather(float* out, const float* x, int64_t stride, int64_t rows, int64_t width,
            const void* indices, bool wide, int64_t count);
// out[i] = x[indices[i]], for rows of `bytes` bytes. An index outside `rows` gives all ones, which
// as a float is NaN.
void gather_rows(char* out, const char* x, int64_t rows, int64_t bytes, const int32_t* indices,
                 int64_t count);
// x[at_rows[i], at_columns[i]] = values[i]. A negative index counts from the end, and a place
// outside `x` is skipped.
void scatter(int32_t* x, int64_t rows, int64_t columns, const int32_t* at_rows,
             const int32_t* at_columns, const int32_t* values, int64_t count);

// Keys are cached as [page][head][page_size / LANES][head_dim][LANES], and values as
// [page][head][page_size][head_dim rounded up to LANES].
void write_cache(void* keys, void* values, Element element, const float* k, int64_t k_stride,
                 const float* v, int64_t v_stride, const int32_t* slots, int64_t tokens,
                 int64_t kv_heads, int64_t head_dim, int64_t page_size, float k_scale, float v_scale);

// Causal attention over the cache. A query sees its own `chunk` of the context, or else the last
// `window` tokens; no page before those is read. Each of `window`, `chunk`, `sinks` [heads] and
// the soft `cap` is off if it is 0. `selected` is null, or what `select_blocks` wrote.
void attention(float* out, const float* q, int64_t q_stride, const void* keys, const void* values,
               Element element, const int32_t* page_table, int64_t table_stride,
               const int32_t* rows, const int32_t* query_starts, const int32_t* context_lens,
               int64_t requests, int64_t heads, int64_t kv_heads, int64_t head_dim,
               int64_t page_size, int64_t window, int64_t chunk, const float* sinks, float cap,
               float scale, float k_scale, float v_scale, const int32_t* selected,
               int64_t block_size, int64_t top_blocks);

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

// With a `ratio` above 1 the cache is compressed, and `positions` say what each token sees of it.
void select_tokens(int32_t* out, const float* q, const float* weights, const void* keys,
                   Element element, int64_t top_k, const int32_t* page_table, int64_t table_stride,
                   const int32_t* rows, const int32_t* query_starts, const int32_t* context_lens,
                   int64_t requests, int64_t page_size, int64_t heads, int64_t head_dim,
                   const int32_t* positions, int64_t ratio);

void select_blocks(int32_t* out, const float* q, int64_t q_stride, const void* keys, Element element,
                   const int32_t* page_table, int64_t table_stride, const int32_t* rows,
                   const int32_t* query_starts, const int32_t* context_lens, int64_t requests,
                   int64_t page_size, int64_t heads, int64_t head_dim, int64_t block_size,
                   int64_t top_blocks, int64_t local_blocks);

// The two halves of a norm whose rows are sharded, each for q or for k. `sums` has a stride of 2.
void sum_squares(float* sums, const float* x, int64_t stride, int64_t tokens, int64_t width);

void norm_by_sums(float* out, const float* x, int64_t stride, const float* sums, const float* weight,
                  float count, float eps, int64_t tokens, int64_t width);

// The ops of core/attention/{compressed,pooling}.py. `compress` keeps its state as
// [slot][maximum, denominator, sum][1 + overlap][width]. `entry_cache` and `selected` may be null.
void compress(float* out, float* states, const int32_t* initial_slots, const int32_t* slots,
              const int32_t* query_starts, const int32_t* positions, int64_t requests,
              const float* values, int64_t values_stride, const float* logits,
              int64_t logits_stride, const float* bias, int64_t width, int64_t ratio, bool overlap);

void compressed_attention(float* out, const float* q, const float* sinks, const int32_t* positions,
                          const float* table, int64_t rotary, const void* window_cache,
                          Element element, const int32_t* page_table, int64_t table_stride,
                          const int32_t* rows, const int32_t* query_starts,
                          const int32_t* context_lens, int64_t requests, int64_t page_size,
                          int64_t window, int64_t heads, int64_t head_dim, float scale,
                          float cache_scale, const void* entry_cache, const int32_t* entry_table,
                          int64_t entry_table_stride, int64_t entry_page_size, int64_t ratio,
                          const int32_t* selected, int64_t top_k);

// One input of the `norm_rope` op. `weight` may be null.
void norm_rope(float* out, const float* x, int64_t stride, const float* weight, bool normed,
               float eps, const int32_t* positions, int64_t ratio, const float* table,
               int64_t rotary, int64_t tokens, int64_t heads, int64_t width);

// `streams` and `mixing` may be null, and so may `following` if there are no `rounds`.
void mix_streams(float* out, float* mixed, float* following, const float* x, const float* streams,
                 const float* mixing, const float* projection, const float* scale,
                 const float* base, const float* norm, int64_t tokens, int64_t count, int64_t width,
                 int64_t rounds, float eps, float norm_eps);

// The recurrent ops of core/attention/recurrent.py, which explains the slots. The convolution's
// state is [slot][kernel_size - 1][channels]. The other two states are
// [slot][head][value_dim / STATE_BLOCK, rounded up][key_dim][STATE_BLOCK].
constexpr int STATE_BLOCK = 32;

void causal_conv(float* out, float* states, const int32_t* initial_slots, const int32_t* slots,
                 const int32_t* query_starts, int64_t requests, const float* x, int64_t stride,
                 const float* weight, const float* bias, int64_t channels, int64_t kernel_size);

void gated_delta_rule(float* out, float* states, const int32_t* initial_slots, const int32_t* slots,
                      const int32_t* query_starts, int64_t requests, const float* q, int64_t q_stride,
                      const float* k, int64_t k_stride, const float* v, int64_t v_stride,
                      const float* a, int64_t a_stride, const float* b, int64_t b_stride,
                      const float* decay_rate, const float* dt_bias, int64_t key_heads,
                      int64_t value_heads, int64_t key_dim, int64_t value_dim);

void ssm_scan(float* out, float* states, const int32_t* initial_slots, const int32_t* slots,
              const int32_t* query_starts, int64_t requests, const float* x, int64_t x_stride,
              const float* b, int64_t b_stride, const float* c, int64_t c_stride, const float* dt,
              int64_t dt_stride, const float* decay_rate, const float* dt_bias, const float* skip,
              int64_t groups, int64_t heads, int64_t state_dim, int64_t head_dim);

void gated_rms_norm(float* out, const float* x, int64_t stride, const float* gate,
                    int64_t gate_stride, const float* weight, float eps, bool gate_first,
                    int64_t tokens, int64_t groups, int64_t width);

// The remaining kernels take the arguments of their ops, which document them.
void advance(int32_t* token_ids, int32_t* positions, int32_t* slots, const int32_t* page_table,
             int64_t table_stride, const int32_t* rows, const int32_t* query_starts,
             int32_t* context_lens, int64_t requests, int64_t page_size, const int32_t* tokens,
             int64_t tokens_stride, int32_t* computed, int64_t null_row, int64_t last_position);

void paged_slots(int32_t* slots, const int32_t* page_table, int64_t table_stride, const int32_t* rows,
                 const int32_t* query_starts, int32_t* context_lens, int64_t requests,
                 const int32_t* lengths, int64_t page_size, int64_t ratio);

void state_slots(int32_t* slots, int32_t* initial_slots, const int32_t* page_table,
                 int64_t table_stride, const int32_t* rows, const int32_t* query_starts,
                 int64_t requests, const int32_t* lengths, bool verifying, int64_t page_size,
                 int64_t working);

void route(int32_t* ids, float* weights, const float* logits, const float* bias,
           const int32_t* table, const int32_t* token_ids, int64_t tokens, int64_t experts,
           int64_t top_k, Scoring scoring, int64_t groups, int64_t top_groups, int64_t group_best,
           float norm, float scale);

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

enum class Processor {
  bias_logits, mask_logits, ban_sequences, penalize_repeats, limit_thinking, exclude_top_choices
};

void process_logits(Processor processor, float* logits, int64_t vocabulary, int64_t samples,
                    const int32_t* indices, const int32_t* rows, const int32_t* prompt_lens,
                    const int32_t* starts, const int32_t* ends, const int32_t* arguments,
                    const int32_t* positions, const int32_t* history, int64_t history_stride,
                    const int64_t* seeds);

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
  each(repack_integers) each(int8_linear)                                           \
  each(norm) each(rope) each(activation) each(write_cache) each(attention)          \
  each(write_rows) each(latent_attention) each(select_tokens) each(advance)         \
  each(route) each(dispatch) each(combine) each(lookup) each(penalize) each(sample) \
  each(logprobs) each(causal_conv) each(gated_delta_rule) each(ssm_scan)            \
  each(gated_rms_norm) each(swiglu) each(gated_mul) each(soft_cap)                  \
  each(compress) each(compressed_attention) each(norm_rope) each(mix_streams)       \
  each(select_blocks) each(sum_squares) each(norm_by_sums)                          \
  each(paged_slots) each(state_slots) each(process_logits)                          \
  each(add_or_multiply) each(gather) each(gather_rows) each(scatter)
