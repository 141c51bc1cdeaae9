#include "team.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <thread>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace colibri {
namespace {

// Long enough to bridge the Python between two layers, short enough to leave the cores to readers during a miss.
constexpr auto kSpin = std::chrono::microseconds(100);

constexpr int kMostThreads = 512;

// A thread claims this fraction of what is left of a stretch. If it is preempted, the others can do all the rest.
constexpr int64_t kClaimDivisor = 8;

// XLA flushes subnormals to zero on its threads, and ours must compute as the caller does.
#if defined(__x86_64__)
using Environment = unsigned;
Environment own_environment() { return _mm_getcsr(); }
void take_environment(Environment environment) { _mm_setcsr(environment); }
void relax() { _mm_pause(); }
#else
using Environment = std::fenv_t;
Environment own_environment() {
  Environment environment;
  std::fegetenv(&environment);
  return environment;
}
void take_environment(const Environment& environment) { std::fesetenv(&environment); }
void relax() {}
#endif

template <typename Condition>
bool spin_until(Condition met) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 16; ++i) {
      if (met()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Where threads wait for a condition once they have spun for it in vain.
class Signal {
 public:
  // May return before the condition is met.
  template <typename Condition>
  void wait(Condition met) {
    if (spin_until(met)) return;
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    if (!met()) wake_.wait(lock);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    mutex_.lock(), mutex_.unlock();  // A thread that has just counted itself is asleep after this.
    wake_.notify_all();
  }

 private:
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// The neighbouring tasks that one thread starts on, so that it reads one stream of weights and claims them without
// contention. The others help once their own are done.
struct alignas(64) Stretch {
  std::atomic<int64_t> unclaimed{0};
  int64_t end;
};

struct Pool {
  std::mutex turn;
  std::unique_ptr<uint8_t[]> scratch;
  size_t scratch_bytes = 0;
  int workers = 0;

  alignas(64) std::atomic<uint64_t> jobs{0};
  std::atomic<int> threads{1};

  // The job. A thread reads it, and a stretch's end, only while it holds unfinished tasks, so neither can change.
  const void* task;
  void (*call)(const void*, int64_t);
  Environment environment;

  Stretch stretches[kMostThreads];
  alignas(64) std::atomic<int64_t> unfinished{0};
  Signal started, finished;

  void drain(Stretch& stretch, bool is_caller) {
    int64_t done = 0;
    for (int64_t left = stretch.unclaimed.load(); left > 0; left = stretch.unclaimed.load()) {
      const int64_t taken = divide_up(left, kClaimDivisor);
      if (!stretch.unclaimed.compare_exchange_weak(left, left - taken)) continue;
      if (!is_caller && done == 0) take_environment(environment);
      const int64_t first = stretch.end - left;
      for (int64_t index = first; index < first + taken; ++index) call(task, index);
      done += taken;
    }
    if (done > 0 && (unfinished -= done) == 0) finished.notify();
  }

  void work(int rank) {
    const int count = threads.load();
    drain(stretches[rank], rank == 0);
    for (int step = 1; step < count && unfinished.load() > 0; ++step)
      drain(stretches[(rank + step) % count], rank == 0);
  }

  [[noreturn]] void serve(int rank) {
    uint64_t seen = 0;
    const auto wanted = [&] { return jobs.load() != seen && rank < threads.load(); };
    for (;;) {
      started.wait(wanted);
      if (!wanted()) continue;
      seen = jobs.load();
      work(rank);
    }
  }
};

Pool& pool() {
  static Pool* const instance = new Pool;  // Never destroyed: its threads outlive `main`.
  return *instance;
}

}  // namespace

Team::Team(int threads, const KernelSet& kernels)
    : kernels(kernels), turn_(pool().turn), threads_(std::min(threads, kMostThreads)) {}

uint8_t* Team::scratch(size_t bytes) {
  Pool& shared = pool();
  if (bytes > shared.scratch_bytes) {
    shared.scratch.reset();
    shared.scratch.reset(new uint8_t[bytes]);
    shared.scratch_bytes = bytes;
  }
  return shared.scratch.get();
}

void Team::run(int64_t count, const void* task, void (*call)(const void*, int64_t)) {
  if (count <= 1 || threads_ <= 1) {
    for (int64_t index = 0; index < count; ++index) call(task, index);
    return;
  }
  Pool& shared = pool();
  while (shared.workers + 1 < threads_) std::thread(&Pool::serve, &shared, ++shared.workers).detach();
  shared.task = task;
  shared.call = call;
  shared.environment = own_environment();
  shared.threads.store(threads_, std::memory_order_relaxed);
  shared.unfinished.store(count, std::memory_order_relaxed);
  for (int64_t rank = 0, first = 0; rank < threads_; ++rank) {
    Stretch& stretch = shared.stretches[rank];
    stretch.end = divide_up(count * (rank + 1), threads_);
    stretch.unclaimed.store(stretch.end - first, std::memory_order_release);
    first = stretch.end;
  }
  ++shared.jobs;
  shared.started.notify();
  shared.work(0);
  // Sleeping frees this core for a worker that was preempted in the middle of a task.
  const auto is_finished = [&] { return shared.unfinished.load() == 0; };
  while (!is_finished()) shared.finished.wait(is_finished);
}

}  // namespace colibri
