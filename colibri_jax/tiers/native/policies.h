// The built-in policies, for use within a step. They are the twins of those in tiers/policies.py, and work on the
// same arrays, so that either may take over from the other.
#pragma once

#include <cmath>

#include "accounts.h"

namespace colibri {

// As `PolicyArrays` in library.py. Without `uses`, it is `Lru`, and otherwise `Frequency`.
struct Policy {
  static constexpr int kHorizons = 2;

  int32_t blocks;
  double* worth;
  double *uses, *visits;  // [horizon][block]
  double half_lives[kHorizons], blend[kHorizons], least_chance;

  // `counts` has, for each block from `first` on, how many of the visit's tokens used it.
  void record(Block first, int32_t size, const int32_t* counts, int32_t tokens, double now) const {
    if (uses) return record_frequency(first, size, counts, tokens, now);
    for (int32_t index = 0; index < size; ++index) {
      if (counts[index]) worth[first + index] = now;
    }
  }

 private:
  void record_frequency(Block first, int32_t size, const int32_t* counts, int32_t tokens, double now) const {
    double rates[kHorizons];
    for (int horizon = 0; horizon < kHorizons; ++horizon) rates[horizon] = 1 - std::exp2(-tokens / half_lives[horizon]);
    for (int32_t index = 0; index < size; ++index) {
      const double share = static_cast<double>(counts[index]) / tokens;
      double chance = 0;
      for (int horizon = 0; horizon < kHorizons; ++horizon) {
        const int64_t cell = int64_t{horizon} * blocks + first + index;
        uses[cell] += rates[horizon] * (share - uses[cell]);
        visits[cell] += rates[horizon] * (1 - visits[cell]);
        chance += blend[horizon] * (uses[cell] / visits[cell]);
      }
      worth[first + index] = -(now + 1 / (chance + least_chance));
    }
  }
};

}  // namespace colibri
