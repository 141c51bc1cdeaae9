// The paged cache, and the scores of a tile of queries against it. The module states `Cached` and `kIsLatent`.
//
// A *row* is one head of one token. Those that share a key-value head are numbered token by token. A row sees a range
// of *entries*: positions, or in a latent module, those of its token's `Entries`, one part after the other.
#pragma once

#include "entries.h"
#include "tiles.h"

namespace colibri {

constexpr bool kHasScales = sizeof(Cached) == 1;
constexpr int kExtra = kHasScales ? kScaleBytes : 0;

COLIBRI_INLINE float from_cached(float value) { return value; }
COLIBRI_INLINE float from_cached(uint16_t value) { return from_half(value); }
COLIBRI_INLINE float from_cached(int8_t value) { return to_float(value); }

// One key or value in the cache. Its scale, if any, follows it byte by byte.
struct Vector {
  Cached* start;
  int stride, width;

  COLIBRI_INLINE float operator[](int column) const { return from_cached(start[column * stride]); }

  COLIBRI_INLINE float scale() const {
    uint32_t bits = 0;
    COLIBRI_UNROLL for (int i = 0; i < kExtra; ++i) bits |= uint32_t{uint8_t(start[(width + i) * stride])} << 8 * i;
    return kHasScales ? as_floats(bits) : 1;
  }
};

// As `_Attention` in ../attention.py. Outside a latent module, only the first part's caches, pages and window count.
struct Attention {
  Entries parts[2];
  const int32_t *real_tokens, *sequences, *positions;
  int64_t tokens, heads, kv_heads, width, value_width;
  const float *queries, *new_keys, *new_values, *sinks, *age_biases;
  const int32_t* last_seen;  // The last position that each token attends to. Null for its own.
  float *outputs, *scores;
  int64_t first_token;  // Of this launch, which has `tokens`. `scores` has rows for these alone.
  int64_t sink_stride, biased_ages, is_chunked;
  int64_t kept_floats;  // In a row of `scores`.
  Real scale;

  COLIBRI_INLINE int group() const { return static_cast<int>(heads) / static_cast<int>(kv_heads); }
  COLIBRI_INLINE float* kept(int64_t row) const { return scores + (row - first_token * heads) * kept_floats; }

  COLIBRI_INLINE int first(int token) const {
    return kIsLatent ? 0 : window_start(positions[token], parts[0].window, is_chunked);
  }

  COLIBRI_INLINE int end(int token) const {
    if (!kIsLatent) return (last_seen ? last_seen : positions)[token] + 1;
    return parts[0].count(token, positions[token]) + (parts[1].keys ? parts[1].count(token, positions[token]) : 0);
  }

  // Whether an entry is the same one for every token of a sequence.
  COLIBRI_INLINE bool shares_entries() const {
    return !kIsLatent || !(parts[0].chosen || parts[0].window || parts[1].keys);
  }

  COLIBRI_INLINE Vector key(int token, int kv_head, int entry) const {
    if (kIsLatent) return gathered<true>(token, kv_head, entry);
    const int64_t start = head_page(token, kv_head, entry) * (width + kExtra) * kPageTokens + entry % kPageTokens;
    return {static_cast<Cached*>(parts[0].keys) + start, kPageTokens, static_cast<int>(width)};
  }

  COLIBRI_INLINE Vector value(int token, int kv_head, int entry) const {
    if (kIsLatent) return gathered<false>(token, kv_head, entry);
    return whole_vector(parts[0].values, head_page(token, kv_head, entry) * kPageTokens + entry % kPageTokens,
                        value_width);
  }

  // Minus infinity for none.
  COLIBRI_INLINE float sink(int token, int head) const {
    return sinks ? sinks[token * sink_stride + head] : -infinity();
  }

  // A row's scaled score, with its bias.
  COLIBRI_INLINE float biased(float score, int token, int head, int position) const {
    const int age = biased_ages ? positions[token] - position : -1;
    return age >= 0 && age < biased_ages ? score + age_biases[(token * heads + head) * biased_ages + age] : score;
  }

  // The sum of a row's weights, from the CPU's partial sums.
  COLIBRI_INLINE float total(const float* lanes, int token, int head, float peak) const {
    return sum_of_lanes(lanes) + (sinks ? exponential(sink(token, head) - peak) : 0);
  }

  static COLIBRI_INLINE Vector whole_vector(void* cache, int64_t number, int width) {
    return {static_cast<Cached*>(cache) + number * (width + kExtra), 1, width};
  }

 private:
  COLIBRI_INLINE int64_t head_page(int token, int kv_head, int position) const {
    return parts[0].pages[sequences[token] * parts[0].sequence_pages + position / kPageTokens] * kv_heads + kv_head;
  }

  template <bool IsKey>
  COLIBRI_INLINE Vector gathered(int token, int kv_head, int index) const {
    const auto in = [&](const Entries& part, int index) {
      const int entry = part.entry(token, positions[token], index);
      return whole_vector(IsKey ? part.keys : part.values, part.vector(sequences[token], kv_head, kv_heads, entry),
                          width);
    };
    const int in_first = parts[1].keys ? parts[0].count(token, positions[token]) : index + 1;
    return index < in_first ? in(parts[0], index) : in(parts[1], index - in_first);
  }
};

// Up to `kTile` rows that read the same vectors of the cache.
struct Rows {
  const Attention& step;
  int kv_head, first_row, count;
  int first, end;  // Of the entries that any of them sees, from the start of a page.

  // As many as may go together, from `first_row` on and below `end_row`.
  COLIBRI_INLINE Rows(const Attention& step, int kv_head, int first_row, int end_row)
      : step(step), kv_head(kv_head), first_row(first_row) {
    const int group = step.group(), lead = first_row / group;
    int next = lead + 1;
    first = step.first(lead), end = step.end(lead);
    for (; step.shares_entries() && next * group < end_row && step.sequences[next] == step.sequences[lead]; ++next) {
      first = smaller(first, step.first(next)), end = larger(end, step.end(next));
    }
    count = smaller(next * group, end_row) - first_row;
    first -= first % kPageTokens;
  }

  // The rows past the last repeat it.
  COLIBRI_INLINE int token(int row) const { return (first_row + smaller(row, count - 1)) / step.group(); }

  COLIBRI_INLINE int head(int row) const {
    return kv_head * step.group() + (first_row + smaller(row, count - 1)) % step.group();
  }

  COLIBRI_INLINE int64_t index(int row) const { return token(row) * step.heads + head(row); }
};

// Call `visit(rows)` for the real rows of this block's tile. Blocks: (tile of rows, key-value head, any).
template <typename Visitor>
COLIBRI_INLINE void for_own_rows(const Attention& step, Visitor visit) {
  const int first_row = step.first_token * step.group() + blockIdx.x * kTile;
  const int end_token = smaller<int>(*step.real_tokens, step.first_token + step.tokens);
  const int end_row = smaller(first_row + kTile, end_token * step.group());
  for (int row = first_row; row < end_row;) {
    const Rows rows(step, blockIdx.y, row, end_row);
    visit(rows);
    row += rows.count;
  }
}

// A block's shared memory, and the work that all its threads do together there.
struct Workbench {
  Tile left, right;
  const float* queries[kTile];
  Vector vectors[kTile];

  // The entries past the last repeat it, since the cache may hold anything there.
  template <bool AreKeys>
  COLIBRI_INLINE void find_vectors(const Rows& rows, int first_entry) {
    __syncthreads();
    if (threadIdx.x < kTile) {
      const Attention& step = rows.step;
      const int token = rows.token(0), entry = smaller<int>(first_entry + threadIdx.x, rows.end - 1);
      vectors[threadIdx.x] = AreKeys ? step.key(token, rows.kv_head, entry) : step.value(token, rows.kv_head, entry);
      queries[threadIdx.x] = step.queries + rows.index(threadIdx.x) * step.width;
    }
    __syncthreads();
  }

  // The dot products of queries and keys, over the columns that lie `apart` from `first` on.
  COLIBRI_INLINE Patch dot(const Rows& rows, int first, int apart) {
    Patch sums{};
    for (; first < rows.step.width; first += kTile * apart) {
      const int depth = smaller(+kTile, divide_up(rows.step.width - first, apart));
      __syncthreads();
      fill<true>(left, depth, [&](int k, int row) { return row < rows.count ? queries[row][first + k * apart] : 0; });
      fill<kIsLatent>(right, depth, [&](int k, int entry) { return vectors[entry][first + k * apart]; });
      __syncthreads();
      sums.add_product(left, right, depth, rows.count);
    }
    return sums;
  }

  // A latent score has a partial sum for each of the CPU's lanes. `pending` has a finished subtree of each height.
  COLIBRI_INLINE Patch dot_by_lanes(const Rows& rows) {
    constexpr int kHeight = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;
    Patch pending[kHeight] = {}, sums;
    _Pragma("unroll 1") for (int leaf = 0; leaf < kLanes; ++leaf) {
      sums = dot(rows, lane_at_leaf(leaf), kLanes);
      COLIBRI_UNROLL for (int height = 0; height < kHeight; ++height) {
        const int below = (1 << height) - 1;
        if ((leaf & below) != below) continue;
        if (leaf >> height & 1) {
          Patch::for_each([&](int r, int c) { sums.at[r][c] += pending[height].at[r][c]; });
        } else {
          pending[height] = sums;
        }
      }
    }
    return sums;
  }

  // Against the `kTile` entries from `first_entry` on, whether or not a row sees them.
  COLIBRI_INLINE Patch scores(const Rows& rows, int first_entry) {
    find_vectors<true>(rows, first_entry);
    Patch sums = kIsLatent ? dot_by_lanes(rows) : dot(rows, 0, 1);
    const float scale = rows.step.scale.value;
    COLIBRI_UNROLL for (int c = 0; c < 4; ++c) {
      const float key_scale = vectors[Patch::column(c)].scale();
      COLIBRI_UNROLL for (int r = 0; r < 4; ++r) {
        sums.at[r][c] = kIsLatent ? sums.at[r][c] * (scale * key_scale) : sums.at[r][c] * key_scale * scale;
      }
    }
    if (!kIsLatent && rows.step.biased_ages) {
      Patch::for_each([&](int r, int c) {
        const int row = Patch::row(r);
        sums.at[r][c] =
            rows.step.biased(sums.at[r][c], rows.token(row), rows.head(row), first_entry + Patch::column(c));
      });
    }
    return sums;
  }
};

}  // namespace colibri
