"""What a researcher asks of a loaded model, against transformers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import colibri_jax
from colibri_jax import ColibriError, ModelError, PromptError, SettingsError, StoreError
from tests import tiny

TOKENS = np.random.default_rng(4).integers(0, 300, 70).tolist()


def close(actual, wanted, atol=1e-4):
    np.testing.assert_allclose(actual, wanted.detach() if torch.is_tensor(wanted) else wanted, atol=atol, rtol=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("llama", "granitemoe")}
    return {name: (folder, tiny.save_hf(folder, name, num_hidden_layers=3)) for name, folder in folders.items()}


@pytest.fixture(scope="module", params=[None, 1], ids=["resident", "streamed"])
def pair(request, saved):
    folder, oracle = saved["granitemoe"]
    with colibri_jax.load(folder, hot_layers=request.param, chunk_tokens=48, batch_size=2, context=80) as model:
        yield model, oracle


def oracle_logits(oracle, tokens=TOKENS):
    return oracle(torch.tensor([tokens])).logits[0]


def test_a_batch_gives_each_sequence_s_logits_at_the_chosen_positions(pair):
    model, oracle = pair
    batch = [TOKENS, TOKENS[3:9], TOKENS[10:60]]
    logits = model.logits(batch, positions=[-1, 0, 4, -1])
    for own, tokens in zip(logits, batch, strict=True):
        close(own, oracle_logits(oracle, tokens)[[-1, 0, 4, -1]])
    np.testing.assert_array_equal(model.logits(jnp.array([TOKENS[:5], TOKENS[5:10]]))[1], model.logits(TOKENS[5:10]))
    with pytest.raises(PromptError, match="from 6 to 70 tokens"):
        model.logits(batch)
    with pytest.raises(SettingsError, match="no position 6: the positions are 0 to 5"):
        model.logits(batch, positions=[6])


def test_continuations_and_perplexity_are_those_of_the_oracle(pair):
    model, oracle = pair

    def wanted(prompt, end):
        rows = oracle_logits(oracle, prompt + end).log_softmax(-1)[len(prompt) - 1 :]
        return rows[range(len(end)), end]

    ends = [TOKENS[20:], [7], TOKENS[:3]]
    for found, end in zip(model.logprobs(TOKENS[:20], ends), ends, strict=True):
        close(found, wanted(TOKENS[:20], end))
    (text,) = model.logprobs("the lazy", [" dog"], raw=True)
    close(text, wanted(model.tokenize("the lazy", raw=True), model.tokenize(" dog", raw=True)))
    long = TOKENS + TOKENS[::-1]
    windows = torch.cat([wanted(long[:1], long[1:81]), wanted(long[80:81], long[81:])])
    assert model.perplexity(long) == pytest.approx(windows.mean().neg().exp().item(), rel=1e-4)


def test_hidden_states_and_routing_are_those_of_the_oracle(pair):
    model, oracle = pair
    normed = []
    hooks = [
        layer.post_attention_layernorm.register_forward_hook(lambda module, args, out: normed.append(out[0]))
        for layer in oracle.model.layers
    ]
    hidden = oracle(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    for hook in hooks:
        hook.remove()
    close(model.hidden_states(TOKENS, [1, 0]), torch.cat([hidden[2], hidden[1]]))
    experts, weights = model.routing(TOKENS)
    (attended,) = model.hidden_states(TOKENS, [2], before_experts=True)
    np.testing.assert_array_equal(colibri_jax.route(model.params(), 2, attended).experts, experts[2])
    for layer, x in enumerate(normed):
        (router,) = oracle.model.layers[layer].block_sparse_moe.router.parameters()
        scores, chosen = (x @ router.T).topk(2)
        np.testing.assert_array_equal(experts[layer], chosen)
        close(weights[layer], scores.softmax(-1))


def test_a_function_between_layers_changes_the_output_until_its_block_ends(pair, caplog):
    model, oracle = pair
    before = model.generate(TOKENS[:9], max_tokens=5, ignore_eos=True)
    hook = oracle.model.layers[1].register_forward_hook(
        lambda module, args, out: out * 0.5 + torch.arange(out.shape[1])[:, None] / 8
    )
    wanted = oracle_logits(oracle, TOKENS[:9])
    with model.intervene(after_layer=lambda layer, x, at: x * 0.5 + at[:, None] / 8 if layer == 1 else x):
        close(model.logits(TOKENS[:9]), wanted)
        steered = model.generate(TOKENS[:9], max_tokens=5, ignore_eos=True)
    logprobs = oracle_logits(oracle, TOKENS[:9] + steered.token_ids[:-1])[8:].log_softmax(-1)
    hook.remove()
    close(steered.logprobs, logprobs.max(-1).values)
    after = model.generate(TOKENS[:9], max_tokens=5, ignore_eos=True)
    assert (steered.altered, after.altered, after.logprobs) == (True, False, before.logprobs)
    assert "An intervention is in force" in caplog.text
    with pytest.raises(SettingsError, match="not NoneType"), model.intervene(after_layer=lambda *_: None):
        model.logits([1])
    assert model.generate(TOKENS[:9], max_tokens=5, ignore_eos=True).logprobs == before.logprobs


def test_the_next_best_experts_stand_in_for_masked_ones(pair):
    model, _ = pair
    plain = np.asarray(model.routing(TOKENS).experts)
    with model.intervene(masked_experts={1: [0, 3], 2: []}):
        masked = np.asarray(model.routing(TOKENS).experts)
        answer = model.generate(TOKENS[:9], max_tokens=6, ignore_eos=True)
        (forced,) = model.logprobs(TOKENS[:9], [answer.token_ids])
    close(forced, answer.logprobs)  # Decoding is masked as a prompt is.
    np.testing.assert_array_equal(masked[0], plain[0])
    assert np.isin(plain[1], [0, 3]).any() and not np.isin(masked[1], [0, 3]).any()
    assert all(set(old) - {0, 3} <= set(new) for old, new in zip(plain[1], masked[1], strict=True))
    np.testing.assert_array_equal(model.routing(TOKENS).experts, plain)
    with pytest.raises(SettingsError, match="with 1 experts"), model.intervene(masked_experts={0: range(5)}):
        pass


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_forward_has_the_oracle_s_logits_and_gradients_under_jit_and_vmap(saved, family):
    folder, oracle = saved[family]
    with colibri_jax.load(folder, hot_layers=0) as model:
        params = model.params()
    both = jax.jit(jax.vmap(colibri_jax.forward, (None, 0)))(params, jnp.array([TOKENS, TOKENS[::-1]]))
    close(both[1], oracle_logits(oracle, TOKENS[::-1]))
    gradient = jax.jit(jax.grad(lambda params: colibri_jax.forward(params, jnp.array(TOKENS))[-1, 5]))(params)
    oracle.zero_grad()
    oracle_logits(oracle)[-1, 5].backward()
    first, layer = oracle.model.layers[0], gradient.weights["layers"][0]
    assert first.self_attn.k_proj.weight.grad.abs().max() > 0.01
    close(layer["attn_k"], first.self_attn.k_proj.weight.grad)
    if family == "llama":
        with pytest.raises(ModelError, match="dense"):
            colibri_jax.route(params, 0, both[0])
    else:
        close(layer["router"], next(first.block_sparse_moe.router.parameters()).grad)


def test_route_and_expert_make_up_the_oracle_s_mixture(saved):
    folder, oracle = saved["granitemoe"]
    with colibri_jax.load(folder) as model:
        params = model.params()
    x, layer = np.random.default_rng(0).standard_normal((5, 64), np.float32), oracle.model.layers[2]
    normed = layer.post_attention_layernorm(torch.tensor(x))
    experts, weights = jax.jit(colibri_jax.route, static_argnums=1)(params, 2, x)
    each = jax.vmap(jax.vmap(lambda index, row: colibri_jax.expert(params, 2, index, row), (0, None)))
    with pytest.raises(SettingsError, match="no expert 6"):
        colibri_jax.expert(params, 2, 6, x)
    outputs = each(experts, x)
    close((outputs * weights[..., None]).sum(1), layer.block_sparse_moe(normed[None])[0])


def test_blocks_dequantize_as_the_gguf_package_does_and_forward_follows_the_engine(moe):
    weights = tiny.gguf_weights(moe)
    with colibri_jax.load(moe, hot_layers=0, kernels="jax", kv_dtype="f32") as model:
        (block,) = (row["block"] for row in model.blocks() if (row["layer"], row["expert"]) == (1, 6))
        np.testing.assert_array_equal(model.dequantize(block)["down"], weights["blk.1.ffn_down_exps.weight"][6])
        close(colibri_jax.forward(model.params(), TOKENS[:9]), model.logits(TOKENS[:9]))
        with pytest.raises(SettingsError, match="no block 99"):
            model.dequantize(99)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_plain_orbax_restores_an_export(source, tmp_path, dtype):
    import orbax.checkpoint as ocp

    with colibri_jax.load(source) as model:
        params = model.params(dtype)
        model.export(tmp_path / "out", dtype)
        with pytest.raises(StoreError, match="exists"):
            model.export(tmp_path / "out")
    assert jax.tree.structure(colibri_jax.read_params(tmp_path / "out")) == jax.tree.structure(params)
    with pytest.raises(StoreError, match="not a whole checkpoint"):
        colibri_jax.read_params(tmp_path)
    for checkpointer in ocp.PyTreeCheckpointer(), ocp.StandardCheckpointer():
        restored = dataclasses.replace(params, weights=checkpointer.restore(tmp_path / "out"))
        assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and np.array_equal(a, b), restored, params))


def test_a_resident_block_has_its_tier_s_memory_kind_and_the_store_s_bytes(moe):
    def placement(block):
        return {"dense": "device", "output": "host"}.get(block.role, "disk")

    with colibri_jax.load(moe, placement=placement, device_memory="100K") as model:
        rows = model.blocks().to_pandas()
        assert rows.groupby("role").tier.agg(set).to_dict() == {
            "dense": {"device"},
            "output": {"host"},
            "expert": {"disk"},
        }
        assert list(rows.hot) == list(rows.tier != "disk")
        for tier, kind in ("device", "device"), ("host", "pinned_host"):
            array = model.resident(block := rows[rows.tier == tier].block.iloc[-1])
            assert array.sharding.memory_kind == kind
            np.testing.assert_array_equal(array, model.store.block(block).read().result())
        with pytest.raises(ColibriError, match="is not in memory"):
            model.resident(rows[rows.tier == "disk"].block.iloc[0])
        with pytest.raises(ValueError, match=r"[Ww]rit"):
            model.store.block(0).write(0).result()
        np.testing.assert_array_equal(model.store.trunk["output_norm"], tiny.gguf_weights(moe)["output_norm.weight"])
