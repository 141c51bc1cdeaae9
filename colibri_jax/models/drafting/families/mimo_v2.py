"""MiMo-V2's MTP layer: a window and a dense network. It goes on from hidden states that the last norm has not seen."""

from colibri_jax.models.drafting.predictor import Predictor, dense_layer
from colibri_jax.models.families.mimo_v2 import MIMO_V2, MimoConfig


def _windowed_layer(config: MimoConfig) -> MimoConfig:
    windows_have_sinks = any(layer in config.sliding_layers for layer in config.sink_layers)
    return dense_layer(config, sliding_layers=(0,), sink_layers=(0,) if windows_have_sinks else ())


PREDICTORS = (
    Predictor(
        base=MIMO_V2,
        one_layer=_windowed_layer,
        last_hidden=lambda ops, config, params, x: x,
        renamings={
            "safetensors": (
                (r"model\.mtp\.layers\.0\.pre_mlp_layernorm\.", "model.layers.0.post_attention_layernorm."),
                (r"model\.mtp\.layers\.0\.final_layernorm\.", "model.norm."),
            ),
            "gguf": ((r"blk\.LAYER\.layer_output_norm\.", "output_norm."),),
        },
    ),
)
