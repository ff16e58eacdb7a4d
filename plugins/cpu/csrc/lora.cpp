// LoRA updates. Rows are grouped by their adapter, so that a step reads each factor once.
//
// A task takes some rows through both factors of one section, so no thread waits between the two.
#include "lora.h"

#include "threads.h"

namespace core {
namespace {

constexpr int TILE_ROWS = 4;
constexpr int TILE_VECTORS = ACCUMULATORS >= 16 ? 4 : 2;
constexpr int64_t TASK_ROWS = 32;

// One row of the batch, and the index of its factors among all slots' matrices.
struct Row {
  int64_t matrix;
  const float* x;
  float* out;
};

// The factors of one section: a is [rank][inputs], and b is `rank` rows of `outputs` from `start`.
template <class T>
struct Factors {
  const T *a, *b;
  int64_t rank, inputs, start, outputs, b_stride;
};

template <class T>
CORE_INLINE Vec load_up_to(const T* from, int64_t count) {
  if (count >= LANES) return load(from);
  T padded[LANES] = {};
  std::copy_n(from, count, padded);
  return load(padded);
}

// low[row][first + i] = the row's input . a[first + i]. It fetches `next`, as much as it reads of a.
template <int ROWS, int RANKS, class T>
void shrink(float* low, const Row* rows, const Factors<T>& f, int64_t first, const T* next) {
  Vec sums[ROWS][RANKS] = {};
  const T* a = f.a + first * f.inputs;
  auto step = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Vec weights[RANKS];
    CORE_UNROLL for (int i = 0; i < RANKS; i++) {
      weights[i] = load_up_to(a + i * f.inputs + k, count);
      __builtin_prefetch(next + k * RANKS + i * LANES);
    }
    CORE_UNROLL for (int r = 0; r < ROWS; r++) {
      Vec x = load_up_to(rows[r].x + k, count);
      CORE_UNROLL for (int i = 0; i < RANKS; i++) sums[r][i] = fma(x, weights[i], sums[r][i]);
    }
  };
  int64_t k = 0;
  for (; k + LANES <= f.inputs; k += LANES) step(k, LANES);
  if (k < f.inputs) step(k, f.inputs - k);
  CORE_UNROLL for (int r = 0; r < ROWS; r++)
    CORE_UNROLL for (int i = 0; i < RANKS; i++) low[r * f.rank + first + i] = sum_lanes(sums[r][i]);
}

// Adds low times b to VECTORS vectors of each row's output, which have `count` values each.
template <int ROWS, int VECTORS, class T>
CORE_INLINE void expand(const float* low, const Row* rows, const Factors<T>& f, int64_t column,
                        int64_t count) {
  Vec sums[ROWS][VECTORS] = {};
  for (int64_t i = 0; i < f.rank; i++) {
    const T* b = f.b + i * f.b_stride + column;
    add_outer(sums, low + i, f.rank, [&](int c) __attribute__((always_inline)) {
      __builtin_prefetch(b + (2 * VECTORS + c) * LANES);
      return load_up_to(b + c * LANES, count);
    });
  }
  CORE_UNROLL for (int r = 0; r < ROWS; r++)
    CORE_UNROLL for (int c = 0; c < VECTORS; c++) {
      float* out = rows[r].out + f.start + column + c * LANES;
      store(out, load(out, count) + sums[r][c], count);
    }
}

template <int ROWS, class T>
void update(const Row* rows, const Factors<T>& f) {
  thread_local Scratch scratch;
  float* low = scratch.get<float>(ROWS * f.rank);
  for (int64_t i = 0; i < f.rank; i++)  // the first two tiles of b; `expand` fetches the others
    for (int c = 0; c < 2 * TILE_VECTORS; c++) __builtin_prefetch(f.b + i * f.b_stride + c * LANES);

  int64_t i = 0, column = 0;
  for (; i + TILE_VECTORS <= f.rank; i += TILE_VECTORS) {
    int64_t next = i + TILE_VECTORS < f.rank ? i + TILE_VECTORS : i;
    shrink<ROWS, TILE_VECTORS>(low, rows, f, i, f.a + next * f.inputs);
  }
  for (; i < f.rank; i++) shrink<ROWS, 1>(low, rows, f, i, f.a);
  for (; column + TILE_VECTORS * LANES <= f.outputs; column += TILE_VECTORS * LANES)
    expand<ROWS, TILE_VECTORS>(low, rows, f, column, LANES);
  for (; column < f.outputs; column += LANES)
    expand<ROWS, 1>(low, rows, f, column, f.outputs - column);
}

template <class T>
void update_rows(const Row* rows, int64_t count, const Factors<T>& f) {
  for (; count >= TILE_ROWS; rows += TILE_ROWS, count -= TILE_ROWS) update<TILE_ROWS>(rows, f);
  if (count == 3) update<3>(rows, f);
  if (count == 2) update<2>(rows, f);
  if (count == 1) update<1>(rows, f);
}

}  // namespace

void lora(float* out, int64_t out_token, int64_t out_row, const float* x, int64_t x_token,
          int64_t x_row, const void* a, const void* b, Element element, const int32_t* ranks,
          const int32_t* bounds, int64_t matrices, int64_t sections, int64_t max_rank,
          int64_t inputs, const int32_t* slots, const int32_t* ids, const int32_t* places,
          int64_t tokens, int64_t width) {
  std::vector<Row> rows;
  for (int64_t token = 0; token < tokens; token++)
    for (int64_t j = 0; j < width && slots[token] >= 0; j++) {
      int64_t at = token * width + j, id = ids ? ids[at] : j, matrix = slots[token] * matrices + id;
      const int32_t* own = ranks + matrix * sections;
      if (id >= matrices || !*std::max_element(own, own + sections)) continue;
      int64_t place = places ? places[at] : at, t = place / width, row = place % width;
      rows.push_back({matrix, x + t * x_token + row * x_row, out + t * out_token + row * out_row});
    }
  std::ranges::sort(rows, {}, [](const Row& row) { return std::pair(row.matrix, row.out); });

  std::vector<int64_t> starts;  // of the runs of rows that make a task
  for (int64_t i = 0; i < std::ssize(rows); i++)
    if (!i || rows[i].matrix != rows[i - 1].matrix || i - starts.back() == TASK_ROWS)
      starts.push_back(i);
  starts.push_back(rows.size());

  with_element(element, [&]<class T>(T) {
    if constexpr (sizeof(T) > 1)
      parallel_for((std::ssize(starts) - 1) * sections, [&](int64_t task) {
        int64_t run = task / sections, section = task % sections, outputs = bounds[sections];
        int64_t matrix = rows[starts[run]].matrix, index = matrix * sections + section;
        Factors<T> factors{static_cast<const T*>(a) + index * max_rank * inputs,
                           static_cast<const T*>(b) + matrix * max_rank * outputs + bounds[section],
                           ranks[index], inputs, bounds[section],
                           bounds[section + 1] - bounds[section], outputs};
        if (factors.rank) update_rows(&rows[starts[run]], starts[run + 1] - starts[run], factors);
      });
  });
}

}  // namespace core
