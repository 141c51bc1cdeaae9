"""Builds the C++ kernels and tier, which setup.cfg cannot describe: each instruction set's file has its own flags."""

import importlib.util
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# The compiler may not fuse a multiply and an add on its own: the source alone fixes how a result is rounded.
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-DNDEBUG",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-pthread",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# GCC 12 warns about its own intrinsics.
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-Wno-uninitialized"]
X86 = {
    "isa_avx2.cc": AVX2,
    "isa_avx512bw.cc": AVX512,
    "isa_avx512.cc": [*AVX512, "-mavx512vnni"],
    "isa_avx512bf16.cc": [*AVX512, "-mavx512bf16", "-Wno-unused-function"],
}
ARM = {"isa_neon.cc": ["-march=armv8.2-a+dotprod"]}
OWN_FLAGS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), {})


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def build_extension(self, extension: Extension) -> None:
        (jaxlib,) = importlib.util.find_spec("jaxlib").submodule_search_locations
        flags = [*FLAGS, "-isystem", str(Path(jaxlib, "include"))]
        foreign = {*X86, *ARM} - OWN_FLAGS.keys()
        sources = [source for source in extension.sources if Path(source).name not in foreign]

        def compile_one(source: str) -> str:
            own = OWN_FLAGS.get(Path(source).name, [])
            return self.compiler.compile([source], output_dir=self.build_temp, extra_postargs=flags + own)[0]

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            objects = list(pool.map(compile_one, sources))
        target = self.get_ext_fullpath(extension.name)
        self.compiler.link_shared_object(objects, target, extra_postargs=["-pthread", "-ldl"], target_lang="c++")


class AnyPythonWheel(bdist_wheel):
    """The libraries are loaded with ctypes and use nothing of Python's, so one wheel serves every version."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def library(package: str, name: str) -> Extension:
    folder = Path(*package.split("."))
    return Extension(
        f"{package}.{name}",
        sources=sorted(map(str, folder.rglob("*.cc"))),
        depends=sorted(map(str, Path("colibri_jax").rglob("*.h"))),
    )


setup(
    ext_modules=[
        library("colibri_jax.kernels.cpu", "libcolibri"),
        library("colibri_jax.kernels.cuda", "liblauncher"),
        library("colibri_jax.kernels.vulkan", "libexperts"),
        library("colibri_jax.tiers.native", "libtier"),
    ],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
