// The handlers whose state is overwritten by each token: a short convolution, pooling, and linear attention.
#include <cmath>
#include <vector>

#include "binding.h"
#include "pooling.h"

namespace colibri {
namespace {

constexpr int64_t kTaskChannels = 512, kPooledChannels = 128;

// A sequence's tokens are in order. `saves` names, for each, a row that gets a copy of the state after it, or is -1.
struct Recurrence {
  int64_t tokens;
  const int32_t *sequences, *positions, *saves;
  float* states;
  int64_t rows, row_size;

  Recurrence(int64_t tokens, const Ints& sequences, const Ints& positions, const Ints& saves, Floats& states)
      : tokens(tokens),
        sequences(sequences.typed_data()),
        positions(positions.typed_data()),
        saves(saves.typed_data()),
        states(states.typed_data()),
        rows(dimension(states, 0)),
        row_size(states.element_count() / rows) {}

  bool is_sound() const { return all_within(sequences, tokens, 0, rows) && all_within(saves, tokens, -1, rows); }

  // Call `step(token, part)` for each token, on the `size` values of its sequence's state from `offset` on.
  template <typename Step>
  void walk(int64_t offset, int64_t size, const Step& step) const {
    for (int64_t token = 0; token < tokens; ++token) {
      float* part = states + sequences[token] * row_size + offset;
      if (positions[token] == 0) std::fill_n(part, size, 0.0f);
      step(token, part);
      if (saves[token] >= 0) std::copy_n(part, size, states + saves[token] * row_size + offset);
    }
  }
};

// `bias` and `token_taps`, which are [tokens][groups of channels][taps], may be empty.
ffi::Error convolve(int32_t isa, int32_t threads, int32_t dilation, bool applies_silu, Floats, Floats x, Floats weights,
                    Floats bias, Floats token_taps, Ints count, Ints sequences, Ints positions, Ints saves,
                    Out<Floats> states, Out<Floats> out) {
  const Recurrence recurrence(real_tokens(count, x), sequences, positions, saves, *states);
  if (!recurrence.is_sound()) return outside_cache();
  const int64_t channels = dimension(x, 1), kept = dimension(*states, 2), tap_count = kept / dilation + 1;
  const int64_t groups = values_or_null(token_taps) ? dimension(token_taps, 1) : 0;
  const float* biases = values_or_null(bias);
  const std::vector<float> ones(kTaskChannels, 1);
  Team(threads, kernel_set(isa)).for_each(divide_up(channels, kTaskChannels), [&](int64_t task) {
    const int64_t first = task * kTaskChannels, size = std::min(kTaskChannels, channels - first);
    recurrence.walk(first * kept, size * kept, [&](int64_t token, float* past) {
      const float *inputs = x.typed_data() + token * channels + first, *taps = weights.typed_data() + first * tap_count;
      float* sums = out->typed_data() + token * channels + first;
      std::fill_n(sums, size, 0.0f);
      for (int64_t tap = 0; tap < tap_count; ++tap) {
        const Strided values = tap + 1 < tap_count ? Strided{past + tap * dilation, kept} : Strided{inputs, 1};
        for (int64_t i = 0; i < size; ++i) {
          float weight = taps[i * tap_count + tap];
          if (groups)
            weight += token_taps.typed_data()[(token * groups + (first + i) / (channels / groups)) * tap_count + tap];
          sums[i] += weight * values.values[i * values.stride];
        }
      }
      std::copy(past + 1, past + size * kept, past);
      for (int64_t i = 0; i < size; ++i) past[i * kept + kept - 1] = inputs[i];
      for (int64_t i = 0; biases && i < size; ++i) sums[i] += biases[first + i];
      if (applies_silu) kernel_set(isa).swiglu(sums, ones.data(), size, sums);
    });
  });
  clear_padding(*out, recurrence.tokens);
  return ffi::Error::Success();
}

// A channel's state is the mean of its current group, and with overlap that of the next, which has begun.
ffi::Error pool(int32_t isa, int32_t threads, int32_t ratio, Floats, Floats values, Floats scores, Ints count,
                Ints sequences, Ints positions, Ints saves, Out<Floats> states, Out<Floats> out) {
  const Recurrence recurrence(real_tokens(count, values), sequences, positions, saves, *states);
  if (!recurrence.is_sound()) return outside_cache();
  const int64_t channels = dimension(*states, 1), groups = dimension(*states, 2),
                floats = groups * RunningMean::kFloats;
  Team(threads, kernel_set(isa)).for_each(divide_up(channels, kPooledChannels), [&](int64_t task) {
    const int64_t first = task * kPooledChannels, size = std::min(kPooledChannels, channels - first);
    recurrence.walk(first * floats, size * floats, [&](int64_t token, float* state) {
      for (int64_t channel = first; channel < first + size; ++channel, state += floats) {
        const int64_t at = token * groups * channels + channel;
        out->typed_data()[token * channels + channel] =
            pool_channel(state, groups, recurrence.positions[token] % ratio == 0, values.typed_data() + at,
                         scores.typed_data() + at, channels, [](float x) { return std::exp(x); });
      }
    });
  });
  clear_padding(*out, recurrence.tokens);
  return ffi::Error::Success();
}

void normalize(const float* from, int64_t width, float scale, float* to) {
  const float factor = scale / std::sqrt(sum_of_squares(from, width) + 1e-6f);
  for (int64_t i = 0; i < width; ++i) to[i] = from[i] * factor;
}

ffi::Error delta(int32_t isa, int32_t threads, bool tiled, Floats, Floats mixed, Floats strengths, Floats steps,
                 Floats rates, Ints count, Ints sequences, Ints positions, Ints saves, Out<Floats> states,
                 Out<Floats> out) {
  const Recurrence recurrence(real_tokens(count, mixed), sequences, positions, saves, *states);
  if (!recurrence.is_sound()) return outside_cache();
  const int64_t heads = dimension(*states, 1), key_width = dimension(*states, 2), value_width = dimension(*states, 3);
  const int64_t keys = (dimension(mixed, 1) - heads * value_width) / 2, key_heads = keys / key_width;
  Team(threads, kernel_set(isa)).for_each(heads, [&](int64_t head) {
    const int64_t key_head = tiled ? head % key_heads : head / (heads / key_heads), size = key_width * value_width;
    std::vector<float> query(key_width), key(key_width);
    recurrence.walk(head * size, size, [&](int64_t token, float* state) {
      const float *row = mixed.typed_data() + token * dimension(mixed, 1),
                  step = steps.typed_data()[token * heads + head];
      normalize(row + key_head * key_width, key_width, 1 / std::sqrt(float(key_width)), query.data());
      normalize(row + keys + key_head * key_width, key_width, 1, key.data());
      const float decay = std::exp(rates.typed_data()[head] * (step > 20 ? step : std::log1p(std::exp(step))));
      kernel_set(isa).delta({state, query.data(), key.data(), row + 2 * keys + head * value_width,
                             out->typed_data() + (token * heads + head) * value_width, int(key_width), int(value_width),
                             decay, sigmoid(strengths.typed_data()[token * heads + head])});
    });
  });
  clear_padding(*out, recurrence.tokens);
  return ffi::Error::Success();
}

// `decays` has one for each head, or for each row of its state. `strengths` may be empty.
ffi::Error recur(int32_t isa, int32_t threads, Floats, Floats queries, Floats keys, Floats values, Floats decays,
                 Floats strengths, Ints count, Ints sequences, Ints positions, Ints saves, Out<Floats> states,
                 Out<Floats> out) {
  const Recurrence recurrence(real_tokens(count, values), sequences, positions, saves, *states);
  if (!recurrence.is_sound()) return outside_cache();
  const int64_t heads = dimension(*states, 1), key_width = dimension(*states, 2), value_width = dimension(*states, 3);
  const int64_t key_heads = dimension(keys, 1) / key_width, size = key_width * value_width;
  const bool decays_by_head = dimension(decays, 1) == heads;
  Team(threads, kernel_set(isa)).for_each(heads, [&](int64_t head) {
    std::vector<float> same_decays;
    recurrence.walk(head * size, size, [&](int64_t token, float* state) {
      const int64_t own = token * heads + head, key = (token * key_heads + head / (heads / key_heads)) * key_width;
      if (decays_by_head) same_decays.assign(key_width, decays.typed_data()[own]);
      kernel_set(isa).recur({state, queries.typed_data() + key, keys.typed_data() + key,
                             values.typed_data() + own * value_width,
                             decays_by_head ? same_decays.data() : decays.typed_data() + own * key_width,
                             values_or_null(strengths) ? strengths.typed_data() + own : nullptr,
                             out->typed_data() + own * value_width, int(key_width), int(value_width)});
    });
  });
  clear_padding(*out, recurrence.tokens);
  return ffi::Error::Success();
}

}  // namespace

// clang-format off
COLIBRI_HANDLER(convolve, convolve,
                .Attr<int32_t>("dilation").Attr<bool>("applies_silu")
                .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Ret<Floats>().Ret<Floats>());
COLIBRI_HANDLER(pool, pool,
                .Attr<int32_t>("ratio").Arg<Floats>().Arg<Floats>().Arg<Floats>()
                .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Ret<Floats>().Ret<Floats>());
COLIBRI_HANDLER(recur, recur,
                .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Ret<Floats>().Ret<Floats>());
COLIBRI_HANDLER(delta, delta,
                .Attr<bool>("tiled").Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Ret<Floats>().Ret<Floats>());
// clang-format on

}  // namespace colibri
