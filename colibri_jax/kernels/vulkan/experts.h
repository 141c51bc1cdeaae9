// A layer's experts on a Vulkan queue.
//
//     tokens -> prepare -> gate and up -> prepare, with the activation -> down -> outputs
//
// These steps are recorded once for each program and tile. Their sizes and their tasks are read from memory that the
// host fills, so a layer takes one submission of a command buffer that never changes.
#pragma once

#include <future>
#include <map>

#include "slabs.h"

namespace colibri::vk {

// As in library.py, like the two below.
struct Shader {
  const uint32_t *code, *constants;
  int32_t code_words, constant_count;
};

struct Program {
  Shader prepare_tokens, prepare_hidden, products[3];
  int32_t width, hidden_width, has_up;
};

// The room for the tokens of one submission, in bytes, as scratch.py works it out.
struct Scratch {
  int64_t tokens, items;
  int64_t x, biases, prepared_x, hidden, prepared_hidden, outputs, tables, staging;
};

class Experts final : public ExpertDevice {
 public:
  Experts(const Options& options, const Scratch& scratch, const std::vector<SlabShape>& shapes);
  ~Experts() override;

  // Compiles it, and gives its number.
  int32_t add(const Program& program);
  int64_t allocated_bytes() const { return gpu_.allocated_bytes; }

  bool imports() const override { return gpu_.options.imports; }
  void copy(Slot slot, const uint8_t* block) override { slabs_.copy(slot, block); }
  void import(Slot slot, const uint8_t* block) override { slabs_.import(slot, block); }
  void forget(Slot slot) override { slabs_.forget(slot); }
  void start(std::vector<Group> groups, const Choices& choices) override;
  void finish() override;

 private:
  struct Recorded {
    int32_t width, hidden_width;
    CommandBuffer for_single_items, for_tiles;
  };

  Pipeline pipeline_of(const Shader& shader, uint32_t tile);
  CommandBuffer record(const Program& program, uint32_t tile);
  void submit(const Group& group, int32_t first_token);
  void collect();

  Gpu gpu_;
  const Scratch scratch_;
  Slabs slabs_;
  Memory inputs_, between_, outputs_;
  PipelineLayout layout_ = nullptr;
  std::map<std::pair<const uint32_t*, std::vector<uint32_t>>, Pipeline> pipelines_;
  std::vector<Recorded> programs_;
  Commands commands_;

  Choices choices_{};
  std::vector<int32_t> item_choices_;  // Of the submission that runs.
  int64_t output_width_ = 0;
  std::future<void> several_submissions_;
};

}  // namespace colibri::vk
