// Products of activations with packed matrices, spread over a team.
#pragma once

#include <vector>

#include "team.h"

namespace colibri {

struct Matrix {
  const Codec* codec;
  const uint8_t* bytes;
  bool in_panels;  // Or else in GGUF's rows.
  int64_t rows;
  int64_t columns;
  const Codebook* codebook = nullptr;

  int64_t row_bytes() const;
  int64_t size_bytes() const;
};

struct Product {
  Matrix matrix;
  RowsOf<float> out;
  const float* bias = nullptr;  // For each row.
};

struct Expert {
  Matrix gate, up, down;
  std::vector<int32_t> tokens;          // The rows of `x` that chose it.
  std::vector<int32_t> outputs;         // The row of the outputs for each of them.
  const float* biases[3] = {};          // Of its three matrices, or null.
  const Formula* activation = nullptr;  // Of the gate and up, or of the gate alone, and then `up` is not read.
};

void linear(Team& team, const float* x, int64_t tokens, const std::vector<Product>& products);
// The products' rows are `heads` equal runs, and each run takes its own part of a token's columns.
void linear_by_head(Team& team, const float* x, int64_t tokens, int64_t heads, const std::vector<Product>& products);
void run_experts(Team& team, const float* x, const std::vector<Expert>& experts, float* outputs);
void decode_row(const Matrix& matrix, int64_t row, float* out);

}  // namespace colibri
