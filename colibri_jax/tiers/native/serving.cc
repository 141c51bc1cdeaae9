// The side of the tier that reads. The threads are Python's, and spend their lives in `serve`, without the GIL.
#include "tier.h"

namespace colibri {

Errand Tier::serve() {
  Lock lock(mutex_);
  for (;;) {
    has_job_.wait(lock, [&] { return is_closed_ || reads_.has_job(); });
    if (is_closed_) return {Task::kQuit};
    const auto [block, piece] = reads_.take_job();
    Read& read = reads_[block];
    wake_readers();
    if (!piece) return {Task::kLocate, block, 0, read.need == Need::kNow};

    uint8_t* slot = table_.memory(block);
    lock.unlock();
    const int error = read_piece(*piece, slot);
    lock.lock();
    const int64_t nbytes = error ? 0 : piece->nbytes();
    accounts_.totals.read_bytes += nbytes;
    reads_.end_piece(block, nbytes, error);

    if (read.running_pieces || read.is_queued) continue;
    if (read.has_unstarted_work() || (read.error && read.is_paused)) {
      end_read(block, false);
    } else {
      read.is_with_python = true;
      return {read.error ? Task::kRecover : Task::kVerify, block, read.error};
    }
  }
}

void Tier::locate(Block block, std::shared_ptr<const Source> source) {
  Lock lock(mutex_);
  reads_.take_back(block, std::move(source));
  if (reads_[block].is_paused) end_read(block, false);
}

void Tier::decline(Block block) {
  Lock lock(mutex_);
  if (states_[block].owner == Owner::kLease) {  // It has come to be needed meanwhile.
    reads_.take_back(block, nullptr);
  } else {
    end_read(block, false);
  }
}

void Tier::finish(Block block, bool is_whole, int64_t nbytes) {
  Lock lock(mutex_);
  Read& read = reads_[block];
  if (nbytes) {
    accounts_.totals.read_bytes += nbytes - read.nbytes;
    read.nbytes = nbytes;
    read.ended_at = now_s();
  }
  end_read(block, is_whole);
}

void Tier::forget_sources() {
  Lock lock(mutex_);
  reads_.forget_sources();
}

void Tier::close() {
  Lock lock(mutex_);
  is_closed_ = true;
  has_job_.notify_all();
  read_ended_.notify_all();
}

void Tier::end_read(Block block, bool is_whole) {
  Read& read = reads_[block];
  read.is_with_python = false;
  states_[block].has_arrived = is_whole;
  if (is_whole) {
    Totals& totals = accounts_.totals;
    totals.latencies_s[totals.read_count % kKeptLatencies] = read.ended_at - read.started_at;
    totals.read_count += 1;
  }
  const auto remove_from = [&](Blocks& blocks) { blocks.erase(std::find(blocks.begin(), blocks.end(), block)); };
  switch (states_[block].owner) {
    case Owner::kLease:
      if (is_whole) break;
      lease_.failed = block;
      remove_from(lease_.reading);
      let_go(block, EventKind::kUnused);
      break;
    case Owner::kPrefetch:
      if (is_whole) return;      // Nobody waits for it.
      remove_from(prefetches_);  // A lease that needs it will read it again, and report what goes wrong.
      let_go(block, EventKind::kUnused);
      break;
    case Owner::kFiller:
      filling_.reset();
      let_go(block, EventKind::kFill);
      break;
    default:
      --disowned_count_;
      let_go(block, EventKind::kUnused);
  }
  read_ended_.notify_all();
}

// One is enough, since each that takes a job wakes the next.
void Tier::wake_readers() {
  if (reads_.has_job()) has_job_.notify_one();
}

}  // namespace colibri
