// Which kernels this CPU can run.
#include <vector>

#include "kernel_set.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace colibri {
namespace {

// As ALL_SETS in library.py.
enum InstructionSet { kPortableSet, kAvx2Set, kAvx512BwSet, kAvx512Set, kNeonSet, kAvx512Bf16Set };

#if defined(__x86_64__)
const KernelSet* rounding_set() {
  constexpr int kBFloat16Type = 30;
  static std::vector<Codec> codecs(kAvx512.codecs, kAvx512.codecs + kAvx512.codec_count);
  static const KernelSet set = [] {
    KernelSet changed = kAvx512;
    changed.codecs = codecs.data();
    for (Codec& codec : codecs) {
      if (codec.ggml_type == kBFloat16Type) use_bfloat16_pairs(changed, codec);
    }
    return changed;
  }();
  return &set;
}

const KernelSet* find_set(int isa) {
  static const int best = [] {
    unsigned a, b, features, d;
    const bool f16c = __get_cpuid(1, &a, &b, &features, &d) && features & bit_F16C;
    if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kPortableSet;
    const bool avx512 =
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return !avx512 ? kAvx2Set : __builtin_cpu_supports("avx512vnni") ? kAvx512Set : kAvx512BwSet;
  }();
  if (isa == kAvx512Bf16Set) {
    return best == kAvx512Set && __builtin_cpu_supports("avx512bf16") ? rounding_set() : nullptr;
  }
  const KernelSet* sets[] = {&kPortable, &kAvx2, &kAvx512Bw, &kAvx512};
  return isa <= best ? sets[isa] : nullptr;
}
#elif defined(__aarch64__)
const KernelSet* find_set(int isa) {
#if defined(__linux__)
  const bool has_dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  const bool has_dot_product = true;  // Every Mac with an Arm processor has it.
#else
  const bool has_dot_product = false;
#endif
  return isa == kNeonSet && has_dot_product ? &kNeon : nullptr;
}
#else
const KernelSet* find_set(int) { return nullptr; }
#endif

}  // namespace

const KernelSet* runnable_set(int isa) { return isa <= kPortableSet ? &kPortable : find_set(isa); }

}  // namespace colibri
