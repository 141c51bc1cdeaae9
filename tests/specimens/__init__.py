"""Tiny random models of a family, and facts about published ones. Each file here has `SPECIMENS` and `PUBLISHED`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

from tests import tiny


@dataclass(frozen=True)
class Specimen:
    model_type: str
    shapes: tuple[dict, dict]  # Each joins `tiny.SHAPE`. Any window, limit or ratio is well below 100 tokens.
    oracle: str | None = None  # transformers' name for it, if that is another.
    build: Callable | None = None  # From transformers' config to a model, if `AutoModelForCausalLM` has none.
    adjust: Callable | None = None  # Called with the random model and a generator, before it is saved.
    # In place of all that: called with a folder and a shape, it writes a model and gives a function from ids to logits.
    save: Callable | None = None
    tolerance: float = 1e-4
    is_design: bool = False  # Whether it has operations that no other has, and so is run on every back end.
    for_converter: dict = field(default_factory=dict)  # Changes to a shape, without which llama.cpp cannot convert it.
    converter_flags: tuple[str, ...] = ()

    def saved(self, folder, shape):
        """Write a model of this shape, and give its oracle."""
        if self.save:
            return self.save(folder, shape)
        oracle = self.oracle or self.model_type
        model = tiny.save_random(folder, oracle, tiny.SHAPE | shape, build=self.build, adjust=self.adjust)
        return functools.partial(tiny.logits_of, model)


def _modules():
    return [importlib.import_module(each.name) for each in pkgutil.iter_modules(__path__, f"{__name__}.")]


def specimens():
    return {specimen.model_type: specimen for module in _modules() for specimen in module.SPECIMENS}


def published():
    return tuple(model for module in _modules() for model in module.PUBLISHED)
