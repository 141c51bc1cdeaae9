"""Every setting, once. Each is a keyword of `load`, a flag, an environment variable and a key of a config file."""

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from colibri_jax.errors import SettingsError
from colibri_jax.mixes import canonical_mix
from colibri_jax.sizes import GIB, MIB, parse_size

Parser = Callable[[Any], Any]
ColdDir = Path | tuple[Path, ...]
Plugin = str | Callable[..., Any]

LEAST_BARE_BYTES = 20_000  # A smaller number without a unit was meant to have one.
KEPT_DOWNLOAD_BYTES = 8 * GIB
ALL_LAYERS = 9999  # More than any model may have.


def size(value: object) -> int:
    """Bytes from a number of them, or from text such as `1.5G`."""
    nbytes = parse_size(value) if isinstance(value, str) else whole(0, 1 << 62)(value)
    if 0 < nbytes < LEAST_BARE_BYTES and str(value).strip()[-1].isdigit():
        raise SettingsError(f"{value!r} would be {nbytes} bytes. Write it with its unit, like {value}M or {value}G.")
    return nbytes


def size_or_share(value: object) -> int | Fraction:
    if not (isinstance(value, str) and value.strip().endswith("%")):
        return size(value)
    if not (match := re.fullmatch(r"\s*(\d{1,3}(?:\.\d{0,9})?)\s*%\s*", value)) or Fraction(match[1]) > 100:
        raise SettingsError(f"{value!r} is not a percentage from 0% to 100%.")
    return Fraction(match[1]) / 100


def layers(value: object) -> int | tuple[int, ...]:
    """A count, `all`, or indices: a list, or text such as `0, 4, 8-11` or `[3]`."""
    text = f"[{','.join(map(str, value))}]" if isinstance(value, list | tuple | range) else str(value).strip().lower()
    if text == "all" or re.fullmatch(r"\d{1,20}", text):
        return ALL_LAYERS if text == "all" else min(int(text), ALL_LAYERS)
    indices: set[int] = set()
    for item in filter(str.strip, text.removeprefix("[").removesuffix("]").split(",")):
        if not (span := re.fullmatch(r"\s*(\d{1,4})(?:\s*-\s*(\d{1,4}))?\s*", item)) or (
            int(span[1]) > int(span[2] or span[1])
        ):
            raise SettingsError(f"{value!r:.80} is neither a count, nor all, nor indices such as 0,4,8-11.")
        indices.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return tuple(sorted(indices))


def whole(least: int, most: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if isinstance(value, str) and value.strip().isdecimal() and len(value) < 30:
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
            raise SettingsError(f"{value!r} is not a whole number from {least} to {most}.")
        return int(value)

    return parse


def number(least: float, most: float) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        try:
            parsed = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            parsed = math.nan
        if not least <= parsed <= most:
            raise SettingsError(f"{value!r} is not a number from {least:g} to {most:g}.")
        return parsed

    return parse


def choice(*names: str) -> Parser:
    def parse(value: object) -> str:
        if (name := str(value).strip().lower()) not in names:
            raise SettingsError(f"{value!r} is not one of {', '.join(names)}.{suggestion(name, names)}")
        return name

    return parse


def plugin(*names: str) -> Parser:
    """A built-in name, an import path, or a class."""

    def parse(value: Any) -> Any:
        is_path = isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)*[:.]\w+(\.\w+)*", value.strip()[:1000])
        try:
            return value if callable(value) else value.strip() if is_path else choice(*names)(value)
        except SettingsError as error:
            raise SettingsError(f"{error} A class of your own is written as module:Class.") from None

    return parse


def placer(value: object) -> object:
    if isinstance(value, str) or not (callable(value) or isinstance(value, Collection)):
        raise SettingsError("Only Python can give this: a function of a block, or a tier for each block's index.")
    return value if callable(value) or isinstance(value, Mapping) else tuple(value)


def switch(value: object) -> bool:
    return choice("true", "yes", "on", "1", "false", "no", "off", "0")(value) in ("true", "yes", "on", "1")


def folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise SettingsError(f"{value!r} is not a path.")
    if "\0" in os.fspath(value):
        raise SettingsError(f"{value!r} has a null character, which no path may.")
    return Path(value)


def folders(value: object) -> ColdDir:
    """A path or a list. In text, a comma or colon parts two paths only if the second starts with /, ~/ or ./."""
    found: list[Path] = []
    for item in value if isinstance(value, list | tuple) and value else [value]:
        if not isinstance(item, str) or os.path.lexists(expand(folder(item))):
            found.append(folder(item))
        elif item.startswith("[") and item.endswith("]"):
            found += [folder(part.strip().strip("'\"")) for part in item[1:-1].split(",")]
        else:
            found += map(folder, re.split(r"[,:] *(?=(?:~|\.\.?)?/)", item))
    return found[0] if len(found) == 1 else tuple(found)


def heat_file(value: object) -> Path:
    """A damaged profile is replaced, so no other file may pass for one."""
    if (path := folder(value)).suffix != ".routing":
        raise SettingsError(f"{value!r} does not end in .routing.")
    return path


def model_name(value: Any) -> str:
    folder(value)
    return os.fspath(value)


def word(value: object) -> str:
    """The message leaves the value out, since it may be a key."""
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]{1,1024}", value.strip()):
        raise SettingsError("This takes one word of visible ASCII characters.")
    return value.strip()


def address(value: object) -> str:
    found = re.fullmatch(r"([\w.-]{1,253}|\[[\da-fA-F:.]{2,45}\]):(\d{1,5})", str(value).strip(), re.ASCII)
    if not (found and 0 < int(found[2]) < 1 << 16):
        raise SettingsError(f"{value!r:.80} is not an address and a port, like 10.0.0.1:7001 or [fd00::1]:7001.")
    return found[0]


def words(value: object) -> tuple[str, ...]:
    """A list, or text with commas."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(word(part) for item in items for part in str(item).split(",") if part.strip())


def expand(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. pathlib's own raises on a user that does not exist."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to a message, or nothing."""
    close = difflib.get_close_matches(word[:200], list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""


def setting(default: Any, parse: Parser, about: str) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "about": about})


@dataclass(frozen=True)
class Settings:
    """Where a default is None, the planner decides."""

    memory: int | None = setting(None, size, "The budget, such as 1.5G. Default: what is free, less the reserve.")
    reserve: int | None = setting(None, size, "Free memory to leave to others. Default: 5% of it, from 64M to 2G.")
    context: int | None = setting(None, whole(1, 1 << 26), "The most tokens in prompt and answer. Default: 4096.")
    batch_size: int = setting(1, whole(1, 1024), "The most requests in one pass. Default: 1; up to 4 for serve.")
    tiering: bool = setting(True, switch, "Leave weights on disk when they do not fit.")
    hot_layers: int | tuple[int, ...] | None = setting(
        None, layers, "The layers to keep in memory: a count, all, or indices such as 0,4,8-11. The rest stream."
    )
    hot_layer_limit: int | Fraction | None = setting(
        None, size_or_share, "A ceiling on hot plus cached weights, such as 8G or 50%."
    )
    cache_size: int | None = setting(None, size, "Memory for caching cold blocks, beyond the read ring.")
    pin: bool = setting(False, switch, "Lock the hot weights in RAM.")
    preload: bool = setting(False, switch, "Fill the cache before the first request.")
    device: str = setting("auto", choice("auto", "cpu", "gpu"), "auto, cpu or gpu. Default: a GPU if JAX has one.")
    gpu_memory: int | None = setting(None, size, "The most memory to take on each GPU. Default: what is free there.")
    gpu_layers: int | None = setting(
        None, whole(0, 1 << 20), "Keep so many whole layers on the GPU, and no other experts. 0 computes on the CPU."
    )
    host_compute: bool = setting(
        False, switch, "Compute experts that the GPU lacks on the CPU. This trades bit-identical answers for speed."
    )
    device_memory: int | None = setting(None, size, "On a CPU, keep a device tier of this size apart from the host's.")
    devices: int = setting(1, whole(1, 64), "Spread the experts over so many of this host's GPUs.")
    coordinator: str | None = setting(None, address, "With several hosts: HOST:PORT of the first, on a trusted link.")
    num_hosts: int = setting(1, whole(1, 256), "Spread the experts over so many hosts.")
    host_index: int = setting(0, whole(0, 255), "Which of them this is. Host 0 answers; the others compute experts.")
    in_place: bool = setting(False, switch, "Run a local GGUF where it lies, without a second copy.")
    keep_download: int = setting(
        KEPT_DOWNLOAD_BYTES, size, "Import a larger download shard by shard, and keep none of it. Default: 8G."
    )
    cold_dir: ColdDir | None = setting(
        None, folders, "Where stores are kept; repeat it for several disks. Default: ~/.cache/colibri_jax."
    )
    mirror: bool = setting(False, switch, "Keep a whole copy in each cold folder, and not a stripe.")
    quantize: str | None = setting(
        None, canonical_mix, "Import floats as q8_0, q6_k, q5_k, q4_k or q4_0, or by part: experts=q4_k,dense=q8_0."
    )
    kv_dtype: str | None = setting(
        None, choice("q8", "f16", "f32"), "q8, f16 or f32. Default: f16; f32 for f32 weights."
    )
    reader: str = setting("direct", choice("direct", "tensorstore", "mmap"), "direct, tensorstore or mmap.")
    policy: Plugin = setting(
        "frequency", plugin("frequency", "lru"), "Which cached block goes first: frequency, lru, or module:Class."
    )
    prefetch: bool = setting(True, switch, "Read blocks ahead of their use.")
    prefetcher: Plugin = setting("lookahead", plugin("lookahead"), "What guesses experts: lookahead, or module:Class.")
    prefix_reuse: bool = setting(True, switch, "Keep the KV cache of what a prompt shares with earlier ones.")
    sessions: Path | None = setting(None, folder, "Keep conversations' KV cache in this folder, across restarts.")
    sessions_size: int = setting(4 * GIB, size, "The most KV cache to keep on disk. Default: 4G; 0 for none.")
    overflow: str | None = setting(
        None, choice("error", "window"), "When a conversation outgrows the context: error, or window to drop old turns."
    )
    speculation: bool = setting(True, switch, "Guess tokens and check several in one pass, while that gains.")
    draft: str | None = setting(None, model_name, "A small model with the same tokenizer, to guess tokens.")
    heat_profile: bool = setting(True, switch, "Remember which experts are used most, and start with those.")
    heat_file: Path | None = setting(None, heat_file, "Keep that in this .routing file, and not beside the store.")
    compile_cache: bool = setting(True, switch, "Keep compiled functions in the user's cache folder.")
    kernels: str | None = setting(
        None,
        choice("avx512", "avx512bw", "avx2", "neon", "portable", "jax"),
        "avx512, avx512bw, avx2, neon, portable or jax. Default: the fastest.",
    )
    threads: int | None = setting(None, whole(1, 1024), "Compute threads. Default: the cores this process may use.")
    chunk_tokens: int | None = setting(None, whole(1, 4096), "The most prompt tokens in one pass over the weights.")
    trace: Path | None = setting(None, folder, "Add a line of JSON to this file for each use of a block.")
    placement: Any = setting(None, placer, "")  # With nothing to say about it, it gets no flag.

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """From values as people write them. None stands for the default."""
        return cls(**parse_fields(cls, values))


@dataclass(frozen=True)
class Serving:
    """The settings that only `serve` has a use for."""

    host: str = setting("127.0.0.1", word, "The address to listen on. Default: 127.0.0.1.")
    port: int = setting(8000, whole(0, 65535), "Default: 8000; 0 takes a free one.")
    api_key: str | None = setting(None, word, "The key that clients must send. Safer as COLIBRI_API_KEY.")
    allow_no_key: bool = setting(False, switch, "Listen beyond loopback without a key.")
    allow_hosts: tuple[str, ...] = setting((), words, "Further names that clients may reach the server by.")
    allow_origins: tuple[str, ...] = setting((), words, "Web pages that may call it, such as http://localhost:3000.")
    max_body: int = setting(4 * MIB, size, "The largest request. Default: 4M.")
    max_queue: int = setting(64, whole(0, 1 << 16), "The most answers that may wait for their turn. Default: 64.")
    keep_alive_s: float = setting(15.0, number(0, 3600), "A silent stream gets a comment this often. 0: never.")
    drain_s: float = setting(600.0, number(0, 1e6), "How long SIGTERM lets requests finish. Default: 600.")


def parse_fields(schema: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Check `values` against a dataclass whose fields each have a parser."""
    parsers = {field.name: field.metadata["parse"] for field in dataclasses.fields(schema)}
    parsed = {}
    for name, value in values.items():
        if name not in parsers:
            cure = suggestion(name, parsers) or f" These exist: {', '.join(parsers)}."
            raise SettingsError(f"There is no setting called {name}.{cure}")
        try:
            if value is not None:
                parsed[name] = parsers[name](value)
        except SettingsError as error:
            raise SettingsError(f"{name}: {error}") from None
    return parsed
