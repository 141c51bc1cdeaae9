"""Routed experts on a Vulkan device, with the bits that the CPU's kernels give. The rest of a model stays on the CPU.

`shaders/` has the sources and `spirv/` what `compiling.py` makes of them. `programs.py` specializes those for a kind of
expert, `experts.cc` runs them, and `queue.py` is Python's side of that.
"""
