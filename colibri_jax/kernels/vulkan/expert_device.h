// What the tier sees of a Vulkan device. It lies in another library, so all of it is virtual. A failure is thrown.
#pragma once

#include <vector>

#include "../cpu/host_experts.h"

namespace colibri::vk {

// As in library.py.
struct Slot {
  int32_t slab, index;  // The index is negative for an expert that is not to be computed.
};

// As `colibri_compute_experts` takes it. As in library.py.
struct Choices {
  const float* x;
  const int32_t* chosen;
  float* outputs;
  int32_t tokens, top_k;
};

// Those of a layer's experts that are packed alike.
struct Group {
  const HostExperts* experts;
  int32_t program;
  std::vector<Slot> slots;  // For each expert of the layer.
};

class ExpertDevice {
 public:
  virtual ~ExpertDevice() = default;

  // Whether slots are filled by `import`, and not by `copy`.
  virtual bool imports() const = 0;
  // One thread at a time may copy, while another computes with other slots. It returns once the block has landed.
  virtual void copy(Slot slot, const uint8_t* block) = 0;
  // The block's memory must stay until `forget`.
  virtual void import(Slot slot, const uint8_t* block) = 0;
  virtual void forget(Slot slot) = 0;

  // The rows of `outputs` for these groups' choices are written by the time that `finish` returns, and no others.
  virtual void start(std::vector<Group> groups, const Choices& choices) = 0;
  virtual void finish() = 0;
};

}  // namespace colibri::vk
