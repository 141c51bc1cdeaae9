"""The formats whose reasoning has marks of its own, from the prompt through the grammar and the stream to the parts."""

from dataclasses import replace

import pytest

from colibri_jax.generation.grammars.grammar import Grammars
from colibri_jax.generation.grammars.lark import Form
from colibri_jax.text.dialects import DIALECTS, HERMES, dialect_of
from colibri_jax.text.parsing import joined
from colibri_jax.text.prompting.templates import template_for_family
from colibri_jax.text.reply import ReplyParser
from colibri_jax.text.stream import TextStream
from experiments.templates import reads_back, tokenizer_with

QUESTION = [{"role": "user", "content": "why"}]
TOOLS = {"add": {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}}
HISTORY = "{% for m in messages %}[{{ m.reasoning_content }}]{{ m.content }}{% endfor %}"
NEXT = "<|end_message|><|message_model|>"
TEMPLATES = {
    "gemma4": '{# <|channel> <channel|> <|tool_call> <tool_call|> <|"|> #}' + HISTORY + "<turn|>\n\n",
    "inkling": "{# <|message_model|> <|content_thinking|> <|content_text|> <|content_invoke_tool_json|> #}"
    + HISTORY
    + "<|end_message|>",
    "kimi_k3": template_for_family("kimi_k3"),
    "minimax_m3": "{# </mm:think> ]<]minimax[>[ #}" + HISTORY,
}
CALL = {name: DIALECTS[name].spell([("add", {"a": "x"})]) for name in TEMPLATES}
KIMI_START, KIMI_END = "hm<|close|>think<|sep|><|open|>response<|sep|>", "<|close|>message<|sep|>"
# The start of an answer that reasons, and how it goes on to a text, or to a call.
ANSWERS = {
    "gemma4": ("<|channel>thought\nhm\n<channel|>", "So", CALL["gemma4"]),
    "inkling": (
        f"<|content_thinking|>hm{NEXT}",
        "<|content_text|>So<|end_message|>",
        f"add{CALL['inkling']}<|end_message|>",
    ),
    "kimi_k3": (
        KIMI_START,
        f"So<|close|>response<|sep|>{KIMI_END}",
        f"<|close|>response<|sep|>{CALL['kimi_k3']}{KIMI_END}",
    ),
    "minimax_m3": ("<mm:think>hm</mm:think>", "So", CALL["minimax_m3"]),
}


@pytest.fixture(scope="module")
def tokenizers():
    made = {name: tokenizer_with(template) for name, template in TEMPLATES.items()}
    yield made
    for tokenizer in made.values():
        tokenizer.close()


def parts_of(tokenizer, answer, stop=()):
    dialect = dialect_of(tokenizer.template)
    marks = tokenizer.specials_in(" ".join(dialect.texts))
    stream = TextStream(tokenizer, stop, tokenizer.encode_chat(QUESTION), marks.values())
    parser = ReplyParser(dialect, TOOLS, stream.begins_thinking, marks, tokenizer.thought)
    parts = [part for token in tokenizer.encode_within(answer) for part in parser.push(stream.push(token))]
    return [(kind, text.replace(" ", "")) for kind, text in joined(parts + parser.push(stream.flush(), True))]


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_is_parted_and_no_mark_shows(tokenizers, name):
    start, text, call = ANSWERS[name]
    assert parts_of(tokenizers[name], start + text, stop=["hm", "response"]) == [("reasoning", "hm"), ("text", "So")]
    assert parts_of(tokenizers[name], start + call) == [
        ("reasoning", "hm"),
        ("call", "add"),
        ("arguments", '{"a":"x"}'),
    ]


@pytest.mark.parametrize("name", TEMPLATES)
def test_after_reasoning_comes_only_what_was_asked_for(tokenizers, name):
    tokenizer, (start, text, call) = tokenizers[name], ANSWERS[name]
    grammars = Grammars(tokenizer, 320)

    form = Form(None, TOOLS, ["add"], DIALECTS[name], may_talk=False, may_think=True, is_thinking=name == "kimi_k3")

    def accepts(answer, **changes):
        matcher = grammars.matcher(replace(form, **changes))
        for token in [*tokenizer.encode_within(answer), min(tokenizer.stop_ids)]:
            if not matcher.allowed()[token]:
                return False
            matcher.accept(token)
        return True

    verdicts = [accepts(start + rest, may_talk=may_talk) for may_talk in (False, True) for rest in (call, text)]
    as_json = {"schema": {"type": "integer"}, "tools": {}, "dialect": HERMES}
    verdicts += [accepts(start + rest, **as_json) for rest in (text.replace("So", "12"), text)]
    grammars.close()
    assert verdicts == [True, False, True, True, True, False]


def test_inklings_messages_of_one_kind_are_joined_and_late_reasoning_is_not_text(tokenizers):
    messages = "<|content_thinking|>a", "<|content_thinking|>b", "<|content_text|>c", "<|content_thinking|>d", "e"
    answer = NEXT.join(messages) + "<|end_message|>"
    assert parts_of(tokenizers["inkling"], answer) == [("reasoning", "a\n\nb"), ("text", "c\n\ne")]


def test_a_mark_that_is_cut_off_does_not_show(tokenizers):
    assert parts_of(tokenizers["kimi_k3"], f"{KIMI_START}So<|close|>resp") == [("reasoning", "hm"), ("text", "So")]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("gemma4", "<turn|>\n<|turn>model\nSo"),
        ("inkling", f"why{NEXT}<|content_text|>So"),
        ("kimi_k3", "<|open|>think<|sep|><|close|>think<|sep|><|open|>response<|sep|>So"),
    ],
)
def test_an_answers_first_words_go_where_its_text_belongs(tokenizers, name, ending):
    assert tokenizers[name].chat_text(QUESTION, opening="So").endswith(ending)


def test_an_answer_that_comes_back_as_one_text_gives_the_template_its_reasoning(tokenizers):
    answer = {"role": "assistant", "content": "<|channel>thought\nhm\n<channel|>So"}
    assert "[hm]So[]why" in tokenizers["gemma4"].chat_text([*QUESTION, answer, *QUESTION])


@pytest.mark.parametrize("family", ["deepseek_v4", "deepseek_v41", "kimi_k3"])
def test_a_built_in_template_writes_what_its_dialect_reads(family):
    template = template_for_family(family)
    assert dialect_of(template) == DIALECTS[family] and reads_back(template)


def test_deepseek_v41_is_told_its_effort():
    tokenizer = tokenizer_with(template_for_family("deepseek_v41"))
    assert tokenizer.chat_text(QUESTION, thinking="low").startswith(
        "<｜begin▁of▁sentence｜><｜System｜>Reasoning Effort: 50 "
    )
    assert tokenizer.chat_text(QUESTION) == "<｜begin▁of▁sentence｜><｜User｜>why<｜Assistant｜></think>"
