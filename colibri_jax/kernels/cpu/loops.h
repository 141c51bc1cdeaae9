// The loops that all instruction sets share, over the primitives that the including file has defined:
//
//   kTileTokens, kAttentionVectors   how much work its registers hold
//   kBlockRows, kBlockVectors        the same, for the sums of strip_loops.h
//   kSignedBytes                     whether `dot` wants 8-bit weights signed, or else unsigned
//   kDotVectors                      how many vectors of a panel `dot` takes at once
//   dot<Bits, Words, Tokens>         for each vector and token, each lane's sum of weight bytes times activation bytes
//   pick_bytes(table, codes)         for each byte, which is below 16, that byte of the table
//   look_up<Points>(points, pair)    for both 16-bit indices in each lane, that point
//   multiply_add, widen, from_half, to_half, largest_lane, sum_of_lanes, store_bytes
#pragma once

#include "group.h"
#include "encodings.h"
#include "codebook_encodings.h"
#include "exponential.h"
#include "attention_loops.h"
#include "latent_loops.h"
#include "delta_loops.h"
#include "formula_loops.h"
#include "norm_loops.h"
#include "strip_loops.h"
#include "within_loops.h"
#include "product_loops.h"
#include "codecs.h"

namespace colibri {
namespace {

template <typename Cached>
constexpr CacheKernels kCacheKernels = {store_head<Cached>, attend<Cached>, store_latent<Cached>,
                                        attend_latent<Cached>};

constexpr KernelSet kernel_set() {
  return {kTileTokens,
          kStripRows,
          kCodecs,
          sizeof kCodecs / sizeof(Codec),
          swiglu,
          evaluate,
          delta,
          recur,
          layer_norm,
          attend_within<multiply_floats>,
          kCacheKernels<float>,
          kCacheKernels<uint16_t>,
          kCacheKernels<int8_t>};
}

}  // namespace
}  // namespace colibri
