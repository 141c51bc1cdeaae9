"""Every encoder's family, by the names that sources and stores have for it."""

import importlib
from typing import Any

from colibri_jax.models.encoders import families
from colibri_jax.models.family import Family

# Only the file that is asked for is imported. Each has its `FAMILIES`.
FILES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), "bert"),
    **dict.fromkeys(("modernbert", "modern-bert"), "modernbert"),
    "deberta-v2": "deberta",
    "laya": "laya",
    "gliner2": "gliner2",
    **dict.fromkeys(("qwen3_embedder", "qwen2_embedder", "llama_embedder", "mistral_embedder"), "decoders"),
    "clef": "clef",
}


def encoders_named(name: str) -> tuple[Family[Any], ...]:
    """Those of the file that has this name, if any has."""
    return importlib.import_module(f"{families.__name__}.{FILES[name]}").FAMILIES if name in FILES else ()
