// What the kernels of a product take. An *item* is one input and one output: a token, or one of its choices of expert.
#pragma once

#include "arithmetic.h"

namespace colibri {

// A QuantizedRun as whole words, so that it moves in three loads.
struct alignas(16) Run {
  uint32_t words[kRun / 4];
  float scale, sum, half_sums[2];
};

// Up to `kTile` choices of one expert: those that `order` lists from `first` on.
struct Share {
  int32_t expert, first, count;
};

// The table of experts, and each choice's row in it. As `Experts` in ../../operands.py.
struct Choices {
  const int32_t* chosen;  // Null for a product without experts.
  const int32_t* places;
  int64_t experts;

  // -1 for padding, and for an expert that is not here.
  COLIBRI_INLINE int expert(int item) const {
    const int index = chosen[item];
    return index >= 0 && index < experts && places[4 * index] >= 0 ? index : -1;
  }
};

// As `_Product` in ../products.py.
struct Product {
  Choices choices;  // Without experts, its one place is the matrix's.
  const uint8_t* slab;
  int64_t slot_bytes;
  int64_t which;  // Of an expert's matrices. Blocks further along z take the next, and the next columns of `out`.
  int64_t rows, columns;
  const void* inputs;  // Runs, or floats for weights that are floats.
  float* out;
  int64_t out_stride, items;
  const int32_t* count;  // Of the real items, without experts. The others get zeros.
  const Share* shares;
  const int32_t* order;
  const float* biases;
  int64_t items_per_input;
  int64_t heads, head_rows, first_row;  // Each run of `head_rows` rows has an input of its own.

  // -1 if the item has no product.
  COLIBRI_INLINE int expert(int item) const { return choices.chosen ? choices.expert(item) : item < *count ? 0 : -1; }

  COLIBRI_INLINE const uint8_t* matrix(int expert) const {
    const int32_t* place = choices.places + 4 * expert;
    return slab + place[0] * slot_bytes + place[1 + which + blockIdx.z];
  }

  template <typename Value>
  COLIBRI_INLINE const Value* input(int item, int row) const {
    const int head = (static_cast<int>(first_row) + row) / static_cast<int>(head_rows);
    const int64_t index = item / static_cast<int>(items_per_input) * heads + head;
    return static_cast<const Value*>(inputs) + index * (sizeof(Value) == sizeof(Run) ? columns / kRun : columns);
  }

  COLIBRI_INLINE void put(int item, int expert, int row, float sum) const {
    if (row >= rows) return;
    out[item * out_stride + blockIdx.z * rows + row] = biases && expert >= 0 ? sum + biases[expert * rows + row] : sum;
  }
};

}  // namespace colibri
