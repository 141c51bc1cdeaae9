"""A store holds what its source held."""

import logging

import gguf
import numpy as np
import pytest

from colibri_jax.errors import SettingsError
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.store import blocks
from colibri_jax.store.importing import conversion
from colibri_jax.store.locate import locate
from tests import tiny
from tests.matrices import DEQUANTIZERS
from tests.store.probes import contents, stored_weights

OUTER = {"output_norm": "model.norm.weight", "embedding": "model.embed_tokens.weight", "output": "lm_head.weight"}
INNER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "router": "block_sparse_moe.router.layer",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def from_hf(tensors, path):
    match path.split("."):
        case [name]:
            return tensors.get(OUTER[name], tensors[OUTER["embedding"]])
        case [_, layer, name]:
            kind = "bias" if name.endswith("_bias") else "weight"
            return tensors[f"model.layers.{layer}.{INNER[name.removesuffix('_bias')]}.{kind}"]
        case [_, layer, _, expert, "down"]:
            return tensors[f"model.layers.{layer}.block_sparse_moe.output_linear.weight"][int(expert)]
        case [_, layer, _, expert, name]:
            both = tensors[f"model.layers.{layer}.block_sparse_moe.input_linear.weight"][int(expert)]
            return np.split(both, 2)[name == "up"]


def from_gguf(tensors, path):
    match path.split("."):
        case [name]:
            return tensors.get(f"{name}.weight", tensors["token_embd.weight"])
        case [_, layer, name]:
            return tensors[f"blk.{layer}.{name.replace('router', 'ffn_gate_inp')}.weight"]
        case [_, layer, _, expert, name]:
            return tensors[f"blk.{layer}.ffn_{name}_exps.weight"][int(expert)]


def assert_holds(store, tensors, find):
    stored = stored_weights(store)
    assert sum(array.size for array in stored.values()) == sum(array.size for array in tensors.values())
    for path, array in stored.items():
        np.testing.assert_array_equal(array, find(tensors, path), err_msg=path, strict=True)


def encodings_in(store):
    return {part.packing.encoding for block in store.outline.blocks for part in block.parts}


def rewrite_gguf(path, change):
    """Write a GGUF again, with `change(name, float32 values)` giving the (name, values, type) for each tensor."""
    reader, tensors = gguf.GGUFReader(path), tiny.gguf_weights(path)
    writer = gguf.GGUFWriter(target := path.with_stem("rewritten"), "granitemoe")
    for key, field in reader.fields.items():
        if key.startswith("granitemoe."):
            writer.add_key_value(key, field.contents(), field.types[0])
    for name, values, kind in (new for old in tensors.items() for new in change(*old)):
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize(("name", "encoding"), [("moe", "bf16"), ("llama", "f16")])
def test_safetensors_keep_their_values_and_precision(originals, cold, name, encoding):
    store = locate(originals / name, cold, None).open()
    assert_holds(store, tiny.hf_weights(originals / name), from_hf)
    assert encodings_in(store) == {encoding}


def test_weights_survive_being_split_into_many_blocks_and_slices(originals, cold, monkeypatch):
    monkeypatch.setattr(blocks, "SPLIT_BYTES", {"dense": 20_000, "output": 9_000, "embedding": 1})
    monkeypatch.setattr(conversion, "SLICE_BYTES", 5_000)
    store = locate(originals / "llama", cold, None).open()
    assert len(store.outline.blocks) > 30
    assert_holds(store, tiny.hf_weights(originals / "llama"), from_hf)


def test_a_split_gguf_of_every_encoding_is_carried_over_without_loss(tmp_path, cold):
    tiny.save_hf(tmp_path / "hf", "granitemoe", num_local_experts=2, num_hidden_layers=4, **tiny.WIDE)
    # The `gguf` package writes and reads the file. test_gguf_scales.py has the encodings that it lacks.
    names = [name for name, encoding in ENCODINGS.items() if encoding.in_gguf and name not in DEQUANTIZERS]
    turns = iter(names * 2)
    tiny.save_gguf(tmp_path / "hf", tmp_path / "mixed.gguf", lambda name: next(turns), split=3)
    parts = sorted(tmp_path.glob("mixed-*.gguf"))
    store = locate(parts[1], cold, None).open()
    assert encodings_in(store) == set(names)
    assert_holds(store, tiny.gguf_weights(*parts), from_gguf)
    assert [locate(part, cold, None).import_bytes for part in parts] == [0, 0, 0]


def test_experts_named_one_by_one_and_a_quantized_router_import(models, cold):
    def unstack(name, values):
        if "_exps" in name:
            return [(name.replace("_exps", f".{expert}"), matrix, "F32") for expert, matrix in enumerate(values)]
        return [(name, values, "Q8_0" if "ffn_gate_inp" in name else "F32")]

    path = rewrite_gguf(models / "moe.gguf", unstack)
    routers = {name: values for name, values in tiny.gguf_weights(path).items() if "ffn_gate_inp" in name}
    store = locate(path, cold, None).open()
    assert_holds(store, tiny.gguf_weights(models / "moe.gguf") | routers, from_gguf)
    assert store.text() is None


@pytest.mark.parametrize("target", ["q8_0", "q4_0"])
def test_quantize_rounds_blocks_as_gguf_does_and_spares_the_trunk(originals, cold, target):
    kind = gguf.GGMLQuantizationType[target.upper()]
    expected = {
        name: gguf.dequantize(gguf.quantize(values, kind), kind) if values.ndim > 1 and "router" not in name else values
        for name, values in tiny.hf_weights(originals / "moe").items()
    }
    store = locate(originals / "moe", cold, target).open()
    assert_holds(store, expected, from_hf)
    assert locate(originals / "moe", cold, None).path != store.path


def test_rows_that_cannot_be_quantized_keep_their_precision_with_one_notice(tmp_path, cold, caplog):
    tiny.save_hf(tmp_path / "odd", "llama", intermediate_size=40)
    store = locate(tmp_path / "odd", cold, "q8_0").open()
    parts = [part for block in store.outline.blocks for part in block.parts]
    assert {part.name for part in parts if part.packing.encoding == "f32"} == {"ffn_down"}
    (notice,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "down_proj" in notice


def test_quantize_is_refused_where_it_cannot_apply(originals, original_store, cold):
    for model, target, message in [
        (originals / "moe.gguf", "q4_0", "already quantized"),
        (originals / "moe", "q3_k", "q8_0, q4_0"),
        (original_store.path, "q4_0", "is a store"),
    ]:
        with pytest.raises(SettingsError, match=message):
            locate(model, cold, target)


def test_locating_writes_nothing_and_foretells_the_store(models, cold):
    before = contents(models)
    located, reports = locate(models / "moe", cold, None), []
    assert located.import_bytes > 0
    assert not cold.exists()

    store = located.open(lambda *report: reports.append(report))
    assert store.path == located.path
    for field in ("name", "family", "config", "blocks", "trunk"):
        assert getattr(store.outline, field) == getattr(located.outline, field)
    total = store.outline.block_bytes
    assert (reports[0], reports[-1]) == (("import", 0, total), ("import", total, total))
    assert contents(models) == before


def test_a_store_needs_nothing_else(store):
    text = store.text()
    assert (text.chat_template, text.stop_ids) == (tiny.CHAT_TEMPLATE, (0,))
    assert "<|start|>" in text.tokenizer_json


def test_plain_orbax_restores_the_trunk(originals, original_store):
    import orbax.checkpoint as ocp

    restored, tensors = (
        ocp.PyTreeCheckpointer().restore(original_store.path / "trunk"),
        tiny.gguf_weights(originals / "moe.gguf"),
    )
    assert restored.keys() == original_store.outline.trunk.keys()
    for path, array in restored.items():
        np.testing.assert_array_equal(array, from_gguf(tensors, path))
