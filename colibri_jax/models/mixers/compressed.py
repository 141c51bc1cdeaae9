"""DeepSeek V4's attention: over a window of tokens, and over entries that each stand for several earlier ones.

All heads share one vector for each token or entry, which is both key and value. A value is thus turned by its position,
so each result is turned back by its token's. The families differ in how they make entries and choose among them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from colibri_jax.errors import ModelError
from colibri_jax.formats.packing import PANEL_ROWS
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import PAGE_TOKENS, Activations, Batch, Entries, Heads
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.mixers.latent import Indexer
from colibri_jax.models.projections import project
from colibri_jax.models.rope import LaggingRope, Rope
from colibri_jax.models.state import State, entry_state
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Origin, Role, Weight

MAX_RATIO = 1024


@dataclass(frozen=True, kw_only=True)
class CompressedConfig(TransformerConfig):
    query_rank: int
    output_groups: int  # Of heads. Each group's results have a matrix of their own,
    output_rank: int  # with so many rows.
    window: int
    ratios: tuple[int, ...]  # For each layer, the tokens that an entry stands for. 0 if it has only the window.
    compressed_rope: Rope  # In place of `rope`, in the layers that have entries.
    indexer: Indexer

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.ratios) != self.layers or not all(0 <= ratio <= MAX_RATIO for ratio in self.ratios):
            raise ModelError(f"Each of the model's {self.layers} layers needs a compression ratio of 0 to {MAX_RATIO}.")
        if self.heads % self.output_groups or self.output_rank % PANEL_ROWS:
            raise ModelError(
                f"The model's {self.output_groups} output groups must divide its {self.heads} heads, and their rank, "
                f"{self.output_rank}, must be a multiple of {PANEL_ROWS}."
            )
        if not 0 < self.compressed_rope.width <= self.indexer.width or not self.rope.width:
            raise ModelError("The model's heads need a part that turns, and its indexer's must be as wide as that.")

    @property
    def lags(self) -> list[int]:
        """An entry is made with its last token and turned as its first, which lies so far back."""
        return sorted({0, *(ratio - 1 for ratio in self.ratios if ratio)})

    @property
    def other_ropes(self) -> tuple[LaggingRope, ...]:
        return tuple(LaggingRope(self.compressed_rope, lag) for lag in self.lags)


def named(name: str, shape: tuple[int, ...], role: Role, own: str, layer: int | None, gguf: str = "") -> Weight:
    """A whole tensor, under DeepSeek's `own` name. transformers saves most of those within `model`."""
    gguf = gguf or f"{name}.weight"
    if layer is not None:
        own, gguf = f"layers.{layer}.{own}", f"blk.{layer}.{gguf}"
    hf = Origin(own, shape), Origin(f"model.{own}", shape)
    return Weight(name, shape, role, {"safetensors": hf, "gguf": (Origin(gguf, shape),)}, layer)


def also_named(weight: Weight, tensor: str) -> Weight:
    return weight.also_at("safetensors", weight.origins["safetensors"][0]._replace(tensor=tensor))


def flat(weight: Weight) -> Weight:
    """A trunk matrix as one vector, since a layer indexes it and does not multiply by it."""
    rows, columns = weight.shape
    return weight._replace(shape=(rows * columns,))


def weights(config: CompressedConfig, layer: int) -> Iterator[Weight]:
    width, queries = config.width, config.heads * config.head_width
    ranks = config.output_groups * config.output_rank
    yield named("attn_norm", (width,), "trunk", "attn_norm.weight", layer)
    yield named("attn_sinks", (config.heads,), "trunk", "attn.attn_sink", layer)
    yield named("attn_q_a", (config.query_rank, width), "dense", "attn.wq_a.weight", layer)
    yield named("attn_q_a_norm", (config.query_rank,), "trunk", "attn.q_norm.weight", layer)
    yield named("attn_q_b", (queries, config.query_rank), "dense", "attn.wq_b.weight", layer)
    yield named("attn_kv", (config.head_width, width), "dense", "attn.wkv.weight", layer)
    norm = named("attn_kv_a_norm", (config.head_width,), "trunk", "attn.kv_norm.weight", layer)
    yield also_named(norm, f"model.layers.{layer}.attn.norm.weight")
    yield named("attn_output_a", (ranks, queries // config.output_groups), "dense", "attn.wo_a.weight", layer)
    yield named("attn_output_b", (width, ranks), "dense", "attn.wo_b.weight", layer)


def index_query_weights(config: CompressedConfig, layer: int) -> Iterator[Weight]:
    heads, shape = config.indexer.heads, (config.indexer.heads * config.indexer.width, config.query_rank)
    yield named("index_q", shape, "dense", "attn.indexer.wq_b.weight", layer, "indexer.attn_q_b.weight")
    own = "attn.indexer.weights_proj.weight"
    yield named("index_weights", (heads, config.width), "dense", own, layer, "indexer.proj.weight")


def window_state(config: CompressedConfig) -> State:
    return entry_state(config.head_width, window=config.window)


def workload(config: CompressedConfig) -> Workload:
    queries, indexer = config.heads * config.head_width, config.indexer
    making_entries = 12 * (config.head_width + indexer.width)
    choosing = 2 * indexer.heads * indexer.width + indexer.heads + indexer.top_k
    ranks = config.output_groups * config.output_rank
    densest = min(filter(None, config.ratios), default=1)
    return Workload(
        width=config.width,
        layer_floats=3 * queries + 2 * config.query_rank + ranks + making_entries + choosing,
        widest_input=max(ranks, config.query_rank),
        by_head_input=queries,
        heads=max(config.heads, indexer.heads),
        attention_products=max(2 * queries, indexer.heads * indexer.width) // densest,
        key_width=config.head_width + indexer.width,
        attended_limit=(config.window + indexer.top_k) * densest,
        index_products=indexer.heads * indexer.width // densest,
    )


def project_all(ops: Ops, params: Params, x: Activations, batch: Batch, *names: str) -> dict[str, Activations]:
    """`x` through those of the named matrices that the layer has, in one call."""
    present = [name for name in names if name in params]
    return dict(zip(present, project(ops, params, x, batch, *present), strict=True))


def token_rotation(batch: Batch, ratio: int) -> Array:
    return batch.other_rotations[0] if ratio else batch.rotation


def entry_rotation(config: CompressedConfig, batch: Batch, ratio: int) -> Array:
    return batch.other_rotations[config.lags.index(ratio - 1)]


def turn(ops: Ops, x: Activations, head_width: int, rotation: Array) -> Activations:
    """The end of each head. `Ops.rotate` takes keys too, for which the rotation itself stands in."""
    stand_in = rotation.reshape(len(x), -1)
    return ops.rotate(x, stand_in, rotation, True, Heads(head_width, stand_in.shape[1], at_end=True))[0]


def most_entries(batch: Batch, ratio: int) -> int:
    """That a sequence can hold."""
    return max(batch.pages.shape[1] * PAGE_TOKENS // ratio, 1)


def attend(
    ops: Ops,
    config: CompressedConfig,
    params: Params,
    queries: Activations,
    vectors: Activations,
    window_cache: Array,
    entries: Sequence[Entries],
    batch: Batch,
) -> tuple[Activations, Array]:
    """From the queries and the tokens' own vectors, neither turned yet, to the result and the window's cache."""
    width, rotation = config.head_width, token_rotation(batch, entries[0].ratio if entries else 0)
    vectors = ops.rms_norm(vectors, params["attn_kv_a_norm"], config.norm_epsilon)
    queries, vectors = ops.rotate(queries, vectors, rotation, True, Heads(width, width, at_end=True))
    window_cache = ops.remember(window_cache, vectors, batch, window=config.window)
    parts = Entries(window_cache, window=config.window), *entries
    mixed = ops.attend_to(queries, parts, batch, config.attention_scale, width, params["attn_sinks"])
    mixed = turn(ops, mixed, width, jnp.stack([rotation[:, 0], -rotation[:, 1]], axis=1))
    (grouped,) = ops.linear(mixed, [params["attn_output_a"]], batch.real_tokens, config.output_groups)
    return project(ops, params, grouped, batch, "attn_output_b")[0], window_cache
