"""Plan each published checkpoint from its headers, as `colibri plan FOLDER` does.

    python -m experiments.published [--only TEXT ...]

Each list of tensors is written as safetensors, in sparse files. The time is the CPU's, to parse the
headers, match every tensor, cut the blocks and plan. The least memory is to run, with the default settings, and no
tokenizer unless the model's layers need one. It fails if one takes over 5 s.
"""

import argparse
import gc
import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import tokenizers

from colibri_jax.models.ngrams.engram import EngramConfig
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan.planner import plan_for
from colibri_jax.settings.schema import Settings
from colibri_jax.store.locate import locate
from colibri_jax.store.sources.from_safetensors import INDEX, TOKENIZER, read_config
from experiments.harness import print_table
from tests import specimens
from tests.models import published
from tests.plan.outlines import MACHINE

TARGET_S = 5.0
SHARD_TENSORS = 5000


def write_hollow(model: published.Published, folder: Path) -> int:
    """A folder as its publisher's, but that its files have holes in place of weights. Gives the number of tensors."""
    tensors = list(model.headers(folder).values())
    shard_count, weight_map = math.ceil(len(tensors) / SHARD_TENSORS), {}
    for number in range(shard_count):
        name, header, end = f"model-{number + 1:05}-of-{shard_count:05}.safetensors", {}, 0
        for tensor in tensors[number * SHARD_TENSORS : (number + 1) * SHARD_TENSORS]:
            offsets = end, (end := end + tensor.rows * tensor.row_bytes)
            header[tensor.name] = {"dtype": tensor.encoding.upper(), "shape": tensor.shape, "data_offsets": offsets}
            weight_map[tensor.name] = name
        data = json.dumps(header, separators=(",", ":")).encode()
        with (folder / name).open("wb") as file:
            file.write(len(data).to_bytes(8, "little") + data)
            file.truncate(file.tell() + end)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}, indent=2))
    _, config = read_config(folder)
    if isinstance(config, EngramConfig) and config.engram:
        write_tokenizer(folder, config.vocabulary, config.engram.class_count)
    return len(tensors)


def write_tokenizer(folder: Path, token_count: int, class_count: int) -> None:
    """Tokens that differ only in case share a class."""
    words = [f"t{token}" if token < class_count else f"T{token - class_count}" for token in range(token_count)]
    model = tokenizers.models.WordLevel({word: token for token, word in enumerate(words)}, unk_token=words[0])
    tokenizers.Tokenizer(model).save(str(folder / TOKENIZER))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0}))


def measure(model: published.Published) -> tuple[float, Sequence[object]]:
    """Gives the seconds, and the model's row of the table."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "model")).mkdir()
        tensor_count = write_hollow(model, folder)
        started = time.process_time()
        outline = locate(folder, Path(name, "cold"), to_plan=True).outline
        plan = plan_for(outline, MACHINE, Settings())
        seconds = time.process_time() - started
    sizes = map(format_size, (outline.stored_bytes + outline.trunk_bytes, plan.least_budget_bytes))
    return seconds, (model.name, f"{tensor_count:,}", f"{seconds:.2f}", *sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="TEXT", default=[""], help="Those with one of these in the name.")
    texts = parser.parse_args().only
    models = [each for each in (*published.MODELS, *specimens.published()) if any(text in each.name for text in texts)]
    if not models:
        parser.error(f"no published model has {' or '.join(texts)} in its name")
    gc.disable()  # As `colibri plan` does.
    slow = []

    def rows() -> Iterator[Sequence[object]]:
        for model in models:
            seconds, row = measure(model)
            if seconds > TARGET_S:
                slow.append(model.name)
            yield row

    print_table(("model", "tensors", "seconds", "store", "least memory"), rows())
    if slow:
        sys.exit(f"Over {TARGET_S:g} s: {', '.join(slow)}.")


if __name__ == "__main__":
    main()
