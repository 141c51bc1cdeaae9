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
    RecordError,
    SettingsError,
    StoreError,
)

if TYPE_CHECKING:
    from colibri_jax.api.loading import load
    from colibri_jax.api.model import Model
    from colibri_jax.api.packed_expert import PackedExpert, apply_expert
    from colibri_jax.api.probing.edits import Edit
    from colibri_jax.api.probing.lens import LogitLens
    from colibri_jax.api.probing.recording import Recording
    from colibri_jax.api.stream import Stream
    from colibri_jax.api.tokenizer import Tokenizer
    from colibri_jax.generation.answer import Candidate, Completion, ToolCall
    from colibri_jax.generation.decision import Decision
    from colibri_jax.generation.encoders.reranking import Ranked
    from colibri_jax.generation.questions.answers import Answers
    from colibri_jax.lab.ablations.ablation import ablate
    from colibri_jax.lab.ablations.report import Report, read_report
    from colibri_jax.lab.traces.trace import Trace, read_trace
    from colibri_jax.models.pure import Params, expert, forward, route
    from colibri_jax.store.parameters import read_params
    from colibri_jax.tiers.policies import Policy
    from colibri_jax.tiers.prefetchers import Prefetcher

__version__ = VERSION
__all__ = [
    "Answers",
    "BudgetError",
    "Candidate",
    "ColibriError",
    "Completion",
    "Decision",
    "Edit",
    "LogitLens",
    "MachineError",
    "Model",
    "ModelError",
    "PackedExpert",
    "Params",
    "Policy",
    "Prefetcher",
    "PromptError",
    "Ranked",
    "RecordError",
    "Recording",
    "Report",
    "SettingsError",
    "StoreError",
    "Stream",
    "Tokenizer",
    "ToolCall",
    "Trace",
    "ablate",
    "apply_expert",
    "expert",
    "forward",
    "load",
    "read_params",
    "read_report",
    "read_trace",
    "route",
]

_LAZY = {
    "generation.decision": ["Decision"],
    "generation.questions.answers": ["Answers"],
    "generation.answer": ["Candidate", "Completion", "ToolCall"],
    "generation.encoders.reranking": ["Ranked"],
    "api.loading": ["load"],
    "api.model": ["Model"],
    "api.packed_expert": ["PackedExpert", "apply_expert"],
    "api.probing.edits": ["Edit"],
    "api.probing.lens": ["LogitLens"],
    "api.probing.recording": ["Recording"],
    "api.stream": ["Stream"],
    "api.tokenizer": ["Tokenizer"],
    "lab.ablations.ablation": ["ablate"],
    "lab.ablations.report": ["Report", "read_report"],
    "lab.traces.trace": ["Trace", "read_trace"],
    "models.pure": ["Params", "expert", "forward", "route"],
    "store.parameters": ["read_params"],
    "tiers.policies": ["Policy"],
    "tiers.prefetchers": ["Prefetcher"],
}


def __getattr__(name: str) -> Any:
    if (module := next((module for module, names in _LAZY.items() if name in names), None)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
