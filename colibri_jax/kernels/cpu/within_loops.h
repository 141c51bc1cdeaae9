// Attention within a text, for one head and a tile of queries.
//
// Each query has a lane, so keys and values are read where they lie, and no sum crosses lanes. The keys come in blocks
// that are counted from the text's first, and each block rescales the sums so far to the largest score so far. A key
// that a query may not see gets the weight zero, and a block of such keys leaves its sums as they are. So a query's
// result does not depend on its tile.
#pragma once

namespace colibri {
namespace {

using TileRow = float[kWithinTile];  // A value for each query of a tile, or for each key of a block.

// to[row] = to[row] * kept + the sum of factors[row][term] * vectors[term]. Without `kept`, it starts from zero.
inline void multiply_floats(Factors factors, int rows, const TileRow* vectors, int terms, int lanes, const float* kept,
                            TileRow* to) {
  for_each_block(rows, lanes, [&](auto block_rows, auto block_vectors, int row, int lane) COLIBRI_INLINE_LAMBDA {
    constexpr int kRows = decltype(block_rows)::value, kVectors = decltype(block_vectors)::value;
    F32 sums[kRows][kVectors];
    COLIBRI_UNROLL for (int r = 0; r < kRows; ++r) {
      COLIBRI_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = kept ? load<F32>(to[row + r] + lane + v * kLanes) * load<F32>(kept + lane + v * kLanes) : F32{};
      }
    }
    const Factors own{factors.at + row * factors.row_stride, factors.row_stride, factors.term_stride};
    add_terms<kWithinTile>(sums, own, vectors[0] + lane, terms);
    COLIBRI_UNROLL for (int r = 0; r < kRows; ++r) {
      COLIBRI_UNROLL for (int v = 0; v < kVectors; ++v) store(to[row + r] + lane + v * kLanes, sums[r][v]);
    }
  });
}

template <auto multiply_tile>
class WithinTileAttention {
 public:
  explicit WithinTileAttention(const WithinTile& tile)
      : step_(*tile.step),
        tile_(tile),
        width_(step_.head_width),
        head_column_(tile.head * width_),
        kv_column_(tile.head / (step_.heads / step_.kv_heads) * width_),
        query_stride_(step_.heads * width_),
        key_stride_(step_.kv_heads * width_),
        queries_(reinterpret_cast<TileRow*>(tile.scratch)),
        sums_(queries_ + width_),
        keys_(sums_ + width_),
        query_table_(keys_ + width_),
        key_table_(query_table_ + step_.bucket_count) {}

  void run() {
    const int64_t text_first = step_.spans[2 * tile_.first_row], text_end = step_.spans[2 * tile_.first_row + 1];
    const int64_t first = tile_.first_row - lesser(tile_.first_row - text_first, step_.behind);
    const int64_t end = lesser(text_end, tile_.first_row + tile_.rows + step_.ahead);
    transpose_rows<Float32>(step_.queries + tile_.first_row * query_stride_ + head_column_, 4 * query_stride_,
                            tile_.rows, width_, queries_[0], kWithinTile);
    for (int lane = 0; lane < kWithinTile; ++lane) peaks_[lane] = -__FLT_MAX__, totals_[lane] = 0;
    if (first >= end) __builtin_memset(sums_, 0, width_ * sizeof(TileRow));
    if (step_.buckets && first < end) {
      fill_table(step_.relative_keys, queries_, tile_.rows, first, end - first, query_table_);
    }
    for (int64_t key = first, count; key < end; key += count) {
      count = lesser(kWithinTile - (key - text_first) % kWithinTile, end - key);
      multiply_tile({step_.keys + key * key_stride_ + kv_column_, key_stride_, 1}, count, queries_, width_, tile_.rows,
                    nullptr, scores_);
      if (step_.buckets) add_relative_scores(key, count);
      for (int lane = 0; lane < tile_.rows; lane += kLanes) weigh(key, count, lane);
      multiply_tile({step_.values + key * key_stride_ + kv_column_, 1, key_stride_}, width_, scores_, count, tile_.rows,
                    key > first ? kept_ : nullptr, sums_);
    }
    write_outputs();
  }

 private:
  int bucket(int64_t distance) const { return step_.buckets[step_.bucket_index(distance)]; }

  // `table[bucket]` becomes the products of `vectors` with that bucket's, for those between the tile and these keys.
  void fill_table(const float* by_bucket, const TileRow* vectors, int lanes, int64_t key, int64_t count,
                  TileRow* table) const {
    const int64_t last = step_.bucket_index(tile_.first_row + tile_.rows - 1 - key);
    int least = step_.buckets[last], most = least;
    for (int64_t index = step_.bucket_index(tile_.first_row - (key + count - 1)); index < last; ++index) {
      if (step_.buckets[index] < least) least = step_.buckets[index];
      if (step_.buckets[index] > most) most = step_.buckets[index];
    }
    multiply_tile({by_bucket + least * query_stride_ + head_column_, query_stride_, 1}, most + 1 - least, vectors,
                  width_, lanes, nullptr, table + least);
  }

  void add_relative_scores(int64_t key, int count) {
    transpose_rows<Float32>(step_.keys + key * key_stride_ + kv_column_, 4 * key_stride_, count, width_, keys_[0],
                            kWithinTile);
    fill_table(step_.relative_queries, keys_, count, key, count, key_table_);
    int64_t buckets[2 * kWithinTile];  // From that of the first query and the last key on.
    for (int i = 0; i < tile_.rows + count - 1; ++i) buckets[i] = bucket(tile_.first_row - (key + count - 1) + i);
    const TileRow *of_queries = query_table_, *of_keys = key_table_;
    for (int k = 0, rows = tile_.rows; k < count; ++k) {
      const int64_t* own = buckets + count - 1 - k;
      for (int row = 0; row < rows; ++row) scores_[k][row] += of_queries[own[row]][row] + of_keys[own[row]][k];
    }
  }

  // Turn one vector of queries' scores into weights, and note how much they keep of their sums so far.
  void weigh(int64_t key, int count, int lane) {
    const int64_t first_row = tile_.first_row + lane;
    const bool sees_all = first_row + kLanes - 1 - key <= step_.behind && key + count - 1 - first_row <= step_.ahead;
    const int32_t behind = step_.behind, ahead = step_.ahead;
    const float scale = step_.scale;
    I32 distances;
    for (int i = 0; i < kLanes; ++i) distances[i] = first_row + i - key;
    const F32 old_peaks = load<F32>(peaks_ + lane);
    F32 peaks = old_peaks;
    for (int k = 0; k < count; ++k, distances -= 1) {
      F32 scores = load<F32>(scores_[k] + lane) * scale;
      if (!sees_all) scores = (distances > behind) | (distances < -ahead) ? splat(-__builtin_inff()) : scores;
      store(scores_[k] + lane, scores);
      peaks = larger(peaks, scores);
    }
    const F32 kept = exponential(old_peaks - peaks);
    F32 totals = load<F32>(totals_ + lane) * kept;
    for (int k = 0; k < count; ++k) {
      const F32 weights = exponential(load<F32>(scores_[k] + lane) - peaks);
      store(scores_[k] + lane, weights);
      totals += weights;
    }
    store(peaks_ + lane, peaks), store(kept_ + lane, kept), store(totals_ + lane, totals);
  }

  void write_outputs() const {
    float* out = step_.outputs + tile_.first_row * query_stride_ + head_column_;
    for (int row = 0; row < tile_.rows; row += kLanes) {
      const F32 totals = load<F32>(totals_ + row), shares = totals == 0 ? F32{} : 1 / totals;
      for (int column = 0; column < width_; column += kLanes) {
        F32 square[kLanes];
        COLIBRI_UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = load<F32>(sums_[lesser(column + i, width_ - 1)] + row) * shares;
        }
        transpose(square);
        for (int i = 0; i < kLanes && row + i < tile_.rows; ++i) {
          store_first(out + (row + i) * query_stride_ + column, square[i], width_ - column);
        }
      }
    }
  }

  const Within& step_;
  const WithinTile tile_;
  const int64_t width_, head_column_, kv_column_, query_stride_, key_stride_;
  TileRow *const queries_, *const sums_, *const keys_;  // [head_width]
  TileRow *const query_table_, *const key_table_;       // [bucket]
  alignas(64) TileRow scores_[kWithinTile], peaks_, totals_, kept_;
};

template <auto multiply_tile>
void attend_within(const WithinTile& tile) {
  WithinTileAttention<multiply_tile>(tile).run();
}

}  // namespace
}  // namespace colibri
