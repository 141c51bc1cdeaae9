// Rows in GGUF's layout into one panel, as `to_panels` in formats/packing.py.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernel_set.h"

namespace colibri {
namespace interleaving {

using Words = uint32_t __attribute__((vector_size(16)));
using Halfwords = uint16_t __attribute__((vector_size(16)));
using Starts = const uint8_t* [kPanelRows];

// The units of `a` and `b` in turns: `out[0]` from their first halves, and `out[1]` from the rest.
inline void zip(Words a, Words b, Words* out) {
  out[0] = Words{a[0], b[0], a[1], b[1]}, out[1] = Words{a[2], b[2], a[3], b[3]};
}

inline void zip(Halfwords a, Halfwords b, Halfwords* out) {
  out[0] = Halfwords{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
  out[1] = Halfwords{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
}

// One vector of units from each row, transposed a square at a time.
template <typename Vector, int Side>
inline void copy_vectors(const Starts& rows, int64_t offset, uint8_t* panel) {
  constexpr int kUnit = sizeof(Vector) / Side;
  for (int first = 0; first < kPanelRows; first += Side) {
    Vector square[Side], zipped[Side];
    for (int i = 0; i < Side; ++i) std::memcpy(&square[i], rows[first + i] + offset, sizeof(Vector));
    for (int round = 1; round < Side; round *= 2) {
      for (int i = 0; i < Side / 2; ++i) zip(square[i], square[i + Side / 2], zipped + 2 * i);
      for (int i = 0; i < Side; ++i) square[i] = zipped[i];
    }
    for (int i = 0; i < Side; ++i) {
      std::memcpy(panel + (offset + i * kUnit) * kPanelRows + first * kUnit, &square[i], sizeof(Vector));
    }
  }
}

template <int Unit>
inline void copy_field(const Starts& rows, int64_t offset, int64_t end, uint8_t* panel) {
  if constexpr (Unit > 1) {
    for (; offset + 16 <= end; offset += 16) {
      Unit == 4 ? copy_vectors<Words, 4>(rows, offset, panel) : copy_vectors<Halfwords, 8>(rows, offset, panel);
    }
  }
  for (; offset < end; offset += Unit) {
    for (int row = 0; row < kPanelRows; ++row) {
      std::memcpy(panel + offset * kPanelRows + row * Unit, rows[row] + offset, Unit);
    }
  }
}

}  // namespace interleaving

// The last of the `count` rows stands in for those that are missing, whose outputs nobody takes.
inline void interleave(const Codec& codec, const uint8_t* from, int count, int64_t row_bytes, uint8_t* panel) {
  using namespace interleaving;
  Starts rows;
  for (int row = 0; row < kPanelRows; ++row) rows[row] = from + std::min(row, count - 1) * row_bytes;
  const uint8_t* next = from + kPanelRows * row_bytes;
  for (int64_t offset = 0, fetched = 0; offset < row_bytes;) {
    for (const Field& field : codec.fields) {
      // A row of plain floats is one long field, taken a cache line at a time.
      const int64_t size = field.count * field.unit_bytes;
      const int64_t end = codec.group_weights == 1 && size ? std::min(offset + 64, row_bytes) : offset + size;
      for (; fetched < end * kPanelRows; fetched += 64) __builtin_prefetch(next + fetched, 0, 2);
      if (field.unit_bytes == 4) copy_field<4>(rows, offset, end, panel);
      if (field.unit_bytes == 2) copy_field<2>(rows, offset, end, panel);
      if (field.unit_bytes == 1) copy_field<1>(rows, offset, end, panel);
      offset = end;
    }
  }
}

}  // namespace colibri
