"""Flags made from the dataclasses that define the settings."""

import argparse
import dataclasses
from collections.abc import Collection
from typing import Any

from colibri_jax.settings.configuration import Configuration, configure
from colibri_jax.settings.schema import Serving, Settings

_SHORT_FLAGS = {"with_models": "--with"}  # No field can have a keyword's name.
_OTHER_FLAGS = {"vision": ("--mmproj",)}  # As llama.cpp spells them.


def add_model_flags(parser: argparse.ArgumentParser, only: Collection[str] = ()) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        help="A short name, a Hub name or address, a folder, a GGUF, a store or its URL.",
    )
    add_setting_flags(parser, only)


def add_setting_flags(parser: argparse.ArgumentParser, only: Collection[str] = ()) -> None:
    parser.add_argument("--config", metavar="FILE", help="A file of settings. Flags and COLIBRI_* variables win.")
    parser.add_argument("--quiet", action="store_true", help="Log warnings only.")
    add_fields(parser, Settings, "settings", only)


def configuration_of(arguments: argparse.Namespace, serves: bool = False) -> Configuration:
    named = {"model": getattr(arguments, "model", None), "config": arguments.config}
    return configure(named | given(arguments, Settings) | given(arguments, Serving), "the command line", serves)


def add_fields(parser: argparse.ArgumentParser, schema: type, title: str, only: Collection[str] = ()) -> None:
    """Values stay text here, and the schema parses them. Each flag also takes absl's spelling."""
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(schema):
        if (only and field.name not in only) or not field.metadata["about"]:
            continue
        name, dashed, about = field.name, field.name.replace("_", "-"), field.metadata["about"].replace("%", "%%")
        repeats = isinstance(field.default, tuple) or name == "cold_dir"
        how: dict[str, Any] = {"metavar": "X", "action": "append" if repeats else "store"}
        spellings = {f"--{dashed}": how, f"--{name}": how}
        if isinstance(field.default, bool):
            on, off = ({"action": "store_const", "const": value} for value in (True, False))
            spellings = dict.fromkeys([*spellings, *(f"{flag}=true" for flag in spellings)], on)
            spellings |= dict.fromkeys([f"--no-{dashed}", f"--no{name}", f"--{name}=false", f"--{dashed}=false"], off)
        shown = _SHORT_FLAGS.get(name) or (f"--no-{dashed}" if field.default is True else f"--{dashed}")
        spellings |= dict.fromkeys({shown, *_OTHER_FLAGS.get(name, ())} - spellings.keys(), how)
        about = f"Do not {about[0].lower()}{about[1:]}" if field.default is True else about
        for flag, options in spellings.items():
            group.add_argument(flag, dest=name, help=about if flag == shown else argparse.SUPPRESS, **options)


def given(arguments: argparse.Namespace, schema: type) -> dict[str, Any]:
    """The values of the schema's flags that were given."""
    values = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(schema)}
    return {name: value for name, value in values.items() if value is not None}
