// The handlers of a cache of whole vectors: writing it, attention over some of its entries, and the choice of those.
#include <numeric>
#include <vector>

#include "binding.h"
#include "entries.h"

namespace colibri {
namespace {

// The step's real tokens.
struct Places {
  int64_t tokens;
  const Ints &sequences, &positions;
};

// Some entries of a cache of [pages][key-value heads][page's entries][vector].
struct Part {
  Entries entries;
  int kv_heads, value_bytes;
  int64_t vector_bytes;
  const Places& places;
  bool is_sound;

  // `layout` has the ratio, the window and the run. `chosen` may have no columns.
  Part(const ffi::AnyBuffer& keys, const ffi::AnyBuffer& values, const Ints& pages, const Ints* chosen,
       const int64_t* layout, const Places& places)
      : places(places) {
    const int rank = keys.dimensions().size();  // A cache of one head may lack that axis.
    const int64_t most_chosen = chosen ? dimension(*chosen, 1) : 0;
    entries.keys = keys.untyped_data(), entries.values = values.untyped_data();
    entries.pages = pages.typed_data(), entries.sequence_pages = dimension(pages, 1);
    entries.chosen = most_chosen ? chosen->typed_data() : nullptr, entries.most_chosen = most_chosen;
    entries.page_entries = dimension(keys, rank - 2);
    entries.ratio = layout[0], entries.window = layout[1], entries.run = layout[2];
    kv_heads = rank == 4 ? dimension(keys, 1) : 1;
    value_bytes = ffi::ByteWidth(keys.element_type()), vector_bytes = dimension(keys, rank - 1) * value_bytes;
    is_sound = within_cache(places.tokens, places.sequences, places.positions, pages, dimension(keys, 0)) &&
               entries.page_entries == divide_up(kPageTokens, entries.ratio);
  }

  int position(int64_t token) const { return places.positions.typed_data()[token]; }
  int count(int64_t token) const { return entries.count(token, position(token)); }

  int64_t offset(int64_t token, int kv_head, int entry) const {
    return entries.vector(places.sequences.typed_data()[token], kv_head, kv_heads, entry) * vector_bytes;
  }
};

// One thread's addresses of the vectors that a token sees, and its scores against them.
class Gathered {
 public:
  static Gathered& of_this_thread() {
    thread_local Gathered gathered;
    gathered.keys_.clear(), gathered.values_.clear();
    return gathered;
  }

  void add(const Part& part, int64_t token, int kv_head) {
    for (int index = 0, count = part.count(token); index < count; ++index) {
      const int64_t offset = part.offset(token, kv_head, part.entries.entry(token, part.position(token), index));
      keys_.push_back(static_cast<const uint8_t*>(part.entries.keys) + offset);
      values_.push_back(static_cast<const uint8_t*>(part.entries.values) + offset);
    }
  }

  LatentTile tile(int width, float scale) {
    LatentTile tile{};
    tile.keys = keys_.data(), tile.values = values_.data(), tile.count = keys_.size();
    tile.padded = (tile.count / kPageTokens + 1) * kPageTokens;
    scores_.resize(std::max<size_t>(scores_.size(), kAttentionRows * tile.padded));
    tile.scores = scores_.data(), tile.width = width, tile.scale = scale;
    return tile;
  }

 private:
  std::vector<const void*> keys_, values_;
  std::vector<float> scores_;
};

ffi::Error remember(int32_t isa, int32_t, Words layout, ffi::AnyBuffer, Floats vectors, Ints count, Ints sequences,
                    Ints positions, Ints pages, Out<ffi::AnyBuffer> cache) {
  const Places places{real_tokens(count, vectors), sequences, positions};
  const Part part(*cache, *cache, pages, nullptr, layout.begin(), places);
  if (!part.is_sound) return outside_cache();
  const int64_t width = dimension(vectors, 1) / part.kv_heads;
  const auto store = kernel_set(isa).for_cache(part.value_bytes).store_latent;
  for (int64_t token = 0; token < places.tokens; ++token) {
    if ((part.position(token) + 1) % part.entries.ratio) continue;
    for (int head = 0; head < part.kv_heads; ++head) {
      const int64_t offset = part.offset(token, head, part.entries.complete(part.position(token)) - 1);
      store(vectors.typed_data() + (token * part.kv_heads + head) * width, width,
            static_cast<uint8_t*>(part.entries.keys) + offset);
    }
  }
  return ffi::Error::Success();
}

// `arrays` has each part's keys, values, pages and chosen runs.
std::vector<Part> parts_of(ffi::RemainingArgs arrays, Words layouts, const Places& places) {
  std::vector<Part> parts;
  for (size_t first = 0; first < arrays.size(); first += 4) {
    const Ints chosen = *arrays.get<Ints>(first + 3);
    parts.emplace_back(*arrays.get<ffi::AnyBuffer>(first), *arrays.get<ffi::AnyBuffer>(first + 1),
                       *arrays.get<Ints>(first + 2), &chosen, layouts.begin() + 3 * parts.size(), places);
    if (!parts.back().is_sound) return {};
  }
  return parts;
}

ffi::Error attend_to(int32_t isa, int32_t threads, float scale, int32_t width, Words layouts, Floats queries,
                     Floats sinks, Ints count, Ints sequences, Ints positions, ffi::RemainingArgs arrays,
                     Out<Floats> outputs) {
  const Places places{real_tokens(count, queries), sequences, positions};
  const std::vector<Part> parts = parts_of(arrays, layouts, places);
  if (parts.empty()) return outside_cache();
  const int64_t heads = dimension(queries, 1) / width, value_width = dimension(*outputs, 1) / heads;
  const int64_t kv_heads = parts[0].kv_heads, group = heads / kv_heads, tiles = divide_up(group, kAttentionRows);
  // The tiles of a task share the search for their vectors. A few tokens are split, to keep all threads busy.
  const int64_t groups = places.tokens * kv_heads;
  const int64_t splits = std::min(tiles, divide_up(4 * threads, std::max<int64_t>(groups, 1)));
  Team(threads, kernel_set(isa)).for_each(groups * splits, [&](int64_t task) {
    const int64_t token = task / splits / kv_heads, kv_head = task / splits % kv_heads;
    Gathered& gathered = Gathered::of_this_thread();
    for (const Part& part : parts) gathered.add(part, token, kv_head);
    LatentTile tile = gathered.tile(width, scale);
    tile.value_width = value_width;
    for (int64_t member = task % splits * kAttentionRows; member < group; member += splits * kAttentionRows) {
      const int64_t head = kv_head * group + member;
      tile.rows = std::min<int64_t>(kAttentionRows, group - member);
      tile.queries = queries.typed_data() + (token * heads + head) * width;
      tile.outputs = outputs->typed_data() + (token * heads + head) * value_width;
      tile.sinks = values_or_null(sinks) ? sinks.typed_data() + head : nullptr;
      kernel_set(isa).for_cache(parts[0].value_bytes).attend_latent(tile);
    }
  });
  clear_padding(*outputs, places.tokens);
  return ffi::Error::Success();
}

// Each entry's weighted sum of its scores, of which none is below `least`.
std::vector<float> rate(const CacheKernels& kernels, LatentTile tile, const float* queries, const float* weights,
                        int64_t heads, float least) {
  std::vector<float> totals(tile.count);
  for (int64_t head = 0; head < heads; head += kAttentionRows) {
    tile.rows = std::min<int64_t>(kAttentionRows, heads - head);
    tile.queries = queries + head * tile.width;
    kernels.attend_latent(tile);
    for (int row = 0; row < tile.rows; ++row) {
      const float weight = weights[head + row], *scores = tile.scores + row * tile.padded;
      for (int at = 0; at < tile.count; ++at) totals[at] += weight * std::max(scores[at], least);
    }
  }
  for (float& total : totals) total = total == total ? total : 0;  // A NaN would leave them without an order.
  return totals;
}

ffi::Error choose(int32_t isa, int32_t threads, Words layouts, int32_t block, int32_t pinned, bool rectifies,
                  Floats queries, Floats weights, Ints count, Ints sequences, Ints positions, ffi::RemainingArgs arrays,
                  Out<Ints> chosen) {
  const Places places{real_tokens(count, queries), sequences, positions};
  const std::vector<Part> parts = parts_of(arrays, layouts, places);
  if (parts.empty()) return outside_cache();
  const Part& part = parts[0];
  const int64_t heads = dimension(weights, 1), width = dimension(queries, 1) / heads, most = dimension(*chosen, 1);
  std::fill_n(chosen->typed_data(), chosen->element_count(), -1);
  Team(threads, kernel_set(isa)).for_each(places.tokens, [&](int64_t token) {
    const int blocks = divide_up(part.count(token), block);
    std::vector<int32_t> order(blocks);
    std::iota(order.begin(), order.end(), 0);
    if (blocks > most) {
      Gathered& gathered = Gathered::of_this_thread();
      gathered.add(part, token, 0);
      std::vector<float> worth = rate(kernel_set(isa).for_cache(part.value_bytes), gathered.tile(width, 1),
                                      queries.typed_data() + token * heads * width,
                                      weights.typed_data() + token * heads, heads, rectifies ? 0 : -INFINITY);
      for (int index = 0; index < blocks; ++index) {
        const auto first = worth.begin() + index * block;
        const float best = *std::max_element(first, first + std::min<int64_t>(block, worth.end() - first));
        worth[index] = index + pinned < blocks ? best : INFINITY;
      }
      const auto is_better = [&](int32_t a, int32_t b) { return worth[a] != worth[b] ? worth[a] > worth[b] : a < b; };
      std::nth_element(order.begin(), order.begin() + most, order.end(), is_better);
      order.resize(most);
      std::sort(order.begin(), order.end());
    }
    std::transform(order.begin(), order.end(), chosen->typed_data() + token * most, [&](int32_t index) {
      return part.entries.entry(token, part.position(token), index * block) / block;
    });
  });
  return ffi::Error::Success();
}

}  // namespace

// clang-format off
COLIBRI_HANDLER(remember, remember,
                .Attr<Words>("layouts").Arg<ffi::AnyBuffer>().Arg<Floats>()
                .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Ret<ffi::AnyBuffer>());
COLIBRI_HANDLER(attend_to, attend_to,
                .Attr<float>("scale").Attr<int32_t>("width").Attr<Words>("layouts").Arg<Floats>().Arg<Floats>()
                .Arg<Ints>().Arg<Ints>().Arg<Ints>().RemainingArgs().Ret<Floats>());
COLIBRI_HANDLER(choose, choose,
                .Attr<Words>("layouts").Attr<int32_t>("block").Attr<int32_t>("pinned").Attr<bool>("rectifies")
                .Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Ints>().RemainingArgs().Ret<Ints>());
// clang-format on

}  // namespace colibri
