#include "reads.h"

#include <algorithm>

namespace colibri {
namespace {

bool has_work(const std::deque<Block>& queue) { return !queue.empty(); }

}  // namespace

void ReadQueue::start(Block block, Need need) {
  reads_[block] = {sources_[block]};
  reads_[block].is_early = need != Need::kNow;
  resume(block, need);
}

void ReadQueue::resume(Block block, Need need) {
  dequeue(block);
  Read& read = reads_[block];
  read.need = need;
  read.is_paused = false;
  read.is_queued = read.has_unstarted_work();
  if (read.is_queued) queue_of(block).push_back(block);
}

void ReadQueue::pause(Block block) {
  dequeue(block);
  reads_[block].is_paused = true;
}

bool ReadQueue::has_job() const { return std::any_of(std::begin(queues_), std::end(queues_), has_work); }

Job ReadQueue::take_job() {
  Job job{std::find_if(std::begin(queues_), std::end(queues_), has_work)->front(), std::nullopt};
  Read& read = reads_[job.block];
  if (!read.started_at) read.started_at = now_s();
  if (read.source) {
    job.piece = read.source->piece(read.started_pieces++);
    ++read.running_pieces;
  } else {
    read.is_with_python = true;
  }
  if (!read.has_unstarted_work()) dequeue(job.block);
  return job;
}

void ReadQueue::end_piece(Block block, int64_t nbytes, int error) {
  Read& read = reads_[block];
  --read.running_pieces;
  read.ended_at = now_s();
  read.nbytes += nbytes;
  if (error) {
    read.error = error;
    dequeue(block);
  }
}

void ReadQueue::take_back(Block block, std::shared_ptr<const Source> source) {
  Read& read = reads_[block];
  sources_[block] = source;
  read.source = std::move(source);
  read.is_with_python = false;
  read.is_queued = !read.is_paused;
  if (read.is_queued) queue_of(block).push_front(block);
}

void ReadQueue::forget_sources() { std::fill(sources_.begin(), sources_.end(), nullptr); }

void ReadQueue::dequeue(Block block) {
  if (!reads_[block].is_queued) return;
  std::deque<Block>& queue = queue_of(block);
  queue.erase(std::find(queue.begin(), queue.end(), block));
  reads_[block].is_queued = false;
}

}  // namespace colibri
