"""Finding a family without importing the others."""

import importlib
import subprocess
import sys

from colibri_jax.models import families, registry
from colibri_jax.models.registry import find_family


def test_each_name_has_one_file_and_finds_its_first_family_there():
    for kind in "gguf", "safetensors":
        claims = {}
        for file in registry._FILES:
            for family in importlib.import_module(f"{families.__name__}.{file}").FAMILIES:
                for name in registry._names(family, kind):
                    first_file, first = claims.setdefault(name, (file, family))
                    assert first_file == file
                    assert find_family(name, kind, "") is find_family(f"{name}_text", kind, "") is first


def test_a_start_imports_only_the_family_that_it_needs():
    program = f"""
import sys
import colibri_jax.cli.run
from colibri_jax.models.registry import find_family
find_family("qwen3moe", "gguf", "")
print(*(name.rpartition(".")[2] for name in sys.modules if name.startswith("{families.__name__}.")))
"""
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert {"qwen"} <= set(imported.split()) <= {"qwen", "qwen3_next", "qwen3_vl"}
