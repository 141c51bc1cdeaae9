// Runs one instruction set's kernels and the portable ones on the same data, without Python or XLA, so that it can
// run under an emulator. Prints a line for each case: its name, and the largest difference over the largest value.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <random>
#include <string>

#include "attention.h"
#include "products.h"

namespace colibri {
namespace {

using Floats = std::vector<float>;
std::mt19937 generator(1);

Floats normal(size_t count) {
  Floats values(count);
  std::generate(values.begin(), values.end(), [] { return std::normal_distribution<float>()(generator); });
  return values;
}

void compare(const KernelSet& tested, const std::string& name, const std::function<Floats(Team&)>& compute) {
  const auto with = [&](const KernelSet& kernels) {
    Team team(3, kernels);
    return compute(team);
  };
  const Floats found = with(tested), wanted = with(kPortable);
  double difference = 0, largest = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    difference = std::isfinite(found[i]) ? std::max<double>(difference, std::abs(found[i] - wanted[i])) : INFINITY;
    largest = std::max<double>(largest, std::abs(wanted[i]));
  }
  std::printf("%s %g\n", name.c_str(), difference / largest);
}

// Any levels that five bits hold, and any points.
Codebook random_codebook() {
  Codebook codebook{};
  for (int8_t& level : codebook.levels) level = static_cast<int>(generator() % 31) - 15;
  for (uint16_t& point : codebook.points) point = generator();
  return codebook;
}

// Groups of random bytes in GGUF's layout: those whose weights happen to have a magnitude near one.
std::vector<uint8_t> random_rows(const Codec& codec, const Codebook& codebook, int64_t groups) {
  Matrix one{&codec, nullptr, false, 1, codec.group_weights, &codebook};
  std::vector<uint8_t> bytes, group(one.row_bytes());
  Floats weights(codec.group_weights);
  one.bytes = group.data();
  while (bytes.size() < groups * group.size()) {
    for (uint8_t& byte : group) byte = generator();
    decode_row(one, 0, weights.data());
    float size = 0;
    for (float weight : weights) size += std::abs(weight) / weights.size();
    if (size > 0.1f && size < 10) bytes.insert(bytes.end(), group.begin(), group.end());
  }
  return bytes;
}

void compare_products(const KernelSet& tested, int index) {
  const Codec& codec = kPortable.codecs[index];
  const int64_t rows = 37, columns = codec.group_weights == 1 ? 77 : 3 * codec.group_weights;
  const Codebook codebook = random_codebook();
  const auto bytes = random_rows(codec, codebook, rows * columns / codec.group_weights);
  const auto matrix = [&](Team& team) {
    return Matrix{team.kernels.codecs + index, bytes.data(), false, rows, columns, &codebook};
  };
  const std::string type = std::to_string(codec.ggml_type);
  for (int64_t tokens : {1, 2, 3, 4, 11, 29}) {
    const Floats x = normal(tokens * columns);
    compare(tested, "linear-" + type + "-" + std::to_string(tokens), [&](Team& team) {
      Floats out(tokens * rows);
      linear(team, x.data(), tokens, {{matrix(team), {out.data(), rows, nullptr}}});
      return out;
    });
  }
  compare(tested, "row-" + type, [&](Team& team) {
    Floats out(columns);
    decode_row(matrix(team), rows - 2, out.data());
    return out;
  });
}

void compare_attention(const KernelSet& tested, int64_t cached_bytes, int64_t width) {
  constexpr int64_t kTokens = 70, kHeads = 4, kKvHeads = 2;
  const Floats queries = normal(kTokens * kHeads * width);
  const Floats keys = normal(kTokens * kKvHeads * width), values = normal(keys.size());
  std::vector<int32_t> sequences(kTokens), positions(kTokens), pages{1, 0};
  std::iota(positions.begin(), positions.end(), 0);
  compare(tested, "attend-" + std::to_string(cached_bytes) + "-" + std::to_string(width), [&](Team& team) {
    Floats out(queries.size());
    std::vector<uint8_t> key_cache(2 * kKvHeads * (width + kScaleBytes) * kPageTokens * cached_bytes);
    std::vector<uint8_t> value_cache = key_cache;
    attend(team, {queries.data(), keys.data(), values.data(), out.data(), kTokens, kHeads, kKvHeads, width, width,
                  sequences.data(), positions.data(), pages.data(), nullptr, 2, key_cache.data(), value_cache.data(),
                  cached_bytes, 0.2f, 0});
    return out;
  });
}

void compare_attention_within(const KernelSet& tested) {
  constexpr int64_t kRows = 70, kHeads = 2, kWidth = 22;
  const Floats x = normal(kRows * kHeads * kWidth), values = normal(x.size()), by_bucket = normal(3 * kHeads * kWidth);
  std::vector<int32_t> spans, buckets{0, 1, 2};
  for (int row = 0; row < kRows; ++row) spans.insert(spans.end(), {0, kRows});
  compare(tested, "attend-within", [&](Team& team) {
    Floats out(x.size());
    attend_within(team,
                  {x.data(), x.data(), values.data(), spans.data(), by_bucket.data(), by_bucket.data(), buckets.data(),
                   out.data(), kHeads, kHeads, kWidth, 40, 9, 3, 1, 0.1f},
                  kRows);
    return out;
  });
}

}  // namespace
}  // namespace colibri

int main(int, char** arguments) {
  using namespace colibri;
  const KernelSet* tested = runnable_set(std::atoi(arguments[1]));
  if (!tested) return std::puts("not runnable"), 0;
  for (int index = 0; index < kPortable.codec_count; ++index) compare_products(*tested, index);
  for (int64_t cached_bytes : {1, 2, 4}) {
    for (int64_t width : {22, 64}) compare_attention(*tested, cached_bytes, width);
  }
  compare_attention_within(*tested);
  const Floats gate = normal(41), up = normal(41);
  compare(*tested, "swiglu", [&](Team& team) {
    Floats out(gate.size());
    team.kernels.swiglu(gate.data(), up.data(), gate.size(), out.data());
    return out;
  });
}
