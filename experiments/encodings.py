"""Resident decoding in each encoding, beside llama.cpp.

python -m experiments.encodings granite.gguf --peer llama.cpp/build/bin

The GGUF gives only the shape. For each encoding, a temporary copy gets random groups of it in every matrix but the
routers, so its answers are nonsense; no kernel's speed depends on the values. Both engines decode from an empty
context, and the median counts. llama.cpp does not sample, and gets the better of repacking and not.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import gguf
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import colibri_jax
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.machine.cpu import thread_count
from colibri_jax.notation.sizes import MIB
from colibri_jax.store.sources.source import FLOATS
from experiments import harness

HEADER = "encoding", "MiB", "tok/s", "llama.cpp", "ratio"
QUANTIZED = [name for name, encoding in ENCODINGS.items() if encoding.in_gguf and name not in FLOATS]
WEIGHT_SIZE = 0.02
DRAWN_WEIGHTS = 1 << 22


def plausible_groups(ggml_type: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Those of many random groups whose weights have the size of a trained model's."""
    encoding = next(each for each in ENCODINGS.values() if each.ggml_type == ggml_type)
    groups = rng.integers(0, 256, (DRAWN_WEIGHTS // encoding.group_weights, encoding.group_bytes), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(np.asarray(encoding.dequantize(jnp.asarray(groups)))).mean(axis=1)
    return groups[(sizes > WEIGHT_SIZE / 2) & (sizes < WEIGHT_SIZE * 2)]


def write_random_copy(shape: gguf.GGUFReader, name: str, path: Path) -> None:
    kind, rng = ENCODINGS[name].ggml_type, np.random.default_rng(0)
    groups, group_weights = plausible_groups(kind, rng), ENCODINGS[name].group_weights
    writer = gguf.GGUFWriter(path, shape.fields["general.architecture"].contents())
    for key, field in shape.fields.items():
        if not key.startswith(("GGUF.", "general.architecture", "general.file_type")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in shape.tensors:
        columns, *outer = tensor.shape.tolist()
        if not outer or "ffn_gate_inp" in tensor.name:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
            continue
        if columns % group_weights:
            sys.exit(f"{name} needs rows of a multiple of {group_weights} weights, and {tensor.name} has {columns}.")
        picks = rng.integers(len(groups), size=(*outer[::-1], columns // group_weights))
        # Unsigned bytes would make the writer look up the type, which it may not know.
        writer.add_tensor(tensor.name, groups.take(picks, axis=0).view(np.int8), (*outer[::-1], columns), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peer_rate(peer: Path, model: Path, tokens: int, repeats: int) -> float:
    command = [peer / "llama-bench", "-m", model, "-t", thread_count(), "-p", 0, "-n", tokens, "-r", repeats]
    done = harness.run([*command, "-fa", "off", "--repack", "0,1", "-o", "json"])
    if done.returncode:
        sys.exit(f"llama-bench ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return max(median(run["samples_ts"]) for run in json.loads(done.stdout))


def own_rate(model: Path, tokens: int, repeats: int) -> float:
    with colibri_jax.load(model, cold_dir=model.parent / "stores", context=512, speculation=False) as loaded:
        if loaded.plan.cold_bytes:
            sys.exit(f"{model.name} does not fit in the memory that is free, so it would not be resident.")
        loaded.generate([1], max_tokens=4, ignore_eos=True)  # Compiles.
        runs = [loaded.generate([2 + run], max_tokens=tokens, ignore_eos=True) for run in range(repeats)]
    return median(run.decode_tok_s for run in runs)


def measure(shape: gguf.GGUFReader, name: str, peer: Path, tokens: int, repeats: int) -> Sequence[str]:
    with tempfile.TemporaryDirectory() as folder:
        write_random_copy(shape, name, model := Path(folder, f"{name}.gguf"))
        ours, theirs = own_rate(model, tokens, repeats), peer_rate(peer, model, tokens, repeats)
        return name, f"{model.stat().st_size / MIB:.0f}", f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="A small model, as GGUF in any encoding.")
    parser.add_argument("--peer", type=Path, required=True, help="The folder that holds llama-bench.")
    parser.add_argument("--encodings", nargs="+", choices=QUANTIZED, default=QUANTIZED)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    shape, how = gguf.GGUFReader(given.model), (given.peer, given.tokens, given.repeats)
    harness.print_table(HEADER, (measure(shape, name, *how) for name in given.encodings))


if __name__ == "__main__":
    main()
