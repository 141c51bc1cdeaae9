// A panel of weights times a tile of tokens. One token is the matrix-vector product; more share the decoding.
#pragma once

#include <type_traits>

namespace colibri {
namespace {

constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kPrefetchBytes = 8192;

template <typename E>
constexpr int kGroupBytes =
    kPanelRows * (E::kFields[0].count * E::kFields[0].unit_bytes + E::kFields[1].count * E::kFields[1].unit_bytes);

template <typename E>
constexpr int kRuns = E::kWeights / kRun;  // In a group.

// Unrolling makes the decoder's shifts constants. It gains nothing where the loop is long already, as with a grid's
// decoder or many tokens, and a whole group at once streams a fifth slower from memory.
template <typename E, int Tokens>
constexpr int kUnrolledRuns = kRuns<E> == 1 || E::kDirectTokens == 1 || Tokens > 2 ? 1 : 2;

// Into the second-level cache, which can wait for more lines at once than the first.
template <int Bytes>
COLIBRI_INLINE void prefetch_ahead(const uint8_t* from) {
  COLIBRI_UNROLL for (int line = 0; line < Bytes; line += 64) __builtin_prefetch(from + kPrefetchBytes + line, 0, 2);
}

void pack_floats(const float* values, int64_t count, void* first_run, int stride) {
  auto* run = static_cast<FloatRun*>(first_run);
  for (; count >= kRun; count -= kRun, values += kRun, run += stride) __builtin_memcpy(run, values, sizeof *run);
  if (count) __builtin_memcpy(run, values, count * sizeof(float));
}

COLIBRI_INLINE void quantize(const float* __restrict values, QuantizedRun* run) {
  constexpr int kVectors = kRun / kLanes;
  F32 peaks{}, halves[2] = {};
  for (int v = 0; v < kVectors; ++v) peaks = larger(peaks, magnitude(load<F32>(values + v * kLanes)));
  const float peak = largest_lane(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
  for (int v = 0; v < kVectors; ++v) {
    const F32 whole = rounded(load<F32>(values + v * kLanes) * inverse);
    store_bytes(run->values + v * kLanes, __builtin_convertvector(whole, I32));
    halves[2 * v / kVectors] += whole;
  }
  const float first = sum_of_lanes(halves[0]), second = sum_of_lanes(halves[1]);
  run->scale = peak * (1.0f / 127);
  run->sum = run->scale * (first + second);
  run->half_sums[0] = run->scale * first;
  run->half_sums[1] = run->scale * second;
}

void pack_integers(const float* values, int64_t count, void* first_run, int stride) {
  auto* run = static_cast<QuantizedRun*>(first_run);
  for (int64_t done = 0; done < count; done += kRun, run += stride) quantize(values + done, run);
}

COLIBRI_INLINE float* row_of(const RowsOf<float>& out, int token) {
  return out.base + (out.picks ? out.picks[token] : token) * out.stride;
}

template <int Tokens>
COLIBRI_INLINE void store_sums(const F32 (&sums)[kPanelVectors][Tokens], int rows, const RowsOf<float>& out) {
  COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
    float* row = row_of(out, t);
    COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) store_first(row + v * kLanes, sums[v][t], rows - v * kLanes);
  }
}

// `word_at(v, i)` and `scaling_at(v, part)` give the weights of each of kDotVectors vectors.
template <typename E, int Tokens, typename WordAt, typename ScalingAt>
COLIBRI_INLINE void add_run(WordAt word_at, ScalingAt scaling_at, const QuantizedRun* runs, F32 (*sums)[Tokens]) {
  constexpr int kWords = kRun / 4 / E::kScales;
  COLIBRI_UNROLL for (int part = 0; part < E::kScales; ++part) {
    I32 dots[kDotVectors][Tokens];
    dot<E::kBits, kWords, Tokens>(word_at, runs, part * kWords, dots);
    COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
      const float sum = E::kScales == 1 ? runs[t].sum : runs[t].half_sums[part];
      COLIBRI_UNROLL for (int v = 0; v < kDotVectors; ++v) {
        const Scaling scaling = scaling_at(v, part);
        if (E::kOffset) sums[v][t] = multiply_add(-scaling.offset, splat(sum), sums[v][t]);
        sums[v][t] = multiply_add(to_float(dots[v][t]), scaling.scale * runs[t].scale, sums[v][t]);
      }
    }
  }
}

// One group of a panel, decoded word by word as the products need it, so that no word waits on the stack.
template <typename E, int Tokens>
class PlainGroup {
  // The runs' scalings share most of their decoding, so doing them all first saves instructions. That does not pay
  // for one token, which waits for memory, nor with two scalings for each run.
  static constexpr bool kScalesFirst = kRuns<E> > 1 && E::kScales == 1 && Tokens > 1;

 public:
  COLIBRI_INLINE explicit PlainGroup(Panel group) : bytes_(group.bytes) {
    if constexpr (kScalesFirst) {
      COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        COLIBRI_UNROLL for (int index = 0; index < kRuns<E>; ++index) scalings_[index][v] =
            E::scaling(vector(v), index, 0);
      }
    }
  }

  COLIBRI_INLINE void add(size_t index, int first, const QuantizedRun* runs, F32 (*sums)[Tokens]) const {
    const uint8_t* bytes = bytes_;
    asm volatile("" : "+r"(bytes));  // Or the compiler keeps the words that two runs share, on the stack.
    const auto word_at = [&](int v, int i)
                             COLIBRI_INLINE_LAMBDA { return E::word({bytes, (first + v) * kLanes}, index, i); };
    const auto scaling_at = [&](int v, int part) COLIBRI_INLINE_LAMBDA {
      return kScalesFirst ? scalings_[index][first + v] : E::scaling(vector(first + v), index, part);
    };
    add_run<E, Tokens>(word_at, scaling_at, runs, sums);
  }

 private:
  COLIBRI_INLINE Group vector(int v) const { return {bytes_, v * kLanes}; }

  const uint8_t* bytes_;
  Scaling scalings_[kRuns<E>][kPanelVectors];
};

// The same for an encoding with a codebook, which is decoded a run at a time.
template <typename E>
struct CodedGroup {
  Panel group;

  template <int Tokens>
  COLIBRI_INLINE void add(size_t index, int first, const QuantizedRun* runs, F32 (*sums)[Tokens]) const {
    Decoded decoded[kDotVectors];
    COLIBRI_UNROLL for (int v = 0; v < kDotVectors; ++v) {
      E::decode({group.bytes, (first + v) * kLanes, group.codebook}, index, decoded[v]);
    }
    const auto word_at = [&](int v, int i) COLIBRI_INLINE_LAMBDA { return decoded[v].words[i]; };
    const auto scaling_at = [&](int v, int part) COLIBRI_INLINE_LAMBDA { return decoded[v].scalings[part]; };
    add_run<E, Tokens>(word_at, scaling_at, runs, sums);
  }
};

template <typename E, int Tokens>
void integer_tile(const uint8_t* panel, const Codebook* codebook, int64_t columns, int rows, const QuantizedRun* runs,
                  bool prefetch, const RowsOf<float>& out) {
  constexpr int kRunBytes = kGroupBytes<E> / kRuns<E>;
  F32 sums[kPanelVectors][Tokens] = {};
  for (int64_t column = 0; column < columns; column += E::kWeights, panel += kGroupBytes<E>) {
    const std::conditional_t<E::kCodebookBytes == 0, PlainGroup<E, Tokens>, CodedGroup<E>> group{
        Panel{panel, codebook}};
    const auto add = [&](size_t index) COLIBRI_INLINE_LAMBDA {
      if (prefetch) prefetch_ahead<kRunBytes>(panel + index * kRunBytes);
      COLIBRI_UNROLL for (int first = 0; first < kPanelVectors; first += kDotVectors) {
        asm("" : "+r"(runs));  // Or the compiler keeps the last vector's activations, on the stack.
        group.add(index, first, runs, sums + first);
      }
      runs += Tokens;
    };
    constexpr int kStep = kUnrolledRuns<E, Tokens>;
    _Pragma("GCC unroll 1") for (size_t step = 0; step < kRuns<E> / kStep; ++step) {
      COLIBRI_UNROLL for (int index = 0; index < kStep; ++index) add(step * kStep + index);
    }
  }
  store_sums(sums, rows, out);
}

// `decode(first_row)` gives the weights of column `index` of the run.
template <int Tokens, typename Decode>
COLIBRI_INLINE void add_column(const FloatRun* runs, int index, F32 (&sums)[kPanelVectors][Tokens], Decode decode) {
  F32 weights[kPanelVectors];
  COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) weights[v] = decode(v * kLanes);
  COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
    const F32 value = splat(runs[t].values[index]);
    COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[v][t] = multiply_add(weights[v], value, sums[v][t]);
  }
}

template <typename E, int Tokens>
void float_tile(const uint8_t* panel, int64_t columns, int rows, const FloatRun* runs, bool prefetch,
                const RowsOf<float>& out) {
  F32 sums[kPanelVectors][Tokens] = {};
  for (int64_t column = 0; column < columns; column += kRun, runs += Tokens) {
    const int count = columns - column < kRun ? columns - column : kRun;
    for (int i = 0; i < count; ++i, panel += kGroupBytes<E>) {
      if (prefetch) prefetch_ahead<1>(panel);
      add_column(runs, i, sums, [&](int row) { return E::decode({panel, row}); });
    }
  }
  store_sums(sums, rows, out);
}

template <typename E, int Tokens>
void scaled_float_tile(const uint8_t* panel, int64_t columns, int rows, const FloatRun* runs, bool prefetch,
                       const RowsOf<float>& out) {
  F32 sums[kPanelVectors][Tokens] = {};
  for (int64_t column = 0; column < columns; column += E::kWeights, panel += kGroupBytes<E>) {
    for (unsigned first = 0; first < E::kWeights; first += kRun, runs += Tokens) {
      if (prefetch) prefetch_ahead<kGroupBytes<E> * kRun / E::kWeights>(panel + first * kPanelRows);
      _Pragma("GCC unroll 1") for (unsigned pair = 0; pair < kRun / 2; ++pair) {
        add_column(runs, 2 * pair, sums, [&](int row) { return E::decode({panel, row}, first / 2 + pair, 0); });
        add_column(runs, 2 * pair + 1, sums, [&](int row) { return E::decode({panel, row}, first / 2 + pair, 1); });
      }
    }
  }
  store_sums(sums, rows, out);
}

template <typename E>
void multiply(Panel panel, int64_t columns, int rows, const void* runs, int tokens, bool prefetch,
              const RowsOf<float>& out) {
  // A store that misses the cache holds up those of the next tile.
  for (int t = 0; t < tokens; ++t) __builtin_prefetch(row_of(out, t), 1);
  with_size<E::kDirectTokens>(tokens, [&](auto size) {
    constexpr int kTokens = decltype(size)::value;
    if constexpr (E::kWeights == 1) {
      float_tile<E, kTokens>(panel.bytes, columns, rows, static_cast<const FloatRun*>(runs), prefetch, out);
    } else if constexpr (E::kIsFloat) {
      scaled_float_tile<E, kTokens>(panel.bytes, columns, rows, static_cast<const FloatRun*>(runs), prefetch, out);
    } else {
      integer_tile<E, kTokens>(panel.bytes, panel.codebook, columns, rows, static_cast<const QuantizedRun*>(runs),
                               prefetch, out);
    }
  });
}

template <typename E>
void decode_row(Panel panel, int64_t columns, int row, float* out) {
  const int lane = row % kLanes;
  for (int64_t column = 0; column < columns; column += E::kWeights, panel.bytes += kGroupBytes<E>) {
    const Group group{panel.bytes, row - lane, panel.codebook};
    if constexpr (E::kWeights == 1) {
      *out++ = E::decode(group)[lane];
    } else if constexpr (E::kIsFloat) {
      for (int i = 0; i < E::kWeights; ++i) *out++ = E::decode(group, i / 2, i % 2)[lane];
    } else {
      _Pragma("GCC unroll 1") for (int index = 0; index < kRuns<E>; ++index) {
        Decoded run;
        decode_run<E>(group, index, run);
        _Pragma("GCC unroll 1") for (int i = 0; i < kRun; ++i) {
          const int part = i * E::kScales / kRun;
          const uint8_t byte = run.words[i / 4][lane] >> i % 4 * 8;
          *out++ = weight_of<E>(byte, run.scalings[part].scale[lane], run.scalings[part].offset[lane]);
        }
      }
    }
  }
}

template <typename E, typename To>
void unpack(Panel panel, int64_t columns, uint8_t* out) {
  constexpr int kRunBytes = kGroupBytes<E> / kRuns<E>;
  constexpr int kStep = E::kDirectTokens > 2 ? kRuns<E> : kUnrolledRuns<E, 2>;
  for (int64_t column = 0; column < columns; column += E::kWeights, panel.bytes += kGroupBytes<E>) {
    _Pragma("GCC unroll 1") for (unsigned step = 0; step < kRuns<E> / kStep; ++step) {
      COLIBRI_UNROLL for (int i = 0; i < kStep; ++i, out += kGroupBytes<To>) {
        const int index = step * kStep + i;
        prefetch_ahead<kRunBytes>(panel.bytes + index * kRunBytes);
        COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          Decoded run;
          decode_run<E>({panel.bytes, v * kLanes, panel.codebook}, index, run);
          To::encode(run, out, v * kLanes);
        }
      }
    }
  }
}

// Widths that `dot` treats alike share their loops.
template <typename E>
constexpr int kUnpackedBits = !kSignedBytes               ? 8
                              : E::kBits < 3 + E::kScales ? 3 + E::kScales
                                                          : E::kBits;

template <typename E>
constexpr Codec codec() {
  Codec codec{E::kType,          E::kWeights,      {E::kFields[0], E::kFields[1]},
              E::kCodebookBytes, sizeof(FloatRun), pack_floats,
              multiply<E>,       decode_row<E>};
  if constexpr (E::kWeights == 1) codec.multiply_strip = multiply_strip<E>;
  if constexpr (!E::kIsFloat) {
    codec.run_bytes = sizeof(QuantizedRun), codec.pack = pack_integers;
    if constexpr (E::kBits < 8 || E::kCodebookBytes > 0) {
      using To = Unpacked<kUnpackedBits<E>, E::kScales>;
      codec.unpack = unpack<E, To>, codec.multiply_unpacked = multiply<To>;
      codec.direct_tokens = E::kDirectTokens < kTileTokens ? E::kDirectTokens : 2 * kTileTokens;
    }
  }
  return codec;
}

}  // namespace
}  // namespace colibri
