"""Hold each family's GGUF path against transformers, through llama.cpp's own converter and the tests' tiny models.

python -m experiments.converter llama.cpp
"""

import argparse
import json
import logging
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import colibri_jax
from experiments.harness import print_table, run
from tests import tiny
from tests.specimens import specimens

SPECIMENS = specimens()
TOKENS = np.random.default_rng(0).integers(0, 300, 100).tolist()

# The converter knows published vocabularies only, so it is told to write none. Nothing else of it is changed.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion
def without_vocabulary(name, *rest, find=conversion.get_model_class, **more):
    found = find(name, *rest, **more)
    found.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
    return found
conversion.get_model_class = without_vocabulary
without_vocabulary("LlamaForCausalLM")  # Some classes build theirs on it.
script, sys.argv = sys.argv[1] + "/convert_hf_to_gguf.py", sys.argv[1:]
runpy.run_path(script, run_name="__main__")
"""

# What these architectures lack in GGUF.
CHANGES = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": {"mlp_only_layers": []},
}


def save(family: str, folder: Path) -> tuple[NDArray[np.float32], Sequence[str]]:
    """Gives the oracle's logits, and the converter's flags."""
    if specimen := SPECIMENS.get(family):
        return specimen.saved(folder, specimen.shapes[0] | specimen.for_converter)(TOKENS), specimen.converter_flags
    oracle = tiny.logits_of(tiny.save_hf(folder, family, **CHANGES.get(family, {})), TOKENS)
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"model_type": "deepseek_v3"} if family == "kimi_k2" else config))
    return oracle, ["--no-mtp"] * (family.startswith("qwen3_5") or family == "qwen3_next")


def differences(source: Path, families: Sequence[str]) -> Iterator[Sequence[object]]:
    for family in families:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name) / "model"
            oracle, flags = save(family, folder)
            options = "--outtype", "f32", "--outfile", (gguf := folder / "model.gguf"), *flags
            if (done := run([sys.executable, "-c", CONVERT, source, folder, *options])).returncode:
                yield family, f"not converted: {done.stderr.strip().splitlines()[-1]}"
                continue
            try:
                with colibri_jax.load(gguf, cold_dir=Path(name) / "cold") as model:
                    yield family, f"{np.abs(model.logits(TOKENS) - oracle).max():.1e}"
            except colibri_jax.ColibriError as error:
                yield family, f"refused: {error}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="The folder with convert_hf_to_gguf.py.")
    families = list({**tiny.FAMILY_SHAPES, **SPECIMENS})
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print_table(("family", "largest difference in a logit"), differences(arguments.source, arguments.families))


if __name__ == "__main__":
    main()
