// The part of Vulkan 1.2 that the experts use, so that building takes no Vulkan headers.
//
// A type has the name that the specification gives it, less the prefix, and a field's default is the value wanted here.
// tests/vulkan/test_shaders.py compares each with Khronos's header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace colibri::vk {

using Flags = uint32_t;
using Bool = uint32_t;
using Address = uint64_t;
using Instance = struct InstanceState*;
using PhysicalDevice = struct PhysicalDeviceState*;
using Device = struct DeviceState*;
using Queue = struct QueueState*;
using CommandPool = struct CommandPoolState*;
using CommandBuffer = struct CommandBufferState*;
using Fence = struct FenceState*;
using Buffer = struct BufferState*;
using DeviceMemory = struct DeviceMemoryState*;
using ShaderModule = struct ShaderModuleState*;
using PipelineLayout = struct PipelineLayoutState*;
using Pipeline = struct PipelineState*;

constexpr uint32_t kVersion12 = 1 << 22 | 2 << 12;
constexpr Flags kGraphicsQueue = 1, kComputeQueue = 2;
constexpr Flags kDeviceLocal = 1, kHostVisible = 2, kHostCoherent = 4, kHostCached = 8;
constexpr Flags kTransferSource = 1, kTransferTarget = 2, kStorage = 0x20, kIndirect = 0x100, kHasAddress = 0x20000;
constexpr Flags kHostAllocation = 0x80;
constexpr Flags kComputeShader = 0x20;
constexpr Flags kComputeStage = 0x800, kTransferStage = 0x1000, kHostStage = 0x4000;
constexpr Flags kShaderRead = 0x20, kShaderWrite = 0x40, kTransferWrite = 0x1000, kHostRead = 0x2000;
constexpr uint32_t kComputeBindPoint = 1;

template <uint32_t Type>
struct Header {
  uint32_t type = Type;
  const void* next = nullptr;
};

struct ApplicationInfo : Header<0> {
  const char* name = "colibri_jax";
  uint32_t version = 0;
  const char* engine_name = nullptr;
  uint32_t engine_version = 0, api_version = kVersion12;
};

struct InstanceCreateInfo : Header<1> {
  Flags flags = 0;
  const ApplicationInfo* application = nullptr;
  uint32_t layer_count = 0;
  const char* const* layers = nullptr;
  uint32_t extension_count = 0;
  const char* const* extensions = nullptr;
};

struct DeviceQueueCreateInfo : Header<2> {
  Flags flags = 0;
  uint32_t family = 0, count = 0;
  const float* priorities = nullptr;
};

struct DeviceCreateInfo : Header<3> {
  Flags flags = 0;
  uint32_t family_count = 1;
  const DeviceQueueCreateInfo* families = nullptr;
  uint32_t layer_count = 0;
  const char* const* layers = nullptr;
  uint32_t extension_count = 0;
  const char* const* extensions = nullptr;
  const void* features = nullptr;
};

struct SubmitInfo : Header<4> {
  uint32_t wait_count = 0;
  const void *waits = nullptr, *wait_stages = nullptr;
  uint32_t command_count = 1;
  const CommandBuffer* commands = nullptr;
  uint32_t signal_count = 0;
  const void* signals = nullptr;
};

struct MemoryAllocateInfo : Header<5> {
  uint64_t nbytes = 0;
  uint32_t memory_type = 0;
};

struct FenceCreateInfo : Header<8> {
  Flags flags = 0;
};

struct BufferCreateInfo : Header<12> {
  Flags flags = 0;
  uint64_t nbytes = 0;
  Flags usage = kTransferSource | kTransferTarget | kStorage | kIndirect | kHasAddress;
  uint32_t sharing_mode = 0, family_count = 0;
  const uint32_t* families = nullptr;
};

struct ShaderModuleCreateInfo : Header<16> {
  Flags flags = 0;
  size_t nbytes = 0;
  const uint32_t* code = nullptr;
};

struct SpecializationMapEntry {
  uint32_t id, offset;
  size_t nbytes;
};

struct SpecializationInfo {
  uint32_t count;
  const SpecializationMapEntry* entries;
  size_t nbytes;
  const void* values;
};

struct PipelineShaderStageCreateInfo : Header<18> {
  Flags flags = 0, stage = kComputeShader;
  ShaderModule module = nullptr;
  const char* entry = "main";
  const SpecializationInfo* specialization = nullptr;
};

struct ComputePipelineCreateInfo : Header<29> {
  Flags flags = 0;
  PipelineShaderStageCreateInfo stage;
  PipelineLayout layout = nullptr;
  Pipeline base = nullptr;
  int32_t base_index = -1;
};

struct PushConstantRange {
  Flags stages;
  uint32_t offset, nbytes;
};

struct PipelineLayoutCreateInfo : Header<30> {
  Flags flags = 0;
  uint32_t set_count = 0;
  const void* sets = nullptr;
  uint32_t range_count = 1;
  const PushConstantRange* ranges = nullptr;
};

struct CommandPoolCreateInfo : Header<39> {
  Flags flags = 2;  // Each command buffer may be recorded again.
  uint32_t family = 0;
};

struct CommandBufferAllocateInfo : Header<40> {
  CommandPool pool = nullptr;
  uint32_t level = 0, count = 1;
};

struct CommandBufferBeginInfo : Header<42> {
  Flags flags = 0;
  const void* inheritance = nullptr;
};

struct MemoryBarrier : Header<46> {
  Flags earlier_access = 0, later_access = 0;
};

struct BufferCopy {
  uint64_t from, to, nbytes;
};

struct MemoryRequirements {
  uint64_t nbytes, alignment;
  uint32_t memory_types;
};

struct ExtensionProperties {
  char name[256];
  uint32_t version;
};

struct QueueFamilyProperties {
  Flags flags;
  uint32_t count, unread[4];
};

struct PhysicalDeviceFeatures2 : Header<1000059000> {
  Bool unread[55] = {};
};

struct PhysicalDeviceProperties2 : Header<1000059001> {
  uint32_t api_version, driver_version, vendor, device, device_type;
  char name[256];
  uint8_t cache_id[16];
  alignas(8) uint32_t earlier_limits[9];
  uint32_t most_allocations, unread[121];
};

struct PhysicalDeviceMemoryProperties2 : Header<1000059006> {
  uint32_t type_count;
  struct {
    Flags flags;
    uint32_t heap;
  } types[32];
  uint32_t heap_count;
  struct {
    uint64_t nbytes;
    Flags flags;
  } heaps[16];
};

struct MemoryAllocateFlagsInfo : Header<1000060000> {
  Flags flags = 2;  // It has an address.
  uint32_t device_mask = 0;
};

struct ExternalMemoryBufferCreateInfo : Header<1000072000> {
  Flags handle_types = kHostAllocation;
};

struct PhysicalDeviceMaintenance3Properties : Header<1000168000> {
  uint32_t most_descriptors = 0;
  uint64_t largest_allocation = 0;
};

struct ImportMemoryHostPointerInfoEXT : Header<1000178000> {
  Flags handle_type = kHostAllocation;
  const void* pointer = nullptr;
};

struct MemoryHostPointerPropertiesEXT : Header<1000178001> {
  uint32_t memory_types = 0;
};

struct PhysicalDeviceExternalMemoryHostPropertiesEXT : Header<1000178002> {
  uint64_t alignment = 0;
};

struct PhysicalDeviceMemoryBudgetPropertiesEXT : Header<1000237000> {
  uint64_t budgets[16] = {}, usages[16] = {};
};

struct BufferDeviceAddressInfo : Header<1000244001> {
  Buffer buffer = nullptr;
};

struct PhysicalDeviceBufferDeviceAddressFeatures : Header<1000257000> {
  Bool has_addresses = false, unread[2] = {};
};

struct PhysicalDeviceShaderIntegerDotProductFeatures : Header<1000280000> {
  Bool has_dot_products = false;
};

struct PhysicalDeviceMaintenance4Properties : Header<1000413001> {
  uint64_t largest_buffer = UINT64_MAX;
};

}  // namespace colibri::vk
