// The threads that share a kernel's work.
//
// They are this library's own: a handler may run on a worker of XLA's pool, so waiting on that pool could deadlock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>

#include "kernel_set.h"

namespace colibri {

// The use of the threads and of the scratch memory for the length of one kernel. Other callers wait their turn.
class Team {
 public:
  Team(int threads, const KernelSet& kernels);

  // Call `task(index)` for each index below `count`, on this thread and the others, and wait for all.
  template <typename Task>
  void for_each(int64_t count, const Task& task) {
    run(count, &task, [](const void* erased, int64_t index) { (*static_cast<const Task*>(erased))(index); });
  }

  // Memory that is kept between kernels, so that it is not faulted in anew. Valid until the next call.
  uint8_t* scratch(size_t bytes);

  int threads() const { return threads_; }

  const KernelSet& kernels;

 private:
  void run(int64_t count, const void* task, void (*call)(const void*, int64_t));

  std::lock_guard<std::mutex> turn_;
  int threads_;
};

constexpr int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

}  // namespace colibri
