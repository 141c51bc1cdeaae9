// A panel of weights times a tile of tokens. One token is the matrix-vector product; more share the decoding.
#pragma once

namespace colibri {
namespace {

constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kPrefetchBytes = 8192;

template <typename E>
constexpr int kGroupBytes =
    kPanelRows * (E::kFields[0].count * E::kFields[0].unit_bytes + E::kFields[1].count * E::kFields[1].unit_bytes);

// A grid's decoder is so long that unrolling gains nothing.
template <typename E>
constexpr int kUnrolledRuns = E::kWeights > kRun&& E::kDirectTokens > 1 ? 2 : 1;

// Into the second-level cache, which can wait for more lines at once than the first.
template <int Bytes>
COLIBRI_INLINE void prefetch_ahead(const uint8_t* from) {
  COLIBRI_UNROLL for (int line = 0; line < Bytes; line += 64) __builtin_prefetch(from + kPrefetchBytes + line, 0, 2);
}

void pack_floats(const float* values, int count, void* run) { __builtin_memcpy(run, values, count * sizeof(float)); }

void pack_integers(const float* values, int, void* target) {
  constexpr int kVectors = kRun / kLanes;
  auto* run = static_cast<QuantizedRun*>(target);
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

template <int Tokens>
COLIBRI_INLINE void store_sums(const F32 (&sums)[kPanelVectors][Tokens], int rows, RowsOf<float> out) {
  COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
    float* row = out.base + (out.picks ? out.picks[t] : t) * out.stride;
    COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) store_first(row + v * kLanes, sums[v][t], rows - v * kLanes);
  }
}

template <typename E, int Tokens>
COLIBRI_INLINE void add_run(Group group, int index, const QuantizedRun* runs, F32* sums) {
  constexpr int kWords = kRun / 4 / E::kScales;
  Decoded weights;
  E::decode(group, index, weights);
  COLIBRI_UNROLL for (int part = 0; part < E::kScales; ++part) {
    I32 dots[Tokens];
    dot<E::kBits, kWords, Tokens>(weights.words, runs, part * kWords, dots);
    COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
      const float sum = E::kScales == 1 ? runs[t].sum : runs[t].half_sums[part];
      if (E::kOffset) sums[t] = multiply_add(-weights.offset[part], splat(sum), sums[t]);
      sums[t] = multiply_add(to_float(dots[t]), weights.scale[part] * runs[t].scale, sums[t]);
    }
  }
}

template <typename E, int Tokens>
void integer_tile(const uint8_t* panel, const Codebook* codebook, int64_t columns, int rows, const QuantizedRun* runs,
                  bool prefetch, RowsOf<float> out) {
  constexpr int kRuns = E::kWeights / kRun, kRunBytes = kGroupBytes<E> / kRuns;
  F32 sums[kPanelVectors][Tokens] = {};
  for (int64_t column = 0; column < columns; column += E::kWeights, panel += kGroupBytes<E>) {
    const auto add = [&](int index) __attribute__((always_inline)) {
      if (prefetch) prefetch_ahead<kRunBytes>(panel + index * kRunBytes);
      COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        asm("" : "+r"(runs));  // Or the compiler keeps the last vector's activations, on the stack.
        add_run<E, Tokens>({panel, v * kLanes, codebook}, index, runs, sums[v]);
      }
      runs += Tokens;
    };
    // Unrolling makes the decoder's shifts constants, but a whole group at once streams a fifth slower from memory.
    constexpr int kStep = Tokens <= 2 ? kUnrolledRuns<E> : 1;
    _Pragma("GCC unroll 1") for (unsigned step = 0; step < kRuns / kStep; ++step) {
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
                RowsOf<float> out) {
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
                       RowsOf<float> out) {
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
void multiply(Panel panel, int64_t columns, int rows, const void* runs, int tokens, bool prefetch, RowsOf<float> out) {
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
      _Pragma("GCC unroll 1") for (int index = 0; index < E::kWeights / kRun; ++index) {
        Decoded run;
        E::decode(group, index, run);
        _Pragma("GCC unroll 1") for (int i = 0; i < kRun; ++i) {
          const int part = i * E::kScales / kRun;
          const uint8_t byte = run.words[i / 4][lane] >> i % 4 * 8;
          const float scale = run.scale[part][lane];
          *out++ = E::kOffset ? scale * byte - run.offset[part][lane] : scale * static_cast<int8_t>(byte);
        }
      }
    }
  }
}

template <typename E, typename To>
void unpack(Panel panel, int64_t columns, uint8_t* out) {
  constexpr int kRuns = E::kWeights / kRun, kRunBytes = kGroupBytes<E> / kRuns;
  constexpr int kStep = E::kDirectTokens > 2 ? kRuns : kUnrolledRuns<E>;
  for (int64_t column = 0; column < columns; column += E::kWeights, panel.bytes += kGroupBytes<E>) {
    _Pragma("GCC unroll 1") for (unsigned step = 0; step < kRuns / kStep; ++step) {
      COLIBRI_UNROLL for (int i = 0; i < kStep; ++i, out += kGroupBytes<To>) {
        const int index = step * kStep + i;
        prefetch_ahead<kRunBytes>(panel.bytes + index * kRunBytes);
        COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          Decoded run;
          E::decode({panel.bytes, v * kLanes, panel.codebook}, index, run);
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
