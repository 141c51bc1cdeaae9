// What `Ops.attend_within` works on. The GPU shares this, so each member takes 8 bytes.
#pragma once

#include <cstdint>

namespace colibri {

constexpr int kWithinTile = 64;  // The queries of a tile, and the keys of a block. As in backend.py.

struct Within {
  const float *queries, *keys, *values;
  const int32_t* spans;
  const float *relative_keys, *relative_queries;
  const int32_t* buckets;  // Null without relative positions.
  float* outputs;
  int64_t heads, kv_heads, head_width;
  int64_t behind, ahead;  // At most the number of rows.
  int64_t bucket_count;
  int64_t farthest;  // The distance, either way, at which `buckets` ends.
  alignas(8) float scale;

  // Into `buckets`, for a query's row less a key's.
  constexpr int64_t bucket_index(int64_t distance) const {
    return distance < -farthest ? 0 : distance > farthest ? 2 * farthest : distance + farthest;
  }
};

}  // namespace colibri
