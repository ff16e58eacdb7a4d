// Softmax attention over a context that is cut into segments at fixed positions (split-KV).
//
// A query's softmax is computed within each segment and the segments are merged in order, so its
// result depends neither on which queries share its tile nor on which threads ran its segments.
#pragma once

#include "simd.h"
#include "threads.h"

namespace core {

constexpr int SEGMENT = 256;

// The online-softmax state of up to 16 queries over part of the context. `sums` holds the weighted
// values, not yet divided by `denominator`.
struct SoftmaxState {
  static constexpr int MAX_ROWS = 16;
  float *max_score, *denominator, *sums;  // [rows], [rows], [rows][value_dim]

  static int64_t floats(int64_t value_dim) { return MAX_ROWS * (2 + value_dim); }
  explicit SoftmaxState(float* memory)
      : max_score(memory), denominator(memory + MAX_ROWS), sums(memory + 2 * MAX_ROWS) {}

  void clear(int rows, int64_t value_dim) const {
    std::fill(max_score, max_score + rows, -INFINITY);
    std::fill(denominator, denominator + rows, 0.f);
    std::fill(sums, sums + rows * value_dim, 0.f);
  }

  void merge(SoftmaxState next, int rows, int64_t value_dim) const {
    for (int r = 0; r < rows; r++) {
      if (next.denominator[r] == 0) continue;  // the row sees nothing of that segment
      float top = std::max(max_score[r], next.max_score[r]);
      float rescale = std::exp(std::min(max_score[r], next.max_score[r]) - top);
      float old_scale = max_score[r] < top ? rescale : 1, new_scale = max_score[r] < top ? 1 : rescale;
      max_score[r] = top;
      denominator[r] = denominator[r] * old_scale + next.denominator[r] * new_scale;
      for (int64_t i = r * value_dim; i < (r + 1) * value_dim; i += LANES)
        store(sums + i, load(sums + i) * old_scale + load(next.sums + i) * new_scale);
    }
  }
};

// Computes attention for every tile of queries. A tile has `rows` and `segments`. The problem has
//   queries(tile), which lays the tile's queries out for `attend`;
//   attend(tile, queries, segment, state), which computes one segment;
//   output(tile, row), which receives the first `width` of value_dim() values, times `value_scale`;
//   and optionally add_sinks(tile, state), which changes the state that merging starts from.
template <class Problem, class Tile>
void attend_tiles(const Problem& problem, const std::vector<Tile>& tiles, int64_t width) {
  const int64_t value_dim = problem.value_dim(), size = SoftmaxState::floats(value_dim);
  auto finish = [&](const Tile& tile, auto partial) {
    thread_local Scratch scratch;
    SoftmaxState merged(scratch.get<float>(size));
    merged.clear(tile.rows, value_dim);
    if constexpr (requires { problem.add_sinks(tile, merged); }) problem.add_sinks(tile, merged);
    for (int s = 0; s < tile.segments; s++) merged.merge(partial(s), tile.rows, value_dim);
    for (int r = 0; r < tile.rows; r++) {
      float *to = problem.output(tile, r), factor = problem.value_scale / merged.denominator[r];
      for (int64_t d = 0; d < width; d += LANES)
        store(to + d, load(merged.sums + r * value_dim + d) * factor, width - d);
    }
  };

  int segments = 0;
  for (const Tile& tile : tiles) segments = std::max(segments, tile.segments);
  if (segments <= 1 || std::ssize(tiles) >= 4 * thread_count())
    return parallel_for(tiles.size(), [&](int64_t i) {
      thread_local Scratch scratch;
      SoftmaxState partial(scratch.get<float>(size));
      const float* queries = problem.queries(tiles[i]);
      finish(tiles[i], [&](int s) {
        problem.attend(tiles[i], queries, s, partial);
        return partial;
      });
    });

  // Too few tiles to occupy every thread, as when one request decodes: a task per segment.
  thread_local Scratch scratch;
  float* partials = scratch.get<float>(tiles.size() * segments * size);
  parallel_for(tiles.size() * segments, [&](int64_t task) {
    const Tile& tile = tiles[task / segments];
    if (task % segments < tile.segments)
      problem.attend(tile, problem.queries(tile), task % segments,
                     SoftmaxState(partials + task * size));
  });
  for_each_row(tiles.size(), segments * size / 4, [&](int64_t i) {
    finish(tiles[i], [&](int s) { return SoftmaxState(partials + (i * segments + s) * size); });
  });
}

}  // namespace core
