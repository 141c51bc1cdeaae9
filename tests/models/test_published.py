"""Each family against a published checkpoint at its full size, from its config and its headers alone."""

import json
import math
import re
from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from colibri_jax.machine.memory import collector_paused
from colibri_jax.models import pure
from colibri_jax.models.config import stored_config
from colibri_jax.models.registry import FAMILIES
from colibri_jax.notation.sizes import GIB
from colibri_jax.plan.planner import plan_for
from colibri_jax.settings.schema import Settings
from colibri_jax.store.importing.conversion import plan_conversion
from colibri_jax.store.locate import locate
from colibri_jax.store.sources.folder_layouts import CONFIG
from experiments.recipe_shapes import shape_of
from tests import specimens
from tests.models import published
from tests.plan.outlines import MACHINE

MODELS = (*published.MODELS, *specimens.published())
TOKENS = 4096  # More than any window, and than any indexer picks.


@pytest.fixture(scope="module", autouse=True)
def no_collector():
    """It would spend its time on the largest models' very many tensors, none of them garbage."""
    with collector_paused():
        yield


@pytest.fixture(scope="module", params=MODELS, ids=lambda model: model.name.split("/")[1])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    (place := tmp_path_factory.mktemp("published")).joinpath(CONFIG).write_text(json.dumps(model.config))
    return place


@pytest.fixture(scope="module")
def foretold(folder):
    return locate(folder, to_plan=True).outline


@pytest.fixture(scope="module")
def headers(model, folder):
    return model.headers(folder)


@pytest.fixture(scope="module")
def source(model, folder, headers):
    return model.source(folder, headers)


@pytest.fixture(scope="module")
def conversion(source):
    return plan_conversion(source, None)


@pytest.fixture(scope="module")
def text_model(model, source):
    return {name: each for name, each in source.tensors.items() if not (model.aside and re.search(model.aside, name))}


def test_every_family_has_a_published_model():
    assert {model.family for model in MODELS} == set(FAMILIES)


def test_the_config_alone_has_the_published_parameters(model, foretold, headers, text_model):
    """A published count has all that the files hold, so it vouches for the list, and the list for the text model."""
    assert sum(math.prod(tensor.shape) for tensor in headers.values()) == model.values
    assert model.tensors in (None, len(headers))
    in_blocks = sum(block.weights * count for block, count in foretold.kinds)
    in_blocks += sum(table.rows * table.columns for table in foretold.tables)
    in_trunk = sum(map(math.prod, foretold.trunk.values()))
    assert in_blocks + in_trunk - model.surplus == sum(math.prod(tensor.shape) for tensor in text_model.values())
    assert foretold.family is FAMILIES[model.family]


def test_the_config_alone_plans_in_a_small_part_of_the_models_size(foretold):
    budget = 2 * GIB + foretold.block_bytes // 20
    plan = plan_for(foretold, replace(MACHINE, rates=None), Settings(memory=budget))
    assert plan.verdict == "tiered"
    assert plan.predicted_peak_bytes <= budget


def test_import_reads_the_text_model_and_leaves_the_rest(conversion, text_model):
    assert conversion.tensor_names == text_model.keys()


def test_the_config_alone_foretells_the_encodings(foretold, conversion):
    def weights_by_encoding(outline):
        counts = Counter()
        for block, count in outline.kinds:
            for part in block.parts:
                counts[part.packing.encoding] += count * part.packing.rows * part.packing.columns
        return counts

    assert weights_by_encoding(foretold) == weights_by_encoding(conversion.outline)


def test_a_recipes_shape_of_the_headers_gives_their_blocks_back(conversion):
    shape = shape_of(conversion, [])
    assert not shape.is_estimated
    outline = shape.outline()
    assert (outline.trunk, outline.tables) == (conversion.outline.trunk, conversion.outline.tables)


def test_each_kind_of_layer_traces(foretold, monkeypatch):
    family, config = foretold.family, foretold.config
    kinds = foretold.layers
    depth = max(map(kinds.index, kinds)) + 1
    tree = {"layers": [{} for _ in range(depth)]}
    for weight in filter(lambda weight: (weight.layer or 0) < depth and not weight.expert, family.weights(config)):
        parent, shape = tree if weight.layer is None else tree["layers"][weight.layer], weight.shape
        if weight.expert is not None:
            parent, shape = parent.setdefault("experts", {}), (config.experts, *shape)
        parent[weight.name] = jax.ShapeDtypeStruct(shape, jnp.float32 if weight.role == "trunk" else jnp.bfloat16)
    tokens = jax.ShapeDtypeStruct((TOKENS,), jnp.int32)
    monkeypatch.setitem(FAMILIES, family.model_type, replace(family, layers=lambda config: kinds[:depth]))
    logits = jax.eval_shape(pure.forward, pure.Params(tree, family.model_type, stored_config(family, config)), tokens)
    assert (logits.shape, logits.dtype) == ((TOKENS, config.vocabulary), jnp.float32)
