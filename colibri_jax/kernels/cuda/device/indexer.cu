// The choice of the entries that attention sees, as `choose` in ../../cpu/bind_entries.cc.
#include "cache.h"

namespace colibri {
namespace {

// Unsigned numbers in the order of the floats. The two zeros are one, and a NaN counts as zero.
COLIBRI_INLINE uint32_t sort_key(float total) {
  const uint32_t bits = __float_as_uint(total == total && total != 0 ? total : 0);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The sum of `count` over the threads before `thread`. The whole block calls it.
COLIBRI_INLINE int count_before(int count, int thread) {
  __shared__ int counts[kThreads];
  __syncthreads();
  counts[threadIdx.x] = count;
  __syncthreads();
  int sum = 0;
  for (int other = 0; other < thread; ++other) sum += counts[other];
  return sum;
}

}  // namespace

// As `choose` in ../attention.py. `step.scores` has a row for each token, and not for each head.
struct Indexing {
  Attention step;
  const float* weights;
  int32_t* chosen;
  int64_t count, block, pinned, rectifies;
};

// Each entry's weighted sum of its scores. Blocks: (token, some entries).
COLIBRI_KERNEL(rate_entries, kThreads, Indexing indexing) {
  __shared__ Workbench bench;
  const Attention& step = indexing.step;
  const int token = step.first_token + blockIdx.x, heads = step.heads;
  if (token >= *step.real_tokens || step.end(token) <= indexing.count * indexing.block) return;
  const float least = indexing.rectifies ? 0 : -infinity();
  for (int first = blockIdx.y * kTile; first < step.end(token); first += gridDim.y * kTile) {
    float total = 0;
    for (int head = 0; head < heads; head += kTile) {
      const Rows rows(step, 0, token * heads + head, token * heads + smaller(head + kTile, heads));
      const Patch scores = bench.scores(rows, first);
      __syncthreads();
      Patch::for_each([&](int r, int c) { bench.left.at[Patch::row(r)][Patch::column(c)] = scores.at[r][c]; });
      __syncthreads();
      for (int row = 0; threadIdx.x < kTile && row < rows.count; ++row) {
        total += indexing.weights[rows.first_row + row] * larger(least, bench.left.at[row][threadIdx.x]);
      }
    }
    if (threadIdx.x < kTile) step.scores[blockIdx.x * step.kept_floats + first + threadIdx.x] = total;
  }
}

// The best blocks in ascending order, the lower on a tie. Each thread has a stretch of them. Blocks: (token).
COLIBRI_KERNEL(keep_best, kThreads, Indexing indexing) {
  const Attention& step = indexing.step;
  const int token = step.first_token + blockIdx.x, count = indexing.count;
  const int entries = token < *step.real_tokens ? step.end(token) : 0, block = indexing.block;
  const int end = divide_up(entries, block);
  const auto number = [&](int index) {
    return step.parts[0].entry(token, step.positions[token], index * block) / block;
  };
  int32_t* chosen = indexing.chosen + token * indexing.count;
  if (end <= count) {
    for (int index = threadIdx.x; index < count; index += kThreads) chosen[index] = index < end ? number(index) : -1;
    return;
  }
  float* totals = step.scores + blockIdx.x * step.kept_floats;
  const int stretch = divide_up(end, kThreads), first = threadIdx.x * stretch, last = smaller(first + stretch, end);
  for (int index = first; index < last; ++index) {  // A block's worth takes the place of its first entry's.
    float* own = totals + index * block;
    for (int i = 1; i < smaller(block, entries - index * block); ++i)
      *own = sort_key(own[i]) > sort_key(*own) ? own[i] : *own;
    if (index + indexing.pinned >= end) *own = infinity();
  }
  const auto own_count = [&](auto holds) {
    int found = 0;
    for (int index = first; index < last; ++index) found += holds(sort_key(totals[index * block]));
    return found;
  };

  uint32_t least = 0;  // Becomes the key of the worst block that is kept, from its top bit down.
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    if (count_before(own_count([&](uint32_t key) { return key >= (least | bit); }), kThreads) >= count) least |= bit;
  }
  const int own_better = own_count([&](uint32_t key) { return key > least; });
  const int kept_ties = count - count_before(own_better, kThreads);
  int ties = count_before(own_count([&](uint32_t key) { return key == least; }), threadIdx.x);
  int next = count_before(own_better, threadIdx.x) + smaller(ties, kept_ties);
  for (int index = first; index < last; ++index) {
    const uint32_t key = sort_key(totals[index * block]);
    if (key > least || (key == least && ties++ < kept_ties)) chosen[next++] = number(index);
  }
}

}  // namespace colibri
