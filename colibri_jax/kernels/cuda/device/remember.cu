// Writing the paged cache, as `store_cached` in ../../cpu/attention_loops.h.
#include "cache.h"

namespace colibri {

// Put a token's key or value into the cache, if it has one, or give padding its outputs, if there are any.
// Blocks: (token, key-value head, which).
COLIBRI_KERNEL(remember, kWarp, Attention step) {
  const int token = blockIdx.x, kv_head = blockIdx.y, width = blockIdx.z ? step.value_width : step.width;
  if (token >= *step.real_tokens) {
    const int64_t size = step.group() * step.value_width;
    for (int i = threadIdx.x; !blockIdx.z && i < size; i += kWarp) {
      step.outputs[(token * step.kv_heads + kv_head) * size + i] = 0;
    }
    return;
  }
  const Entries& part = step.parts[0];
  const int position = step.positions[token];
  if (!step.new_keys || (position + 1) % part.ratio) return;
  const float* from = (blockIdx.z ? step.new_values : step.new_keys) + (token * step.kv_heads + kv_head) * width;
  const auto newest_entry = [&] {
    const int64_t number = part.vector(step.sequences[token], kv_head, step.kv_heads, part.complete(position) - 1);
    return step.whole_vector(part.keys, number, width);
  };
  const Vector to = kIsLatent    ? newest_entry()
                    : blockIdx.z ? step.value(token, kv_head, position)
                                 : step.key(token, kv_head, position);
  float peak = 0;
  if (kHasScales) {
    for (int i = threadIdx.x; i < width; i += kWarp) peak = larger(peak, fabsf(from[i]));
    peak = largest_among<kWarp>(peak);
    const int32_t bits = __float_as_uint(from_bytes(peak));
    if (threadIdx.x < kScaleBytes) to.start[(width + threadIdx.x) * to.stride] = int8_t(bits >> 8 * threadIdx.x);
  }
  for (int i = threadIdx.x; i < width; i += kWarp) {
    Cached& cached = to.start[i * to.stride];
    if (kHasScales) cached = static_cast<int32_t>(rounded(from[i] * to_bytes(peak)));
    if (sizeof(Cached) == 2) cached = to_half(smaller(larger(from[i], -65504.0f), 65504.0f));
    if (sizeof(Cached) == 4) cached = from[i];
  }
}

}  // namespace colibri
