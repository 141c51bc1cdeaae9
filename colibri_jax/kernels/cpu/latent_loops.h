// Attention over a cache of whole vectors, wherever each lies.
//
// Here a score is a sum over lanes. Each lane always holds the same columns, so its order is still fixed.
#pragma once

namespace colibri {
namespace {

template <typename Cached>
void store_latent(const float* vector, int width, void* to) {
  store_cached(vector, width, static_cast<Cached*>(to), 1);
}

template <typename Cached>
COLIBRI_INLINE float latent_scale(const Cached* vector, int width) {
  if constexpr (kExtra<Cached>) return load<float>(vector + width);
  return 1;
}

template <int Rows, typename Cached>
void score_latent_rows(const LatentTile& tile) {
  for (int index = 0; index < tile.count; ++index) {
    const auto* vector = static_cast<const Cached*>(tile.keys[index]);
    F32 sums[Rows] = {};
    const auto add = [&](int column, int lanes) {
      const F32 cached = load_cached(vector + column, lanes);
      COLIBRI_UNROLL for (int row = 0; row < Rows; ++row) {
        sums[row] = multiply_add(cached, load_first<F32>(tile.queries + row * tile.width + column, lanes), sums[row]);
      }
    };
    int column = 0;
    for (; column + kLanes <= tile.width; column += kLanes) add(column, kLanes);
    if (column < tile.width) add(column, tile.width - column);
    const float scale = tile.scale * latent_scale(vector, tile.width);
    COLIBRI_UNROLL for (int row = 0; row < Rows; ++row) {
      tile.scores[row * tile.padded + index] = sum_of_lanes(sums[row]) * scale;
    }
  }
}

template <int Rows, int Vectors, typename Cached>
COLIBRI_INLINE void weigh_latents(const LatentTile& tile, const float* totals, int column, int lanes) {
  F32 sums[Rows][Vectors] = {};
  for (int index = 0; index < tile.count; ++index) {
    const float* weights[Rows];
    COLIBRI_UNROLL for (int row = 0; row < Rows; ++row) weights[row] = tile.scores + row * tile.padded + index;
    const auto at = [&](int which) { return static_cast<const Cached*>(tile.values[which]) + column; };
    accumulate(sums, weights, 1, at(index), 0, lanes, at(index + 8 < tile.count ? index + 8 : index));
  }
  COLIBRI_UNROLL for (int row = 0; row < Rows; ++row) {
    COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) {
      store_first(tile.outputs + row * tile.value_width + column + v * kLanes, sums[row][v] / totals[row], lanes);
    }
  }
}

template <int Rows, typename Cached>
void attend_latent_rows(const LatentTile& tile) {
  score_latent_rows<Rows, Cached>(tile);
  float totals[Rows];
  for (int row = 0; row < Rows; ++row) {
    float* scores = tile.scores + row * tile.padded;
    totals[row] = exponentiate(scores, 0, tile.count, tile.count, tile.sinks ? tile.sinks + row : nullptr);
    for (int index = 0; kExtra<Cached> && index < tile.count; ++index) {
      scores[index] *= latent_scale(static_cast<const Cached*>(tile.values[index]), tile.width);
    }
  }
  int column = 0;
  for (; column + kAttentionVectors * kLanes <= tile.value_width; column += kAttentionVectors * kLanes) {
    weigh_latents<Rows, kAttentionVectors, Cached>(tile, totals, column, kLanes);
  }
  for (; column < tile.value_width; column += kLanes) {
    weigh_latents<Rows, 1, Cached>(tile, totals, column, tile.value_width - column);
  }
}

// Without `outputs`, it leaves the scores as they are before a softmax.
template <typename Cached>
void attend_latent(const LatentTile& tile) {
  with_size<kAttentionRows>(tile.rows, [&](auto size) {
    constexpr int kRows = decltype(size)::value;
    tile.outputs ? attend_latent_rows<kRows, Cached>(tile) : score_latent_rows<kRows, Cached>(tile);
  });
}

}  // namespace
}  // namespace colibri
