"""Plain JAX on a GPU, with a CPU device in the GPU's place."""

import jax
import numpy as np
import pytest

import colibri_jax
from colibri_jax.api import loading
from colibri_jax.engine.jit import compiling
from colibri_jax.errors import BudgetError, MachineError, SettingsError
from colibri_jax.formats.packing import Packing
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.kernels.operands import Rows
from colibri_jax.kernels.reference import JaxOps
from colibri_jax.notation.sizes import GIB, KIB, MIB
from colibri_jax.plan import devices, make_plan, survey
from colibri_jax.tiers.device import pool as device_pool
from tests import tiny

PROMPT = list(range(5, 45))
OPTIONS = {"max_tokens": 24, "ignore_eos": True, "temperature": 3.0, "seed": 0}
SMALL = {"context": 64, "chunk_tokens": 64}


@pytest.fixture
def gpu(monkeypatch):
    def install(free_bytes=GIB, is_unified=False):
        found = devices.Gpu("stand-in", free_bytes, is_unified, (jax.devices("cpu")[0],))
        monkeypatch.setattr(devices, "gpu_makers", lambda: ["NVIDIA"])
        monkeypatch.setattr(devices, "start_gpu", lambda settings, whole_process: found)

    install()
    return install


def answer(source, **settings):
    with colibri_jax.load(source, **SMALL | settings) as model:
        logits = np.asarray(model.logits(PROMPT)).tobytes()
        return (logits, model.generate(PROMPT, **OPTIONS).logprobs), model.counters(), model.plan


def least_gpu_bytes(source, **settings):
    with pytest.raises(BudgetError, match="least GPU memory that works") as refused:
        colibri_jax.load(source, gpu_memory="20K", **SMALL | settings)
    return refused.value.needed_bytes


def test_three_tiers_give_the_resident_bits_under_constant_promotion_and_eviction(source, gpu):
    resident, counted, plan = answer(source)
    assert (counted["promoted_bytes"], plan.cold_bytes, plan.hot_bytes + plan.cache_bytes) == (0, 0, 0)
    room = least_gpu_bytes(source) + plan.weights_bytes // 3
    tiered, counted, plan = answer(source, gpu_memory=room, hot_layer_limit="30%")
    assert tiered == resident
    assert min(plan.device_bytes, plan.host_bytes, plan.cold_bytes) > 0
    assert plan.gpu_bytes <= room
    assert min(counted[key] for key in ("promoted_bytes", "evicted_bytes", "read_bytes")) > 2 * plan.weights_bytes
    assert resident == answer(source, device="cpu", kernels="jax")[0]


def test_gpu_layers_stay_whole_and_unified_memory_is_counted_once(moe, gpu):
    with colibri_jax.load(moe, gpu_layers=2, **SMALL) as model:
        on_device = [
            row["layer"] for row in model.blocks().records if (row["tier"], row["role"]) == ("device", "expert")
        ]
        assert [on_device.count(layer) == 8 for layer in range(4)] == [True, False, True, False]
        apart = model.plan
    gpu(is_unified=True)
    with colibri_jax.load(moe, gpu_layers=2, **SMALL) as model:
        assert model.plan.gpu_bytes == 0
        gained = model.plan.predicted_peak_bytes - model.plan.runtime_bytes - apart.predicted_peak_bytes
        assert gained + apart.runtime_bytes == apart.gpu_bytes


def test_host_compute_uploads_less_and_stays_near(tmp_path, gpu, caplog):
    tiny.save_hf(tmp_path, "gpt_oss")
    ((_, uploaded), counted, _), ((_, on_host), fewer, _) = (
        answer(tmp_path, gpu_memory=least_gpu_bytes(tmp_path, host_compute=on) + 600 * KIB, host_compute=on)
        for on in (False, True)
    )
    np.testing.assert_allclose(on_host, uploaded, atol=1e-4)
    assert fewer["promoted_bytes"] < counted["promoted_bytes"] / 2
    assert "last bits depend" in caplog.text


def test_a_plan_measures_the_link_and_counts_uploads(moe, gpu):
    plans = [make_plan(moe, gpu_memory=room, **SMALL) for room in (least_gpu_bytes(moe), GIB)]
    assert plans[0].hot_bytes > plans[1].hot_bytes == 0
    assert any(key.endswith("upload") for key in survey.RateBook()._known)
    assert plans[0].predicted_decode_tok_s < plans[1].predicted_decode_tok_s


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"device": "gpu"}, MachineError, "device = gpu asks for a GPU, and JAX has none"),
        ({"gpu_memory": "8G"}, MachineError, "JAX has none"),
        ({"gpu_layers": 3, "kernels": "portable"}, SettingsError, "gpu_layers asks for a GPU, and kernels"),
        ({"devices": 2}, MachineError, "JAX has 1 here"),
    ],
)
def test_a_gpu_that_is_not_there_is_refused_before_any_import(settings, error, message, monkeypatch):
    monkeypatch.setattr(devices, "start_gpu", lambda settings, whole_process: None)
    monkeypatch.setattr(loading, "locate_with", None)
    with pytest.raises(error, match=message):
        colibri_jax.load("any", **settings)


def for_cuda(function, *arguments):
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
    leaves, structure = jax.tree.flatten(shapes)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves))))
    return jax.export.export(flat, platforms=["cuda"])(*leaves)


@pytest.mark.parametrize("model_type", ["olmoe", "qwen3_next", "gpt_oss", "deepseek_v32"])
def test_every_function_of_a_model_lowers_for_cuda(tmp_path, model_type, gpu, monkeypatch):
    lowered = set()

    def lower_instead(self, call, arguments):
        assert for_cuda(self._function, *arguments).platforms == ("cuda",)
        lowered.add(self._function.__name__)
        results = jax.eval_shape(self._function, *arguments)
        return lambda *_: jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), results)

    monkeypatch.setattr(compiling.Jitted, "_obtain", lower_instead)
    tiny.save_hf(tmp_path, model_type)
    with colibri_jax.load(tmp_path, gpu_layers=1, kv_dtype="q8", **SMALL) as model:
        model.generate(PROMPT, max_tokens=2, ignore_eos=True)
        model.activations(PROMPT, "router_logits")
        functions, arrays = model._engine.functions, model._engine.cache.arrays[1]
        functions.write_page(arrays, np.int32(0), functions.read_page(arrays, np.int32(0)))
        functions.copy_row(arrays, np.int32(0), np.int32(0))
        functions.add(*[np.zeros((1, 8), np.float32)] * 2)
        functions.merge(*[np.zeros((1, 2, 8), np.float32)] * 2, np.ones((1, 2), bool))
    jitted = {each._function.__name__ for each in vars(functions).values() if isinstance(each, compiling.Jitted)}
    assert jitted - lowered == {"leased_layer", "leased_pass", "resident_pass"}  # For the C++ kernels alone.


def test_every_encoding_and_the_slabs_copies_lower_for_cuda():
    slab, index = np.zeros((2, MIB), np.uint8), np.int32(0)
    matrices = [(Rows(slab, np.zeros(2, np.int32), Packing(name, "panels", 16, 256)),) for name in ENCODINGS]
    products = for_cuda(JaxOps().linear, np.zeros((1, 256), np.float32), matrices, index)
    assert [each.shape for each in products.out_avals] == [(1, 16)] * len(ENCODINGS)
    assert for_cuda(device_pool.write_slot, slab, index, slab[0]).out_avals[0].shape == slab.shape
    assert for_cuda(device_pool.read_slot, slab, index).out_avals[0].shape == (MIB,)
