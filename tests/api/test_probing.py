"""Recordings, edits and the logit lens, against transformers' forward hooks."""

import contextlib
import functools
import sys

import numpy as np
import pytest
import torch

import colibri_jax
from colibri_jax import BudgetError, ColibriError, Edit, MachineError, ModelError, PromptError, SettingsError
from tests import tiny
from tests.models.checks import always_draft

TOKENS = np.random.default_rng(4).integers(1, 300, 30).tolist()
OTHER = TOKENS[::-1]
BATCH = [TOKENS, TOKENS[3:9], OTHER[:20]]
EDITABLE = "heads", "attention_output", "router_logits", "expert_weights", "expert_outputs", "hidden"
ANSWER = {"max_tokens": 5, "ignore_eos": True}

# Plain attention; biases and sinks; latent attention with a sigmoid router, shared experts and a dense layer; a hybrid
# with gated attention.
FAMILIES = "granitemoe", "gpt_oss", "deepseek_v3", "qwen3_next"
same = np.testing.assert_array_equal


def close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @functools.cache
    def open_pair(family):
        oracle = tiny.save_hf(folder := tmp_path_factory.mktemp(family), family).requires_grad_(False)
        return stack.enter_context(colibri_jax.load(folder, batch_size=2, chunk_tokens=32, context=64)), oracle, folder

    with contextlib.ExitStack() as stack:
        yield open_pair


@pytest.fixture
def model(opened):
    return opened("granitemoe")[0]


def make_cold(model):
    """With a little room for the taps."""
    model.replan(memory=model.replan(hot_layers=0).least_budget_bytes + (2 << 20))
    assert model.plan.cold_bytes


def child(module, *names):
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def output_projection(layer):
    return child(child(layer, "self_attn", "linear_attn"), "o_proj", "out_proj")


def mixture(layer):
    return child(layer, "block_sparse_moe", "mlp")


def with_hooks(oracle, *hooks):
    """The oracle's logits, with these registered."""
    try:
        return tiny.logits_of(oracle, TOKENS)
    finally:
        for hook in hooks:
            hook.remove()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_point_has_the_values_that_hooks_see(opened, family):
    model, oracle, _ = opened(family)
    seen = {}

    def keep(module, args, output):
        seen[module] = args, output

    with_hooks(oracle, *(module.register_forward_hook(keep) for module in oracle.modules()))
    with contextlib.ExitStack() as stack:
        found = {point: stack.enter_context(model.record(point)) for point in EDITABLE}
        model.logits(TOKENS)
    for index, layer in enumerate(oracle.model.layers):
        (heads,), output = seen[output_projection(layer)]
        count = 6 if hasattr(layer, "linear_attn") else oracle.config.num_attention_heads
        close(found["heads"][index], heads.reshape(len(TOKENS), count, -1))
        close(found["attention_output"][index], output[0])
        close(found["hidden"][index], seen[layer][1][0])
        if not (router := child(mixture(layer), "router", "gate")):
            assert index not in found["router_logits"]
            continue
        x = seen[layer.post_attention_layernorm][1][0]
        close(found["router_logits"][index], torch.nn.functional.linear(x, router.weight, child(router, "bias")))
        experts, outputs = mixture(layer).experts, found["expert_outputs"]
        picks = torch.tensor(np.array(outputs.experts[index])).long()
        for rank in range(picks.shape[1]):
            close(outputs[index][:, rank], experts(x, picks[:, [rank]], torch.ones(len(x), 1)).reshape(x.shape))
        weighted = (outputs[index] * found["expert_weights"][index][..., None]).sum(axis=1)
        close(weighted, seen[experts][1].reshape(x.shape))


@pytest.mark.parametrize("family", FAMILIES)
def test_edits_change_the_logits_as_hooks_do(opened, family):
    model, oracle, _ = opened(family)
    first, last = oracle.model.layers[0], oracle.model.layers[-1]
    head_width = model.activations(TOKENS, "heads", [0])[0].shape[2]

    def without_head(module, args):
        args[0][0, [2, 7], head_width : 2 * head_width] = 0

    def with_louder_expert(module, args):
        x, picks, weights = args
        return x, picks, torch.where(picks == 3, 4 * weights, weights)

    wanted = with_hooks(
        oracle,
        output_projection(first).register_forward_pre_hook(without_head),
        output_projection(last).register_forward_hook(lambda module, args, output: output * 0.5),
        mixture(last).experts.register_forward_pre_hook(with_louder_expert),
    )
    assert np.abs(wanted - with_hooks(oracle)).max() > 0.1
    for point in "expert_outputs", "expert_weights":
        edits = (
            Edit.zero("heads", layers=[0], heads=[1], positions=[2, 7]),
            Edit.scale("attention_output", 0.5, layers=[-1]),
            Edit.scale(point, 4, layers=[-1], experts=[3]),
        )
        with model.intervene(*edits):
            close(model.logits(TOKENS), wanted)


def test_an_edit_of_the_router_s_logits_is_a_change_of_its_bias(opened):
    model, oracle, _ = opened("gpt_oss")
    bias, offset = oracle.model.layers[0].mlp.router.bias, np.linspace(-2, 2, 6, dtype=np.float32)
    before = bias.clone()
    bias += torch.tensor(offset)
    wanted = with_hooks(oracle)
    bias.copy_(before)
    with model.intervene(Edit.add("router_logits", offset, layers=[0])):
        close(model.logits(TOKENS), wanted)
    with model.intervene(masked_experts={1: [0, 3]}):
        masked = model.logits(TOKENS)
    with model.intervene(Edit.add("router_logits", -np.inf, layers=[1], experts=[0, 3])):
        same(model.logits(TOKENS), masked)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_decoding_and_scoring_are_edited_as_a_prompt_is_and_alike_when_all_is_cold(opened, family):
    edits = [Edit.scale(point, 0.8) for point in EDITABLE]
    results = []
    with colibri_jax.load(opened(family)[2], chunk_tokens=32, context=64) as model:
        plain = model.generate(TOKENS, **ANSWER)
        for _ in "resident", "cold":
            with model.intervene(*edits):
                with model.record("heads") as decoded:
                    answer = model.generate(TOKENS, **ANSWER)
                whole = model.activations(TOKENS + answer.token_ids[:-1], "heads")
                (forced,) = model.logprobs(TOKENS, [answer.token_ids])
                lens = model.logit_lens(TOKENS)
            assert answer.altered and answer.logprobs != plain.logprobs
            close(forced, answer.logprobs)
            same(decoded[1], whole[1])
            assert model.generate(TOKENS, **ANSWER).logprobs == plain.logprobs
            results.append((answer.logprobs, whole[1], lens.top_logprobs))
            make_cold(model)
    for resident, cold in zip(*results, strict=True):
        same(resident, cold)


def test_a_tapped_layer_writes_its_state_in_place(opened):
    model = opened("qwen3_next")[0]

    def addresses():
        return [array.unsafe_buffer_pointer() for arrays in model._engine.cache.arrays for array in arrays]

    before = addresses()
    model.activations(TOKENS, "heads"), model.activations(TOKENS, "router_logits")
    assert addresses() == before


@pytest.mark.parametrize("settings", [{"kernels": "jax"}, {"hot_layers": 0, "device_memory": "1M"}], ids=str)
def test_plain_jax_and_a_device_tier_are_edited_alike(opened, settings):
    model, _, folder = opened("granitemoe")
    edits = [Edit.scale(point, 0.8) for point in EDITABLE]
    with colibri_jax.load(folder, context=64, **settings) as other, other.intervene(*edits), model.intervene(*edits):
        close(other.logits(TOKENS), model.logits(TOKENS))


def test_a_patch_takes_another_run_s_values_where_it_is_told_to(model):
    plain, other = model.logits(TOKENS), model.logits(OTHER)
    with model.intervene(Edit.patch(model.activations(OTHER, "hidden"), layers=[-1], positions=[4], sequences=[1])):
        untouched, patched = model.logits([TOKENS, TOKENS])
    same(untouched, plain)
    same(patched, plain.at[4].set(other[4]))

    source = model.activations([OTHER, TOKENS[5:15]], "heads", [1])
    own = model.activations([TOKENS, TOKENS], "heads", [1])
    with model.intervene(Edit.patch(source, heads=[2])):
        found = model.activations([TOKENS, TOKENS], "heads", [1])
    same(found[1], own[1].at[:40, 2].set(source[1][:, 2]))


def test_an_expert_s_output_is_patched_only_from_the_same_expert(model):
    source, own = (model.activations(tokens, "expert_outputs", [0]) for tokens in (OTHER, TOKENS))
    with model.intervene(Edit.patch(source)):
        found = model.activations(TOKENS, "expert_outputs", [0])
    wanted = np.array(own[0])
    for (token, rank), expert in np.ndenumerate(own.experts[0]):
        if expert in (then := source.experts[0][token].tolist()):
            wanted[token, rank] = source[0][token, then.index(expert)]
    assert 0.1 < (wanted != own[0]).mean() < 0.9
    same(found[0], wanted)


def test_a_batch_is_its_sequences_with_their_indices(model):
    routing, states = model.routing(BATCH), model.hidden_states(BATCH, [1, 0], positions=[-1, 2])
    recording = model.activations(BATCH, "router_logits", positions=[0, -1])
    assert (recording.sequences.tolist(), recording.positions.tolist()) == ([0, 0, 1, 1, 2, 2], [0, 29, 0, 5, 0, 19])
    for index, tokens in enumerate(BATCH):
        for together, alone in zip(routing, model.routing(tokens), strict=True):
            same(together[index, :, : len(tokens)], alone)
        assert (routing.experts[index, :, len(tokens) :] == -1).all()
        same(states[index], np.asarray(model.hidden_states(tokens, [1, 0]))[:, [-1, 2]])
        same(recording[1][2 * index + 1], model.activations(tokens, "router_logits")[1][-1])
    with pytest.raises(PromptError, match="their hidden states make no array"):
        model.hidden_states(BATCH)


def test_generation_is_recorded_once_for_each_token_despite_caches_and_drafts(model, monkeypatch):
    prompts = [TOKENS, TOKENS, OTHER[:7]]
    plain = model.generate_many(prompts, **ANSWER)
    monkeypatch.setattr(model._scheduler.speculator, "propose", None)
    always_draft(model, [*TOKENS, *plain[0].token_ids, 0, 0])
    with model.record("hidden", [0]) as seen:
        answers = [*model.generate_many(prompts, **ANSWER), model.generate(TOKENS, **ANSWER)]
    assert [each.logprobs for each in answers[:3]] == [each.logprobs for each in plain]
    for (call, index), answer in zip([(0, 0), (0, 1), (0, 2), (1, 0)], answers, strict=True):
        tokens, rows = prompts[index] + answer.token_ids[:-1], (seen.calls == call) & (seen.sequences == index)
        assert seen.token_ids[rows].tolist() == tokens
        same(seen[0][rows], model.hidden_states(tokens, [0])[0])
    with model.intervene(Edit.zero("attention_output", sequences=[1])):
        edited = model.generate_many(prompts, **ANSWER)
        scores = model.logprobs(TOKENS, [plain[0].token_ids] * 3)
    assert [each.logprobs == old.logprobs for each, old in zip(edited, plain, strict=True)] == [True, False, True]
    assert [np.array_equal(each, scores[0]) for each in scores] == [True, False, True]


def test_edits_leave_nothing_in_the_sessions(opened, tmp_path):
    folder, prompt = opened("granitemoe")[2], TOKENS * 5
    with colibri_jax.load(folder, sessions=tmp_path) as model, model.intervene(Edit.zero("heads", heads=[0])):
        edited = model.generate(prompt, **ANSWER)
    with colibri_jax.load(folder, sessions=tmp_path) as model:
        plain, again = model.generate(prompt, **ANSWER), model.generate(prompt, **ANSWER)
        with model.intervene(Edit.zero("heads", heads=[0])):
            assert model.generate(prompt, **ANSWER).logprobs == edited.logprobs != plain.logprobs
    assert plain.cached_tokens == 0 < again.cached_tokens


def test_the_lens_is_the_head_on_each_layer_s_output(opened):
    model, oracle, _ = opened("granitemoe")
    lens = model.logit_lens(BATCH, top=3, targets=[7, 299])
    hidden = oracle(torch.tensor([BATCH[2]]), output_hidden_states=True).hidden_states[1][0]
    wanted = (oracle.lm_head(oracle.model.norm(hidden)) / oracle.config.logits_scaling).log_softmax(-1)
    rows = lens.sequences == 2
    same(lens.top_ids[0][rows], wanted.topk(3).indices)
    close(lens.top_logprobs[0][rows], wanted.topk(3).values)
    close(lens.logprobs[0][rows], wanted[:, [7, 299]])
    same(lens.logits[-1][rows], np.asarray(model.logits(BATCH[2]))[:, [7, 299]])
    same(model.logit_lens(BATCH, [0], [-1], top=0, targets=[7]).logits[0, 2], lens.logits[0, -1, :1])


def test_tables_have_a_row_for_each_observation(model, monkeypatch):
    routing = model.routing(BATCH)
    frame = routing.to_pandas().set_index(["sequence", "layer", "position", "rank"])
    assert len(frame) == sum(map(len, BATCH)) * 2 * 2
    assert frame.loc[2, 1, 19, 1].tolist() == [routing.experts[2, 1, 19, 1], routing.weights[2, 1, 19, 1]]
    picks = model.activations(BATCH, "expert_weights").to_pandas().set_index(frame.index.names).sort_index()
    same(picks[["expert", "weight"]], frame)

    heads = model.activations(model.tokenize("the lazy dog", raw=True), "heads")
    frame = heads.to_pandas()
    assert "".join(frame.query("layer == 0 and head == 0").token) == "the lazy dog"
    close(frame.query("layer == 1 and head == 3").norm, np.linalg.norm(heads[1][:, 3], axis=1))

    lens = model.logit_lens(BATCH, top=2, targets=[7])
    rows = lens.to_pandas().query("layer == 1 and sequence == 1 and position == 2")
    assert rows.candidate_id.tolist() == [*lens.top_ids[1, 32].tolist(), 7]
    assert (rows.is_target.tolist(), rows.token_id.tolist()) == ([False, False, True], [BATCH[1][2]] * 3)
    same(rows.logprob, [*lens.top_logprobs[1, 32], *lens.logprobs[1, 32]])

    answer = model.generate(TOKENS, top_logprobs=2, **ANSWER)
    best = answer.to_pandas().query("rank == 0")
    assert (best.position.tolist(), best.candidate_id.tolist()) == ([30, 31, 32, 33, 34], answer.token_ids)
    assert model.generate(TOKENS, **ANSWER).to_pandas().logprob.tolist() == answer.logprobs
    decision = model.decide("the", ["dog", "fox"])
    assert decision.to_pandas().set_index("choice").probability.to_dict() == decision.probabilities

    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(MachineError, match="needs pandas"):
        lens.to_pandas()


def test_what_taps_keep_is_drawn_from_the_budget_and_given_back(opened):
    with colibri_jax.load(opened("granitemoe")[2], context=64) as model:
        make_cold(model)
        plain, ledger = model.logits(TOKENS), model._engine.tiers.ledger
        with model.record("expert_outputs") as kept:
            model.logits(TOKENS)
            drawn = ledger.accounts["taps"]
        assert drawn >= sum(each.nbytes for each in kept.values()) > 0
        with pytest.raises(BudgetError, match=r"no room .*(recording|tapped values).*fewer layers"):
            model.activations([TOKENS * 2] * 200, "expert_outputs")
        with pytest.raises(BudgetError, match="no room for the logit lens"):
            model.logit_lens([TOKENS * 2] * 500, top=300)
        with pytest.raises(BudgetError, match=r"no room .*(recording|tapped values)"):
            model.activations([TOKENS * 2] * 200, "hidden")
        assert ledger.accounts["taps"] == 0
        same(model.logits(TOKENS), plain)


def fails(values, site):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Edit.zero("head"), SettingsError, "no point 'head'. The points are heads,"),
        (lambda: Edit.zero("router_logits", layers=[0]), ModelError, "Layer 0 has no router_logits.*no routed experts"),
        (lambda: Edit.zero("heads", heads=[7]), SettingsError, "no head 7: the heads are 0 to 6"),
        (lambda: Edit.zero("expert_outputs", experts=[8]), SettingsError, "no expert 8"),
        (lambda: Edit.zero("hidden", heads=[0]), SettingsError, "not at hidden"),
        (lambda: Edit.zero("hidden", positions=[-1]), SettingsError, "count from 0"),
        (lambda: Edit.zero("before_experts"), SettingsError, "can only be read"),
        (lambda: Edit.add("hidden", np.ones(5)), SettingsError, "does not broadcast"),
        (lambda: Edit.scale("heads", np.nan), SettingsError, "not finite"),
        (lambda: Edit("heads", lambda values, site: None), SettingsError, "not NoneType"),
        (lambda: Edit("heads", fails), ZeroDivisionError, None),
        (lambda: Edit.patch(np.ones(3)), SettingsError, "takes a Recording"),
        (lambda: fails, SettingsError, "as an Edit"),
    ],
)
def test_a_bad_edit_names_its_cause_and_leaves_the_model_whole(opened, make, error, message):
    model = opened("deepseek_v3")[0]
    plain = model.logits(TOKENS)
    with pytest.raises(error, match=message), model.intervene(make()):
        model.generate_many([TOKENS, OTHER], **ANSWER)
    same(model.logits(TOKENS), plain)


def test_a_recording_refuses_what_it_does_not_hold(model):
    source = model.activations(TOKENS, "heads", [1], [3])
    for choice, message in ({"layers": [0]}, "no layer 0"), ({"positions": [4]}, "no position 4"):
        with pytest.raises(SettingsError, match=message), model.intervene(Edit.patch(source, **choice)):
            pass
    with model.record("heads") as twice:
        model.logits(TOKENS), model.logits(OTHER)
        with pytest.raises(ColibriError, match="after its `with` block"):
            twice[0]
    with pytest.raises(SettingsError, match="recording of one call"):
        Edit.patch(twice)


@pytest.mark.parametrize("chosen", [np.array(1), np.array([True, False]), [[0], [0, 1]]], ids=str)
def test_a_lone_array_a_mask_or_a_nested_list_is_no_choice(model, chosen):
    for name in "layers", "positions", "heads":
        with pytest.raises(SettingsError, match=name[:-1]), model.intervene(Edit.zero("heads", **{name: chosen})):
            pass
    for method in model.logits, model.hidden_states, model.logit_lens:
        with pytest.raises(SettingsError, match="position"):
            method(TOKENS, positions=chosen)


def test_a_negative_target_is_no_token(model):
    with pytest.raises(SettingsError, match="targets must be"):
        model.logit_lens(TOKENS, targets=[-100])


def test_replan_refuses_a_budget_that_a_recording_would_pass(opened):
    with colibri_jax.load(opened("granitemoe")[2], context=64, hot_layers=0) as model:
        plan = model.plan
        with model.record("expert_outputs") as kept:
            model.logits([TOKENS * 2] * 30, [-1])
            with pytest.raises(BudgetError, match="recording"):
                model.replan(memory=plan.least_budget_bytes)
            assert model.plan is plan
            model.replan(memory="2G")
        assert len(kept.positions) == 60 * 30
