// The operations on one token at a time. XLA could do them, but rounds differently from one shape or fusion to
// the next; here each has one order. It also leaves XLA no machine code to generate, so compiling is quick.
#include <cmath>
#include <numeric>
#include <vector>

#include "binding.h"

namespace colibri {
namespace {

constexpr int64_t kTaskValues = 16384;  // Less than this is not worth another thread.

template <typename Task>
ffi::Error for_each_row(int32_t isa, int32_t threads, const Floats& rows, const Task& task) {
  const int64_t count = dimension(rows, 0), width = dimension(rows, 1), step = divide_up(kTaskValues, width);
  Team(threads, kernel_set(isa)).for_each(divide_up(count, step), [&](int64_t index) {
    for (int64_t row = index * step; row < std::min(count, (index + 1) * step); ++row) task(row, width);
  });
  return ffi::Error::Success();
}

float sum_of_squares(const float* values, int64_t count) {
  constexpr int kPartials = 16;
  float partials[kPartials] = {};
  int64_t i = 0;
  for (; i + kPartials <= count; i += kPartials) {
    for (int lane = 0; lane < kPartials; ++lane) partials[lane] += values[i + lane] * values[i + lane];
  }
  for (; i < count; ++i) partials[i % kPartials] += values[i] * values[i];
  return std::accumulate(partials, partials + kPartials, 0.0f);
}

ffi::Error rms_norm(int32_t isa, int32_t threads, float epsilon, Floats x, Floats weight, Out<Floats> out) {
  return for_each_row(isa, threads, x, [&](int64_t row, int64_t width) {
    const float *from = x.typed_data() + row * width, *weights = weight.typed_data();
    float* to = out->typed_data() + row * width;
    const float factor = 1 / std::sqrt(sum_of_squares(from, width) / width + epsilon);
    for (int64_t i = 0; i < width; ++i) to[i] = from[i] * factor * weights[i];
  });
}

ffi::Error add_scaled(int32_t isa, int32_t threads, float scale, Floats x, Floats y, Out<Floats> out) {
  return for_each_row(isa, threads, x, [&](int64_t row, int64_t width) {
    const float *first = x.typed_data(), *second = y.typed_data();
    float* sum = out->typed_data();
    for (int64_t i = row * width; i < (row + 1) * width; ++i) sum[i] = first[i] + scale * second[i];
  });
}

ffi::Error combine(int32_t isa, int32_t threads, float scale, Floats x, Floats outputs, Floats weights,
                   Out<Floats> out) {
  const int64_t top_k = dimension(weights, 1);
  return for_each_row(isa, threads, x, [&](int64_t row, int64_t width) {
    float* sum = out->typed_data() + row * width;
    std::fill_n(sum, width, 0.0f);
    for (int64_t choice = row * top_k; choice < (row + 1) * top_k; ++choice) {
      const float weight = weights.typed_data()[choice], *output = outputs.typed_data() + choice * width;
      if (weight == 0) continue;  // Padding, whose outputs were never written.
      for (int64_t i = 0; i < width; ++i) sum[i] += weight * output[i];
    }
    const float* from = x.typed_data() + row * width;
    for (int64_t i = 0; i < width; ++i) sum[i] = from[i] + scale * sum[i];
  });
}

ffi::Error swiglu(int32_t isa, int32_t threads, Floats gate, Floats up, Out<Floats> out) {
  return for_each_row(isa, threads, gate, [&](int64_t row, int64_t width) {
    const int64_t start = row * width;
    kernel_set(isa).swiglu(gate.typed_data() + start, up.typed_data() + start, width, out->typed_data() + start);
  });
}

template <bool Interleaved>
void rotate_heads(const float* from, int64_t width, const float* rotation, int64_t pairs, float* to) {
  for (int64_t head = 0; head < width; head += 2 * pairs) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t first = head + (Interleaved ? 2 * pair : pair), second = first + (Interleaved ? 1 : pairs);
      const float cosine = rotation[pair], sine = rotation[pairs + pair], a = from[first], b = from[second];
      to[first] = a * cosine - b * sine;
      to[second] = b * cosine + a * sine;
    }
  }
}

ffi::Error rotate(int32_t isa, int32_t threads, bool interleaved, Floats queries, Floats keys, Floats rotation,
                  Out<Floats> new_queries, Out<Floats> new_keys) {
  const int64_t pairs = dimension(rotation, 2), key_width = dimension(keys, 1);
  const auto turn = interleaved ? rotate_heads<true> : rotate_heads<false>;
  return for_each_row(isa, threads, queries, [&](int64_t row, int64_t width) {
    const float* own = rotation.typed_data() + row * 2 * pairs;
    turn(queries.typed_data() + row * width, width, own, pairs, new_queries->typed_data() + row * width);
    turn(keys.typed_data() + row * key_width, key_width, own, pairs, new_keys->typed_data() + row * key_width);
  });
}

ffi::Error route(int32_t isa, int32_t threads, Floats scores, Ints count, Out<Ints> experts, Out<Floats> weights) {
  const int64_t top_k = dimension(*experts, 1), tokens = real_tokens(count, scores);
  return for_each_row(isa, threads, scores, [&](int64_t row, int64_t width) {
    const float* own = scores.typed_data() + row * width;
    int32_t* best = experts->typed_data() + row * top_k;
    float* shares = weights->typed_data() + row * top_k;
    std::fill_n(best, top_k, -1);
    std::fill_n(shares, top_k, 0.0f);
    if (row >= tokens) return;
    for (int32_t expert = 0; expert < width; ++expert) {
      int64_t rank = std::min<int64_t>(expert, top_k);
      for (; rank > 0 && own[expert] > own[best[rank - 1]]; --rank) {
        if (rank < top_k) best[rank] = best[rank - 1];
      }
      if (rank < top_k) best[rank] = expert;
    }
    float total = 0;
    for (int64_t rank = 0; rank < top_k; ++rank) total += shares[rank] = std::exp(own[best[rank]] - own[best[0]]);
    for (int64_t rank = 0; rank < top_k; ++rank) shares[rank] /= total;
  });
}

}  // namespace

// clang-format off
COLIBRI_HANDLER(rms_norm, rms_norm, .Attr<float>("epsilon").Arg<Floats>().Arg<Floats>().Ret<Floats>());
COLIBRI_HANDLER(add_scaled, add_scaled, .Attr<float>("scale").Arg<Floats>().Arg<Floats>().Ret<Floats>());
COLIBRI_HANDLER(combine, combine, .Attr<float>("scale").Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>());
COLIBRI_HANDLER(swiglu, swiglu, .Arg<Floats>().Arg<Floats>().Ret<Floats>());
COLIBRI_HANDLER(rotate, rotate,
                .Attr<bool>("interleaved").Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>().Ret<Floats>());
COLIBRI_HANDLER(route, route, .Arg<Floats>().Arg<Ints>().Ret<Ints>().Ret<Floats>());
// clang-format on

}  // namespace colibri
