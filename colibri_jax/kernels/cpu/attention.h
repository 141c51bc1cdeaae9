// Attention over the paged cache, spread over a team.
#pragma once

#include "team.h"

namespace colibri {

struct Attention {
  const float *queries, *keys, *values;  // Without keys, the cache has these tokens already.
  float* outputs;
  int64_t tokens, heads, kv_heads, head_width, value_width;
  const int32_t *sequences, *positions, *pages;
  const int32_t* last_seen = nullptr;  // The last position that each token attends to. Null for its own.
  int64_t sequence_pages;
  uint8_t *key_cache, *value_cache;
  int64_t cached_bytes;  // Of one cached value: 1, 2 or 4.
  float scale;
  int32_t window;
  const float* sinks = nullptr;       // For each head, a score that joins its softmax and brings no value.
  int64_t sink_stride = 0;            // From token to token.
  bool is_chunked = false;            // Whether a window starts at a multiple of its length.
  const float* age_biases = nullptr;  // [tokens][heads][biased_ages]
  int64_t biased_ages = 0;
};

void attend(Team& team, const Attention& step);
// For the first `rows` queries.
void attend_within(Team& team, const Within& step, int64_t rows);

}  // namespace colibri
