// A pass's way through the stages, from within a jitted function: tell the policy, look ahead, and lease.
//
// It does what `Usage`, `Lookahead` and `Tiers.fold` do in Python. Data flow orders its calls, though XLA may make
// each on another thread. An interrupt may bring Python to `end` while a jitted function still runs, so a handler
// holds `lock()`, and once the walk has ended or failed, its leases do nothing.
#pragma once

#include <mutex>

#include "policies.h"

namespace colibri {

// As `Stage` in library.py.
struct Stage {
  Block first;
  int32_t size;
  double position;  // In a pass, from 0 to below 1.
  bool is_routed;   // Otherwise every token uses every block.
  bool is_hot;      // The policy is not told of it.
};

// `[tokens, top_k]` indices into a stage. Any other number is padding.
struct Picks {
  const int32_t* indices;
  int32_t tokens, top_k;
};

class Walk {
 public:
  // `uses` has an entry for each block: how many tokens used it at the last visit to its stage.
  Walk(Lender& tier, const Policy& policy, int32_t* uses) : tier_(&tier), policy_(policy), uses_(uses) {}

  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  // Between passes: lease from another tier with the same blocks.
  void borrow_from(Lender& tier) { tier_ = &tier; }
  Lender& lender() const { return *tier_; }
  // Up to `certain_ahead` of the next stages that are not routed and lack blocks are prefetched.
  void set_stages(std::vector<Stage> stages, int32_t certain_ahead);
  void begin(double pass_number, int32_t tokens);
  // Let go of all that is held.
  void end();

  bool is_stage(int32_t stage) const { return stage >= 0 && stage < static_cast<int32_t>(stages_.size()); }
  // Any thread may ask.
  int32_t stage() const { return stage_; }
  // A caller that cannot tell its stage and its tokens without waiting for a GPU takes the stages one after another.
  int32_t next_stage() const { return next_stage_; }
  int32_t tokens() const { return tokens_; }
  // The next routed stage that has not been visited, and so many more.
  int32_t upcoming_routed(int32_t ahead) const;
  const Stage& stage_at(int32_t stage) const { return stages_.at(stage); }
  // What has ended the walk early, or `kBlocks` if nothing has.
  Taken status() const { return status_; }
  bool has_failed() const { return status_ != Taken::kBlocks; }

  // Each of these first lets go of the blocks that are held, and waits until it holds others.
  void lease_all(int32_t stage, int32_t tokens);
  // `guesses` are for the next routed stage.
  void lease_picked(int32_t stage, Picks picks, Picks guesses);
  void lease_more();
  // Some blocks of the last lease. The policy is not told of them again.
  void lease_again(const Blocks& blocks);

  // Whether the lease has blocks that it has yet to hold.
  bool has_more() const { return !has_failed() && taken_count_ < wanted_.size(); }
  const Blocks& held() const { return held_; }
  // `kNoSlot` unless the block is held.
  int32_t slot(Block block) const;
  // Whether a lease of this block would start no read.
  bool is_at_hand(Block block) const;
  // Whether the routed stage after the next one lacks any block. If not, nothing is gained by guessing its picks.
  bool wants_guesses() const;

 private:
  int32_t next_routed(int32_t stage) const;
  bool lacks_blocks(const Stage& stage) const { return tier_->lacks_any(stage.first, stage.size); }
  void visit(int32_t stage, int32_t tokens);
  void look_ahead();
  void take(bool together);
  void release();

  std::mutex mutex_;
  Lender* tier_;
  const Policy policy_;
  int32_t* uses_;
  std::vector<Stage> stages_;
  int32_t certain_ahead_ = 0;
  double pass_number_ = 0;
  std::atomic<int32_t> stage_{0};
  int32_t next_stage_ = 0, tokens_ = 0;
  Taken status_ = Taken::kStopped;
  Blocks held_, ahead_, guessed_;
  int32_t guessed_stage_ = -1;
  std::vector<Use> wanted_;
  size_t taken_count_ = 0;
  std::vector<uint8_t> is_held_ = std::vector<uint8_t>(tier_->block_count());
};

}  // namespace colibri
