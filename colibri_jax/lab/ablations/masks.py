"""Masked experts as a spec writes them: `3:0,5 10-12:1` or `all:0-7`, the layers before each colon."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from colibri_jax.api.model import Model, runtime_of
from colibri_jax.errors import SettingsError
from colibri_jax.store.outline import Outline

MAX_CHARACTERS = 16_384
_NUMBERS = r"\d{1,4}(?:-\d{1,4})?(?:,\d{1,4}(?:-\d{1,4})?)*"
_GROUP = re.compile(rf"(all|{_NUMBERS}):({_NUMBERS})", re.ASCII)


def parse_mask(value: Any) -> str | None:
    """The text without needless spaces, or None for `none`."""
    if isinstance(value, str) and len(value) > MAX_CHARACTERS:
        raise SettingsError(f"It has more than {MAX_CHARACTERS} characters, the limit.")
    groups = re.sub(r" ?([:,-]) ?", r"\1", " ".join(str(value).lower().replace(";", " ").split())).split()
    if groups == ["none"]:
        return None
    if not (isinstance(value, str) and groups and all(map(_GROUP.fullmatch, groups))):
        raise SettingsError(
            f'{value!r:.80} is not LAYERS:EXPERTS, such as "3:0,5 10-12:1" or "all:0-7". In a list, put each in quotes.'
        )
    for first, last in re.findall(r"(\d+)-(\d+)", text := " ".join(groups)):
        if int(first) > int(last):
            raise SettingsError(f"The range {first}-{last} runs backwards.")
    return text


def mask_text(masks: Mapping[Any, Any]) -> str:
    """What `Model.intervene` takes, as a spec writes it."""
    groups = (
        f"{layer}:{','.join(map(str, experts)) if isinstance(experts, Iterable) else experts}"
        for layer, experts in masks.items()
    )
    return " ".join(groups) or "none"


def experts_by_layer(text: str, outline: Outline) -> dict[int, list[int]]:
    routed = [layer for layer, stage in enumerate(outline.stages.experts) if stage]
    if not routed:
        raise SettingsError(f"masked_experts needs a model with experts, and {outline.name} is dense.")
    masks: dict[int, set[int]] = {}
    for layers, experts in _GROUP.findall(text):
        for layer in routed if layers == "all" else _numbers(layers):
            if layer not in routed:
                raise SettingsError(
                    f"masked_experts names layer {layer}, which has no experts in {outline.name}. "
                    f"The first that has is {routed[0]}, and the last {routed[-1]}."
                )
            masks.setdefault(layer, set()).update(_numbers(experts))
    return {layer: sorted(experts) for layer, experts in masks.items()}


@contextmanager
def masked(model: Model, text: str | None) -> Iterator[None]:
    """The warning that the output is altered is held back: a report would list it as a fault of each trial."""
    with ExitStack() as intervention:
        if text is not None:
            masks = experts_by_layer(text, runtime_of(model).store.outline)
            logging.disable(logging.WARNING)
            try:
                intervention.enter_context(model.intervene(masked_experts=masks))
            finally:
                logging.disable(logging.NOTSET)
        yield


def _numbers(text: str) -> list[int]:
    ends = (part.split("-") for part in text.split(","))
    return sorted({number for end in ends for number in range(int(end[0]), int(end[-1]) + 1)})
