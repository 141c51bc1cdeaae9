// One Vulkan device: what it offers, its memory and its queues.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "loader.h"

namespace colibri::vk {

// As in library.py.
struct Facts {
  char name[256];
  int32_t type;  // A `VkPhysicalDeviceType`.
  uint32_t api_version, driver_version;
  int32_t is_usable, has_dot_products, reports_budget;
  // Of the experts' heap. What is free is the driver's budget less this process's use, or else the heap's size.
  int64_t heap_bytes, free_bytes;
  int64_t largest_buffer_bytes, most_allocations;
  int64_t import_alignment;  // Zero if it cannot import the host's memory.
};

Facts facts_of(PhysicalDevice device);

// As in library.py. The limits may be lower than the device's own.
struct Options {
  int32_t index, uses_dot_products, imports;
  int64_t budget_bytes, largest_buffer_bytes, most_allocations;
};

class Gpu {
 public:
  explicit Gpu(const Options& options);
  ~Gpu() { loader.delete_device(device, nullptr); }

  const Loader& loader = Loader::get();
  const Options options;
  Device device = nullptr;
  std::atomic<int64_t> allocated_bytes{0}, allocation_count{0};

 private:
  friend class Memory;
  friend class Commands;

  PhysicalDeviceMemoryProperties2 memory_{};
  uint32_t experts_heap_ = 0, family_ = 0, queue_count_ = 0;
  std::mutex submitting_;  // Two `Commands` may share a queue.
};

// A buffer with an allocation of its own, which is refused past the limits of its GPU's options.
class Memory {
 public:
  enum Use { kOnDevice, kForHostToWrite, kForHostToRead, kStaging };

  Memory(Gpu& gpu, int64_t nbytes, Use use);
  // The host's own memory, with no copy. It must stay mapped for as long as this exists.
  Memory(Gpu& gpu, int64_t nbytes, const void* host_memory);
  Memory(const Memory&) = delete;
  ~Memory() { release(); }

  Buffer buffer = nullptr;
  Address address = 0;
  uint8_t* mapped = nullptr;

 private:
  void allocate(int64_t nbytes, Use use, const void* host_memory);
  uint32_t best_type(uint32_t allowed, Use use, uint64_t nbytes) const;
  void release();

  Gpu& gpu_;
  DeviceMemory memory_ = nullptr;
  int64_t counted_bytes_ = 0;
};

// Command buffers for one queue, of which one runs at a time. For one thread at a time.
class Commands {
 public:
  // A device with fewer queues gives its last.
  Commands(Gpu& gpu, uint32_t queue_index);
  Commands(const Commands&) = delete;
  ~Commands();

  CommandBuffer add();
  void record(CommandBuffer commands, const std::function<void()>& add_commands) const;
  void submit(CommandBuffer commands);
  void wait();

 private:
  Gpu& gpu_;
  Queue queue_ = nullptr;
  CommandPool pool_ = nullptr;
  Fence fence_ = nullptr;
  bool is_running_ = false;
};

}  // namespace colibri::vk
