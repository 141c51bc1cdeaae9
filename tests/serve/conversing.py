"""One agent's conversation, as the official client of each API holds it. Every answer is streamed."""

import json
from typing import NamedTuple

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The city's name."}, "days": {"type": "integer"}},
    "required": ["city"],
}
FUNCTION = {"name": "weather", "description": "Get the weather in a city.", "parameters": PARAMETERS}
SYSTEM = "You are a helpful assistant."
MOST_TOKENS = 200


def tagged_call(name, **arguments):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def call_to(city):
    return tagged_call("weather", city=city)


def written(name, **arguments):
    """A whole answer, after a prompt that has opened the reasoning."""
    return "</think>" + tagged_call(name, **arguments)


class Turn(NamedTuple):
    reasoning: str
    text: str
    calls: list  # Each a name and arguments.
    prompt_tokens: int
    cached_tokens: int
    written_tokens: int


class ChatAgent:
    def __init__(self, server, system=SYSTEM):
        self.server, self.messages, self.ids = server, [{"role": "system", "content": system}], []

    def ask(self, text):
        self.messages.append({"role": "user", "content": text})

    def report(self, text):
        self.messages += [{"role": "tool", "tool_call_id": each, "content": text} for each in self.ids]

    def answer(self):
        with self.server.openai.chat.completions.stream(
            model="colibri",
            messages=self.messages,
            tools=[{"type": "function", "function": FUNCTION}],
            max_tokens=MOST_TOKENS,
            stream_options={"include_usage": True},
        ) as stream:
            final = stream.get_final_completion()
        message, usage = final.choices[0].message, final.usage
        reasoning, calls = getattr(message, "reasoning_content", ""), message.tool_calls or []
        self.messages.append(message.model_dump(exclude={"reasoning_content"}) | {"reasoning": reasoning})
        self.ids = [call.id for call in calls]
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
        return Turn(reasoning, message.content or "", calls, *counts)


class ResponsesAgent:
    """It sends its whole history, as Codex does."""

    is_stored = False

    def __init__(self, server, system=SYSTEM):
        self.server, self.system, self.items, self.ids, self.previous = server, system, [], [], None

    def ask(self, text):
        self.items.append({"role": "user", "content": [{"type": "input_text", "text": text}]})

    def report(self, text):
        self.items += [{"type": "function_call_output", "call_id": each, "output": text} for each in self.ids]

    def answer(self):
        with self.server.openai.responses.stream(
            model="colibri",
            instructions=self.system,
            input=self.items,
            tools=[{"type": "function", **FUNCTION}],
            max_output_tokens=MOST_TOKENS,
            store=self.is_stored,
            previous_response_id=self.previous,
        ) as stream:
            response = stream.get_final_response()
        if self.is_stored:
            self.items, self.previous = [], response.id
        else:
            self.items += [item.model_dump(exclude_none=True) for item in response.output]
        calls, usage = [item for item in response.output if item.type == "function_call"], response.usage
        self.ids = [call.call_id for call in calls]
        reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
        counts = usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
        return Turn(
            reasoning, response.output_text, [(each.name, json.loads(each.arguments)) for each in calls], *counts
        )


class StoredResponsesAgent(ResponsesAgent):
    is_stored = True


class MessagesAgent:
    """Its system prompt begins as Claude Code's does."""

    def __init__(self, server, system=SYSTEM):
        self.server, self.system, self.messages, self.ids = server, system, [], []

    def ask(self, text):
        self.messages.append({"role": "user", "content": text})

    def report(self, text):
        self.ask([{"type": "tool_result", "tool_use_id": each, "content": text} for each in self.ids])

    def answer(self):
        header = f"x-anthropic-billing-header: cc_version=2.1.{len(self.messages)}; cch={len(self.messages)};"
        with self.server.anthropic.messages.stream(
            model="colibri",
            system=[{"type": "text", "text": text} for text in (header, self.system)],
            messages=self.messages,
            tools=[{"name": "weather", "description": FUNCTION["description"], "input_schema": PARAMETERS}],
            max_tokens=MOST_TOKENS,
            extra_body={"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
        ) as stream:
            message = stream.get_final_message()
        blocks, usage = [block.model_dump(exclude_none=True) for block in message.content], message.usage
        self.messages.append({"role": "assistant", "content": blocks})
        self.ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
        reasoning, text = ("".join(block.get(key, "") for block in blocks) for key in ("thinking", "text"))
        calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        cached = usage.cache_read_input_tokens
        return Turn(reasoning, text, calls, usage.input_tokens + cached, cached, usage.output_tokens)


class OllamaAgent:
    def __init__(self, server, system=SYSTEM):
        self.server, self.messages, self.names = server, [{"role": "system", "content": system}], []

    def ask(self, text):
        self.messages.append({"role": "user", "content": text})

    def report(self, text):
        self.messages += [{"role": "tool", "tool_name": name, "content": text} for name in self.names]

    def answer(self):
        """The API has no count of cached tokens, so that is taken from the metrics."""
        before, tools = self.server.metric("tokens_total", kind="cached"), [{"type": "function", "function": FUNCTION}]
        options = {"num_predict": MOST_TOKENS}
        chunks = list(self.server.ollama.chat("colibri", self.messages, tools=tools, options=options, stream=True))
        reasoning, text = ("".join(chunk.message.get(key) or "" for chunk in chunks) for key in ("thinking", "content"))
        calls = [call for chunk in chunks for call in chunk.message.tool_calls or ()]
        self.messages.append({"role": "assistant", "content": text, "thinking": reasoning, "tool_calls": calls})
        self.names, last = [call.function.name for call in calls], chunks[-1]
        cached = int(self.server.metric("tokens_total", kind="cached") - before)
        calls = [(call.function.name, dict(call.function.arguments)) for call in calls]
        return Turn(reasoning, text, calls, last.prompt_eval_count, cached, last.eval_count)


AGENTS = [ChatAgent, ResponsesAgent, StoredResponsesAgent, MessagesAgent, OllamaAgent]
