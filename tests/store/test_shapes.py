"""The shapes that are kept with the recipes, against real headers and published sizes."""

from dataclasses import replace

import msgspec
import pytest

from colibri_jax.errors import SettingsError
from colibri_jax.models.abilities import abilities_of
from colibri_jax.store import shapes
from colibri_jax.store.consistency import require_consistent
from colibri_jax.store.importing.building import import_bytes, import_bytes_of
from colibri_jax.store.importing.conversion import plan_conversion
from colibri_jax.store.recipes import recipes
from colibri_jax.store.sources.from_gguf import gguf_source
from colibri_jax.store.sources.from_safetensors import folder_source
from experiments import recipe_shapes
from tests.store.probes import ROOT

# The files' sizes as other projects' download lists give them, and how near the estimate is to be.
PUBLISHED_BYTES = {
    "qwen3-8b": (5_027_783_488, 0.001),
    "qwen3-30b-a3b": (18_556_685_824, 0.001),
    "mistral-7b": (4.37e9, 0.005),
    "qwen2.5-coder-32b": (19.85e9, 0.005),
    "gemma-4-26b-a4b": (16.8e9, 0.005),
    "phi-4": (9.1e9, 0.03),
    "qwen3.8-flash-next": (111.3e9, 0.04),
    "glm-5.2": (467e9, 0.03),
}


def source_of(path):
    return folder_source(path, path.name) if path.is_dir() else gguf_source([path])


def kept_shape_of(source):
    """As it comes back from the file."""
    shape = recipe_shapes.shape_of(plan_conversion(source, None), [1])
    return msgspec.json.decode(msgspec.json.encode(shape), type=shapes.Shape)


def test_each_recipe_has_a_shape_of_its_family_and_size():
    assert shapes.FILE.read_bytes() == (ROOT / "checkpoints/shapes.jsonl").read_bytes()
    assert list(shapes.shapes()) == [recipe.source for recipe in recipes().values()]
    for recipe in recipes().values():
        outline = shapes.shapes()[recipe.source].outline()
        assert outline.family.model_type == recipe.family
        assert abilities_of(outline.config)[0] == recipe.use
        assert recipe.encoding in outline.encodings, recipe.name
        assert outline.stored_bytes + outline.trunk_bytes == pytest.approx(recipe.size_bytes, rel=0.005), recipe.name


@pytest.mark.parametrize("name", PUBLISHED_BYTES)
def test_an_estimated_download_is_near_the_published_size(name):
    published_bytes, tolerance = PUBLISHED_BYTES[name]
    assert shapes.shapes()[recipes()[name].source].download_bytes == pytest.approx(published_bytes, rel=tolerance)


def test_a_shape_gives_back_the_outline_and_the_import_of_its_headers(source):
    conversion, shape = plan_conversion(source_of(source), None), kept_shape_of(source_of(source))
    outline = shape.outline()
    assert outline == conversion.outline
    require_consistent(outline, "", "")
    assert import_bytes_of(outline, shape.transposed_values, shape.has_quantized_trunk) == import_bytes(conversion)


def test_a_shape_is_quantized_as_its_headers_are_and_refused_as_they_are(dense, moe):
    for mix in ("q8_0", "q4_k,output=q8_0"):
        assert kept_shape_of(source_of(dense)).outline(mix) == plan_conversion(source_of(dense), mix).outline
    with pytest.raises(SettingsError, match="has no part that --quantize experts=q8_0 names"):
        kept_shape_of(source_of(dense)).outline("experts=q8_0")
    with pytest.raises(SettingsError, match="already quantized"):
        kept_shape_of(source_of(moe)).outline("q8_0")


def test_the_maintainers_check_fails_for_a_wrong_shape_and_write_mends_it(monkeypatch, tmp_path, capsys):
    source = recipes()["qwen3-8b"].source
    right = shapes.shapes()[source]
    monkeypatch.setattr(shapes, "FILE", tmp_path / "shapes.jsonl")
    monkeypatch.setattr(shapes, "shapes", lambda: {source: replace(right, download_bytes=right.download_bytes // 2)})
    monkeypatch.setattr("sys.argv", ["", "--estimate", "qwen3-8b"])
    with pytest.raises(SystemExit, match="off by more than 2%: qwen3-8b"):
        recipe_shapes.main()
    assert "-50.00%" in capsys.readouterr().out
    monkeypatch.setattr("sys.argv", ["", "--estimate", "--write", "qwen3-8b"])
    recipe_shapes.main()
    assert msgspec.json.decode(shapes.FILE.read_bytes(), type=shapes.Shape) == right


@pytest.mark.real_model
def test_the_kept_shape_of_a_real_model_is_that_of_its_headers(tmp_path):
    recipe = recipes()["granite-3.1-1b"]
    assert recipe_shapes.read_from_hub(recipe, tmp_path) == shapes.shapes()[recipe.source]
