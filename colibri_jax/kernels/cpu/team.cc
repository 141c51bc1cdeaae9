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

struct Pool {
  std::mutex turn;
  std::unique_ptr<uint8_t[]> scratch;
  size_t scratch_bytes = 0;
  int workers = 0;

  // The job. A thread reads it only while it holds unfinished tasks, so it cannot change meanwhile.
  const void* task;
  void (*call)(const void*, int64_t);
  int64_t count;
  Environment environment;

  alignas(64) std::atomic<int64_t> unclaimed{0};
  std::atomic<int> threads{1};
  alignas(64) std::atomic<int64_t> unfinished{0};

  alignas(64) std::atomic<int> sleepers{0};
  std::mutex sleep;
  std::condition_variable wake;

  // Take long runs of tasks first, which stream well from memory, and short ones last, which even out the finish.
  void work(bool is_caller) {
    for (int64_t left = unclaimed.load(); left > 0; left = unclaimed.load()) {
      const int64_t taken = divide_up(left, 2 * threads.load());
      if (!unclaimed.compare_exchange_weak(left, left - taken)) continue;
      if (!is_caller) take_environment(environment);
      for (int64_t index = count - left; index < count - left + taken; ++index) call(task, index);
      unfinished -= taken;
    }
  }

  [[noreturn]] void serve(int rank) {
    const auto wanted = [&] { return unclaimed.load() > 0 && rank < threads.load(); };
    for (;;) {
      if (!spin_until(wanted)) {
        std::unique_lock<std::mutex> lock(sleep);
        ++sleepers;
        if (!wanted()) wake.wait(lock);  // Spin again after any wake-up: more jobs follow the one that was missed.
        --sleepers;
      }
      if (wanted()) work(false);
    }
  }
};

Pool& pool() {
  static Pool* const instance = new Pool;  // Never destroyed: its threads outlive `main`.
  return *instance;
}

}  // namespace

Team::Team(int threads, const KernelSet& kernels) : kernels(kernels), turn_(pool().turn), threads_(threads) {}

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
  shared.count = count;
  shared.environment = own_environment();
  shared.threads = threads_;
  shared.unfinished = count;
  shared.unclaimed = count;
  if (shared.sleepers > 0) {
    {
      std::lock_guard<std::mutex> lock(shared.sleep);
    }
    shared.wake.notify_all();
  }
  shared.work(true);
  while (!spin_until([&] { return shared.unfinished.load() == 0; })) std::this_thread::yield();
}

}  // namespace colibri
