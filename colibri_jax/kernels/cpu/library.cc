// What the library says about itself and about the CPU.
#include "binding.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace colibri {

const KernelSet& kernel_set([[maybe_unused]] int32_t isa) {
#if defined(__x86_64__)
  if (isa > 0) return isa == 1 ? kAvx2 : kAvx512;
#endif
  return kPortable;
}

// How many of the instruction sets, from the slowest on, this CPU and its operating system can run.
COLIBRI_EXPORT int colibri_instruction_sets() {
#if defined(__x86_64__)
  unsigned a, b, features, d;
  const bool f16c = __get_cpuid(1, &a, &b, &features, &d) && features & bit_F16C;
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  return avx512 ? 3 : 2;
#else
  return 1;
#endif
}

COLIBRI_EXPORT const char* colibri_compiler() {
#if defined(__clang__)
  return __VERSION__;
#else
  return "GCC " __VERSION__;
#endif
}

}  // namespace colibri
