"""Outlines of models of any size, with no weights behind them."""

from hypothesis import strategies as st

from colibri_jax.models.registry import FAMILIES
from colibri_jax.models.rope import Rope
from colibri_jax.notation.sizes import GIB, MIB
from colibri_jax.plan.machine import Machine
from colibri_jax.store.blocks import cut_blocks
from colibri_jax.store.outline import Outline


def outline_of(model_type, width, encoding="q8_0", **shape):
    usual = {"vocabulary": 50_000, "kv_heads": 4, "head_width": 64, "max_context": 131_072, "tied_embedding": False}
    family = FAMILIES[model_type]
    config = family.config_class(
        width=width, heads=width // 64, norm_epsilon=1e-5, rope=Rope(()), attention_scale=1, **(usual | shape)
    )
    weights = list(family.weights(config))
    blocks = cut_blocks((weight, encoding) for weight in weights if weight.role != "trunk")
    trunk = {weight.path: weight.shape for weight in weights if weight.role == "trunk"}
    return Outline("a model", family, config, blocks, trunk, tokenizer_bytes=2_000_000)


_shape = {
    "width": st.sampled_from([256, 1024, 4096]),
    "hidden_width": st.sampled_from([512, 4096, 14336]),
    "layers": st.integers(1, 12),
    "tied_embedding": st.booleans(),
    "encoding": st.sampled_from(["q4_k", "bf16"]),
}
outlines = st.builds(outline_of, st.just("llama"), **_shape) | st.builds(
    outline_of, st.just("granitemoe"), experts=st.integers(4, 12), top_k=st.integers(1, 4), **_shape
)

MACHINE = Machine(available_bytes=16 * GIB, origin="a test", process_bytes=200 * MIB, threads=2)
DENSE = outline_of("llama", layers=24, width=2048, hidden_width=8192)
MOE = outline_of("granitemoe", layers=24, width=1024, hidden_width=4096, experts=32, top_k=8)
