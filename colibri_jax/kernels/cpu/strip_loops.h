// Products of floats for many tokens. A *strip* is some rows of a matrix, widened to floats and laid out [column][row].
// Its sums with a few tokens fill the registers, so each load feeds several multiply-adds, and the tokens are read
// where they lie. An output still adds its terms from first to last, and so has the bits that product_loops.h gives it.
#pragma once

#include <utility>

namespace colibri {
namespace {

constexpr int kStripRows = kBlockVectors * kLanes < kPanelRows ? kPanelRows : kBlockVectors * kLanes;
constexpr int kStripColumns = 384;  // So many are widened at a time. The sums wait in the outputs meanwhile.
constexpr int kLineFloats = 16;

COLIBRI_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// The lanes of `a` and `b` in turns, from lane `First` of each.
template <int First, int... Lane>
COLIBRI_INLINE F32 zipped(F32 a, F32 b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, I32{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

COLIBRI_INLINE void transpose(F32 (&square)[kLanes]) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
  COLIBRI_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    F32 next[kLanes];
    COLIBRI_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zipped<0>(square[i], square[i + kLanes / 2], kEachLane);
      next[2 * i + 1] = zipped<kLanes / 2>(square[i], square[i + kLanes / 2], kEachLane);
    }
    COLIBRI_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Set `to[column][row]` to the value at `from[row][column]`, which is of an encoding with no groups. Each row of `to`
// is filled up to whole vectors with copies of its last value.
template <typename E>
void transpose_rows(const void* from, int64_t row_bytes, int rows, int columns, float* to, int to_stride) {
  constexpr int kBytes = E::kFields[0].unit_bytes;
  for (int row = 0; row < rows; row += kLanes) {
    const auto at = [&](int lane, int column) COLIBRI_INLINE_LAMBDA {
      return static_cast<const uint8_t*>(from) + lesser(row + lane, rows - 1) * row_bytes + column * kBytes;
    };
    int column = 0;
    for (; column + kLanes <= columns; column += kLanes) {
      F32 square[kLanes];
      COLIBRI_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = E::decode({at(i, column), 0});
      transpose(square);
      COLIBRI_UNROLL for (int i = 0; i < kLanes; ++i) store(to + (column + i) * to_stride + row, square[i]);
    }
    for (; column < columns; ++column) {
      uint8_t units[kLanes * kBytes];
      for (int i = 0; i < kLanes; ++i) __builtin_memcpy(units + i * kBytes, at(i, column), kBytes);
      store(to + column * to_stride + row, E::decode({units, 0}));
    }
  }
}

// Floats that are read one at a time, as `at[row * row_stride + term * term_stride]`.
struct Factors {
  const float* at;
  int64_t row_stride, term_stride;
};

// sums[row] += factors[row][term] * vectors[term], for each term in order.
template <int Stride, int Rows, int Vectors>
COLIBRI_INLINE void add_terms(F32 (&sums)[Rows][Vectors], Factors factors, const float* vectors, int terms) {
  _Pragma("GCC unroll 2") for (int term = 0; term < terms; ++term) {
    F32 loaded[Vectors];
    COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) loaded[v] = load<F32>(vectors + term * Stride + v * kLanes);
    COLIBRI_UNROLL for (int row = 0; row < Rows; ++row) {
      const F32 factor = splat(factors.at[row * factors.row_stride + term * factors.term_stride]);
      COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = multiply_add(loaded[v], factor, sums[row][v]);
    }
  }
}

// Call `body(rows, vectors, first_row, first_lane)` for blocks that cover so many rows and lanes. The sizes are
// `Size`s.
template <typename Body>
COLIBRI_INLINE void for_each_block(int rows, int lanes, Body body) {
  for (int row = 0; row < rows; row += kBlockRows) {
    for (int lane = 0; lane < lanes; lane += kBlockVectors * kLanes) {
      with_size<kBlockRows>(rows - row, [&](auto block_rows) COLIBRI_INLINE_LAMBDA {
        with_size<kBlockVectors>((lanes - lane + kLanes - 1) / kLanes,
                                 [&](auto vectors) COLIBRI_INLINE_LAMBDA { body(block_rows, vectors, row, lane); });
      });
    }
  }
}

// The bytes that the next strip will need, which are fetched a little at a time while this one is multiplied.
struct Upcoming {
  const uint8_t *next, *end;
  int step_lines;

  COLIBRI_INLINE void fetch_some() {
    for (int line = 0; line < step_lines && next < end; ++line, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

template <int Tokens, int Vectors>
void multiply_block(const StripProduct& strip, const float* weights, int64_t column, int token, int row,
                    Upcoming& upcoming) {
  const int64_t stride = strip.columns, out_stride = strip.out_stride;
  const int columns = lesser(kStripColumns, stride - column), rows = strip.rows - row;
  const float* x = strip.x + token * stride + column;
  float* out = strip.out + token * out_stride + row;
  const auto lanes = [&](int v) COLIBRI_INLINE_LAMBDA { return v + 1 < Vectors ? kLanes : rows - v * kLanes; };
  F32 sums[Tokens][Vectors];
  COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
    COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[t][v] = column ? load_first<F32>(out + t * out_stride + v * kLanes, lanes(v)) : F32{};
      if (v * kLanes % kLineFloats == 0) __builtin_prefetch(out + (t + Tokens) * out_stride + v * kLanes, 1);
    }
  }
  Upcoming own = upcoming;
  for (int first = 0; first < columns; first += kLineFloats) {
    own.fetch_some();
    COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) __builtin_prefetch(x + (t + Tokens) * stride + first, 0, 2);
    add_terms<kStripRows>(sums, {x + first, stride, 1}, weights + first * kStripRows + row,
                          lesser(kLineFloats, columns - first));
  }
  upcoming = own;
  const float* bias = column + columns == stride ? strip.bias : nullptr;
  COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) {
    const F32 biases = bias ? load_first<F32>(bias + row + v * kLanes, lanes(v)) : F32{};
    COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
      store_first(out + t * out_stride + v * kLanes, bias ? sums[t][v] + biases : sums[t][v], lanes(v));
    }
  }
}

template <typename E>
void widen_strip(const StripProduct& strip, int64_t first_column, int columns, float* to) {
  constexpr int kBytes = E::kFields[0].unit_bytes;
  const int64_t row_bytes = strip.columns * kBytes;
  if (!strip.in_panels) {
    return transpose_rows<E>(strip.weights + first_column * kBytes, row_bytes, strip.rows, columns, to, kStripRows);
  }
  for (int column = 0; column < columns; ++column) {
    const uint8_t* in_first_panel = strip.weights + (first_column + column) * kPanelRows * kBytes;
    for (int row = 0; row < strip.rows; row += kLanes) {
      const int within = row % kPanelRows;
      store(to + column * kStripRows + row, E::decode({in_first_panel + (row - within) * row_bytes, within}));
    }
  }
}

void multiply_widened(const StripProduct& strip, int64_t row_bytes, decltype(&widen_strip<Float32>) widen) {
  alignas(64) float weights[kStripColumns * kStripRows];
  const int64_t bytes = kStripRows * row_bytes;
  const int64_t steps = (strip.tokens / kBlockRows + 1) * (strip.columns / kLineFloats + 1);
  Upcoming upcoming{strip.weights + bytes, strip.weights + 2 * bytes, static_cast<int>(bytes / 64 / steps + 1)};
  for (int64_t column = 0; column < strip.columns; column += kStripColumns) {
    widen(strip, column, lesser(kStripColumns, strip.columns - column), weights);
    for_each_block(strip.tokens, strip.rows, [&](auto tokens, auto vectors, int token, int row) {
      multiply_block<decltype(tokens)::value, decltype(vectors)::value>(strip, weights, column, token, row, upcoming);
    });
  }
}

template <typename E>
void multiply_strip(const StripProduct& strip) {
  multiply_widened(strip, strip.columns * E::kFields[0].unit_bytes, widen_strip<E>);
}

}  // namespace
}  // namespace colibri
