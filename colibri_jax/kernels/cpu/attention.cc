#include "attention.h"

#include <algorithm>
#include <vector>

namespace colibri {
namespace {

// Queries that share a key-value head are numbered token by token. A tile is a range of them in one sequence.
struct Range {
  int64_t first, count;
};

std::vector<Range> cut_tiles(const Attention& step) {
  const int64_t group = step.heads / step.kv_heads;
  std::vector<Range> tiles;
  for (int64_t row = 0; row < step.tokens * group; ++row) {
    const bool joins = !tiles.empty() && tiles.back().count < kAttentionRows &&
                       step.sequences[row / group] == step.sequences[tiles.back().first / group];
    if (!joins) tiles.push_back({row, 0});
    ++tiles.back().count;
  }
  return tiles;
}

}  // namespace

void attend(Team& team, const Attention& step) {
  const CacheKernels& kernels = team.kernels.for_cache(step.cached_bytes);
  const int64_t width = step.head_width, group = step.heads / step.kv_heads;
  const int64_t head_values = (width + (step.cached_bytes == 1 ? kScaleBytes : 0)) * kPageTokens;
  const int64_t head_bytes = head_values * step.cached_bytes;
  const auto pages_of = [&](int64_t token) { return step.pages + step.sequences[token] * step.sequence_pages; };

  team.for_each(step.kv_heads, [&](int64_t head) {
    for (int64_t token = 0; token < step.tokens; ++token) {
      const int64_t position = step.positions[token], from = (token * step.kv_heads + head) * width;
      const int64_t to = (pages_of(token)[position / kPageTokens] * step.kv_heads + head) * head_bytes;
      kernels.store(step.keys + from, step.values + from, width, position % kPageTokens, step.key_cache + to,
                    step.value_cache + to);
    }
  });

  const std::vector<Range> tiles = cut_tiles(step);
  team.for_each(step.kv_heads * tiles.size(), [&](int64_t index) {
    const int64_t head = index / tiles.size();
    const Range range = tiles[index % tiles.size()];
    AttentionTile tile;
    tile.rows = range.count;
    for (int row = 0; row < tile.rows; ++row) {
      const int64_t token = (range.first + row) / group;
      const int64_t query_head = head * group + (range.first + row) % group;
      const int64_t offset = (token * step.heads + query_head) * width;
      tile.sinks[row] = step.sinks ? step.sinks + query_head : nullptr;
      tile.queries[row] = step.queries + offset;
      tile.outputs[row] = step.outputs + offset;
      tile.end[row] = step.positions[token] + 1;
      tile.first[row] = step.window ? std::max(tile.end[row] - step.window, 0) : 0;
    }
    thread_local std::vector<float> scores;
    const size_t needed = tile.rows * (*std::max_element(tile.end, tile.end + tile.rows) + kPageTokens);
    if (scores.size() < needed) scores.resize(needed);
    tile.pages = pages_of(range.first / group);
    tile.keys = step.key_cache + head * head_bytes;
    tile.values = step.value_cache + head * head_bytes;
    tile.page_stride = step.kv_heads * head_values;
    tile.head_width = width;
    tile.scale = step.scale;
    tile.scores = scores.data();
    kernels.attend(tile);
  });
}

}  // namespace colibri
