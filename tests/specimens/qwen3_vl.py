import functools

from safetensors.numpy import load_file, save_file

from tests import tiny
from tests.models.published import (
    BF16,
    Published,
    attention,
    biased,
    layers,
    mlp,
    outer,
    qwen_vision,
    shaped,
    under,
    weights,
)
from tests.specimens import Specimen

VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "deepstack_visual_indexes": [0]}
VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
ROPE = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
TEXT = {"head_dim": 16, "rope_parameters": ROPE}
ROUTED = TEXT | {"num_experts": 6, "num_experts_per_tok": 2}


def save(model_type, folder, shape):
    """With `is_transposed`, the experts lie as they are published, and not as transformers holds them."""
    text = tiny.SHAPE | shape
    is_transposed = text.pop("is_transposed", False)
    values = {"text_config": text, "vision_config": VISION, "tie_word_embeddings": text.pop("is_tied", False)}
    model = tiny.save_multimodal(folder, model_type, values)
    stacks = {name: each.detach().numpy() for name, each in model.named_parameters() if ".experts." in name}
    stacks = {name: each.transpose(0, 2, 1).copy() if is_transposed else each for name, each in stacks.items()}
    save_file(load_file(folder / "model.safetensors") | stacks, folder / "model.safetensors")
    return functools.partial(tiny.logits_of, model)


SPECIMENS = (
    Specimen(
        "qwen3_vl",
        (TEXT, TEXT | {"is_tied": True, "attention_bias": True, "num_attention_heads": 3, "num_key_value_heads": 1}),
        save=functools.partial(save, "qwen3_vl"),
    ),
    Specimen(
        "qwen3_vl_moe",
        (
            ROUTED | {"moe_intermediate_size": 48, "is_transposed": True},
            ROUTED | {"moe_intermediate_size": 32, "num_hidden_layers": 3, "mlp_only_layers": [1], "is_tied": True},
        ),
        save=functools.partial(save, "qwen3_vl_moe"),
    ),
)


def _published(name, family, text, layer, values):
    width, model = text["hidden_size"], "model.language_model"
    merger = biased(weights(norm=(4608,), linear_fc1=(4608, 4608), linear_fc2=(width, 4608)))
    return Published(
        name,
        family,
        "The Hub's count, which vouches for sizes that were written from memory, and the names that llama.cpp reads.",
        {"model_type": family, "text_config": text, **BF16},
        outer(151936, width, model=model)
        | layers(f"0-{text['num_hidden_layers'] - 1}", layer, model)
        | qwen_vision(27, 1152, 4304, width)
        | under("model.visual.deepstack_merger_list.{0-2}", merger),
        values,
        aside="visual",
    )


_USUAL = {"head_dim": 128, "rope_theta": 5e6, "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]}}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_STACKS = {"experts.gate_up_proj": (128, 2048, 1536), "experts.down_proj": (128, 768, 2048), "gate.weight": (128, 2048)}
PUBLISHED = (
    _published(
        "Qwen/Qwen3-VL-8B-Instruct",
        "qwen3_vl",
        shaped("qwen3_vl_text", 151936, 4096, 12288, 36, 32, 8, 262144, **_USUAL),
        attention(4096, 4096, 1024, qk_norm=128) | mlp(4096, 12288),
        8_767_123_696,
    ),
    _published(
        "Qwen/Qwen3-VL-30B-A3B-Instruct",
        "qwen3_vl_moe",
        shaped("qwen3_vl_moe_text", 151936, 2048, 6144, 48, 32, 4, 262144, **_USUAL, **_EXPERTS),
        attention(2048, 4096, 512, qk_norm=128) | under("mlp", _STACKS),
        31_070_754_032,
    ),
)
