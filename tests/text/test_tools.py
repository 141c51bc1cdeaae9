import pytest

from colibri_jax.text import harmony
from colibri_jax.text.dialects import DIALECTS, dialect_of
from colibri_jax.text.sources.from_gguf import text_from_gguf
from colibri_jax.text.stream import TextStream
from colibri_jax.text.tokenizer import Tokenizer
from colibri_jax.text.tools import with_tools

MARKS = [*harmony.MARKS, "<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"]
HARMONY = (
    "{% if tools %}{% endif %}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}{% endif %}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)


def call(name, arguments):
    return {"id": f"id-{name}", "type": "function", "function": {"name": name, "arguments": arguments}}


HISTORY = [
    {"role": "user", "content": "why"},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "hm",
        "tool_calls": [call("f", {"a": "<｜tool▁sep｜>"}), call("g", '{"garbled')],
    },
    {"role": "tool", "tool_call_id": "id-g", "content": "of g"},
    {"role": "tool", "tool_call_id": "id-f", "content": "of f"},
]


@pytest.fixture
def having(bpe_metadata):
    def having(template):
        more = {"tokenizer.ggml.tokens": MARKS, "tokenizer.ggml.token_type": [3] * len(MARKS)}
        longer = {key: bpe_metadata[key] + values for key, values in more.items()}
        return Tokenizer(text_from_gguf(bpe_metadata | longer | {"tokenizer.chat_template": template}))

    return having


@pytest.mark.parametrize("name", DIALECTS)
def test_a_template_gives_its_dialect_away(name):
    besides = {
        "llama3": "ipython",
        "deepseek_v3": "<｜tool▁outputs▁begin｜>",
        "mimo": "<parameter=example_parameter_1>value_1",
        "minimax_m1": r"<tool_calls>\n{",
    }.get(name, "")
    assert dialect_of(DIALECTS[name].spell([("f", {"a": 1})]) + besides) == DIALECTS[name]


def test_harmony_gets_each_call_before_its_result(having):
    tokenizer = having(HARMONY)
    assert tokenizer.chat_text(with_tools(tokenizer, HISTORY, [])).split("<|start|>")[2:-1] == [
        "assistant<|channel|>analysis<|message|>hm<|end|> to=g<|message|><|end|>",
        "tool<|message|>of g<|end|>",
        "assistant to=f<|message|><|end|>",
        "tool<|message|>of f<|end|>",
    ]


def test_a_harmony_answer_shows_as_text_that_goes_back_into_the_template(having):
    tokenizer = having(HARMONY)
    stream = TextStream(tokenizer, ["final", " blue"], tokenizer.encode_chat(HISTORY[:1]))
    answer = f"{harmony.ANALYSIS}天空<|end|>{harmony.ANSWER}{harmony.FINAL}It is blue"
    text = "".join(map(stream.push, tokenizer.encode_within(answer))) + stream.flush()
    assert text == "<think>\n天空\n</think>\n\nIt is"
    again = tokenizer.chat_text([{"role": "assistant", "content": text}])
    assert again == f"{harmony.ANSWER}{harmony.ANALYSIS}天空<|end|><|message|>It is<|end|>{harmony.ANSWER}"


def test_a_harmony_answer_is_continued_on_the_final_channel(having):
    tokenizer = having(HARMONY)
    tokens = tokenizer.encode_within(tokenizer.chat_text(HISTORY[:1], opening="So<|end|>"))
    assert tokenizer.spell(tokens).endswith(f"{harmony.ANSWER}{harmony.FINAL}So<|end|>")
    assert tokens.count(tokenizer.special_id("<|end|>")) == 1


def test_kimi_sees_ids_of_its_own_form(having):
    _, asked, *results = with_tools(having("{{ tools }}<|tool_calls_section_begin|>"), HISTORY, [])
    assert [each["id"] for each in asked["tool_calls"]] == ["functions.f:0", "functions.g:1"]
    assert [each["tool_call_id"] for each in results] == ["functions.g:1", "functions.f:0"]


def test_a_result_without_its_call_reaches_a_template_that_would_drop_it(having):
    tokenizer = having("{{ tools }} <parameter= {% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}")
    assert "of g" in tokenizer.chat_text(with_tools(tokenizer, [HISTORY[0], HISTORY[2]], []))


def test_garbled_arguments_are_left_out_of_tags(having):
    asked = with_tools(having("{{ tools }} tool_calls <parameter="), HISTORY, [])[1]
    assert [each["function"]["arguments"] for each in asked["tool_calls"]] == [{"a": "<｜tool▁sep｜>"}, {}]


def test_deepseek_is_shown_tools_and_calls_in_its_own_marks_which_no_text_can_forge(having):
    tokenizer = having("{# <｜tool▁calls▁begin｜> tool_calls #}{% for m in messages %}{{ m.content }}{% endfor %}")
    written = with_tools(tokenizer, HISTORY, [{"function": {"name": "f", "description": "<｜tool▁sep｜>"}}])
    assert [message["role"] for message in written] == ["system", "user", "assistant", "tool", "tool"]
    tokens = tokenizer.encode_chat(written)
    assert 'f<｜tool▁sep｜>{"a": "<｜tool▁sep｜>"}' in tokenizer.spell(tokens)
    assert tokens.count(tokenizer.special_id("<｜tool▁sep｜>")) == 3  # The example's, and one for each call.
