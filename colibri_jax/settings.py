"""Every setting, once. Each is a keyword of `load` and a flag of the command line."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from colibri_jax.errors import SettingsError
from colibri_jax.sizes import parse_size

Parser = Callable[[Any], Any]


def size(value: object) -> int:
    """Bytes from a number of them, or from text such as `1.5G`."""
    return parse_size(value) if isinstance(value, str) else whole(0, 1 << 62)(value)


def whole(least: int, most: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if isinstance(value, str) and value.strip().isdecimal() and len(value) < 30:
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
            raise SettingsError(f"{value!r} is not a whole number from {least} to {most}.")
        return int(value)

    return parse


def choice(*names: str) -> Parser:
    def parse(value: object) -> str:
        if (name := str(value).strip().lower()) not in names:
            raise SettingsError(f"{value!r} is not one of {', '.join(names)}.")
        return name

    return parse


def switch(value: object) -> bool:
    return choice("true", "yes", "on", "1", "false", "no", "off", "0")(value) in ("true", "yes", "on", "1")


def folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise SettingsError(f"{value!r} is not a path.")
    return Path(value)


def setting(default: Any, parse: Parser, about: str) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "about": about})


@dataclass(frozen=True)
class Settings:
    """Where a default is None, the planner decides."""

    memory: int | None = setting(None, size, "The budget, such as 1.5G. Default: what is free, less the reserve.")
    reserve: int | None = setting(None, size, "Free memory to leave to others. Default: 5% of it, from 64M to 2G.")
    context: int | None = setting(None, whole(1, 1 << 26), "The most tokens in prompt and answer. Default: 4096.")
    batch_size: int = setting(1, whole(1, 1024), "How many sequences the KV cache is planned for.")
    hot_layers: int | None = setting(None, whole(0, 1 << 20), "Keep this many layers in memory and stream the rest.")
    hot_layer_limit: int | None = setting(None, size, "A ceiling on hot plus cached weights.")
    cache_size: int | None = setting(None, size, "Memory for caching cold blocks, beyond the read ring.")
    device_memory: int | None = setting(None, size, "Keep a device tier of this size apart from the host tier.")
    cold_dir: Path | None = setting(None, folder, "Where stores are kept. Default: ~/.cache/colibri_jax.")
    quantize: str | None = setting(None, choice("q8_0", "q4_0"), "Import float weights as q8_0 or q4_0.")
    kv_dtype: str | None = setting(None, choice("f16", "f32"), "f16 or f32. Default: f32 for f32 weights, else f16.")
    reader: str = setting("direct", str, "How blocks are read: direct or tensorstore.")
    policy: str = setting("frequency", str, "Which cached block goes first: frequency or lru.")
    prefetch: bool = setting(True, switch, "Read blocks ahead of their use.")
    prefix_reuse: bool = setting(True, switch, "Keep the KV cache of what a prompt shares with the last request.")
    kernels: str | None = setting(
        None, choice("avx512", "avx2", "portable", "jax"), "avx512, avx2, portable or jax. Default: the fastest."
    )
    threads: int | None = setting(None, whole(1, 1024), "Compute threads. Default: the cores this process may use.")
    chunk_tokens: int | None = setting(None, whole(1, 4096), "The most prompt tokens in one pass over the weights.")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """From values as people write them. None stands for the default."""
        return cls(**parse_fields(cls, values))


def parse_fields(schema: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Check `values` against a dataclass whose fields each have a parser."""
    parsers = {field.name: field.metadata["parse"] for field in dataclasses.fields(schema)}
    parsed = {}
    for name, value in values.items():
        if name not in parsers:
            close = difflib.get_close_matches(name, parsers, n=1)
            cure = f"Did you mean {close[0]}?" if close else f"These exist: {', '.join(parsers)}."
            raise SettingsError(f"There is no setting called {name}. {cure}")
        try:
            if value is not None:
                parsed[name] = parsers[name](value)
        except SettingsError as error:
            raise SettingsError(f"{name}: {error}") from None
    return parsed
