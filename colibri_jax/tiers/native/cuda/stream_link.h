// Uploads on a stream of their own. The host does not wait for a copy: the computing stream waits for the uploads that
// it reads, and an upload waits for the kernels that last read its slot.
//
// The GPU's context must be current. A failure of the driver is thrown.
#pragma once

#include <optional>

#include "timeline.h"

namespace colibri::cuda {

class StreamLink final : public Link {
 public:
  explicit StreamLink(const Driver& driver) : driver_(driver), uploaded_(driver), computed_(driver) {
    driver.new_stream(&upload_stream_, kNonBlockingStream);
  }

  ~StreamLink() override {
    driver_.wait_for_stream.status(upload_stream_);
    driver_.delete_stream.status(upload_stream_);
  }

  Mark upload(const DevicePlace& to, const uint8_t* from, Mark last_read) override {
    computed_.hold(upload_stream_, last_read);
    driver_.upload(to.address, from, to.nbytes, upload_stream_);
    return uploaded_.mark(upload_stream_);
  }

  Mark last_upload() const override { return uploaded_.last(); }
  bool has_landed(Mark upload) override { return uploaded_.has_passed(upload); }
  void wait_for(Mark upload) override { uploaded_.wait(upload); }
  void compute_after(Mark upload) override {
    compute_stream ? uploaded_.hold(*compute_stream, upload) : wait_for(upload);
  }
  Mark mark_computing() override { return compute_stream ? computed_.mark(*compute_stream) : 0; }

  std::optional<Stream> compute_stream;  // That of the handler which runs. For the thread that leases.

 private:
  const Driver& driver_;
  Timeline uploaded_, computed_;
  Stream upload_stream_ = nullptr;
};

}  // namespace colibri::cuda
