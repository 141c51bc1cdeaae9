"""Headers that differ from the published ones in a key that no tensor would betray."""

import itertools
import math

import pytest

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields, GgufHeader, keys_asked
from colibri_jax.models.ngrams.hashes import primes_from
from colibri_jax.models.reading.variants import GGUF_KEYS, refuse_ignored
from colibri_jax.models.registry import FAMILIES
from tests import specimens
from tests.models import published

CONFIGS = {
    model.family: model.config.get("text_config", model.config) for model in (*published.MODELS, *specimens.published())
}
GGUF = {
    "block_count": 4, "context_length": 256, "embedding_length": 64, "feed_forward_length": 96, "vocab_size": 100,
    "attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-5, "expert_count": 8, "expert_used_count": 1,
    "ssm.time_step_rank": 4, "ssm.group_count": 2, "ssm.state_size": 16, "ssm.inner_size": 64, "ssm.conv_kernel": 4,
}  # fmt: skip


def from_hf(family, **changes):
    return FAMILIES[family].config_from_hf(Fields(CONFIGS[family] | changes, "config.json"))


def from_gguf(family, changes):
    fields = Fields(GGUF | changes, "model.gguf")
    with keys_asked() as asked:
        config = FAMILIES[family].config_from_gguf(GgufHeader(fields, {"blk.0.ffn_gate_inp.weight": (8, 64)}, None))
    refuse_ignored(fields, asked, GGUF_KEYS)
    return config


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 24}, "chunked_attention"),
        ("gpt_oss", {"layer_types": ["sliding_attention"]}, "an entry for each layer"),
        ("mimo_v2_flash", {"hybrid_layer_pattern": [0, 1]}, "an entry for each layer"),
        ("llama4", {"no_rope_layers": [3]}, "an entry for each layer"),
        ("llama", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(family, changes, cause):
    with pytest.raises(ModelError, match=cause):
        from_hf(family, **changes)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        *(
            (family, {"expert_gating_func": 2}, "expert_gating_func")
            for family in ("granitemoe", "gpt_oss", "minimax", "qwen3_next", "gemma4", "olmoe")
        ),
        ("minimax_m2", {"expert_weights_norm": False}, "expert_weights_norm"),
        ("minimax_m3_vl", {"expert_weights_norm": False}, "expert_weights_norm"),
        ("llama", {"attention.rope_pattern": [True, True, True, False]}, "rope_pattern"),
        ("deepseek_v3", {}, "DeepSeek V2"),
    ],
)
def test_a_gguf_that_would_be_computed_wrongly_is_refused(family, changes, cause):
    with pytest.raises(ModelError, match=cause):
        from_gguf(family, changes)


@pytest.mark.parametrize(("family", "kind"), [("glm5_next", "deepseek"), ("qwen4_exp", "qwen")])
def test_an_earlier_name_for_a_kind_of_layer_means_the_same(family, kind):
    usual = from_hf(family)
    kinds = (["linear_attention"] * 3 + [f"{kind}_sparse_attention"]) * usual.layers
    assert from_hf(family, layer_types=kinds) == usual


def test_a_gguf_of_llama_4_may_list_the_layers_that_rotate():
    assert from_gguf("llama4", {}).unrotated_layers == (3,)
    listed = from_gguf("llama4", {"attention.rope_pattern": [True, False, True, True]})
    assert (listed.unrotated_layers, listed.chunks) == ((1,), (8192, 0, 8192, 8192))


@pytest.mark.parametrize(("family", "usual"), [("qwen3_next", False), ("qwen3_5_moe", True)])
def test_a_gguf_may_state_the_order_of_its_value_heads(family, usual):
    assert from_gguf(family, {}).delta.is_tiled == usual
    assert from_gguf(family, {"ssm.v_head_reordered": not usual}).delta.is_tiled != usual


def test_latent_attention_states_the_width_of_its_whole_cache():
    assert FAMILIES["deepseek_v32"].workload(from_hf("deepseek_v32")).key_width == 512 + 64 + 128


@pytest.mark.parametrize(("least", "count"), [(0, 4000), (16_000_000, 30)])
def test_the_sieve_agrees_with_trial_division(least, count):
    expected = (n for n in itertools.count(max(least, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    assert list(itertools.islice(primes_from(least), count)) == list(itertools.islice(expected, count))
