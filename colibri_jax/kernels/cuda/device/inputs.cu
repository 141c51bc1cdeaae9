// What comes before a product: making its inputs, and sorting its items by expert.
#include "evaluation.h"
#include "product.h"
#include "tiles.h"

namespace colibri {
namespace {

constexpr int kThreadValues = 4, kRunThreads = kRun / kThreadValues;  // As in ../products.py.

// Quantize `value(column)` for each column of one input, as `quantize` in ../../cpu/product_loops.h.
template <typename Value>
COLIBRI_INLINE void quantize(int columns, Run* runs, Value value) {
  for (int first = blockIdx.y * kThreads * kThreadValues; first < columns;
       first += gridDim.y * kThreads * kThreadValues) {
    const int column = first + threadIdx.x * kThreadValues, word = threadIdx.x % kRunThreads;
    if (column - threadIdx.x % kWarp * kThreadValues >= columns) return;  // The whole warp has nothing to do.
    float values[kThreadValues], peak = 0, half = 0;
    COLIBRI_UNROLL for (int i = 0; i < kThreadValues; ++i) {
      values[i] = column < columns ? value(column + i) : 0;
      peak = larger(peak, fabsf(values[i]));
    }
    peak = largest_among<kRunThreads>(peak);
    uint32_t bytes = 0;
    COLIBRI_UNROLL for (int i = 0; i < kThreadValues; ++i) {
      const float whole = rounded(values[i] * to_bytes(peak));
      bytes |= (static_cast<int32_t>(whole) & 255u) << 8 * i;
      half += whole;
    }
    COLIBRI_UNROLL for (int mask = 1; mask < kRunThreads / 2; mask *= 2) half += from_lane(half, mask);
    const float other_half = from_lane(half, kRunThreads / 2), scale = from_bytes(peak);
    if (column >= columns) continue;
    Run& run = runs[column / kRun];
    run.words[word] = bytes;
    if (!word) store(&run.scale, FourFloats{{scale, scale * (half + other_half), scale * half, scale * other_half}});
  }
}

}  // namespace

// Blocks: (input, some of its columns).
COLIBRI_KERNEL(pack, kThreads, const float* x, Run* runs, int columns) {
  const int64_t first = int64_t{blockIdx.x} * columns;
  quantize(columns, runs + first / kRun, [&](int column) { return x[first + column]; });
}

// The input of each choice's down matrix, as runs or else as floats. `both` has its gate values, then its up values.
// Blocks: (choice, some of its columns).
COLIBRI_KERNEL(activate, kThreads, const int32_t* chosen, const int32_t* places, int64_t experts, const float* both,
               const float* gate_biases, const float* up_biases, Run* runs, float* floats, int hidden,
               Formula activation) {
  const int expert = Choices{chosen, places, experts}.expert(blockIdx.x);
  if (expert < 0) return;
  const int64_t first = int64_t{blockIdx.x} * hidden;
  const auto value = [&](int column) {
    float gate = both[2 * first + column], up = both[2 * first + hidden + column];
    if (gate_biases) gate += gate_biases[expert * hidden + column], up += up_biases[expert * hidden + column];
    return evaluate(activation, [&](int operand) { return operand ? up : gate; });
  };
  if (runs) return quantize(hidden, runs + first / kRun, value);
  for (int column = blockIdx.y * kThreads + threadIdx.x; column < hidden; column += gridDim.y * kThreads) {
    floats[first + column] = value(column);
  }
}

// One block. An item's place within its expert's is left to chance, and changes none of its bits.
COLIBRI_KERNEL(sort_choices, kThreads, const int32_t* chosen, const int32_t* places, int64_t experts, int items,
               int32_t* order, Share* shares, int most_shares) {
  __shared__ int32_t counts[kMostExperts], next[kMostExperts];
  const Choices choices{chosen, places, experts};
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) counts[expert] = 0;
  for (int share = threadIdx.x; share < most_shares; share += kThreads) shares[share] = {0, 0, 0};
  __syncthreads();
  for (int item = threadIdx.x; item < items; item += kThreads) {
    if (const int expert = choices.expert(item); expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();
  for (int expert = 0, first = 0, share = 0; !threadIdx.x && expert < experts; first += counts[expert++]) {
    next[expert] = first;
    for (int done = 0; done < counts[expert]; done += kTile) {
      shares[share++] = {expert, first + done, smaller(+kTile, counts[expert] - done)};
    }
  }
  __syncthreads();
  for (int item = threadIdx.x; item < items; item += kThreads) {
    if (const int expert = choices.expert(item); expert >= 0) order[atomicAdd(&next[expert], 1)] = item;
  }
}

}  // namespace colibri
