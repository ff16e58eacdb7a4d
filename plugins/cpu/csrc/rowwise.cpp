// Norms, rotary embeddings and activations: the kernels that map one row to one row.
#include "kernels.h"
#include "threads.h"

namespace core {
namespace {

CORE_INLINE Vec sigmoid(Vec x) {
  Vec small = exp_negative(x > 0 ? -x : x);
  return (x > 0 ? splat(1) : small) / (1 + small);
}

CORE_INLINE Vec activate(Activation kind, Vec x) {
  switch (kind) {
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gelu_tanh:  // (1 + tanh u) / 2 is sigmoid(2u)
      return x * sigmoid(1.59576912f * fma(0.044715f * x * x, x, x));
    case Activation::gelu:
      for (int i = 0; i < LANES; i++) x[i] *= 0.5f * std::erfc(-0.70710678f * x[i]);
      return x;
    case Activation::relu:
      break;
  }
  return max(Vec{}, x);
}

}  // namespace

void norm(float* out, float* total, const float* x, int64_t stride, const float* residual,
          const float* weights, const float* biases, int64_t weight_stride, float eps, bool centre,
          int64_t tokens, int64_t heads, int64_t width) {
  for_each_row(tokens * heads, width, [&](int64_t row) {
    const int64_t at = row * width, head = row % heads;
    const float* input = x + row / heads * stride + head * width;
    const float* weight = weights + head * weight_stride;
    const float* bias = biases ? biases + head * weight_stride : nullptr;
    if (residual) {
      for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES)
        store(total + at + i, load(input + i, left) + load(residual + at + i, left), left);
      input = total + at;
    }

    Vec sum{}, squares{};
    for (int64_t i = 0; centre && i < width; i += LANES) sum += load(input + i, width - i);
    float mean = sum_lanes(sum) / width;
    for (int64_t i = 0; i < width; i += LANES) {
      Vec deviation = load(input + i, width - i, mean) - mean;
      squares = fma(deviation, deviation, squares);
    }
    float scale = 1 / std::sqrt(sum_lanes(squares) / width + eps);
    for (int64_t i = 0; i < width; i += LANES) {
      Vec normed = (load(input + i, width - i) - mean) * scale * load(weight + i, width - i);
      store(out + at + i, bias ? normed + load(bias + i, width - i) : normed, width - i);
    }
  });
}

void rope(float* out, const float* x, int64_t token_stride, int64_t head_stride,
          const int32_t* positions, const float* table, bool interleaved, int64_t rows,
          int64_t heads, int64_t head_dim, int64_t rotary) {
  int64_t pairs = rotary / 2;
  for_each_row(rows, heads * head_dim, [&](int64_t row) {
    const float *cos = table + positions[row] * rotary, *sin = cos + pairs;
    for (int64_t head = 0; head < heads; head++) {
      const float* from = x + row * token_stride + head * head_stride;
      float* to = out + (row * heads + head) * head_dim;
      if (interleaved) {
        for (int64_t i = 0; i < pairs; i++) {
          to[2 * i] = from[2 * i] * cos[i] - from[2 * i + 1] * sin[i];
          to[2 * i + 1] = from[2 * i + 1] * cos[i] + from[2 * i] * sin[i];
        }
      } else {
        for (int64_t i = 0, left = pairs; left > 0; i += LANES, left -= LANES) {
          Vec a = load(from + i, left), b = load(from + pairs + i, left);
          Vec c = load(cos + i, left), s = load(sin + i, left);
          store(to + i, a * c - b * s, left);
          store(to + pairs + i, b * c + a * s, left);
        }
      }
      std::copy(from + rotary, from + head_dim, to + rotary);
    }
  });
}

void activation(float* out, const float* x, Activation kind, bool gated, int64_t rows,
                int64_t width) {
  for_each_row(rows, width, [&](int64_t row) {
    const float* from = x + row * width * (gated ? 2 : 1);
    for (int64_t i = 0; i < width; i += LANES) {
      Vec value = activate(kind, load(from + i, width - i));
      if (gated) value *= load(from + width + i, width - i);
      store(out + row * width + i, value, width - i);
    }
  });
}

}  // namespace core
