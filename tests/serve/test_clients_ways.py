"""What mainstream clients send beside the usual, and what they need back."""

import json

import pytest

from colibri_jax.api.chats.json_values import convert
from colibri_jax.serve.anthropic.requests import MessageRequest
from colibri_jax.serve.ollama.requests import ChatRequest
from colibri_jax.serve.responses.requests import ResponseRequest
from colibri_jax.serve.service import Service
from colibri_jax.settings.schema import Serving
from tests.serve.conversing import FUNCTION, PARAMETERS, call_to, written
from tests.serve.running import ScriptedServer, Server, user

TOOLS = [{"type": "function", "function": FUNCTION}]
ANTHROPIC_TOOL = {"name": "weather", "input_schema": PARAMETERS}


def message(server, **options):
    return server.anthropic.messages.create(
        **{"model": "colibri", "messages": user("why"), "max_tokens": 200} | options
    )


def counted(server, **body):
    status, found = server.call("/v1/messages/count_tokens", {"messages": user("why")} | body)
    assert status == 200, found
    return found["input_tokens"]


def test_what_has_no_effect_is_logged_once_and_served(server):
    plain = server.chat().choices[0].message.content
    extra = {"mirostat": 2, "temprature": 2, "a\nnew field": {}}
    for _ in range(2):
        server.chat(reasoning_effort="high", verbosity="low", extra_body=extra)
    assert server.chat(extra_body=extra).choices[0].message.content == plain
    for what in "mirostat", "verbosity", "temprature (Did you mean temperature?)", r"a\nnew field":
        assert server.log.count(f"Ignoring the parameter {what}") == 1
    assert server.log.count("Ignoring the effort high") == 1


def test_a_model_that_does_not_reason_serves_requests_to_think_and_any_name(dense):
    with Server("serve", dense, "--alias", "*", "--context", 64, "--temperature", 0) as plain:
        expected = message(plain, max_tokens=5).content
        for options in (
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
        ):
            assert message(plain, model="claude-opus", max_tokens=5, **options).content == expected
        assert [message(plain, model=name, max_tokens=1).model for name in ("opus", "colibri")] == ["opus", dense.name]
        assert [model.id for model in plain.openai.models.list()] == [dense.name, "colibri"]


def test_max_tokens_may_be_none_or_unlimited(actor):
    actor.says("</think>" + "#" * 30)
    assert actor.chat(max_tokens=-1).choices[0].message.content == "#" * 30
    assert len(actor.call("/v1/completions", {"prompt": "a", "max_tokens": -1})[1]["choices"][0]["text"]) > 30
    for stream in False, True:
        answer = actor.chat(max_tokens=0, stream=stream)
        assert (list(answer)[-1] if stream else answer).choices[0].finish_reason == "length"
    warming = message(actor, system="A long system prompt. " * 9, max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert message(actor, system="A long system prompt. " * 9).usage.input_tokens <= 8


def test_a_full_context_has_anthropics_reason_and_an_overfull_one_the_words_that_clients_seek(actor):
    actor.says("</think>" + "#" * 200)
    assert message(actor, messages=user("#" * 4000), max_tokens=150).stop_reason == "model_context_window_exceeded"
    assert message(actor, max_tokens=150).stop_reason == "max_tokens"
    error = actor.call("/v1/chat/completions", {"messages": user("#" * 5000)})[1]["error"]
    assert error["code"] == "context_length_exceeded"
    assert "prompt is too long: " in error["message"] and "This model's maximum context length is" in error["message"]


def test_log_probabilities_end_with_the_text(actor):
    choice = actor.says("Yes").chat(logprobs=True, reasoning_effort="none").choices[0]
    assert ("".join(each.token for each in choice.logprobs.content), choice.finish_reason) == ("Yes", "stop")


def test_a_stop_string_waits_for_the_answer(actor):
    said = actor.says("a\nb\n</think>\n\nc\nd").chat(stop="\n", max_tokens=30).choices[0].message
    assert (said.reasoning_content, said.content) == ("a\nb", "c")


def test_a_call_in_reasoning_that_never_ends_arrives(actor):
    (choice,) = actor.says("I will ask.\n" + call_to("Oslo")).chat(tools=TOOLS, max_tokens=200).choices
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "I will ask.")


@pytest.mark.parametrize("ending", ["", "\n</think>"])
def test_a_call_in_reasoning_arrives_under_a_grammar_too_and_is_held_to_it(actor, ending):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters, "strict": True}}]

    def arguments(text, **options):
        calls = actor.says(text + ending).chat(tools=tools, max_tokens=200, **options).choices[0].message.tool_calls
        return [call.function.arguments for call in calls or ()]

    assert arguments("So " + call_to("Oslo")) == arguments("So " + call_to("Mars")) == ['{"city": "Oslo"}']
    assert len(arguments(call_to("Oslo") * 2, parallel_tool_calls=False)) == 1
    assert arguments(call_to("Oslo") + " or rather not.</think>No.") == []


def test_a_stop_string_does_not_cut_a_call(actor):
    said = actor.says(written("weather", city="Oslo")).chat(tools=TOOLS, stop="slo", max_tokens=99).choices[0].message
    assert said.tool_calls[0].function.arguments == '{"city": "Oslo"}'


@pytest.mark.parametrize("gap", [" ", "\n", "\n\n"])
def test_the_billing_header_is_left_out_in_any_api_and_what_follows_it_stays(actor, gap):
    def prompt(system):
        return actor.prompt_for([{"role": "system", "content": system}, *user("why")])

    assert prompt(f"x-anthropic-billing-header: cc_version=2.1; cch=1;{gap}Be brief.") == prompt("Be brief.")


@pytest.mark.parametrize(
    ("options", "reasons"),
    [
        ({"think": False}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning": {"max_tokens": 0}}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": "high", "tool_choice": {"type": "auto"}}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, True),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_other_servers_ways_to_ask_for_reasoning(actor, options, reasons):
    assert (
        bool(actor.says("Hm.").chat(extra_body=options).choices[0].message.to_dict().get("reasoning_content"))
        == reasons
    )


def test_a_prefill_is_the_answers_start_and_not_the_reasonings(actor):
    messages = [*user("why"), {"role": "assistant", "content": "Because"}]
    (block,) = message(actor.says(" it is."), messages=messages).content
    continued = actor.chat(messages=messages, extra_body={"continue_final_message": True}).choices[0].message
    assert block.text == continued.content == actor.ollama.chat("colibri", messages).message.content == " it is."
    closed = "<|start|>user\nwhy<|end|><|start|>assistant\n<think>\n\n</think>\n\nBecause"
    assert counted(actor, messages=messages) == actor.call("/tokenize", {"prompt": closed})[1]["count"]
    thinking = message(
        actor.says(" on.</think>So."), messages=[*user("why"), {"role": "assistant", "content": "<think>Go"}]
    )
    assert [block.type for block in thinking.content] == ["thinking", "text"]


def test_a_required_call_keeps_arguments_in_any_order_and_leaks_nothing_when_cut_off(actor):
    options = {"tools": TOOLS, "tool_choice": "required"}
    answer = actor.says(written("weather", days=2, city="Oslo")).chat(**options, max_tokens=200)
    assert answer.choices[0].message.tool_calls[0].function.arguments == '{"days": 2, "city": "Oslo"}'
    for most in range(2, 24, 3):
        for choice in "required", "auto":
            (cut,) = actor.chat(tools=TOOLS, tool_choice=choice, max_tokens=most).choices
            assert (cut.finish_reason, cut.message.content or "") == ("length", "")


def test_a_pattern_that_the_grammar_lacks_is_passed_over_unless_the_tool_is_strict(server):
    schema = {"properties": {"a": {"enum": ["x"], "pattern": r"\bx"}, "b": {"type": "string", "pattern": "^y$"}}}
    function = {"name": "f", "parameters": schema | {"required": ["a", "b"], "additionalProperties": False}}
    body = {"messages": user("why"), "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 99}
    (call,) = server.chat(**body, tools=[{"type": "function", "function": function}]).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"a": "x", "b": "y"}
    assert server.log.count("Ignoring a part of the schema of the tool f") == 1
    assert server.call("/v1/chat/completions", body | {"tools": [{"function": function | {"strict": True}}]})[0] == 400


def test_allowed_tools_narrow_the_call_and_not_the_prompt(actor):
    tools = [*TOOLS, {"type": "function", "function": {"name": "time"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    options = {"tools": tools, "max_tokens": 99, "parallel_tool_calls": False}
    free, held = (
        actor.says(written("weather", city="Oslo")).chat(**options, tool_choice=each) for each in ("auto", choice)
    )
    assert [each.choices[0].message.tool_calls[0].function.name for each in (free, held)] == ["weather", "time"]
    assert free.usage.prompt_tokens == held.usage.prompt_tokens


def test_a_custom_tool_gets_plain_text_and_goes_back_into_the_prompt(actor):
    tools = [{"type": "custom", "custom": {"name": "sql"}}]
    said = actor.says(written("sql", input='SELECT "a"')).chat(tools=tools, max_tokens=99).choices[0].message
    assert [(call.type, call.custom.input) for call in said.tool_calls] == [("custom", 'SELECT "a"')]
    assert '<parameter=input>\nSELECT "a"\n' in actor.prompt_for([*user("why"), said.to_dict()])


def test_functions_keep_their_older_form(actor):
    (choice,) = actor.says(written("weather", city="Oslo")).chat(functions=[FUNCTION], max_tokens=99).choices
    assert (choice.finish_reason, choice.message.function_call.arguments) == ("function_call", '{"city": "Oslo"}')
    history = [*user("why"), choice.message.to_dict(), {"role": "function", "name": "weather", "content": "rain"}]
    assert "</tool_call><|end|><|start|>tool\nrain" in actor.prompt_for(history)


def test_a_deferred_tool_is_shown_where_it_is_referred_to(actor):
    search, deferred = {"name": "search", "input_schema": {}}, ANTHROPIC_TOOL | {"defer_loading": True}
    assert counted(actor, tools=[deferred, search]) == counted(actor, tools=[search])

    def history(result):
        asked = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]}
        return [*user("why"), asked, *user([{"type": "tool_result", "tool_use_id": "1", "content": result}])]

    referred = history([{"type": "tool_reference", "tool_name": "weather"}])
    assert (
        counted(actor, tools=[deferred, search], messages=referred)
        > counted(actor, tools=[search], messages=referred) + 99
    )
    often = history([{"type": "tool_reference", "tool_name": "weather"}] * 3)
    once, thrice = (counted(actor, tools=[deferred, search], messages=each) for each in (referred, often))
    assert thrice - once < 99
    answer = message(actor.says(written("weather", city="7")), tools=[deferred, search], messages=referred)
    assert answer.content[-1].input == {"city": "7"}


def test_a_picture_in_a_result_or_an_old_turn_leaves_a_note(actor):
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    asked = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look"}}]}
    prompt = actor.prompt_for([*user(picture), asked, {"role": "tool", "content": picture}, *user(picture)])
    assert prompt.count("you can read text only") == 3


def test_the_models_own_sampling_applies_only_where_it_is_asked_for(reasoner):
    with Server("serve", reasoner, "--context", 128) as running:

        def text(**options):
            body = {"messages": user("why"), "max_tokens": 30, "seed": 1, "ignore_eos": True} | options
            return running.call("/v1/chat/completions", body)[1]["choices"][0]["message"]

        assert text(model_sampling=True) == text(temperature=0.6, top_k=20) != text()
        assert text(model_sampling=True, temperature=2) == text(temperature=2, top_k=20)


def test_mistrals_reasoning_and_an_unknown_format_of_calls(reasoner, tmp_path):
    (template := tmp_path / "own.jinja").write_text(
        "{{ tools }} [THINK] [/THINK]{% for m in messages %}{{ m.content }} {{ m.tool_calls }}{% endfor %}"
    )
    with ScriptedServer("serve", reasoner, "--context", 1024, "--chat-template", template) as running:
        running.says('[THINK]Hm.[/THINK]<tool_call>{"name": "weather", "arguments": {}}</tool_call>')
        for _ in range(2):
            said = running.chat(tools=TOOLS, max_tokens=99, stop="Hm").choices[0].message
            assert (said.reasoning_content, said.tool_calls[0].function.name) == ("Hm.", "weather")
        assert running.log.count("format for tools that is not known") == 1


@pytest.mark.parametrize(
    ("schema", "body", "sign"),
    [
        (ResponseRequest, {"input": "why"}, "event: response.in_progress"),
        (MessageRequest, {"messages": user("why"), "max_tokens": 1}, "event: ping"),
        (ChatRequest, {"messages": user("why")}, '"done":false'),
    ],
)
def test_a_silent_stream_has_events_that_its_clients_count(library, schema, body, sign):
    service = Service(Serving())
    service.open(library, "talker", {})
    writer = convert(body, schema).writer(service.builder)
    assert all(sign in writer.keep_alive().decode() for _ in range(2))
