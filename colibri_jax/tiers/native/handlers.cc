// The walk as XLA's handlers. in_step.py is their only caller, and describes their operands.
#include <cstring>

#include "walk.h"
#include "xla/ffi/api/ffi.h"

#define COLIBRI_HANDLER(name, ...)                                                                     \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* colibri_##name(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(colibri_##name, name, ffi::Ffi::Bind() __VA_ARGS__)

namespace colibri {
namespace {

namespace ffi = xla::ffi;

using Ints = ffi::Buffer<ffi::S32>;
using Flag = ffi::Buffer<ffi::PRED>;
using Address = ffi::Buffer<ffi::U8>;
template <typename Buffer>
using Out = ffi::Result<Buffer>;

Walk& walk_at(const Address& address) {
  Walk* walk;
  std::memcpy(&walk, address.typed_data(), sizeof walk);
  return *walk;
}

Picks picks_in(const Ints& picks, int32_t tokens) {
  const auto shape = picks.dimensions();
  return {picks.typed_data(), std::min<int32_t>(tokens, shape[0]), static_cast<int32_t>(shape[1])};
}

// Each result is the operand of the same index, with the block that starts each row replaced by its slot.
void fill_places(const Walk& walk, int32_t absent, ffi::RemainingArgs wanted, ffi::RemainingRets places) {
  for (size_t index = 0; index < places.size(); ++index) {
    const Ints from = *wanted.get<Ints>(index);
    int32_t* to = (*places.get<Ints>(index))->typed_data();
    std::copy_n(from.typed_data(), from.element_count(), to);
    for (size_t row = 0; row < from.element_count(); row += from.dimensions().back()) {
      const int32_t slot = walk.slot(to[row]);
      to[row] = slot == kNoSlot ? absent : slot;
    }
  }
}

ffi::Error no_such_stage() { return ffi::Error::InvalidArgument("a lease names a stage that the walk does not have"); }

ffi::Error lease_all(Address address, Ints count, Ints stage, ffi::RemainingArgs wanted, Out<Ints> new_count,
                     Out<Flag> wants_guesses, ffi::RemainingRets places) {
  Walk& walk = walk_at(address);
  const auto locked = walk.lock();
  int32_t tokens = *count.typed_data();
  if (!walk.is_stage(*stage.typed_data())) return no_such_stage();
  if (tokens) walk.lease_all(*stage.typed_data(), tokens);
  if (walk.has_failed()) tokens = 0;
  *new_count->typed_data() = tokens;
  *wants_guesses->typed_data() = tokens && walk.wants_guesses();
  fill_places(walk, 0, wanted, places);  // A product of no tokens reads nothing, but checks that its slot exists.
  return ffi::Error::Success();
}

ffi::Error give_picked(const Walk& walk, int32_t tokens, ffi::RemainingArgs wanted, Out<Ints> new_count,
                       Out<Flag> has_more, ffi::RemainingRets places) {
  *new_count->typed_data() = walk.has_failed() ? 0 : tokens;
  *has_more->typed_data() = tokens && walk.has_more();
  fill_places(walk, kNoSlot, wanted, places);
  return ffi::Error::Success();
}

ffi::Error lease_picked(Address address, Ints count, Ints stage, Ints picks, Ints guesses, ffi::RemainingArgs wanted,
                        Out<Ints> new_count, Out<Flag> has_more, ffi::RemainingRets places) {
  Walk& walk = walk_at(address);
  const auto locked = walk.lock();
  const int32_t tokens = *count.typed_data();
  if (!walk.is_stage(*stage.typed_data())) return no_such_stage();
  if (tokens) walk.lease_picked(*stage.typed_data(), picks_in(picks, tokens), picks_in(guesses, tokens));
  return give_picked(walk, tokens, wanted, new_count, has_more, places);
}

ffi::Error lease_more(Address address, Ints count, ffi::RemainingArgs wanted, Out<Ints> new_count, Out<Flag> has_more,
                      ffi::RemainingRets places) {
  Walk& walk = walk_at(address);
  const auto locked = walk.lock();
  walk.lease_more();
  return give_picked(walk, *count.typed_data(), wanted, new_count, has_more, places);
}

// The count is there to order the call.
ffi::Error are_at_hand(Address address, Ints, Ints blocks, Out<Flag> answers) {
  Walk& walk = walk_at(address);
  const auto locked = walk.lock();
  std::transform(blocks.typed_data(), blocks.typed_data() + blocks.element_count(), answers->typed_data(),
                 [&](Block block) { return walk.is_at_hand(block); });
  return ffi::Error::Success();
}

}  // namespace

// clang-format off
COLIBRI_HANDLER(lease_all, .Arg<Address>().Arg<Ints>().Arg<Ints>().RemainingArgs()
                           .Ret<Ints>().Ret<Flag>().RemainingRets());
COLIBRI_HANDLER(lease_picked, .Arg<Address>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().RemainingArgs()
                              .Ret<Ints>().Ret<Flag>().RemainingRets());
COLIBRI_HANDLER(lease_more, .Arg<Address>().Arg<Ints>().RemainingArgs().Ret<Ints>().Ret<Flag>().RemainingRets());
COLIBRI_HANDLER(are_at_hand, .Arg<Address>().Arg<Ints>().Arg<Ints>().Ret<Flag>());
// clang-format on

}  // namespace colibri
