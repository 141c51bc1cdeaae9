// How blocks get from the host's slots into a GPU's.
#pragma once

#include <cstdint>

namespace colibri {

using Mark = int64_t;  // A point in the uploads, or in the GPU's computing. They count up, and zero has always passed.

struct DevicePlace {
  int32_t slab, slot;
  uint64_t address;  // If the slab is one piece.
  int64_t nbytes;
};

// Uploads land in the order in which they start.
class Link {
 public:
  virtual ~Link() = default;

  // Otherwise the GPU reads the host's slot where it lies, from `upload` until `forget`, and no upload takes time.
  virtual bool copies() const { return true; }
  // It begins once the computing has passed `last_read`.
  virtual Mark upload(const DevicePlace& to, const uint8_t* from, Mark last_read) = 0;
  virtual void forget(const DevicePlace&) {}
  virtual Mark last_upload() const = 0;
  virtual bool has_landed(Mark upload) = 0;
  virtual void wait_for(Mark upload) = 0;

  // Whatever computes from now on comes after this upload.
  virtual void compute_after(Mark upload) { wait_for(upload); }
  // The point after all that was given to compute. Zero if the caller waits for that itself before it unpins.
  virtual Mark mark_computing() { return 0; }
};

}  // namespace colibri
