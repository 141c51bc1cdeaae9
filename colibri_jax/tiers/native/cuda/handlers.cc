// A walk over a GPU's tier as XLA's handlers. in_step.py is their only caller, and describes their operands.
//
// They run on the host while the GPU is still busy with earlier kernels, and only `compute_picked` waits for it.
#include "device.h"

#define COLIBRI_HANDLER(name, ...)                                                                            \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* colibri_device_##name(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(colibri_device_##name, name,                                                  \
                                ffi::Ffi::Bind()                                                              \
                                    .Ctx<ffi::PlatformStream<Stream>>()                                       \
                                    .Attr<int32_t>("device") __VA_ARGS__.RemainingArgs()                      \
                                    .RemainingRets())

namespace colibri::cuda {
namespace {

using Words = ffi::Span<const int64_t>;

// Holds the walk's lock for the length of a handler.
struct Step {
  Device& device;
  Walk& walk;
  const Stream stream;
  const std::unique_lock<std::mutex> lock = walk.lock();
  const bool is_short = walk.tokens() <= device.setup.short_tokens;

  Step(int32_t number, Stream stream) : device(numbered_device(number)), walk(*device.walk), stream(stream) {
    device.link.compute_stream = stream;
    device.tier.set_placing(is_short ? Placing::kQuickest : Placing::kUploadAll);
  }

  ~Step() {
    device.link.compute_stream.reset();
    device.tier.set_placing(Placing::kUploadAll);
  }

  // With no tokens, the kernels that follow read no weight and change no state.
  void give_count(DeviceAddress count) const {
    device.setup.launcher->driver.fill_words(count, walk.has_failed() ? 0 : walk.tokens(), 1, stream);
  }
};

// The operands are the ticket and the wanted places. The results are the count and the places.
ffi::Error lease_all(Stream stream, int32_t number, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return reporting_failure([&] {
    const Step step(number, stream);
    const std::vector<DeviceAddress> buffers = addresses_of(operands, results);
    const DeviceAddress count = buffers[operands.size()], places = buffers[operands.size() + 1];
    const int32_t place_words = operands.get<ffi::AnyBuffer>(1)->element_count();
    if (!step.walk.has_failed()) step.walk.lease_all(step.walk.next_stage(), step.walk.tokens());
    if (step.walk.has_failed()) {
      step.device.setup.launcher->driver.fill_words(places, 0, place_words, stream);
    } else {
      const Stage& stage = step.walk.stage_at(step.walk.stage());
      std::vector<int32_t> slots(stage.size);
      for (int32_t index = 0; index < stage.size; ++index) slots[index] = step.walk.slot(stage.first + index);
      step.device.courier.fill_places(stream, places, buffers[1], place_words, 2, stage.first, slots);
    }
    step.give_count(count);
  });
}

// As `_Layer` in in_step.py: the numbers of some buffers, and some sizes. For each group of experts, two more numbers
// follow it: those of the wanted places and of the places that its kernels read.
struct Layer {
  int64_t count, picks, guesses, x, outputs;
  int64_t top_k, width;
};

class PickedExperts {
 public:
  PickedExperts(const Step& step, Words layer, Program wave, std::vector<DeviceAddress> buffers)
      : step_(step),
        device_(step.device),
        layer_(*reinterpret_cast<const Layer*>(layer.begin())),
        groups_(layer.begin() + sizeof(Layer) / sizeof(int64_t), layer.end()),
        wave_(wave),
        buffers_(std::move(buffers)) {}

  void compute(const Program& prelude) {
    Walk& walk = step_.walk;
    const int32_t number = walk.next_stage(), tokens = walk.tokens(), top_k = layer_.top_k;
    const int32_t pick_count = tokens * top_k, guess_count = layer_.guesses < 0 ? 0 : pick_count;
    stage_ = walk.stage_at(number);
    device_.courier.ask_for(step_.stream,
                            {buffers_[layer_.picks], guess_count ? buffers_[layer_.guesses] : 0, buffers_[layer_.x],
                             pick_count, guess_count, step_.is_short ? tokens * int32_t(layer_.width) : 0});
    prelude.run(*device_.setup.launcher, step_.stream, buffers_);

    // The GPU starts on the experts that it has, before the host knows which were picked.
    std::vector<int32_t> done(stage_.size, kNoSlot);
    if (step_.is_short) device_.tier.landed_slots(stage_.first, stage_.size, done.data());
    on_device(done);

    picks_ = device_.courier.report();
    x_ = reinterpret_cast<const float*>(picks_ + pick_count + guess_count);
    walk.lease_picked(number, {picks_, tokens, top_k}, {picks_ + pick_count, guess_count / top_k, top_k});
    for (; !walk.held().empty(); walk.lease_more()) {
      std::vector<int32_t> slots(stage_.size, kNoSlot);
      Blocks for_host;
      for (Block block : walk.held()) {
        const int32_t slot = walk.slot(block), expert = block - stage_.first;
        if (slot == kNoSlot) for_host.push_back(block);
        if (done[expert] == kNoSlot) slots[expert] = slot;
      }
      on_device(slots);
      on_host(for_host);
    }
  }

  DeviceAddress count() const { return buffers_[layer_.count]; }

 private:
  void on_device(const std::vector<int32_t>& slots) const {
    if (std::count(slots.begin(), slots.end(), kNoSlot) == stage_.size) return;
    for (size_t group = 0; group < groups_.size(); group += 2) {
      const DeviceAddress wanted = buffers_[groups_[group]], places = buffers_[groups_[group + 1]];
      device_.courier.fill_places(step_.stream, places, wanted, 4 * stage_.size, 4, stage_.first, slots);
    }
    wave_.run(*device_.setup.launcher, step_.stream, buffers_);
  }

  void on_host(const Blocks& blocks) const {
    if (blocks.empty()) return;
    const DeviceSetup& setup = device_.setup;
    const int32_t tokens = step_.walk.tokens(), top_k = layer_.top_k;
    std::map<const HostExperts*, std::vector<const uint8_t*>> memories;
    std::vector<int32_t> choices;
    for (Block block : blocks) {
      auto& memory = memories.try_emplace(device_.experts_of[block], stage_.size).first->second;
      memory[block - stage_.first] = device_.tier.host_memory(block);
      for (int32_t choice = 0; choice < tokens * top_k; ++choice) {
        if (picks_[choice] == block - stage_.first) choices.push_back(choice);
      }
    }
    const double started_at = now_s();
    for (const auto& [experts, memory] : memories) {
      setup.compute_experts(setup.instruction_set, setup.threads, experts, memory.data(), stage_.size, x_, picks_,
                            tokens, top_k, device_.courier.host_outputs());
    }
    device_.tier.note_host_time(blocks, now_s() - started_at);
    device_.courier.send_outputs(step_.stream, buffers_[layer_.outputs], choices, layer_.width);
  }

  const Step& step_;
  Device& device_;
  const Layer layer_;
  const std::vector<int64_t> groups_;
  const Program wave_;
  const std::vector<DeviceAddress> buffers_;
  Stage stage_{};
  const int32_t* picks_ = nullptr;
  const float* x_ = nullptr;
};

ffi::Error compute_picked(Stream stream, int32_t number, Words layer, std::string_view prelude_kernels,
                          Words prelude_words, std::string_view kernels, Words words, ffi::RemainingArgs operands,
                          ffi::RemainingRets results) {
  return reporting_failure([&] {
    const Step step(number, stream);
    PickedExperts experts(step, layer, {kernels, words}, addresses_of(operands, results));
    if (!step.walk.has_failed()) experts.compute({prelude_kernels, prelude_words});
    step.give_count(experts.count());
  });
}

// Of the next routed stage, or with `ahead`, of the one after it. The operands are there to order the call.
ffi::Error are_at_hand(Stream stream, int32_t number, int32_t ahead, ffi::RemainingArgs, ffi::RemainingRets results) {
  return reporting_failure([&] {
    const Step step(number, stream);
    const ffi::AnyBuffer answers = **results.get<ffi::AnyBuffer>(0);
    std::vector<int32_t> found(answers.element_count());
    if (!step.walk.has_failed()) {
      const Stage& stage = step.walk.stage_at(step.walk.upcoming_routed(ahead));
      for (size_t index = 0; index < found.size(); ++index) found[index] = step.walk.is_at_hand(stage.first + index);
    }
    step.device.courier.send(stream, reinterpret_cast<DeviceAddress>(answers.untyped_data()), found);
  });
}

}  // namespace

// clang-format off
COLIBRI_HANDLER(lease_all, );
COLIBRI_HANDLER(compute_picked, .Attr<Words>("layer").Attr<std::string_view>("prelude_kernels")
                                .Attr<Words>("prelude_words").Attr<std::string_view>("kernels").Attr<Words>("words"));
COLIBRI_HANDLER(are_at_hand, .Attr<int32_t>("ahead"));
// clang-format on

}  // namespace colibri::cuda
