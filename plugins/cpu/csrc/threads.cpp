#include "threads.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace core {
namespace {

using namespace std::chrono_literals;

// An idle worker spins this long before it sleeps, which covers the Python between two steps.
constexpr auto SPIN_TIME = 1ms;

// One turn of a spin wait: a pause instruction at first, and later a yield to other threads.
void spin_wait(int attempt) {
  if (attempt > 256) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// One thread's range of tasks. The owner takes from the front and other threads steal from the
// back, so a sleeping or descheduled worker delays only a task that it has already started.
class alignas(64) TaskQueue {
 public:
  void assign(uint64_t begin, uint64_t end) {
    range_.store(begin << 32 | end, std::memory_order_release);
  }

  // Returns a task, or -1 if none is left.
  int64_t take(bool front) {
    for (uint64_t range = range_.load(); range >> 32 != uint32_t(range);)
      if (range_.compare_exchange_weak(range, front ? range + (1ull << 32) : range - 1))
        return front ? range >> 32 : uint32_t(range) - 1;
    return -1;
  }

 private:
  std::atomic<uint64_t> range_ = 0;
};

// A work-stealing pool that runs one job, a range of tasks, at a time.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) : queues_(threads) {
    for (int thread_id = 1; thread_id < threads; thread_id++)
      std::thread([this, thread_id] { work(thread_id); }).detach();
  }

  int size() const { return queues_.size(); }

  void run(int64_t tasks, void (*function)(void*, int64_t), void* body) {
    std::lock_guard one_job_at_a_time(mutex_);
    function_ = function;
    body_ = body;
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int i = 0; i < size(); i++) queues_[i].assign(tasks * i / size(), tasks * (i + 1) / size());
    job_++;
    if (sleepers_) job_.notify_all();
    drain(0);
    for (int attempt = 0; unfinished_; attempt++) spin_wait(attempt);
  }

 private:
  // `function_` and `body_` are read only while holding a task, so `run` cannot be replacing them.
  void drain(int thread_id) {
    int64_t done = 0;
    for (int i = 0; i < size(); i++)
      for (int64_t task; (task = queues_[(thread_id + i) % size()].take(i == 0)) >= 0; done++)
        function_(body_, task);
    if (done) unfinished_ -= done;
  }

  void work(int thread_id) {
    for (uint32_t seen = 0;;) {
      auto deadline = std::chrono::steady_clock::now() + SPIN_TIME;
      for (int attempt = 1; job_ == seen; attempt++) {
        spin_wait(attempt);
        if (attempt % 64 || std::chrono::steady_clock::now() < deadline) continue;
        sleepers_++;
        job_.wait(seen);
        sleepers_--;
      }
      seen = job_;
      drain(thread_id);
    }
  }

  std::vector<TaskQueue> queues_;
  std::mutex mutex_;
  void (*function_)(void*, int64_t) = nullptr;
  void* body_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<uint32_t> job_ = 0;
  std::atomic<int> sleepers_ = 0;
};

ThreadPool* pool = nullptr;  // never freed: its workers run until the process ends

}  // namespace

void start_threads(int count) {
  if (!pool) pool = new ThreadPool(count);
}

int thread_count() { return pool ? pool->size() : 1; }

void run_tasks(int64_t tasks, void (*run)(void*, int64_t), void* body) {
  if (tasks > 1 && thread_count() > 1) return pool->run(tasks, run, body);
  for (int64_t task = 0; task < tasks; task++) run(body, task);
}

}  // namespace core
