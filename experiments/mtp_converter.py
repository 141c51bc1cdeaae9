"""Hold each family's MTP layer against transformers: from safetensors, and from both forms of llama.cpp's converter.

python -m experiments.mtp_converter llama.cpp
"""

import argparse
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import colibri_jax
from experiments.converter import CONVERT
from experiments.harness import print_table, run
from tests import grafted_predictors, predictors

# The files of each form, with the converter's flags. The first is the model.
FORMS: tuple[dict[str, tuple[str, ...]], ...] = (
    {"model.gguf": ()},
    {"model.gguf": ("--no-mtp",), "mtp-model.gguf": ("--mtp",)},
)


def differences(converter: Path, family: str, work: Path) -> Iterator[str]:
    folder = work / "model"
    if save := grafted_predictors.SAVERS.get(family):
        expected = save(folder)
    else:
        expected = predictors.oracle_logits(folder, predictors.save(folder, family))

    def difference(source: Path) -> str:
        try:
            return f"{np.abs(predictors.own_logits(source, cold_dir=work / 'cold') - expected).max():.1e}"
        except colibri_jax.ColibriError as error:
            return f"refused: {error}"

    yield difference(folder)
    if family == "qwen4_exp":  # `tests/specimens/qwen4_exp.py` explains this.
        text = json.dumps(json.loads((folder / "config.json").read_text()) | {"model_type": "unknown"})
        (folder / "config.json").write_text(text.replace("indexed_attention", "full_attention"))
    for number, files in enumerate(FORMS):
        (target := work / str(number)).mkdir()
        command = sys.executable, "-c", CONVERT, converter, folder, "--outtype", "f32", "--outfile"
        runs = (run([*command, target / name, *flags]) for name, flags in files.items())
        if failed := next((done for done in runs if done.returncode), None):
            yield f"not converted: {failed.stderr.strip().splitlines()[-1]}"
        else:
            yield difference(target / "model.gguf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="The folder with convert_hf_to_gguf.py.")
    families = *predictors.FAMILIES, *grafted_predictors.SAVERS
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    arguments, rows = parser.parse_args(), []
    logging.disable(logging.WARNING)
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as work:
            rows.append((family, *differences(arguments.source, family, Path(work))))
    print_table(("family", "largest difference in a logit: safetensors", "one GGUF", "two GGUFs"), rows)


if __name__ == "__main__":
    main()
