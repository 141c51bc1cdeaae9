"""The steps that differ for a Vulkan device, which computes experts and nothing else."""

from collections.abc import Iterator

from colibri_jax.gpu.vulkan import Kind, VulkanGpu, list_devices
from colibri_jax.plan.devices import find_vulkan
from colibri_jax.settings.schema import Settings
from experiments.gpu.steps import Check, Figures
from experiments.gpu.workloads import Workload


class VulkanMemory:
    """A driver's budget falls as any process takes memory."""

    def __init__(self, workload: Workload) -> None:
        self.index = chosen_device(workload).listed.index

    def memory(self) -> tuple[int]:
        return (list_devices()[self.index].free_bytes,)


def chosen_device(workload: Workload) -> VulkanGpu:
    gpu = find_vulkan(Settings.parse({"device": workload.vulkan}))
    assert gpu
    return gpu


def check_device(workload: Workload) -> Iterator[Figures | Check]:
    gpu = chosen_device(workload)
    listed, arithmetic = gpu.listed, gpu.access.arithmetic
    if listed.kind == Kind.SOFTWARE and not workload.is_emulated:
        yield Check("device", False, f"{listed.label} is software, whose speed means nothing. Pass --rehearse.")
        return
    yield {"gpu": listed.label, "kind": listed.kind.name.lower(), "spare_bytes": listed.free_bytes}
    yield {
        "fusion": arithmetic.fusion.name,
        "dot_products": arithmetic.uses_dot_products,
        "imports": gpu.access.imports,
    }
    yield Check("bits of an expert", gpu.is_exact)
