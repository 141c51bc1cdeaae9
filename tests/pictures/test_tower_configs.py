"""The towers of Mistral 3 and Llama 4 at their published sizes, without weights."""

import math
import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from colibri_jax import ModelError
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.stacks.towers import llama4, pixtral
from tests.pictures import tiny
from tests.specimens import mistral3

_PIXTRAL = {"model_type": "pixtral", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
_PIXTRAL |= {"num_attention_heads": 16, "head_dim": 64, "hidden_act": "silu", "image_size": 1540, "patch_size": 14}
_PIXTRAL |= {"num_channels": 3, "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"}}
MINISTRAL = mistral3.PUBLISHED[0].config | {
    "vision_config": _PIXTRAL,
    "vision_feature_layer": -1,
    "spatial_merge_size": 2,
    "image_processor": {"size": {"longest_edge": 1540}, "do_center_crop": None, "resample": 3, "do_normalize": True},
}
_LLAMA4 = {"hidden_size": 1408, "intermediate_size": 5632, "num_hidden_layers": 34, "num_attention_heads": 16}
_LLAMA4 |= {"hidden_act": "gelu", "image_size": 336, "patch_size": 14, "pixel_shuffle_ratio": 0.5, "norm_eps": 1e-5}
_LLAMA4 |= {"projector_input_dim": 4096, "projector_output_dim": 4096, "vision_output_dim": 4096, "rope_theta": 10000}
SCOUT = {
    "text_config": {"hidden_size": 5120},
    "vision_config": _LLAMA4 | {"vision_feature_layer": -1, "vision_feature_select_strategy": "default"},
    "image_processor": {"size": {"height": 336, "width": 336}, "max_patches": 16, "resize_to_max_canvas": False},
}
PUBLISHED = {pixtral: MINISTRAL, llama4: SCOUT}
SIDES = st.integers(1, 6000)


def config_of(module, section=None, **changes):
    values = PUBLISHED[module]
    return module.from_hf(Fields(values | ({section: values[section] | changes} if section else changes), "config"))


def shapes_of(module):
    origins = (weight.origins["safetensors"][0] for weight in module.weights(config_of(module)))
    return {origin.tensor: origin.shape for origin in origins}


def test_the_published_towers_have_the_tensors_that_are_read():
    import torch
    import transformers

    published = mistral3.PUBLISHED[0]
    assert shapes_of(pixtral) == {
        name: each for name, each in published.shapes().items() if re.match(published.aside, name)
    }
    with torch.device("meta"):
        tower = transformers.Llama4VisionModel(transformers.Llama4VisionConfig(**_LLAMA4))
    wanted = {f"vision_model.{name}": tuple(each.shape) for name, each in tower.named_parameters()}
    assert shapes_of(llama4) == wanted | {"multi_modal_projector.linear_1.weight": (5120, 4096)}


@given(st.integers(8, 6000), st.integers(8, 6000))
@example(1540, 1540)
def test_pixtral_scales_a_picture_as_transformers_does(width, height):
    from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

    config, picture = config_of(pixtral), np.broadcast_to(np.uint8(0), (height, width, 3))
    found = config.size_of(pixtral.grid(config, width, height, config.usual_tokens))
    assert found[::-1] == get_resize_output_image_size(picture, 1540, 28, "channels_last")


@given(st.integers(1, 150), st.integers(1, 150), st.booleans())
def test_llama_4_cuts_and_normalizes_a_picture_as_transformers_does(width, height, fills):
    from tests.pictures.without_torchvision import llama4_images

    settings = {"size": {"height": 28, "width": 28}, "resize_to_max_canvas": fills, "image_mean": [0.4, 0.5, 0.6]}
    values = SCOUT | {"vision_config": _LLAMA4 | {"image_size": 28}, "image_processor": settings}
    config, picture = llama4.from_hf(Fields(values, "config")), tiny.picture(width, height)
    wanted = llama4_images().Llama4ImageProcessor(**settings)(picture, return_tensors="pt")
    grid = llama4.grid(config, width, height, config.usual_tokens)
    assert list(config.canvas_of(grid)) == wanted["aspect_ratios"][0].tolist()
    found = llama4.levels_of(config)[llama4.tiled(config, picture, grid), np.arange(3)]
    np.testing.assert_array_equal(found, wanted["pixel_values"].permute(0, 2, 3, 1).reshape(found.shape))


@given(st.sampled_from(list(PUBLISHED)), SIDES, SIDES, st.integers(1, 4096))
def test_image_tokens_bounds_a_picture_with_its_separators(module, width, height, most_tokens):
    config = config_of(module)
    layout = module.layout(config, module.grid(config, width, height, most_tokens))
    one_tile = 145 if module is llama4 else 1
    assert one_tile <= sum(1 if isinstance(part, str) else part for part in layout) <= max(most_tokens, one_tile)


def test_an_mmproj_file_without_a_merger_makes_a_token_of_each_patch():
    sizes = {"embedding_length": 1024, "block_count": 24, "attention.head_count": 16, "feed_forward_length": 4096}
    sizes |= {"projection_dim": 5120, "patch_size": 16, "image_size": 1024}
    fields = Fields({f"vision.{key}": value for key, value in sizes.items()}, "mmproj")
    config = pixtral.from_gguf(GgufHeader(fields, {"mm.1.bias": (5120,)}, list))
    assert pixtral.grid(config, 320, 160, 4096) == (10, 20)
    last = {
        each.origins["gguf"][0].tensor: math.prod(each.shape) for each in pixtral.weights(config) if each.layer == 25
    }
    assert last == {"mm.1.weight": 5120 * 1024, "mm.1.bias": 5120, "mm.2.weight": 5120 * 5120, "mm.2.bias": 5120}


@pytest.mark.parametrize(
    ("module", "section", "changes", "words"),
    [
        (pixtral, None, {"vision_feature_layer": -2}, "vision_feature_layer"),
        (pixtral, None, {"vision_feature_layer": [-1, -2]}, "vision_feature_layer"),
        (pixtral, None, {"projector_hidden_act": "silu"}, "projector_hidden_act"),
        (pixtral, "vision_config", {"hidden_act": "relu"}, "hidden_act"),
        (pixtral, "vision_config", {"model_type": "siglip"}, "model_type"),
        (pixtral, "vision_config", {"hidden_size": 96}, "multiple of 4"),
        (pixtral, "image_processor", {"size": {"height": 8, "width": 8}}, "longest_edge"),
        (llama4, "vision_config", {"pixel_shuffle_ratio": 0.3}, "pixel_shuffle_ratio"),
        (llama4, "vision_config", {"patch_size": 16}, "cannot be cut into tokens of 32"),
        (llama4, "image_processor", {"size": {"height": 448, "width": 448}}, "height"),
        (llama4, "image_processor", {"max_patches": 10**6}, "max_patches"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused_by_name(module, section, changes, words):
    with pytest.raises(ModelError, match=words):
        config_of(module, section, **changes)
