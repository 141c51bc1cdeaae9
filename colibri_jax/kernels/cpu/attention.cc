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
  const int64_t value_width = step.value_width, extra = step.cached_bytes == 1 ? kScaleBytes : 0;
  const int64_t key_size = (width + extra) * kPageTokens, value_size = (value_width + extra) * kPageTokens;
  const int64_t key_bytes = key_size * step.cached_bytes, value_bytes = value_size * step.cached_bytes;
  const auto pages_of = [&](int64_t token) { return step.pages + step.sequences[token] * step.sequence_pages; };

  team.for_each(step.keys ? step.kv_heads : 0, [&](int64_t head) {
    for (int64_t token = 0; token < step.tokens; ++token) {
      const int64_t position = step.positions[token], from = token * step.kv_heads + head;
      const int64_t to = pages_of(token)[position / kPageTokens] * step.kv_heads + head;
      kernels.store(step.keys + from * width, step.values + from * value_width, width, value_width,
                    position % kPageTokens, step.key_cache + to * key_bytes, step.value_cache + to * value_bytes);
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
      const int64_t own = token * step.heads + query_head;
      tile.sinks[row] = step.sinks ? step.sinks + token * step.sink_stride + query_head : nullptr;
      tile.age_biases[row] = step.age_biases + own * step.biased_ages;
      tile.queries[row] = step.queries + own * width;
      tile.outputs[row] = step.outputs + own * value_width;
      tile.end[row] = (step.last_seen ? step.last_seen : step.positions)[token] + 1;
      tile.first[row] = window_start(step.positions[token], step.window, step.is_chunked);
    }
    thread_local std::vector<float> scores;
    const size_t needed = tile.rows * (*std::max_element(tile.end, tile.end + tile.rows) + kPageTokens);
    if (scores.size() < needed) scores.resize(needed);
    tile.pages = pages_of(range.first / group);
    tile.keys = step.key_cache + head * key_bytes;
    tile.values = step.value_cache + head * value_bytes;
    tile.key_stride = step.kv_heads * key_size, tile.value_stride = step.kv_heads * value_size;
    tile.head_width = width, tile.value_width = value_width, tile.biased_ages = step.biased_ages;
    tile.scale = step.scale;
    tile.scores = scores.data();
    kernels.attend(tile);
  });
}

void attend_within(Team& team, const Within& step, int64_t rows) {
  struct Text {
    int64_t first_row, end_row, first_task;
  };
  std::vector<Text> texts;
  int64_t tasks = 0;
  for (int64_t first = 0, end = 0; first < rows; first = end) {
    const int32_t* span = step.spans + 2 * first;
    while (end < rows && std::equal(span, span + 2, step.spans + 2 * end)) ++end;
    texts.push_back({first, end, tasks});
    tasks += step.heads * divide_up(end - first, kWithinTile);
  }
  // A head's tiles follow each other, so that its keys and values stay in the cache.
  team.for_each(tasks, [&](int64_t task) {
    const auto starts_later = [](int64_t index, const Text& text) { return index < text.first_task; };
    const Text& text = *(std::upper_bound(texts.begin(), texts.end(), task, starts_later) - 1);
    const int64_t tiles = divide_up(text.end_row - text.first_row, kWithinTile), index = task - text.first_task;
    const int64_t first_row = text.first_row + index % tiles * kWithinTile;
    struct alignas(64) Row {
      float values[kWithinTile];
    };
    thread_local std::vector<Row> scratch;
    const size_t needed = 3 * step.head_width + 2 * step.bucket_count;
    if (scratch.size() < needed) scratch = std::vector<Row>(needed);
    const int count = std::min<int64_t>(kWithinTile, text.end_row - first_row);
    team.kernels.attend_within({&step, index / tiles, first_row, count, scratch[0].values});
  });
}

}  // namespace colibri
