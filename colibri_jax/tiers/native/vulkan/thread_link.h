// Blocks on their way to a Vulkan device: copied by a thread of the link's own, or imported at once.
//
// It throws nothing. After the device's first failure every upload counts as landed, and no slot may be trusted.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <thread>

#include "../../../kernels/vulkan/expert_device.h"
#include "../gpu/link.h"

namespace colibri::vk {

class ThreadLink final : public Link {
 public:
  // Without a device, it has failed from the start.
  explicit ThreadLink(ExpertDevice* device);
  ~ThreadLink() override;

  bool copies() const override { return copies_; }
  Mark upload(const DevicePlace& to, const uint8_t* from, Mark) override;
  void forget(const DevicePlace& place) override { device_->forget({place.slab, place.slot}); }
  Mark last_upload() const override { return started_; }
  bool has_landed(Mark upload) override { return upload <= landed_; }
  void wait_for(Mark upload) override;

  // Call `use(device)`, unless it has failed. Any thread may.
  template <typename Use>
  void with_device(const Use& use) try {
    if (!has_failed_) use(*device_);
  } catch (const std::exception& error) {
    fail(error.what());
  }

  void fail(const char* words);
  bool has_failed() const { return has_failed_; }
  const char* failure() const { return has_failed_ ? failure_.c_str() : nullptr; }

 private:
  struct Copy {
    Slot to;
    const uint8_t* from;
  };

  void copy_all();

  ExpertDevice* const device_;
  const bool copies_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Copy> waiting_;
  std::atomic<Mark> started_{0}, landed_{0};
  std::atomic<bool> has_failed_;
  std::string failure_;  // Written once, before `has_failed_`.
  bool is_closed_ = false;
  std::thread thread_{[this] { copy_all(); }};
};

}  // namespace colibri::vk
