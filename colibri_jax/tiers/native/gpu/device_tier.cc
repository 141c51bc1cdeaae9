#include "device_tier.h"

namespace colibri {
namespace {

// Uploads that nobody waits for delay those that follow, so no more start while so many are under way.
constexpr size_t kMostMigrations = 4;
// A CPU computes about so many tokens with an expert in the time that it takes to read it.
constexpr double kTokensPerRead = 3;
constexpr double kRateCorrection = 0.05;

}  // namespace

DeviceTier::DeviceTier(Tier& host, Link& link, const DeviceLayout& layout, int32_t wave_blocks, Rates& rates)
    : host_(host), link_(link), slots_(layout), states_(layout.block_count), wave_blocks_(wave_blocks), rates_(rates) {}

int32_t DeviceTier::slot(Block block) const {
  if (!slots_.has_slab(block)) return host_.slot(block);
  return is_on_host(block) ? kNoSlot : slots_.slot(block);
}

bool DeviceTier::lacks_any(Block first, int32_t count) const {
  for (Block block = first; block < first + count; ++block) {
    if (slots_.has(block) && !states_[block].is_early) continue;
    if (placing_ != Placing::kMigrateOnly || host_.lacks_any(block, 1)) return true;
  }
  return false;
}

void DeviceTier::set_placing(Placing placing) {
  const Lock lock(mutex_);
  placing_ = placing;
}

void DeviceTier::pin_on_device(const Blocks& blocks) {
  const Lock lock(mutex_);
  for (Block block : blocks) slots_.pin(block);
}

void DeviceTier::give_up_device() {
  if (std::exchange(has_device_, false)) keep_only({});
}

int64_t DeviceTier::limit_imports(int64_t nbytes) {
  const Lock lock(mutex_);
  if (link_.copies()) return 0;
  import_limit_bytes_ = nbytes;
  for (Block block : slots_.unpinned()) {
    if (imported_bytes_ <= nbytes) break;
    host_.note_from_device({EventKind::kDeviceEvict, block});
    let_go_in_place(block, slots_.place(block));
    slots_.drop(block);
  }
  return imported_bytes_;
}

// A second copy of what the device keeps is worth nothing to the host.
void DeviceTier::rerank(const Visit& visit, const double* worth) {
  const Lock lock(mutex_);
  slots_.warm(visit);
  std::vector<double> to_host(worth, worth + visit.size);
  for (int32_t index = 0; index < visit.size; ++index) {
    if (slots_.is_kept(visit.first + index)) to_host[index] = -kUnranked;
  }
  host_.rerank(visit, to_host.data());
}

void DeviceTier::rerank(Block first, int32_t count) {
  const Lock lock(mutex_);
  for (Block block = first; block < first + count; ++block) {
    if (slots_.is_kept(block)) slots_.rerank(block);
  }
}

void DeviceTier::begin_lease(const std::vector<Use>& uses, const Blocks& ahead) {
  const Lock lock(mutex_);
  drop_lease();
  reap();
  std::vector<Use> from_host;
  for (const Use& use : uses) {
    states_[use.block].tokens = use.tokens;
    if (!slots_.has(use.block)) {
      from_host.push_back(use);
      continue;
    }
    slots_.pin(use.block);
    slots_.keep_if_deserving(use.block);
    ready_.push_back(use.block);
    host_.note_from_device({EventKind::kDeviceHit, use.block, use.tokens});
  }
  // Those that have landed first, so that a wave does not wait for the last upload of all.
  std::stable_sort(ready_.begin(), ready_.end(),
                   [&](Block a, Block b) { return states_[a].upload < states_[b].upload; });
  give_up_early(ahead);
  ahead_.clear();
  std::copy_if(ahead.begin(), ahead.end(), std::back_inserter(ahead_), [&](Block block) { return !slots_.has(block); });
  awaited_count_ = from_host.size();
  host_.begin_lease(from_host, {ahead_.begin(), ahead_.end()});
}

Taken DeviceTier::take(Blocks& blocks, bool together, double timeout_s) {
  const Lock lock(mutex_);
  blocks.clear();
  for (bool waits = false;; waits = true) {
    reap();
    Blocks arrived;
    const Taken outcome = host_.take(arrived, false, waits && staged_.empty() ? timeout_s : 0);
    if (outcome == Taken::kFailed || outcome == Taken::kStopped) return outcome;
    stage(arrived);
    place_staged();
    const bool is_all_placed = !awaited_count_ && staged_.empty();
    if (is_all_placed) upload_early();
    if (is_all_placed || (!together && !(ready_.empty() && for_host_.empty()))) {
      hand_over(blocks, together);
      return Taken::kBlocks;
    }
    if (!staged_.empty()) {
      if (!give_up_early()) return Taken::kNoRoom;
    } else if (outcome == Taken::kNoRoom && arrived.empty()) {
      if (uploads_.empty()) return Taken::kNoRoom;
      link_.wait_for(uploads_.front().mark);
    } else if (outcome == Taken::kNotYet && waits) {
      return outcome;
    }
  }
}

void DeviceTier::unpin(const Blocks& blocks) {
  const Lock lock(mutex_);
  const Mark last_read = link_.mark_computing();
  for (Block block : blocks) {
    if (std::exchange(states_[block].is_on_host, false)) {
      host_.unpin({block});
    } else {
      slots_.last_read(block) = std::max(slots_.last_read(block), last_read);
      slots_.unpin(block);
    }
  }
}

void DeviceTier::end_lease() {
  const Lock lock(mutex_);
  drop_lease();
  host_.end_lease();
}

void DeviceTier::landed_slots(Block first, int32_t count, int32_t* slots) {
  const Lock lock(mutex_);
  reap();
  const Mark first_running = uploads_.empty() ? link_.last_upload() + 1 : uploads_.front().mark;
  for (int32_t index = 0; index < count; ++index) {
    slots[index] = states_[first + index].upload < first_running ? slots_.slot(first + index) : kNoSlot;
  }
}

// One wave moves the rate only a little, since a host that seems too slow gets no work by which to be measured again.
void DeviceTier::note_host_time(const Blocks& blocks, double seconds) {
  const Lock lock(mutex_);
  double cost_bytes = 0;
  for (Block block : blocks) cost_bytes += host_cost_bytes(block);
  const double found = std::min(cost_bytes / seconds, 2 * rates_.host_bytes_s);
  rates_.host_bytes_s += kRateCorrection * (found - rates_.host_bytes_s);
}

void DeviceTier::land_all() {
  const Lock lock(mutex_);
  link_.wait_for(link_.last_upload());
  reap();
}

void DeviceTier::keep_only(const Blocks& hot) {
  land_all();
  const Lock lock(mutex_);
  drop_lease();
  give_up_early();
  for (State& state : states_) state.is_on_host = false;
  for (Block block = 0; !link_.copies() && block < block_count(); ++block) {
    const bool goes = slots_.has(block) && std::find(hot.begin(), hot.end(), block) == hot.end();
    if (goes) let_go_in_place(block, slots_.place(block));
  }
  slots_.keep_only(hot);
}

void DeviceTier::let_go_in_place(Block block, const DevicePlace& place) {
  link_.forget(place);
  imported_bytes_ -= place.nbytes;
  host_.unpin({block});
}

void DeviceTier::stage(const Blocks& arrived) {
  staged_.insert(staged_.end(), arrived.begin(), arrived.end());
  awaited_count_ -= arrived.size();
}

// Each staged block has a pin in the host tier, which passes to whatever reads it there.
void DeviceTier::place_staged() {
  for (; !staged_.empty(); staged_.pop_front()) {
    const Block block = staged_.front();
    const bool may_stay = !may_move(block) || (is_short() && states_[block].is_expert);
    const bool stays =
        !may_move(block) || (may_stay && (placing_ == Placing::kMigrateOnly || is_quicker_on_host(block)));
    if (!stays && upload(block)) {
      slots_.pin(block);
      ready_.push_back(block);
    } else if (may_stay) {
      states_[block].is_on_host = true;
      for_host_.push_back(block);
      const bool migrates = may_move(block) && uploads_.size() < kMostMigrations && slots_.deserves_cache_slot(block);
      if (migrates && host_.pin_if_whole(block) && !upload(block)) host_.unpin({block});
    } else {
      return;
    }
  }
}

// The link and the CPU work side by side, so each block goes to the one that would be done with it first.
bool DeviceTier::is_quicker_on_host(Block block) const {
  double cost_bytes = host_cost_bytes(block);
  for (Block earlier : for_host_) cost_bytes += host_cost_bytes(earlier);
  return cost_bytes / rates_.host_bytes_s < (uploading_bytes_ + slots_.size(block)) / rates_.upload_bytes_s;
}

double DeviceTier::host_cost_bytes(Block block) const {
  return slots_.size(block) * std::max(1.0, states_[block].tokens / kTokensPerRead);
}

// Of a block that has a pin in the host tier. False if the ring has no slot for it.
bool DeviceTier::upload(Block block) {
  std::optional<Block> victim;
  if (!slots_.claim(block, victim)) return false;
  if (victim) host_.note_from_device({EventKind::kDeviceEvict, *victim});
  if (victim && !link_.copies()) let_go_in_place(*victim, slots_.place(block));
  states_[block].upload = link_.upload(slots_.place(block), host_.memory(block), slots_.last_read(block));
  if (link_.copies()) uploads_.push_back({block, states_[block].upload});
  (link_.copies() ? uploading_bytes_ : imported_bytes_) += slots_.size(block);
  slots_.keep_if_deserving(block);
  host_.note_from_device({EventKind::kPromote, block});
  return true;
}

// A short step's guesses may be wrong, so they take the link only while it is idle.
void DeviceTier::upload_early() {
  for (; placing_ != Placing::kMigrateOnly && !ahead_.empty(); ahead_.pop_front()) {
    const Block block = ahead_.front();
    const bool is_postponed = is_short() && states_[block].is_expert && !uploads_.empty();
    if (is_postponed || !may_move(block) || slots_.has(block) || !host_.pin_if_whole(block)) continue;
    if (!upload(block)) return host_.unpin({block});
    slots_.pin(block);
    states_[block].is_early = true;
    early_.push_back(block);
  }
}

// False if there was none to give up.
bool DeviceTier::give_up_early(const Blocks& still_expected) {
  const Blocks before = std::exchange(early_, {});
  for (Block block : before) {
    if (std::find(still_expected.begin(), still_expected.end(), block) != still_expected.end()) {
      early_.push_back(block);
    } else {
      states_[block].is_early = false;
      slots_.unpin(block);
    }
  }
  return early_.size() < before.size();
}

void DeviceTier::hand_over(Blocks& blocks, bool together) {
  Mark last_upload = 0;
  for (; !ready_.empty() && (together || is_short() || int32_t(blocks.size()) < wave_blocks_); ready_.pop_front()) {
    blocks.push_back(ready_.front());
    last_upload = std::max(last_upload, states_[ready_.front()].upload);
  }
  blocks.insert(blocks.end(), for_host_.begin(), for_host_.end());
  for_host_.clear();
  link_.compute_after(last_upload);
}

void DeviceTier::reap() {
  for (; !uploads_.empty() && link_.has_landed(uploads_.front().mark); uploads_.pop_front()) {
    uploading_bytes_ -= slots_.size(uploads_.front().block);
    host_.unpin({uploads_.front().block});
  }
}

void DeviceTier::drop_lease() {
  for (Block block : ready_) slots_.unpin(block);
  for (Block block : for_host_) states_[block].is_on_host = false;
  host_.unpin(for_host_);
  host_.unpin({staged_.begin(), staged_.end()});
  ready_.clear(), for_host_.clear(), staged_.clear(), ahead_.clear();
  awaited_count_ = 0;
}

}  // namespace colibri
