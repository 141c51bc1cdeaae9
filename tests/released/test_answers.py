"""The release's tokens, logits, configs and weight trees, on tiny models."""

import platform
from pathlib import Path

import numpy as np
import pytest

import colibri_jax
from tests.released.models import FAMILIES, SAMPLES, SETTINGS, answer_of, recorded
from tests.released.surface import weight_shapes

HAS_AVX2 = {"avx2", "fma", "f16c"} <= set(Path("/proc/cpuinfo").read_text().split())


def has_the_recorded_arithmetic(name: str) -> bool:
    """Whether this machine must give the recorded bits, which are those of the AVX2 kernels on glibc 2.36.

    Each instruction set sums in its own order: the portable kernels differ by up to 1e-5. Besides their own
    arithmetic, the kernels call glibc's expf, which is the same since 2.27, and for DeltaNet its log1pf, which is not
    the same in every version. numpy makes the rotary tables in float64, and rounding them to float32 hides a
    difference in the last bit.
    """
    library, version = platform.libc_ver()
    return HAS_AVX2 and library == "glibc" and (name != "qwen3_next" or version == "2.36")


@pytest.mark.parametrize("placement", [{}, {"hot_layers": 0}], ids=["resident", "streamed"])
@pytest.mark.parametrize("name", [*SAMPLES, *FAMILIES])
def test_the_answer_is_the_released_one(source_of, name, placement):
    with colibri_jax.load(source_of(name), **SETTINGS, **placement, kernels="avx2" if HAS_AVX2 else None) as model:
        answer, expected = answer_of(model), recorded("answers")[name]
        assert model.plan.verdict == ("tiered" if placement else "fits")

    assert answer["token_ids"] == expected["token_ids"]
    np.testing.assert_allclose(answer["some_logits"], expected["some_logits"], atol=1e-4)
    np.testing.assert_allclose(answer["logprobs"], expected["logprobs"], atol=1e-4)
    if has_the_recorded_arithmetic(name):
        assert answer["logits_sha256"] == expected["logits_sha256"]


def read_like(value, expected):
    """What `value` has for the keys of `expected`, read as attributes, which may be fields or properties."""
    if isinstance(expected, dict):
        return {name: read_like(getattr(value, name), inner) for name, inner in expected.items()}
    if isinstance(expected, list):
        return [read_like(item, inner) for item, inner in zip(value, expected, strict=True)]
    return pytest.approx(value, rel=1e-12) if isinstance(value, float) else value


@pytest.mark.parametrize("name", ["tiny-v1", *FAMILIES])
def test_params_keep_their_config_and_the_names_of_their_weights(source_of, name):
    expected = recorded("params")[name]
    with colibri_jax.load(source_of(name), **SETTINGS) as model:
        params = model.params()

    assert params.model_type == expected["model_type"]
    assert read_like(params.config, expected["config"]) == expected["config"]
    assert weight_shapes(params.weights) == expected["weights"]
