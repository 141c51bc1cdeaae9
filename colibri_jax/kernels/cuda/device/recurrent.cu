// The layers whose state each token overwrites, as in ../../cpu/bind_recurrent.cc. A thread takes the tokens in order.
#include "arithmetic.h"
#include "pooling.h"

namespace colibri {
namespace {

constexpr int kMostKeyWidth = 256;  // As in ../ops.py.

// The first half of the warp normalizes the query, and the other the key, each in 16 partial sums.
COLIBRI_INLINE void normalize(const float* query, const float* key, int width, float (&to)[2][kMostKeyWidth]) {
  constexpr int kPartials = kWarp / 2;
  __shared__ float partials[2][kPartials];
  const int which = threadIdx.x / kPartials, lane = threadIdx.x % kPartials;
  const float* from = which ? key : query;
  float partial = 0, squares = 0;
  for (int i = lane; i < width; i += kPartials) partial += from[i] * from[i];
  partials[which][lane] = partial;
  __syncthreads();
  COLIBRI_UNROLL for (int i = 0; i < kPartials; ++i) squares += partials[which][i];
  const float factor = (which ? 1 : 1 / sqrtf(to_float(width))) / sqrtf(squares + 1e-6f);
  for (int i = lane; i < width; i += kPartials) to[which][i] = from[i] * factor;
  __syncthreads();
}

using Columns = float[kMostKeyWidth][kWarp];

// A thread has one column of a head's state, in shared memory while the tokens are of one sequence. For each token, the
// whole warp calls `prepare(token)`, and each thread with a column `advance(token, columns)`, which gives its output.
// Blocks: (head, some columns).
template <typename Prepare, typename Advance>
COLIBRI_INLINE void walk_columns(float* states, int count, const int32_t* sequences, const int32_t* positions,
                                 const int32_t* saves, float* out, int tokens, int key_width, int value_width,
                                 Prepare prepare, Advance advance) {
  __shared__ Columns state;
  const int head = blockIdx.x, heads = gridDim.x, lane = threadIdx.x, column = blockIdx.y * kWarp + lane;
  const auto column_in = [&](int64_t row) { return states + (row * heads + head) * key_width * value_width + column; };
  const auto output = [&](int64_t token) { return out + (token * heads + head) * value_width + column; };
  const auto save = [&](int row) {
    for (int k = 0; k < key_width; ++k) column_in(row)[k * value_width] = state[k][lane];
  };
  for (int token = 0; token < count; ++token) {
    prepare(token);
    if (column >= value_width) continue;
    const int sequence = sequences[token];
    if (!token || sequence != sequences[token - 1] || !positions[token]) {
      for (int k = 0; k < key_width; ++k) state[k][lane] = positions[token] ? column_in(sequence)[k * value_width] : 0;
    }
    *output(token) = advance(token, state);
    if (saves[token] >= 0) save(saves[token]);
    if (token + 1 == count || sequences[token + 1] != sequence) save(sequence);
  }
  for (int token = count; token < tokens && column < value_width; ++token) *output(token) = 0;
}

}  // namespace

// Blocks: (some channels).
COLIBRI_KERNEL(convolve, 64, float* states, const float* x, const float* weights, const float* biases,
               const float* token_taps, const int32_t* real_tokens, const int32_t* sequences, const int32_t* positions,
               const int32_t* saves, float* out, int tokens, int64_t channels, int kept, int groups, int dilation,
               int applies_silu) {
  const int channel = blockIdx.x * blockDim.x + threadIdx.x, count = *real_tokens, tap_count = kept / dilation + 1;
  if (channel >= channels) return;
  const int group = channel / (channels / groups);
  for (int token = 0; token < count; ++token) {
    float* past = states + (sequences[token] * channels + channel) * kept;
    const auto value = [&](int age) {
      return age == kept ? x[token * channels + channel] : positions[token] ? past[age] : 0;
    };
    float sum = 0;
    for (int tap = 0; tap < tap_count; ++tap) {
      float weight = weights[channel * tap_count + tap];
      if (token_taps) weight += token_taps[(token * groups + group) * tap_count + tap];
      sum += weight * value(tap * dilation);
    }
    for (int age = 0; age < kept; ++age) {
      past[age] = value(age + 1);
      if (saves[token] >= 0) states[(saves[token] * channels + channel) * kept + age] = past[age];
    }
    if (biases) sum += biases[channel];
    out[token * channels + channel] = applies_silu ? swiglu(sum, 1) : sum;
  }
  for (int token = count; token < tokens; ++token) out[token * channels + channel] = 0;
}

// Blocks: (some channels).
COLIBRI_KERNEL(pool, 64, float* states, const float* values, const float* scores, const int32_t* real_tokens,
               const int32_t* sequences, const int32_t* positions, const int32_t* saves, float* out, int tokens,
               int64_t channels, int groups, int ratio) {
  const int channel = blockIdx.x * blockDim.x + threadIdx.x, count = *real_tokens,
            floats = groups * RunningMean::kFloats;
  if (channel >= channels) return;
  for (int token = 0; token < count; ++token) {
    float* means = states + (sequences[token] * channels + channel) * floats;
    for (int i = 0; !positions[token] && i < floats; ++i) means[i] = 0;
    const int64_t at = token * groups * channels + channel;
    out[token * channels + channel] = pool_channel(means, groups, positions[token] % ratio == 0, values + at,
                                                   scores + at, channels, [](float x) { return library_exp(x); });
    for (int i = 0; saves[token] >= 0 && i < floats; ++i)
      states[(saves[token] * channels + channel) * floats + i] = means[i];
  }
  for (int token = count; token < tokens; ++token) out[token * channels + channel] = 0;
}

// Turns each step into its decay, and each strength into its share, so that `delta` need not wait for them. The
// logarithm is the nearest float, which the CPU's `log1pf` is only from glibc 2.41 on.
COLIBRI_KERNEL(delta_gates, 256, const float* strengths, const float* steps, const float* rates, float* shares,
               float* decays, int count, int heads) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const float step = steps[index];
  const float softplus = step > 20 ? step : static_cast<float>(log1p(static_cast<double>(library_exp(step))));
  decays[index] = library_exp(rates[index % heads] * softplus);
  shares[index] = sigmoid(strengths[index]);
}

COLIBRI_KERNEL(delta, kWarp, float* states, const float* mixed, const float* shares, const float* decays,
               const int32_t* real_tokens, const int32_t* sequences, const int32_t* positions, const int32_t* saves,
               float* out, int tokens, int64_t mixed_width, int key_width, int value_width, int is_tiled) {
  __shared__ float normalized[2][kMostKeyWidth];
  const int head = blockIdx.x, heads = gridDim.x, lane = threadIdx.x, column = blockIdx.y * kWarp + lane;
  const int keys = (mixed_width - heads * value_width) / 2, key_heads = keys / key_width;
  const int key_head = is_tiled ? head % key_heads : head / (heads / key_heads);
  const auto prepare = [&](int token) {
    const float* query = mixed + token * mixed_width + key_head * key_width;
    normalize(query, query + keys, key_width, normalized);
  };
  const auto advance = [&](int token, Columns& state) {
    const float *query = normalized[0], *key = normalized[1], decay = decays[token * heads + head];
    float recalled = 0, sum = 0;
    for (int k = 0; k < key_width; ++k) recalled = multiply_add(state[k][lane], key[k], recalled);
    const float value = mixed[token * mixed_width + 2 * keys + head * value_width + column];
    const float change = (value - recalled * decay) * shares[token * heads + head];
    for (int k = 0; k < key_width; ++k) {
      state[k][lane] = multiply_add(change, key[k], state[k][lane] * decay);
      sum = multiply_add(state[k][lane], query[k], sum);
    }
    return sum;
  };
  walk_columns(states, *real_tokens, sequences, positions, saves, out, tokens, key_width, value_width, prepare,
               advance);
}

COLIBRI_KERNEL(recur, kWarp, float* states, const float* queries, const float* keys, const float* values,
               const float* decays, const float* strengths, const int32_t* real_tokens, const int32_t* sequences,
               const int32_t* positions, const int32_t* saves, float* out, int tokens, int key_heads, int key_width,
               int value_width, int head_decays) {
  __shared__ float query[kMostKeyWidth], key[kMostKeyWidth], decay[kMostKeyWidth];
  const int head = blockIdx.x, heads = gridDim.x, lane = threadIdx.x, column = blockIdx.y * kWarp + lane;
  const auto prepare = [&](int64_t token) {
    const int64_t first = (token * key_heads + head / (heads / key_heads)) * key_width;
    __syncthreads();
    for (int k = lane; k < key_width; k += kWarp) {
      query[k] = queries[first + k], key[k] = keys[first + k];
      decay[k] = decays[(token * heads + head) * head_decays + (head_decays > 1 ? k : 0)];
    }
    __syncthreads();
  };
  const auto advance = [&](int64_t token, Columns& state) {
    float written = values[(token * heads + head) * value_width + column], recalled = 0, sum = 0;
    if (strengths) {
      for (int k = 0; k < key_width; ++k) recalled = multiply_add(state[k][lane], decay[k] * key[k], recalled);
      written = (written - recalled) * strengths[token * heads + head];
    }
    for (int k = 0; k < key_width; ++k) {
      state[k][lane] = multiply_add(written, key[k], state[k][lane] * decay[k]);
      sum = multiply_add(state[k][lane], query[k], sum);
    }
    return sum;
  };
  walk_columns(states, *real_tokens, sequences, positions, saves, out, tokens, key_width, value_width, prepare,
               advance);
}

}  // namespace colibri
