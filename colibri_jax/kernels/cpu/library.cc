// What the library says about itself and about the CPU.
#include "binding.h"

namespace colibri {

COLIBRI_EXPORT bool colibri_can_run(int isa) { return runnable_set(isa); }

COLIBRI_EXPORT const char* colibri_compiler() {
#if defined(__clang__)
  return __VERSION__;
#else
  return "GCC " __VERSION__;
#endif
}

}  // namespace colibri
