// The handler of attention within whole texts.
#include "attention.h"
#include "binding.h"

namespace colibri {
namespace {

ffi::Error bind_attend_within(int32_t isa, int32_t threads, int32_t head_width, float scale, int32_t behind,
                              int32_t ahead, Floats queries, Floats keys, Floats values, Ints spans, Ints count,
                              Floats relative_keys, Floats relative_queries, Ints buckets, Out<Floats> outputs) {
  const int64_t rows = real_tokens(count, queries), distances = buckets.element_count();
  clear_padding(*outputs, rows);
  if (!rows) return ffi::Error::Success();
  Within step{};
  step.queries = queries.typed_data(), step.keys = keys.typed_data(), step.values = values.typed_data();
  step.spans = spans.typed_data(), step.outputs = outputs->typed_data();
  step.heads = dimension(queries, 1) / head_width, step.kv_heads = dimension(keys, 1) / head_width;
  step.head_width = head_width, step.behind = behind, step.ahead = ahead, step.scale = scale;
  if (distances) {
    step.relative_keys = relative_keys.typed_data(), step.relative_queries = relative_queries.typed_data();
    step.buckets = buckets.typed_data(), step.bucket_count = dimension(relative_keys, 0), step.farthest = distances / 2;
  }
  if (!all_within(step.spans, 2 * rows, 0, dimension(keys, 0) + 1)) {
    return ffi::Error::InvalidArgument("a span lies outside the keys");
  }
  if (!all_within(step.buckets, distances, 0, step.bucket_count)) {
    return ffi::Error::InvalidArgument("a bucket lies outside the relative keys");
  }
  Team team(threads, kernel_set(isa));
  attend_within(team, step, rows);
  return ffi::Error::Success();
}

}  // namespace

// clang-format off
COLIBRI_HANDLER(attend_within, bind_attend_within,
                .Attr<int32_t>("head_width").Attr<float>("scale").Attr<int32_t>("behind").Attr<int32_t>("ahead")
                .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>()
                .Arg<Floats>().Arg<Floats>().Arg<Ints>().Ret<Floats>());
// clang-format on

}  // namespace colibri
