// Linear layers, experts and embeddings in fp32, on weights that stay packed in memory.
#include "integers.h"
#include "threads.h"
#include "tile.h"

namespace core {
namespace {

// Sized so that the activations of one pass of one task stay in the L2 cache.
constexpr int64_t DEPTH = 768;                 // inputs per pass
constexpr int64_t BLOCK_ROWS = 8 * TILE_ROWS;  // rows per task

// How many inputs are staged at once, so that they stay in the L1 cache.
template <class Reader>
constexpr int64_t STAGE = (12 << 10) / PANEL / sizeof(typename Reader::Stage);

// Cuts `inputs` into the fewest equal parts of at most `most`. Returns their length, in whole chunks.
int64_t even_part(int64_t inputs, int64_t most) {
  return round_up(ceil_div(inputs, ceil_div(inputs, most)), CHUNK);
}

// A division of `total` items into `parts` ranges, whose lengths differ by at most one.
struct Split {
  int64_t parts, quotient, remainder;
  Split(int64_t total = 0, int64_t parts = 1)
      : parts(parts), quotient(total / parts), remainder(total % parts) {}
  int64_t begin(int64_t part) const { return part * quotient + std::min(part, remainder); }
  int64_t size(int64_t part) const { return quotient + (part < remainder); }
};

// One matrix product of a grouped GEMM: some rows times one matrix of a stack.
struct Product {
  float* out;
  int64_t out_stride;
  const float* x;
  int64_t x_stride, rows, matrix;

  const int32_t* order = nullptr;     // the input that each column multiplies, if they are permuted
  Split tiles{}, blocks{}, groups{};  // rows into tiles, tiles into blocks, panels into groups
  float* tiled = nullptr;
  int64_t first_tile = 0, first_task = 0;
};

// Copies the rows of tile t into the layout of `Tile::x`.
void pack_activations(const Product& product, int64_t t, int64_t inputs) {
  int64_t first = product.tiles.begin(t), height = product.tiles.size(t);
  int64_t padded = round_up(inputs, CHUNK);
  for (int64_t r = 0; r < height; r++) {
    const float* row = product.x + (first + r) * product.x_stride;
    for (int64_t k = 0; k < padded; k += LANES)
      store(product.tiled + first * padded + (k / CHUNK * height + r) * CHUNK + k % CHUNK,
            load_inputs(row, product.order, k, inputs));
  }
}

// A grouped GEMM: it divides products into tasks for the threads, and tasks into tiles.
template <class Reader>
struct Gemm {
  Reader reader;
  Panels panels;
  const float* bias;  // [matrices][outputs], or null

  // A scale that spans the row is applied once, to the sum.
  const float* row_scales(int64_t panel) const {
    if (Reader::SCALED || !panels.scales) return nullptr;
    return reinterpret_cast<const float*>(panels.scales) + panel * PANEL;
  }

  Tile tile(const Product& product, int64_t t, int64_t local_panel, int64_t k, int64_t depth) const {
    int64_t row = product.tiles.begin(t), panel = product.matrix * panels.per_matrix() + local_panel;
    bool last = k + depth == panels.padded;
    return {.x = product.tiled + row * panels.padded + k * product.tiles.size(t),
            .weights = panels.at(panel, k), .panels = &panels,
            .panel = panel, .spacing = 1, .k = k, .depth = depth,
            .out = product.out + row * product.out_stride + local_panel * PANEL,
            .out_stride = product.out_stride, .columns = panels.outputs - local_panel * PANEL,
            .scales = last ? row_scales(panel) : nullptr,
            .bias = last && bias ? bias + product.matrix * panels.outputs + local_panel * PANEL
                                 : nullptr,
            .ahead = nullptr, .ahead_step = Reader::BYTES};
  }

  // The path for few rows, where each weight is used once. A group's panels are far apart, and each
  // is followed by a panel of the next group, so a thread reads a few long sequential streams.
  void stream(const Product& product, int64_t group) const {
    Tile whole = tile(product, 0, group, 0, panels.padded);
    whole.spacing = product.groups.parts;
    // When there is little arithmetic, a distant prefetch only disturbs the hardware prefetcher.
    whole.ahead = whole.weights + (8 * product.rows <= panels.bits ? 256 : 2048);
    multiply_shape(reader, product.rows, product.groups.size(group), whole);
  }

  // The path for many rows. A block's tiles share each slice of a panel, and prefetch the next one.
  void block(const Product& product, int64_t block, int64_t group) const {
    const int64_t inputs = panels.padded, base = product.matrix * panels.per_matrix();
    const int64_t pass = even_part(inputs, DEPTH);
    const int64_t most = Reader::STAGES ? even_part(pass, STAGE<Reader>) : pass;
    const int64_t first = product.groups.begin(group), last = product.groups.begin(group + 1) - 1;
    for (int64_t begin = 0; begin < inputs; begin += pass) {
      const int64_t end = std::min(inputs, begin + pass);
      for (int64_t local_panel = first; local_panel <= last; local_panel++)
        for (int64_t k = begin, depth; k < end; k += depth) {
          depth = std::min(most, end - k);
          const char* next = k + depth < end      ? panels.at(base + local_panel, k + depth)
                             : local_panel < last ? panels.at(base + local_panel + 1, begin)
                             : end < inputs       ? panels.at(base + first, end)
                                                  : panels.at(base + last + 1, 0);
          slice(product, block, local_panel, k, depth, next);
        }
    }
  }

  void slice(const Product& product, int64_t block, int64_t local_panel, int64_t k, int64_t depth,
             const char* next) const {
    using Stage = typename Reader::Stage;
    alignas(LINE) Stage staged[Reader::STAGES ? STAGE<Reader> * PANEL : 1];
    if constexpr (Reader::STAGES)
      stage_panel(staged, reader, panels, product.matrix * panels.per_matrix() + local_panel, k, depth);
    int64_t count = product.blocks.size(block), first = product.blocks.begin(block);
    int64_t step = ceil_div(Reader::BYTES * ReaderDefaults::STEP / Reader::STEP, count);
    for (int64_t i = 0; i < count; i++) {
      Tile part = tile(product, first + i, local_panel, k, depth);
      part.ahead = next + i * step * depth / ReaderDefaults::STEP, part.ahead_step = step;
      if constexpr (Reader::STAGES) {
        part.weights = reinterpret_cast<const char*>(staged);
        multiply_shape(Staged<Stage, Reader::SCALED>{}, product.tiles.size(first + i), 1, part);
      } else {
        multiply_shape(reader, product.tiles.size(first + i), 1, part);
      }
    }
  }

  void run(std::vector<Product>& products) const {
    thread_local Scratch scratch;
    const int64_t padded = panels.padded, count = panels.per_matrix();
    int64_t rows = 0, tiles = 0, tasks = 0;
    for (const Product& product : products) rows += product.rows;
    float* tiled = scratch.get<float>(rows * padded);
    for (Product& p : products) {
      int64_t parts = ceil_div(count, p.rows <= Reader::DIRECT_ROWS ? panels_for<Reader>(p.rows) : 8);
      if (std::ssize(products) < thread_count()) parts = round_up(parts, thread_count());
      p.tiles = {p.rows, ceil_div(p.rows, TILE_ROWS)};
      p.blocks = {p.tiles.parts, ceil_div(p.rows, BLOCK_ROWS)};
      p.groups = {count, std::min(count, parts)};
      p.tiled = tiled, p.first_tile = tiles, p.first_task = tasks;
      tiled += p.rows * padded, tiles += p.tiles.parts, tasks += p.blocks.parts * p.groups.parts;
    }
    auto owner = [&](int64_t index, int64_t Product::* first) -> const Product& {
      auto before = [&](const Product& product) { return product.*first <= index; };
      return std::partition_point(products.begin(), products.end(), before)[-1];
    };

    for_each_row(tiles, rows * padded / tiles / 2, [&](int64_t t) {
      const Product& product = owner(t, &Product::first_tile);
      pack_activations(product, t - product.first_tile, panels.inputs);
    });
    parallel_for(tasks, [&](int64_t task) {
      const Product& product = owner(task, &Product::first_task);
      int64_t index = task - product.first_task, parts = product.groups.parts;
      if constexpr (Reader::DIRECT_ROWS > 0)
        if (product.rows <= Reader::DIRECT_ROWS) return stream(product, index);
      block(product, index / parts, index % parts);
    });
  }
};

// Calls `body` with the reader and the panels of a repacked weight.
template <class Body>
void with_reader(const void* data, const void* scales, const WeightLayout* layout, Body body) {
  if (layout->element == Element::integers)  // its reader applies the scales
    return body(Dequantized{{}, {data, scales, layout}}, Panels(data, nullptr, layout));
  const Panels panels(data, scales, layout);
  with_float_reader(panels, [&](auto reader) { body(reader, panels); });
}

void multiply_all(std::vector<Product> products, const void* data, const void* scales,
                  const WeightLayout* layout, const float* bias) {
  std::erase_if(products, [](const Product& product) { return product.rows <= 0; });
  if (products.empty()) return;
  with_reader(data, scales, layout, [&]<class Reader>(Reader reader, const Panels& panels) {
    if constexpr (std::is_same_v<Reader, Dequantized>)
      for (Product& product : products) product.order = reader.integers.order(product.matrix);
    Gemm<Reader>{reader, panels, bias}.run(products);
  });
}

template <class Item>
void transpose(Item* packed, const Item* rows, bool paired, int64_t outputs, int64_t items) {
  parallel_for(ceil_div(outputs, PANEL), [&](int64_t panel) {
    const Item* from = rows + panel * PANEL * items;
    Item* to = packed + panel * PANEL * items;
    for (int64_t begin = 0; begin < items; begin += LINE)
      for (int column = 0; column < PANEL; column++) {
        int place = paired ? column % LANES * 2 + column / LANES : column;
        for (int64_t k = begin; k < std::min(items, begin + LINE); k++)
          to[k * PANEL + place] = panel * PANEL + column < outputs ? from[column * items + k] : 0;
      }
  });
}

}  // namespace

void repack(void* packed, const void* rows, int64_t item_bytes, bool paired, int64_t outputs,
            int64_t items) {
  auto as = [&]<class Item>(Item) {
    transpose(static_cast<Item*>(packed), static_cast<const Item*>(rows), paired, outputs, items);
  };
  item_bytes == 1 ? as(uint8_t{}) : item_bytes == 2 ? as(uint16_t{}) : as(uint32_t{});
}

void linear(float* out, const float* x, int64_t stride, const void* data, const void* scales,
            const WeightLayout* layout, const float* bias, int64_t rows) {
  multiply_all({{out, layout->outputs, x, stride, rows, 0}}, data, scales, layout, bias);
}

void grouped_linear(float* out, const float* x, int64_t stride, const int32_t* offsets,
                    const void* data, const void* scales, const WeightLayout* layout,
                    const float* bias, int64_t groups) {
  std::vector<Product> products;
  for (int64_t group = 0; group < groups; group++)
    products.push_back({out + offsets[group] * layout->outputs, layout->outputs,
                        x + offsets[group] * stride, stride, offsets[group + 1] - offsets[group],
                        group});
  multiply_all(std::move(products), data, scales, layout, bias);
}

void head_linear(float* out, const float* x, int64_t token_stride, int64_t head_stride,
                 const void* data, const void* scales, const WeightLayout* layout, int64_t tokens,
                 int64_t heads) {
  std::vector<Product> products;
  for (int64_t head = 0; head < heads; head++)
    products.push_back({out + head * layout->outputs, heads * layout->outputs,
                        x + head * head_stride, token_stride, tokens, head});
  multiply_all(std::move(products), data, scales, layout, nullptr);
}

void embedding(float* out, const int32_t* ids, const void* data, const void* scales,
               const WeightLayout* layout, int64_t rows) {
  const int64_t width = layout->inputs;
  with_reader(data, scales, layout, [&]<class Reader>(Reader reader, const Panels& panels) {
    for_each_row(rows, width * PANEL, [&](int64_t row) {
      float* to = out + row * width;
      if (ids[row] < 0 || ids[row] >= panels.outputs) return std::fill(to, to + width, NAN);
      int64_t panel = ids[row] / PANEL, side = ids[row] / LANES % 2, lane = ids[row] % LANES;
      alignas(LINE) typename Reader::Stage staged[CHUNK * PANEL];
      for (int64_t k = 0; k < width; k += CHUNK) {
        stage_panel(staged, reader, panels, panel, k, CHUNK);
        Vec scale = splat(1);
        if (panels.scales) scale = load_scales(panels.scales_at(panel, k), side, panels.byte_scales);
        for (int64_t i = 0; i < std::min<int64_t>(CHUNK, width - k); i++)
          to[k + i] = (load(staged + i * PANEL + side * LANES) * scale)[lane];
      }
    });
  });
}

}  // namespace core
