#include "threads.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace core {
namespace {

using namespace std::chrono_literals;

// Long enough to bridge the Python between two steps; after it a worker sleeps.
constexpr auto SPIN_TIME = 1ms;

// Waits politely: first on the core, then giving it up to whoever else is runnable.
void relax(int attempt) {
  if (attempt > 256) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A thread's share of the tasks. Its owner takes from the front and others steal from the back,
// so a worker that is asleep or descheduled delays nothing it has not begun.
class alignas(64) Share {
 public:
  void assign(uint64_t begin, uint64_t end) {
    span_.store(begin << 32 | end, std::memory_order_release);
  }

  // Returns a task, or -1 if none is left.
  int64_t take(bool front) {
    for (uint64_t span = span_.load(); span >> 32 != uint32_t(span);)
      if (span_.compare_exchange_weak(span, front ? span + (1ull << 32) : span - 1))
        return front ? span >> 32 : uint32_t(span) - 1;
    return -1;
  }

 private:
  std::atomic<uint64_t> span_ = 0;
};

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int me = 1; me < threads; me++) std::thread([this, me] { work(me); }).detach();
  }

  int size() const { return shares_.size(); }

  void run(int64_t tasks, void (*function)(void*, int64_t), void* body) {
    std::lock_guard one_job_at_a_time(mutex_);
    function_ = function;
    body_ = body;
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int i = 0; i < size(); i++) shares_[i].assign(tasks * i / size(), tasks * (i + 1) / size());
    job_++;
    if (sleepers_) job_.notify_all();
    drain(0);
    for (int attempt = 0; unfinished_; attempt++) relax(attempt);
  }

 private:
  // The job is read only while holding one of its tasks, when it cannot be replaced.
  void drain(int me) {
    int64_t done = 0;
    for (int i = 0; i < size(); i++)
      for (int64_t task; (task = shares_[(me + i) % size()].take(i == 0)) >= 0; done++)
        function_(body_, task);
    if (done) unfinished_ -= done;
  }

  void work(int me) {
    for (uint32_t seen = 0;;) {
      auto deadline = std::chrono::steady_clock::now() + SPIN_TIME;
      for (int attempt = 1; job_ == seen; attempt++) {
        relax(attempt);
        if (attempt % 64 || std::chrono::steady_clock::now() < deadline) continue;
        sleepers_++;
        job_.wait(seen);
        sleepers_--;
      }
      seen = job_;
      drain(me);
    }
  }

  std::vector<Share> shares_;
  std::mutex mutex_;
  void (*function_)(void*, int64_t) = nullptr;
  void* body_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<uint32_t> job_ = 0;
  std::atomic<int> sleepers_ = 0;
};

Pool* pool = nullptr;  // never freed: its workers run until the process ends

}  // namespace

void start_threads(int count) {
  if (!pool) pool = new Pool(count);
}

int thread_count() { return pool ? pool->size() : 1; }

void run_tasks(int64_t tasks, void (*run)(void*, int64_t), void* body) {
  if (tasks > 1 && thread_count() > 1) return pool->run(tasks, run, body);
  for (int64_t task = 0; task < tasks; task++) run(body, task);
}

}  // namespace core
