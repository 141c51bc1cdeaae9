// The slots of a Vulkan device: memory of its own that blocks are copied into, or the host's slots themselves.
#pragma once

#include <memory>
#include <optional>

#include "expert_device.h"
#include "gpu.h"

namespace colibri::vk {

// As in library.py.
struct SlabShape {
  int64_t block_bytes, slots;
};

class Slabs {
 public:
  Slabs(Gpu& gpu, const std::vector<SlabShape>& shapes, int64_t staging_bytes);

  Address address(Slot slot) const;
  void copy(Slot slot, const uint8_t* block);
  void import(Slot slot, const uint8_t* block);
  void forget(Slot slot) { slabs_[slot.slab].pieces[slot.index].reset(); }

 private:
  // As few pieces as the limit on a buffer allows, or one for each slot that is imported.
  struct Slab {
    int64_t block_bytes, piece_slots;
    std::vector<std::unique_ptr<Memory>> pieces;

    const Memory& piece(Slot slot) const { return *pieces[slot.index / piece_slots]; }
    uint64_t offset(Slot slot) const { return slot.index % piece_slots * block_bytes; }
  };

  Gpu& gpu_;
  const int64_t staging_bytes_;
  std::vector<Slab> slabs_;
  std::optional<Memory> staging_;
  Commands commands_;
  const CommandBuffer copying_ = commands_.add();
};

}  // namespace colibri::vk
