"""Conversations for templates with ways of their own, thinking, and templates that are not the model's."""

import dataclasses
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_jax.errors import SettingsError
from colibri_jax.text import harmony
from colibri_jax.text.dialects import DIALECTS, HERMES
from colibri_jax.text.prompting.infill import Infill
from colibri_jax.text.prompting.templates import chosen_template, template_for_family
from colibri_jax.text.prompting.thinking import thinking_variables
from colibri_jax.text.sources.from_gguf import text_from_gguf
from colibri_jax.text.sources.sampling_defaults import from_generation_config
from colibri_jax.text.stream import Start, TextStream
from colibri_jax.text.template import ChatTemplate
from colibri_jax.text.tokenizer import Tokenizer
from colibri_jax.text.tools import listed_tools, tool_support, with_tools
from experiments import templates as published
from tests import templates

MARKS = ["[PREFIX]", "[SUFFIX]"]
QUESTION = [{"role": "user", "content": "why"}]
PICKY = ["REASONER", "STRICT", "BARE", "DROPPING", "HOISTING"]


@pytest.fixture(scope="module")
def having(bpe_metadata):
    made = {}

    def having(template, *marks):
        if (template, marks) not in made:
            more = {"tokenizer.ggml.tokens": list(marks), "tokenizer.ggml.token_type": [3] * len(marks)}
            longer = {key: bpe_metadata[key] + values for key, values in more.items()}
            made[template, marks] = Tokenizer(
                text_from_gguf(bpe_metadata | longer | {"tokenizer.chat_template": template})
            )
        return made[template, marks]

    yield having
    for tokenizer in made.values():
        tokenizer.close()


def prompt_of(tokenizer, messages):
    return tokenizer.chat_text(
        with_tools(tokenizer, messages, published.TOOLS), {"tools": listed_tools(tokenizer, published.TOOLS)}
    )


def conversation(kinds):
    messages = []
    for number, kind in enumerate(kinds):
        call = {"id": f"call_{number}", "type": "function", "function": {"name": "read", "arguments": {}}}
        message = {"role": "assistant" if kind in ("call", "empty") else kind, "content": f"<{number}>"}
        messages.append(message | {"call": {"tool_calls": [call]}, "empty": {"content": ""}}.get(kind, {}))
    return messages


@pytest.mark.parametrize("name", PICKY)
@given(st.lists(st.sampled_from(["system", "user", "assistant", "call", "tool", "empty"]), min_size=1, max_size=9))
@settings(max_examples=300)
def test_any_order_of_roles_is_rendered_whole_and_in_order(having, name, kinds):
    prompt = prompt_of(having(getattr(templates, name)), conversation(kinds))
    assert re.findall(r"<(\d)>", prompt) == [str(number) for number, kind in enumerate(kinds) if kind != "empty"]


@pytest.mark.parametrize("name", ["STRICT", "BARE", "DROPPING", "HOISTING"])
def test_each_prompt_of_an_agent_begins_with_its_last(name):
    assert published.repeated_share(getattr(templates, name)) == 0


def test_a_template_that_takes_any_order_gets_the_messages_as_they_are(having):
    kinds = ["system", "system", "assistant", "user", "user", "system"]
    assert having(templates.LENIENT).chat_text(conversation(kinds)) == "".join(
        f"[{k}]<{n}>" for n, k in enumerate(kinds)
    )


def test_results_are_put_in_the_order_of_their_calls(having):
    asked = {
        "role": "assistant",
        "content": "",
        "tool_calls": [each["tool_calls"][0] for each in conversation(["call"] * 2)],
    }
    results = [{"role": "tool", "tool_call_id": f"call_{number}", "content": f"<{number}>"} for number in (1, 0)]
    assert re.findall(r"<(\d)>", prompt_of(having(templates.REASONER), [*QUESTION, asked, *results])) == ["0", "1"]


def test_a_format_that_only_shares_a_mark_with_a_known_one_is_unknown(having):
    other = having(templates.REASONER.replace("tool_call>", "seed:call>"))
    assert tool_support(having(templates.REASONER)) == (DIALECTS["qwen"], True, True, False)
    assert tool_support(other) == (HERMES, False, False, True)
    assert '<tool_call>{"name": "its name"' in prompt_of(other, QUESTION)


def test_a_system_prompt_does_not_cost_the_model_its_instructions_for_calls(having):
    tokenizer = having(
        "{{ tools }}{{ 'Call after <|tool_call|>' if messages[0].role != 'system' }}" + templates.LENIENT
    )
    assert [
        prompt_of(tokenizer, conversation(kinds)).count("<|tool_call|>") for kinds in (["user"], ["system", "user"])
    ] == [1, 1]


def test_harmonys_template_can_add_any_default_of_an_enum_to_a_text(having):
    source = "<|channel|>{{ 'is ' + tools[0].function.parameters.properties.depth.default }}"
    assert prompt_of(having(source, *harmony.MARKS), QUESTION).endswith("is 1")


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", " {{ bos_token }}"])
def test_a_chat_has_bos_once_whether_or_not_its_template_writes_it(having, start):
    assert having(start + templates.LENIENT).encode_chat(QUESTION).count(0) == 1


@pytest.mark.parametrize(
    ("source", "thinking", "variables"),
    [
        ("{{ enable_thinking }}", "off", {"enable_thinking": False}),
        ("{{ enable_thinking }}", "low", {"enable_thinking": True}),
        ("{{ thinking is false }}", "on", {"thinking": True}),
        ("{{ thinking_mode == 'chat' }}", "on", {"thinking_mode": "thinking"}),
        ("{{ thinking_mode == 'enabled' }}", "off", {"thinking_mode": "disabled"}),
        ("{{ reasoning_effort or 'medium' }}", "on", {}),
        ("{{ reasoning_effort or 'medium' }}", "off", {"reasoning_effort": "low"}),
        ("{{ reasoning_effort or 'medium' }}", "max", {"reasoning_effort": "high"}),
        ("{{ reasoning_effort in ['no_think', 'low', 'high'] }}", "off", {"reasoning_effort": "no_think"}),
        ("{{ reasoning_effort in ['no_think', 'low', 'high'] }}", "medium", {"reasoning_effort": "low"}),
        ("{{ reasoning_effort in ['no_think', 'low', 'high'] }}", "on", {"reasoning_effort": "high"}),
        ("{{ messages }}", "high", {}),
    ],
)
def test_thinking_is_said_in_the_templates_own_key_and_values(source, thinking, variables):
    assert thinking_variables(ChatTemplate(source, {}), thinking) == variables


def test_a_model_that_always_reasons_has_its_reasoning_closed_for_it(having):
    tokenizer = having(templates.LENIENT + "<think>\n\n")
    assert tokenizer.obeys("off") and not tokenizer.obeys("high")
    assert tokenizer.chat_text(QUESTION, thinking="off") == "[user]why<think>\n\n</think>\n\n"


def test_an_opening_follows_the_templates_own_empty_reasoning(having):
    tokenizer = having(templates.LENIENT + "A{{ '\\n<think></think>' if enable_thinking is false }}")
    assert tokenizer.chat_text(QUESTION, opening="So") == "[user]whyA\n<think></think>So"


def test_a_late_developer_message_counts_as_the_systems(having):
    assert "<2>" in having(templates.REASONER.replace("== 'system'", "in ['system', 'developer']")).chat_text(
        conversation(["user", "assistant", "developer", "user"])
    )


def test_a_foreign_template_brings_its_end_of_turn(spec):
    tokenizer = Tokenizer(dataclasses.replace(spec, chat_template=chosen_template("chatml"), stop_ids=(1,)))
    tokenizer.adopt_template_ends()
    assert tokenizer.stop_ids == {1, tokenizer.token_id("<|im_end|>")}


def test_sentencepiece_adds_no_space_to_a_suffix_and_takes_none_from_the_middle(spm_metadata):
    marks = {"tokens": ["▁<PRE>", "▁<SUF>", "▁<MID>"], "token_type": [3] * 3, "scores": [0.0] * 3}
    longer = {f"tokenizer.ggml.{key}": spm_metadata[f"tokenizer.ggml.{key}"] + more for key, more in marks.items()}
    tokenizer = Tokenizer(text_from_gguf(spm_metadata | longer))
    prompt = Infill(tokenizer).prompt("a", "b")
    assert prompt[-3:] == list(map(tokenizer.token_id, ["▁<SUF>", "b", "▁<MID>"]))
    assert TextStream(tokenizer, (), prompt, start=Start(is_amid_text=True)).push(tokenizer.token_id("▁c")) == " c"


def test_mistrals_reasoning_is_shown_and_goes_back_between_its_own_tokens(having):
    tokenizer = having(templates.LENIENT, "[THINK]", "[/THINK]")
    stream = TextStream(tokenizer, ["a"], tokenizer.encode_chat(QUESTION))
    assert "".join(map(stream.push, tokenizer.encode_within("[THINK]a[/THINK]ba"))) == "[THINK]a[/THINK]b"
    tokens = tokenizer.encode_chat([*QUESTION, {"role": "assistant", "content": "[THINK]", "reasoning_content": "a"}])
    assert tokenizer.spell(tokens).endswith("[THINK]a[/THINK][THINK]")
    assert tokens.count(tokenizer.special_id("[THINK]")) == 1


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "\n", "a", "b", "ab"]), max_size=12), st.booleans())
def test_a_stop_string_applies_from_where_the_answer_begins(having, pieces, is_thinking):
    tokenizer, text = having(templates.REASONER), "".join(pieces)
    stream = TextStream(tokenizer, ["ab", "\n"], start=Start(is_thinking))
    before = re.match(("" if is_thinking else r"\s*<think>") + r"(.*?</think>\s*|.*)", text, re.DOTALL)
    start = before.end() if before else 0
    expected = text[:start] + re.split("ab|\n", text[start:])[0]
    assert "".join(map(stream.push, tokenizer.encode_within(text))) + stream.flush() == expected


def test_mistrals_middle_goes_on_from_the_prefix(having):
    tokenizer = having(templates.LENIENT, *MARKS)
    tokens = Infill(tokenizer).prompt("a [SUFFIX]", "b")
    assert (tokenizer.spell(tokens), tokens.count(tokenizer.special_id("[SUFFIX]"))) == (
        "<s>[SUFFIX]b[PREFIX]a [SUFFIX]",
        1,
    )


def test_deepseek_v32_has_a_template_in_its_own_marks(having):
    tokenizer = having(template_for_family("deepseek_v32"))
    asked = conversation(["call"])[0] | {"content": "", "reasoning_content": "hm"}
    asked["tool_calls"][0]["function"]["arguments"] = {"path": "a", "depth": 2}
    messages = [{"role": "system", "content": "S"}, *QUESTION, asked, {"role": "tool", "content": "R"}]
    assert tokenizer.chat_text(messages, thinking="on") == (
        "<｜begin▁of▁sentence｜>S<｜User｜>why<｜Assistant｜><think>hm</think>\n\n"
        + DIALECTS["deepseek_v32"].spell([("read", {"path": "a", "depth": 2})])
        + "<｜end▁of▁sentence｜>\n\n<function_results>\n<result>R</result>\n</function_results>\n\n<think>"
    )
    assert tokenizer.chat_text(QUESTION).endswith("why<｜Assistant｜></think>")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jinja", templates.LENIENT.encode()),
        ("a.jinja", b"\xef\xbb\xbf" + templates.LENIENT.encode()),
        ("tokenizer_config.JSON", json.dumps({"chat_template": templates.LENIENT}).encode()),
    ],
)
def test_a_template_is_read_from_a_file(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert chosen_template(tmp_path / name) == templates.LENIENT


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("missing", None, "No such file"),
        ("a.jinja", templates.LENIENT.encode("utf-16"), "not UTF-8"),
        ("Modelfile", b"{{ .Prompt }}", "has no chat template"),
        ("a.json", b'{"a": 1,}', "not valid JSON.*line 1"),
        ("a.json", b"[]", "has no chat template"),
    ],
)
def test_a_file_that_is_no_template_is_refused_with_the_cause(tmp_path, name, data, message):
    if data:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(SettingsError, match=message):
        chosen_template(tmp_path / name)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"eos_token_id": 2}, {}),
        ({"do_sample": True}, {"temperature": 1}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        (
            {"top_p": 0.9, "top_k": -1, "min_p": "some", "repetition_penalty": float("nan")},
            {"temperature": 1, "top_p": 0.9},
        ),
    ],
)
def test_a_generation_config_gives_its_sampling(config, expected):
    assert from_generation_config(config) == expected


def test_a_gguf_gives_its_sampling(bpe_metadata):
    more = {"general.sampling.temp": 0.6000000238418579, "general.sampling.top_k": 20}
    assert text_from_gguf(bpe_metadata | more).sampling == {"temperature": 0.6, "top_k": 20}
