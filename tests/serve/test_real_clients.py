"""The official clients and OpenAI's Agents SDK, against a published model that chooses its calls by itself."""

import asyncio

import agents
import openai
import pytest

from tests.serve.conversing import AGENTS, SYSTEM
from tests.serve.running import Server

pytestmark = pytest.mark.real_model

QUESTION, RESULT = "What is the weather in Oslo?", "It is 17 degrees in Oslo, with light rain."


@pytest.fixture(scope="module")
def granite():
    with Server("serve", "granite-3.1-1b", "--context", 2048, "--temperature", 0) as running:
        yield running


def test_each_client_finishes_a_streamed_round_trip(granite):
    for agent in (each(granite) for each in AGENTS):
        agent.ask(QUESTION)
        asked = agent.answer()
        assert [(name, arguments["city"]) for name, arguments in asked.calls] == [("weather", "Oslo")], agent
        agent.report(RESULT)
        told = agent.answer()
        assert ("17" in told.text, told.calls) == (True, []), agent
        assert told.cached_tokens >= asked.prompt_tokens

    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return RESULT

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key="any", max_retries=0) as client:
            model, settings = agents.OpenAIResponsesModel("colibri", client), agents.ModelSettings(max_tokens=200)
            agent = agents.Agent(
                "forecaster", instructions=SYSTEM, tools=[weather], model=model, model_settings=settings
            )
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=3)
            events = [each.data async for each in result.stream_events() if each.type == "raw_response_event"]
        return result.final_output, "".join(each.delta for each in events if each.type == "response.output_text.delta")

    agents.set_tracing_disabled(True)  # It would send its traces to OpenAI.
    final, streamed = asyncio.run(run())
    assert (cities, "17" in final, streamed) == (["Oslo"], True, final)
