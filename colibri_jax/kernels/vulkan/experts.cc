#include "experts.h"

#include <algorithm>
#include <cstring>

namespace colibri::vk {
namespace {

constexpr uint32_t kRun = 32, kRowsPerGroup = 64, kTileItems = 8, kTileConstant = 1;
enum Matrix : uint32_t { kGate, kUp, kDown };
enum Phase { kPrepareTokens, kGateAndUp, kPrepareHidden, kDownPhase, kPhases };

// As in operands.glsl.
struct Task {
  Address block;
  uint32_t first_item, item_count, offsets[3], first_bias;
};

struct Operands {
  Address tasks, item_tokens, biases, first, second, target;
  uint32_t matrix, bias_offset;
};

struct GroupCounts {
  uint32_t x, y, z = 1, padding = 0;
};

// Where each part of the inputs starts. The group counts of the phases come first.
struct InputOffsets {
  int64_t tasks, item_tokens, x, biases, end;

  explicit InputOffsets(const Scratch& scratch)
      : tasks(kPhases * sizeof(GroupCounts)),
        item_tokens(tasks + scratch.items * sizeof(Task)),
        x(scratch.tables),
        biases(x + scratch.x),
        end(biases + scratch.biases) {}
};

uint32_t groups_for(uint32_t count, uint32_t per_group) { return (count + per_group - 1) / per_group; }

template <typename T>
void write(const Memory& memory, int64_t offset, const T* values, size_t count) {
  std::memcpy(memory.mapped + offset, values, count * sizeof(T));
}

}  // namespace

Experts::Experts(const Options& options, const Scratch& scratch, const std::vector<SlabShape>& shapes)
    : gpu_(options),
      scratch_(scratch),
      slabs_(gpu_, shapes, scratch.staging),
      inputs_(gpu_, InputOffsets(scratch).end, Memory::kForHostToWrite),
      between_(gpu_, scratch.prepared_x + 2 * scratch.hidden + scratch.prepared_hidden, Memory::kOnDevice),
      outputs_(gpu_, scratch.outputs, Memory::kForHostToRead),
      commands_(gpu_, 0) {
  const PushConstantRange range{kComputeShader, 0, sizeof(Operands)};
  PipelineLayoutCreateInfo info;
  info.ranges = &range;
  gpu_.loader.new_layout(gpu_.device, &info, nullptr, &layout_);
}

Experts::~Experts() {
  for (const auto& [_, pipeline] : pipelines_) gpu_.loader.delete_pipeline(gpu_.device, pipeline, nullptr);
  gpu_.loader.delete_layout(gpu_.device, layout_, nullptr);
}

int32_t Experts::add(const Program& program) {
  programs_.push_back({program.width, program.hidden_width, record(program, 1), record(program, kTileItems)});
  return programs_.size() - 1;
}

// `tile` is zero for a shader that has none.
Pipeline Experts::pipeline_of(const Shader& shader, uint32_t tile) {
  std::vector<uint32_t> constants(shader.constants, shader.constants + shader.constant_count);
  if (tile) constants[kTileConstant] = tile;
  Pipeline& pipeline = pipelines_[{shader.code, constants}];
  if (pipeline) return pipeline;

  std::vector<SpecializationMapEntry> entries;
  for (uint32_t id = 0; id < constants.size(); ++id) entries.push_back({id, 4 * id, 4});
  const SpecializationInfo specialization{uint32_t(entries.size()), entries.data(), 4 * entries.size(),
                                          constants.data()};
  ShaderModuleCreateInfo module;
  module.nbytes = 4 * shader.code_words, module.code = shader.code;
  ComputePipelineCreateInfo info;
  info.stage.specialization = &specialization, info.layout = layout_;
  gpu_.loader.new_module(gpu_.device, &module, nullptr, &info.stage.module);
  const int result = gpu_.loader.new_pipelines.unchecked(gpu_.device, nullptr, 1, &info, nullptr, &pipeline);
  gpu_.loader.delete_module(gpu_.device, info.stage.module, nullptr);
  check("vkCreateComputePipelines", result);
  return pipeline;
}

CommandBuffer Experts::record(const Program& program, uint32_t tile) {
  const Loader& loader = gpu_.loader;
  const CommandBuffer commands = commands_.add();
  const InputOffsets offsets(scratch_);
  const Address prepared_x = between_.address, gate = prepared_x + scratch_.prepared_x, up = gate + scratch_.hidden;
  const Address prepared_hidden = up + scratch_.hidden, inputs = inputs_.address;

  const auto dispatch = [&](Phase phase, Pipeline pipeline, Address first, Address target, Matrix matrix = kGate) {
    const Operands operands{
        inputs + offsets.tasks,       inputs + offsets.item_tokens, inputs + offsets.biases, first, up, target, matrix,
        matrix * program.hidden_width};
    loader.bind_pipeline(commands, kComputeBindPoint, pipeline);
    loader.push(commands, layout_, kComputeShader, 0, sizeof operands, &operands);
    loader.dispatch_indirect(commands, inputs_.buffer, phase * sizeof(GroupCounts));
  };
  const auto then = [&](Flags stage, Flags access) {
    MemoryBarrier barrier;
    barrier.earlier_access = kShaderWrite | kTransferWrite, barrier.later_access = access;
    loader.barrier(commands, kComputeStage | kTransferStage, stage, 0, 1, &barrier, 0, nullptr, 0, nullptr);
  };
  commands_.record(commands, [&] {
    dispatch(kPrepareTokens, pipeline_of(program.prepare_tokens, 0), inputs + offsets.x, prepared_x);
    then(kComputeStage, kShaderRead | kShaderWrite);
    dispatch(kGateAndUp, pipeline_of(program.products[kGate], tile), prepared_x, gate);
    if (program.has_up) dispatch(kGateAndUp, pipeline_of(program.products[kUp], tile), prepared_x, up, kUp);
    then(kComputeStage, kShaderRead | kShaderWrite);
    dispatch(kPrepareHidden, pipeline_of(program.prepare_hidden, 0), gate, prepared_hidden);
    then(kComputeStage, kShaderRead | kShaderWrite);
    dispatch(kDownPhase, pipeline_of(program.products[kDown], tile), prepared_hidden, outputs_.address, kDown);
    then(kHostStage, kHostRead);
  });
  return commands;
}

// What does not fit one submission is fed to the device by a thread, so that the caller is free meanwhile.
void Experts::start(std::vector<Group> groups, const Choices& choices) {
  choices_ = choices;
  if (groups.size() == 1 && choices.tokens <= scratch_.tokens) return submit(groups[0], 0);
  if (groups.empty()) return;
  several_submissions_ = std::async(std::launch::async, [this, groups = std::move(groups)] {
    for (const Group& group : groups) {
      for (int32_t first = 0; first < choices_.tokens; first += scratch_.tokens) submit(group, first), collect();
    }
  });
}

void Experts::finish() { several_submissions_.valid() ? several_submissions_.get() : collect(); }

void Experts::submit(const Group& group, int32_t first_token) {
  const Recorded& program = programs_.at(group.program);
  const auto& [x, chosen, _, all_tokens, top_k] = choices_;
  const uint32_t tokens = std::min<int64_t>(scratch_.tokens, all_tokens - first_token);
  const int32_t expert_count = group.slots.size();
  item_choices_.clear();
  for (int32_t choice = first_token * top_k; choice < int32_t(first_token + tokens) * top_k; ++choice) {
    const int32_t expert = chosen[choice];
    if (expert >= 0 && expert < expert_count && group.slots[expert].index >= 0) item_choices_.push_back(choice);
  }
  if (item_choices_.empty()) return;
  std::stable_sort(item_choices_.begin(), item_choices_.end(),
                   [chosen = chosen](int32_t one, int32_t other) { return chosen[one] < chosen[other]; });

  const InputOffsets offsets(scratch_);
  const uint32_t items = item_choices_.size(), width = program.width, hidden = program.hidden_width;
  const auto expert_of = [&](uint32_t item) { return choices_.chosen[item_choices_[item]]; };
  uint32_t experts = 1;
  for (uint32_t item = 1; item < items; ++item) experts += expert_of(item) != expert_of(item - 1);
  const uint32_t tile = items > 2 * experts ? kTileItems : 1;  // A tile costs as much however few items it has.

  std::vector<Task> tasks;
  std::vector<uint32_t> item_tokens;
  for (uint32_t item = 0, first_bias = 0, bias_count = 0; item < items; ++item) {
    const int32_t expert = expert_of(item);
    const bool is_new = !item || expert != expert_of(item - 1);
    if (is_new) first_bias = bias_count;
    for (uint32_t matrix = kGate; is_new && matrix <= kDown && group.experts->biases[matrix]; ++matrix) {
      const int64_t rows = matrix == kDown ? width : hidden;
      write(inputs_, offsets.biases + 4 * bias_count, group.experts->biases[matrix] + expert * rows, rows);
      bias_count += rows;
    }
    if (is_new || tasks.back().item_count == tile) {
      Task& task = tasks.emplace_back(Task{slabs_.address(group.slots[expert]), item, 0, {}, first_bias});
      std::copy_n(group.experts->places + 4 * expert + 1, 3, task.offsets);
    }
    ++tasks.back().item_count;
    item_tokens.push_back(item_choices_[item] / top_k - first_token);
  }
  const GroupCounts counts[kPhases] = {{groups_for(width, kRun), tokens},
                                       {groups_for(hidden, kRowsPerGroup), uint32_t(tasks.size())},
                                       {groups_for(hidden, kRun), items},
                                       {groups_for(width, kRowsPerGroup), uint32_t(tasks.size())}};
  write(inputs_, 0, counts, kPhases);
  write(inputs_, offsets.tasks, tasks.data(), tasks.size());
  write(inputs_, offsets.item_tokens, item_tokens.data(), items);
  write(inputs_, offsets.x, x + int64_t(first_token) * width, size_t(tokens) * width);
  output_width_ = width;
  commands_.submit(tile > 1 ? program.for_tiles : program.for_single_items);
}

void Experts::collect() {
  commands_.wait();
  const auto* row = reinterpret_cast<const float*>(outputs_.mapped);
  for (int32_t choice : item_choices_) {
    std::copy_n(row, output_width_, choices_.outputs + choice * output_width_);
    row += output_width_;
  }
  item_choices_.clear();
}

}  // namespace colibri::vk
