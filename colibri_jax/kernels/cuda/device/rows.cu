// The operations on one token at a time, as in ../../cpu/bind_rows.cc.
#include "arithmetic.h"

namespace colibri {
namespace {

// Call `visit(column, index)` for some of one row's values. Blocks: (row, some of its columns).
template <typename Visitor>
COLIBRI_INLINE void for_own_value(int width, Visitor visit) {
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column < width) visit(column, int64_t{blockIdx.x} * width + column);
}

}  // namespace

// Blocks: (piece).
COLIBRI_KERNEL(rms_norm, kThreads, const float* x, const float* weights, int weight_count, float* out, int size,
               float epsilon) {
  const int64_t start = int64_t{blockIdx.x} * size;
  const float squares = ordered_sum<16>(size, [&](int i) { return x[start + i] * x[start + i]; });
  const float factor = 1 / sqrtf(squares / size + epsilon);
  const int first_weight = start % weight_count;
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    out[start + i] = x[start + i] * factor * (weights ? weights[first_weight + i] : 1);
  }
}

// Blocks: (row).
COLIBRI_KERNEL(layer_norm, kThreads, const float* x, const float* weights, const float* biases, const float* residual,
               float* out, int width, float epsilon) {
  const int64_t start = int64_t{blockIdx.x} * width;
  const auto value = [&](int i) { return residual ? x[start + i] + residual[start + i] : x[start + i]; };
  const float mean = ordered_sum<16>(width, value) / width;
  const float squares = ordered_sum<16>(width, [&](int i) { return (value(i) - mean) * (value(i) - mean); });
  const float factor = 1 / sqrtf(squares / width + epsilon);
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    const float scaled = (value(i) - mean) * factor * weights[i];
    out[start + i] = biases ? scaled + biases[i] : scaled;
  }
}

// Blocks: (row).
COLIBRI_KERNEL(centre, kThreads, const float* x, float* out, int width) {
  const int64_t start = int64_t{blockIdx.x} * width;
  const float mean = ordered_sum<1>(width, [&](int i) { return x[start + i]; }) / width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) out[start + i] = x[start + i] - mean;
}

COLIBRI_KERNEL(add_bias, kThreads, const float* x, const float* biases, float* out, int width) {
  for_own_value(width, [&](int column, int64_t i) { out[i] = x[i] + biases[column]; });
}

COLIBRI_KERNEL(gate, kThreads, const float* x, const float* gates, float* out, int width, int count) {
  for_own_value(width, [&](int column, int64_t i) {
    out[i] = x[i] * sigmoid(gates[int64_t{blockIdx.x} * count + column / (width / count)]);
  });
}

COLIBRI_KERNEL(add_scaled, kThreads, const float* x, const float* y, float* out, int width, float scale) {
  for_own_value(width, [&](int, int64_t i) { out[i] = x[i] + scale * y[i]; });
}

COLIBRI_KERNEL(combine, kThreads, const float* x, const float* outputs, const float* weights, float* out, int width,
               int top_k, float scale) {
  for_own_value(width, [&](int column, int64_t i) {
    float sum = 0;
    for (int64_t choice = int64_t{blockIdx.x} * top_k; choice < (int64_t{blockIdx.x} + 1) * top_k; ++choice) {
      if (weights[choice] != 0) sum += weights[choice] * outputs[choice * width + column];
    }
    out[i] = x[i] + scale * sum;
  });
}

// Blocks along z take the queries, and then the keys.
COLIBRI_KERNEL(rotate, kThreads, const float* queries, const float* keys, const float* rotation, float* new_queries,
               float* new_keys, int query_width, int key_width, int query_head, int key_head, int pairs,
               int is_interleaved, int is_at_end) {
  const float* from = blockIdx.z ? keys : queries;
  float* to = blockIdx.z ? new_keys : new_queries;
  const int head_width = blockIdx.z ? key_head : query_head;
  for_own_value(blockIdx.z ? key_width : query_width, [&](int column, int64_t i) {
    const int at = column % head_width - (is_at_end ? head_width - 2 * pairs : 0);
    if (at < 0 || at >= 2 * pairs) {
      to[i] = from[i];
      return;
    }
    const int pair = is_interleaved ? at / 2 : at % pairs, apart = is_interleaved ? 1 : pairs;
    const bool is_first = is_interleaved ? at % 2 == 0 : at < pairs;
    const float* own = rotation + int64_t{blockIdx.x} * 2 * pairs;
    const float cosine = own[pair], sine = own[pairs + pair];
    to[i] = is_first ? from[i] * cosine - from[i + apart] * sine : from[i] * cosine + from[i - apart] * sine;
  });
}

}  // namespace colibri
