// Products with bfloat16 weights, and those of attention within a text, by the dot products of AVX512-BF16: Zen 4 and
// later.
//
// These take two terms at once, of operands that are rounded to bfloat16. `vdpbf16ps` is two fused multiply-adds,
// the upper half's first, so the earlier column of each pair goes there. A product then has the bits that the other
// sets give for the rounded operands.
#include "avx512.h"

constexpr bool kSignedBytes = false;  // For encodings.h, of which only the floats are used.
#include "group.h"
#include "encodings.h"
#include "exponential.h"
#include "strip_loops.h"
#include "within_loops.h"

namespace colibri {
namespace {

constexpr int kRunPairs = kRun / 2;
constexpr int kColumnBytes = 2 * kPanelRows;  // Of a panel.
constexpr int kStripPanels = 3;               // With a whole tile of tokens, their sums take 24 of the 32 registers.
constexpr int kPrefetchBytes = 8192;

struct PairRun {
  uint32_t pairs[kRunPairs];
};

// The neighbours among the first `count` values, of at most a run, as pairs.
COLIBRI_INLINE __m512i neighbours_paired(const float* values, int count) {
  const F32 first = load_first<F32>(values, count), second = load_first<F32>(values + kLanes, count - kLanes);
  return _mm512_rol_epi32((__m512i)_mm512_cvtne2ps_pbh(second, first), 16);
}

void pack_pairs(const float* values, int64_t count, void* first_run, int stride) {
  for (auto* run = static_cast<PairRun*>(first_run); count > 0; count -= kRun, values += kRun, run += stride) {
    store(run, neighbours_paired(values, lesser(count, kRun)));
  }
}

// From two vectors of bfloat16, such as two columns of a panel, each lane's pair.
COLIBRI_INLINE __m512bh paired(__m512i columns) {
  const I32 rows = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (__m512bh)_mm512_permutexvar_epi16((__m512i)(rows << 16 | (rows + kPanelRows)), columns);
}

// Lines to fetch into the second-level cache, so many for each run.
struct Ahead {
  const uint8_t* next;
  int lines;
};

// Neighbouring panels times one tile of tokens.
template <int Panels, int Tokens>
void multiply_tile(const uint8_t* weights, int64_t columns, int rows, const PairRun* runs, Ahead ahead,
                   const RowsOf<float>& out) {
  const int64_t panel_bytes = columns * kColumnBytes;
  const auto row_of = [&](int t)
                          COLIBRI_INLINE_LAMBDA { return out.base + (out.picks ? out.picks[t] : t) * out.stride; };
  F32 sums[Panels][Tokens];
  COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
    COLIBRI_UNROLL for (int p = 0; p < Panels; ++p) sums[p][t] = F32{}, __builtin_prefetch(row_of(t) + p * kLanes, 1);
  }
  const auto add_pair = [&](int pair, auto load_columns) COLIBRI_INLINE_LAMBDA {
    __m512bh pairs[Panels];
    COLIBRI_UNROLL for (int p = 0; p < Panels; ++p) pairs[p] = paired(load_columns(weights + p * panel_bytes));
    COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
      const auto values = (__m512bh)_mm512_set1_epi32(runs[t].pairs[pair]);
      COLIBRI_UNROLL for (int p = 0; p < Panels; ++p) sums[p][t] = _mm512_dpbf16_ps(sums[p][t], pairs[p], values);
    }
    weights += 2 * kColumnBytes;
  };
  const auto two_columns = [](const uint8_t* at) COLIBRI_INLINE_LAMBDA { return load<__m512i>(at); };
  for (int64_t run = 0; run < columns / kRun; ++run, runs += Tokens) {
    for (int line = 0; line < ahead.lines; ++line, ahead.next += 64) __builtin_prefetch(ahead.next, 0, 2);
    COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) __builtin_prefetch(runs + 2 * Tokens + t);
    _Pragma("GCC unroll 2") for (int pair = 0; pair < kRunPairs; ++pair) add_pair(pair, two_columns);
  }
  for (int pair = 0, left = columns % kRun; left > 0; ++pair, left -= 2) {
    add_pair(pair, [&](const uint8_t* at)
                       COLIBRI_INLINE_LAMBDA { return _mm512_maskz_loadu_epi32(left > 1 ? 0xffff : 0xff, at); });
  }
  COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
    COLIBRI_UNROLL for (int p = 0; p < Panels; ++p) {
      const int lanes = rows - p * kLanes;
      _mm512_mask_storeu_ps(row_of(t) + p * kLanes, lanes < kLanes ? (1u << lanes) - 1 : 0xffff, sums[p][t]);
    }
  }
}

void multiply(Panel panel, int64_t columns, int rows, const void* runs, int tokens, bool prefetch,
              const RowsOf<float>& out) {
  const Ahead ahead{panel.bytes + kPrefetchBytes, prefetch ? kRunPairs : 0};
  with_size<kTileTokens>(tokens, [&](auto size) {
    multiply_tile<1, decltype(size)::value>(panel.bytes, columns, rows, static_cast<const PairRun*>(runs), ahead, out);
  });
}

// The tiles share the fetching of the next strip's weights.
void multiply_panels(const uint8_t* weights, int64_t columns, int rows, const void* first_run, int tokens,
                     const RowsOf<float>& out) {
  const int64_t token_runs = (columns + kRun - 1) / kRun, tiles = (tokens + kTileTokens - 1) / kTileTokens;
  const int lines = (kStripPanels * kRunPairs + tiles - 1) / tiles;
  Ahead ahead{weights + kStripPanels * columns * kColumnBytes, lines};
  for (int first = 0; first < tokens; first += kTileTokens, ahead.next += 64 * ahead.lines * token_runs) {
    const PairRun* runs = static_cast<const PairRun*>(first_run) + first * token_runs;
    const RowsOf<float> tile{out.base + first * out.stride, out.stride, nullptr};
    with_size<kStripPanels>((rows + kPanelRows - 1) / kPanelRows, [&](auto panels) {
      with_size<kTileTokens>(tokens - first, [&](auto size) {
        multiply_tile<decltype(panels)::value, decltype(size)::value>(weights, columns, rows, runs, ahead, tile);
      });
    });
  }
}

constexpr int kBlockPairs = 64;  // Attention rounds so many pairs of terms at a time, for `kWithinTile` rows.
using PairBlock = uint32_t[kBlockPairs * kWithinTile];

// `to[pair][lane]`, from terms that lie `stride` apart and have their lanes side by side.
COLIBRI_INLINE void pair_terms(const float* from, int64_t stride, int terms, int lanes, PairBlock& to) {
  for (int term = 0; term < terms; term += 2, from += 2 * stride) {
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const F32 first = load_first<F32>(from + lane, lanes - lane);
      const F32 second = term + 1 < terms ? load_first<F32>(from + stride + lane, lanes - lane) : F32{};
      store(to + term / 2 * kWithinTile + lane, paired((__m512i)_mm512_cvtne2ps_pbh(second, first)));
    }
  }
}

// `to[row][pair]`, from rows that lie `stride` apart and have their terms side by side.
COLIBRI_INLINE void pair_rows(const float* from, int64_t stride, int terms, int rows, PairBlock& to) {
  for (int row = 0; row < rows; ++row, from += stride) {
    for (int term = 0; term < terms; term += kRun) {
      store(to + row * kBlockPairs + term / 2, neighbours_paired(from + term, terms - term));
    }
  }
}

// The keys or values of the next block, which lie a page or more apart, fetched a line at a time.
struct NextVectors {
  const float* at;
  int64_t stride;
  int count, width, column = 0;

  COLIBRI_INLINE void fetch_line() {
    if (!count) return;
    __builtin_prefetch(at + column, 0, 2);
    if ((column += kLineFloats) >= width) column = 0, at += stride, --count;
  }
};

// `to[row]` becomes `start(row, lane)` and the sum of `factors[row * RowStride + pair * PairStride] * vectors[pair]`.
template <int RowStride, int PairStride, typename Start>
void add_pairs(const PairBlock& factors, int rows, const PairBlock& vectors, int pairs, int lanes, Start start,
               NextVectors next, TileRow* to) {
  for_each_block(rows, lanes, [&](auto block_rows, auto block_vectors, int row, int lane) COLIBRI_INLINE_LAMBDA {
    constexpr int kRows = decltype(block_rows)::value, kVectors = decltype(block_vectors)::value;
    F32 sums[kRows][kVectors];
    COLIBRI_UNROLL for (int r = 0; r < kRows; ++r) {
      COLIBRI_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = start(row + r, lane + v * kLanes);
    }
    for (int pair = 0; pair < pairs; ++pair) {
      next.fetch_line();
      __m512bh loaded[kVectors];
      COLIBRI_UNROLL for (int v = 0; v < kVectors; ++v) {
        loaded[v] = (__m512bh)load<__m512i>(vectors + pair * kWithinTile + lane + v * kLanes);
      }
      COLIBRI_UNROLL for (int r = 0; r < kRows; ++r) {
        const auto factor = (__m512bh)_mm512_set1_epi32(factors[(row + r) * RowStride + pair * PairStride]);
        COLIBRI_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = _mm512_dpbf16_ps(sums[r][v], loaded[v], factor);
      }
    }
    COLIBRI_UNROLL for (int r = 0; r < kRows; ++r) {
      COLIBRI_UNROLL for (int v = 0; v < kVectors; ++v) store(to[row + r] + lane + v * kLanes, sums[r][v]);
    }
  });
}

// As `multiply_floats`. Either the factors' rows or their terms lie side by side.
void multiply_pairs(Factors factors, int rows, const TileRow* vectors, int terms, int lanes, const float* kept,
                    TileRow* to) {
  alignas(64) PairBlock factor_pairs, vector_pairs;
  const int whole_lanes = (lanes + kLanes - 1) / kLanes * kLanes;
  for (int term = 0; term < terms; term += 2 * kBlockPairs) {
    const int own_terms = lesser(terms - term, 2 * kBlockPairs), pairs = (own_terms + 1) / 2;
    pair_terms(vectors[term], kWithinTile, own_terms, whole_lanes, vector_pairs);
    for (int row = 0; row < rows; row += kWithinTile) {
      const int own_rows = lesser(rows - row, kWithinTile);
      const float* corner = factors.at + row * factors.row_stride + term * factors.term_stride;
      const auto start = [term, kept, so_far = to + row](int r, int lane) COLIBRI_INLINE_LAMBDA {
        if (term) return load<F32>(so_far[r] + lane);
        return kept ? load<F32>(so_far[r] + lane) * load<F32>(kept + lane) : F32{};
      };
      if (factors.term_stride == 1) {
        pair_rows(corner, factors.row_stride, own_terms, own_rows, factor_pairs);
        const NextVectors next{corner + rows * factors.row_stride, factors.row_stride, own_rows, own_terms};
        add_pairs<kBlockPairs, 1>(factor_pairs, own_rows, vector_pairs, pairs, lanes, start, next, to + row);
      } else {
        pair_terms(corner, factors.term_stride, own_terms, own_rows, factor_pairs);
        const NextVectors next{corner + terms * factors.term_stride, factors.term_stride, own_terms, own_rows};
        add_pairs<1, kWithinTile>(factor_pairs, own_rows, vector_pairs, pairs, lanes, start, next, to + row);
      }
    }
  }
}

}  // namespace

void use_bfloat16_pairs(KernelSet& kernels, Codec& codec) {
  kernels.attend_within = attend_within<multiply_pairs>;
  codec.run_bytes = sizeof(PairRun), codec.pack = pack_pairs, codec.multiply = multiply;
  codec.multiply_strip = nullptr, codec.multiply_panels = multiply_panels, codec.panels_at_once = kStripPanels;
}

}  // namespace colibri
