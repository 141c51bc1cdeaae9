"""Every setting, once. Each is a keyword of `load`, a flag, an environment variable and a key of a config file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from colibri_jax.notation.sizes import GIB, MIB
from colibri_jax.settings.fields import (
    ColdDir,
    address,
    chat_template,
    choice,
    device_name,
    folder,
    folders,
    heat_file,
    layers,
    model_name,
    model_names,
    number,
    parse_fields,
    picture_size,
    placer,
    plugin,
    setting,
    size,
    size_or_share,
    switch,
    whole,
    word,
    words,
)
from colibri_jax.settings.mixes import canonical_mix

Plugin = str | Callable[..., Any]

OWN_MTP = "mtp"  # As a draft: the model's own multi-token-prediction layer.
NO_VISION = "off"
KEPT_DOWNLOAD_BYTES = 8 * GIB
MAX_STEPS = 250  # Of a denoiser.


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
    device: str = setting("auto", device_name, "auto, cpu, gpu, vulkan or vulkan:INDEX. Default: a GPU if JAX has one.")
    gpu_memory: int | None = setting(None, size, "The most memory to take on each GPU. Default: most of what is free.")
    gpu_layers: int | None = setting(
        None, whole(0, 1 << 20), "Keep so many whole layers on the GPU, and no other experts. 0 computes on the CPU."
    )
    host_compute: bool = setting(
        False, switch, "Compute experts that the GPU lacks on the CPU. On plain JAX, that changes last bits."
    )
    device_memory: int | None = setting(None, size, "On a CPU, keep a device tier of this size apart from the host's.")
    devices: int = setting(1, whole(1, 64), "Spread the experts over so many of this host's GPUs.")
    coordinator: str | None = setting(None, address, "With several hosts: HOST:PORT of the first, on a trusted link.")
    num_hosts: int = setting(1, whole(1, 256), "Spread the experts over so many hosts.")
    host_index: int = setting(0, whole(0, 255), "Which of them this is. Host 0 answers; the others compute experts.")
    in_place: bool = setting(False, switch, "Run a local GGUF where it lies, without a second copy.")
    as_language_model: bool = setting(False, switch, "Load a decoder that embeds as the language model that it is too.")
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
    prefetcher: Plugin = setting("lookahead", plugin("lookahead"), "What to prefetch: lookahead, or module:Class.")
    prefer_cached: float = setting(
        0.0, number(0, 1), "Pick cached experts over slightly better ones, such as 0.2. Trades accuracy for speed."
    )
    prefix_reuse: bool = setting(True, switch, "Keep the KV cache of what a prompt shares with earlier ones.")
    sessions: Path | None = setting(None, folder, "Keep conversations' KV cache in this folder, across restarts.")
    sessions_size: int = setting(4 * GIB, size, "The most KV cache to keep on disk. Default: 4G; 0 for none.")
    overflow: str | None = setting(
        None, choice("error", "window"), "When a conversation outgrows the context: error, or window to drop old turns."
    )
    chat_template: str | Path | None = setting(
        None, chat_template, "A Jinja file to use in place of the model's chat template, or chatml or deepseek-v3.2."
    )
    stable_history: bool = setting(
        False, switch, "Keep past rounds' reasoning in the prompt, against the template, so that none is read twice."
    )
    speculation: bool = setting(True, switch, "Draft tokens and check several in one pass, while that gains.")
    draft: str | None = setting(
        None, model_name, "What drafts tokens: mtp for the model's own MTP layer, that layer's file, or a small model."
    )
    vision: str | None = setting(
        None,
        lambda value: NO_VISION if value is False else model_name(value),
        "The vision tower: an mmproj file, or off. Default: the model's own, or the one beside it.",
    )
    image_tokens: int | None = setting(
        None, whole(1, 16384), "The most tokens that a picture becomes. Default: a quarter of the context, up to 4096."
    )
    denoiser: str | None = setting(None, model_name, "For an image model: a GGUF to use in place of its own denoiser.")
    size: tuple[int, int] | None = setting(
        None, picture_size, "For an image model: the width and the height, such as 768x512. Default: 1024x1024."
    )
    steps: int | None = setting(None, whole(1, MAX_STEPS), "For an image model: the denoising steps. Default: 40.")
    heat_profile: bool = setting(True, switch, "Remember which experts are used most, and start with those.")
    heat_file: Path | None = setting(None, heat_file, "Keep that in this .routing file, and not beside the store.")
    compile_cache: bool = setting(True, switch, "Keep compiled functions in the user's cache folder.")
    kernels: str | None = setting(
        None,
        choice("avx512", "avx512bf16", "avx512bw", "avx2", "neon", "portable", "cuda", "cuda-fast", "jax"),
        "avx512, avx512bf16, avx512bw, avx2, neon, portable, cuda, cuda-fast or jax. Default: the fastest exact ones.",
    )
    threads: int | None = setting(None, whole(1, 1024), "Compute threads. Default: the cores this process may use.")
    chunk_tokens: int | None = setting(None, whole(1, 4096), "The most prompt tokens in one pass over the weights.")
    trace: Path | None = setting(None, folder, "Add a line of JSON to this file for each use of a block.")
    placement: Any = setting(None, placer, "")  # A setting without help text gets no flag.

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
    alias: tuple[str, ...] = setting((), words, "Further names that the model answers to; * for any name.")
    with_models: tuple[str, ...] = setting(
        (), model_names, "An embedder, a reranker or a decision model to serve too, in the same budget. Repeat it."
    )
    max_body: int = setting(4 * MIB, size, "The largest request. Default: 4M, or up to 32M for pictures.")
    max_queue: int = setting(64, whole(0, 1 << 16), "The most answers that may wait for their turn. Default: 64.")
    keep_alive_s: float = setting(15.0, number(0, 3600), "A silent stream gets a comment this often. 0: never.")
    drain_s: float = setting(600.0, number(0, 1e6), "How long SIGTERM lets requests finish. Default: 600.")
