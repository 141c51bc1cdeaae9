// The operations on one token at a time. XLA could do them, but rounds differently from one shape or fusion to
// the next; here each has one order. It also leaves XLA no machine code to generate, so compiling is quick.
#include <cmath>
#include <numeric>
#include <vector>

#include "binding.h"

namespace colibri {
namespace {

constexpr int64_t kPicksPerKeptPick = 4;  // These two are as in operands.py.
constexpr float kOutOfTheRunning = -1e30f;

template <typename Task>
ffi::Error for_each_row(int32_t isa, int32_t threads, const Floats& rows, const Task& task) {
  const int64_t count = dimension(rows, 0), width = dimension(rows, 1), step = divide_up(kTaskValues, width);
  Team(threads, kernel_set(isa)).for_each(divide_up(count, step), [&](int64_t index) {
    for (int64_t row = index * step; row < std::min(count, (index + 1) * step); ++row) task(row, width);
  });
  return ffi::Error::Success();
}

// Each `size` values are normalised by themselves, as heads are. The weights repeat, and there may be none.
ffi::Error rms_norm(int32_t isa, int32_t threads, float epsilon, int32_t size, Floats x, Floats weight,
                    Out<Floats> out) {
  const int64_t weight_count = weight.element_count();
  return for_each_row(isa, threads, x, [&](int64_t row, int64_t width) {
    for (int64_t start = row * width; start < (row + 1) * width; start += size) {
      const float* from = x.typed_data() + start;
      float* to = out->typed_data() + start;
      const float factor = 1 / std::sqrt(sum_of_squares(from, size) / size + epsilon);
      if (weight_count) {
        const float* weights = weight.typed_data() + start % weight_count;
        for (int64_t i = 0; i < size; ++i) to[i] = from[i] * factor * weights[i];
      } else {
        for (int64_t i = 0; i < size; ++i) to[i] = from[i] * factor;
      }
    }
  });
}

ffi::Error layer_norm(int32_t isa, int32_t threads, float epsilon, Floats x, Floats weight, Floats bias,
                      Floats residual, Out<Floats> out) {
  const float *weights = weight.typed_data(), *biases = values_or_null(bias), *residuals = values_or_null(residual);
  if (static_cast<int64_t>(weight.element_count()) != dimension(x, 1) ||
      (biases && bias.element_count() != weight.element_count()) ||
      (residuals && residual.element_count() != x.element_count())) {
    return ffi::Error::InvalidArgument("a norm's weight, bias or residual does not fit its input");
  }
  const KernelSet& kernels = kernel_set(isa);
  return for_each_row(isa, threads, x, [&](int64_t row, int64_t width) {
    const int64_t start = row * width;
    kernels.layer_norm({x.typed_data() + start, residuals ? residuals + start : nullptr, weights, biases,
                        out->typed_data() + start, static_cast<int>(width), epsilon});
  });
}

ffi::Error centre(int32_t isa, int32_t threads, Floats x, Out<Floats> out) {
  return for_each_row(isa, threads, x, [&](int64_t row, int64_t width) {
    const float* from = x.typed_data() + row * width;
    const float mean = std::accumulate(from, from + width, 0.0f) / width;
    for (int64_t i = 0; i < width; ++i) out->typed_data()[row * width + i] = from[i] - mean;
  });
}

ffi::Error add_bias(int32_t isa, int32_t threads, Floats x, Floats bias, Out<Floats> out) {
  return for_each_row(isa, threads, x, [&](int64_t row, int64_t width) {
    const float *from = x.typed_data() + row * width, *biases = bias.typed_data();
    float* to = out->typed_data() + row * width;
    for (int64_t i = 0; i < width; ++i) to[i] = from[i] + biases[i];
  });
}

ffi::Error gate(int32_t isa, int32_t threads, Floats x, Floats gates, Out<Floats> out) {
  const int64_t count = dimension(gates, 1), size = dimension(x, 1) / count;
  return for_each_row(isa, threads, x, [&](int64_t row, int64_t) {
    for (int64_t index = row * count; index < (row + 1) * count; ++index) {
      const float share = sigmoid(gates.typed_data()[index]);
      for (int64_t i = index * size; i < (index + 1) * size; ++i) out->typed_data()[i] = x.typed_data()[i] * share;
    }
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

template <bool Interleaved>
void rotate_heads(const float* from, int64_t width, int64_t head_width, bool at_end, const float* rotation,
                  int64_t pairs, float* to) {
  if (head_width > 2 * pairs) std::copy_n(from, width, to);
  for (int64_t head = at_end ? head_width - 2 * pairs : 0; head < width; head += head_width) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t first = head + (Interleaved ? 2 * pair : pair), second = first + (Interleaved ? 1 : pairs);
      const float cosine = rotation[pair], sine = rotation[pairs + pair], a = from[first], b = from[second];
      to[first] = a * cosine - b * sine;
      to[second] = b * cosine + a * sine;
    }
  }
}

ffi::Error rotate(int32_t isa, int32_t threads, bool interleaved, int32_t query_head, int32_t key_head, bool at_end,
                  Floats queries, Floats keys, Floats rotation, Out<Floats> new_queries, Out<Floats> new_keys) {
  const int64_t pairs = dimension(rotation, 2), key_width = dimension(keys, 1);
  const auto turn = interleaved ? rotate_heads<true> : rotate_heads<false>;
  return for_each_row(isa, threads, queries, [&](int64_t row, int64_t width) {
    const float* own = rotation.typed_data() + row * 2 * pairs;
    turn(queries.typed_data() + row * width, width, query_head, at_end, own, pairs,
         new_queries->typed_data() + row * width);
    turn(keys.typed_data() + row * key_width, key_width, key_head, at_end, own, pairs,
         new_keys->typed_data() + row * key_width);
  });
}

// The indices of the `count` largest values, best first, and the lower index on a tie.
void pick_best(const float* values, int64_t width, int64_t count, int32_t* best) {
  for (int32_t index = 0; index < width; ++index) {
    int64_t rank = std::min<int64_t>(index, count);
    for (; rank > 0 && values[index] > values[best[rank - 1]]; --rank) {
      if (rank < count) best[rank] = best[rank - 1];
    }
    if (rank < count) best[rank] = index;
  }
}

// A group is as good as its two best experts.
void drop_groups(std::vector<float>& merits, int64_t groups, int64_t kept) {
  const int64_t size = merits.size() / groups;
  std::vector<float> worth(groups);
  std::vector<int32_t> order(groups);
  for (int64_t group = 0; group < groups; ++group) {
    int32_t two[2];
    pick_best(&merits[group * size], size, 2, two);
    worth[group] = merits[group * size + two[0]] + merits[group * size + two[1]];
  }
  pick_best(worth.data(), groups, groups, order.data());
  for (int64_t rank = kept; rank < groups; ++rank) std::fill_n(&merits[order[rank] * size], size, -INFINITY);
}

// Change `best` as `Ops.route` says of handicaps.
void apply_handicaps(const float* merits, const float* handicaps, int64_t width, int64_t top_k, int32_t* best) {
  float worst = merits[best[0]];
  for (int64_t expert = 0; expert < width; ++expert) {
    if (merits[expert] > kOutOfTheRunning) worst = std::min(worst, merits[expert]);
  }
  const float spread = merits[best[0]] - worst;
  std::vector<float> lowered(width), of_picked(width, -INFINITY);
  for (int64_t expert = 0; expert < width; ++expert) lowered[expert] = merits[expert] - handicaps[expert] * spread;
  for (int64_t rank = 0; rank < divide_up(top_k, kPicksPerKeptPick); ++rank) lowered[best[rank]] = INFINITY;
  pick_best(lowered.data(), width, top_k, best);
  for (int64_t rank = 0; rank < top_k; ++rank) of_picked[best[rank]] = merits[best[rank]];
  pick_best(of_picked.data(), width, top_k, best);
}

// With a bias, the scores go through a sigmoid, and without, a softmax.
ffi::Error route(int32_t isa, int32_t threads, bool normalizes, float scale, int32_t groups, int32_t kept_groups,
                 Floats scores, Floats bias, Floats handicaps, Ints count, Out<Ints> experts, Out<Floats> weights) {
  const int64_t top_k = dimension(*experts, 1), tokens = real_tokens(count, scores);
  return for_each_row(isa, threads, scores, [&](int64_t row, int64_t width) {
    const float* own = scores.typed_data() + row * width;
    int32_t* best = experts->typed_data() + row * top_k;
    float* shares = weights->typed_data() + row * top_k;
    std::fill_n(best, top_k, -1);
    std::fill_n(shares, top_k, 0.0f);
    if (row >= tokens) return;
    const auto pick = [&](const float* merits) {
      pick_best(merits, width, top_k, best);
      if (handicaps.element_count()) apply_handicaps(merits, handicaps.typed_data(), width, top_k, best);
    };
    float total = 0;
    if (bias.element_count()) {
      std::vector<float> merits(width);
      for (int64_t expert = 0; expert < width; ++expert)
        merits[expert] = sigmoid(own[expert]) + bias.typed_data()[expert];
      if (kept_groups < groups) drop_groups(merits, groups, kept_groups);
      pick(merits.data());
      for (int64_t rank = 0; rank < top_k; ++rank) total += shares[rank] = sigmoid(own[best[rank]]);
      total = normalizes ? total + 1e-20f : 1;
    } else {
      pick(own);
      for (int64_t rank = 0; rank < top_k; ++rank) total += shares[rank] = std::exp(own[best[rank]] - own[best[0]]);
      if (!normalizes) {
        total = 0;
        for (int64_t expert = 0; expert < width; ++expert) total += std::exp(own[expert] - own[best[0]]);
      }
    }
    for (int64_t rank = 0; rank < top_k; ++rank) shares[rank] = shares[rank] / total * scale;
  });
}

}  // namespace

// clang-format off
COLIBRI_HANDLER(rms_norm, rms_norm,
                .Attr<float>("epsilon").Attr<int32_t>("size").Arg<Floats>().Arg<Floats>().Ret<Floats>());
COLIBRI_HANDLER(layer_norm, layer_norm,
                .Attr<float>("epsilon").Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>());
COLIBRI_HANDLER(add_scaled, add_scaled, .Attr<float>("scale").Arg<Floats>().Arg<Floats>().Ret<Floats>());
COLIBRI_HANDLER(combine, combine, .Attr<float>("scale").Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>());
COLIBRI_HANDLER(rotate, rotate,
                .Attr<bool>("interleaved").Attr<int32_t>("query_head").Attr<int32_t>("key_head").Attr<bool>("at_end")
                .Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>().Ret<Floats>());
COLIBRI_HANDLER(centre, centre, .Arg<Floats>().Ret<Floats>());
COLIBRI_HANDLER(add_bias, add_bias, .Arg<Floats>().Arg<Floats>().Ret<Floats>());
COLIBRI_HANDLER(gate, gate, .Arg<Floats>().Arg<Floats>().Ret<Floats>());
COLIBRI_HANDLER(route, route,
                .Attr<bool>("normalizes").Attr<float>("scale").Attr<int32_t>("groups").Attr<int32_t>("kept_groups")
                .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Ret<Ints>().Ret<Floats>());
// clang-format on

}  // namespace colibri
