// Experts for a caller that is not XLA: a GPU's lease, which has the host compute some of a layer's.
#pragma once

#include "formula.h"

namespace colibri {

// Those of a layer's experts that are packed alike. As `Experts` in operands.py, and `HostExperts` in library.py.
struct HostExperts {
  const int64_t* packings;  // From packings.py.
  const int32_t* places;    // Only the offsets are read.
  const float* biases[3];   // Or null.
  const Formula* activation;
};

// `memory` has each expert's block, or null. The rows of `outputs` for the choices of the others are left alone.
extern "C" __attribute__((visibility("default"))) void colibri_compute_experts(
    int32_t isa, int32_t threads, const HostExperts* experts, const uint8_t* const* memory, int32_t expert_count,
    const float* x, const int32_t* chosen, int32_t tokens, int32_t top_k, float* outputs);

}  // namespace colibri
