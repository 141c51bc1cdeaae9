#include "walk.h"

namespace colibri {
namespace {

constexpr double kLongWaitS = 60;

// Call `use(index)` for each real pick: all tokens' best first, then their second best, and so on.
template <typename Visitor>
void for_each_pick(const Picks& picks, const Stage& stage, const Visitor& use) {
  for (int32_t rank = 0; rank < picks.top_k; ++rank) {
    for (int64_t token = 0; token < picks.tokens; ++token) {
      const int32_t index = picks.indices[token * picks.top_k + rank];
      if (index >= 0 && index < stage.size) use(index);
    }
  }
}

}  // namespace

void Walk::set_stages(std::vector<Stage> stages, int32_t certain_ahead) {
  const auto locked = lock();
  stages_ = std::move(stages);
  stage_ = 0;
  certain_ahead_ = certain_ahead;
}

void Walk::begin(double pass_number, int32_t tokens) {
  const auto locked = lock();
  pass_number_ = pass_number;
  tokens_ = tokens;
  stage_ = next_stage_ = 0;
  status_ = Taken::kBlocks;
  guessed_stage_ = -1;
  tier_->stop(false);
}

void Walk::end() {
  tier_->stop(true);
  const auto locked = lock();
  status_ = Taken::kStopped;
  release();
  tier_->end_lease();
  tier_->stop(false);
}

void Walk::lease_all(int32_t stage, int32_t tokens) {
  if (has_failed()) return;
  std::fill_n(uses_ + stages_[stage].first, stages_[stage].size, tokens);
  visit(stage, tokens);
  take(true);
}

void Walk::lease_picked(int32_t stage, Picks picks, Picks guesses) {
  if (has_failed()) return;
  int32_t* uses = uses_ + stages_[stage].first;
  std::fill_n(uses, stages_[stage].size, 0);
  for_each_pick(picks, stages_[stage], [&](int32_t index) { ++uses[index]; });

  guessed_.clear();
  guessed_stage_ = next_routed(stage);
  if (is_stage(guessed_stage_)) {
    const Stage& next = stages_[guessed_stage_];
    std::vector<bool> is_guessed(next.size);
    for_each_pick(guesses, next, [&](int32_t index) {
      if (!is_guessed[index]) guessed_.push_back(next.first + index);
      is_guessed[index] = true;
    });
  }
  visit(stage, picks.tokens);
  take(false);
}

void Walk::lease_more() {
  release();
  if (!has_failed()) take(false);
}

void Walk::lease_again(const Blocks& blocks) {
  release();
  if (has_failed()) return;
  wanted_.clear();
  taken_count_ = 0;
  for (Block block : blocks) wanted_.push_back({block, uses_[block]});
  tier_->begin_lease(wanted_, ahead_);
  take(false);
}

int32_t Walk::slot(Block block) const {
  return block >= 0 && block < tier_->block_count() && is_held_[block] ? tier_->slot(block) : kNoSlot;
}

bool Walk::is_at_hand(Block block) const {
  return block >= 0 && block < tier_->block_count() && tier_->is_at_hand(block);
}

bool Walk::wants_guesses() const {
  const int32_t guessed = next_routed(next_routed(stage_));
  return is_stage(guessed) && lacks_blocks(stages_[guessed]);
}

// Past the last stage if there is none.
int32_t Walk::next_routed(int32_t stage) const {
  do ++stage;
  while (is_stage(stage) && !stages_[stage].is_routed);
  return stage;
}

int32_t Walk::upcoming_routed(int32_t ahead) const {
  int32_t stage = next_routed(next_stage_ - 1);
  while (ahead--) stage = next_routed(stage);
  return stage;
}

void Walk::visit(int32_t index, int32_t tokens) {
  release();
  stage_ = index;
  next_stage_ = index + 1;
  const Stage& stage = stages_[index];
  if (!stage.is_hot) {
    const Visit visit{stage.first, stage.size, uses_ + stage.first, tokens, pass_number_ + stage.position};
    policy_.record(visit);
    tier_->rerank(visit, policy_.worth + stage.first);
  }
  wanted_.clear();
  taken_count_ = 0;
  for (Block block = stage.first; block < stage.first + stage.size; ++block) {
    if (uses_[block]) wanted_.push_back({block, uses_[block]});
  }
  look_ahead();
  tier_->begin_lease(wanted_, ahead_);
}

// The guessed blocks, and those that are sure to be used, on into the next pass. Soonest first.
void Walk::look_ahead() {
  ahead_.clear();
  const int32_t count = stages_.size(), current = stage_;
  int32_t certain_left = certain_ahead_;
  for (int32_t next = current + 1; next < current + count && (certain_left || next <= guessed_stage_); ++next) {
    const Stage& stage = stages_[next < count ? next : next - count];
    if (next == guessed_stage_ && next < count) {
      ahead_.insert(ahead_.end(), guessed_.begin(), guessed_.end());
    } else if (certain_left && !stage.is_routed && lacks_blocks(stage)) {
      for (int32_t index = 0; index < stage.size; ++index) ahead_.push_back(stage.first + index);
      --certain_left;
    }
  }
}

void Walk::take(bool together) {
  do status_ = tier_->take(held_, together, kLongWaitS);
  while (status_ == Taken::kNotYet);
  for (Block block : held_) is_held_[block] = true;
  taken_count_ += held_.size();
}

void Walk::release() {
  if (held_.empty()) return;
  for (Block block : held_) is_held_[block] = false;
  tier_->unpin(held_);
  held_.clear();
}

}  // namespace colibri
