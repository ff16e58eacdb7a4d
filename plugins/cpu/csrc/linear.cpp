// Linear layers and embeddings on weights that stay at their stored precision.
//
// An output is one chain of multiply-adds over the inputs in order, in every tile shape.
#include <type_traits>

#include "kernels.h"
#include "threads.h"

namespace core {
namespace {

constexpr int TILE_ROWS = ACCUMULATORS / 2;
constexpr int CHUNK = 16;          // a tile's activations are laid out [inputs / CHUNK][row][CHUNK]
constexpr int64_t DEPTH = 768;     // inputs per pass, and
constexpr int64_t BLOCK_ROWS = 96; // rows per task: their activations stay in the L2 cache
constexpr int64_t LINE = 64;

// A few rows leave registers for several panels, and several streams read memory faster than one.
constexpr int panels_for(int rows) { return std::min(4, TILE_ROWS / rows); }

// Where a panel keeps `column`. bf16 columns c and c + LANES share 32 bits, so that a shift and a
// mask widen them.
template <class W>
constexpr int place(int column) {
  return std::is_same_v<W, BFloat> ? column % LANES * 2 + column / LANES : column;
}

template <class W>
CORE_INLINE void load_panel(const W* from, Vec& left, Vec& right) {
  if constexpr (std::is_same_v<W, BFloat>) {
    Bits pairs = load_as<Bits>(from);
    left = Vec(pairs << 16), right = Vec(pairs & 0xffff0000);
  } else {
    left = load(from), right = load(from + LANES);
  }
}

template <class W>
struct Tile {
  const float* x;
  const W* weights;
  int64_t panel_stride, depth;
  const float* start;  // what the sums begin from: the bias, an earlier pass, or null for zero
  int64_t start_stride;
  float* out;
  int64_t out_stride, columns;
  const char* ahead;  // weights to prefetch for later tiles, `ahead_step` bytes per input
  int64_t ahead_step;
};

template <class W, int ROWS, int PANELS>
void multiply(const Tile<W>& tile) {
  Vec sums[ROWS][2 * PANELS];
  CORE_UNROLL for (int r = 0; r < ROWS; r++)
    CORE_UNROLL for (int c = 0; c < 2 * PANELS; c++)
      sums[r][c] = !tile.start ? Vec{}
                               : load(tile.start + r * tile.start_stride + c * LANES,
                                      tile.columns - c * LANES);

  const W* weights = tile.weights;
  const char* ahead = tile.ahead;
  const int64_t stride = tile.panel_stride, step = tile.ahead_step;
  for (int64_t k = 0; k < tile.depth; k += CHUNK) {
    const float* x = tile.x + k * ROWS;
    const float* end = x + std::min<int64_t>(CHUNK, tile.depth - k);
    for (; x < end; x++, weights += PANEL, ahead += step) {
      CORE_UNROLL for (int p = 0; p < PANELS; p++) {
        CORE_UNROLL for (size_t line = 0; line < PANEL * sizeof(W); line += LINE)
          __builtin_prefetch(ahead + p * stride * sizeof(W) + line, 0, 2);
        Vec left, right;
        load_panel(weights + p * stride, left, right);
        CORE_UNROLL for (int r = 0; r < ROWS; r++) {
          Vec input = splat(x[r * CHUNK]);
          sums[r][2 * p] = fma(input, left, sums[r][2 * p]);
          sums[r][2 * p + 1] = fma(input, right, sums[r][2 * p + 1]);
        }
      }
    }
  }

  CORE_UNROLL for (int r = 0; r < ROWS; r++)
    CORE_UNROLL for (int c = 0; c < 2 * PANELS; c++)
      store(tile.out + r * tile.out_stride + c * LANES, sums[r][c], tile.columns - c * LANES);
}

template <class W, int ROWS = 1, int PANELS = 1>
CORE_INLINE void multiply_shape(int rows, int panels, const Tile<W>& tile) {
  if constexpr (ROWS < TILE_ROWS && PANELS == 1)
    if (rows > ROWS) return multiply_shape<W, ROWS + 1, 1>(rows, panels, tile);
  if constexpr (PANELS < panels_for(ROWS))
    if (panels > PANELS) return multiply_shape<W, ROWS, PANELS + 1>(rows, panels, tile);
  multiply<W, ROWS, PANELS>(tile);
}

// `total` things dealt into `parts` runs whose lengths differ by one at most.
struct Split {
  int64_t total, parts;
  int64_t begin(int64_t part) const { return total * part / parts; }
  int64_t size(int64_t part) const { return begin(part + 1) - begin(part); }
};

Split split_panels(int64_t outputs, int64_t most) {
  int64_t panels = ceil_div(outputs, PANEL);
  return {panels, std::min(panels, round_up(ceil_div(panels, most), thread_count()))};
}

template <class W>
struct Product {
  float* out;
  const float* x;  // tiled
  const W* weights;
  const float* bias;
  int64_t rows, outputs, inputs;

  Tile<W> tile(int64_t row, int64_t height, int64_t panel, int64_t k, int64_t depth) const {
    float* corner = out + row * outputs + panel * PANEL;
    const float* first = bias ? bias + panel * PANEL : nullptr;
    return {.x = x + row * round_up(inputs, CHUNK) + k * height,
            .weights = at(panel, k), .panel_stride = inputs * PANEL, .depth = depth,
            .start = k ? corner : first, .start_stride = k ? outputs : 0,
            .out = corner, .out_stride = outputs, .columns = outputs - panel * PANEL,
            .ahead = nullptr, .ahead_step = PANEL * sizeof(W)};
  }

  const W* at(int64_t panel, int64_t k) const { return weights + (panel * inputs + k) * PANEL; }

  // All rows fit one tile: each weight is used once, and memory sets the pace.
  void stream() const {
    Split groups = split_panels(outputs, panels_for(rows));
    parallel_for(groups.parts, [&](int64_t group) {
      Tile<W> whole = tile(0, rows, groups.begin(group), 0, inputs);
      whole.ahead = reinterpret_cast<const char*>(whole.weights) + 2048;
      multiply_shape(rows, groups.size(group), whole);
    });
  }

  // Several tiles share each stretch of a panel, and between them prefetch the next stretch.
  void block(Split tiles) const {
    Split blocks{tiles.parts, ceil_div(rows, BLOCK_ROWS)};
    Split groups = split_panels(outputs, 8);
    int64_t depth = round_up(ceil_div(inputs, ceil_div(inputs, DEPTH)), CHUNK);
    parallel_for(blocks.parts * groups.parts, [&](int64_t task) {
      int64_t block = task / groups.parts, group = task % groups.parts;
      int64_t first = groups.begin(group), last = groups.begin(group + 1) - 1;
      int64_t step = ceil_div(PANEL * sizeof(W), blocks.size(block));
      for (int64_t k = 0; k < inputs; k += depth)
        for (int64_t panel = first; panel <= last; panel++) {
          const W* next = panel < last ? at(panel + 1, k)
                          : k + depth < inputs ? at(first, k + depth) : at(last + 1, 0);
          for (int64_t i = 0; i < blocks.size(block); i++) {
            int64_t t = blocks.begin(block) + i;
            Tile<W> part = tile(tiles.begin(t), tiles.size(t), panel, k, std::min(depth, inputs - k));
            part.ahead = reinterpret_cast<const char*>(next) + i * step * depth;
            part.ahead_step = step;
            multiply_shape(tiles.size(t), 1, part);
          }
        }
    });
  }
};

const float* tile_activations(const float* x, int64_t stride, Split tiles, int64_t inputs) {
  thread_local Scratch scratch;
  int64_t padded = round_up(inputs, CHUNK);
  float* tiled = scratch.take<float>(tiles.total * padded);
  for_each_row(tiles.parts, inputs * TILE_ROWS / 2, [&](int64_t t) {
    int64_t first = tiles.begin(t), height = tiles.size(t);
    for (int64_t r = 0; r < height; r++)
      for (int64_t k = 0; k < padded; k += LANES)
        store(tiled + first * padded + (k / CHUNK * height + r) * CHUNK + k % CHUNK,
              load(x + (first + r) * stride + k, inputs - k));
  });
  return tiled;
}

}  // namespace

void repack(void* packed, const void* weight, Element element, int64_t outputs, int64_t inputs) {
  with_element(element, [&]<class W>(W) {
    parallel_for(ceil_div(outputs, PANEL), [&](int64_t panel) {
      const W* from = static_cast<const W*>(weight) + panel * PANEL * inputs;
      W* to = static_cast<W*>(packed) + panel * PANEL * inputs;
      for (int64_t begin = 0; begin < inputs; begin += LINE)
        for (int column = 0; column < PANEL; column++)
          for (int64_t k = begin; k < std::min(inputs, begin + LINE); k++)
            to[k * PANEL + place<W>(column)] =
                panel * PANEL + column < outputs ? from[column * inputs + k] : W{};
    });
  });
}

void linear(float* out, const float* x, int64_t stride, const void* packed, Element element,
            const float* bias, int64_t rows, int64_t outputs, int64_t inputs) {
  if (!rows) return;
  Split tiles{rows, ceil_div(rows, TILE_ROWS)};
  const float* tiled = tile_activations(x, stride, tiles, inputs);
  with_element(element, [&]<class W>(W) {
    Product<W> product{out, tiled, static_cast<const W*>(packed), bias, rows, outputs, inputs};
    tiles.parts == 1 ? product.stream() : product.block(tiles);
  });
}

void embedding(float* out, const int32_t* ids, const void* packed, Element element, int64_t rows,
               int64_t vocabulary, int64_t width) {
  with_element(element, [&]<class W>(W) {
    for_each_row(rows, width, [&](int64_t row) {
      float* to = out + row * width;
      int64_t id = ids[row];
      if (id < 0 || id >= vocabulary) return std::fill(to, to + width, NAN);
      const W* from = static_cast<const W*>(packed) + id / PANEL * PANEL * width;
      for (int64_t k = 0; k < width; k++) to[k] = widen(from[k * PANEL + place<W>(id % PANEL)]);
    });
  });
}

}  // namespace core
