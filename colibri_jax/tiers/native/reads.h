// The order in which blocks are read: what is needed now first, and the rest only while the disk is idle.
#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "accounts.h"
#include "files.h"

namespace colibri {

// Each level has its own queue, and the first that has work is served.
enum class Need { kNow, kPrefetch, kIdle, kCount };

// One block on its way into its slot.
struct Read {
  std::shared_ptr<const Source> source;  // Null until Python has said where the block lies.
  Need need = Need::kNow;
  bool is_early = false;   // Whether it began before it was needed.
  bool is_paused = false;  // No further piece starts.
  bool is_queued = false;
  bool is_with_python = false;
  int32_t started_pieces = 0;
  int32_t running_pieces = 0;
  int error = 0;       // Of a piece that failed.
  int64_t nbytes = 0;  // How many have arrived.
  double started_at = 0, ended_at = 0;

  bool is_being_written() const { return running_pieces || is_with_python; }
  bool has_unstarted_work() const {
    return !error && !is_with_python && (!source || started_pieces < source->piece_count());
  }
};

// A piece to read. Without one, Python is to say where the block lies, or to read it.
struct Job {
  Block block;
  std::optional<Piece> piece;
};

// It has no lock of its own, and starts no thread.
class ReadQueue {
 public:
  explicit ReadQueue(int32_t blocks) : reads_(blocks), sources_(blocks) {}

  Read& operator[](Block block) { return reads_[block]; }

  void start(Block block, Need need);
  // Go on with a read, behind the others of that need.
  void resume(Block block, Need need);
  void pause(Block block);

  bool has_job() const;
  Job take_job();
  void end_piece(Block block, int64_t nbytes, int error);
  // Take a read back from Python, before the others of its need. With a source, it is read from there from now on.
  void take_back(Block block, std::shared_ptr<const Source> source);

  // Python is asked again where each block lies. Reads that have begun keep their sources.
  void forget_sources();

 private:
  std::deque<Block>& queue_of(Block block) { return queues_[static_cast<int>(reads_[block].need)]; }
  void dequeue(Block block);

  std::vector<Read> reads_;
  std::vector<std::shared_ptr<const Source>> sources_;
  std::deque<Block> queues_[static_cast<int>(Need::kCount)];
};

}  // namespace colibri
