"""Flags made from the dataclasses that define the settings."""

import argparse
import dataclasses
from collections.abc import Collection
from typing import Any

from colibri_jax.settings import Settings


def add_model_flags(parser: argparse.ArgumentParser, only: Collection[str] = ()) -> None:
    parser.add_argument("model", help="A Hugging Face name, a folder of safetensors, a GGUF file or a store.")
    parser.add_argument("--quiet", action="store_true", help="Log warnings only.")
    add_fields(parser, Settings, "settings", only)


def add_fields(parser: argparse.ArgumentParser, schema: type, title: str, only: Collection[str] = ()) -> None:
    """Values stay text here, and the schema parses them. Each flag also takes absl's spelling."""
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(schema):
        if only and field.name not in only:
            continue
        shown, about = field.name.replace("_", "-"), field.metadata["about"].replace("%", "%%")
        how: dict[str, Any] = {"metavar": "X", "action": "append" if isinstance(field.default, tuple) else "store"}
        hidden = [f"--{field.name}"] if "_" in field.name else []
        if isinstance(field.default, bool):
            how = {"action": "store_const", "const": not field.default}
            on, off = (f"--{shown}", *hidden), (f"--no-{shown}", f"--no{field.name}")
            (flag, *hidden), opposite = (off, on) if field.default else (on, off)
            group.add_argument(*opposite, dest=field.name, help=argparse.SUPPRESS, **{**how, "const": field.default})
            about = f"Do not {about[0].lower()}{about[1:]}" if field.default else about
        else:
            flag = f"--{shown}"
        group.add_argument(flag, dest=field.name, help=about, **how)
        if hidden:
            group.add_argument(*hidden, dest=field.name, help=argparse.SUPPRESS, **how)


def given(arguments: argparse.Namespace, schema: type) -> dict[str, Any]:
    """The values of the schema's flags that were given."""
    values = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(schema)}
    return {name: value for name, value in values.items() if value is not None}
