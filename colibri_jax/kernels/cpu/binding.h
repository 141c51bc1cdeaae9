// What the XLA handlers share. ops.py is their only caller and sees to shapes; they check the indices that
// arrive as data.
#pragma once

#include <algorithm>

#include "team.h"
#include "xla/ffi/api/ffi.h"

#define COLIBRI_EXPORT extern "C" __attribute__((visibility("default")))

// Export `function` as `colibri_NAME`. Its first two parameters are the instruction set and the thread count.
#define COLIBRI_HANDLER(name, function, ...)                        \
  COLIBRI_EXPORT XLA_FFI_Error* colibri_##name(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(colibri_##name, function,           \
                                ffi::Ffi::Bind().Attr<int32_t>("isa").Attr<int32_t>("threads") __VA_ARGS__)

namespace colibri {

namespace ffi = xla::ffi;

using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Bytes = ffi::Buffer<ffi::U8>;
template <typename Buffer>
using Out = ffi::Result<Buffer>;

inline const KernelSet& kernel_set(int32_t isa) { return *runnable_set(isa); }

template <typename Buffer>
int64_t dimension(const Buffer& buffer, int axis) {
  return buffer.dimensions()[axis];
}

// Zero the rows that pad a batch.
inline void clear_padding(Floats& rows, int64_t count) {
  std::fill(rows.typed_data() + count * dimension(rows, 1), rows.typed_data() + rows.element_count(), 0.0f);
}

inline int64_t real_tokens(const Ints& count, const Floats& rows) {
  return std::clamp<int64_t>(*count.typed_data(), 0, dimension(rows, 0));
}

}  // namespace colibri
