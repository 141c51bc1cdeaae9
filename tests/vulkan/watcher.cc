// Stands in for the Vulkan loader, and passes each call on to the real one, with the validation layer.
//
// It counts what the calls do, and makes them fail on request. watcher.py builds and reads it.
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

// As in watcher.py.
struct Watched {
  int64_t submissions, recordings, allocated_bytes, peak_bytes, allocations, peak_allocations, largest_bytes;
  int64_t submissions_left = -1, waits_left = -1, allocations_left = -1;  // Before every such call fails.
  int64_t carve_out_bytes = -1;                                           // Of a heap that poses as the only local one.
  char complaint[2048];                                                   // The validation layer's first.
} watched;

namespace {

std::mutex mutex;
std::map<VkDeviceMemory, int64_t> sizes;
VkInstance instance;
const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(dlopen(LOADER, RTLD_NOW), "vkGetInstanceProcAddr"));

#define REAL(name) reinterpret_cast<PFN_##name>(find(instance, #name))

bool is_spent(int64_t& left) { return left >= 0 && (left == 0 || left-- == 0); }

VkBool32 complain(VkDebugUtilsMessageSeverityFlagBitsEXT, VkDebugUtilsMessageTypeFlagsEXT,
                  const VkDebugUtilsMessengerCallbackDataEXT* data, void*) {
  if (!watched.complaint[0]) std::snprintf(watched.complaint, sizeof watched.complaint, "%s", data->pMessage);
  return false;
}

VkResult new_instance(const VkInstanceCreateInfo* given, const VkAllocationCallbacks*, VkInstance* made) {
  const char *layer = "VK_LAYER_KHRONOS_validation", *extension = VK_EXT_DEBUG_UTILS_EXTENSION_NAME;
  const auto hazards = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT;
  const VkValidationFeaturesEXT features{VK_STRUCTURE_TYPE_VALIDATION_FEATURES_EXT, nullptr, 1, &hazards};
  VkInstanceCreateInfo info = *given;
  info.pNext = &features;
  info.enabledLayerCount = info.enabledExtensionCount = 1;
  info.ppEnabledLayerNames = &layer, info.ppEnabledExtensionNames = &extension;
  if (const VkResult failure = REAL(vkCreateInstance)(&info, nullptr, made)) return failure;
  instance = *made;
  VkDebugUtilsMessengerCreateInfoEXT listener{VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT};
  listener.messageSeverity =
      VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT | VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT;
  listener.messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT;
  listener.pfnUserCallback = complain;
  VkDebugUtilsMessengerEXT messenger;
  return REAL(vkCreateDebugUtilsMessengerEXT)(instance, &listener, nullptr, &messenger);
}

VkResult allocate(VkDevice device, const VkMemoryAllocateInfo* info, const VkAllocationCallbacks*,
                  VkDeviceMemory* memory) {
  const std::lock_guard lock(mutex);
  *memory = VkDeviceMemory(&watched);  // After a failure it is undefined.
  if (is_spent(watched.allocations_left)) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  if (const VkResult failure = REAL(vkAllocateMemory)(device, info, nullptr, memory)) return failure;
  const int64_t nbytes = sizes[*memory] = info->allocationSize;
  watched.peak_bytes = std::max(watched.peak_bytes, watched.allocated_bytes += nbytes);
  watched.peak_allocations = std::max(watched.peak_allocations, ++watched.allocations);
  watched.largest_bytes = std::max(watched.largest_bytes, nbytes);
  return VK_SUCCESS;
}

void release(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks*) {
  const std::lock_guard lock(mutex);
  if (memory) watched.allocated_bytes -= sizes.at(memory), --watched.allocations, sizes.erase(memory);
  REAL(vkFreeMemory)(device, memory, nullptr);
}

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* infos, VkFence fence) {
  const std::lock_guard lock(mutex);
  if (is_spent(watched.submissions_left)) return VK_ERROR_DEVICE_LOST;
  ++watched.submissions;
  return REAL(vkQueueSubmit)(queue, count, infos, fence);
}

VkResult wait(VkDevice device, uint32_t count, const VkFence* fences, VkBool32 for_all, uint64_t timeout) {
  const VkResult result = REAL(vkWaitForFences)(device, count, fences, for_all, timeout);
  const std::lock_guard lock(mutex);
  return is_spent(watched.waits_left) ? VK_ERROR_DEVICE_LOST : result;
}

VkResult begin(VkCommandBuffer commands, const VkCommandBufferBeginInfo* info) {
  const std::lock_guard lock(mutex);
  ++watched.recordings;
  return REAL(vkBeginCommandBuffer)(commands, info);
}

void describe_memory(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2* described) {
  REAL(vkGetPhysicalDeviceMemoryProperties2)(device, described);
  if (watched.carve_out_bytes < 0) return;
  VkPhysicalDeviceMemoryProperties& memory = described->memoryProperties;
  memory.memoryHeaps[0].flags = 0;
  memory.memoryHeaps[memory.memoryHeapCount++] = {VkDeviceSize(watched.carve_out_bytes),
                                                  VK_MEMORY_HEAP_DEVICE_LOCAL_BIT};
}

}  // namespace

extern "C" void break_a_rule() {
  uint32_t count = 1;
  VkPhysicalDevice device;
  VkPhysicalDeviceProperties2 without_its_type{};
  REAL(vkEnumeratePhysicalDevices)(instance, &count, &device);
  REAL(vkGetPhysicalDeviceProperties2)(device, &without_its_type);
}

extern "C" PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance asker, const char* name) {
  const auto is = [&](const char* other) { return !std::strcmp(name, other); };
  if (is("vkCreateInstance")) return PFN_vkVoidFunction(new_instance);
  if (is("vkAllocateMemory")) return PFN_vkVoidFunction(allocate);
  if (is("vkFreeMemory")) return PFN_vkVoidFunction(release);
  if (is("vkQueueSubmit")) return PFN_vkVoidFunction(submit);
  if (is("vkWaitForFences")) return PFN_vkVoidFunction(wait);
  if (is("vkBeginCommandBuffer")) return PFN_vkVoidFunction(begin);
  if (is("vkGetPhysicalDeviceMemoryProperties2")) return PFN_vkVoidFunction(describe_memory);
  return find(asker, name);
}
