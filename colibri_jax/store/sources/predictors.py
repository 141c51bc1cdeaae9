"""A source's first multi-token-prediction (MTP) layer, as a source of its own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.models.drafting.predictors import is_predictor, predictor_of
from colibri_jax.models.family import MAX_LAYERS
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.source import Source, Tensor, read_floats, read_rows

Shapes = Mapping[str, tuple[int, ...]]

NAME_ENDING = " (MTP)"
MOST_LAYER_TENSORS = 128  # In a GGUF, which stacks the experts of a layer.
_JOIN, _GGUF_JOIN = "model.layers.0.eh_proj.weight", "blk.0.nextn.eh_proj.weight"
_HALVES_OF_JOIN = "model.layers.0.e_proj.weight", "model.layers.0.h_proj.weight"
_TEXT = r"(?:language_model\.)?(?:model\.)?(?:language_model\.)?"
# The usual `Predictor.renamings`. The first that fits counts.
_RENAMINGS = {
    "safetensors": (
        (rf"{_TEXT}embed(_tokens)?\.", "model.embed_tokens."),
        (rf"{_TEXT}(lm_)?head\.", "lm_head."),
        (rf"{_TEXT}layers\.LAYER\.(embed_tokens|shared_head\.head)\.", None),  # Copies of those two.
        (rf"{_TEXT}layers\.LAYER\.shared_head\.norm\.", "model.norm."),
        (rf"{_TEXT}mtp\.0\.(?=norm\.|hc_head_)", "model."),
        (rf"{_TEXT}(layers\.LAYER|mtp\.layers\.0|mtp\.0)\.", "model.layers.0."),
        (rf"{_TEXT}mtp\.fc\.", "model.layers.0.eh_proj."),
        (rf"{_TEXT}mtp\.fc_embedding\.", "model.layers.0.e_proj."),
        (rf"{_TEXT}mtp\.fc_hidden\.", "model.layers.0.h_proj."),
        (rf"{_TEXT}mtp\.pre_fc_norm_embedding\.", "model.layers.0.enorm."),
        (rf"{_TEXT}mtp\.pre_fc_norm_hidden\.", "model.layers.0.hnorm."),
        (rf"{_TEXT}mtp\.(?=norm\.|hyper_connection_mixer\.)", "model."),
    ),
    "gguf": (
        (r"(?=token_embd\.|output\.|output_hc_)", ""),
        (r"blk\.LAYER\.nextn\.(embed_tokens|shared_head_head)\.", None),
        (r"blk\.LAYER\.nextn\.shared_head_norm\.", "output_norm."),
        (r"blk\.LAYER\.nextn\.hc_head_", "output_hc_"),
        (r"blk\.LAYER\.", "blk.0."),
    ),
}


class NoPredictorError(ModelError):
    """The family has a predictor, and this source lacks it."""


def predictor_source(source: Source) -> Source:
    """With the model's embedding and output matrix, and no tokenizer. A predictor's own source stays as it is."""
    if is_predictor(source.family):
        return source
    predictor_of(source.family)  # Another family is refused by its name, whatever tensors it has.
    tensors = _renamed(source)
    if all(name in tensors for name in _HALVES_OF_JOIN):
        tensors[_JOIN] = _side_by_side(*map(tensors.pop, _HALVES_OF_JOIN))
    if _JOIN not in tensors and _GGUF_JOIN not in tensors:
        raise NoPredictorError(
            f"{source.name} has no MTP layer. Pass a file that has one as the draft, such as mtp-MODEL.gguf, or leave "
            "out --draft."
        )
    return with_predictor_family(replace(source, tensors=tensors))


def with_predictor_family(source: Source) -> Source:
    """Its tensors stay as they are."""
    predictor = predictor_of(source.family)
    return replace(
        source,
        name=source.name.removesuffix(NAME_ENDING) + NAME_ENDING,
        family=predictor.family,
        config=predictor.one_layer(source.config),
        tokenizer_bytes=0,
        read_text=lambda: None,
    )


def as_whole_model(shapes: Shapes) -> Shapes | None:
    """For a GGUF that holds only a predictor, the shapes of a model whose layers are all like it. Otherwise None.

    A family reads part of its config from the tensors of the model's layers.
    """
    joins = (re.fullmatch(r"blk\.(\d{1,6})\.nextn\.eh_proj\.weight", name) for name in shapes)
    layer = min((int(join[1]) for join in joins if join), default=0)
    if not 0 < layer < MAX_LAYERS or any(name.startswith("blk.0.") for name in shapes):
        return None
    prefix = f"blk.{layer}."
    own = {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}
    if len(own) > MOST_LAYER_TENSORS:
        return None
    return {**shapes, **{f"blk.{earlier}.{name}": shape for earlier in range(layer) for name, shape in own.items()}}


def _renamed(source: Source) -> dict[str, Tensor]:
    predictor = predictor_of(source.family)
    layer, own = str(predictor.number_in_source(source.config)), predictor.renamings.get(source.kind, ())
    renamings = [(re.compile(old.replace("LAYER", layer)), new) for old, new in (*own, *_RENAMINGS[source.kind])]
    tensors = {}
    for name, tensor in source.tensors.items():
        for old, new in renamings:
            if start := old.match(name):
                if new:
                    tensors[new + name[start.end() :]] = tensor
                elif new is not None:  # It keeps its name, unless the layer has a tensor of its own for that.
                    tensors.setdefault(name, tensor)
                break
    return tensors


def _side_by_side(left: Tensor, right: Tensor) -> Tensor:
    if (left.encoding, left.shape) != (right.encoding, right.shape) or len(left.shape) != 2:
        raise ModelError(f"{left.name} and {right.name} in {left.path} must be matrices of one shape and type.")
    rows, columns = left.shape
    return replace(left, shape=(rows, 2 * columns), assembly=_SideBySide((left, right)))


@dataclass(frozen=True)
class _SideBySide:
    pieces: tuple[Tensor, ...]

    def rows(self, first: int, count: int) -> Bytes:
        return np.hstack([read_rows(piece, first, count) for piece in self.pieces])

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        return np.hstack([read_floats(piece, first, count) for piece in self.pieces])
