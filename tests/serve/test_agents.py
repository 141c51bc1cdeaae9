"""Ten turns of an agent, in each API: what comes back, and what is computed again."""

import itertools

import pytest

import colibri_jax
from tests.serve.conftest import save_reasoner
from tests.serve.conversing import AGENTS, FUNCTION, ChatAgent, call_to
from tests.serve.running import ScriptedServer, user

QUESTION_TURNS = 0, 4, 7  # The turn before each is an answer in words. All others are calls.
_subjects = itertools.count()


def ten_turns(server, agent_class, gap="\n\n"):
    """The template writes two line ends after the reasoning. With another `gap`, an answer differs from its history."""
    agent, turns = agent_class(server, f"{next(_subjects)} is the subject. " + "Take care. " * 20), []
    for number in range(10):
        if number in QUESTION_TURNS:
            agent.ask(f"Question {number}?")
        else:
            agent.report(f"Result {number}: " + "rain, " * 12)
        is_last_of_round = number + 1 in (*QUESTION_TURNS, 10)
        cities = [] if is_last_of_round else ["Oslo", "Bern"][: 1 + number % 2]
        server.says(f"Step {number}.\n</think>{gap}" + ("\n".join(map(call_to, cities)) or "It rains."))
        turns.append(turn := agent.answer())
        assert turn[:3] == (
            f"Step {number}.",
            "" if cities else "It rains.",
            [("weather", {"city": c}) for c in cities],
        )
    return turns


@pytest.fixture(scope="module", params=["qwen3_5", "granitemoe"], ids=["recurrent", "paged"])
def stable(request, tmp_path_factory):
    folder = save_reasoner(tmp_path_factory.mktemp("models") / "stable", request.param)
    with ScriptedServer("serve", folder, "--context", 4096, "--stable-history", "--no-speculation") as running:
        yield running


@pytest.mark.parametrize("agent", AGENTS)
def test_each_turn_computes_only_what_came_after_the_last_answer(stable, agent):
    for before, turn in itertools.pairwise(ten_turns(stable, agent)):
        assert turn.cached_tokens == before.prompt_tokens + before.written_tokens - 1  # Its end token was never fed.
    assert "--stable-history" not in stable.log


@pytest.mark.parametrize("agent", AGENTS)
def test_recurrent_state_resumes_where_the_template_begins_to_write_anew(actor, agent):
    turns, opened_thought_tokens = ten_turns(actor, agent, gap=" "), 2
    for first, following in itertools.pairwise(QUESTION_TURNS):
        assert turns[following].cached_tokens == turns[first].prompt_tokens - opened_thought_tokens
    for number in set(range(10)) - set(QUESTION_TURNS):
        assert 0 <= turns[number - 1].prompt_tokens - turns[number].cached_tokens <= 8
    assert actor.log.count("--stable-history avoids that") == 1


def test_a_conversation_in_which_no_tool_may_ever_be_called_keeps_its_prefix(actor):
    options = {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "none"}
    first = actor.says("</think>Yes.").chat(messages=(asked := user("Is that so? " * 9)), **options)
    second = actor.chat(messages=[*asked, first.choices[0].message.to_dict(), *user("Why?")], **options)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 2


def test_a_new_conversation_resumes_after_the_system_prompt(actor):
    system = [{"role": "system", "content": "Mind the rules. " * 9}]
    _, second = (actor.says("").chat(messages=system + user(question * 40)).usage for question in "#@")
    assert second.prompt_tokens - second.prompt_tokens_details.cached_tokens < 40 + 10


def test_prompts_that_share_a_document_resume_from_its_end(reasoner):
    document = [5 + index % 200 for index in range(200)]
    with colibri_jax.load(reasoner, context=512) as model:
        tails = [[250 + number] * length for number, length in enumerate((4, 30, 30, 30))]
        assert [model.generate(document + tail, max_tokens=1).cached_tokens for tail in tails] == [0, 196, 200, 200]


def test_a_turn_in_which_no_tool_may_be_called_keeps_its_prefix_and_calls_none(actor):
    agent = ChatAgent(actor.says("So.\n</think>\n\n" + call_to("Oslo")))
    agent.ask("Will it snow?")
    first = agent.answer()
    agent.report("No.")
    tools = [{"type": "function", "function": FUNCTION}]
    answer = actor.chat(messages=agent.messages, tools=tools, tool_choice="none", max_tokens=40)
    assert answer.usage.prompt_tokens_details.cached_tokens >= first.prompt_tokens
    assert not answer.choices[0].message.tool_calls and "<tool_call>" not in answer.choices[0].message.content
