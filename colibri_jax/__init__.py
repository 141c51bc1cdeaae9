"""Run language models far larger than memory.

Importing this package imports no JAX, parses no flags and changes no setting.
"""

import importlib
from typing import TYPE_CHECKING, Any

from colibri_jax._version import VERSION
from colibri_jax.errors import (
    BudgetError,
    ColibriError,
    MachineError,
    ModelError,
    PromptError,
    SettingsError,
    StoreError,
)

if TYPE_CHECKING:
    from colibri_jax.engine.generation import Completion
    from colibri_jax.engine.loading import load
    from colibri_jax.engine.model import Model, Stream

__version__ = VERSION
__all__ = [
    "BudgetError",
    "ColibriError",
    "Completion",
    "MachineError",
    "Model",
    "ModelError",
    "PromptError",
    "SettingsError",
    "StoreError",
    "Stream",
    "load",
]

_LAZY = {"Completion": "generation", "load": "loading", "Model": "model", "Stream": "model"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.engine.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
