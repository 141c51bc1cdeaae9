#include "gpu.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>
#include <utility>

namespace colibri::vk {
namespace {

constexpr char kDotProducts[] = "VK_KHR_shader_integer_dot_product", kImports[] = "VK_EXT_external_memory_host";
constexpr uint32_t kIntegratedGpu = 1, kSoftware = 4;  // As `Kind` in gpu/vulkan.py.

std::set<std::string> extensions_of(PhysicalDevice device) {
  const Loader& loader = Loader::get();
  uint32_t count;
  loader.list_extensions(device, nullptr, &count, nullptr);
  std::vector<ExtensionProperties> listed(count);
  if (count) loader.list_extensions(device, nullptr, &count, listed.data());
  std::set<std::string> names;
  for (const ExtensionProperties& each : listed) names.insert(each.name);
  return names;
}

template <typename First, typename Added>
void chain(First& first, Added& added) {
  added.next = std::exchange(first.next, &added);
}

// A device that shares the host's memory reads all heaps alike, and its local one may be a small carve-out.
uint32_t experts_heap(const PhysicalDeviceMemoryProperties2& memory, uint32_t device_type) {
  const Flags wanted = device_type == kIntegratedGpu || device_type == kSoftware ? 0 : kDeviceLocal;
  const auto rank = [&](const auto& heap) { return std::pair(heap.flags & wanted, heap.nbytes); };
  const auto is_less = [&](const auto& one, const auto& other) { return rank(one) < rank(other); };
  return std::max_element(memory.heaps, memory.heaps + memory.heap_count, is_less) - memory.heaps;
}

// The family and its number of queues, which is zero if none computes. One that does not draw leaves the screen alone.
std::pair<uint32_t, uint32_t> compute_family(PhysicalDevice device) {
  uint32_t count;
  Loader::get().list_families(device, &count, nullptr);
  std::vector<QueueFamilyProperties> families(count);
  Loader::get().list_families(device, &count, families.data());
  for (Flags unwanted : {kGraphicsQueue, 0u}) {
    for (uint32_t index = 0; index < count; ++index) {
      if ((families[index].flags & (kComputeQueue | unwanted)) == kComputeQueue) return {index, families[index].count};
    }
  }
  return {0, 0};
}

}  // namespace

Facts facts_of(PhysicalDevice device) {
  const Loader& loader = Loader::get();
  const std::set<std::string> extensions = extensions_of(device);
  PhysicalDeviceProperties2 properties{};
  PhysicalDeviceMaintenance3Properties allocations;
  PhysicalDeviceMaintenance4Properties buffers;
  PhysicalDeviceExternalMemoryHostPropertiesEXT imports;
  loader.properties(device, &properties);
  Facts facts{{}, int32_t(properties.device_type), properties.api_version, properties.driver_version};
  std::memcpy(facts.name, properties.name, sizeof facts.name);
  if (properties.api_version < kVersion12) return facts;

  chain(properties, allocations);
  if (extensions.count("VK_KHR_maintenance4")) chain(properties, buffers);
  if (extensions.count(kImports)) chain(properties, imports);
  loader.properties(device, &properties);
  facts.largest_buffer_bytes = std::min({allocations.largest_allocation, buffers.largest_buffer, uint64_t{INT64_MAX}});
  facts.most_allocations = properties.most_allocations;
  facts.import_alignment = imports.alignment;

  PhysicalDeviceFeatures2 features;
  PhysicalDeviceBufferDeviceAddressFeatures addresses;
  PhysicalDeviceShaderIntegerDotProductFeatures dots;
  chain(features, addresses);
  if (extensions.count(kDotProducts)) chain(features, dots);
  loader.features(device, &features);
  facts.is_usable = addresses.has_addresses && compute_family(device).second;
  facts.has_dot_products = dots.has_dot_products;

  PhysicalDeviceMemoryProperties2 memory{};
  PhysicalDeviceMemoryBudgetPropertiesEXT budget;
  facts.reports_budget = extensions.count("VK_EXT_memory_budget");
  if (facts.reports_budget) chain(memory, budget);
  loader.memory_properties(device, &memory);
  const uint32_t heap = experts_heap(memory, properties.device_type);
  facts.heap_bytes = memory.heaps[heap].nbytes;
  facts.free_bytes = facts.reports_budget ? budget.budgets[heap] - budget.usages[heap] : facts.heap_bytes;
  return facts;
}

Gpu::Gpu(const Options& options) : options(options) {
  const PhysicalDevice physical = loader.physical_devices().at(options.index);
  PhysicalDeviceProperties2 properties{};
  loader.properties(physical, &properties);
  loader.memory_properties(physical, &memory_);
  experts_heap_ = experts_heap(memory_, properties.device_type);
  std::tie(family_, queue_count_) = compute_family(physical);
  const float priorities[] = {1, 0.5};  // For the experts, and for uploads.
  DeviceQueueCreateInfo queues;
  queues.family = family_, queues.count = queue_count_ = std::min(queue_count_, 2u), queues.priorities = priorities;

  DeviceCreateInfo info;
  PhysicalDeviceBufferDeviceAddressFeatures addresses;
  PhysicalDeviceShaderIntegerDotProductFeatures dots;
  std::vector<const char*> extensions;
  addresses.has_addresses = dots.has_dot_products = true;
  chain(info, addresses);
  if (options.uses_dot_products) chain(info, dots), extensions.push_back(kDotProducts);
  if (options.imports) extensions.push_back(kImports);
  info.families = &queues, info.extension_count = extensions.size(), info.extensions = extensions.data();
  loader.new_device(physical, &info, nullptr, &device);
}

Memory::Memory(Gpu& gpu, int64_t nbytes, Use use) : gpu_(gpu) { allocate(nbytes, use, nullptr); }

Memory::Memory(Gpu& gpu, int64_t nbytes, const void* host_memory) : gpu_(gpu) {
  allocate(nbytes, kStaging, host_memory);
}

void Memory::allocate(int64_t nbytes, Use use, const void* host_memory) try {
  const Loader& loader = gpu_.loader;
  const Options& limits = gpu_.options;
  counted_bytes_ = nbytes;
  const int64_t total_bytes = gpu_.allocated_bytes += nbytes, count = ++gpu_.allocation_count;
  if (total_bytes > limits.budget_bytes) throw Failure("an allocation would pass the budget");
  if (count > limits.most_allocations) throw Failure("an allocation would pass the limit on their number");
  if (nbytes > limits.largest_buffer_bytes) throw Failure("a buffer would pass the limit on its size");

  BufferCreateInfo described;
  ExternalMemoryBufferCreateInfo external;
  described.nbytes = nbytes;
  if (host_memory) chain(described, external), described.usage = kStorage | kHasAddress;
  Buffer new_buffer;  // A call that fails may leave anything in its output, which `release` must not see.
  loader.new_buffer(gpu_.device, &described, nullptr, &new_buffer);
  buffer = new_buffer;
  MemoryRequirements needed;
  loader.requirements(gpu_.device, buffer, &needed);

  MemoryAllocateInfo info;
  MemoryAllocateFlagsInfo with_address;
  ImportMemoryHostPointerInfoEXT imported;
  chain(info, with_address);
  if (host_memory) {
    MemoryHostPointerPropertiesEXT importable;
    loader.host_pointer_properties(gpu_.device, kHostAllocation, host_memory, &importable);
    if (needed.nbytes > described.nbytes) throw Failure("the driver wants a slot to be longer");
    needed.memory_types &= importable.memory_types, needed.nbytes = nbytes, imported.pointer = host_memory;
    chain(info, imported);
  }
  info.nbytes = needed.nbytes, info.memory_type = best_type(needed.memory_types, use, needed.nbytes);
  DeviceMemory new_memory;
  loader.allocate(gpu_.device, &info, nullptr, &new_memory);
  memory_ = new_memory;
  loader.bind_memory(gpu_.device, buffer, memory_, 0);
  if (use != kOnDevice && !host_memory) {
    loader.map(gpu_.device, memory_, 0, nbytes, 0, reinterpret_cast<void**>(&mapped));
  }
  BufferDeviceAddressInfo asked;
  asked.buffer = buffer;
  address = loader.address_of(gpu_.device, &asked);
} catch (...) {
  release();
  throw;
}

// Drivers list the plainer and faster types first. The heap that both sides reach may be as small as 256 MiB.
uint32_t Memory::best_type(uint32_t allowed, Use use, uint64_t nbytes) const {
  constexpr uint64_t kSharedHeapDivisor = 4;
  const auto& memory = gpu_.memory_;
  const Flags needed = use == kOnDevice ? 0 : kHostVisible | kHostCoherent;
  const auto is_preferred = [&](Flags flags, uint32_t heap) {
    if (use == kOnDevice) return heap == gpu_.experts_heap_;
    if (use == kForHostToRead) return (flags & kHostCached) != 0;
    if (use == kStaging) return !(flags & kDeviceLocal);
    return flags & kDeviceLocal && nbytes <= memory.heaps[heap].nbytes / kSharedHeapDivisor;
  };
  for (bool insists : {true, false}) {
    for (uint32_t type = 0; type < memory.type_count; ++type) {
      const auto [flags, heap] = memory.types[type];
      if (allowed >> type & 1 && (flags & needed) == needed && (!insists || is_preferred(flags, heap))) return type;
    }
  }
  throw Failure("no type of memory suits a buffer");
}

void Memory::release() {
  gpu_.loader.delete_buffer(gpu_.device, buffer, nullptr);
  gpu_.loader.free(gpu_.device, memory_, nullptr);
  gpu_.allocated_bytes -= counted_bytes_, --gpu_.allocation_count;
}

Commands::Commands(Gpu& gpu, uint32_t queue_index) : gpu_(gpu) {
  gpu.loader.queue(gpu.device, gpu.family_, std::min(queue_index, gpu.queue_count_ - 1), &queue_);
  CommandPoolCreateInfo pool;
  const FenceCreateInfo fence;
  pool.family = gpu.family_;
  gpu.loader.new_pool(gpu.device, &pool, nullptr, &pool_);
  gpu.loader.new_fence(gpu.device, &fence, nullptr, &fence_);
}

Commands::~Commands() {
  if (is_running_) gpu_.loader.wait_for_fences.unchecked(gpu_.device, 1, &fence_, true, UINT64_MAX);
  gpu_.loader.delete_fence(gpu_.device, fence_, nullptr);
  gpu_.loader.delete_pool(gpu_.device, pool_, nullptr);
}

CommandBuffer Commands::add() {
  CommandBufferAllocateInfo info;
  CommandBuffer commands;
  info.pool = pool_;
  gpu_.loader.new_commands(gpu_.device, &info, &commands);
  return commands;
}

void Commands::record(CommandBuffer commands, const std::function<void()>& add_commands) const {
  const CommandBufferBeginInfo info;
  gpu_.loader.begin(commands, &info);
  add_commands();
  gpu_.loader.end(commands);
}

void Commands::submit(CommandBuffer commands) {
  SubmitInfo info;
  info.commands = &commands;
  const std::lock_guard lock(gpu_.submitting_);
  gpu_.loader.submit(queue_, 1, &info, fence_);
  is_running_ = true;
}

// A wait on a device that is lost must end in a finite time, says the specification.
void Commands::wait() {
  if (!std::exchange(is_running_, false)) return;
  gpu_.loader.wait_for_fences(gpu_.device, 1, &fence_, true, UINT64_MAX);
  gpu_.loader.reset_fences(gpu_.device, 1, &fence_);
}

}  // namespace colibri::vk
