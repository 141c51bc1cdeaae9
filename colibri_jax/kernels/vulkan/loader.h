// Vulkan's loader, which is opened at run time, and this process's one instance.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "api.h"

namespace colibri::vk {

struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check(const char* function, int result);

class Loader {
  void* (*const find_)(Instance, const char*);
  const Instance instance_;

  // Calling it throws a `Failure` if the driver reports one.
  template <typename Result, typename... Parameters>
  class Call {
   public:
    Call(const Loader* loader, const char* name)
        : name_(name), call_(reinterpret_cast<decltype(call_)>(loader->find_(loader->instance_, name))) {}

    Result unchecked(Parameters... arguments) const { return call_(arguments...); }

    auto operator()(Parameters... arguments) const {
      if constexpr (std::is_same_v<Result, int>) {
        check(name_, call_(arguments...));
      } else {
        return call_(arguments...);
      }
    }

   private:
    const char* name_;
    Result (*call_)(Parameters...);
  };

  template <typename Info, typename Handle>
  using Create = Call<int, Device, const Info*, const void*, Handle*>;
  template <typename Handle>
  using Destroy = Call<void, Device, Handle, const void*>;

  Loader();

 public:
  // Throws a `Failure` if the loader or every driver is missing. It is never closed: a driver's threads may outlive us.
  static const Loader& get();

  std::vector<PhysicalDevice> physical_devices() const;

  const Call<int, Instance, uint32_t*, PhysicalDevice*> list_devices{this, "vkEnumeratePhysicalDevices"};
  const Call<int, PhysicalDevice, const char*, uint32_t*, ExtensionProperties*> list_extensions{
      this, "vkEnumerateDeviceExtensionProperties"};
  const Call<void, PhysicalDevice, uint32_t*, QueueFamilyProperties*> list_families{
      this, "vkGetPhysicalDeviceQueueFamilyProperties"};
  const Call<void, PhysicalDevice, PhysicalDeviceProperties2*> properties{this, "vkGetPhysicalDeviceProperties2"};
  const Call<void, PhysicalDevice, PhysicalDeviceFeatures2*> features{this, "vkGetPhysicalDeviceFeatures2"};
  const Call<void, PhysicalDevice, PhysicalDeviceMemoryProperties2*> memory_properties{
      this, "vkGetPhysicalDeviceMemoryProperties2"};

  const Call<int, PhysicalDevice, const DeviceCreateInfo*, const void*, Device*> new_device{this, "vkCreateDevice"};
  const Call<void, Device, const void*> delete_device{this, "vkDestroyDevice"};
  const Call<void, Device, uint32_t, uint32_t, Queue*> queue{this, "vkGetDeviceQueue"};

  const Create<BufferCreateInfo, Buffer> new_buffer{this, "vkCreateBuffer"};
  const Destroy<Buffer> delete_buffer{this, "vkDestroyBuffer"};
  const Create<MemoryAllocateInfo, DeviceMemory> allocate{this, "vkAllocateMemory"};
  const Destroy<DeviceMemory> free{this, "vkFreeMemory"};
  const Call<void, Device, Buffer, MemoryRequirements*> requirements{this, "vkGetBufferMemoryRequirements"};
  const Call<int, Device, Flags, const void*, MemoryHostPointerPropertiesEXT*> host_pointer_properties{
      this, "vkGetMemoryHostPointerPropertiesEXT"};
  const Call<int, Device, Buffer, DeviceMemory, uint64_t> bind_memory{this, "vkBindBufferMemory"};
  const Call<int, Device, DeviceMemory, uint64_t, uint64_t, Flags, void**> map{this, "vkMapMemory"};
  const Call<Address, Device, const BufferDeviceAddressInfo*> address_of{this, "vkGetBufferDeviceAddress"};

  const Create<ShaderModuleCreateInfo, ShaderModule> new_module{this, "vkCreateShaderModule"};
  const Destroy<ShaderModule> delete_module{this, "vkDestroyShaderModule"};
  const Create<PipelineLayoutCreateInfo, PipelineLayout> new_layout{this, "vkCreatePipelineLayout"};
  const Destroy<PipelineLayout> delete_layout{this, "vkDestroyPipelineLayout"};
  const Call<int, Device, const void*, uint32_t, const ComputePipelineCreateInfo*, const void*, Pipeline*>
      new_pipelines{this, "vkCreateComputePipelines"};
  const Destroy<Pipeline> delete_pipeline{this, "vkDestroyPipeline"};

  const Create<CommandPoolCreateInfo, CommandPool> new_pool{this, "vkCreateCommandPool"};
  const Destroy<CommandPool> delete_pool{this, "vkDestroyCommandPool"};
  const Call<int, Device, const CommandBufferAllocateInfo*, CommandBuffer*> new_commands{this,
                                                                                         "vkAllocateCommandBuffers"};
  const Call<int, CommandBuffer, const CommandBufferBeginInfo*> begin{this, "vkBeginCommandBuffer"};
  const Call<int, CommandBuffer> end{this, "vkEndCommandBuffer"};
  const Call<void, CommandBuffer, uint32_t, Pipeline> bind_pipeline{this, "vkCmdBindPipeline"};
  const Call<void, CommandBuffer, PipelineLayout, Flags, uint32_t, uint32_t, const void*> push{this,
                                                                                               "vkCmdPushConstants"};
  const Call<void, CommandBuffer, Buffer, uint64_t> dispatch_indirect{this, "vkCmdDispatchIndirect"};
  const Call<void, CommandBuffer, Buffer, Buffer, uint32_t, const BufferCopy*> copy{this, "vkCmdCopyBuffer"};
  const Call<void, CommandBuffer, Flags, Flags, Flags, uint32_t, const MemoryBarrier*, uint32_t, const void*, uint32_t,
             const void*>
      barrier{this, "vkCmdPipelineBarrier"};

  const Create<FenceCreateInfo, Fence> new_fence{this, "vkCreateFence"};
  const Destroy<Fence> delete_fence{this, "vkDestroyFence"};
  const Call<int, Queue, uint32_t, const SubmitInfo*, Fence> submit{this, "vkQueueSubmit"};
  const Call<int, Device, uint32_t, const Fence*, Bool, uint64_t> wait_for_fences{this, "vkWaitForFences"};
  const Call<int, Device, uint32_t, const Fence*> reset_fences{this, "vkResetFences"};
};

}  // namespace colibri::vk
