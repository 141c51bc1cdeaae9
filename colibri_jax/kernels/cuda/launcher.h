// Launch the kernels of a `Program`, as launches.py encodes it. The tier's handlers use this too.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "driver.h"
#include "xla/ffi/api/ffi.h"

namespace colibri::cuda {

namespace ffi = xla::ffi;

struct Grid {
  unsigned x = 1, y = 1, z = 1;
};

// The process has one. Any thread may call it, with the context current that the stream belongs to.
class Launcher {
 public:
  static constexpr size_t kMostArguments = 96;

  explicit Launcher(void* driver_library) : driver(driver_library) {}

  void add_module(Context context, const char* name, Module module) {
    const std::lock_guard lock(mutex_);
    loaded_[context].modules[name] = module;
  }

  // `kernel` is "module/function". The arguments lie end to end, so a kernel may also take them as one struct.
  void launch(Stream stream, std::string_view kernel, Grid grid, unsigned threads, std::vector<int64_t> arguments) {
    std::array<void*, kMostArguments + 1> pointers{};
    for (size_t index = 0; index < arguments.size(); ++index) pointers.at(index) = &arguments[index];
    driver.launch(function(kernel), grid.x, grid.y, grid.z, threads, 1, 1, 0, stream, pointers.data(), nullptr);
  }

  const Driver driver;

 private:
  struct Loaded {
    std::map<std::string, Module, std::less<>> modules;
    std::map<std::string, Function, std::less<>> functions;
  };

  Function function(std::string_view kernel) {
    Context context;
    driver.current_context(&context);
    const std::lock_guard lock(mutex_);
    auto& [modules, functions] = loaded_[context];
    if (const auto known = functions.find(kernel); known != functions.end()) return known->second;
    const size_t slash = kernel.find('/');
    const auto module = modules.find(kernel.substr(0, slash));
    if (module == modules.end()) throw Failure("the kernel " + std::string(kernel) + " is not loaded on this GPU");
    Function found;
    driver.find_function(&found, module->second, std::string(kernel.substr(slash + 1)).c_str());
    return functions[std::string(kernel)] = found;
  }

  std::mutex mutex_;
  std::map<Context, Loaded> loaded_;
};

// The addresses of a call's operands, and then those of its results.
inline std::vector<DeviceAddress> addresses_of(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<DeviceAddress> addresses;
  for (size_t index = 0; index < operands.size(); ++index) {
    addresses.push_back(reinterpret_cast<DeviceAddress>(operands.get<ffi::AnyBuffer>(index)->untyped_data()));
  }
  for (size_t index = 0; index < results.size(); ++index) {
    addresses.push_back(reinterpret_cast<DeviceAddress>((*results.get<ffi::AnyBuffer>(index))->untyped_data()));
  }
  return addresses;
}

// A kernel's name for each launch, with a space after each. `words` has, for each launch, its grid, its threads and the
// number of its arguments, and then for each of those a buffer's index or -1, and a number to add to its address.
struct Program {
  std::string_view kernels;
  ffi::Span<const int64_t> words;

  void run(Launcher& launcher, Stream stream, const std::vector<DeviceAddress>& buffers) const {
    const int64_t* word = words.begin();
    for (size_t start = 0, end; (end = kernels.find(' ', start)) != kernels.npos; start = end + 1) {
      const Grid grid{unsigned(word[0]), unsigned(word[1]), unsigned(word[2])};
      const unsigned threads = word[3];
      std::vector<int64_t> arguments(word[4]);
      word += 5;
      for (int64_t& argument : arguments) argument = (word[0] < 0 ? 0 : buffers.at(word[0])) + word[1], word += 2;
      launcher.launch(stream, kernels.substr(start, end - start), grid, threads, std::move(arguments));
    }
  }
};

// No exception may reach XLA.
template <typename Work>
ffi::Error reporting_failure(const Work& work) {
  try {
    work();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

}  // namespace colibri::cuda
