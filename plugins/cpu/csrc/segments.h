// Softmax attention over a context that is cut into segments at fixed places.
//
// A query's softmax is computed within each segment and the segments are merged in order, so its
// result depends neither on which queries share its tile nor on which threads ran its segments.
#pragma once

#include "simd.h"
#include "threads.h"

namespace core {

constexpr int SEGMENT = 256;

// Softmax-weighted values of up to 16 queries over part of the context, not yet divided by `total`.
struct Partial {
  static constexpr int MOST_ROWS = 16;
  float *peak, *total, *sums;  // [rows], [rows], [rows][value_dim]

  static int64_t floats(int64_t value_dim) { return MOST_ROWS * (2 + value_dim); }
  explicit Partial(float* memory)
      : peak(memory), total(memory + MOST_ROWS), sums(memory + 2 * MOST_ROWS) {}

  void clear(int rows, int64_t value_dim) const {
    std::fill(peak, peak + rows, -INFINITY);
    std::fill(total, total + rows, 0.f);
    std::fill(sums, sums + rows * value_dim, 0.f);
  }

  void absorb(Partial next, int rows, int64_t value_dim) const {
    for (int r = 0; r < rows; r++) {
      if (next.total[r] == 0) continue;  // the row sees nothing of that segment
      float top = std::max(peak[r], next.peak[r]);
      float fade = std::exp(std::min(peak[r], next.peak[r]) - top);
      float mine = peak[r] < top ? fade : 1, theirs = peak[r] < top ? 1 : fade;
      peak[r] = top;
      total[r] = total[r] * mine + next.total[r] * theirs;
      for (int64_t i = r * value_dim; i < (r + 1) * value_dim; i += LANES)
        store(sums + i, load(sums + i) * mine + load(next.sums + i) * theirs);
    }
  }
};

// Computes every tile, each of which has `rows` and `segments`. The problem provides
//   queries(tile), which lays them out for attend(tile, queries, segment, partial), and
//   output(tile, row), where `width` of the value_dim() sums go, times `value_scale`.
template <class Problem, class Tile>
void attend_tiles(const Problem& problem, const std::vector<Tile>& tiles, int64_t width) {
  const int64_t value_dim = problem.value_dim(), size = Partial::floats(value_dim);
  auto finish = [&](const Tile& tile, auto partial) {
    thread_local Scratch scratch;
    Partial merged(scratch.take<float>(size));
    merged.clear(tile.rows, value_dim);
    for (int s = 0; s < tile.segments; s++) merged.absorb(partial(s), tile.rows, value_dim);
    for (int r = 0; r < tile.rows; r++) {
      float *to = problem.output(tile, r), factor = problem.value_scale / merged.total[r];
      for (int64_t d = 0; d < width; d += LANES)
        store(to + d, load(merged.sums + r * value_dim + d) * factor, width - d);
    }
  };

  int segments = 0;
  for (const Tile& tile : tiles) segments = std::max(segments, tile.segments);
  if (segments <= 1 || std::ssize(tiles) >= 4 * thread_count())
    return parallel_for(tiles.size(), [&](int64_t i) {
      thread_local Scratch scratch;
      Partial partial(scratch.take<float>(size));
      const float* queries = problem.queries(tiles[i]);
      finish(tiles[i], [&](int s) { return problem.attend(tiles[i], queries, s, partial), partial; });
    });

  // Too few tiles to occupy every thread, as when one request decodes: a task per segment.
  thread_local Scratch scratch;
  float* partials = scratch.take<float>(tiles.size() * segments * size);
  parallel_for(tiles.size() * segments, [&](int64_t task) {
    const Tile& tile = tiles[task / segments];
    if (task % segments < tile.segments)
      problem.attend(tile, problem.queries(tile), task % segments, Partial(partials + task * size));
  });
  for_each_row(tiles.size(), segments * size / 4, [&](int64_t i) {
    finish(tiles[i], [&](int s) { return Partial(partials + (i * segments + s) * size); });
  });
}

}  // namespace core
