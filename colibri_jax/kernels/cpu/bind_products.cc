// The handlers that read packed weights from a slab.
#include <sys/mman.h>

#include <optional>

#include "binding.h"
#include "codebooks.h"
#include "host_experts.h"
#include "products.h"
#include "subnormals.h"

namespace colibri {
namespace {

// For each matrix: its GGML type, whether it is in panels, its rows, its columns, and where its codebook starts.
// The codebooks follow.
using Packings = Words;
constexpr int kPackingSize = 5;

std::optional<Matrix> matrix_at(const KernelSet& kernels, const uint8_t* bytes, const int64_t* packings, size_t index) {
  const int64_t* packing = &packings[index * kPackingSize];
  const Codec* end = kernels.codecs + kernels.codec_count;
  const Codec* codec = std::find_if(kernels.codecs, end, [&](const Codec& c) { return c.ggml_type == packing[0]; });
  if (codec == end || packing[3] % codec->group_weights) return std::nullopt;
  return Matrix{codec, bytes, packing[1] != 0, packing[2], packing[3], aligned_codebook(*codec, packings + packing[4])};
}

std::optional<Matrix> find_matrix(const KernelSet& kernels, const Bytes& slab, int64_t slot, int64_t offset,
                                  Packings packings, size_t index) {
  if (slot < 0 || slot >= dimension(slab, 0) || offset < 0) return std::nullopt;
  const auto matrix =
      matrix_at(kernels, slab.typed_data() + slot * dimension(slab, 1) + offset, packings.begin(), index);
  return matrix && offset + matrix->size_bytes() <= dimension(slab, 1) ? matrix : std::nullopt;
}

// The chosen experts that are here, with their tokens. `matrix_of(expert, which)` gives nothing for one that is wrong.
template <typename IsHere, typename MatrixOf>
std::optional<std::vector<Expert>> gather_experts(const HostExperts& shared, int32_t expert_count,
                                                  const int32_t* chosen, int32_t choices, int32_t top_k, IsHere is_here,
                                                  MatrixOf matrix_of) {
  std::vector<Expert> experts;
  std::vector<int32_t> found(expert_count, -1);
  for (int32_t choice = 0; choice < choices; ++choice) {
    const int32_t expert = chosen[choice];
    if (expert < 0 || expert >= expert_count || !is_here(expert)) continue;
    if (found[expert] < 0) {
      const auto gate = matrix_of(expert, 0), up = matrix_of(expert, 1), down = matrix_of(expert, 2);
      if (!gate || !up || !down) return std::nullopt;
      found[expert] = experts.size();
      experts.push_back({*gate, *up, *down, {}, {}, {}, shared.activation});
      for (int which = 0; which < 3 && shared.biases[which]; ++which) {
        experts.back().biases[which] = shared.biases[which] + expert * (which < 2 ? gate : down)->rows;
      }
    }
    experts[found[expert]].tokens.push_back(choice / top_k);
    experts[found[expert]].outputs.push_back(choice);
  }
  return experts;
}

// While it exists, outputs that are written for the first time take a fault for each huge page, and not for each 4 KiB.
// They are written whole, so that commits no more memory.
class HugeFaults {
 public:
  ~HugeFaults() {
    for (const auto& [start, nbytes] : spans_) advise(start, nbytes, false);
  }

  void cover(Floats& values) {
    constexpr uintptr_t kHugePage = 2 << 20;
    const auto first = reinterpret_cast<uintptr_t>(values.typed_data());
    const uintptr_t start = (first + kHugePage - 1) / kHugePage * kHugePage;
    const uintptr_t end = (first + values.size_bytes()) / kHugePage * kHugePage;
    if (start >= end) return;
    advise(start, end - start, true);
    spans_.emplace_back(start, end - start);
  }

 private:
  static void advise([[maybe_unused]] uintptr_t start, [[maybe_unused]] size_t nbytes, [[maybe_unused]] bool is_huge) {
#if defined(MADV_HUGEPAGE)
    madvise(reinterpret_cast<void*>(start), nbytes, is_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }

  std::vector<std::pair<uintptr_t, size_t>> spans_;
};

ffi::Error bad_matrix() { return ffi::Error::InvalidArgument("a matrix lies outside its slab or has no kernel"); }

// `parts` is a slab and a place for each run of rows, and then a bias for each output. The runs fill the outputs'
// columns in order.
ffi::Error bind_linear(int32_t isa, int32_t threads, Packings packings, int32_t heads, Floats x, Ints count,
                       ffi::RemainingArgs parts, ffi::RemainingRets outputs) {
  Team team(threads, kernel_set(isa));
  const int64_t tokens = real_tokens(count, x);
  std::vector<Product> products;
  HugeFaults huge_faults;
  for (size_t output = 0; output < outputs.size(); ++output) {
    Floats out = **outputs.get<Floats>(output);
    const Floats biases = *parts.get<Floats>(parts.size() - outputs.size() + output);
    const float* bias = values_or_null(biases);
    if (bias && static_cast<int64_t>(biases.element_count()) != dimension(out, 1)) {
      return ffi::Error::InvalidArgument("a bias does not fit its matrix");
    }
    for (int64_t column = 0; column < dimension(out, 1); column += products.back().matrix.rows) {
      const size_t part = products.size();
      const int32_t* place = parts.get<Ints>(2 * part + 1)->typed_data();
      const auto matrix = find_matrix(team.kernels, *parts.get<Bytes>(2 * part), place[0], place[1], packings, part);
      if (!matrix || matrix->columns * heads != dimension(x, 1)) return bad_matrix();
      if (heads > 1 && (matrix->rows % kPanelRows || dimension(out, 1) / heads % kPanelRows)) return bad_matrix();
      products.push_back(
          {*matrix, {out.typed_data() + column, dimension(out, 1), nullptr}, bias ? bias + column : bias});
    }
    huge_faults.cover(out);
    clear_padding(out, tokens);
  }
  heads > 1 ? linear_by_head(team, x.typed_data(), tokens, heads, products)
            : linear(team, x.typed_data(), tokens, products);
  return ffi::Error::Success();
}

ffi::Error bind_experts(int32_t isa, int32_t threads, Packings packings, Words activation, Floats, Floats x,
                        Ints chosen, Bytes slab, Ints places, ffi::RemainingArgs biases, Out<Floats> outputs) {
  Team team(threads, kernel_set(isa));
  const auto formula = from_words<Formula>(activation);
  HostExperts shared{packings.begin(), places.typed_data(), {}, &formula};
  for (size_t which = 0; which < biases.size(); ++which) shared.biases[which] = biases.get<Floats>(which)->typed_data();
  const auto is_here = [&](int32_t expert) { return shared.places[4 * expert] >= 0; };
  const auto matrix_of = [&](int32_t expert, int which) {
    const int32_t* place = shared.places + 4 * expert;
    const auto matrix = find_matrix(team.kernels, slab, place[0], place[1 + which], packings, which);
    return which || (matrix && matrix->columns == dimension(x, 1)) ? matrix : std::nullopt;
  };
  const auto experts = gather_experts(shared, dimension(places, 0), chosen.typed_data(), chosen.element_count(),
                                      dimension(chosen, 1), is_here, matrix_of);
  if (!experts) return bad_matrix();
  run_experts(team, x.typed_data(), *experts, outputs->typed_data());
  return ffi::Error::Success();
}

ffi::Error bind_embed(int32_t isa, int32_t threads, Packings packings, float scale, Floats, Bytes slab, Ints place,
                      Ints indices, Out<Floats> x) {
  Team team(threads, kernel_set(isa));
  const auto matrix = find_matrix(team.kernels, slab, place.typed_data()[0], place.typed_data()[1], packings, 0);
  if (!matrix || matrix->columns != dimension(*x, 1)) return bad_matrix();
  team.for_each(indices.element_count(), [&](int64_t token) {
    const int64_t row = indices.typed_data()[token];
    if (row < 0 || row >= matrix->rows) return;
    float* out = x->typed_data() + token * matrix->columns;
    decode_row(*matrix, row, out);
    for (int64_t column = 0; column < matrix->columns; ++column) out[column] *= scale;
  });
  return ffi::Error::Success();
}

}  // namespace

void colibri_compute_experts(int32_t isa, int32_t threads, const HostExperts* shared, const uint8_t* const* memory,
                             int32_t expert_count, const float* x, const int32_t* chosen, int32_t tokens, int32_t top_k,
                             float* outputs) {
  const FlushedSubnormals flushed;
  Team team(threads, kernel_set(isa));
  const auto is_here = [&](int32_t expert) { return memory[expert] != nullptr; };
  const auto matrix_of = [&](int32_t expert, int which) {
    return matrix_at(team.kernels, memory[expert] + shared->places[4 * expert + 1 + which], shared->packings, which);
  };
  const auto experts = gather_experts(*shared, expert_count, chosen, tokens * top_k, top_k, is_here, matrix_of);
  run_experts(team, x, experts.value(), outputs);
}

// clang-format off
COLIBRI_HANDLER(linear, bind_linear,
                .Attr<Packings>("packings").Attr<int32_t>("heads").Arg<Floats>().Arg<Ints>()
                .RemainingArgs().RemainingRets());
COLIBRI_HANDLER(experts, bind_experts,
                .Attr<Packings>("packings").Attr<Words>("activation")
                .Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Bytes>().Arg<Ints>().RemainingArgs().Ret<Floats>());
COLIBRI_HANDLER(embed, bind_embed,
                .Attr<Packings>("packings").Attr<float>("scale").Arg<Floats>().Arg<Bytes>().Arg<Ints>().Arg<Ints>()
                .Ret<Floats>());
// clang-format on

}  // namespace colibri
