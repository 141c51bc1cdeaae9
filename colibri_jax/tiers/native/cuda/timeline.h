// Points in a stream's work, which the host or another stream can wait for.
#pragma once

#include <array>

#include "../../../kernels/cuda/driver.h"
#include "../gpu/link.h"

namespace colibri::cuda {

// For one stream. Its events are used in turn, so a wait for a very old mark is a wait for a later one.
class Timeline {
 public:
  explicit Timeline(const Driver& driver) : driver_(driver) {
    for (Event& event : events_) driver.new_event(&event, kUntimedEvent);
  }

  ~Timeline() {
    for (Event event : events_) driver_.delete_event.status(event);
  }

  // The point after all that the stream has been given.
  Mark mark(Stream stream) {
    driver_.record_event(event(++last_), stream);
    return last_;
  }

  Mark last() const { return last_; }

  bool has_passed(Mark mark) {
    if (mark <= passed_) return true;
    const int status = driver_.query_event.status(event(mark));
    if (status == kNotReady) return false;
    driver_.query_event.check(status);
    passed_ = mark;
    return true;
  }

  void wait(Mark mark) {
    if (mark <= passed_) return;
    driver_.wait_for_event(event(mark));
    passed_ = mark;
  }

  // What `other` is given from now on starts after the mark.
  void hold(Stream other, Mark mark) {
    if (!has_passed(mark)) driver_.hold_stream(other, event(mark), 0);
  }

 private:
  Event event(Mark mark) const { return events_[mark % events_.size()]; }

  const Driver& driver_;
  std::array<Event, 1024> events_{};
  Mark last_ = 0, passed_ = 0;
};

}  // namespace colibri::cuda
