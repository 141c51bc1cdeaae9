// Attention within whole texts, as in ../../cpu/within_loops.h. It keeps nothing outside a block's shared memory.
#include "tiles.h"
#include "within.h"

namespace colibri {
namespace {

static_assert(kWithinTile == kTile, "The blocks of keys decide the bits.");

// Some vectors of one head. The last one stands in for any beyond it.
struct HeadRows {
  const float* first;
  int64_t stride;
  int count;

  COLIBRI_INLINE float at(int row, int column) const { return first[smaller(row, count - 1) * stride + column]; }
};

// The neighbouring queries of one text that a block takes together.
class TextTile {
 public:
  COLIBRI_INLINE TextTile(const Within& step, int first_row, int rows, Tile& left, Tile& right)
      : step_(step), first_row_(first_row), rows_(rows), width_(step.head_width), left_(left), right_(right) {}

  // `kept` and `totals` are shared, and have a value for each row.
  COLIBRI_INLINE void attend(float* kept, float* totals) const {
    const int text_first = step_.spans[2 * first_row_], text_end = step_.spans[2 * first_row_ + 1];
    const int first = larger<int64_t>(text_first, first_row_ - step_.behind);
    const int end = smaller<int64_t>(text_end, first_row_ + rows_ + step_.ahead), first_column = blockIdx.z * kTile;
    float peaks[4], total = 0;
    COLIBRI_UNROLL for (int r = 0; r < 4; ++r) peaks[r] = -0x1.fffffep127f;
    Patch sums = {};
    for (int key = first, count; key < end; key += count) {
      count = smaller(kTile - (key - text_first) % kTile, end - key);
      const Patch scores = seen_scores(key, count);
      __syncthreads();
      COLIBRI_UNROLL for (int r = 0; r < 4; ++r) {
        float peak = peaks[r];
        COLIBRI_UNROLL for (int c = 0; c < 4; ++c) peak = larger(peak, scores.at[r][c]);
        peak = largest_among<16>(peak);
        const float share = exponential(peaks[r] - peak);
        peaks[r] = peak;
        if (!Patch::column(0)) kept[Patch::row(r)] = share;
        COLIBRI_UNROLL for (int c = 0; c < 4; ++c) {
          left_.at[Patch::column(c)][Patch::row(r)] = exponential(scores.at[r][c] - peak);
          sums.at[r][c] *= share;
        }
      }
      const HeadRows values = of_key_head(step_.values, key, count);
      fill<false>(right_, count, [&](int k, int i) { return values.at(k, smaller(first_column + i, width_ - 1)); });
      __syncthreads();
      if (threadIdx.x < kTile) {
        total *= kept[threadIdx.x];
        for (int k = 0; k < count; ++k) total += left_.at[k][threadIdx.x];
      }
      sums.add_product(left_, right_, count, rows_);
    }
    __syncthreads();
    if (threadIdx.x < kTile) totals[threadIdx.x] = total;
    __syncthreads();
    Patch::for_each([&](int r, int c) {
      const int row = Patch::row(r), column = first_column + Patch::column(c);
      if (row >= rows_ || column >= width_) return;
      const float share = totals[row] == 0 ? 0 : 1 / totals[row];
      step_.outputs[((first_row_ + row) * step_.heads + blockIdx.y) * width_ + column] = sums.at[r][c] * share;
    });
  }

 private:
  COLIBRI_INLINE HeadRows of_query_head(const float* rows, int first, int count) const {
    return {rows + (first * step_.heads + blockIdx.y) * width_, step_.heads * width_, count};
  }

  COLIBRI_INLINE HeadRows of_key_head(const float* rows, int first, int count) const {
    const int64_t head = blockIdx.y / (step_.heads / step_.kv_heads);
    return {rows + (first * step_.kv_heads + head) * width_, step_.kv_heads * width_, count};
  }

  // The product of each vector of `rows` with each of the 64 that `other(index, column)` gives.
  template <typename Other>
  COLIBRI_INLINE Patch products(HeadRows rows, Other other) const {
    Patch sums = {};
    for (int first = 0; first < width_; first += kTile) {
      const int depth = smaller(+kTile, width_ - first);
      __syncthreads();
      fill<true>(left_, depth, [&](int i, int row) { return rows.at(row, first + i); });
      fill<true>(right_, depth, [&](int i, int index) { return other(index, first + i); });
      __syncthreads();
      sums.add_product(left_, right_, depth, rows.count);
    }
    return sums;
  }

  // For each query and key, the product of one of the two with the vector of their distance. A tile and a block have
  // fewer than 128 distances, whose table is made in two halves.
  template <bool IsOfQueries>
  COLIBRI_INLINE Patch relative_scores(HeadRows own, const float* by_bucket, int key, int count) const {
    const HeadRows vectors = of_query_head(by_bucket, 0, step_.bucket_count);
    Patch found = {};
    for (int least = 1 - count; least < rows_; least += kTile) {
      const Patch table = products(own, [&](int index, int column) {
        return vectors.at(step_.buckets[step_.bucket_index(first_row_ - key + least + index)], column);
      });
      __syncthreads();
      Patch::for_each([&](int r, int c) { left_.at[Patch::row(r)][Patch::column(c)] = table.at[r][c]; });
      __syncthreads();
      Patch::for_each([&](int r, int c) {
        const int row = Patch::row(r), k = Patch::column(c), index = row - k - least;
        if (index >= 0 && index < kTile) found.at[r][c] = left_.at[IsOfQueries ? row : k][index];
      });
    }
    return found;
  }

  // Scaled, and minus infinity where the query does not see the key.
  COLIBRI_INLINE Patch seen_scores(int key, int count) const {
    const HeadRows queries = of_query_head(step_.queries, first_row_, rows_),
                   keys = of_key_head(step_.keys, key, count);
    Patch scores = products(queries, [&](int k, int column) { return keys.at(k, column); });
    if (step_.buckets) {
      const Patch of_queries = relative_scores<true>(queries, step_.relative_keys, key, count);
      const Patch of_keys = relative_scores<false>(keys, step_.relative_queries, key, count);
      Patch::for_each([&](int r, int c) { scores.at[r][c] += of_queries.at[r][c] + of_keys.at[r][c]; });
    }
    Patch::for_each([&](int r, int c) {
      const int distance = first_row_ + Patch::row(r) - key - Patch::column(c);
      const bool sees = Patch::column(c) < count && distance <= step_.behind && -distance <= step_.ahead;
      scores.at[r][c] = sees ? scores.at[r][c] * step_.scale : -infinity();
    });
    return scores;
  }

  const Within& step_;
  const int first_row_, rows_, width_;
  Tile &left_, &right_;
};

}  // namespace

struct WithinCall {
  Within step;
  const int32_t* count;
  int64_t rows;
};

// Blocks: (a tile of rows, head, a tile of the head's columns). A block takes the texts among its rows in turn.
COLIBRI_KERNEL(attend_within, kThreads, WithinCall call) {
  const Within& step = call.step;
  __shared__ Tile left, right;
  __shared__ float kept[kTile], totals[kTile];
  const int start = blockIdx.x * kTile, end = smaller<int>(start + kTile, call.rows);
  const int real_end = larger(start, smaller(end, *call.count));
  const auto is_in_text_of = [&](int first, int row) {
    return step.spans[2 * row] == step.spans[2 * first] && step.spans[2 * row + 1] == step.spans[2 * first + 1];
  };
  for (int first = start, next; first < real_end; first = next) {
    for (next = first + 1; next < real_end && is_in_text_of(first, next);) ++next;
    TextTile(step, first, next - first, left, right).attend(kept, totals);
  }
  const int column = blockIdx.z * kTile + threadIdx.x % kTile;
  for (int row = real_end + threadIdx.x / kTile; row < end && column < step.head_width; row += kThreads / kTile) {
    step.outputs[(row * step.heads + blockIdx.y) * step.head_width + column] = 0;
  }
}

}  // namespace colibri
