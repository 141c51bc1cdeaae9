"""The towers of Kimi K2.5, GLM-5.3-Flash, Gemma 4's unified models, MiniMax M3 and Inkling, against transformers."""

import functools

import numpy as np
import pytest

import colibri_jax
from colibri_jax import ModelError, PromptError
from colibri_jax.models.header import Fields
from colibri_jax.models.registry import find_family
from colibri_jax.models.stacks.registry import stack_named, tower_name
from colibri_jax.pictures.tokens import FIRST_ID
from tests.models import published
from tests.pictures import later_seers, tiny
from tests.pictures.test_seeing import GREEDY, TALL, WIDE, asking, assert_logits_match
from tests.pictures.without_torchvision import image_processor

KIMI = next(model for model in published.MODELS if model.name == "moonshotai/Kimi-K2.5")
SIZES = [(1, 1), (13, 700), (56, 56), (100, 37), (640, 480), (1200, 800), (1001, 3003), (4032, 3024), (9000, 60)]


@pytest.fixture(scope="module")
def seer_of(tmp_path_factory):
    return functools.cache(lambda kind: later_seers.save(tmp_path_factory.mktemp("seers") / kind, kind))


def config_of(tower, vision=None, processor=None, **others):
    values = {"vision_config": vision, "image_processor": processor, **others}
    return stack_named(f"{tower}_vision").config_from_hf(Fields(values, "config.json"))


def shapes_of(tower, config):
    origins = (weight.origins["safetensors"][0] for weight in stack_named(f"{tower}_vision").weights(config))
    return {origin.tensor: origin.shape for origin in origins}


@pytest.mark.parametrize("kind", later_seers.KINDS)
def test_logits_match_transformers(seer_of, kind):
    with colibri_jax.load(seer_of(kind).folder) as model:
        assert_logits_match(model, seer_of(kind))


def test_kimis_mmproj_file_matches_too(seer_of, tmp_path):
    mmproj = later_seers.save_kimi_mmproj(seer := seer_of("kimi_k25"), tmp_path / "mmproj-F32.gguf")
    with colibri_jax.load(seer.folder, mmproj=mmproj) as model:
        assert_logits_match(model, seer)


def test_kimis_gguf_is_told_from_deepseeks_by_its_vocabulary():
    family = find_family("deepseek2", "gguf", "model.gguf")
    assert tower_name(family, KIMI.config["text_config"]["vocab_size"]) == "kimi_k25_vision"
    assert not tower_name(family, 129_280)


def test_an_mmproj_file_of_another_tower_is_refused(seer_of, tmp_path):
    tensors, keys = {"v.post_ln.weight": np.ones(8, np.float32)}, {"clip.projector_type": "glm4v"}
    mmproj = tiny.write_gguf(tmp_path / "mmproj.gguf", "clip", tensors, keys)
    refusal = pytest.raises(PromptError, match="projector 'glm4v'")
    with colibri_jax.load(seer_of("glm5_next").folder, mmproj=mmproj) as model, refusal:
        model.tokenize("why", images=TALL)


@pytest.mark.parametrize(
    ("tower", "model_type", "class_name"),
    [
        ("kimi_k25", "kimi_k25", "Kimi_K25ImageProcessor"),
        ("glm5_next", "glm5_next", "Glm5NextImageProcessor"),
        ("minimax_m3", "minimax_m3_vl", "MiniMaxM3VLImageProcessor"),
        ("inkling", "inkling", "InklingImageProcessor"),
    ],
)
def test_the_usual_settings_give_the_sizes_and_colours_of_transformers(tower, model_type, class_name):
    processor, config, family = (
        image_processor(model_type, class_name),
        config_of(tower),
        stack_named(f"{tower}_vision"),
    )
    assert (config.mean, config.deviation) == (tuple(processor.image_mean), tuple(processor.image_std))
    assert config.resample == processor.resample
    for width, height in SIZES:
        patches = family.grid(config, width, height, config.usual_tokens).tokens * config.merge**2
        assert patches == processor.get_number_of_image_patches(height, width), (width, height)


@pytest.mark.parametrize("tower", ["kimi_k25", "glm5_next", "gemma4_unified", "minimax_m3", "inkling", "inkling2"])
def test_no_picture_takes_more_tokens_than_it_may(tower):
    config, family = config_of(tower), stack_named(f"{tower}_vision")
    for most_tokens in 1, 2, 15, 300:
        assert all(1 <= family.grid(config, *size, most_tokens).tokens <= most_tokens for size in SIZES)
    assert family.grid(config, 4032, 3024, 300).tokens > 250


@pytest.mark.parametrize("kind", ["kimi_k25", "inkling2"])
def test_a_picture_that_image_tokens_shrinks_is_read_as_a_smaller_picture_is(seer_of, kind):
    seer, square = seer_of(kind), tiny.picture(90, 90)
    resample = getattr(seer.processor.image_processor, "resample", None) or 1
    _, wanted = seer.logits(asking(square.resize((40, 40), resample), "why"))
    with colibri_jax.load(seer.folder, image_tokens=30) as model:
        np.testing.assert_allclose(model.logits(model.tokenize(asking(square, "why"))), wanted, atol=3e-4)


def test_inkling_has_each_picture_in_a_message_of_its_own(seer_of):
    seer = seer_of("inkling")
    answer, result = {"role": "assistant", "content": "fox"}, asking("the dog", TALL)[0] | {"role": "tool"}
    with colibri_jax.load(seer.folder) as model:
        for messages in asking(TALL), asking(TALL, WIDE, "why"), [*asking("why", TALL), answer, result]:
            ids, _ = seer.logits(messages)
            stand_in = seer.model.config.image_token_id
            assert [token if token < FIRST_ID else stand_in for token in model.tokenize(messages)] == ids
        with pytest.raises(PromptError, match="users and tools"):
            model.generate([asking(TALL)[0] | {"role": "system"}, *asking("why")], **GREEDY)


def test_kimis_published_config_asks_for_its_published_tensors():
    own = {name: shape for name, shape in KIMI.shapes().items() if "language_model" not in name}
    assert shapes_of("kimi_k25", config_of("kimi_k25", KIMI.config["vision_config"])) == own


@pytest.mark.parametrize(("patch", "layers"), [(40, 4), (40, 2), (16, 3), (30, 1)])
def test_inklings_projections_have_the_shapes_of_transformers(patch, layers):
    from transformers.models.inkling.modeling_inkling import plan_out_scales

    scales = plan_out_scales(2, patch, layers, 3).numpy()
    inputs = scales[1:, :3].prod(axis=1) // scales[:-1, :3].prod(axis=1) * scales[:-1, 3]
    shapes = shapes_of("inkling", config_of("inkling", {"patch_size": patch, "n_layers": layers}))
    wanted = list(zip([*scales[1:-1, 3], 6144], inputs, strict=True))
    assert [shape for name, shape in shapes.items() if "linear" in name] == wanted


def test_the_publishers_keys_mean_what_those_of_transformers_do():
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 24}
    table, colours = {"pos_emb_height": 8, "pos_emb_width": 8}, {"image_mean": [0.1, 0.2, 0.3]}
    vision = {f"vt_{key}": each for key, each in sizes.items()} | {f"init_{key}": each for key, each in table.items()}
    processor = {"media_proc_cfg": colours | {"in_patch_limit": 99, "patch_limit_on_one_side": 20}}
    assert config_of("kimi_k25", vision | {"projector_ln_eps": 0.5}, processor) == config_of(
        "kimi_k25",
        sizes | table,
        colours | {"max_patches": 99, "size": {"max_height": 20}},
        projection_layer_norm_eps=0.5,
    )
    vision = {"img_token_compression_config": {"spatial_merge_size": 3}, "rope_theta": 50.0}
    assert config_of("minimax_m3", vision, {"size": [672, 672]}) == config_of(
        "minimax_m3", {"spatial_merge_size": 3, "rope_parameters": {"rope_theta": 50.0}}
    )
    assert config_of("inkling2", {"native_patch_size": 6, "adapter_merge_size": 3, "mlp_ratio": 2.0}) == config_of(
        "inkling2", {"patch_size": 6, "spatial_merge_size": 3, "intermediate_size": 2048}
    )


@pytest.mark.parametrize(
    ("tower", "vision", "words"),
    [
        ("kimi_k25", {"mm_projector_type": "patchmergerv2"}, "mm_projector_type"),
        ("kimi_k25", {"merge_kernel_size": [2, 1]}, "must be squares"),
        ("kimi_k25", {"init_pos_emb_width": 32}, "must be squares"),
        ("kimi_k25", {"vt_num_attention_heads": 64}, "multiple of 4"),
        ("glm5_next", {"hidden_act": "gelu"}, "hidden_act"),
        ("glm5_next", {"attention_bias": False}, "attention_bias"),
        ("gemma4_unified", {"output_proj_dims": 64}, "output_proj_dims"),
        ("minimax_m3", {"rope_mode": "2d"}, "rope_mode"),
        ("minimax_m3", {"vision_feature_layer": -2}, "vision_feature_layer"),
        ("minimax_m3", {"img_token_compression_config": {"temporal_patch_size": 4}}, "temporal_patch_size"),
        ("inkling", {"use_vision_norm": False}, "use_vision_norm"),
        ("inkling", {"n_layers": 6}, "up to 5 layers"),
        ("inkling2", {"projector_bias": True}, "projector_bias"),
    ],
)
def test_other_variants_are_refused_by_name(tower, vision, words):
    with pytest.raises(ModelError, match=words):
        config_of(tower, vision)
