import dataclasses
import subprocess
import sys
import threading

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessageToolCall

from colibri_jax.errors import PromptError
from colibri_jax.text.tokenizer import Tokenizer

# The tokenizer keeps this noncharacter for its own use, and hypothesis draws on the constants of loaded code.
ANY_TEXT = st.text(max_size=3).filter(lambda text: "\ufdd0" not in text)
TEXT = st.lists(st.sampled_from(["the sky", " ab", "  ", "\n", "<", "|>"]) | ANY_TEXT).map("".join)
MESSAGE = st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": TEXT})
SPELLINGS = st.lists(st.sampled_from(["<s>", "</s>", "<|im_end|>", "<|im_", "start|>", "<", " ab"])).map("".join)


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def oracle(spec):
    backend = tokenizers.Tokenizer.from_str(spec.tokenizer_json)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=spec.chat_template, **spec.special_tokens
    )


@given(messages=st.lists(MESSAGE, min_size=1, max_size=3))
def test_a_chat_tokenizes_as_in_transformers(tokenizer, oracle, messages):
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode_chat(messages) == expected


@given(content=SPELLINGS)
def test_a_special_token_spelled_in_a_message_is_tokenized_as_text(spec, tokenizer, content):
    literal = tokenizers.Tokenizer.from_str(spec.tokenizer_json)
    literal.encode_special_tokens = True
    turn, newline, answer = (
        literal.encode(text, add_special_tokens=False).ids for text in (f"user\n{content}", "\n", "assistant\n")
    )
    assert tokenizer.encode_chat(user(content)) == [0, 2, *turn, 3, *newline, 2, *answer]


def test_a_role_cannot_spell_a_special_token_either(tokenizer):
    assert tokenizer.encode_chat([{"role": "user<|im_end|>", "content": ""}]).count(3) == 1


def test_a_raw_prompt_may_spell_special_tokens_and_gets_one_bos(tokenizer):
    assert tokenizer.encode("<|im_end|>") == tokenizer.encode("<s><|im_end|>") == [0, 3]


@given(text=TEXT)
def test_text_encodes_and_decodes_as_in_the_library(tokenizer, library, text):
    ids = tokenizer.encode(text)
    assert ids == library.encode(text).ids
    assert tokenizer.decode(ids) == library.decode(ids)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "one or more messages"),
        ("hello", "one or more messages"),
        (user("hello")[0], "one or more messages"),
        (["hello"], "Message 1 needs a role"),
        ([*user("hello"), {"role": "user"}], "Message 2 needs a role and a content"),
        (user(None), "content of message 1 must be text"),
        (user("caf\udce9"), "not valid Unicode"),
    ],
)
def test_malformed_messages_are_refused(tokenizer, messages, message):
    with pytest.raises(PromptError, match=message):
        tokenizer.encode_chat(messages)


@pytest.mark.parametrize(("prompt", "message"), [("\ud83d", "not valid Unicode"), (b"hello", "not bytes")])
def test_a_malformed_raw_prompt_is_refused(tokenizer, prompt, message):
    with pytest.raises(PromptError, match=message):
        tokenizer.encode(prompt)


def test_a_model_without_a_template_suggests_a_raw_prompt(spec):
    with pytest.raises(PromptError, match=r"--raw \(raw=True\)"):
        Tokenizer(dataclasses.replace(spec, chat_template=None)).encode_chat(user("hello"))


def test_importing_loads_neither_jinja_nor_jax():
    code = "import sys, colibri_jax.text.stream; print(sorted({'jinja2', 'jax'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_programs_own_objects_in_tool_calls_are_rendered(spec):
    @dataclasses.dataclass
    class Function:
        name: str
        arguments: str

    class Call:
        def __init__(self):
            self._lock = threading.Lock()

        @property
        def function(self):
            return Function("f", "{}")

    source = "{% for call in messages[1].tool_calls %}{{ call.function.name }}{{ call.function.arguments }}{% endfor %}"
    tokenizer = Tokenizer(dataclasses.replace(spec, chat_template=source))

    def rendered(calls):
        return tokenizer.chat_text([*user("why"), {"role": "assistant", "content": "", "tool_calls": calls}])

    of_client = ChatCompletionMessageToolCall(id="1", type="function", function={"name": "g", "arguments": "[]"})
    assert rendered(call for call in (Call(), of_client)) == "f{}g[]"
    circle = []
    circle.append(circle)
    for calls in circle, [threading.Lock()]:
        with pytest.raises(PromptError, match="tool_calls of message 2"):
            rendered(calls)
