// Attention for one tile of queries: all scores, their softmax, then the weighted values.
//
// A position that a row may not see gets the weight zero, which leaves its sums as they are, and a lane of
// the softmax's sum always holds the same positions. So a row's result does not depend on its tile.
#pragma once

namespace colibri {
namespace {

COLIBRI_INLINE F32 load_cached(const float* from, int count) { return load_first<F32>(from, count); }
COLIBRI_INLINE F32 load_cached(const uint16_t* from, int count) { return from_half(load_first<U16>(from, count)); }
COLIBRI_INLINE F32 load_cached(const int8_t* from, int count) { return to_float(widen(load_first<I8>(from, count))); }

template <typename Cached>
constexpr int kExtra = sizeof(Cached) == 1 ? kScaleBytes : 0;

COLIBRI_INLINE void store_cached(const float* from, int count, int8_t* to, int stride) {
  F32 peaks{};
  for (int i = 0; i < count; i += kLanes) peaks = larger(peaks, magnitude(load_first<F32>(from + i, count - i)));
  const float peak = largest_lane(peaks), inverse = peak > 1e-30f ? 127 / peak : 0, scale = peak * (1.0f / 127);
  for (int i = 0; i < count; i += kLanes) {
    const F32 whole = rounded(load_first<F32>(from + i, count - i) * inverse);
    for (int lane = 0; lane < kLanes && i + lane < count; ++lane) to[(i + lane) * stride] = whole[lane];
  }
  for (int byte = 0; byte < kScaleBytes; ++byte) to[(count + byte) * stride] = load<uint32_t>(&scale) >> 8 * byte;
}

// The scales of neighbouring keys. Their page is transposed, so each byte of a scale is in another row.
COLIBRI_INLINE F32 key_scales(const int8_t* first_row) {
  U32 bits{};
  COLIBRI_UNROLL for (int byte = 0; byte < kScaleBytes; ++byte) {
    bits |= ((U32)widen(load<I8>(first_row + byte * kPageTokens)) & 255) << 8 * byte;
  }
  return (F32)bits;
}

template <typename Cached>
COLIBRI_INLINE void store_cached(const float* from, int count, Cached* to, int stride) {
  for (int i = 0; i < count; i += kLanes) {
    const F32 values = load_first<F32>(from + i, count - i);
    const U16 halves = to_half(smaller(larger(values, splat(-65504)), splat(65504)));
    for (int lane = 0; lane < kLanes && i + lane < count; ++lane) {
      if constexpr (sizeof(Cached) == 2) {
        to[(i + lane) * stride] = halves[lane];
      } else {
        to[(i + lane) * stride] = values[lane];
      }
    }
  }
}

template <typename Cached>
void store_head(const float* key, const float* value, int head_width, int value_width, int position, void* keys,
                void* values) {
  store_cached(key, head_width, static_cast<Cached*>(keys) + position, kPageTokens);
  store_cached(value, value_width, static_cast<Cached*>(values) + position * (value_width + kExtra<Cached>), 1);
}

// sums[row] += factors[row][i] * cached[i], for each i in order. The last vector has `lanes` values.
template <int Rows, int Vectors, typename Cached>
COLIBRI_INLINE void accumulate(F32 (&sums)[Rows][Vectors], const float* const* factors, int count, const Cached* cached,
                               int stride, int lanes, const Cached* upcoming) {
  for (int i = 0; i < count; ++i) {
    F32 vectors[Vectors];
    COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) {
      if (v * kLanes * sizeof(Cached) % 64 == 0) __builtin_prefetch(upcoming + i * stride + v * kLanes);
      vectors[v] = load_cached(cached + i * stride + v * kLanes, v + 1 < Vectors ? kLanes : lanes);
    }
    COLIBRI_UNROLL for (int row = 0; row < Rows; ++row) {
      const F32 factor = splat(factors[row][i]);
      COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = multiply_add(vectors[v], factor, sums[row][v]);
    }
  }
}

// Few rows take more vectors at once, or each sum would wait for its own last addition.
template <int Rows>
constexpr int kRowVectors =
    2 * Rows <= kAttentionRows && 2 * kAttentionVectors * kLanes <= kPageTokens ? 2 * kAttentionVectors
                                                                                : kAttentionVectors;

// The positions that any row of a tile sees, from the start of a page.
struct Span {
  int first, end, padded;
};

COLIBRI_INLINE int64_t page_at(const AttentionTile& tile, Span span, int position) {
  const int last = span.end - 1;
  return tile.pages[(position < last ? position : last) / kPageTokens];
}

template <typename Cached>
COLIBRI_INLINE const Cached* keys_at(const AttentionTile& tile, Span span, int position) {
  return static_cast<const Cached*>(tile.keys) + page_at(tile, span, position) * tile.key_stride;
}

template <typename Cached>
COLIBRI_INLINE const Cached* values_at(const AttentionTile& tile, Span span, int position) {
  return static_cast<const Cached*>(tile.values) + page_at(tile, span, position) * tile.value_stride;
}

template <int Rows, typename Cached>
void score(const AttentionTile& tile, Span span) {
  constexpr int kVectors = kRowVectors<Rows>;
  for (int position = span.first; position < span.end; position += kVectors * kLanes) {
    const int within = position % kPageTokens, next_page = position - within + kPageTokens;
    F32 sums[Rows][kVectors] = {};
    const Cached* keys = keys_at<Cached>(tile, span, position) + within;
    const Cached* upcoming =
        next_page < span.end ? keys_at<Cached>(tile, span, next_page) : values_at<Cached>(tile, span, span.first);
    accumulate(sums, tile.queries, tile.head_width, keys, kPageTokens, kLanes, upcoming + within);
    if constexpr (kExtra<Cached>) {
      COLIBRI_UNROLL for (int v = 0; v < kVectors; ++v) {
        const F32 scales = key_scales(keys + tile.head_width * kPageTokens + v * kLanes);
        COLIBRI_UNROLL for (int row = 0; row < Rows; ++row) sums[row][v] *= scales;
      }
    }
    COLIBRI_UNROLL for (int row = 0; row < Rows; ++row) {
      float* scores = tile.scores + row * span.padded + position - span.first;
      COLIBRI_UNROLL for (int v = 0; v < kVectors; ++v) store(scores + v * kLanes, sums[row][v] * tile.scale);
    }
  }
}

// Turn the scores from `first` to `end` into unnormalised weights, the rest into zeros, and give their sum.
float exponentiate(float* scores, int first, int end, int count, const float* sink) {
  const int padded = (count + kLanes - 1) / kLanes * kLanes;
  for (int i = 0; i < first; ++i) scores[i] = -__builtin_inff();
  for (int i = end; i < padded; ++i) scores[i] = -__builtin_inff();
  F32 peaks = load<F32>(scores), sums{};
  for (int i = kLanes; i < padded; i += kLanes) peaks = larger(peaks, load<F32>(scores + i));
  const float peak = largest_lane(sink ? larger(peaks, splat(*sink)) : peaks);
  for (int i = 0; i < padded; i += kLanes) {
    const F32 weights = exponential(load<F32>(scores + i) - peak);
    store(scores + i, weights);
    sums += weights;
  }
  return sum_of_lanes(sums) + (sink ? exponential(splat(*sink - peak))[0] : 0);
}

template <int Rows, int Vectors, typename Cached>
COLIBRI_INLINE void weigh_values(const AttentionTile& tile, Span span, const float* totals, int column, int lanes) {
  F32 sums[Rows][Vectors] = {};
  for (int position = span.first; position < span.end; position += kPageTokens) {
    const float* weights[Rows];
    COLIBRI_UNROLL for (int row = 0; row < Rows; ++row) weights[row] =
        tile.scores + row * span.padded + position - span.first;
    const int count = span.end - position < kPageTokens ? span.end - position : kPageTokens;
    accumulate(sums, weights, count, values_at<Cached>(tile, span, position) + column,
               tile.value_width + kExtra<Cached>, lanes,
               values_at<Cached>(tile, span, position + kPageTokens) + column);
  }
  COLIBRI_UNROLL for (int row = 0; row < Rows; ++row) {
    COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) {
      store_first(tile.outputs[row] + column + v * kLanes, sums[row][v] / totals[row], lanes);
    }
  }
}

// Fold each 8-bit value's scale into its weight.
template <int Rows>
void scale_weights(const AttentionTile& tile, Span span) {
  for (int position = span.first; position < span.end; ++position) {
    const int8_t* value =
        values_at<int8_t>(tile, span, position) + position % kPageTokens * (tile.value_width + kScaleBytes);
    const float scale = load<float>(value + tile.value_width);
    COLIBRI_UNROLL for (int row = 0; row < Rows; ++row) tile.scores[row * span.padded + position - span.first] *= scale;
  }
}

template <int Rows, typename Cached>
void attend_rows(const AttentionTile& tile) {
  Span span{tile.first[0], tile.end[0], 0};
  for (int row = 1; row < Rows; ++row) {
    if (tile.first[row] < span.first) span.first = tile.first[row];
    if (tile.end[row] > span.end) span.end = tile.end[row];
  }
  span.first -= span.first % kPageTokens;
  span.padded = (span.end - span.first + kPageTokens - 1) / kPageTokens * kPageTokens;

  score<Rows, Cached>(tile, span);
  float totals[Rows];
  for (int row = 0; row < Rows; ++row) {
    float* newest = tile.scores + row * span.padded + tile.end[row] - 1 - span.first;
    for (int age = 0; age < tile.biased_ages && age < tile.end[row] - tile.first[row]; ++age) {
      newest[-age] += tile.age_biases[row][age];
    }
    totals[row] = exponentiate(tile.scores + row * span.padded, tile.first[row] - span.first,
                               tile.end[row] - span.first, span.end - span.first, tile.sinks[row]);
  }
  if constexpr (kExtra<Cached>) scale_weights<Rows>(tile, span);
  int column = 0;
  for (; column + kRowVectors<Rows> * kLanes <= tile.value_width; column += kRowVectors<Rows> * kLanes) {
    weigh_values<Rows, kRowVectors<Rows>, Cached>(tile, span, totals, column, kLanes);
  }
  for (; column < tile.value_width; column += kLanes) {
    weigh_values<Rows, 1, Cached>(tile, span, totals, column, tile.value_width - column);
  }
}

template <typename Cached>
void attend(const AttentionTile& tile) {
  with_size<kAttentionRows>(tile.rows, [&](auto size) { attend_rows<decltype(size)::value, Cached>(tile); });
}

}  // namespace
}  // namespace colibri
