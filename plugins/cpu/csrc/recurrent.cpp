// Recurrent layers: the causal convolution, the gated delta rule and Mamba-2's scan.
//
// Prefill and decode run the same token-by-token recurrence, and the state is fp32 both between
// tokens and in the cache. So a result has the same bits however a request is cut into steps.
#include <array>

#include "kernels.h"
#include "threads.h"

namespace core {
namespace {

constexpr int VECTORS = STATE_BLOCK / LANES;
constexpr int64_t CONV_CHANNELS = 512;  // per task

// The requests of a step: their tokens, and the slots that their states come from and go to.
struct Requests {
  const int32_t *initial_slots, *slots, *query_starts;
  int64_t count;

  int64_t tokens() const { return query_starts[count]; }
};

// One row of STATE_BLOCK columns, in registers.
struct Columns {
  Vec vectors[VECTORS] = {};

  static CORE_INLINE Columns read(const float* from, int64_t count) {
    Columns columns;
    CORE_UNROLL for (int c = 0; c < VECTORS; c++)
      columns[c] = load(from + c * LANES, count - c * LANES);
    return columns;
  }
  CORE_INLINE void write(float* to, int64_t count) const {
    CORE_UNROLL for (int c = 0; c < VECTORS; c++)
      store(to + c * LANES, vectors[c], count - c * LANES);
  }
  CORE_INLINE Vec& operator[](int c) { return vectors[c]; }
};

// The states [key_dim][value_dim] of all slots and heads. Their columns evolve independently, so
// each block of STATE_BLOCK columns is a task, and stays in the L1 cache from token to token.
struct States {
  float* data;
  int64_t heads, key_dim, value_dim;

  int64_t blocks() const { return ceil_div(value_dim, STATE_BLOCK); }
  int64_t block_size() const { return key_dim * STATE_BLOCK; }
};

// One task: a block of columns of one head's state, over the tokens [begin, end) of one request.
struct StateBlock {
  int64_t begin, end, head, column, width;
  const float* current;  // the state before the next token
  const int32_t* slots;
  float *first_slot, *scratch;
  int64_t slot_stride, key_dim;

  // Returns S'k.
  CORE_INLINE Columns project(const float* k) const {
    Columns sums;
    for (int64_t i = 0; i < key_dim; i++)
      CORE_UNROLL for (int c = 0; c < VECTORS; c++)
        sums[c] = fma(splat(k[i]), load(current + i * STATE_BLOCK + c * LANES), sums[c]);
    return sums;
  }

  // Sets S = decay S + k v', in the token's slot if it has one. In the same pass over S, it returns
  // S'q for each of the `queries`, with the same bits as `project` would.
  template <size_t COUNT>
  CORE_INLINE std::array<Columns, COUNT> update(int64_t token, float decay, const float* k, Columns v,
                                                std::array<const float*, COUNT> queries) {
    const float* from = current;
    float* to = slots[token] ? first_slot + slots[token] * slot_stride : scratch;
    current = to;
    std::array<Columns, COUNT> sums;
    for (int64_t i = 0, rows = key_dim; i < rows; i++, from += STATE_BLOCK, to += STATE_BLOCK) {
      Vec key = splat(k[i]), query[COUNT];
      CORE_UNROLL for (size_t n = 0; n < COUNT; n++) query[n] = splat(queries[n][i]);
      CORE_UNROLL for (int c = 0; c < VECTORS; c++) {
        Vec state = fma(key, v[c], load(from + c * LANES) * decay);
        store(to + c * LANES, state);
        CORE_UNROLL for (size_t n = 0; n < COUNT; n++) sums[n][c] = fma(query[n], state, sums[n][c]);
      }
    }
    return sums;
  }
};

template <class Body>
void for_each_block(const Requests& requests, const States& states, Body body) {
  const int64_t blocks = states.blocks(), per_slot = states.heads * blocks, size = states.block_size();
  parallel_for(requests.count * per_slot, [&](int64_t task) {
    thread_local Scratch scratch;
    const int64_t request = task / per_slot, block = task % per_slot;
    const int64_t begin = requests.query_starts[request], end = requests.query_starts[request + 1];
    if (begin == end) return;
    const int64_t column = block % blocks * STATE_BLOCK;
    float* first_slot = states.data + block * size;
    body(StateBlock{.begin = begin, .end = end, .head = block / blocks,
                    .column = column, .width = states.value_dim - column,
                    .current = first_slot + requests.initial_slots[request] * per_slot * size,
                    .slots = requests.slots, .first_slot = first_slot,
                    .scratch = scratch.get<float>(size),
                    .slot_stride = per_slot * size, .key_dim = states.key_dim});
  });
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

void l2_normalise(float* to, const float* from, int64_t width, float scale) {
  Vec squares{};
  for (int64_t i = 0; i < width; i += LANES) {
    Vec value = load(from + i, width - i);
    squares = fma(value, value, squares);
  }
  scale /= std::sqrt(sum_lanes(squares) + 1e-6f);
  for (int64_t i = 0; i < width; i += LANES)
    store(to + i, load(from + i, width - i) * scale, width - i);
}

// The scalars of one token and head: the state's decay, and the weight of the token's update.
struct Gates {
  float decay, weight;
};

// Evaluates gates(token, head) once, for all of a head's blocks. Returns them as [head][token].
template <class Body>
const Gates* compute_gates(int64_t tokens, int64_t heads, Body gates) {
  thread_local Scratch scratch;
  Gates* all = scratch.get<Gates>(heads * tokens);
  for_each_row(heads, 32 * tokens, [&](int64_t head) {
    for (int64_t token = 0; token < tokens; token++) all[head * tokens + token] = gates(token, head);
  });
  return all;
}

}  // namespace

void causal_conv(float* out, float* states, const int32_t* initial_slots, const int32_t* slots,
                 const int32_t* query_starts, int64_t requests, const float* x, int64_t stride,
                 const float* weight, const float* bias, int64_t channels, int64_t kernel_size) {
  const int64_t history = kernel_size - 1, blocks = ceil_div(channels, CONV_CHANNELS);
  parallel_for(requests * blocks, [&](int64_t task) {
    const int64_t request = task / blocks, first = task % blocks * CONV_CHANNELS;
    const int64_t width = std::min(CONV_CHANNELS, channels - first);
    auto state_row = [&](int64_t slot, int64_t i) {
      return states + (slot * history + i) * channels + first;
    };

    // The inputs that a token sees, oldest first. The initial state is copied, because a token may
    // store to its slot while later tokens still need it.
    thread_local Scratch copy_scratch, window_scratch;
    float* initial = copy_scratch.get<float>(history * width);
    const float** window = window_scratch.get<const float*>(kernel_size);
    for (int64_t i = 0; i < history; i++) {
      std::copy_n(state_row(initial_slots[request], i), width, initial + i * width);
      window[i] = initial + i * width;
    }

    for (int64_t token = query_starts[request]; token < query_starts[request + 1]; token++) {
      window[history] = x + token * stride + first;
      for (int64_t c = 0, left = width; left > 0; c += LANES, left -= LANES) {
        Vec sum = bias ? load(bias + first + c, left) : Vec{};
        for (int64_t i = 0; i < kernel_size; i++)
          sum = fma(load(weight + i * channels + first + c, left), load(window[i] + c, left), sum);
        store(out + token * channels + first + c, silu(sum), left);
      }
      std::copy(window + 1, window + kernel_size, window);
      for (int64_t i = 0; slots[token] && i < history; i++)
        std::copy_n(window[i], width, state_row(slots[token], i));
    }
  });
}

void gated_delta_rule(float* out, float* states, const int32_t* initial_slots, const int32_t* slots,
                      const int32_t* query_starts, int64_t requests, const float* q, int64_t q_stride,
                      const float* k, int64_t k_stride, const float* v, int64_t v_stride,
                      const float* a, int64_t a_stride, const float* b, int64_t b_stride,
                      const float* decay_rate, const float* dt_bias, int64_t key_heads,
                      int64_t value_heads, int64_t key_dim, int64_t value_dim) {
  const Requests step{initial_slots, slots, query_starts, requests};
  const int64_t tokens = step.tokens(), group = value_heads / key_heads;

  thread_local Scratch scratch;
  float* queries = scratch.get<float>(2 * key_heads * tokens * key_dim);  // [head][token][key_dim]
  float* keys = queries + key_heads * tokens * key_dim;
  for_each_row(key_heads * tokens, 2 * key_dim, [&](int64_t row) {
    const int64_t column = row / tokens * key_dim, token = row % tokens;
    const float scale = 1 / std::sqrt(float(key_dim));
    l2_normalise(queries + row * key_dim, q + token * q_stride + column, key_dim, scale);
    l2_normalise(keys + row * key_dim, k + token * k_stride + column, key_dim, 1);
  });
  const Gates* gates = compute_gates(tokens, value_heads, [&](int64_t token, int64_t head) {
    return Gates{std::exp(decay_rate[head] * softplus(a[token * a_stride + head] + dt_bias[head])),
                 1 / (1 + std::exp(-b[token * b_stride + head]))};
  });

  for_each_block(step, {states, value_heads, key_dim, value_dim}, [&](StateBlock block) {
    const int64_t column = block.head * value_dim + block.column;
    int64_t row = (block.head / group * tokens + block.begin) * key_dim;
    Columns recalled = block.project(keys + row);  // S'k, before the decay
    for (int64_t token = block.begin; token < block.end; token++, row += key_dim) {
      const auto [decay, beta] = gates[block.head * tokens + token];
      Columns delta = Columns::read(v + token * v_stride + column, block.width), output;
      CORE_UNROLL for (int c = 0; c < VECTORS; c++) delta[c] = (delta[c] - recalled[c] * decay) * beta;
      if (token + 1 < block.end) {  // the pass that updates S also finds the next token's S'k
        const float* next_key = keys + row + key_dim;
        auto sums = block.update<2>(token, decay, keys + row, delta, {queries + row, next_key});
        output = sums[0], recalled = sums[1];
      } else {
        output = block.update<1>(token, decay, keys + row, delta, {queries + row})[0];
      }
      output.write(out + token * value_heads * value_dim + column, block.width);
    }
  });
}

void ssm_scan(float* out, float* states, const int32_t* initial_slots, const int32_t* slots,
              const int32_t* query_starts, int64_t requests, const float* x, int64_t x_stride,
              const float* b, int64_t b_stride, const float* c, int64_t c_stride, const float* dt,
              int64_t dt_stride, const float* decay_rate, const float* dt_bias, const float* skip,
              int64_t groups, int64_t heads, int64_t state_dim, int64_t head_dim) {
  const Requests step{initial_slots, slots, query_starts, requests};
  const int64_t tokens = step.tokens();
  const Gates* gates = compute_gates(tokens, heads, [&](int64_t token, int64_t head) {
    float step_size = softplus(dt[token * dt_stride + head] + dt_bias[head]);
    return Gates{std::exp(decay_rate[head] * step_size), step_size};
  });

  for_each_block(step, {states, heads, state_dim, head_dim}, [&](StateBlock block) {
    const int64_t column = block.head * head_dim + block.column;
    const int64_t group_column = block.head / (heads / groups) * state_dim;
    for (int64_t token = block.begin; token < block.end; token++) {
      const auto [decay, step_size] = gates[block.head * tokens + token];
      Columns input = Columns::read(x + token * x_stride + column, block.width), scaled;
      CORE_UNROLL for (int i = 0; i < VECTORS; i++) scaled[i] = input[i] * step_size;
      Columns output = block.update<1>(token, decay, b + token * b_stride + group_column, scaled,
                                       {c + token * c_stride + group_column})[0];
      CORE_UNROLL for (int i = 0; i < VECTORS; i++)
        output[i] = fma(splat(skip[block.head]), input[i], output[i]);
      output.write(out + token * heads * head_dim + column, block.width);
    }
  });
}

}  // namespace core
