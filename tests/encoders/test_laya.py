"""Laya, against the `laya` package. That rounds its probabilities to four places."""

import json
import warnings

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import colibri_jax
from colibri_jax import ModelError, PromptError
from tests.cli.test_commands import colibri
from tests.encoders.deciding import QUESTIONS, STATES, TICKET, decided, shares, sheet_of, specials_in
from tests.encoders.tiny_laya import CORPUS, save_laya

LONG = " ".join(f"{word}{number}" for number, word in enumerate(CORPUS.split() * 60))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_laya(tmp_path_factory.mktemp("laya"))


@pytest.fixture(scope="module")
def oracle(folder):
    return load_oracle(folder)


@pytest.fixture(scope="module")
def model(folder):
    with colibri_jax.load(folder) as model:
        yield model


def load_oracle(folder):
    import laya

    with warnings.catch_warnings(action="ignore"):  # Of the temperatures that it clamps.
        return laya.load(str(folder), device="cpu")


def assert_agrees(model, oracle, state, questions=QUESTIONS, **options):
    ours, theirs = model.decide(state, questions=questions, **options), oracle.predict(state, questions)
    np.testing.assert_allclose(shares(ours.answers), shares(theirs["answers"]), atol=7e-5)
    assert ours.usage["input_tokens"] == theirs["usage"]["input_tokens"]
    return ours


def choice(count, description=None):
    criteria = {f"{number}x": description for number in range(count)}
    return {"type": "choice", "instructions": "Which?", "criteria": criteria}


@pytest.mark.parametrize("state", STATES, ids=range(len(STATES)))
def test_probabilities_match_the_package(model, oracle, state):
    answers = assert_agrees(model, oracle, state)
    assert not answers.truncated
    assert np.ptp(shares({"team": answers.answers["team"]})) > 0.1


def test_each_type_and_number_of_options_has_its_temperature(model, oracle):
    counts = (1, 2, 3, 5, 6, 10, 11)
    questions = {f"choice {count}": choice(count) for count in counts}
    for count in counts:
        questions[f"score {count}"] = {"type": "score", "instructions": "How?", "criteria": CORPUS.split()[:count]}
    assert_agrees(model, oracle, TICKET, questions)


@pytest.mark.parametrize(
    "question",
    [choice(2, LONG), choice(8, LONG), choice(60, "money"), choice(2) | {"instructions": LONG}],
    ids=["long options", "shared budget", "least for each", "long instructions"],
)
def test_a_long_question_is_cut_as_in_training_and_the_answer_says_so(model, oracle, question):
    assert assert_agrees(model, oracle, TICKET, {"long": question}).truncated


@pytest.mark.parametrize("state", [LONG, {"text": LONG}, LONG.split()], ids=["text", "mapping", "list"])
def test_a_long_state_is_refused_or_else_cut_at_the_end_that_the_package_cuts(model, oracle, state):
    with pytest.raises(PromptError, match=r"The state has \d+ tokens.*truncate"):
        model.decide(state, questions=QUESTIONS)
    assert assert_agrees(model, oracle, state, truncate=True).truncated


def test_a_state_that_just_fits_is_whole(model):
    questions = {"angry": QUESTIONS["angry"]}
    room = 512 - len(sheet_of(model, "", questions).texts[0].tokens)
    assert not sheet_of(model, " the" * room, questions).is_cut
    with pytest.raises(PromptError, match=f"has {room + 1} tokens, but the questions leave room for {room} "):
        sheet_of(model, " the" * (room + 1), questions)


def test_more_options_than_the_context_holds_need_a_larger_one(folder, model, oracle):
    questions = {"many": choice(150, "money")}
    with pytest.raises(PromptError, match=r"'many' takes \d+ tokens.*--context"):
        model.decide(TICKET, questions=questions, truncate=True)
    with colibri_jax.load(folder, context=1024) as roomy:
        expected = shares(oracle.predict(TICKET, questions, max_len=1024)["answers"])
        np.testing.assert_allclose(decided(roomy, TICKET, questions), expected, atol=7e-5)


@given(
    st.lists(st.text("ab é\n", max_size=90), min_size=1, max_size=50),
    st.text("ab é", max_size=250).map("?".__add__),
    st.lists(st.text("the é", max_size=200), max_size=5),
)
def test_tokens_and_markers_are_the_packages(model, oracle, levels, instructions, state):
    from laya.common import build_sequence

    question = {"type": "score", "instructions": instructions, "criteria": levels}
    (text,) = sheet_of(model, state, {"any": question}, truncate=True).texts
    theirs = {"t": "score", "ins": instructions, "crit": levels}
    expected = build_sequence(oracle.tok, state, theirs, truncate_left=True)
    assert (text.tokens, [start for start, _ in text.spans]) == expected


def test_the_spelling_of_a_marker_adds_no_option_and_no_separator(model, oracle):
    def spelled(marks):
        return {"q": {"type": "choice", "instructions": marks, "criteria": {f"a{marks}": marks, "b": None}}}

    marks = "[SEP] [MASK][CLS] [MA[MASK]SK]"
    (text,) = sheet_of(model, marks, spelled(marks)).texts
    assert specials_in(model, text) == ["[CLS]", "[SEP]", "[MASK]", "[MASK]", "[SEP]", "[SEP]"]
    assert oracle.tok.decode(text.tokens, skip_special_tokens=True).count("[SEP]") == 4
    assert_agrees(model, oracle, "x [MASK] y", spelled("z[MASK]"))


def test_the_bits_are_the_same_alone_in_a_batch_and_all_cold(folder, model):
    together = decided(model, TICKET)
    alone = [decided(model, TICKET, {name: question}) for name, question in QUESTIONS.items()]
    np.testing.assert_array_equal(np.concatenate(alone), together)
    with colibri_jax.load(folder, hot_layers=0) as cold:
        np.testing.assert_array_equal(decided(cold, TICKET), together)
        assert cold.plan.cold_bytes and not cold.plan.hot_layers


def test_quantizing_changes_only_what_rounding_the_packages_weights_changes(folder, model):
    """Plain JAX leaves the activations as they are. The C++ kernels round those too."""
    import torch

    rounded, q8_0 = load_oracle(folder), gguf.GGMLQuantizationType.Q8_0
    for name, matrix in rounded.model.named_parameters():
        if matrix.ndim == 2 and name.startswith(("encoder.", "head.")):
            matrix.data = torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.data.numpy(), q8_0), q8_0))
    with colibri_jax.load(folder, quantize="q8_0", kernels="jax") as quantized:
        expected = shares(assert_agrees(quantized, rounded, TICKET).answers)
    assert abs(expected - decided(model, TICKET)).max() > 1e-3
    with colibri_jax.load(folder, quantize="q8_0") as quantized:
        np.testing.assert_allclose(decided(quantized, TICKET), expected, atol=0.1)


def test_plain_choices_are_one_question(model, oracle):
    question = {"type": "choice", "instructions": "Which option fits the text best?", "criteria": ["billing", "sales"]}
    expected = oracle.predict(TICKET, {"q": question})["answers"]["q"]["probabilities"]
    assert model.decide(TICKET, ["billing", "sales"]).probabilities == pytest.approx(expected, abs=7e-5)


def test_the_command_gives_the_librarys_answers(folder, model, tmp_path):
    (path := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    out, _ = colibri("decide", folder, "--prompt", TICKET, "--questions", path, "--json")
    assert json.loads(out)["answers"] == model.decide(TICKET, questions=QUESTIONS).answers


@pytest.mark.parametrize(
    "variant",
    [{"multilingual": True, "dtype": np.float16, "max_len": 1024, "head_max_len": 256}, {"head_layers": 0}],
    ids=["multilingual", "no head"],
)
def test_other_checkpoints_match_too(variant, tmp_path):
    oracle = load_oracle(save_laya(tmp_path, **variant))
    with colibri_jax.load(tmp_path) as model:
        assert_agrees(model, oracle, f"{STATES[2]} <mask>")
        assert_agrees(model, oracle, LONG, {"long": choice(8, LONG)}, truncate=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"option_layout": "parallel"}, "option_layout = 'parallel' is not supported"),
        ({"temperature": [1.0]}, "temperature has 1 values"),
        ({"temperature_by_options": {"noul:2": "hot"}}, "a temperature is 'hot'"),
        ({"max_len": -4}, "max_len is -4"),
        ({"encoder": {"model_type": "bert"}}, "model_type = 'bert' is not supported"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(change, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        colibri_jax.load(save_laya(tmp_path, **change))


def test_a_gguf_gives_what_its_folder_does(folder, model, tmp_path):
    questions = QUESTIONS | {"many": choice(11)}
    with colibri_jax.load(save_gguf(folder, tmp_path / "laya.gguf")) as converted:
        for state in STATES[0], LONG:
            expected = decided(model, state, questions, truncate=True)
            np.testing.assert_allclose(decided(converted, state, questions, truncate=True), expected, atol=1e-5)


def test_a_gguf_that_words_its_options_otherwise_is_refused(folder, tmp_path):
    with pytest.raises(ModelError, match="words its options in another way"):
        colibri_jax.load(save_gguf(folder, tmp_path / "julia.gguf", option="{{ o.key }}"))


def save_gguf(folder, path, option="level {{ o.key }}: "):
    """With the keys and the names that llama.cpp's converter writes."""
    encoder, agent, tokenizer = (
        json.loads((folder / name).read_text())
        for name in ("encoder/config.json", "rl_agent_config.json", "tokenizer/tokenizer.json")
    )
    body, head, width = encoder["num_hidden_layers"], agent["head_layers"], encoder["hidden_size"]
    temperatures = dict(zip(("choice", "score", "noul"), agent["temperature"], strict=True))
    for name, value in agent["temperature_by_options"].items():
        temperatures[name.translate(str.maketrans(":-", "._", "+"))] = value
    keys = {
        "block_count": body + head,
        "context_length": encoder["max_position_embeddings"],
        "embedding_length": width,
        "feed_forward_length": [encoder["intermediate_size"]] * body + [4 * width] * head,
        "attention.head_count": encoder["num_attention_heads"],
        "attention.causal": False,
        "attention.layer_norm_epsilon": encoder["norm_eps"],
        "attention.sliding_window": encoder["local_attention"],
        "attention.sliding_window_pattern": encoder["global_attn_every_n_layers"],
        "rope.freq_base": encoder["global_rope_theta"],
        "rope.freq_base_swa": encoder["local_rope_theta"],
        "decision.type": "laya",
        "decision.block_count": head,
        "decision.max_head_tokens": agent["head_max_len"],
    } | {f"decision.temperature.{name}": value for name, value in temperatures.items()}
    tokens = list(tokenizer["model"]["vocab"])
    text_keys = {
        "ggml.model": "gpt2",
        "ggml.pre": "modern-bert",
        "ggml.tokens": tokens,
        "ggml.token_type": [3] * 5 + [1] * (len(tokens) - 5),
        "ggml.merges": [" ".join(merge) for merge in tokenizer["model"]["merges"]],
        "chat_template.systemone": option,
    } | {f"ggml.{role}_token_id": token for role, token in {"bos": 1, "eos": 2, "seperator": 2, "mask": 4}.items()}
    writer = gguf.GGUFWriter(path, "modern-bert")
    for prefix, values in ("modern-bert", keys), ("tokenizer", text_keys):
        for key, value in values.items():
            writer.add_key_value(f"{prefix}.{key}", value, gguf.GGUFValueType.get_type(value))
    modules = {"type_emb": "token_types", "scorer.0": "cls.norm", "scorer.1": "cls", "scorer.3": "cls.output"}
    for index in range(head):
        own = {"norm1": "attn_norm", "self_attn.in_proj": "attn_qkv", "self_attn.out_proj": "attn_output"}
        own |= {"norm2": "ffn_norm", "linear1": "ffn_up", "linear2": "ffn_down"}
        modules |= {f"head.layers.{index}.{hf}": f"blk.{body + index}.{name}" for hf, name in own.items()}
    body_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MODERN_BERT, body)
    for name, values in load_file(folder / "model.safetensors").items():
        module, _, part = name.replace("in_proj_", "in_proj.").rpartition(".")
        if module.startswith("encoder.") or module in modules:
            new_module = modules.get(module) or body_names.get_name(module.removeprefix("encoder."))
            writer.add_tensor(f"{new_module}.{part}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
