// Hyper-connections: mixing the residual streams around a sublayer. See core/ops/streams.py.
#include "kernels.h"
#include "threads.h"

namespace core {
namespace {

float sigmoid_of(float x) { return 1 / (1 + std::exp(-x)); }

// The dot products of x with ROWS consecutive rows of a matrix.
template <int ROWS>
void dots(float* out, const float* x, const float* matrix, int64_t width) {
  Vec sums[ROWS] = {};
  for (int64_t d = 0, left = width; left > 0; d += LANES, left -= LANES) {
    Vec values = load(x + d, left);
    CORE_UNROLL for (int r = 0; r < ROWS; r++)
      sums[r] = fma(values, load(matrix + r * width + d, left), sums[r]);
  }
  for (int r = 0; r < ROWS; r++) out[r] = sum_lanes(sums[r]);
}

float inverse_rms(const float* x, int64_t width, float eps) {
  float squares;
  dots<1>(&squares, x, x, width);
  return 1 / std::sqrt(squares / width + eps);
}

// out = first * x + the sum of weights[j * step] * streams[j]. Either x or the streams may be null.
void weighted_sum(float* out, const float* x, float first, const float* streams,
                  const float* weights, int64_t step, int64_t count, int64_t width) {
  for (int64_t d = 0, left = width; left > 0; d += LANES, left -= LANES) {
    Vec sum = x ? load(x + d, left) * first : Vec{};
    for (int64_t j = 0; streams && j < count; j++)
      sum = fma(splat(weights[j * step]), load(streams + j * width + d, left), sum);
    store(out + d, sum, left);
  }
}

// Divides each row of a square matrix, or each column, by its sum plus eps.
void normalize(float* matrix, int64_t size, bool rows, float eps) {
  const int64_t between = rows ? size : 1, along = rows ? 1 : size;
  for (int64_t line = 0; line < size; line++) {
    float *values = matrix + line * between, sum = 0;
    for (int64_t i = 0; i < size; i++) sum += values[i * along];
    for (int64_t i = 0; i < size; i++) values[i * along] /= sum + eps;
  }
}

void sinkhorn(float* matrix, const float* logits, int64_t size, int64_t rounds, float eps) {
  for (int64_t row = 0; row < size * size; row += size) {
    float largest = *std::max_element(logits + row, logits + row + size);
    for (int64_t i = row; i < row + size; i++) matrix[i] = std::exp(logits[i] - largest);
  }
  normalize(matrix, size, true, 0);
  for (int64_t i = 0; i < size * size; i++) matrix[i] += eps;
  for (int64_t round = 0; round < rounds; round++) {
    if (round) normalize(matrix, size, true, eps);
    normalize(matrix, size, false, eps);
  }
}

}  // namespace

void mix_streams(float* out, float* mixed, float* following, const float* x, const float* streams,
                 const float* mixing, const float* projection, const float* scale,
                 const float* base, const float* norm, int64_t tokens, int64_t count, int64_t width,
                 int64_t rounds, float eps, float norm_eps) {
  constexpr int ROWS = 4;  // of the projection, which share each load of the streams
  const int64_t flat = count * width, mixing_size = (1 + count) * count;
  const int64_t outputs = count + (rounds ? mixing_size : 0);
  for_each_row(tokens, outputs * flat, [&](int64_t token) {
    const float* old = streams ? streams + token * flat : nullptr;
    const float *sublayer = x + token * width, one = 1;
    float *own = mixed + token * flat, *to = out + token * width;
    for (int64_t i = 0; i < count; i++) {
      const float* column = mixing ? mixing + token * mixing_size + i : nullptr;
      float* stream = own + i * width;
      if (column) weighted_sum(stream, sublayer, *column, old, column + count, count, count, width);
      else weighted_sum(stream, sublayer, 1, old ? old + i * width : nullptr, &one, 0, 1, width);
    }

    thread_local Scratch scratch;
    float *logits = scratch.get<float>(outputs), inverse = inverse_rms(own, flat, norm_eps);
    int64_t row = 0;
    for (; row + ROWS <= outputs; row += ROWS)
      dots<ROWS>(logits + row, own, projection + row * flat, flat);
    for (; row < outputs; row++) dots<1>(logits + row, own, projection + row * flat, flat);
    for (int64_t i = 0; i < outputs; i++) logits[i] = logits[i] * inverse * scale[i] + base[i];

    for (int64_t i = 0; i < count; i++) logits[i] = sigmoid_of(logits[i]) + eps;
    weighted_sum(to, nullptr, 0, own, logits, 1, count, width);
    inverse = inverse_rms(to, width, norm_eps);
    for (int64_t d = 0, left = width; left > 0; d += LANES, left -= LANES)
      store(to + d, load(to + d, left) * inverse * load(norm + d, left), left);

    if (!rounds) return;
    float* next = following + token * mixing_size;
    for (int64_t i = 0; i < count; i++) next[i] = 2 * sigmoid_of(logits[count + i]);
    sinkhorn(next + count, logits + 2 * count, count, rounds, eps);
  });
}

}  // namespace core
