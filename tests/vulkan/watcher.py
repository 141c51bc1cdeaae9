"""Put watcher.cc between this process and the Vulkan loader."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

LOADER = "libvulkan.so.1"
NEEDS = "mesa-vulkan-drivers, vulkan-validationlayers, libvulkan-dev and glslang-tools"
COUNTS = (
    "submissions",
    "recordings",
    "allocated_bytes",
    "peak_bytes",
    "allocations",
    "peak_allocations",
    "largest_bytes",
)
FAULTS = "submissions_left", "waits_left", "allocations_left", "carve_out_bytes"


class Watched(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_int64) for name in (*COUNTS, *FAULTS)), ("complaint", ctypes.c_char * 2048))


def has_needs():
    shared = "vulkan/explicit_layer.d/VkLayer_khronos_validation.json", "vulkan/icd.d/lvp_icd*.json"
    has_files = all(any(Path("/usr/share").glob(pattern)) for pattern in shared)
    return has_files and Path("/usr/include/vulkan").exists() and bool(shutil.which("glslangValidator"))


def install():
    """It has the loader's name, so whatever opens the loader from now on gets it instead."""
    real = Path(subprocess.check_output(["c++", f"-print-file-name={LOADER}"], text=True).strip()).resolve()
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++17", "-shared", "-fPIC", f'-DLOADER="{real}"', f"-Wl,-soname,{LOADER}"
        built = Path(folder, "watcher.so")
        subprocess.run(["c++", *flags, Path(__file__).with_suffix(".cc"), "-o", built, "-ldl"], check=True)
        return Watched.in_dll(ctypes.CDLL(built), "watched")
