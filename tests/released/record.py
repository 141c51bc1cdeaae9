"""Write `recorded/` from the release. Nothing else may write it: a later tree would only agree with itself.

Copy this folder into a built checkout of commit 4768ba6, and there run `python -m tests.released.record`.
The checksums of logits need AVX2 and glibc 2.36: see `test_answers.py`.
"""

import argparse
import json
import os
import pkgutil
import tempfile
from pathlib import Path
from unittest import mock

from safetensors import safe_open

import colibri_jax
from tests import tiny
from tests.released import models, surface

COMMANDS = [
    "run",
    "chat",
    "serve",
    "decide",
    "convert",
    "plan",
    "doctor",
    "bench",
    "trace",
    "ablate",
    "report",
    "models",
]
CALLABLES = [
    *(f"colibri_jax:{name}" for name in ("load", "ablate", "read_params", "read_report", "read_trace")),
    *(
        f"colibri_jax:{name}"
        for name in ("forward", "route", "expert", "Params", "Policy", "Prefetcher", "BudgetError")
    ),
    "colibri_jax.plan:make_plan",
    # What docs/adding-a-family.md calls.
    "colibri_jax.models.config:config_from_hf",
    "colibri_jax.models.config:config_from_gguf",
    "colibri_jax.models.decoder:family",
    "colibri_jax.models.deepseek:with_experts",
    "colibri_jax.models.deepseek:with_gguf_experts",
    "colibri_jax.models.feed_forward:Names",
    "colibri_jax.models.header:Fields.with_defaults",
    "colibri_jax.models.header:Fields.get",
    "colibri_jax.models.header:require",
]
NAMES = [
    *(f"colibri_jax:{name}" for name in (*colibri_jax.__all__, "__version__")),
    "colibri_jax.plan:Plan",
    "colibri_jax.models.config:Config",
    "colibri_jax.models.header:GgufHeader",
]


def write(name: str, entries: dict) -> None:
    """A line for each value of each entry."""
    sections = []
    for key, entry in entries.items():
        lines = [f"  {json.dumps(k)}: {json.dumps(v, separators=(',', ':'))}" for k, v in entry.items()]
        sections.append(f" {json.dumps(key)}: {{\n" + ",\n".join(lines) + "\n }")
    models.RECORDED.mkdir(exist_ok=True)
    (models.RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def checkpoint_layout(folder: Path, family: str) -> dict:
    tiny.save_hf(folder, family)
    with safe_open(folder / "model.safetensors", "numpy") as file:
        names = file.keys()
        tensors = {name: file.get_slice(name).get_shape() for name in names}
    return {"config": json.loads((folder / "config.json").read_text()), "tensors": tensors}


def flags() -> dict:
    """Each spelling of each flag, under the commands that take it. `X` stands for a value."""
    takers: dict[str, list[str]] = {}
    for command in COMMANDS:
        with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
            surface.colibri(command, "--help")
        for action in print_help.call_args.args[0]._actions:
            for flag in action.option_strings:
                if not flag.startswith(("-h", "--help")):
                    takers.setdefault(flag if action.nargs == 0 else f"{flag} X", []).append(command)
    groups: dict[str, list[str]] = {}
    for flag, commands in takers.items():
        groups.setdefault(" ".join(commands), []).append(flag)
    return groups


def by_kind(document) -> dict[str, list[str]]:
    paths: dict[str, list[str]] = {}
    for path, kind in surface.kinds_of(document).items():
        paths.setdefault(kind, []).append(path)
    return paths


def main(folder: Path) -> None:
    write("checkpoints", {family: checkpoint_layout(folder / "hf" / family, family) for family in models.FAMILIES})
    sources = {name: models.CHECKPOINTS / name for name in models.SAMPLES}
    sources |= {family: models.write_checkpoint(folder / family, family) for family in models.FAMILIES}
    answers, params = {}, {}
    for name, source in sources.items():
        with colibri_jax.load(source, **models.SETTINGS, kernels="avx2") as model:
            answers[name], own = models.answer_of(model), model.params()
        shapes = surface.weight_shapes(own.weights)
        params[name] = {"model_type": own.model_type, "config": surface.plain(own.config), "weights": shapes}
    write("answers", answers)
    write("params", params)
    with colibri_jax.load(sources["olmoe"], **models.SETTINGS) as model:
        model.export(folder / "export")
    write("export", {"olmoe": json.loads((folder / "export" / "_CHECKPOINT_METADATA").read_text())["custom_metadata"]})

    with colibri_jax.load(surface.SAMPLE, **models.SETTINGS) as model:
        members = {name: surface.members_of(value) for name, value in surface.objects(model, folder).items()}
    imports = dict.fromkeys(NAMES) | {path: surface.parameters_of(pkgutil.resolve_name(path)) for path in CALLABLES}
    write("members", members)
    write("names", {"imports": imports, "flags": flags()})
    write("documents", {name: by_kind(document) for name, document in surface.documents(folder).items()})
    with surface.server() as url:
        write("replies", {name: by_kind(surface.reply_to(url, name)) for name in surface.REQUESTS})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["XDG_CACHE_HOME"] = temporary
        main(Path(temporary))
