#include "thread_link.h"

namespace colibri::vk {

ThreadLink::ThreadLink(ExpertDevice* device)
    : device_(device), copies_(!device || !device->imports()), has_failed_(!device) {}

ThreadLink::~ThreadLink() {
  {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

Mark ThreadLink::upload(const DevicePlace& to, const uint8_t* from, Mark) {
  if (!copies_) {
    with_device([&](ExpertDevice& device) { device.import({to.slab, to.slot}, from); });
    return 0;
  }
  const std::lock_guard lock(mutex_);
  waiting_.push_back({{to.slab, to.slot}, from});
  changed_.notify_all();
  return ++started_;
}

void ThreadLink::wait_for(Mark upload) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_landed(upload); });
}

void ThreadLink::fail(const char* words) {
  const std::lock_guard lock(mutex_);
  if (!has_failed_) failure_ = words, has_failed_ = true;
}

void ThreadLink::copy_all() {
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return is_closed_ || !waiting_.empty(); });
    if (is_closed_) return;
    const Copy copy = waiting_.front();
    waiting_.pop_front();
    lock.unlock();
    with_device([&](ExpertDevice& device) { device.copy(copy.to, copy.from); });
    lock.lock();
    ++landed_;
    changed_.notify_all();
  }
}

}  // namespace colibri::vk
