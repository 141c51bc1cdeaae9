// The loops that all instruction sets share, over the primitives that the including file has defined:
//
//   kTileTokens, kAttentionVectors   how much work its registers hold
//   kSignedBytes                     whether `dot` wants 8-bit weights signed, or else unsigned
//   dot<Bits, Words, Tokens>         for each token, each lane's sum of weight bytes times activation bytes
//   multiply_add, widen, from_half, to_half, largest_lane, sum_of_lanes, store_bytes
#pragma once

#include "encodings.h"
#include "exponential.h"
#include "attention_loops.h"
#include "latent_loops.h"
#include "delta_loops.h"
#include "product_loops.h"

namespace colibri {
namespace {

constexpr Codec kCodecs[] = {
    codec<Float32>(), codec<Float16>(), codec<BFloat16>(), codec<Q8_0>(), codec<Q4_0>(),
    codec<Q5_0>(),    codec<Q4_K>(),    codec<Q5_K>(),     codec<Q6_K>(),
};

template <typename Cached>
constexpr CacheKernels kCacheKernels = {store_head<Cached>, attend<Cached>, store_latent<Cached>,
                                        attend_latent<Cached>};

constexpr KernelSet kernel_set() {
  return {kTileTokens,          kCodecs, sizeof kCodecs / sizeof(Codec), swiglu,
          clamped_swiglu,       delta,   kCacheKernels<float>,           kCacheKernels<uint16_t>,
          kCacheKernels<int8_t>};
}

}  // namespace
}  // namespace colibri
