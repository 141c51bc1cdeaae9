"""MiniMax-M3's text model: clamped networks, a shared expert, and attention to a few blocks of earlier tokens.

Each key-value head has an index head that chooses its blocks, and so has caches of its own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import PAGE_TOKENS, Activations, Batch, Clamp, Entries, Heads, Rating
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.families import minimax_m2
from colibri_jax.models.family import MAX_EXPERTS, MAX_LAYERS, Family, LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.feed_forward import SIGMOID
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention
from colibri_jax.models.mixture import SHARED, MixtureConfig
from colibri_jax.models.projections import norm_weight, project
from colibri_jax.models.reading.spellings import kinds_of_layers, places_of, with_network_width, with_one_added
from colibri_jax.models.state import latent_state
from colibri_jax.models.transformer import MAX_HEAD_WIDTH
from colibri_jax.models.weights import Weight, whole

USUAL_CLAMP = Clamp(slope=1.702, limit=7.0)  # A GGUF does not say.
ATTENTION_KINDS = {
    **dict.fromkeys((0, "full_attention"), "full"),
    **dict.fromkeys((1, "indexed_attention", "minimax_m3_sparse"), "indexed"),
}
NETWORK_KINDS = {0: "dense", "dense": "dense", 1: "routed", "sparse": "routed"}


@dataclass(frozen=True)
class BlockIndexer:
    layers: tuple[int, ...]
    heads: int
    width: int
    block_tokens: int
    top_k: int  # How many blocks a token attends to,
    local_blocks: int  # of which so many are the latest.


@dataclass(frozen=True, kw_only=True)
class M3Config(MixtureConfig):
    indexer: BlockIndexer
    clamp: Clamp

    def __post_init__(self) -> None:
        super().__post_init__()
        indexer = self.indexer
        if indexer.layers and (indexer.heads != self.kv_heads or indexer.width < self.rope.width):
            raise ModelError(
                "The model's indexer needs a head for each key-value head, as wide as the part that turns."
            )
        if indexer.local_blocks > indexer.top_k:
            raise ModelError(
                f"The model's {indexer.local_blocks} local blocks exceed the {indexer.top_k} that it reads."
            )


def before_experts(
    ops: Ops, config: M3Config, spec: LayerSpec, params: Params, x: Activations, caches: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    attend = attend_to_blocks if "index_q" in params else attention.attend
    attended, caches = attend(ops, config, params, normed, caches, batch)
    x = ops.add_scaled(x, attended, 1.0)

    routed = feed_forward.route(ops, config, params, x, batch) if spec.experts else None
    normed = routed.x if routed else ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
    added = feed_forward.network(ops, params, normed, batch, SHARED if routed else "", config.clamp.activation)
    return LayerOutput(ops.add_scaled(x, added, 1.0), caches, routed)


def attend_to_blocks(
    ops: Ops, config: M3Config, params: Params, x: Activations, caches: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    """The caches are the indexer's, and then each head's keys and values."""

    def normed_and_turned(name: str, queries: Activations, keys: Activations, width: int) -> tuple[Activations, ...]:
        queries = ops.rms_norm(queries, params[f"{name}_q_norm"], config.norm_epsilon)
        keys = ops.rms_norm(keys, params[f"{name}_k_norm"], config.norm_epsilon)
        return ops.rotate(queries, keys, batch.rotation, config.rope.interleaved, Heads(width, width))

    indexer, names = config.indexer, ("attn_q", "attn_k", "attn_v", "index_q", "index_k")
    queries, keys, values, index_queries, index_keys = project(ops, params, x, batch, *names)
    queries, keys = normed_and_turned("attn", queries, keys, config.head_width)
    index_queries, index_keys = normed_and_turned("index", index_queries, index_keys, indexer.width)
    index_cache = ops.remember(caches[0], index_keys, batch)

    count = min(indexer.top_k, math.ceil(batch.pages.shape[1] * PAGE_TOKENS / indexer.block_tokens))
    rating, unweighted = Rating(indexer.block_tokens, indexer.local_blocks, rectifies=False), jnp.ones((len(x), 1))
    by_head = (jnp.split(each, config.kv_heads, axis=1) for each in (queries, keys, values, index_queries))
    attended, updated = [], [index_cache]
    for head, (group, key, value, index_query) in enumerate(zip(*by_head, strict=True)):
        key_cache = ops.remember(caches[1 + 2 * head], key, batch)
        value_cache = ops.remember(caches[2 + 2 * head], value, batch)
        chosen = ops.choose(index_query, unweighted, Entries(index_cache), batch, count, rating)
        blocks = Entries(key_cache, value_cache, chosen=chosen, run=indexer.block_tokens)
        attended.append(ops.attend_to(group, [blocks], batch, config.attention_scale, config.head_width))
        updated += [key_cache, value_cache]
    return project(ops, params, jnp.concatenate(attended, axis=1), batch, "attn_output")[0], tuple(updated)


def layers(config: M3Config) -> list[LayerSpec]:
    indexer, by_head = config.indexer, latent_state(*[config.head_width] * (2 * config.kv_heads))
    indexed = latent_state(indexer.width) + by_head.sparse(indexer.top_k * indexer.block_tokens)
    states = [
        indexed if layer in config.indexer.layers else full for layer, full in enumerate(attention.states(config))
    ]
    return feed_forward.layer_specs(config, states, config.clamp.activation)


def workload(config: M3Config) -> Workload:
    full, indexer = attention.workload(config), config.indexer
    by_head_copies = 2 * (config.heads + config.kv_heads) * config.head_width
    index_floats = 4 * (indexer.heads + 1) * indexer.width + indexer.heads * indexer.top_k
    indexed_count, full_count = len(indexer.layers), config.layers - len(indexer.layers)
    unlimited_products = indexed_count * indexer.heads * indexer.width + full_count * full.attention_products
    sparse = replace(
        full,
        layer_floats=full.layer_floats + by_head_copies + index_floats,
        key_width=full.key_width + indexer.width,
        attended_limit=indexer.top_k * indexer.block_tokens,
        index_products=unlimited_products // config.layers,
    )
    return transformer.workload(config, sparse)


def weights(config: M3Config) -> Iterator[Weight]:
    return map(with_one_added, _weights(config))


def _weights(config: M3Config) -> Iterator[Weight]:
    indexer = config.indexer
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from attention.weights(config, layer)
        if layer in indexer.layers:
            for part, rows in ("q", indexer.heads * indexer.width), ("k", indexer.width):
                name, hf, gguf = f"index_{part}", f"self_attn.index_{part}", f"indexer.{part}"
                yield whole(name, (rows, config.width), "dense", f"{hf}_proj.weight", f"{gguf}_proj.weight", layer)
                yield norm_weight(f"{name}_norm", indexer.width, f"{hf}_norm", layer, f"{gguf}_norm")
        yield from map(minimax_m2.with_bias_beside_router, mixture.weights(config, layer, minimax_m2.NAMES))


def from_hf(fields: Fields) -> M3Config:
    minimax_m2.require_biased_sigmoid(fields)
    require(fields, "hidden_act", ("swigluoai", "silu"))  # transformers saves the first as the second.
    require(fields, "swiglu_beta", (1,))
    require(fields, "qk_norm_type", ("per_head",))
    require(fields, "use_gemma_norm", (True,))
    require(fields, "attention_output_gate", (False,))
    count = fields.count("num_hidden_layers", most=MAX_LAYERS)
    fields = fields.overridden({"hidden_act": "silu"}).with_defaults(
        head_dim=128, num_key_value_heads=4, rope_theta=5e6, max_position_embeddings=524288, moe_layer_freq=[1] * count
    )
    clamp = Clamp(fields.number("swiglu_alpha", USUAL_CLAMP.slope), fields.number("swiglu_limit", USUAL_CLAMP.limit))
    key = "mlp_layer_types" if fields.get("mlp_layer_types") else "moe_layer_freq"
    return M3Config.from_hf(
        minimax_m2.with_rotary_share(fields),
        indexer=_indexer_from_hf(fields, count),
        clamp=clamp,
        qk_norm="head",
        experts=fields.count("num_local_experts", 128, MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok", 4),
        router=replace(minimax_m2.ROUTER, scale=fields.number("routed_scaling_factor", 2.0)),
        dense_layers=places_of("dense", kinds_of_layers(fields, key, NETWORK_KINDS, count)),
        dense_width=fields.count("dense_intermediate_size", 12288),
        shared_width=fields.count("shared_intermediate_size", 3072),
    )


def _indexer_from_hf(fields: Fields, count: int) -> BlockIndexer:
    """MiniMax's own section counts where it has a key, and transformers' keys elsewhere."""
    own = fields.section("sparse_attention_config").with_defaults(
        sparse_attention_freq=[0] * count,
        sparse_num_index_heads=fields.get("index_n_heads", 4),
        sparse_index_dim=fields.get("index_head_dim", 128),
        sparse_block_size=fields.get("index_block_size", 128),
        sparse_topk_blocks=fields.get("index_topk_blocks", 16),
        sparse_local_block=fields.get("index_local_blocks", 1),
    )
    require(own, "use_sparse_attention", (True,))
    require(own, "sparse_init_block", (0,))
    require(own, "sparse_score_type", ("max",))
    listed_in = (fields, "layer_types") if fields.get("layer_types") else (own, "sparse_attention_freq")
    return BlockIndexer(
        layers=places_of("indexed", kinds_of_layers(*listed_in, ATTENTION_KINDS, count)),
        heads=own.count("sparse_num_index_heads"),
        width=own.count("sparse_index_dim", most=MAX_HEAD_WIDTH),
        block_tokens=own.count("sparse_block_size"),
        top_k=own.count("sparse_topk_blocks"),
        local_blocks=own.optional_count("sparse_local_block"),
    )


def from_gguf(header: GgufHeader) -> M3Config:
    header = with_network_width(header)
    fields, count = header.fields, transformer.gguf_layer_count(header.fields)
    require(fields, "expert_gating_func", (SIGMOID,))
    require(fields, "expert_weights_norm", (True,))
    indexer = BlockIndexer(
        layers=tuple(layer for layer in range(count) if f"blk.{layer}.indexer.q_proj.weight" in header.shapes),
        heads=fields.count("attention.indexer.head_count"),
        width=fields.count("attention.indexer.key_length", most=MAX_HEAD_WIDTH),
        block_tokens=fields.count("attention.indexer.block_size"),
        top_k=fields.count("attention.indexer.top_k"),
        local_blocks=fields.optional_count("attention.indexer.local_blocks"),
    )
    router = replace(minimax_m2.ROUTER, scale=fields.number("expert_weights_scale", 1.0))
    config = M3Config.from_gguf(header, indexer=indexer, clamp=USUAL_CLAMP, router=router)
    return mixture.with_gguf_experts(config, header)


MINIMAX_M3 = Family(
    model_type="minimax_m3_vl",
    gguf_architecture="minimax-m3",
    config_class=M3Config,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    spare_tensors=r"patch_merge_mlp\..*",
    layers=layers,
    workload=workload,
    before_experts=before_experts,
    after_experts=transformer.add_experts,
    head=transformer.head,
    route=feed_forward.route,
)
FAMILIES = (MINIMAX_M3,)
