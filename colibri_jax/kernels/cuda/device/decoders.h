// The CPU's decoders, for one row. The module states COLIBRI_ENCODING and `kInPanels`, and has its codebook.
#pragma once

#include "arithmetic.h"

namespace colibri {

constexpr int kTileTokens = 1;

// One group of one row. In a panel, 16 rows are interleaved unit by unit. In GGUF's layout, a word may lie anywhere.
struct Group {
  const uint8_t* bytes;
  int row;  // In its panel.
  const Codebook* codebook;

  template <typename Unit>
  COLIBRI_INLINE Unit unit(int offset) const {
    if constexpr (kInPanels) return load<Unit>(bytes + offset * kPanelRows + row * int{sizeof(Unit)});
    // From the aligned words that hold its first byte and its last.
    const uint8_t *first = bytes + offset, *last = first + sizeof(Unit) - 1;
    const auto misalignment = [](const uint8_t* at) { return static_cast<unsigned>(reinterpret_cast<size_t>(at)) % 4; };
    const U32 low = load<U32>(first - misalignment(first)), high = load<U32>(last - misalignment(last));
    return static_cast<Unit>(__funnelshift_r(low, high, 8 * misalignment(first)));
  }

  COLIBRI_INLINE U32 word(int offset) const { return unit<U32>(offset); }
  COLIBRI_INLINE U16 halfword(int offset) const { return unit<U16>(offset); }
  COLIBRI_INLINE F32 half(int offset) const { return from_half(halfword(offset)); }
  COLIBRI_INLINE I8 byte(int offset) const { return unit<I8>(offset); }

  COLIBRI_INLINE U32 bits(int offset, unsigned first, int count) const {
    return word(offset + first / 32 * 4) >> first % 32 & ((1 << count) - 1);
  }
};

struct alignas(16) Bytes16 {
  uint32_t words[4];

  // To each byte, with no carry into the next.
  COLIBRI_INLINE Bytes16 operator+(uint8_t amount) const {
    constexpr uint32_t kLow = 0x7f7f7f7fu;
    const uint32_t all = amount * 0x01010101u;
    Bytes16 sums;
    COLIBRI_UNROLL for (int i = 0; i < 4; ++i) {
      sums.words[i] = ((words[i] & kLow) + (all & kLow)) ^ ((words[i] ^ all) & ~kLow);
    }
    return sums;
  }
};

// A permutation picks among eight bytes, by the four lowest nibbles of its selector.
COLIBRI_INLINE U32 pick_bytes(Bytes16 table, U32 codes) {
  const uint32_t nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420), selector = nibbles & 0x7777;
  const uint32_t low = __byte_perm(table.words[0], table.words[1], selector);
  const uint32_t high = __byte_perm(table.words[2], table.words[3], selector);
  return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

template <int Points>
COLIBRI_INLINE U32 look_up(const uint16_t* points, U32 pair) {
  return points[pair & 0xffff] | uint32_t{points[pair >> 16]} << 16;
}

}  // namespace colibri

#include "encodings.h"
#include "codebook_encodings.h"

namespace colibri {
namespace {

using Encoding = COLIBRI_ENCODING;

__device__ const Codebook kCodebook = {{}, {COLIBRI_LEVELS}, {COLIBRI_POINTS}};

// One row of a matrix.
template <typename E>
struct Row {
  static constexpr int kGroupBytes =
      E::kFields[0].count * E::kFields[0].unit_bytes + E::kFields[1].count * E::kFields[1].unit_bytes;

  const uint8_t* bytes;
  int row;

  COLIBRI_INLINE Row(const uint8_t* matrix, int index, int columns)
      : bytes(matrix + int64_t{kInPanels ? index - index % kPanelRows : index} * (columns / E::kWeights * kGroupBytes)),
        row(index % kPanelRows) {}

  COLIBRI_INLINE Group group(unsigned index) const {
    return {bytes + index * (kGroupBytes * (kInPanels ? kPanelRows : 1)), row, &kCodebook};
  }

  // Of an encoding of whole numbers.
  COLIBRI_INLINE void decode(unsigned run, Decoded& decoded) const {
    constexpr unsigned kRuns = E::kWeights / kRun;
    decode_run<E>(group(run / kRuns), run % kRuns, decoded);
  }

  COLIBRI_INLINE float weight(unsigned column) const {
    if constexpr (E::kWeights == 1) {
      return E::decode(group(column));
    } else if constexpr (E::kIsFloat) {
      return E::decode(group(column / E::kWeights), column % E::kWeights / 2, column % 2);
    } else {
      Decoded run;
      decode(column / kRun, run);
      const int index = column % kRun;
      const Scaling scaling = run.scalings[index * E::kScales / kRun];
      const uint8_t byte = run.words[index / 4] >> index % 4 * 8;
      return weight_of<E>(byte, scaling.scale, scaling.offset);
    }
  }
};

}  // namespace
}  // namespace colibri
