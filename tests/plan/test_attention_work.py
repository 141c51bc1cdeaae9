"""What the planner takes attention to cost in published models, against counts by hand."""

import pytest

from colibri_jax.models.header import Fields
from colibri_jax.models.registry import FAMILIES
from colibri_jax.plan.attention_work import AttentionWork
from tests import specimens
from tests.models import published

CONFIGS = {model.family: model.config for model in (*published.MODELS, *specimens.published())}
DEPTH = 10_000


def work_of(name):
    family = FAMILIES[name]
    config = family.config_from_hf(Fields(CONFIGS[name], "config.json"))
    return AttentionWork(family.layers(config), family.workload(config))


@pytest.mark.parametrize(
    ("family", "products"),
    [
        ("deepseek_v3", 61 * DEPTH * 128 * (576 + 512)),
        ("deepseek_v32", 61 * (2048 * 128 * (576 + 512) + DEPTH * 64 * 128)),
        ("gpt_oss", 12 * (DEPTH + 128) * 64 * (64 + 64)),
    ],
)
def test_a_token_attends_only_to_its_window_or_its_indexers_choice(family, products):
    work = work_of(family)
    assert work.of_token(DEPTH) == products
    assert work.of_prompt(DEPTH) == pytest.approx(sum(map(work.of_token, range(DEPTH))), rel=1e-3)
