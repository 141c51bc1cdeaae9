// What the C functions for ctypes share.
#pragma once

#include <stdexcept>
#include <string>

#define COLIBRI_EXPORT extern "C" __attribute__((visibility("default")))

namespace colibri {

// Gives null, or the words for a failure.
template <typename Work>
const char* guarded(const Work& work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace colibri
