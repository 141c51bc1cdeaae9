"""Hold a family against llama.cpp's own logits, on a tiny model of the tests that llama.cpp's converter has written.

python -m experiments.peer_logits llama.cpp --families deepseek_v41

llama.cpp must have been built with shared libraries. Both engines get the GGUF's weights as float32, since each rounds
the activations for quantized ones in its own way.
"""

import argparse
import logging
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

import colibri_jax
from experiments.converter import CONVERT, SPECIMENS, TOKENS, save
from experiments.harness import print_table, run
from tests import tiny

HEADER = "family", "this engine from llama.cpp", "llama.cpp from the oracle", "this engine from the oracle"


def must_run(*command: object) -> None:
    if (done := run(command)).returncode:
        sys.exit(f"{command[0]} ended with status {done.returncode}:\n{done.stderr[-2000:]}")


def compile_program(source: Path, libraries: Path, program: Path) -> None:
    headers = "-I", source / "include", "-I", source / "ggml" / "include"
    linking = "-L", libraries, f"-Wl,-rpath,{libraries.resolve()}", "-lllama"
    must_run("c++", "-std=c++17", *headers, Path(__file__).with_suffix(".cc"), *linking, "-o", program)


def widen(source: Path, target: Path, vocabulary: int) -> None:
    """Copy a GGUF with float32 weights, and with the vocabulary's size, which llama.cpp takes in place of tokens."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, architecture)
    writer.add_vocab_size(vocabulary)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", f"{architecture}.vocab_size"):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        is_integer = tensor.data.dtype.kind == "i"
        values = tensor.data if is_integer else gguf.dequantize(tensor.data, tensor.tensor_type)
        writer.add_tensor(tensor.name, np.array(values).reshape(tensor.shape[::-1].tolist()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peer_logits(program: Path, model: Path, tokens: Sequence[int]) -> NDArray[np.float32]:
    must_run(program, model, out := model.with_suffix(".logits"), *tokens)
    return np.fromfile(out, np.float32).reshape(len(tokens), -1)


def differences(source: Path, program: Path, families: Sequence[str]) -> Iterator[Sequence[object]]:
    for family in families:
        with tempfile.TemporaryDirectory() as name:
            folder, converted, widened = (Path(name) / each for each in ("model", "converted.gguf", "widened.gguf"))
            oracle, flags = save(family, folder)
            must_run(sys.executable, "-c", CONVERT, source, folder, "--outtype", "f32", "--outfile", converted, *flags)
            widen(converted, widened, oracle.shape[1])
            theirs = peer_logits(program, widened, TOKENS)
            with colibri_jax.load(widened, cold_dir=Path(name) / "cold") as model:
                ours = np.asarray(model.logits(TOKENS))
            pairs = (ours, theirs), (theirs, oracle), (ours, oracle)
            yield family, *(f"{np.abs(one - other).max():.1e}" for one, other in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="The folder with convert_hf_to_gguf.py.")
    parser.add_argument("--libraries", type=Path, help="The folder with libllama.so, if not build/bin in that one.")
    parser.add_argument("--families", nargs="+", choices=[*tiny.FAMILY_SHAPES, *SPECIMENS], required=True)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        program = Path(name) / "peer_logits"
        compile_program(arguments.source, arguments.libraries or arguments.source / "build" / "bin", program)
        print_table(HEADER, differences(arguments.source, program, arguments.families))


if __name__ == "__main__":
    main()
