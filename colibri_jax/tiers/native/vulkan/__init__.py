"""A GPU's tier on a Vulkan device. The step is the CPU's, and hands the experts that the device has to its queue."""
