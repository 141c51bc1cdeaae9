"""The GGUF keys that llama.cpp needs for each family that `experiments.shapes` writes, without their prefix."""

from collections.abc import Callable
from typing import Any

from colibri_jax.models.feed_forward import SIGMOID
from colibri_jax.models.kin.v4_config import SQRT_SOFTPLUS

Metadata = dict[str, Any]


def _qwen3_moe(config: Any) -> Metadata:
    return {
        "block_count": config.layers,
        "context_length": config.max_context,
        "embedding_length": config.width,
        "feed_forward_length": getattr(config, "dense_width", config.hidden_width),
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_width,
        "attention.value_length": config.head_width,
        "attention.layer_norm_rms_epsilon": config.norm_epsilon,
        "rope.dimension_count": config.rope.width,
        "rope.freq_base": _base_of(config.rope.frequencies),
        "expert_count": config.experts,
        "expert_used_count": config.top_k,
        "expert_feed_forward_length": config.hidden_width,
    }


def _glm_moe_dsa(config: Any) -> Metadata:
    own = {
        "attention.value_length": config.latent.value_width,
        "attention.q_lora_rank": config.latent.query_rank,
        "attention.kv_lora_rank": config.latent.rank,
    }
    return _qwen3_moe(config) | _indexer(config, config.indexer.top_k) | _router(config, SIGMOID) | own


def _qwen4_exp(config: Any) -> Metadata:
    delta, hashing, (table,) = config.delta, config.hashing, config.tables
    pairs, ratio = len(config.rope.frequencies), config.indexer.block_tokens
    own = {
        "expert_shared_feed_forward_length": config.shared_width,
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        "attention.compress_ratios": [0 if layer in delta.layers else ratio for layer in range(config.layers)],
        "ssm.conv_kernel": delta.taps,
        "ssm.inner_size": delta.heads * delta.value_width,
        "ssm.state_size": delta.key_width,
        "ssm.time_step_rank": delta.heads,
        "ssm.group_count": delta.key_heads,
        "hyper_connection.count": config.streams.count,
        "hyper_connection.low_rank": config.streams.rank,
        "embedding_length_per_layer_input": hashing.columns,
        "ple.layers": [table.layer],
        "ple.ngram_size": hashing.tokens,
        "ple.heads_per_ngram": len(table.sizes) // (hashing.tokens - 1),
        "ple.conv_kernel": hashing.taps,
        "ple.eos_token_id": hashing.end_token,
        "ple.layer_multipliers": table.multipliers,
        "ple.head_offsets": table.first_rows,
        "ple.head_vocab_sizes": table.sizes,
    }
    return _qwen3_moe(config) | _indexer(config, config.indexer.top_tokens) | own


def _deepseek_v4(config: Any) -> Metadata:
    """Without YaRN, which costs no time."""
    own = {
        "attention.q_lora_rank": config.query_rank,
        "attention.sliding_window": config.window,
        "attention.output_group_count": config.output_groups,
        "attention.output_lora_rank": config.output_rank,
        "attention.compress_ratios": list(config.ratios),
        "attention.compress_rope_freq_base": _base_of(config.compressed_rope.frequencies),
        "expert_shared_count": 1,
        "swiglu_clamp_exp": [config.limit] * config.layers,
        "hash_layer_count": len(config.hashed_layers),
        "hyper_connection.count": config.connections.streams,
        "hyper_connection.sinkhorn_iterations": config.connections.rounds,
        "hyper_connection.epsilon": config.connections.epsilon,
    }
    return _qwen3_moe(config) | _indexer(config, config.indexer.top_k) | _router(config, SQRT_SOFTPLUS) | own


def _indexer(config: Any, top_k: int) -> Metadata:
    sizes = {"head_count": config.indexer.heads, "key_length": config.indexer.width, "top_k": top_k}
    return {f"attention.indexer.{key}": size for key, size in sizes.items()}


def _router(config: Any, gating: int) -> Metadata:
    router = config.router
    return {
        "expert_gating_func": gating,
        "expert_weights_norm": router.normalizes,
        "expert_weights_scale": router.scale,
    }


def _base_of(frequencies: tuple[float, ...]) -> float:
    """Scalings leave the fastest pairs as they are."""
    return float(round(frequencies[1] ** -len(frequencies)))


METADATA: dict[str, Callable[[Any], Metadata]] = {
    "qwen3_moe": _qwen3_moe,
    "glm_moe_dsa": _glm_moe_dsa,
    "qwen4_exp": _qwen4_exp,
    "deepseek_v4": _deepseek_v4,
}
