// What the XLA handlers share. ops.py is their only caller and sees to shapes; they check the indices that
// arrive as data.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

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
using Words = ffi::Span<const int64_t>;
template <typename Buffer>
using Out = ffi::Result<Buffer>;

constexpr int64_t kTaskValues = 16384;  // Less than this is not worth another thread.

// A struct that Python has laid out.
template <typename Struct>
Struct from_words(Words words) {
  Struct found;
  std::memcpy(&found, words.begin(), sizeof found);
  return found;
}

inline const KernelSet& kernel_set(int32_t isa) { return *runnable_set(isa); }

template <typename Buffer>
int64_t dimension(const Buffer& buffer, int axis) {
  return buffer.dimensions()[axis];
}

// An operand that is left out is an empty array.
inline const float* values_or_null(const Floats& values) {
  return values.element_count() ? values.typed_data() : nullptr;
}

// Zero the rows that pad a batch.
inline void clear_padding(Floats& rows, int64_t count) {
  std::fill(rows.typed_data() + count * dimension(rows, 1), rows.typed_data() + rows.element_count(), 0.0f);
}

inline int64_t real_tokens(const Ints& count, const Floats& rows) {
  return std::clamp<int64_t>(*count.typed_data(), 0, dimension(rows, 0));
}

inline bool all_within(const int32_t* indices, int64_t count, int64_t least, int64_t limit) {
  return std::all_of(indices, indices + count, [&](int32_t index) { return index >= least && index < limit; });
}

inline bool within_cache(int64_t tokens, const Ints& sequences, const Ints& positions, const Ints& pages,
                         int64_t cache_pages) {
  return all_within(sequences.typed_data(), tokens, 0, dimension(pages, 0)) &&
         all_within(positions.typed_data(), tokens, 0, dimension(pages, 1) * kPageTokens) &&
         all_within(pages.typed_data(), pages.element_count(), 0, cache_pages);
}

inline ffi::Error outside_cache() { return ffi::Error::InvalidArgument("a token lies outside the KV cache"); }

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

inline float sum_of_squares(const float* values, int64_t count) {
  constexpr int kPartials = 16;
  float partials[kPartials] = {};
  int64_t i = 0;
  for (; i + kPartials <= count; i += kPartials) {
    for (int lane = 0; lane < kPartials; ++lane) partials[lane] += values[i + lane] * values[i + lane];
  }
  for (; i < count; ++i) partials[i % kPartials] += values[i] * values[i];
  return std::accumulate(partials, partials + kPartials, 0.0f);
}

}  // namespace colibri
