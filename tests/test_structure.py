"""Rules of the layout that import-linter cannot state."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

import colibri_jax

ROOT = Path(colibri_jax.__file__).parent
# Python's own, and what notebooks and the standard library name with an underscore although it is for all to use.
PUBLIC = {"_replace", "_asdict", "_fields", "_make", "_exit", "_repr_html_", "_version"}


@pytest.fixture(scope="module")
def trees():
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC


def foreign_private_names(trees):
    """Private attributes that a package reads and never defines, and private names that it imports from another."""
    defined, used = defaultdict(set), set()
    for path, tree in trees.items():
        package = path.parts[0]
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), attr=name) | ast.FunctionDef(name=name):
                    defined[package].add(name)
                case ast.Name(id=name, ctx=ast.Store()):
                    defined[package].add(name)
                case ast.Attribute(attr=name) if is_private(name):
                    used.add((path, name))
                case ast.ImportFrom(module=str(module)) if re.match(rf"colibri_jax\.(?!{package}\b)", module):
                    yield from ((str(path), alias.name) for alias in node.names if is_private(alias.name))
    ours = set().union(*defined.values())
    yield from ((str(path), name) for path, name in used if name in ours and name not in defined[path.parts[0]])


def test_no_package_uses_anothers_private_name(trees):
    assert not list(foreign_private_names(trees))


def test_that_rule_catches_an_attribute_and_an_import(trees):
    intruder = ast.parse("from colibri_jax.plan.plan import _JSON_KEYS\nmodel._engine.close()")
    found = foreign_private_names({**trees, Path("cli/new.py"): intruder})
    assert set(found) == {("cli/new.py", "_JSON_KEYS"), ("cli/new.py", "_engine")}


def files_with(pattern):
    return {str(path.relative_to(ROOT)) for path in ROOT.rglob("*.py") if re.search(pattern, path.read_text())}


def test_one_file_uses_private_parts_of_jax():
    assert files_with(r"jax\._src|jaxlib(\.| import )_[a-z]") == {"engine/distributed/jax_internals.py"}


def test_no_code_tells_back_ends_apart_by_name_or_class():
    assert files_with(r"""kernels [!=]= |[!=]= ["']jax["']|isinstance\(.*(Ops|Backend)\b""") == set()
