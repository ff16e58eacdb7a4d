// Norms, rotary embeddings and activations: the kernels that map one row to one row.
#include "kernels.h"
#include "threads.h"

namespace core {
namespace {

// Within 3e-7, by formula 7.1.26 of Abramowitz and Stegun for erfc.
CORE_INLINE Vec normal_cdf(Vec x) {
  const Vec z = 0.70710678f * (x > 0 ? x : -x), t = 1 / fma(splat(0.3275911f), z, splat(1));
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = fma(series, t, splat(term));
  const Vec tail = 0.5f * t * series * exp_negative(-z * z);
  return x > 0 ? 1 - tail : tail;
}

CORE_INLINE Vec activate(Activation kind, Vec x) {
  switch (kind) {
    case Activation::silu:
      return silu(x);
    case Activation::gelu_tanh:  // (1 + tanh u) / 2 is sigmoid(2u)
      return x * sigmoid(1.59576912f * fma(0.044715f * x * x, x, x));
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::relu:
      return max(Vec{}, x);
    case Activation::relu2:
      return max(Vec{}, x) * max(Vec{}, x);
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::identity:
      break;
  }
  return x;
}

// Fills out [rows][width] with value(row, column, columns left), a vector at a time. A long row,
// such as one of logits, is cut into pieces so that several threads share it.
template <class Value>
void map_rows(float* out, int64_t rows, int64_t width, Value value) {
  constexpr int64_t PIECE = 16384;
  const int64_t pieces = ceil_div(width, PIECE);
  for_each_row(rows * pieces, std::min(width, PIECE), [&](int64_t index) {
    const Value local = value;  // a copy, so that no store can alias what it captured
    const int64_t row = index / pieces, begin = index % pieces * PIECE;
    float* to = out + row * width;
    for (int64_t i = begin, end = std::min(width, begin + PIECE); i < end; i += LANES)
      store(to + i, local(row, i, end - i), end - i);
  });
}

}  // namespace

void norm(float* out, float* total, const float* x, int64_t stride, const float* residual,
          const float* weights, const float* biases, int64_t weight_stride, float eps,
          bool subtract_mean, int64_t tokens, int64_t heads, int64_t width) {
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
    for (int64_t i = 0; subtract_mean && i < width; i += LANES) sum += load(input + i, width - i);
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

void gated_rms_norm(float* out, const float* x, int64_t stride, const float* gate,
                    int64_t gate_stride, const float* weights, float eps, bool gate_first,
                    int64_t tokens, int64_t groups, int64_t width) {
  for_each_row(tokens * groups, 2 * width, [&](int64_t row) {
    const int64_t token = row / groups, column = row % groups * width;
    const float *input = x + token * stride + column, *gates = gate + token * gate_stride + column;
    float* to = out + row * width;
    Vec squares{};
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
      Vec value = load(input + i, left), gated = value * silu(load(gates + i, left));
      squares = gate_first ? fma(gated, gated, squares) : fma(value, value, squares);
      store(to + i, gated, left);
    }
    float scale = 1 / std::sqrt(sum_lanes(squares) / width + eps);
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES)
      store(to + i, load(to + i, left) * scale * load(weights + column + i, left), left);
  });
}

void sum_squares(float* sums, const float* x, int64_t stride, int64_t tokens, int64_t width) {
  for_each_row(tokens, width, [&](int64_t token) {
    Vec squares{};
    for (int64_t i = 0; i < width; i += LANES) {
      Vec value = load(x + token * stride + i, width - i);
      squares = fma(value, value, squares);
    }
    sums[2 * token] = sum_lanes(squares);
  });
}

void norm_by_sums(float* out, const float* x, int64_t stride, const float* sums, const float* weight,
                  float count, float eps, int64_t tokens, int64_t width) {
  for_each_row(tokens, width, [&](int64_t token) {
    const float factor = 1 / std::sqrt(sums[2 * token] / count + eps);
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES)
      store(out + token * width + i,
            load(x + token * stride + i, left) * factor * load(weight + i, left), left);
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
  map_rows(out, rows, width, [=](int64_t row, int64_t i, int64_t left) {
    const float* from = x + row * width * (gated ? 2 : 1) + i;
    Vec value = activate(kind, load(from, left));
    return gated ? value * load(from + width, left) : value;
  });
}

void swiglu(float* out, const float* x, float limit, float alpha, float offset, int64_t rows,
            int64_t width) {
  map_rows(out, rows, width, [=](int64_t row, int64_t i, int64_t left) {
    const float* from = x + 2 * row * width + i;
    Vec gate = min(splat(limit), load(from, left));
    Vec up = max(splat(-limit), min(splat(limit), load(from + width, left)));
    return gate * sigmoid(alpha * gate) * (up + offset);
  });
}

void gated_mul(float* out, const float* x, int64_t stride, const float* gate, int64_t gate_stride,
               bool broadcast, Activation kind, int64_t rows, int64_t width) {
  map_rows(out, rows, width, [=](int64_t row, int64_t i, int64_t left) {
    const float* gates = gate + row * gate_stride;
    Vec factor = activate(kind, broadcast ? splat(*gates) : load(gates + i, left));
    return load(x + row * stride + i, left) * factor;
  });
}

void soft_cap(float* out, const float* x, int64_t stride, float cap, int64_t rows, int64_t width) {
  map_rows(out, rows, width, [=](int64_t row, int64_t i, int64_t left) {
    return cap * tanh(load(x + row * stride + i, left) / cap);
  });
}

void add_or_multiply(float* out, const float* a, int64_t a_outer, int64_t a_middle, int64_t a_last,
                     const float* b, int64_t b_outer, int64_t b_middle, int64_t b_last,
                     bool multiply, int64_t outer, int64_t middle, int64_t width) {
  for_each_row(outer * middle, width, [=](int64_t row) {
    const float* a_row = a + row / middle * a_outer + row % middle * a_middle;
    const float* b_row = b + row / middle * b_outer + row % middle * b_middle;
    for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
      Vec x = a_last ? load(a_row + i, left) : splat(*a_row);
      Vec y = b_last ? load(b_row + i, left) : splat(*b_row);
      store(out + row * width + i, multiply ? x * y : x + y, left);
    }
  });
}

void gather(float* out, const float* x, int64_t stride, int64_t rows, int64_t width,
            const void* indices, bool wide, int64_t count) {
  for_each_row(rows, count, [=](int64_t row) {
    for (int64_t i = 0; i < count; i++) {
      int64_t at = wide ? static_cast<const int64_t*>(indices)[i]
                        : static_cast<const int32_t*>(indices)[i];
      if (at < 0) at += width;
      out[row * count + i] = at >= 0 && at < width ? x[row * stride + at] : NAN;
    }
  });
}

void gather_rows(char* out, const char* x, int64_t rows, int64_t bytes, const int32_t* indices,
                 int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    const int64_t row = indices[i];
    if (row >= 0 && row < rows) memcpy(out + i * bytes, x + row * bytes, bytes);
    else memset(out + i * bytes, 0xff, bytes);
  }
}

void scatter(int32_t* x, int64_t rows, int64_t columns, const int32_t* at_rows,
             const int32_t* at_columns, const int32_t* values, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    int64_t row = at_rows[i] + (at_rows[i] < 0 ? rows : 0);
    int64_t column = at_columns[i] + (at_columns[i] < 0 ? columns : 0);
    if (row >= 0 && row < rows && column >= 0 && column < columns)
      x[row * columns + column] = values[i];
  }
}

}  // namespace core
