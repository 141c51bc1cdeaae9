"""Ollama's API, through the official client."""

import json

import ollama
import pytest

from tests.serve.conversing import FUNCTION, call_to
from tests.serve.running import user

GREEDY = {"temperature": 0, "num_predict": 8}
TOOLS = [{"type": "function", "function": FUNCTION}]


def test_chat_and_generate_give_the_librarys_answer_streamed_or_not(server, library):
    expected, client = library.generate("the fox", max_tokens=8), server.ollama
    chatted = client.chat("talker:latest", user("the fox"), options=GREEDY | {"num_ctx": 9000}, logprobs=True)
    assert (chatted.message.content, chatted.done_reason, chatted.model) == (expected.text, "length", "talker:latest")
    assert [each.logprob for each in chatted.logprobs] == expected.logprobs
    assert (chatted.prompt_eval_count, chatted.eval_count) == (expected.prompt_tokens, 8)
    assert 0 < chatted.eval_duration < chatted.total_duration
    chunks = list(client.generate("colibri", "the fox", options=GREEDY, stream=True))
    assert "".join(chunk.response for chunk in chunks) == expected.text
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert server.log.count("Ignoring the option num_ctx") == 1


def test_a_stream_is_the_default_and_has_one_object_on_each_line(server):
    response = server.send("/api/chat", {"model": "colibri", "messages": user("a"), "options": GREEDY}).getresponse()
    assert response.headers["content-type"] == "application/x-ndjson"
    assert [json.loads(line)["done"] for line in response.read().splitlines()][-2:] == [False, True]


def test_generate_takes_a_raw_prompt_and_goes_on_from_a_context(server, library):
    expected = library.generate("the fox", raw=True, max_tokens=8).text
    for way in {"raw": True}, {"template": "{{ .Prompt }}"}:
        assert server.ollama.generate("colibri", "the fox", options=GREEDY, **way).response == expected
    context = server.ollama.generate("colibri", "why", options=GREEDY).context
    again = library.generate([*context, *library.tokenize("how")], max_tokens=8)
    assert server.ollama.generate("colibri", "how", context=context, options=GREEDY).response == again.text


def test_the_options_reach_the_sampler(server, library):
    options = {"temperature": 0.9, "top_k": 50, "seed": 3}
    own = options | {"repetition_penalty": 3, "max_tokens": 30}
    theirs = options | {"repeat_penalty": 3, "repeat_last_n": 2, "num_predict": 30}
    text = server.ollama.chat("colibri", user("why"), options=theirs).message.content
    assert library.generate("why", repetition_window=2, **own).text == text != library.generate("why", **own).text


def test_a_format_is_enforced(server):
    for way in {}, {"raw": True}:
        assert server.ollama.generate("colibri", "why", format={"enum": [7]}, **way).response == "7"
    assert server.ollama.chat("colibri", user("a"), format="json", options=GREEDY).message.content.startswith("{")


def test_thinking_is_turned_off_and_has_its_own_field(actor):
    assert actor.says("Hm.</think>Yes.").ollama.generate("colibri", "why").thinking == "Hm."
    message = actor.says("Yes.").ollama.chat("colibri", user("why"), think=False).message
    assert (message.thinking, message.content) == (None, "Yes.")


def test_calls_come_whole_with_their_own_indices_and_one_cut_off_does_not_come(actor):
    actor.says(f"</think>{call_to('Oslo')}\n{call_to('Bern')}")
    body = {"model": "colibri", "messages": user("why"), "tools": TOOLS, "stream": False}
    whole = actor.call("/api/chat", body)[1]
    assert [(call["function"]["index"], call["function"]["arguments"]) for call in whole["message"]["tool_calls"]] == [
        (0, {"city": "Oslo"}),
        (1, {"city": "Bern"}),
    ]
    cut = actor.call("/api/chat", body | {"options": {"num_predict": whole["eval_count"] - 20}})[1]
    assert (len(cut["message"]["tool_calls"]), cut["message"]["content"], cut["done_reason"]) == (1, "", "length")


def test_the_model_is_listed_shown_and_running(actor, server):
    client = actor.ollama
    assert [each.model for each in client.list().models] == [
        f"{name}:latest" for name in ("reasoner", "colibri", "gpt-5", "claude")
    ]
    shown = client.show("gpt-5:latest")
    assert (shown.capabilities, shown.details.quantization_level) == (
        ["completion", "tools", "thinking", "insert"],
        "F32",
    )
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
    assert "insert" not in server.call("/api/show", {"name": "colibri"})[1]["capabilities"]
    assert [(each.context_length, each.size > 0) for each in client.ps().models] == [(4096, True)]
    assert all(part.isdigit() for part in actor.call("/api/version")[1]["version"].split("."))
    assert client.generate("colibri").done_reason == client.chat("colibri").done_reason == "load"


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"model": "llama3"}, 404, "--alias"),
        ({"prompt": "#" * 1100}, 400, "prompt is too long"),
        ({"template": "{{ .System }} {{ .Prompt }}"}, 400, "Go template"),
        ({"images": [b"x"]}, 400, "image is not supported"),
        ({"suffix": "x"}, 400, "cannot fill in the middle"),
        ({"options": {"top_p": "most"}}, 400, "options.top_p"),
        ({"context": [999]}, 400, "Token ids"),
    ],
)
def test_a_refusal_has_this_apis_shape(server, options, status, message):
    with pytest.raises(ollama.ResponseError, match=message) as caught:
        list(server.ollama.generate(**{"model": "colibri", "prompt": "why"} | options, stream=True))
    assert (caught.value.status_code, type(caught.value.error)) == (status, str)
