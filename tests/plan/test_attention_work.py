"""What the planner takes attention to cost in published models, against counts by hand."""

import pytest

from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.models.header import Fields
from colibri_jax.models.registry import FAMILIES
from colibri_jax.plan.attention_work import AttentionWork
from colibri_jax.plan.footprint import attended_bytes
from colibri_jax.store.outline import Outline
from tests import specimens
from tests.models import published

CONFIGS = {model.family: model.config for model in (*published.MODELS, *specimens.published())}
DEPTH = 10_000


def outline_of(name):
    family = FAMILIES[name]
    return Outline(name, family, family.config_from_hf(Fields(CONFIGS[name], "config.json")), (), {}, 0)


@pytest.mark.parametrize(
    ("family", "products"),
    [
        ("deepseek_v3", 61 * DEPTH * 128 * (576 + 512)),
        ("deepseek_v32", 61 * (2048 * 128 * (576 + 512) + DEPTH * 64 * 128)),
        ("gpt_oss", 12 * (DEPTH + 128) * 64 * (64 + 64)),
    ],
)
def test_a_token_attends_only_to_its_window_or_its_indexers_choice(family, products):
    outline = outline_of(family)
    work = AttentionWork(outline.layers, outline.workload)
    assert work.of_token(DEPTH) == products
    assert work.of_prompt(DEPTH) == pytest.approx(sum(map(work.of_token, range(DEPTH))), rel=1e-3)


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("deepseek_v3", 61 * 576),
        ("deepseek_v32", 61 * 128),
        ("deepseek_v4", 21 * 128 / 4 + 20 * 512 / min(128, PAGE_TOKENS)),
        ("glm_moe_dsa", 21 * 128),
        ("gpt_oss", 12 * 2 * 8 * 64),
        ("minimax_m3_vl", 57 * 128 + 3 * 2 * 4 * 128),
        ("qwen4_exp", 12 * 128 / 4),
    ],
)
def test_past_an_indexers_limit_a_token_adds_only_its_key_for_the_indexer_to_what_is_read(family, values):
    shallow, deep = (attended_bytes(outline_of(family), depth, "f16") for depth in (1 << 16, 1 << 17))
    assert (deep - shallow) / (1 << 16) == 2 * values
