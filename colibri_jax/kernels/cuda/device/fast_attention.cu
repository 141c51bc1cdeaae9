// Attention on the tensor cores, with queries, keys, weights and values rounded to float16. It has no twin on the CPU.
//
// Each page gives a row a softmax of its own, and those are merged from first to last. Many tokens merge as they go,
// and few have their pages computed side by side. The arithmetic is the same, so a row's bits depend on no other row.
#include "cache.h"

namespace colibri {
namespace {

constexpr int kFastThreads = 128;  // As in ../attention.py. A warp has 16 rows.
constexpr float kLog2E = 1.44269504f;

COLIBRI_INLINE uint32_t two_halves(float low, float high) {
  const auto half = [](float value) { return uint32_t{to_half(smaller(larger(value, -65504.0f), 65504.0f))}; };
  return half(low) | half(high) << 16;
}

// The softmax of a row so far, in powers of two.
struct Softmax {
  float peak, total;

  COLIBRI_INLINE Softmax(const Attention& step, int token, int head)
      : peak(step.sink(token, head) * kLog2E), total(step.sinks ? 1 : 0) {}

  // How the sums so far and those of a page are to be weighed.
  struct Blend {
    float earlier, page;

    COLIBRI_INLINE float operator()(float sum, float page_sum) const { return fmaf(page_sum, page, sum * earlier); }
  };

  COLIBRI_INLINE Blend merge(float page_peak, float page_total) {
    if (page_peak == -infinity()) return {1, 0};
    const float new_peak = larger(peak, page_peak);
    const Blend blend{exp2f(peak - new_peak), exp2f(page_peak - new_peak)};
    peak = new_peak, total = blend(total, page_total);
    return blend;
  }
};

// A thread's part of its warp's rows: two rows, and of each eight columns or entries, two.
template <int Width>
class WarpRows {
 public:
  static COLIBRI_INLINE int row(int half) { return threadIdx.x / kWarp * 16 + 8 * half + threadIdx.x % kWarp / 4; }
  static COLIBRI_INLINE int column(int eight) { return 8 * eight + threadIdx.x % 4 * 2; }

  COLIBRI_INLINE explicit WarpRows(const Rows& rows) : rows_(rows) {
    const Attention& step = rows.step;
    COLIBRI_UNROLL for (int half = 0; half < 2; ++half) {
      const float* query = step.queries + rows.index(row(half)) * step.width;
      const auto value = [&](int column) { return column < step.width ? query[column] : 0; };
      COLIBRI_UNROLL for (int eight = 0; eight < Width / 8; ++eight) {
        queries_[eight][half] = two_halves(value(column(eight)), value(column(eight) + 1));
      }
      firsts_[half] = step.first(rows.token(row(half))), ends_[half] = step.end(rows.token(row(half)));
    }
  }

  // The whole block calls it. `ready()` is told when `peaks` and `totals` are set, and `take(eight, sums)` then gets
  // the page's weighted values.
  template <typename Ready, typename Take>
  COLIBRI_INLINE void attend_to_page(int first, Ready ready, Take take) {
    __shared__ uint32_t staged[Width * (kPageTokens / 2 + 4)];  // Pairs of halves: the keys, and then the values.
    const bool has_rows = threadIdx.x / kWarp * 16 < rows_.count;
    const int own = threadIdx.x % kWarp / 4, pair = threadIdx.x % 4;

    constexpr int kKeyStride = Width / 2 + 4, kValueStride = kPageTokens / 2 + 4;
    stage_keys(first, staged, kKeyStride);
    uint32_t weights[kPageTokens / 8][2];
    if (has_rows) {
      float scores[kPageTokens / 8][4] = {};
      COLIBRI_UNROLL for (int eight = 0; eight < Width / 8; ++eight) {
        COLIBRI_UNROLL for (int entries = 0; entries < kPageTokens / 8; ++entries) {
          warp_dot_halves(queries_[eight], staged[(8 * entries + own) * kKeyStride + 4 * eight + pair],
                          scores[entries]);
        }
      }
      exponentiate(first, scores, weights);
      ready();
    }
    stage_values(first, staged, kValueStride);
    COLIBRI_UNROLL for (int eight = 0; eight < Width / 8; ++eight) {
      if (!has_rows) continue;
      float sums[4] = {};
      COLIBRI_UNROLL for (int entries = 0; entries < kPageTokens / 8; ++entries) {
        warp_dot_halves(weights[entries], staged[(8 * eight + own) * kValueStride + 4 * entries + pair], sums);
      }
      take(eight, sums);
    }
  }

  float peaks[2], totals[2];  // Of the latest page.

 private:
  // The entries past the last repeat it, since the cache may hold anything there.
  COLIBRI_INLINE void stage_keys(int first, uint32_t* staged, int stride) const {
    const int entry = threadIdx.x % kPageTokens;
    const Vector key = rows_.step.key(rows_.token(0), rows_.kv_head, smaller(first + entry, rows_.end - 1));
    const float scale = key.scale();
    const auto value = [&](int column) { return column < key.width ? key[column] * scale : 0; };
    __syncthreads();
    _Pragma("unroll 8") for (int pair = threadIdx.x / kPageTokens; pair < Width / 2;
                             pair += kFastThreads / kPageTokens) {
      staged[entry * stride + pair] = two_halves(value(2 * pair), value(2 * pair + 1));
    }
    __syncthreads();
  }

  COLIBRI_INLINE void stage_values(int first, uint32_t* staged, int stride) const {
    const Vector start = rows_.step.value(rows_.token(0), rows_.kv_head, first);
    const auto vector = [&](int entry) {
      return Vector{start.start + smaller(entry, rows_.end - 1 - first) * (start.width + kExtra), 1, start.width};
    };
    __syncthreads();
    _Pragma("unroll 4") for (int pair = threadIdx.x / kWarp; pair < kPageTokens / 2; pair += kFastThreads / kWarp) {
      const Vector low = vector(2 * pair), high = vector(2 * pair + 1);
      const float low_scale = low.scale(), high_scale = high.scale();
      COLIBRI_UNROLL for (int i = 0; i < Width; i += kWarp) {
        const int column = i + threadIdx.x % kWarp;
        staged[column * stride + pair] =
            column < low.width ? two_halves(low[column] * low_scale, high[column] * high_scale) : 0;
      }
    }
    __syncthreads();
  }

  COLIBRI_INLINE void exponentiate(int first, float (&scores)[kPageTokens / 8][4],
                                   uint32_t (&weights)[kPageTokens / 8][2]) {
    const Attention& step = rows_.step;
    COLIBRI_UNROLL for (int half = 0; half < 2; ++half) {
      const int token = rows_.token(row(half)), head = rows_.head(row(half));
      float peak = -infinity(), total = 0;
      COLIBRI_UNROLL for (int i = 0; i < kPageTokens / 4; ++i) {
        const int entry = first + column(i / 2) + i % 2;
        float& score = scores[i / 2][2 * half + i % 2];
        const bool is_seen = entry >= firsts_[half] && entry < ends_[half];
        score = is_seen ? step.biased(score * step.scale.value, token, head, entry) * kLog2E : -infinity();
        peak = larger(peak, score);
      }
      peaks[half] = peak = largest_among<4>(peak);
      const auto weight = [&](float score) { return score == -infinity() ? 0 : exp2f(score - peak); };
      COLIBRI_UNROLL for (int entries = 0; entries < kPageTokens / 8; ++entries) {
        const float low = weight(scores[entries][2 * half]), high = weight(scores[entries][2 * half + 1]);
        weights[entries][half] = to_half(low) | uint32_t{to_half(high)} << 16;
        total += low + high;
      }
      total += from_lane(total, 1);
      totals[half] = total + from_lane(total, 2);
    }
  }

  const Rows& rows_;
  uint32_t queries_[Width / 8][2];
  int firsts_[2], ends_[2];
};

template <int Width>
COLIBRI_INLINE void attend_and_merge(const Rows& rows) {
  const Attention& step = rows.step;
  WarpRows<Width> own(rows);
  Softmax softmax[2] = {{step, rows.token(own.row(0)), rows.head(own.row(0))},
                        {step, rows.token(own.row(1)), rows.head(own.row(1))}};
  Softmax::Blend blends[2];
  float sums[Width / 8][4] = {};
  for (int first = rows.first; first < rows.end; first += kPageTokens) {
    const auto merge = [&] {
      COLIBRI_UNROLL for (int half = 0; half < 2; ++half) blends[half] =
          softmax[half].merge(own.peaks[half], own.totals[half]);
    };
    own.attend_to_page(first, merge, [&](int eight, const float* page_sums) {
      COLIBRI_UNROLL for (int i = 0; i < 4; ++i) sums[eight][i] = blends[i / 2](sums[eight][i], page_sums[i]);
    });
  }
  COLIBRI_UNROLL for (int eight = 0; eight < Width / 8; ++eight) {
    COLIBRI_UNROLL for (int i = 0; i < 4; ++i) {
      const int row = own.row(i / 2), column = own.column(eight) + i % 2;
      if (row >= rows.count || column >= step.value_width) continue;
      step.outputs[rows.index(row) * step.value_width + column] = sums[eight][i] / softmax[i / 2].total;
    }
  }
}

// What a page gives a row: its sums, its peak and its total.
COLIBRI_INLINE float* page_result(const Attention& step, int64_t row, int first) {
  return step.kept(row) + first / kPageTokens * (step.width + 2);
}

template <int Width>
COLIBRI_INLINE void attend_and_keep(const Rows& rows) {
  const Attention& step = rows.step;
  const int own_first = rows.first + blockIdx.z * kPageTokens;
  if (own_first >= rows.end) return;
  WarpRows<Width> own(rows);
  for (int first = own_first; first < rows.end; first += gridDim.z * kPageTokens) {
    float* const results[2] = {page_result(step, rows.index(own.row(0)), first),
                               page_result(step, rows.index(own.row(1)), first)};
    const auto keep_softmax = [&] {
      COLIBRI_UNROLL for (int half = 0; half < 2; ++half) {
        if (own.row(half) >= rows.count || own.column(0)) continue;
        results[half][step.width] = own.peaks[half], results[half][step.width + 1] = own.totals[half];
      }
    };
    own.attend_to_page(first, keep_softmax, [&](int eight, const float* sums) {
      COLIBRI_UNROLL for (int i = 0; i < 4; ++i) {
        const int column = own.column(eight) + i % 2;
        if (own.row(i / 2) < rows.count && column < step.value_width) results[i / 2][column] = sums[i];
      }
    });
  }
}

}  // namespace

// Blocks: (tile of rows, key-value head).
COLIBRI_KERNEL(attend_fast, kFastThreads, Attention step) {
  for_own_rows(step, [](const Rows& rows) { attend_and_merge<kFastWidth>(rows); });
}

// Blocks along z share the pages.
COLIBRI_KERNEL(attend_to_pages, kFastThreads, Attention step) {
  for_own_rows(step, [](const Rows& rows) { attend_and_keep<kFastWidth>(rows); });
}

// Blocks: (head, token).
COLIBRI_KERNEL(merge_pages, kThreads, Attention step) {
  const int token = step.first_token + blockIdx.y, column = threadIdx.x;
  if (token >= *step.real_tokens || column >= step.value_width) return;
  const int64_t row = token * step.heads + blockIdx.x;
  const int start = step.first(token) / kPageTokens * kPageTokens, end = step.end(token);
  Softmax softmax(step, token, blockIdx.x);
  float sum = 0;
  _Pragma("unroll 8") for (int first = start; first < end; first += kPageTokens) {
    const float* result = page_result(step, row, first);
    sum = softmax.merge(result[step.width], result[step.width + 1])(sum, result[column]);
  }
  step.outputs[row * step.value_width + column] = sum / softmax.total;
}

}  // namespace colibri
