"""Make or check the shapes that are kept with the recipes, in checkpoints/shapes.jsonl.

    python -m experiments.recipe_shapes [--estimate] [--write] [NAME ...]

It reads the headers of each recipe's files on the Hub, and no weights. It prints how far the kept shape is from them,
and fails if one is off by more than 2%, or cannot be read. With --write it keeps what it read.

--estimate needs no network. It derives a shape by rule from the config in experiments/recipe_configs.py, and leaves
alone any shape that was read from headers.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from colibri_jax.errors import ColibriError, ModelError
from colibri_jax.machine.memory import collector_paused
from colibri_jax.models.config import config_json
from colibri_jax.models.ngrams.engram import EngramConfig
from colibri_jax.models.weights import Weight
from colibri_jax.notation.sizes import format_size
from colibri_jax.settings.mixes import Mix
from colibri_jax.store import shapes
from colibri_jax.store.download import hub
from colibri_jax.store.importing.conversion import Conversion, plan_conversion
from colibri_jax.store.importing.precision import fitting, wanted_encoding
from colibri_jax.store.recipes import Recipe, recipes
from colibri_jax.store.shapes import Shape, encodings_by_kind
from colibri_jax.store.sources.folder_layouts import CONFIG
from colibri_jax.store.sources.from_safetensors import (
    config_source,
    find_shards,
    read_config,
)
from experiments.harness import print_table
from experiments.recipe_configs import TABLE_ENCODINGS, basis_of

TOLERANCE = 0.02
GGUF_PART_BYTES = 50 * 10**9  # Publishers split a GGUF at about this size.
SAFETENSORS_PASSING_BYTES = 10 * 10**9  # Two shards of the usual size.
GGUF_TOKENIZER_BYTES_PER_TOKEN = 40  # A token and a merge, as `from_gguf` counts them.


def shape_of(conversion: Conversion, file_bytes: Sequence[int]) -> Shape:
    """From real headers."""
    outline, config = conversion.outline, conversion.outline.config
    if isinstance(config, EngramConfig):
        config = config.with_classes(())  # One for each token, and no plan needs them.
    matrices = (weight for weight in outline.family.weights(config) if weight.role != "trunk")
    encodings = encodings_by_kind(
        (weight, conversion.matrices[weight.layer, weight.expert, weight.name].tensor.encoding) for weight in matrices
    )
    shape = Shape(
        source=outline.name,
        family=outline.family.model_type,
        is_estimated=False,
        basis="The headers of its files.",
        download_bytes=sum(file_bytes),
        passing_bytes=sum(sorted(file_bytes)[-2:]),  # A block may need two neighbours at once.
        tokenizer_bytes=outline.tokenizer_bytes,
        transposed_values=conversion.transposed_values,
        has_quantized_trunk=conversion.has_quantized_trunk,
        encodings=encodings,
        config=json.loads(json.dumps(config_json(outline.family, config))),
        has_unigram_tokenizer=outline.has_unigram_tokenizer,
    )
    if shape.outline().blocks != outline.blocks:
        return replace(shape, is_estimated=True, basis="Each layer's first expert stands for others that differ.")
    return shape


def read_from_hub(recipe: Recipe, folder: Path) -> Shape:
    remote = hub.find(recipe.source, folder)
    if remote.download_bytes and not remote.shards:
        raise ModelError(f"The Hub gave no headers of {recipe.source}.")
    file_bytes = [file.nbytes for file in remote.weights]
    file_bytes = file_bytes or [path.stat().st_size for path in find_shards(remote.snapshot)]
    return shape_of(plan_conversion(remote.source, None), file_bytes)


def estimate(recipe: Recipe, folder: Path) -> Shape:
    basis, (_, _, tag) = basis_of(recipe), recipe.source.partition(":")
    (folder / CONFIG).write_text(json.dumps(basis.config))
    of_config = f"It rests on {'an adapted' if basis.is_changed else 'a'} transcript of {basis.model.name}'s config"
    if tag:
        shape = estimate_gguf(folder, tag, recipe.encoding, TABLE_ENCODINGS.get(recipe.name))
        rule = f"a rule for the mix of {tag}"
    else:
        shape, rule = shape_of(plan_conversion(config_source(folder), None), []), "the encodings that it declares"
        if basis.is_changed:
            download_bytes = _source_bytes(shape)
        else:  # Its files also hold what is no part of the text model.
            download_bytes = sum(each.rows * each.row_bytes for each in basis.model.headers(folder).values())
        passing_bytes = min(download_bytes, SAFETENSORS_PASSING_BYTES)
        shape = replace(shape, download_bytes=download_bytes, passing_bytes=passing_bytes)
    return replace(shape, source=recipe.source, is_estimated=True, basis=f"{of_config}, and on {rule}.")


def estimate_gguf(folder: Path, tag: str, encoding: str, table_encoding: str | None = None) -> Shape:
    """For a folder with a config. A tag that starts with UD- has `encoding` for its experts, and else q8_0."""
    family, config = read_config(folder)
    mixes = {"Q4_K_M": Mix("q4_k", {}), "Q8_0": Mix("q8_0", {})}
    mix = Mix(encoding, {"dense": "q8_0"}) if tag.startswith("UD-") else mixes[tag]

    def by_rule(weight: Weight) -> str:
        if table_encoding and weight.role == "table":
            return table_encoding
        return fitting(wanted_encoding(mix, weight, config.layers), weight) or "f16"

    matrices = (weight for weight in family.weights(config) if weight.role != "trunk" and not weight.expert)
    shape = Shape(
        source=folder.name,
        family=family.model_type,
        is_estimated=True,
        basis="",
        download_bytes=0,
        passing_bytes=0,
        tokenizer_bytes=GGUF_TOKENIZER_BYTES_PER_TOKEN * config.vocabulary,
        transposed_values=0,
        has_quantized_trunk=False,
        encodings=encodings_by_kind((weight, by_rule(weight)) for weight in matrices),
        config=json.loads(json.dumps(config_json(family, config))),
    )
    download_bytes = _source_bytes(shape)
    return replace(shape, download_bytes=download_bytes, passing_bytes=min(download_bytes, GGUF_PART_BYTES))


def _source_bytes(shape: Shape) -> int:
    outline = shape.outline()
    in_blocks = sum(count * part.packing.nbytes for block, count in outline.kinds for part in block.parts)
    return in_blocks + outline.table_bytes + outline.trunk_bytes + outline.tokenizer_bytes


def _weights_bytes(shape: Shape) -> int:
    outline = shape.outline()
    return outline.stored_bytes + outline.trunk_bytes


def errors(kept: Shape, made: Shape) -> tuple[float, float]:
    """Of the kept shape's weights and download, as shares."""
    return _weights_bytes(kept) / _weights_bytes(made) - 1, kept.download_bytes / made.download_bytes - 1


@collector_paused()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="Recipes. Default: all.")
    parser.add_argument("--estimate", action="store_true", help="Derive the shapes by rule.")
    parser.add_argument("--write", action="store_true", help="Keep the new shapes.")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - recipes().keys():
        parser.error(f"there is no recipe {min(unknown)}")
    kept, failed = dict(shapes.shapes()), []

    def rows() -> Iterator[Sequence[object]]:
        for recipe in map(recipes().__getitem__, arguments.names or recipes()):
            old = kept.get(recipe.source)
            if arguments.estimate and old and not old.is_estimated:
                continue
            try:
                with tempfile.TemporaryDirectory() as folder:
                    made = (estimate if arguments.estimate else read_from_hub)(recipe, Path(folder))
            except ColibriError as error:
                failed.append(recipe.name)
                yield recipe.name, "", "", "", "", error
                continue
            kept[recipe.source] = made
            off = errors(old, made) if old else (math.inf, math.inf)
            if max(map(abs, off)) > TOLERANCE and not arguments.write:
                failed.append(recipe.name)
            sizes = map(format_size, (_weights_bytes(made), made.download_bytes))
            yield recipe.name, *sizes, *(f"{share:+.2%}" if old else "" for share in off), made.basis

    print_table(("recipe", "weights", "download", "kept weights", "kept download", "basis"), rows())
    if arguments.write:
        in_order = [kept[recipe.source] for recipe in recipes().values() if recipe.source in kept]
        shapes.FILE.write_bytes(msgspec.json.Encoder().encode_lines(in_order))
    if failed:
        sys.exit(f"Not read, or off by more than {TOLERANCE:.0%}: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
