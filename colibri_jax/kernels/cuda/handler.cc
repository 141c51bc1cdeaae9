// The one handler of all operations on a GPU. library.py has the signatures of what is exported.
#include "../exports.h"
#include "launcher.h"

namespace colibri::cuda {
namespace {

Launcher* launcher = nullptr;  // Never freed: a program may be running as the process exits.

ffi::Error launch(Stream stream, std::string_view kernels, ffi::Span<const int64_t> words, ffi::RemainingArgs operands,
                  ffi::RemainingRets results) {
  return reporting_failure([&] { Program{kernels, words}.run(*launcher, stream, addresses_of(operands, results)); });
}

}  // namespace

COLIBRI_EXPORT Launcher* launcher_new(void* driver_library) { return launcher = new Launcher(driver_library); }

COLIBRI_EXPORT void launcher_add_module(Context context, const char* name, Module module) {
  launcher->add_module(context, name, module);
}

// It only launches, so XLA may record it in a CUDA graph.
// clang-format off
COLIBRI_EXPORT XLA_FFI_Error* colibri_launch(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(colibri_launch, launch,
                              ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().Attr<std::string_view>("kernels")
                                  .Attr<ffi::Span<const int64_t>>("words").RemainingArgs().RemainingRets(),
                              {ffi::Traits::kCmdBufferCompatible});
// clang-format on

}  // namespace colibri::cuda
