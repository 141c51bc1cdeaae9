import functools

from tests import tiny
from tests.models.published import BF16, Published, attention, layers, mlp, outer, shaped, under, weights
from tests.specimens import Specimen

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
SHORT_YARN = YARN | {
    "rope_theta": 1000.0,
    "beta_fast": 4.0,
    "mscale_all_dim": 0.5,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.3,
}


def save(folder, shape):
    values = {"text_config": tiny.SHAPE | shape, "vision_config": VISION, "tie_word_embeddings": False}
    return functools.partial(tiny.logits_of, tiny.save_multimodal(folder, "mistral3", values))


SPECIMENS = (
    Specimen(
        "ministral3",
        (
            {"model_type": "ministral3", "head_dim": 24, "rope_parameters": SHORT_YARN},
            {"model_type": "mistral", "head_dim": 16, "num_key_value_heads": 1, "sliding_window": 20},
        ),
        save=save,
    ),
)

_VISION_LAYER = (
    weights(attention_norm=(1024,), ffn_norm=(1024,))
    | {f"attention.{name}_proj.weight": (1024, 1024) for name in "qkvo"}
    | mlp(1024, 4096, "feed_forward")
)
_VISION = weights(ln_pre=(1024,), patch_conv=(1024, 3, 14, 14)) | layers("0-23", _VISION_LAYER, "transformer")
_PROJECTOR = weights(norm=(1024,), linear_1=(4096, 1024), linear_2=(4096, 4096))
_ROPE = YARN | {"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}
_TEXT = shaped("ministral3", 131072, 4096, 14336, 34, 32, 8, 262144, head_dim=128, rope_parameters=_ROPE)
PUBLISHED = (
    Published(
        "mistralai/Ministral-3-8B-Base-2512",
        "ministral3",
        "transformers' default config, the names that it loads, and the count that Keras gives.",
        {"model_type": "mistral3", "text_config": _TEXT, **BF16},
        under("language_model", outer(131072, 4096) | layers("0-33", attention(4096, 4096, 1024) | mlp(4096, 14336)))
        | under("vision_tower", _VISION)
        | under("multi_modal_projector", _PROJECTOR | {"patch_merger.merging_layer.weight": (1024, 4096)}),
        8_918_026_240,
        aside="vision_tower|multi_modal_projector",
    ),
)
