#include "slabs.h"

#include <algorithm>
#include <cstring>

namespace colibri::vk {

Slabs::Slabs(Gpu& gpu, const std::vector<SlabShape>& shapes, int64_t staging_bytes)
    : gpu_(gpu), staging_bytes_(staging_bytes), commands_(gpu, 1) {
  const bool imports = gpu.options.imports;
  if (!imports) staging_.emplace(gpu, staging_bytes, Memory::kStaging);
  for (const auto& [block_bytes, slots] : shapes) {
    const int64_t piece_slots = imports ? 1 : std::max<int64_t>(gpu.options.largest_buffer_bytes / block_bytes, 1);
    Slab& slab = slabs_.emplace_back(Slab{block_bytes, piece_slots, {}});
    for (int64_t first = 0; first < slots; first += piece_slots) {
      const int64_t nbytes = std::min(piece_slots, slots - first) * block_bytes;
      slab.pieces.push_back(imports ? nullptr : std::make_unique<Memory>(gpu, nbytes, Memory::kOnDevice));
    }
  }
}

Address Slabs::address(Slot slot) const {
  const Slab& slab = slabs_[slot.slab];
  return slab.piece(slot).address + slab.offset(slot);
}

void Slabs::copy(Slot slot, const uint8_t* block) {
  const Slab& slab = slabs_[slot.slab];
  for (int64_t done = 0; done < slab.block_bytes; done += staging_bytes_) {
    const BufferCopy part{0, slab.offset(slot) + done, uint64_t(std::min(staging_bytes_, slab.block_bytes - done))};
    std::memcpy(staging_->mapped, block + done, part.nbytes);
    commands_.record(copying_,
                     [&] { gpu_.loader.copy(copying_, staging_->buffer, slab.piece(slot).buffer, 1, &part); });
    commands_.submit(copying_);
    commands_.wait();
  }
}

void Slabs::import(Slot slot, const uint8_t* block) {
  Slab& slab = slabs_[slot.slab];
  slab.pieces[slot.index] = std::make_unique<Memory>(gpu_, slab.block_bytes, block);
}

}  // namespace colibri::vk
