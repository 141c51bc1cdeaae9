"""What is kept, and what is declared by hand, against its source."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from colibri_jax.kernels.vulkan import compiling

API = Path(compiling.__file__).with_name("api.h")
OP_DECORATE, NO_CONTRACTION, ROUNDING_OPERATIONS = 71, 42, {129: "OpFAdd", 131: "OpFSub", 133: "OpFMul"}
CONSTANTS = {
    "kVersion12": "API_VERSION_1_2",
    "kComputeQueue": "QUEUE_COMPUTE_BIT",
    "kGraphicsQueue": "QUEUE_GRAPHICS_BIT",
    "kDeviceLocal": "MEMORY_PROPERTY_DEVICE_LOCAL_BIT",
    "kHostVisible": "MEMORY_PROPERTY_HOST_VISIBLE_BIT",
    "kHostCoherent": "MEMORY_PROPERTY_HOST_COHERENT_BIT",
    "kHostCached": "MEMORY_PROPERTY_HOST_CACHED_BIT",
    "kHostStage": "PIPELINE_STAGE_HOST_BIT",
    "kHostRead": "ACCESS_HOST_READ_BIT",
    "kShaderRead": "ACCESS_SHADER_READ_BIT",
    "kShaderWrite": "ACCESS_SHADER_WRITE_BIT",
}
# The validation layer checks what goes to the driver. These come from it.
FIELDS = {
    "PhysicalDeviceProperties2": {
        "device_type": "properties.deviceType",
        "name": "properties.deviceName",
        "most_allocations": "properties.limits.maxMemoryAllocationCount",
    },
    "PhysicalDeviceMemoryProperties2": {
        "types[1].heap": "memoryProperties.memoryTypes[1].heapIndex",
        "heap_count": "memoryProperties.memoryHeapCount",
        "heaps[1].flags": "memoryProperties.memoryHeaps[1].flags",
    },
    "PhysicalDeviceMaintenance3Properties": {"largest_allocation": "maxMemoryAllocationSize"},
    "PhysicalDeviceMemoryBudgetPropertiesEXT": {"budgets": "heapBudget", "usages": "heapUsage"},
    "MemoryRequirements": {"memory_types": "memoryTypeBits"},
}


def instructions(path):
    words, at = np.fromfile(path, np.uint32).tolist(), 5
    while at < len(words):
        yield words[at] & 0xFFFF, words[at + 1 : at + (words[at] >> 16)]
        at += words[at] >> 16


def test_the_spirv_was_built_from_the_sources(tmp_path):
    record = json.loads((compiling.KEPT / "record.json").read_text())
    assert record["digest"] == compiling.digest(compiling.KEPT), "Run python -m colibri_jax.kernels.vulkan.compiling."
    if record["compiler"] != compiling.compiler_version():
        pytest.skip(f"Only {record['compiler']} gives the same bytes.")
    compiling.compile_into(tmp_path)
    assert compiling.digest(tmp_path) == record["digest"]


@pytest.mark.parametrize("name", compiling.MODULES)
def test_no_driver_may_fuse_or_reorder_a_sum_or_product(name):
    found = list(instructions(compiling.KEPT / f"{name}.spv"))
    precise = {operands[0] for code, operands in found if code == OP_DECORATE and operands[1] == NO_CONTRACTION}
    rounding = {operands[1] for code, operands in found if code in ROUNDING_OPERATIONS}
    assert rounding and rounding <= precise


def test_the_declarations_agree_with_khronos(tmp_path):
    claims = [f"{ours} == VK_{theirs}" for ours, theirs in CONSTANTS.items()]
    for name, number in re.findall(r"^struct (\w+)(?: : Header<(\d+)>)? {", API.read_text(), re.MULTILINE):
        claims += [f"sizeof({name}) == sizeof(Vk{name})"] * (name != "Header")
        if number:
            constant = re.sub(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[0-9])(?=[A-Z])", "_", name).upper()
            claims.append(f"{number} == VK_STRUCTURE_TYPE_{constant}")
    for name, fields in FIELDS.items():
        claims += [f"offsetof({name}, {ours}) == offsetof(Vk{name}, {theirs})" for ours, theirs in fields.items()]
    lines = [f'#include "{API}"', "#include <vulkan/vulkan_core.h>", "using namespace colibri::vk;"]
    (source := tmp_path / "claims.cc").write_text("\n".join([*lines, *(f"static_assert({each});" for each in claims)]))
    done = subprocess.run(["c++", "-std=c++17", "-w", "-fsyntax-only", source], capture_output=True, text=True)
    assert len(claims) > 60 and done.returncode == 0, done.stderr
