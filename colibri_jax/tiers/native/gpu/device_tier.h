// A GPU's tier: leases over its slots, which its link fills from the host tier.
//
//     the host's lease -> staged -> uploading -> ready
//                            `----> for the host to compute
//
// An upload holds a pin in the host tier until it is seen to have landed. If the link makes no copy, that pin lasts for
// as long as the block has its slot. A block that has no slab is lent on the host.
//
// Any thread may call it, as far as its link allows. What the link throws passes through.
#pragma once

#include "../tier.h"
#include "device_slots.h"

namespace colibri {

// What decides where an expert that is only in the host's memory is computed. As in library.py.
struct Rates {
  double upload_bytes_s;
  double host_bytes_s;  // For one token. Each expert that the host computes corrects it.
};

// Where a lease puts an expert that only the host has. As in library.py.
enum class Placing : int32_t {
  kUploadAll,
  kQuickest,     // On the side that would be done with it first.
  kMigrateOnly,  // On the host. One that deserves a cache slot is uploaded for later.
};

class DeviceTier : public Lender {
 public:
  // A long step takes at most `wave_blocks` at a time, so that the rest of the ring is filled meanwhile.
  DeviceTier(Tier& host, Link& link, const DeviceLayout& layout, int32_t wave_blocks, Rates& rates);

  int32_t block_count() const override { return slots_.block_count(); }
  // The host's for a block that has no slab, and `kNoSlot` for any other that was lent on the host.
  int32_t slot(Block block) const override;
  bool lacks_any(Block first, int32_t count) const override;
  bool is_at_hand(Block block) const override { return slots_.has(block) || host_.is_at_hand(block); }
  void rerank(const Visit& visit, const double* worth) override;
  void begin_lease(const std::vector<Use>& uses, const Blocks& ahead) override;
  Taken take(Blocks& blocks, bool together, double timeout_s) override;
  void unpin(const Blocks& blocks) override;
  void end_lease() override;
  void stop(bool is_stopped) override { host_.stop(is_stopped); }

  // Between leases.
  void set_placing(Placing placing);
  bool is_on_host(Block block) const { return states_[block].is_on_host; }
  // One more pin for blocks that were lent on the device, which `unpin` takes back.
  void pin_on_device(const Blocks& blocks);
  // With no block pinned: empty every slot, and lend from the host alone from now on.
  void give_up_device();
  // If the link makes no copy: let the coldest blocks go until at most `nbytes` of the host's are held, and stay within
  // that. Gives what is held, which is more if a lease has pinned more.
  int64_t limit_imports(int64_t nbytes);
  void mark_as_expert(Block block) { states_[block].is_expert = true; }
  // The heat of these has been changed from outside.
  void rerank(Block first, int32_t count);
  // The slots of those that have landed, and otherwise `kNoSlot`. The next lease evicts none that it uses.
  void landed_slots(Block first, int32_t count, int32_t* slots);
  const uint8_t* host_memory(Block block) const { return host_.memory(block); }
  void note_host_time(const Blocks& blocks, double seconds);
  // Wait for every upload, which frees their slots in the host tier.
  void land_all();
  // After an interrupt: forget every lease and pin, and all blocks but `hot`.
  void keep_only(const Blocks& hot);

 private:
  using Lock = std::lock_guard<std::mutex>;

  struct State {
    Mark upload = 0;
    int32_t tokens = 0;
    bool is_expert = false;
    bool is_on_host = false;  // For this lease.
    bool is_early = false;    // It is pinned for a lease that is expected.
  };

  struct Upload {
    Block block;
    Mark mark;
  };

  bool may_move(Block block) const {
    return has_device_ && slots_.has_slab(block) && imported_bytes_ + slots_.size(block) <= import_limit_bytes_;
  }
  bool is_short() const { return placing_ != Placing::kUploadAll; }
  void let_go_in_place(Block block, const DevicePlace& place);
  void stage(const Blocks& arrived);
  void place_staged();
  bool is_quicker_on_host(Block block) const;
  double host_cost_bytes(Block block) const;
  bool upload(Block block);
  void upload_early();
  bool give_up_early(const Blocks& still_expected = {});
  void hand_over(Blocks& blocks, bool together);
  void reap();
  void drop_lease();

  std::mutex mutex_;
  Tier& host_;
  Link& link_;
  DeviceSlots slots_;
  std::vector<State> states_;
  const int32_t wave_blocks_;
  Rates& rates_;
  Placing placing_ = Placing::kUploadAll;
  bool has_device_ = true;
  std::deque<Upload> uploads_;  // Oldest first.
  int64_t uploading_bytes_ = 0, imported_bytes_ = 0, import_limit_bytes_ = INT64_MAX;

  size_t awaited_count_ = 0;  // Of the host's lease.
  std::deque<Block> staged_, ready_, ahead_;
  Blocks for_host_, early_;
};

}  // namespace colibri
