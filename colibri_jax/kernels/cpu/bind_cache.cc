// The handlers that make and use the KV cache.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "attention.h"
#include "binding.h"

namespace colibri {
namespace {

// Zeros that cost no memory until they are written: whole pages go back to the system instead of being filled.
ffi::Error bind_zeros(int32_t, int32_t, Out<ffi::AnyBuffer> out) {
  auto* bytes = static_cast<uint8_t*>(out->untyped_data());
  const size_t size = out->size_bytes(), page = sysconf(_SC_PAGESIZE);
  const size_t head = std::min(size, -reinterpret_cast<uintptr_t>(bytes) % page);
  size_t released = 0;
#if defined(__linux__)  // Elsewhere, MADV_DONTNEED does not promise zeros.
  released = (size - head) / page * page;
  if (released && madvise(bytes + head, released, MADV_DONTNEED) != 0) released = 0;
  if (released) madvise(bytes + head, released, MADV_NOHUGEPAGE);  // One write must not commit 2 MiB.
#endif
  std::memset(bytes, 0, head);
  std::memset(bytes + head + released, 0, size - head - released);
  return ffi::Error::Success();
}

// Keys, sinks and biases may each be empty.
ffi::Error bind_attend(int32_t isa, int32_t threads, float scale, int32_t window, bool is_chunked, ffi::AnyBuffer,
                       ffi::AnyBuffer, Floats queries, Floats keys, Floats values, Floats sinks, Floats age_biases,
                       Ints count, Ints sequences, Ints positions, Ints last_seen, Ints pages,
                       Out<ffi::AnyBuffer> key_cache, Out<ffi::AnyBuffer> value_cache, Out<Floats> outputs) {
  Attention step;
  step.queries = queries.typed_data(), step.keys = values_or_null(keys), step.values = values.typed_data();
  step.outputs = outputs->typed_data();
  step.tokens = real_tokens(count, queries);
  step.cached_bytes = ffi::ByteWidth(key_cache->element_type());
  step.kv_heads = dimension(*key_cache, 1);
  step.head_width = dimension(*key_cache, 2) - (step.cached_bytes == 1 ? kScaleBytes : 0);
  step.heads = dimension(queries, 1) / step.head_width, step.value_width = dimension(*outputs, 1) / step.heads;
  step.sequences = sequences.typed_data(), step.positions = positions.typed_data(), step.pages = pages.typed_data();
  step.last_seen = last_seen.typed_data(), step.sequence_pages = dimension(pages, 1);
  step.key_cache = static_cast<uint8_t*>(key_cache->untyped_data());
  step.value_cache = static_cast<uint8_t*>(value_cache->untyped_data());
  step.scale = scale, step.window = window, step.is_chunked = is_chunked;
  step.sinks = values_or_null(sinks), step.sink_stride = sinks.dimensions().size() == 2 ? step.heads : 0;
  step.age_biases = values_or_null(age_biases), step.biased_ages = step.age_biases ? dimension(age_biases, 2) : 0;
  for (const Ints& reached : {positions, last_seen}) {
    if (!within_cache(step.tokens, sequences, reached, pages, dimension(*key_cache, 0))) return outside_cache();
  }
  Team team(threads, kernel_set(isa));
  attend(team, step);
  clear_padding(*outputs, step.tokens);
  return ffi::Error::Success();
}

}  // namespace

// clang-format off
COLIBRI_HANDLER(zeros, bind_zeros, .Ret<ffi::AnyBuffer>());
COLIBRI_HANDLER(attend, bind_attend,
                .Attr<float>("scale").Attr<int32_t>("window").Attr<bool>("is_chunked")
                .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
                .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                .Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Ret<Floats>());
// clang-format on

}  // namespace colibri
