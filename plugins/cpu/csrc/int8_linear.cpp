// Linear layers and experts on integer units: int8 inputs times integer weights.
//
// Each CHUNK of a row is rounded with a scale of its own. A group of 16 or 32 inputs is summed
// exactly, in integers; those sums are then scaled and added in order, in fp32. No step looks at
// another row, so a row's bits do not depend on its batch.
#include "dot.h"
#include "threads.h"

namespace core {
namespace {

constexpr int BLOCK_ROWS = 64;  // the most rows of a task
constexpr int64_t BLOCK_INPUTS = 256
                                 << 10;  // and the most inputs, so that they stay in the L2 cache

// GROUP rounded inputs of one row.
template <int GROUP>
struct Inputs {
  int8_t codes[GROUP];
  int32_t start;  // -zero times the sum of the codes, from which a dot product starts
  float scale;
  float sum;  // of the rounded inputs, which the weights' offset multiplies
};

// Some rows, and the matrix of the stack that they multiply.
struct Block {
  float* out;
  const float* x;
  int64_t rows, matrix;
  int64_t first_row = 0;  // how many rows the earlier blocks have
};

// Rounds one chunk of a row. Its groups go to `to`, `stride` apart.
template <int GROUP>
CORE_INLINE void round_chunk(Inputs<GROUP>* to, int64_t stride, const float* x, int zero) {
  Ints largest{};  // compared as integers, so that a NaN wins and reaches the result
  CORE_UNROLL for (int i = 0; i < CHUNK; i += LANES) {
    Ints size = load_as<Ints>(x + i) & 0x7fffffff;
    largest = size > largest ? size : largest;
  }
  const float peak = reduce(Vec(largest), [](Vec a, Vec b) { return Ints(a) > Ints(b) ? a : b; });
  const float scale = peak * (1.f / 127), inverse = peak > 1e-30f ? 127 / peak : 0;
  for (int first = 0; first < CHUNK; first += GROUP, to += stride) {
    Vec sums{};
    CORE_UNROLL for (int i = 0; i < GROUP; i += LANES) {
      constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
      Vec shifted = load(x + first + i) * inverse + ROUNDER;
      store_low_bytes(to->codes + i, Ints(shifted));
      sums += shifted - ROUNDER;
    }
    const float sum = sum_lanes(sums);
    to->start = sum == sum ? -zero * int32_t(sum) : 0, to->scale = scale, to->sum = sum * scale;
  }
}

// Rounds inputs [begin, end) of a block's rows into `to`, which is [group][row].
template <int GROUP>
void round_inputs(Inputs<GROUP>* to, const Block& block, int64_t stride,
                  const IntegerPanels& panels, int zero, int64_t begin, int64_t end) {
  const int32_t* order = panels.order(block.matrix);
  for (int64_t r = 0; r < block.rows; r++)
    for (int64_t k = begin; k < end; k += CHUNK) {
      const float *row = block.x + r * stride, *chunk = row + k;
      float gathered[CHUNK];
      if (order || k + CHUNK > panels.inputs) [[unlikely]] {
        CORE_ROLLED for (int i = 0; i < CHUNK; i += LANES)
          store(gathered + i, load_inputs(row, order, k + i, panels.inputs));
        chunk = gathered;
      }
      round_chunk(to + k / GROUP * block.rows + r, block.rows, chunk, zero);
    }
}

// Prefetches as many bytes as a group has. Skipping each second line would halve a Zen 3's speed.
template <int BYTES>
CORE_INLINE void prefetch_ahead(const char* weights) {
  CORE_UNROLL for (int line = 0; line < BYTES; line += LINE)
    __builtin_prefetch(weights + 8192 + line, 0, 2);
}

// The same for a single row, which waits for memory. Memory serves four streams faster than one, so
// while one WINDOW of the weights is read, the four quarters of the next are fetched side by side.
// A thread fetches past the end of its part, which costs too much unless the matrix is large.
constexpr int64_t WINDOW = 64 << 10;

template <int BYTES>
CORE_INLINE void prefetch_in_streams(const char* weights) {
  CORE_UNROLL for (int done = 0; done < BYTES; done += 4 * LINE) {
    const int64_t within = uintptr_t(weights + done) % WINDOW;
    const char* first = weights + done - within + WINDOW + within / 4;
    CORE_UNROLL for (int quarter = 0; quarter < 4; quarter++)
      __builtin_prefetch(first + quarter * (WINDOW / 4), 0, 2);
  }
}

// The microkernel, which adds one slice of one panel to the sums of every row. A group's weights
// are decoded into registers once, and then the rows pass by. The sums of a SINGLE row stay in
// registers too.
template <class Dot, class Codes, int GROUP, bool SINGLE>
void multiply_slice(Vec (*__restrict all_sums)[2], const Inputs<GROUP>* __restrict x, int64_t rows,
                    const char* __restrict weights, const PanelScales& slice, int64_t groups,
                    bool large) {
  constexpr int STEPS = GROUP / 4, BYTES = GROUP / UNIT * Codes::BYTES;
  constexpr uint32_t SIGN_FLIP = 0x01010101u * Dot::template SHIFT<Codes>;
  // How many sides of a group fit in registers. A single row uses each vector as it is decoded.
  constexpr int SIDES = SINGLE || ACCUMULATORS >= 16 ? 2 : 1;
  const bool has_offsets = slice.has_offsets();
  Vec single[2] = {all_sums[0][0], all_sums[0][1]};
  for (int64_t g = 0; g < groups; g++, weights += BYTES, x += rows) {
    SINGLE && large ? prefetch_in_streams<BYTES>(weights) : prefetch_ahead<BYTES>(weights);
    CORE_UNROLL for (int first = 0; first < 2; first += SIDES) {
      Bits codes[STEPS][SIDES];
      CORE_UNROLL for (int step = 0; step < STEPS; step++) {
        const char* unit = weights + step / 4 * Codes::BYTES;
        CORE_UNROLL for (int side = 0; side < SIDES; side++)
          codes[step][side] = Codes::get(unit, step % 4 * 2 + first + side) ^ SIGN_FLIP;
      }
      CORE_ROLLED for (int64_t r = 0; r < (SINGLE ? 1 : rows); r++) {
        Ints dots[SIDES];
        CORE_UNROLL for (int side = 0; side < SIDES; side++) dots[side] = x[r].start + Ints{};
        Dot::template add<Codes>(dots, codes, x[r].codes);
        CORE_UNROLL for (int side = first; side < first + SIDES; side++) {
          Vec& total = SINGLE ? single[side] : all_sums[r][side];
          Vec sum = has_offsets ? fma(slice.offsets[g][side], splat(x[r].sum), total) : total;
          total = fma(to_floats(dots[side - first]), slice.scales[g][side] * x[r].scale, sum);
        }
      }
    }
  }
  if (SINGLE) all_sums[0][0] = single[0], all_sums[0][1] = single[1];
}

// A grouped GEMM whose integer sums span GROUP inputs.
template <int GROUP>
struct Int8Gemm {
  const IntegerPanels& panels;
  const float* bias;  // [matrices][outputs], or null
  decltype(&multiply_slice<WideningDot, E2m1, GROUP, true>) for_one = nullptr, for_many = nullptr;
  int zero = 0;

  template <class Dot>
  void use() {
    panels.with_codes([&]<class Codes>(Codes) {
      for_one = multiply_slice<Dot, Codes, GROUP, true>;
      for_many = multiply_slice<Dot, Codes, GROUP, false>;
      zero = panels.zero - Dot::template SHIFT<Codes>;
    });
  }

  void multiply_panel(const Block& block, const Inputs<GROUP>* x, int64_t local_panel) const {
    const int64_t panel = block.matrix * panels.per_matrix() + local_panel,
                  inputs = round_up(panels.inputs, CHUNK);
    const int64_t column = local_panel * PANEL, left = panels.outputs - column;
    Vec sums[BLOCK_ROWS][2];
    for (int side = 0; side < 2; side++) {
      Vec first = bias ? load(bias + block.matrix * panels.outputs + column + side * LANES,
                              left - side * LANES)
                       : Vec{};
      for (int64_t r = 0; r < block.rows; r++) sums[r][side] = first;
    }
    const auto microkernel = block.rows == 1 ? for_one : for_many;
    const bool large = panels.per_matrix() * panels.panel_bytes >= 8 * WINDOW * thread_count();
    PanelScales slice(panels, panel, 0);
    for (int64_t k = 0; k < inputs; k += SLICE) {
      const int64_t depth = std::min<int64_t>(SLICE, inputs - k);
      slice.next(depth, GROUP);
      microkernel(sums, x + k / GROUP * block.rows, block.rows, panels.at(panel, k), slice,
                  depth / GROUP, large);
    }
    for (int64_t r = 0; r < block.rows; r++)
      for (int side = 0; side < 2; side++)
        store(block.out + r * panels.outputs + column + side * LANES, sums[r][side],
              left - side * LANES);
  }

  void run(const std::vector<Block>& blocks, int64_t stride, bool native_dot) {
    native_dot ? use<NativeDot>() : use<WideningDot>();
    thread_local Scratch scratch;
    const int64_t inputs = round_up(panels.inputs, CHUNK), groups = inputs / GROUP,
                  count = std::ssize(blocks);
    const int64_t rows = blocks.back().first_row + blocks.back().rows;
    Inputs<GROUP>* rounded = scratch.get<Inputs<GROUP>>(rows * groups);

    const int64_t span = round_up(ceil_div(8192 * count, rows), CHUNK),
                  spans = ceil_div(inputs, span);
    parallel_for(count * spans, [&](int64_t task) {
      const Block& block = blocks[task / spans];
      const int64_t begin = task % spans * span;
      round_inputs(rounded + block.first_row * groups, block, stride, panels, zero, begin,
                   std::min(inputs, begin + span));
    });

    // A thread's tasks are consecutive, so it reads the weights as one long stream.
    const int64_t run = std::max<int64_t>(1, (4 << 10) * count / rows / inputs),
                  runs = ceil_div(panels.per_matrix(), run);
    parallel_for(count * runs, [&](int64_t task) {
      const Block& block = blocks[task / runs];
      for (int64_t first = task % runs * run, p = first;
           p < std::min(first + run, panels.per_matrix()); p++)
        multiply_panel(block, rounded + block.first_row * groups, p);
    });
  }
};

}  // namespace

void int8_linear(float* out, const float* x, int64_t stride, const int32_t* offsets,
                 const void* data, const void* scales, const WeightLayout* layout,
                 const float* bias, int64_t count, bool native_dot) {
  const IntegerPanels panels(data, scales, layout);
  const int64_t most = std::clamp<int64_t>(BLOCK_INPUTS / panels.inputs, 16, BLOCK_ROWS);
  std::vector<Block> blocks;
  int64_t total = 0;
  for (int64_t matrix = 0; matrix < (offsets ? count : 1); matrix++) {
    int64_t row = offsets ? offsets[matrix] : 0, end = offsets ? offsets[matrix + 1] : count;
    for (int64_t parts = ceil_div(end - row, most); parts > 0; parts--) {
      const int64_t rows = (end - row) / parts;
      blocks.push_back({out + row * panels.outputs, x + row * stride, rows, matrix, total});
      row += rows, total += rows;
    }
  }
  if (blocks.empty()) return;
  if (panels.scales.group % CHUNK || panels.outer_scales.group % CHUNK)
    Int8Gemm<UNIT>{panels, bias}.run(blocks, stride, native_dot);
  else
    Int8Gemm<CHUNK>{panels, bias}.run(blocks, stride, native_dot);
}

}  // namespace core
