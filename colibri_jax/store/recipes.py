"""Well-known models by their short names. checkpoints/recipes.toml lists them, and is installed beside this file."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from colibri_jax.notation.sizes import parse_size

FILE = Path(__file__).with_name("recipes.toml")
GENERATE = "generate"


@dataclass(frozen=True)
class Recipe:
    name: str
    family: str
    source: str  # A Hugging Face name, with a tag for a GGUF.
    encoding: str
    size_bytes: int  # Of the store.
    least_memory_bytes: int  # To import and run it with the default settings.
    was_run: bool  # With its real weights.
    use: str = GENERATE  # What it is made for: this, or to embed or to rerank.


@cache
def recipes() -> dict[str, Recipe]:
    def recipe(
        name: str, family: str, source: str, encoding: str, size: str, least_memory: str, run: bool, use: str = GENERATE
    ) -> Recipe:
        return Recipe(name, family, source, encoding, parse_size(size), parse_size(least_memory), run, use)

    return {name: recipe(name, **entry) for name, entry in tomllib.loads(FILE.read_text(encoding="utf-8")).items()}


def language_recipes() -> dict[str, Recipe]:
    return {name: recipe for name, recipe in recipes().items() if recipe.use == GENERATE}
