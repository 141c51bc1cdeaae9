// Attention over the paged cache, as in ../../cpu/attention_loops.h and latent_loops.h. Its loops end with the entries
// that are held, whatever the context.
#include "cache.h"

namespace colibri {
namespace {

// Many tokens have too many scores to keep. So they are computed twice: for their peak, and then for their weights.
template <int Tiles>
COLIBRI_INLINE void attend_rows(const Rows& rows, Workbench& bench) {
  constexpr int kOwnLanes = kLanes * kTile / kThreads;
  __shared__ float peaks[kTile], totals[kTile], lanes[kTile][kLanes];
  const Attention& step = rows.step;
  const int first_column = blockIdx.z * Tiles * kTile;
  int firsts[4], ends[4];
  float own_peaks[4];
  COLIBRI_UNROLL for (int r = 0; r < 4; ++r) {
    firsts[r] = step.first(rows.token(Patch::row(r))), ends[r] = step.end(rows.token(Patch::row(r)));
    own_peaks[r] = step.sink(rows.token(Patch::row(r)), rows.head(Patch::row(r)));
  }
  const auto sees = [&](int r, int entry) { return entry >= firsts[r] && entry < ends[r]; };

  for (int first = rows.first; first < rows.end; first += kTile) {
    const Patch scores = bench.scores(rows, first);
    Patch::for_each([&](int r, int c) {
      if (sees(r, first + Patch::column(c))) own_peaks[r] = larger(own_peaks[r], scores.at[r][c]);
    });
  }
  COLIBRI_UNROLL for (int r = 0; r < 4; ++r) {
    own_peaks[r] = largest_among<16>(own_peaks[r]);
    if (!Patch::column(0)) peaks[Patch::row(r)] = own_peaks[r];
  }

  const int own_row = threadIdx.x % kTile, first_lane = threadIdx.x / kTile * kOwnLanes;
  float partials[kOwnLanes] = {};
  Patch sums[Tiles] = {};
  for (int first = rows.first; first < rows.end; first += kTile) {
    const int depth = smaller(+kTile, rows.end - first);
    const Patch scores = bench.scores(rows, first);
    __syncthreads();
    Patch::for_each([&](int r, int c) {
      const float weight = sees(r, first + Patch::column(c)) ? exponential(scores.at[r][c] - own_peaks[r]) : 0;
      bench.left.at[Patch::column(c)][Patch::row(r)] = weight;
    });
    bench.find_vectors<false>(rows, first);
    for (int entry = first_lane; entry < kTile; entry += kLanes) {
      COLIBRI_UNROLL for (int lane = 0; lane < kOwnLanes; ++lane) {
        float& weight = bench.left.at[entry + lane][own_row];
        partials[lane] += weight;
        if (kHasScales) weight *= bench.vectors[entry + lane].scale();
      }
    }
    COLIBRI_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
      const int start = first_column + tile * kTile;
      if (start >= step.value_width) continue;
      __syncthreads();
      fill<false>(bench.right, depth, [&](int entry, int column) {
        return start + column < step.value_width ? bench.vectors[entry][start + column] : 0;
      });
      __syncthreads();
      sums[tile].add_product(bench.left, bench.right, depth, rows.count);
    }
  }

  COLIBRI_UNROLL for (int lane = 0; lane < kOwnLanes; ++lane) lanes[own_row][first_lane + lane] = partials[lane];
  __syncthreads();
  if (threadIdx.x < kTile)
    totals[own_row] = step.total(lanes[own_row], rows.token(own_row), rows.head(own_row), peaks[own_row]);
  __syncthreads();
  COLIBRI_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
    Patch::for_each([&](int r, int c) {
      const int row = Patch::row(r), column = first_column + tile * kTile + Patch::column(c);
      if (row >= rows.count || column >= step.value_width) return;
      step.outputs[rows.index(row) * step.value_width + column] = sums[tile].at[r][c] / totals[row];
    });
  }
}

template <int Tiles>
COLIBRI_INLINE void attend_many(const Attention& step) {
  __shared__ Workbench bench;
  for_own_rows(step, [&](const Rows& rows) { attend_rows<Tiles>(rows, bench); });
}

constexpr int kKeptPageFloats = kTile + 1;             // A page's scores, and their peak. As in ../attention.py.
constexpr int kWeighedRows = 8, kWeighedColumns = 16;  // As in ../attention.py.
constexpr int kWeighingThreads = kWeighedRows * kWeighedColumns;

}  // namespace

// Blocks along z take two or four tiles of the values' columns each.
COLIBRI_KERNEL(attend_narrow, kThreads, Attention step) { attend_many<2>(step); }
COLIBRI_KERNEL(attend_wide, kThreads, Attention step) { attend_many<4>(step); }

// Few tokens keep their scores, so that blocks along z can share the entries.
COLIBRI_KERNEL(score, kThreads, Attention step) {
  __shared__ Workbench bench;
  for_own_rows(step, [&](const Rows& rows) {
    for (int first = rows.first + blockIdx.z * kTile; first < rows.end; first += gridDim.z * kTile) {
      const Patch scores = bench.scores(rows, first);
      COLIBRI_UNROLL for (int r = 0; r < 4; ++r) {
        const int row = Patch::row(r), seen = step.first(rows.token(row)), end = step.end(rows.token(row));
        float* const page = step.kept(rows.index(row)) + first / kTile * kKeptPageFloats;
        float peak = -infinity();
        COLIBRI_UNROLL for (int c = 0; c < 4; ++c) {
          const int entry = first + Patch::column(c);
          const float score = entry >= seen && entry < end ? scores.at[r][c] : -infinity();
          if (row < rows.count) page[Patch::column(c)] = score;
          peak = larger(peak, score);
        }
        peak = largest_among<16>(peak);
        if (row < rows.count && !Patch::column(0)) page[kTile] = peak;
      }
    }
  });
}

// The softmax of those scores, and the weighted values. Each thread has one column of one head, and so one long chain.
// The next round's operands are on their way meanwhile. Blocks: (some heads of a key-value head, some columns, token).
COLIBRI_KERNEL(weigh, kWeighingThreads, Attention step) {
  constexpr int kRound = 256, kOwnValues = kRound / kWeighedRows, kOwnScores = kRound / kWeighedColumns;
  __shared__ float weights[kWeighedRows][kRound + 1], values[kRound][kWeighedColumns], scales[2][kRound];
  __shared__ float lanes[kWeighedRows][kWeighedColumns];
  __shared__ const Cached* starts[kRound];
  const int token = step.first_token + blockIdx.z;
  if (token >= *step.real_tokens) return;
  const int row = threadIdx.x / kWeighedColumns, lane = threadIdx.x % kWeighedColumns;
  const int blocks_per_head = divide_up(step.group(), kWeighedRows), kv_head = blockIdx.x / blocks_per_head;
  const int member = blockIdx.x % blocks_per_head * kWeighedRows + row;
  const int head = kv_head * step.group() + smaller(member, step.group() - 1);
  const int column = blockIdx.y * kWeighedColumns + lane, start = step.first(token) / kTile * kTile,
            end = step.end(token);
  const float* kept = step.kept(token * step.heads + head);

  float peak = step.sink(token, head), partial = 0, sum = 0;
  for (int page = start / kTile + lane; page * kTile < end; page += kWeighedColumns) {
    peak = larger(peak, kept[page * kKeptPageFloats + kTile]);
  }
  peak = largest_among<kWeighedColumns>(peak);

  // The entries past the last repeat it.
  Cached next_values[kOwnValues];
  float next_scores[kOwnScores];
  const auto fetch = [&](int first, float* round_scales) {
    for (int i = threadIdx.x; i < kRound; i += kWeighingThreads) {
      const Vector value = step.value(token, kv_head, smaller(first + i, end - 1));
      starts[i] = value.start, round_scales[i] = value.scale();
    }
    __syncthreads();
    COLIBRI_UNROLL for (int i = 0; i < kOwnValues; ++i) {
      next_values[i] = starts[i * kWeighedRows + row][smaller<int>(column, step.value_width - 1)];
    }
    COLIBRI_UNROLL for (int i = 0; i < kOwnScores; ++i) {
      const int entry = smaller(first + i * kWeighedColumns + lane, end - 1);
      next_scores[i] = kept[entry / kTile * kKeptPageFloats + entry % kTile];
    }
  };
  fetch(start, scales[0]);
  for (int first = start, turn = 0; first < end; first += kRound, turn ^= 1) {
    const int count = smaller(kRound, end - first);
    __syncthreads();
    COLIBRI_UNROLL for (int i = 0; i < kOwnValues; ++i) values[i * kWeighedRows + row][lane] =
        from_cached(next_values[i]);
    COLIBRI_UNROLL for (int i = 0; i < kOwnScores; ++i) {
      weights[row][i * kWeighedColumns + lane] = exponential(next_scores[i] - peak);
    }
    fetch(first + kRound, scales[turn ^ 1]);
    for (int i = lane; lane < kLanes && i < count; i += kLanes) partial += weights[row][i];
    _Pragma("unroll 16") for (int i = 0; i < count; ++i) {
      sum = multiply_add(values[i][lane], kHasScales ? weights[row][i] * scales[turn][i] : weights[row][i], sum);
    }
  }
  lanes[row][lane] = partial;
  __syncthreads();
  if (member >= step.group() || column >= step.value_width) return;
  step.outputs[(token * step.heads + head) * step.value_width + column] =
      sum / step.total(lanes[row], token, head, peak);
}

}  // namespace colibri
