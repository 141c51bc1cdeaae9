// A panel of weights times a tile of tokens. One token is the matrix-vector product; more share the decoding.
#pragma once

namespace colibri {
namespace {

constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kPrefetchBytes = 8192;

template <typename E>
constexpr int kGroupBytes =
    kPanelRows * (E::kFields[0].count * E::kFields[0].unit_bytes + E::kFields[1].count * E::kFields[1].unit_bytes);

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
void integer_tile(const uint8_t* panel, int64_t columns, int rows, const QuantizedRun* runs, bool prefetch,
                  RowsOf<float> out) {
  constexpr int kRuns = E::kWeights / kRun, kRunBytes = kGroupBytes<E> / kRuns;
  F32 sums[kPanelVectors][Tokens] = {};
  for (int64_t column = 0; column < columns; column += E::kWeights, panel += kGroupBytes<E>) {
    const auto add = [&](int index) __attribute__((always_inline)) {
      if (prefetch) prefetch_ahead<kRunBytes>(panel + index * kRunBytes);
      COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        asm("" : "+r"(runs));  // Or the compiler keeps the last vector's activations, on the stack.
        add_run<E, Tokens>({panel, v * kLanes}, index, runs, sums[v]);
      }
      runs += Tokens;
    };
    // Unrolling makes the decoder's shifts constants, but a whole group at once streams a fifth slower from memory.
    constexpr int kStep = Tokens <= 2 && kRuns > 1 ? 2 : 1;
    _Pragma("GCC unroll 1") for (unsigned step = 0; step < kRuns / kStep; ++step) {
      COLIBRI_UNROLL for (int index = 0; index < kStep; ++index) add(step * kStep + index);
    }
  }
  store_sums(sums, rows, out);
}

template <typename E, int Tokens>
void float_tile(const uint8_t* panel, int64_t columns, int rows, const FloatRun* runs, bool prefetch,
                RowsOf<float> out) {
  F32 sums[kPanelVectors][Tokens] = {};
  for (int64_t column = 0; column < columns; column += kRun, runs += Tokens) {
    const int count = columns - column < kRun ? columns - column : kRun;
    for (int i = 0; i < count; ++i, panel += kGroupBytes<E>) {
      if (prefetch) prefetch_ahead<1>(panel);
      F32 weights[kPanelVectors];
      COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) weights[v] = E::decode({panel, v * kLanes});
      COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
        const F32 value = splat(runs[t].values[i]);
        COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[v][t] = multiply_add(weights[v], value, sums[v][t]);
      }
    }
  }
  store_sums(sums, rows, out);
}

template <typename E>
void multiply(const uint8_t* panel, int64_t columns, int rows, const void* runs, int tokens, bool prefetch,
              RowsOf<float> out) {
  with_size<kTileTokens>(tokens, [&](auto size) {
    constexpr int kTokens = decltype(size)::value;
    if constexpr (E::kWeights == 1) {
      float_tile<E, kTokens>(panel, columns, rows, static_cast<const FloatRun*>(runs), prefetch, out);
    } else {
      integer_tile<E, kTokens>(panel, columns, rows, static_cast<const QuantizedRun*>(runs), prefetch, out);
    }
  });
}

template <typename E>
void decode_row(const uint8_t* panel, int64_t columns, int row, float* out) {
  const int lane = row % kLanes;
  for (int64_t column = 0; column < columns; column += E::kWeights, panel += kGroupBytes<E>) {
    const Group group{panel, row - lane};
    if constexpr (E::kWeights == 1) {
      *out++ = E::decode(group)[lane];
    } else {
      for (int index = 0; index < E::kWeights / kRun; ++index) {
        Decoded run;
        E::decode(group, index, run);
        for (int i = 0; i < kRun; ++i) {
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
void unpack(const uint8_t* panel, int64_t columns, uint8_t* out) {
  constexpr int kRuns = E::kWeights / kRun, kRunBytes = kGroupBytes<E> / kRuns;
  for (int64_t column = 0; column < columns; column += E::kWeights, panel += kGroupBytes<E>) {
    COLIBRI_UNROLL for (int index = 0; index < kRuns; ++index) {
      prefetch_ahead<kRunBytes>(panel + index * kRunBytes);
      COLIBRI_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Decoded run;
        E::decode({panel, v * kLanes}, index, run);
        To::encode(run, out, v * kLanes);
      }
      out += kGroupBytes<To>;
    }
  }
}

template <typename E>
constexpr Codec codec() {
  Codec codec{E::kType,    E::kWeights,  {E::kFields[0], E::kFields[1]}, sizeof(FloatRun), pack_floats,
              multiply<E>, decode_row<E>};
  if constexpr (E::kWeights > 1) {
    codec.run_bytes = sizeof(QuantizedRun), codec.pack = pack_integers;
    if constexpr (E::kBits < 8) {
      using To = Unpacked<E::kBits, E::kScales>;
      codec.unpack = unpack<E, To>, codec.multiply_unpacked = multiply<To>;
    }
  }
  return codec;
}

}  // namespace
}  // namespace colibri
