"""Compile the shaders into the SPIR-V that is kept, so that installing takes no shader compiler.

python -m colibri_jax.kernels.vulkan.compiling    # after a change to shaders/; it needs glslangValidator
"""

import hashlib
import json
import subprocess
from pathlib import Path

COMPILER = "glslangValidator"
SOURCES, KEPT = Path(__file__).with_name("shaders"), Path(__file__).with_name("spirv")
MODULES = {
    "prepare": ["prepare.comp"],
    "product": ["product.comp"],
    "product_by_dots": ["product.comp", "-DINTEGER_DOT_PRODUCT"],
}


def compile_into(folder: Path) -> None:
    for name, arguments in MODULES.items():
        command = [COMPILER, "--quiet", "--target-env", "vulkan1.2", "-g0", *arguments, "-o", f"{folder / name}.spv"]
        subprocess.run(command, cwd=SOURCES, check=True)
    record = {"compiler": compiler_version(), "digest": digest(folder)}
    (folder / "record.json").write_text(json.dumps(record, indent=2) + "\n")


def compiler_version() -> str:
    return subprocess.check_output([COMPILER, "--version"], text=True).splitlines()[0]


def digest(folder: Path) -> str:
    """Of the sources together with the modules in this folder."""
    files = [*sorted(SOURCES.iterdir()), *sorted(folder.glob("*.spv"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


if __name__ == "__main__":
    compile_into(KEPT)
