#include "device_slots.h"

#include <algorithm>
#include <cmath>

namespace colibri {

DeviceSlots::DeviceSlots(const DeviceLayout& layout)
    : layout_(layout), slabs_(layout.slab_count), entries_(layout.block_count) {
  for (Block block = 0; block < block_count(); ++block) {
    layout.slots[block] = kNoSlot, layout.is_kept[block] = false;
    if (layout.slab_of[block] < 0) continue;
    entries_[block].index_in_slab = slab_of(block).blocks.size();
    slab_of(block).blocks.push_back(block);
  }
  for (int32_t index = 0; index < layout.slab_count; ++index) {
    Slab& slab = slabs_[index];
    static_cast<DeviceSlab&>(slab) = layout.slabs[index];
    slab.kept = slab.ring = Ranking(slab.blocks.size());
    slab.last_reads.resize(slab.slots);
    for (int32_t slot = slab.slots; slot--;) slab.empty.push_back(slot);
  }
}

void DeviceSlots::warm(const Visit& visit) {
  const double rate = 1 - std::exp2(-visit.tokens / layout_.half_life_tokens), token_share = 1.0 / visit.tokens;
  for (int32_t index = 0; index < visit.size; ++index) {
    double& heat = layout_.heat[visit.first + index];
    heat += rate * (visit.counts[index] * token_share - heat);
    if (is_kept(visit.first + index)) rerank(visit.first + index);
  }
}

void DeviceSlots::rerank(Block block) {
  const Entry& entry = entries_[block];
  Slab& slab = slab_of(block);
  slab.kept.set(entry.index_in_slab, is_kept(block) ? layout_.heat[block] : kUnranked);
  slab.ring.set(entry.index_in_slab, has(block) && !is_kept(block) && !entry.pins ? entry.let_go_at : kUnranked);
}

bool DeviceSlots::deserves_cache_slot(Block block) const {
  const Slab& slab = slab_of(block);
  if (slab.kept_count < slab.cache_slots) return true;
  return layout_.heat[block] > layout_.hysteresis_factor * slab.kept.least_rank() + layout_.hysteresis_margin;
}

void DeviceSlots::keep_if_deserving(Block block) {
  if (is_kept(block) || !deserves_cache_slot(block)) return;
  const Slab& slab = slab_of(block);
  if (slab.kept_count == slab.cache_slots) set_kept(slab.blocks[slab.kept.least_entry()], false);
  set_kept(block, true);
}

bool DeviceSlots::claim(Block block, std::optional<Block>& victim) {
  Slab& slab = slab_of(block);
  if (slab.empty.empty()) {
    if (slab.ring.least_rank() == kUnranked) return false;
    drop(*(victim = slab.blocks[slab.ring.least_entry()]));
  }
  layout_.slots[block] = slab.empty.back();
  slab.empty.pop_back();
  entries_[block].let_go_at = ++clock_;
  rerank(block);
  return true;
}

void DeviceSlots::pin(Block block) {
  ++entries_[block].pins;
  rerank(block);
}

void DeviceSlots::unpin(Block block) {
  --entries_[block].pins;
  entries_[block].let_go_at = ++clock_;
  rerank(block);
}

void DeviceSlots::keep_only(const Blocks& hot) {
  std::vector<bool> stays(block_count());
  for (Block block : hot) stays[block] = true;
  for (Block block = 0; block < block_count(); ++block) {
    entries_[block].pins = 0;
    if (has(block) && !stays[block]) drop(block);
  }
}

Blocks DeviceSlots::unpinned() const {
  std::vector<std::pair<double, Block>> by_heat;  // A copy, since Python changes the heat with no lock.
  for (Block block = 0; block < block_count(); ++block) {
    if (has(block) && !entries_[block].pins) by_heat.emplace_back(layout_.heat[block], block);
  }
  std::sort(by_heat.begin(), by_heat.end());
  Blocks blocks;
  for (const auto& [_, block] : by_heat) blocks.push_back(block);
  return blocks;
}

void DeviceSlots::set_kept(Block block, bool is_kept) {
  slab_of(block).kept_count += is_kept - layout_.is_kept[block];
  layout_.is_kept[block] = is_kept;
  rerank(block);
}

void DeviceSlots::drop(Block block) {
  slab_of(block).empty.push_back(layout_.slots[block].exchange(kNoSlot));
  set_kept(block, false);
}

}  // namespace colibri
