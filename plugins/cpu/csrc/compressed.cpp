// Attention over a window and a compressed cache, and the pooling that makes that cache's entries.
#include "kernels.h"
#include "latent.h"

namespace core {
namespace {

// Rotates the adjacent pairs of x [rotary] in place, by a row of the rope table times `direction`.
void rotate_pairs(float* x, const float* angles, int64_t rotary, float direction) {
  for (int64_t i = 0; i < rotary / 2; i++) {
    const float cos = angles[i], sin = angles[rotary / 2 + i] * direction;
    const float a = x[2 * i], b = x[2 * i + 1];
    x[2 * i] = a * cos - b * sin, x[2 * i + 1] = b * cos + a * sin;
  }
}

// An online softmax for each lane. It is empty where its denominator is 0.
struct Pool {
  Vec largest{}, denominator{}, total{};

  void absorb(Vec values, Vec logits) {
    Vec before = denominator > 0 ? largest : logits;
    largest = max(before, logits);
    Vec kept = exp_negative(before - largest), weight = exp_negative(logits - largest);
    denominator = denominator * kept + weight;
    total = total * kept + values * weight;
  }
};

// Some heads of one token. The window's segments come first, and then the entries'.
struct CompressedTile {
  HeadTile window, entries;
  int rows, segments;
};

// Each cache is attended as latents with no rope part would be.
template <class T>
struct CompressedProblem {
  LatentProblem<T> window, entries;
  const float* sinks;
  float value_scale;

  int64_t value_dim() const { return window.value_dim(); }
  float* output(const CompressedTile& tile, int r) const { return window.output(tile.window, r); }
  const float* queries(const CompressedTile& tile) const { return window.queries(tile.window); }

  void add_sinks(const CompressedTile& tile, SoftmaxState state) const {
    std::copy_n(sinks + tile.window.first_head, tile.rows, state.max_score);
    std::fill_n(state.denominator, tile.rows, 1.f);
  }

  void attend(const CompressedTile& tile, const float* queries, int segment,
              SoftmaxState result) const {
    const bool recent = segment < tile.window.segments;
    (recent ? window : entries)
        .attend(recent ? tile.window : tile.entries, queries,
                recent ? segment : segment - tile.window.segments, result);
  }
};

}  // namespace

void norm_rope(float* out, const float* x, int64_t stride, const float* weight, bool normed,
               float eps, const int32_t* positions, int64_t ratio, const float* table,
               int64_t rotary, int64_t tokens, int64_t heads, int64_t width) {
  for_each_row(tokens * heads, width, [&](int64_t row) {
    const float* from = x + row / heads * stride + row % heads * width;
    float* to = out + row * width;
    Vec squares{};
    for (int64_t d = 0; normed && d < width; d += LANES)
      squares = fma(load(from + d, width - d), load(from + d, width - d), squares);
    const float scale = normed ? 1 / std::sqrt(sum_lanes(squares) / width + eps) : 1;
    for (int64_t d = 0, left = width; left > 0; d += LANES, left -= LANES) {
      Vec value = load(from + d, left) * scale;
      store(to + d, weight ? value * load(weight + d, left) : value, left);
    }
    const int64_t position = positions[row / heads] / ratio * ratio;
    rotate_pairs(to + width - rotary, table + position * rotary, rotary, 1);
  });
}

void compress(float* out, float* states, const int32_t* initial_slots, const int32_t* slots,
              const int32_t* query_starts, const int32_t* positions, int64_t requests,
              const float* values, int64_t values_stride, const float* logits,
              int64_t logits_stride, const float* bias, int64_t width, int64_t ratio, bool overlap) {
  const int64_t sides = 1 + overlap, vectors = ceil_div(width, LANES);
  const int64_t work = 8 * LANES * ceil_div(query_starts[requests], requests);
  for_each_row(requests * vectors, work, [&](int64_t task) {
    const int64_t request = task / vectors, column = task % vectors * LANES, left = width - column;
    auto state = [&](int64_t slot, int64_t side, int field) {
      return states + ((slot * 3 + field) * sides + side) * width + column;
    };
    Pool pools[2];  // the last of the `sides` is for the current group's own entry
    for (int64_t side = 0, slot = initial_slots[request]; side < sides; side++)
      pools[side] = {load(state(slot, side, 0), left), load(state(slot, side, 1), left),
                     load(state(slot, side, 2), left)};

    for (int64_t token = query_starts[request]; token < query_starts[request + 1]; token++) {
      const int64_t place = positions[token] % ratio;
      for (int64_t side = 0, at = column; side < sides; side++, at += width)
        pools[side].absorb(load(values + token * values_stride + at, left),
                           load(logits + token * logits_stride + at, left) +
                               load(bias + place * sides * width + at, left));
      Vec entry{};
      if (place == ratio - 1) {
        entry = pools[overlap].total / pools[overlap].denominator;
        pools[1] = pools[0], pools[0] = Pool{};
      }
      store(out + token * width + column, entry, left);
      for (int64_t side = 0, slot = slots[token]; slot && side < sides; side++) {
        store(state(slot, side, 0), pools[side].largest, left);
        store(state(slot, side, 1), pools[side].denominator, left);
        store(state(slot, side, 2), pools[side].total, left);
      }
    }
  });
}

void compressed_attention(float* out, const float* q, const float* sinks, const int32_t* positions,
                          const float* table, int64_t rotary, const void* window_cache,
                          Element element, const int32_t* page_table, int64_t table_stride,
                          const int32_t* rows, const int32_t* query_starts,
                          const int32_t* context_lens, int64_t requests, int64_t page_size,
                          int64_t window, int64_t heads, int64_t head_dim, float scale,
                          float cache_scale, const void* entry_cache, const int32_t* entry_table,
                          int64_t entry_table_stride, int64_t entry_page_size, int64_t ratio,
                          const int32_t* selected, int64_t top_k) {
  std::vector<CompressedTile> tiles;
  for (Query recent :
       queries_of(page_table, table_stride, rows, query_starts, context_lens, requests, page_size)) {
    Query older{nullptr, entry_page_size, recent.token, 0};
    if (entry_cache) {
      older.pages = entry_table + (recent.pages - page_table) / table_stride * entry_table_stride;
      older.visible = (positions[recent.token] + 1) / ratio;
      if (selected) older.visible = std::min<int64_t>(older.visible, top_k);
    }
    const int start = std::max<int64_t>(0, recent.visible - window);
    recent.visible -= start;
    const int near = ceil_div(recent.visible, SEGMENT), far = ceil_div(older.visible, SEGMENT);
    for (int head = 0; head < heads; head += LANES) {
      const int count = std::min<int>(LANES, heads - head);
      const HeadTile in_window{recent, head, count, near, start}, in_entries{older, head, count, far};
      tiles.push_back({in_window, in_entries, count, near + far});
    }
  }
  with_element(element, [&]<class T>(T) {
    const float value_scale = cache_scale * LOAD_SCALE<T>;
    auto over = [&](const void* cache, const int32_t* listed) {
      return LatentProblem<T>{out, q, nullptr, static_cast<const T*>(cache), nullptr, listed, top_k,
                              heads, head_dim, 0, scale * value_scale, 0, value_scale};
    };
    CompressedProblem<T> problem{over(window_cache, nullptr), over(entry_cache, selected), sinks,
                                 value_scale};
    attend_tiles(problem, tiles, head_dim);
  });
  for_each_row(query_starts[requests] * heads, 4 * rotary, [&](int64_t row) {
    const float* angles = table + positions[row / heads] * rotary;
    rotate_pairs(out + (row + 1) * head_dim - rotary, angles, rotary, -1);
  });
}

}  // namespace core
