from dataclasses import replace

import gguf
import numpy as np
import pytest

import colibri_jax
from colibri_jax.errors import ModelError
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.models.weights import Origin, Weight
from colibri_jax.store.importing.conversion import plan_conversion
from colibri_jax.store.sources.from_gguf import gguf_source
from colibri_jax.store.sources.gguf_scales import with_scales_applied
from colibri_jax.store.sources.source import Tensor, read_floats, read_rows
from tests import tiny
from tests.matrices import random_matrix, values_of

TOKENS = [3, 14, 15, 9, 26, 5]


def with_scales(folder, name, shape, scale_shape):
    """Random weights and scales in one file, and the values that they stand for."""
    rng, path = np.random.default_rng(0), folder / "tensors"
    data, values = random_matrix(rng, name, np.prod(shape[:-1]), shape[-1])
    scales = rng.uniform(0.1, 2, scale_shape).astype(np.float32)
    path.write_bytes(data.tobytes() + scales.tobytes())
    tensors = Tensor("w.weight", name, shape, path, 0), Tensor("w.scale", "f32", scale_shape, path, data.nbytes)
    return {each.name: each for each in tensors}, (values.reshape(scales.size, -1) * scales.reshape(-1, 1))


@pytest.mark.parametrize(("shape", "scale_count"), [((3, 5), 3), ((3, 5), 1), ((15,), 15)])
@pytest.mark.parametrize(
    ("name", "columns", "stored"),
    [("f8_e4m3", 256, "fp8"), ("f8_e4m3", 72, "f32"), ("nvfp4", 512, "nvfp4_256"), ("nvfp4", 192, "nvfp4_64")],
)
def test_each_row_gets_its_scale(tmp_path, name, columns, stored, shape, scale_count):
    tensors, expected = with_scales(tmp_path, name, (*shape, columns), (scale_count,))
    (tensor,) = with_scales_applied(tensors, []).values()
    expected = expected.reshape(15, columns)[4:13]
    assert tensor.encoding == stored
    np.testing.assert_array_equal(read_floats(tensor, 4, 9), expected)
    np.testing.assert_allclose(values_of(read_rows(tensor, 4, 9), stored), expected, rtol=2e-7)


def test_a_scale_that_the_family_reads_is_not_applied_twice(tmp_path):
    tensors, _ = with_scales(tmp_path, "nvfp4", (3, 5, 64), (3,))
    own = Weight("expert_scales", (3,), "trunk", {"gguf": (Origin("w.scale", (3,)),)})
    assert with_scales_applied(tensors, [own]) == tensors


@pytest.mark.parametrize("scale_shape", [(5,), (3, 5)])
def test_scales_of_another_shape_are_refused(tmp_path, scale_shape):
    tensors, _ = with_scales(tmp_path, "nvfp4", (3, 5, 64), scale_shape)
    with pytest.raises(ModelError, match=r"w\.scale .* one for each expert or row"):
        with_scales_applied(tensors, [])


def save_twins(source, folder, encoding_of):
    """A GGUF's shape with random scaled matrices, and the same model in float32."""
    reader, rng = gguf.GGUFReader(source), np.random.default_rng(0)
    paths = folder / "scaled.gguf", folder / "floats.gguf"
    scaled, floats = writers = [gguf.GGUFWriter(path, "") for path in paths]
    for tensor in reader.tensors:
        shape, stem = tensor.data.shape, tensor.name.removesuffix(".weight")
        if len(shape) == 1 or stem.endswith(("gate_inp", "token_embd")):
            scaled.add_tensor(tensor.name, tensor.data)
            floats.add_tensor(tensor.name, tensor.data)
            continue
        name = encoding_of(stem)
        data, values = random_matrix(rng, name, np.prod(shape[:-1]), shape[-1])
        scales = rng.uniform(0.5, 3, shape[0] if len(shape) == 3 else 1).astype(np.float32)
        scaled.add_tensor(tensor.name, data.view(np.int8), shape, ENCODINGS[name].ggml_type)
        scaled.add_tensor(f"{stem}.scale", scales)
        scaled.add_tensor(f"{stem}.input_scale", scales * 7)
        floats.add_tensor(tensor.name, (values.reshape(len(scales), -1) * scales[:, None]).reshape(shape))
    for writer in writers:
        writer.kv_data[0].clear()
        for key, field in reader.fields.items():
            if not key.startswith("GGUF."):
                writer.add_key_value(key, field.contents(), *field.types[:2])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return paths


def test_a_scaled_model_gives_the_logits_of_its_floats(tmp_path):
    tiny.save_hf(tmp_path / "hf", "granitemoe", **tiny.WIDE)
    source = tiny.save_gguf(tmp_path / "hf", tmp_path / "source.gguf")
    paths = save_twins(source, tmp_path, lambda stem: "nvfp4" if stem.endswith("down_exps") else "f8_e4m3")
    logits = []
    for path in paths:
        with colibri_jax.load(path, cold_dir=tmp_path / "cold", in_place=True) as model:
            logits.append(np.asarray(model.logits(TOKENS)))
    np.testing.assert_allclose(*logits, atol=0.02 * logits[1].std())  # NVFP4's activations are rounded to 8 bits.

    found = gguf_source(paths[:1])
    unapplied = replace(found.tensors["output_norm.weight"], name="token_embd.scale")
    with pytest.raises(ModelError, match=r"token_embd\.scale, which"):
        plan_conversion(replace(found, tensors={**found.tensors, unapplied.name: unapplied}), None)
