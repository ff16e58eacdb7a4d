// The thread pool, and per-thread scratch memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace core {

// Starts the workers. The caller of `parallel_for` counts as one thread. Later calls do nothing.
void start_threads(int count);
int thread_count();

void run_tasks(int64_t tasks, void (*run)(void* body, int64_t task), void* body);

// Calls body(0) ... body(tasks - 1) and returns when all are done. Neighbouring tasks tend to run
// on one thread, in order, so a task may prefetch for the next.
template <class Body>
void parallel_for(int64_t tasks, Body body) {
  run_tasks(tasks, [](void* erased, int64_t task) { (*static_cast<Body*>(erased))(task); }, &body);
}

// Calls body(row) for each row of `width` elements, in groups large enough to be worth a task.
template <class Body>
void for_each_row(int64_t rows, int64_t width, Body body) {
  int64_t group = std::max<int64_t>(1, 8192 / std::max<int64_t>(1, width));
  parallel_for((rows + group - 1) / group, [&](int64_t task) {
    for (int64_t row = task * group; row < std::min(rows, (task + 1) * group); row++) body(row);
  });
}

// A cache-line-aligned buffer that only grows. Declare it `thread_local`.
class Scratch {
 public:
  template <class T>
  T* get(int64_t count) {
    size_t needed = count * sizeof(T) / sizeof(Line) + 1;
    if (lines_.size() < needed) lines_ = std::vector<Line>(needed);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    unsigned char bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace core
