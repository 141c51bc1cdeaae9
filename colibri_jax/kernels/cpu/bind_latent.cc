// The handlers of latent attention, and of the indexer that picks which tokens it sees.
#include <numeric>
#include <vector>

#include "binding.h"

namespace colibri {
namespace {

// A cache of [pages][kPageTokens][vector], and the step's tokens in it.
struct Latents {
  const CacheKernels& kernels;
  uint8_t* bytes;
  int64_t vector_bytes, tokens;
  const Ints &sequences, &positions, &pages;

  Latents(const KernelSet& set, ffi::AnyBuffer& cache, int64_t tokens, const Ints& sequences, const Ints& positions,
          const Ints& pages)
      : kernels(set.for_cache(ffi::ByteWidth(cache.element_type()))),
        bytes(static_cast<uint8_t*>(cache.untyped_data())),
        vector_bytes(dimension(cache, 2) * ffi::ByteWidth(cache.element_type())),
        tokens(tokens),
        sequences(sequences),
        positions(positions),
        pages(pages) {}

  int end(int64_t token) const { return positions.typed_data()[token] + 1; }

  uint8_t* page(int64_t token, int64_t position) const {
    const int64_t entry = sequences.typed_data()[token] * dimension(pages, 1) + position / kPageTokens;
    return bytes + pages.typed_data()[entry] * kPageTokens * vector_bytes;
  }

  void append(const Floats& vectors) const {
    const int64_t width = dimension(vectors, 1);
    for (int64_t token = 0; token < tokens; ++token) {
      const int position = end(token) - 1;
      kernels.store_latent(vectors.typed_data() + token * width, width, position % kPageTokens, page(token, position));
    }
  }

  // Some of a token's heads, against the `count` positions in `chosen`, or the first ones if it is null.
  LatentTile tile(int64_t token, const int32_t* chosen, int count, int rows) const {
    thread_local std::vector<const void*> vectors;
    thread_local std::vector<float> scores;
    const int padded = divide_up(count, kPageTokens) * kPageTokens;
    vectors.resize(count), scores.resize(rows * padded);
    for (int index = 0; index < count; ++index) {
      const int position = chosen ? std::clamp(chosen[index], 0, end(token) - 1) : index;
      vectors[index] = page(token, position) + position % kPageTokens * vector_bytes;
    }
    LatentTile tile{};
    tile.rows = rows, tile.vectors = vectors.data(), tile.count = count;
    tile.scores = scores.data(), tile.padded = padded;
    return tile;
  }
};

// `chosen` has no columns if every token sees all that came before it.
ffi::Error attend_latent(int32_t isa, int32_t threads, float scale, ffi::AnyBuffer, Floats queries, Floats vectors,
                         Ints chosen, Ints count, Ints sequences, Ints positions, Ints pages, Out<ffi::AnyBuffer> cache,
                         Out<Floats> outputs) {
  const Latents latents(kernel_set(isa), *cache, real_tokens(count, queries), sequences, positions, pages);
  if (!within_cache(latents.tokens, sequences, positions, pages, dimension(*cache, 0))) return outside_cache();
  latents.append(vectors);
  const int64_t width = dimension(vectors, 1), heads = dimension(queries, 1) / width, most = dimension(chosen, 1);
  const int64_t value_width = dimension(*outputs, 1) / heads, tiles = divide_up(heads, kAttentionRows);
  Team(threads, kernel_set(isa)).for_each(latents.tokens * tiles, [&](int64_t index) {
    const int64_t token = index / tiles, head = index % tiles * kAttentionRows;
    const int seen = most ? std::min<int64_t>(most, latents.end(token)) : latents.end(token);
    LatentTile tile = latents.tile(token, most ? chosen.typed_data() + token * most : nullptr, seen,
                                   std::min<int64_t>(kAttentionRows, heads - head));
    tile.queries = queries.typed_data() + (token * heads + head) * width;
    tile.outputs = outputs->typed_data() + (token * heads + head) * value_width;
    tile.width = width, tile.value_width = value_width, tile.scale = scale;
    latents.kernels.attend_latent(tile);
  });
  clear_padding(*outputs, latents.tokens);
  return ffi::Error::Success();
}

ffi::Error select_tokens(int32_t isa, int32_t threads, ffi::AnyBuffer, Floats queries, Floats keys, Floats weights,
                         Ints count, Ints sequences, Ints positions, Ints pages, Out<ffi::AnyBuffer> cache,
                         Out<Ints> chosen) {
  const Latents latents(kernel_set(isa), *cache, real_tokens(count, queries), sequences, positions, pages);
  if (!within_cache(latents.tokens, sequences, positions, pages, dimension(*cache, 0))) return outside_cache();
  latents.append(keys);
  const int64_t width = dimension(keys, 1), heads = dimension(weights, 1), most = dimension(*chosen, 1);
  std::fill_n(chosen->typed_data(), chosen->element_count(), -1);
  Team(threads, kernel_set(isa)).for_each(latents.tokens, [&](int64_t token) {
    const int end = latents.end(token);
    std::vector<int32_t> order(end);
    std::iota(order.begin(), order.end(), 0);
    if (end > most) {
      std::vector<float> totals(end);
      LatentTile tile = latents.tile(token, nullptr, end, kAttentionRows);
      tile.width = width, tile.scale = 1;
      for (int64_t head = 0; head < heads; head += kAttentionRows) {
        tile.rows = std::min<int64_t>(kAttentionRows, heads - head);
        tile.queries = queries.typed_data() + (token * heads + head) * width;
        latents.kernels.attend_latent(tile);
        for (int row = 0; row < tile.rows; ++row) {
          const float weight = weights.typed_data()[token * heads + head + row];
          for (int at = 0; at < end; ++at) totals[at] += weight * std::max(tile.scores[row * tile.padded + at], 0.0f);
        }
      }
      for (float& total : totals) total = total == total ? total : 0;  // A NaN would leave them without an order.
      const auto is_better = [&](int32_t a, int32_t b) {
        return totals[a] != totals[b] ? totals[a] > totals[b] : a < b;
      };
      std::nth_element(order.begin(), order.begin() + most, order.end(), is_better);
      order.resize(most);
      std::sort(order.begin(), order.end());
    }
    std::copy(order.begin(), order.end(), chosen->typed_data() + token * most);
  });
  return ffi::Error::Success();
}

}  // namespace

// clang-format off
COLIBRI_HANDLER(attend_latent, attend_latent,
                .Attr<float>("scale").Arg<ffi::AnyBuffer>().Arg<Floats>().Arg<Floats>().Arg<Ints>()
                .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Ret<ffi::AnyBuffer>().Ret<Floats>());
COLIBRI_HANDLER(select, select_tokens,
                .Arg<ffi::AnyBuffer>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Ret<ffi::AnyBuffer>().Ret<Ints>());
// clang-format on

}  // namespace colibri
