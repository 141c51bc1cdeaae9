"""Quantized safetensors, against the decoders of torch, transformers and the `gguf` package."""

import json
import shutil
from dataclasses import replace

import gguf
import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import colibri_jax
from colibri_jax.errors import ModelError
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.models.header import Fields
from colibri_jax.store.locate import locate
from colibri_jax.store.sources.from_safetensors import config_source, folder_source, join_quantized, read_safetensors
from colibri_jax.store.sources.schemes.modules import Modules
from colibri_jax.store.sources.source import by_name, read_floats, read_rows
from tests import tiny
from tests.store.probes import edit_json

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
KIMI_IGNORES = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
TOKENS = list(range(1, 40))


def int4(ignore=("lm_head", "re:.*self_attn.*"), **changes):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32} | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, "ignore": ignore}


def compressed(layout, bits, **weights):
    return int4(type="float", num_bits=bits, **weights) | {"format": layout}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | more


# Each of these makes a random matrix: the tensors that a publisher would ship, and the weights that they stand for.


def random_fp8(name, shape, scale_dtype=torch.float32):
    values = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    grid = (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))
    scales = ((0.5 + torch.rand(grid)) / 100 / shape[-1] ** 0.5).to(scale_dtype)
    spread = scales.float().repeat_interleave(128, -1).repeat_interleave(128, -2)[..., : shape[-2], : shape[-1]]
    return {name: values, f"{name}_scale_inv": scales}, values.float() * spread


def random_mxfp4(name, shape):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(0, 256, (*shape[:-1], shape[-1] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
    weights = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2).contiguous()
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, weights


def random_int4(name, shape, group=32):
    values = torch.randint(-8, 8, shape)
    scales = ((0.5 + torch.rand(shape[0], -(-shape[1] // group))) / 5 / shape[1] ** 0.5).bfloat16()
    packed = ((values + 8).reshape(shape[0], -1, 8) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)
    pieces = {f"{name}_packed": packed, f"{name}_scale": scales, f"{name}_shape": torch.tensor(shape)}
    return pieces, values * scales.float().repeat_interleave(group, -1)[:, : shape[1]]


def random_static_fp8(name, shape):
    values, scale = random_fp8(name, shape)[0][name], torch.tensor(0.01 / shape[-1] ** 0.5).bfloat16()
    pieces = {name: values, f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): torch.tensor(3.0)}
    return pieces, values.float() * scale.float()


def unpacked_fp4(pairs):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._unpack_fp4(pairs)


def random_nvfp4(name, shape, factor=None):
    pairs = torch.randint(0, 256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    scales = (448 * torch.rand(*shape[:-1], shape[-1] // 16)).to(torch.float8_e4m3fn)
    pieces = {name: pairs, f"{name}_scale": scales}
    if factor is None:
        pieces[f"{name}_scale_2"] = factor = (0.5 + torch.rand(())) / 700 / shape[-1] ** 0.5
        pieces[name.replace("weight", "input_scale")] = torch.tensor(3.0)
    return pieces, unpacked_fp4(pairs) * (factor * scales.float()).repeat_interleave(16, -1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def joined(tmp_path):
    """Each piece goes to a shard of its own, as may happen at a shard's end."""

    def join(pieces, scheme):
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": scheme}))
        for name, piece in pieces.items():
            save_file({name: piece}, tmp_path / name)
        raw = by_name(tensor for name in pieces for tensor in read_safetensors(tmp_path / name))
        (tensor,) = join_quantized(raw, tmp_path).values()
        return tensor

    return join


def assert_delivers(tensor, weights, encoding, decode):
    assert (tensor.name, tensor.encoding, tensor.shape) == ("weight", encoding, weights.shape)
    rows = weights.reshape(-1, weights.shape[-1]).numpy()
    for first, count in [(0, len(rows)), (len(rows) - 1, 1), (len(rows) // 3, len(rows) // 2)]:
        expected = rows[first : first + count]
        np.testing.assert_array_equal(read_floats(tensor, first, count), expected, strict=True)
        np.testing.assert_array_equal(decode(read_rows(tensor, first, count)), expected, strict=True)


def decode_fp8(data):
    groups = torch.from_numpy(data).reshape(len(data), -1, 132)
    scales, values = groups[..., :4].contiguous().view(torch.float32), groups[..., 4:].view(torch.float8_e4m3fn)
    return (scales * values.float()).flatten(1).numpy()


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(256, 384), (576, 128), (3, 200, 256)])
def test_fp8_tiles_become_groups_of_128(joined, shape, scale_dtype):
    pieces, weights = random_fp8("weight", shape, scale_dtype)
    assert_delivers(joined(pieces, FP8), weights, "fp8", decode_fp8)


def test_fp8_is_scaled_as_transformers_scales_it(joined):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    pieces, _ = random_fp8("weight", (256, 384))
    assert_delivers(joined(pieces, FP8), Fp8Dequantize(None)._dequantize_one(*pieces.values()), "fp8", decode_fp8)


def test_fp8_rows_that_128_does_not_divide_become_floats(joined):
    pieces, weights = random_fp8("weight", (130, 200))
    assert_delivers(joined(pieces, FP8), weights, "f32", lambda data: data.view(np.float32))


def powers_of_two(*shape):
    return torch.randint(115, 130, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)


def decode_bf16(data):
    return torch.from_numpy(data).view(torch.bfloat16).float().numpy()


@pytest.mark.parametrize(("tile", "encoding", "decode"), [(128, "fp8", decode_fp8), (32, "bf16", decode_bf16)])
def test_fp8_with_powers_of_two_is_kept_exactly(joined, tile, encoding, decode):
    values, scales = random_fp8("weight", (256, 384))[0]["weight"], powers_of_two(256 // tile, 384 // tile)
    weights = values.float() * scales.float().repeat_interleave(tile, 0).repeat_interleave(tile, 1)
    tensor = joined({"weight": values, "scale": scales}, FP8 | {"weight_block_size": [tile, tile]})
    assert_delivers(tensor, weights, encoding, decode)


def test_fp4_experts_among_fp8_become_mxfp4_as_transformers_reads_them(joined):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    pieces = {"weight": torch.randint(-128, 128, (20, 48), dtype=torch.int8), "scale": powers_of_two(20, 3)}
    weights, kind = Fp8Dequantize(None)._dequantize_one(*pieces.values()).float(), gguf.GGMLQuantizationType.MXFP4
    assert_delivers(joined(pieces, FP8), weights, "mxfp4", lambda data: gguf.dequantize(data, kind))


@pytest.mark.parametrize(
    ("scheme", "suffix", "stack", "grid"),
    [
        (FP8 | {"weight_block_size": None}, "_scale_inv", (), ()),
        (FP8 | {"weight_block_size": None}, "_scale_inv", (3,), (3, 1, 1)),
        ({"quant_method": "fbgemm_fp8"}, "_scale", (), (256, 1)),
        (compressed("float-quantized", 8, strategy="tensor"), "_scale", (), (1,)),
        (compressed("float-quantized", 8, strategy="block", block_structure=[64, 128]), "_scale", (), (4, 3)),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "_scale", (), (256,)),
        (modelopt("FP8_PB_WO"), "_scale", (), (2, 1, 3, 1)),
    ],
)
def test_fp8_with_a_scale_for_a_matrix_a_row_or_a_block_stays_fp8(joined, scheme, suffix, stack, grid):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    values, scales = random_fp8("weight", (*stack, 256, 384))[0]["weight"], torch.rand(grid)
    as_grid = scales.reshape(*stack, -1, 3 if 3 in grid[1:] else 1)
    weights = Fp8Dequantize(None)._dequantize_one(values, as_grid)
    assert_delivers(joined({"weight": values, f"weight{suffix}": scales}, scheme), weights, "fp8", decode_fp8)


def test_fp8_with_a_scale_for_each_column_is_refused(joined):
    pieces = {"weight": random_fp8("weight", (128, 128))[0]["weight"], "weight_scale": torch.rand(1, 128)}
    with pytest.raises(ModelError, match=r"weight_scale .* calls for"):
        joined(pieces, {"quant_method": "fbgemm_fp8"})


@pytest.mark.parametrize("scheme", [{"quant_method": "mxfp8"}, FP8 | {"weight_block_size": [1, 32]}])
def test_mxfp8_is_kept_as_transformers_reads_it(joined, scheme):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    pieces = random_fp8("weight", (2, 10, 128))[0] | {"weight_scale_inv": powers_of_two(2, 10, 4).view(torch.uint8)}
    weights = Fp8Dequantize(None)._dequantize_one(*pieces.values(), torch.float32)
    assert_delivers(joined(pieces, scheme), weights, "bf16", decode_bf16)


@pytest.mark.parametrize("shard_count", [4, 8])
def test_mimos_tiles_start_anew_with_each_shard(joined, shard_count):
    name = "self_attn.qkv_proj.weight"
    shards, weights = zip(*(random_fp8(name, (160, 128)) for _ in range(shard_count)), strict=True)
    tensor = joined({key: torch.cat([shard[key] for shard in shards]) for key in shards[0]}, FP8)
    assert_delivers(replace(tensor, name="weight"), torch.cat(weights), "fp8", decode_fp8)


@pytest.mark.parametrize(
    ("scheme", "suffix"), [(FP8 | {"store_dtype": "mxfp4"}, ""), (compressed("mxfp4-pack-quantized", 4), "_packed")]
)
def test_the_mxfp4_of_mimo_and_of_compressed_tensors_becomes_ggufs(joined, scheme, suffix):
    pairs, scales = torch.randint(0, 256, (20, 48), dtype=torch.uint8), powers_of_two(20, 3)
    weights, kind = unpacked_fp4(pairs) * scales.float().repeat_interleave(32, -1), gguf.GGMLQuantizationType.MXFP4
    tensor = joined({f"up.weight{suffix}": pairs, "up.weight_scale": scales.view(torch.uint8)}, scheme)
    assert tensor.name == "up.weight"
    assert_delivers(replace(tensor, name="weight"), weights, "mxfp4", lambda data: gguf.dequantize(data, kind))


def decoder_of(name):
    encoding = ENCODINGS[name]
    decode = jax.jit(encoding.dequantize)
    return lambda data: np.asarray(decode(data.reshape(len(data), -1, encoding.group_bytes))).reshape(len(data), -1)


def test_nvfp4_is_divided_by_the_global_scale_of_compressed_tensors(joined):
    pieces, weights = random_nvfp4("weight", (6, 512), 1 / (divisor := torch.tensor([300.0])))
    pieces["weight_packed"], pieces["weight_global_scale"] = pieces.pop("weight"), divisor
    tensor = joined(pieces, compressed("nvfp4-pack-quantized", 4, strategy="tensor_group"))
    assert_delivers(tensor, weights, "nvfp4_256", decoder_of("nvfp4_256"))


@pytest.mark.parametrize(("columns", "encoding"), [(192, "nvfp4_64"), (48, "f32")])
def test_inkling_2s_nvfp4_has_a_factor_for_each_expert(joined, tmp_path, columns, encoding):
    group = {"tensors": ["a.w2_weight"], "weight_transform": "nvfp4_nearest", "weight_scale_format": "amax_denominator"}
    groups = [group, {"tensors": ["b.w2_weight"], "weight_transform": "cast"}]
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"model": {"parameter_groups": groups}}))
    largest, denominator = torch.rand(3), torch.tensor([2688.0])
    pieces, weights = random_nvfp4("weight", (3, 4, columns), (largest / denominator)[:, None, None])
    pieces |= {"weight_amax": largest, "weight_outer_scale_denominator": denominator}
    decode = (lambda data: data.view(np.float32)) if encoding == "f32" else decoder_of(encoding)
    assert_delivers(joined(pieces, None), weights, encoding, decode)
    with pytest.raises(ModelError, match="no finite number"):
        read_rows(joined(pieces | {"weight_outer_scale_denominator": torch.zeros(1)}, None), 0, 1)


def test_inklings_nvfp4_has_other_names_for_modelopts_tensors(joined):
    factors = torch.rand(3)
    pieces, weights = random_nvfp4("weight", (3, 4, 256), factors[:, None, None])
    beside = {"scale": pieces.pop("weight_scale"), "scale2": factors, "input_amax": torch.ones(1)}
    beside["original_shape"] = torch.tensor(weights.shape)
    tensor = joined(pieces | {f"weight.{name}": piece for name, piece in beside.items()}, modelopt("NVFP4"))
    assert_delivers(tensor, weights, "nvfp4_256", decoder_of("nvfp4_256"))


def test_mxfp4_becomes_ggufs(joined):
    pieces, weights = random_mxfp4("weight", (3, 20, 96))
    kind = gguf.GGMLQuantizationType.MXFP4
    assert_delivers(joined(pieces, MXFP4), weights, "mxfp4", lambda data: gguf.dequantize(data, kind))


@pytest.mark.parametrize(
    ("scheme", "group"), [(int4(), 32), (int4(group_size=128), 128), (int4(strategy="channel", group_size=None), 192)]
)
def test_int4_becomes_q4_0_exactly(joined, scheme, group):
    pieces, weights = random_int4("weight", (20, 192), group)
    kind = gguf.GGMLQuantizationType.Q4_0
    assert_delivers(joined(pieces, scheme), weights, "q4_0", lambda data: gguf.dequantize(data, kind))


@pytest.mark.parametrize("scale", [1e6, torch.nan])
def test_an_int4_scale_beyond_float16_is_refused_by_name(joined, scale):
    pieces, _ = random_int4("weight", (4, 64))
    pieces["weight_scale"][2, 1] = scale
    with pytest.raises(ModelError, match=r"weight_scale .* float16 cannot hold"):
        read_rows(joined(pieces, int4()), 0, 4)


@pytest.mark.parametrize(
    ("make", "scheme", "scales"),
    [
        (random_fp8, FP8, "weight_scale_inv"),
        (random_mxfp4, MXFP4, "weight_scales"),
        (random_int4, int4(), "weight_scale"),
    ],
)
def test_scales_that_are_missing_or_do_not_fit_are_named(joined, make, scheme, scales):
    pieces, _ = make("weight", (2, 16, 256) if scheme is MXFP4 else (16, 256))
    for bad in (pieces[scales][..., :1].contiguous(), pieces[scales].long()):
        with pytest.raises(ModelError, match=r"The tensor weight_\w+ .* quantization_config calls for"):
            joined(pieces | {scales: bad}, scheme)
    del pieces[scales]
    with pytest.raises(ModelError, match=f"lacks its scales, {scales}"):
        joined(pieces, scheme)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        *(({"quant_method": name}, rf"\({name}\), which is not supported") for name in ("awq", "gptq", "bitsandbytes")),
        ({"load_in_4bit": True}, "an unnamed method"),
        (FP8 | {"weight_block_size": [128, 0]}, r"weight_block_size is \[128, 0\]"),
        (modelopt("NVFP4_AWQ"), "quant_algo = 'NVFP4_AWQ'"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "W4A8_AWQ"}}), "quant_algo = 'W4A8_AWQ'"),
        (int4() | {"format": "int-quantized"}, "format = 'int-quantized' is not supported; only .*'mxfp4-pack"),
        (compressed("float-quantized", 8, strategy="group"), "strategy = 'group'"),
        (FP8 | {"fmt": "e5m2"}, "fmt = 'e5m2'"),
        (MXFP4 | {"modules_to_not_convert": "lm_head"}, "must be a list"),
        (int4() | {"format": "float-quantized"}, "type = 'int'"),
        (int4() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (int4() | {"config_groups": {}}, "0 sizes of group"),
        (int4(num_bits=8), "num_bits = 8"),
        (int4(symmetric=False), "symmetric = False"),
        (int4(actorder="group"), "actorder = 'group'"),
        (int4(group_size=16), "group_size is 16"),
    ],
)
def test_other_methods_and_variants_are_refused_from_the_config(originals, tmp_path, cold, scheme, message):
    shutil.copy(originals / "llama/config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=scheme)
    with pytest.raises(ModelError, match=message):
        locate(tmp_path, cold, None, to_plan=True)


def test_kimis_list_of_modules_leaves_only_routed_experts():
    modules = Modules(Fields({"ignore": KIMI_IGNORES}, "config"), "ignore")
    names = ["self_attn.o_proj", "mlp.up_proj", "mlp.shared_experts.up_proj", "mlp.experts.3.up_proj"]
    assert [f"model.layers.1.{name}" in modules for name in names] == [True, True, True, False]
    assert "lm_head" in modules


def test_modules_match_by_whole_words_and_an_intricate_expression_is_passed_over(caplog):
    entries = ["model.language_model.layers.1", "mlp.gate", "model.layers.*.self_attn", "re:.*up$", "re:(.*)*x"]
    modules = Modules(Fields({"ignore": entries}, "config"), "ignore")
    assert all(f"model.layers.{name}" in modules for name in ("1.mlp.x", "2.mlp.gate", "2.self_attn.q", "2.mlp.up"))
    assert not any(f"model.layers.{name}" in modules for name in ("11.mlp.x", "2.mlp.gate_proj", "2.mlp.up_proj"))
    assert caplog.text.count("passes over 're:(.*)*x'") == 1


# A family, its config's scheme, how a matrix is shipped, and a word in the names of those that are.
MODELS = {
    "fp8": ("llama", FP8 | {"modules_to_not_convert": ["self_attn.o_proj"]}, random_fp8, ("mlp", "q_p", "k_p", "v_p")),
    "mxfp4": ("granitemoe", MXFP4, random_mxfp4, ("put_linear",)),
    "q4_0": ("llama", int4(), random_int4, ("mlp",)),
    "nvfp4_256": ("llama", modelopt("NVFP4", ignore=["model.layers.*.self_attn*"]), random_nvfp4, ("mlp",)),
}


def save_quantized(folder, encoding):
    """Returns transformers' model, with the weights that the folder stands for."""
    import transformers

    model_type, scheme, make, words = MODELS[encoding]
    tiny.save_hf(folder, model_type, dtype="bfloat16", **tiny.WIDE)
    shipped, plain = {}, {}
    for name, tensor in load_file(path := folder / "model.safetensors").items():
        is_quantized = any(word in name for word in words)
        pieces, plain[name] = make(name, tensor.shape) if is_quantized else ({name: tensor.clone()}, tensor.float())
        shipped |= pieces
    save_file(plain, shutil.copytree(folder, floats := folder.with_name("floats")) / path.name)
    save_file(shipped, path)
    edit_json(folder / "config.json", quantization_config=scheme)
    return transformers.AutoModelForCausalLM.from_pretrained(floats, dtype=torch.float32)


@pytest.mark.parametrize("encoding", MODELS)
def test_the_config_alone_foretells_every_tensor(tmp_path, encoding):
    save_quantized(folder := tmp_path / "model", encoding)
    found, foretold = (
        {name: (tensor.encoding, tensor.shape) for name, tensor in source.tensors.items()}
        for source in (folder_source(folder, "model"), config_source(folder))
    )
    assert found == foretold
    assert {kind for kind, _ in found.values()} == {"bf16", encoding}


@pytest.mark.parametrize(
    ("encoding", "mix", "stored", "most_error"),
    [
        ("q4_0", None, {"q4_0", "bf16"}, 0.02),
        ("fp8", None, {"fp8", "bf16"}, 0.03),
        ("nvfp4_256", None, {"nvfp4_256", "bf16"}, 0.05),
        ("mxfp4", None, {"mxfp4", "bf16"}, 0.05),
        ("mxfp4", "dense=q8_0", {"mxfp4", "q8_0"}, 0.1),
    ],
)
def test_a_quantized_folder_gives_transformers_logits(tmp_path, cold, encoding, mix, stored, most_error):
    with torch.no_grad():
        expected = save_quantized(folder := tmp_path / "model", encoding)(torch.tensor([TOKENS])).logits[0].numpy()
    with colibri_jax.load(folder, cold_dir=cold, quantize=mix) as model:
        logits = np.asarray(model.logits(TOKENS))
    assert locate(folder, cold, mix).outline.encodings == stored
    assert np.linalg.norm(logits - expected) < most_error * np.linalg.norm(expected)


def test_static_fp8_is_imported_without_its_activation_scales(tmp_path, cold, monkeypatch):
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    monkeypatch.setitem(MODELS, "static", ("llama", scheme, random_static_fp8, ("_proj",)))
    save_quantized(folder := tmp_path / "model", "static")
    assert locate(folder, cold, None).outline.encodings == {"fp8", "bf16"}


def test_fp8_is_quantized_further_as_its_floats_would_be(tmp_path, cold):
    save_quantized(tmp_path / "model", "fp8")
    ours, expected = (locate(tmp_path / name, cold, "q4_k").open() for name in ("model", "floats"))
    assert ours.outline.encodings == {"q4_k", "q6_k"}
    assert ours.manifest.block_checksums == expected.manifest.block_checksums
