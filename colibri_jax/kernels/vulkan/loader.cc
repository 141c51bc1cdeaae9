#include "loader.h"

#include <dlfcn.h>

namespace colibri::vk {
namespace {

using Find = void* (*)(Instance, const char*);

Find open_loader() {
#if defined(__APPLE__)
  void* library = dlopen("libvulkan.1.dylib", RTLD_NOW | RTLD_LOCAL);
#else
  void* library = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
#endif
  void* find = library ? dlsym(library, "vkGetInstanceProcAddr") : nullptr;
  if (!find) throw Failure(dlerror());
  return reinterpret_cast<Find>(find);
}

Instance new_instance(Find find) {
  const ApplicationInfo application;
  InstanceCreateInfo info;
  info.application = &application;
  Instance instance;
  using Create = int (*)(const InstanceCreateInfo*, const void*, Instance*);
  check("vkCreateInstance", reinterpret_cast<Create>(find(nullptr, "vkCreateInstance"))(&info, nullptr, &instance));
  return instance;
}

std::string name_of(int result) {
  switch (result) {
    case -1:
      return "VK_ERROR_OUT_OF_HOST_MEMORY";
    case -2:
      return "VK_ERROR_OUT_OF_DEVICE_MEMORY";
    case -3:
      return "VK_ERROR_INITIALIZATION_FAILED";
    case -4:
      return "VK_ERROR_DEVICE_LOST";
    case -9:
      return "VK_ERROR_INCOMPATIBLE_DRIVER";
    default:
      return "the result " + std::to_string(result);
  }
}

}  // namespace

void check(const char* function, int result) {
  if (result) throw Failure(std::string(function) + " gave " + name_of(result));
}

Loader::Loader() : find_(open_loader()), instance_(new_instance(find_)) {}

const Loader& Loader::get() {
  static const Loader& loader = *new Loader;
  return loader;
}

std::vector<PhysicalDevice> Loader::physical_devices() const {
  uint32_t count;
  list_devices(instance_, &count, nullptr);
  std::vector<PhysicalDevice> found(count);
  if (count) list_devices(instance_, &count, found.data());
  return found;
}

}  // namespace colibri::vk
