// A routed layer's lease and experts as one handler of XLA's. in_step.py is its only caller.
#include <cstring>

#include "../../../kernels/exports.h"
#include "../walk.h"
#include "vulkan_tier.h"
#include "xla/ffi/api/ffi.h"

namespace colibri::vk {
namespace {

namespace ffi = xla::ffi;

using Ints = ffi::Buffer<ffi::S32>;
using Floats = ffi::Buffer<ffi::F32>;

// The remaining operands are there to order the call.
ffi::Error compute_picked(Floats, ffi::Buffer<ffi::U8> address, Ints count, Ints stage, Floats x, Ints picks,
                          Ints guesses, ffi::RemainingArgs, ffi::Result<Floats> outputs, ffi::Result<Ints> new_count) {
  Walk* walk;
  std::memcpy(&walk, address.typed_data(), sizeof walk);
  const auto locked = walk->lock();
  const int32_t number = *stage.typed_data(), top_k = picks.dimensions()[1];
  const int32_t tokens = std::min<int64_t>(*count.typed_data(), picks.dimensions()[0]);
  if (!walk->is_stage(number)) return ffi::Error::InvalidArgument("a lease names a stage that the walk does not have");
  if (tokens && !walk->has_failed()) {
    const int32_t guessed_tokens = std::min<int64_t>(tokens, guesses.dimensions()[0]);
    walk->lease_picked(number, {picks.typed_data(), tokens, top_k}, {guesses.typed_data(), guessed_tokens, top_k});
    const Choices choices{x.typed_data(), picks.typed_data(), outputs->typed_data(), tokens, top_k};
    const Stage& experts = walk->stage_at(number);
    static_cast<VulkanTier&>(walk->lender()).compute(*walk, experts.first, experts.size, choices);
  }
  *new_count->typed_data() = walk->has_failed() ? 0 : tokens;
  return ffi::Error::Success();
}

}  // namespace

COLIBRI_EXPORT XLA_FFI_Error* colibri_vulkan_compute_picked(XLA_FFI_CallFrame*);
// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(colibri_vulkan_compute_picked, compute_picked,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::Buffer<ffi::U8>>().Arg<Ints>().Arg<Ints>()
                              .Arg<Floats>().Arg<Ints>().Arg<Ints>().RemainingArgs().Ret<Floats>().Ret<Ints>());
// clang-format on

}  // namespace colibri::vk
