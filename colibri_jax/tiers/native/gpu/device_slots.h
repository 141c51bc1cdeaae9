// Which block lies in which slot of a GPU. The twin of `DevicePool` in tiers/device/pool.py, which describes the
// scheme.
#pragma once

#include <optional>

#include "../lender.h"
#include "../ranking.h"
#include "link.h"

namespace colibri {

// As in library.py.
struct DeviceSlab {
  uint64_t address;
  int64_t block_bytes;
  int32_t slots;
  int32_t cache_slots;  // The others are its ring. A slab for hot blocks has no ring, and a slot for each.
};

// As in library.py. The arrays have an entry for each block, and Python reads them with no lock.
struct DeviceLayout {
  const DeviceSlab* slabs;
  int32_t slab_count, block_count;
  const int32_t* slab_of;  // -1 for a block that never goes to the GPU.
  std::atomic<int32_t>* slots;
  bool* is_kept;
  double* heat;
  double half_life_tokens, hysteresis_factor, hysteresis_margin;
};

// It has no lock of its own, and makes no call to the driver.
class DeviceSlots {
 public:
  explicit DeviceSlots(const DeviceLayout& layout);

  int32_t block_count() const { return layout_.block_count; }
  int32_t slot(Block block) const { return layout_.slots[block].load(std::memory_order_relaxed); }
  bool has(Block block) const { return slot(block) != kNoSlot; }
  bool is_kept(Block block) const { return layout_.is_kept[block]; }
  int64_t size(Block block) const { return slab_of(block).block_bytes; }
  bool has_slab(Block block) const { return layout_.slab_of[block] >= 0; }
  DevicePlace place(Block block) const {
    return {layout_.slab_of[block], slot(block), slab_of(block).address + slot(block) * size(block), size(block)};
  }
  // The point of the computing stream after which nothing reads the block's slot.
  Mark& last_read(Block block) { return slab_of(block).last_reads[slot(block)]; }

  void warm(const Visit& visit);
  // The block's heat has changed.
  void rerank(Block block);
  bool deserves_cache_slot(Block block) const;
  void keep_if_deserving(Block block);

  // Give an absent block a slot of the ring, unless all are pinned. `victim` is the block that had it.
  bool claim(Block block, std::optional<Block>& victim);
  void pin(Block block);
  void unpin(Block block);
  // Forget every pin, and all blocks but these.
  void keep_only(const Blocks& hot);
  // Those that have a slot and no pin, the coldest first.
  Blocks unpinned() const;
  void drop(Block block);

 private:
  struct Slab : DeviceSlab {
    Blocks blocks;
    Ranking kept{0};  // Of `blocks`: the heat of those that have a cache slot.
    Ranking ring{0};  // When each of the others was last let go, unless it is pinned.
    std::vector<int32_t> empty;
    std::vector<Mark> last_reads;
    int32_t kept_count = 0;
  };

  struct Entry {
    int32_t index_in_slab = 0, pins = 0;
    double let_go_at = 0;
  };

  Slab& slab_of(Block block) { return slabs_[layout_.slab_of[block]]; }
  const Slab& slab_of(Block block) const { return slabs_[layout_.slab_of[block]]; }
  void set_kept(Block block, bool is_kept);

  const DeviceLayout layout_;
  std::vector<Slab> slabs_;
  std::vector<Entry> entries_;
  double clock_ = 0;
};

}  // namespace colibri
