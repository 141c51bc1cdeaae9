// Attention over the paged cache, spread over a team.
#pragma once

#include "team.h"

namespace colibri {

struct Attention {
  const float *queries, *keys, *values;
  float* outputs;
  int64_t tokens, heads, kv_heads, head_width;
  const int32_t *sequences, *positions, *pages;
  int64_t sequence_pages;
  uint8_t *key_cache, *value_cache;
  int64_t cached_bytes;  // Of one cached value: 1, 2 or 4.
  float scale;
  int32_t window;
  const float* sinks = nullptr;  // For each head, a score that joins its softmax and brings no value.
};

void attend(Team& team, const Attention& step);

}  // namespace colibri
