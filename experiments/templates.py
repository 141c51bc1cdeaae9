"""Put an agent's conversation through the chat template of every recipe.

    python -m experiments.templates [FOLDER]

FOLDER has a NAME.jinja for each recipe, and may have others. Without it the templates come from the Hub. Each template
must render every request and lose none of the words. The table has its format of calls, and how much of the
conversation is computed more than once, because a later prompt does not begin with the one before. It also
says whether an answer with calls, as the template writes it, is parsed back into the same.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import huggingface_hub
import tokenizers

from colibri_jax.errors import ColibriError
from colibri_jax.store.recipes import Recipe, language_recipes
from colibri_jax.text import harmony
from colibri_jax.text.backend import CHARACTER_OF
from colibri_jax.text.dialects import DIALECTS
from colibri_jax.text.marks import ends_of_turn
from colibri_jax.text.parsing import joined
from colibri_jax.text.prompting.templates import KEEPING_REASONING, template_for_family, with_stable_history
from colibri_jax.text.reply import ReplyParser
from colibri_jax.text.spec import TextSpec
from colibri_jax.text.stream import TextStream
from colibri_jax.text.tokenizer import Tokenizer
from colibri_jax.text.tokens import shared_length
from colibri_jax.text.tools import Json, listed_tools, tool_support, with_tools

PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "The file.", "pattern": "\\b\\w+"},
        "depth": {"type": "integer", "enum": [1, 2, 3], "default": 1},
        "note": {"type": ["string", "null"]},
        "spans": {"type": "array", "items": {"type": "object", "properties": {"to": {"type": "integer"}}}},
    },
    "required": ["path"],
}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Read a file.", "parameters": PARAMETERS}}]
TURNS = 10
ARGUMENTS = [{"depth": 2, "path": 'a "b",\n<c> é'}, {"path": "12", "spans": [{"to": 1}, {"to": 2}]}]
SPECIAL_TOKEN = re.compile(r"""<\|[\w"]+\|?>|<\w+\|>|<｜\w[\w▁]*｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\]<\]\w+\[>\[|\[e~\[""")
ENDS = "</s>", "<end_of_turn>", "<end_of_sentence>", "<SPECIAL_12>", "<|observation|>"


def requests() -> Iterator[list[Json]]:
    """The messages of each request. They have all that agents send and templates dislike."""
    messages: list[Json] = [
        {"role": "system", "content": "SAID-rules. " + "Work with care. " * 50},
        {"role": "system", "content": "SAID-sandbox"},
        {"role": "user", "content": "SAID-folder"},
        {"role": "user", "content": "SAID-task"},
        {"role": "system", "content": "SAID-skills"},
    ]
    for turn in range(TURNS):
        yield list(messages)
        answer: Json = {"role": "assistant", "content": "", "reasoning_content": f"Step {turn} is next."}
        if turn % 4 == 3:
            messages += [answer | {"content": f"SAID-done-{turn}"}, {"role": "system", "content": f"SAID-mode-{turn}"}]
            messages.append({"role": "user", "content": f"SAID-more-{turn}"})
            continue
        ids = [f"toolu_{turn}_{index}_of_any_length" for index in range(1 + turn % 2)]
        functions = [{"name": "read", "arguments": {"path": f"SAID-path-{each}", "depth": 2}} for each in ids]
        calls = [{"id": each, "type": "function", "function": f} for each, f in zip(ids, functions, strict=True)]
        messages.append(answer | {"tool_calls": calls})
        for each in reversed(ids):
            messages.append({"role": "tool", "tool_call_id": each, "content": f"SAID-{each} " + "a line " * 100})
        if turn == 1:
            messages.append({"role": "user", "content": "SAID-interruption"})


def tokenizer_with(template: str) -> Tokenizer:
    """Of single bytes, and of what looks like a special token in the template."""
    vocab = {character: byte for byte, character in CHARACTER_OF.items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = sorted({*SPECIAL_TOKEN.findall(template), *ENDS})
    backend.add_special_tokens(special)
    stop_ids = tuple(backend.get_vocab()[end] for end in ends_of_turn(ENDS, special, add_usual=True))
    return Tokenizer(TextSpec(backend.to_str(), template, {"bos_token": "<s>", "eos_token": "</s>"}, stop_ids))


def written_answer(tokenizer: Tokenizer, calls: list[Json]) -> tuple[list[int], list[int]]:
    """A prompt, and the tokens of an answer with reasoning and these calls, as the template writes it."""
    question: list[Json] = [{"role": "user", "content": "Read."}]
    answer = {"role": "assistant", "content": "", "reasoning_content": "Let me see.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in calls]
    variables = {"tools": listed_tools(tokenizer, TOOLS)}
    prompt, whole = (
        tokenizer.encode_rendered(tokenizer.chat_text(with_tools(tokenizer, turns, TOOLS), variables, thinking="on"))
        for turns in (question, [*question, answer, *results])
    )
    start = shared_length(prompt, whole)
    if start < len(prompt) and tokenizer.spell(whole[start - 1 : start]) == "<":  # The two only begin a tag alike.
        start -= 1
    return whole[:start], list(takewhile(lambda token: token not in tokenizer.stop_ids, whole[start:]))


def reads_back(template: str) -> bool:
    """Whether the reasoning, if the template writes it, and the calls are parsed as they were given, token by token."""
    tokenizer = tokenizer_with(template)
    dialect = tool_support(tokenizer).dialect
    functions = [{"name": "read", "arguments": each} for each in ARGUMENTS[: 2 if dialect.separator else 1]]
    calls = [{"id": f"call{index}", "type": "function", "function": each} for index, each in enumerate(functions)]
    try:
        prompt, answer = written_answer(tokenizer, calls)
    finally:
        tokenizer.close()
    marks = tokenizer.specials_in(" ".join((*dialect.texts, *harmony.MARKS)))
    stream = TextStream(tokenizer, prompt_ids=prompt, spelled=marks.values())
    parser = (
        harmony.ChannelParser()
        if tokenizer.has_channels
        else ReplyParser(dialect, {"read": PARAMETERS}, stream.begins_thinking, marks, tokenizer.thought)
    )
    parts = [part for token in answer for part in parser.push(stream.push(token))]
    parts = joined(parts + parser.push(stream.flush(), is_final=True))
    wanted: list[tuple[str, Any]] = [("reasoning", "Let me see.")] if "Let me see." in tokenizer.spell(answer) else []
    for function in functions:
        wanted += [("call", "read"), ("arguments", function["arguments"])]
    try:
        return wanted == [(kind, json.loads(text) if kind == "arguments" else text) for kind, text in parts]
    except ValueError:
        return False


def prompts(tokenizer: Tokenizer) -> Iterator[str]:
    variables = {**KEEPING_REASONING, "tools": listed_tools(tokenizer, TOOLS)}
    for messages in requests():
        prompt = tokenizer.chat_text(with_tools(tokenizer, messages, TOOLS), variables)
        words = {word.rstrip(".") for word in json.dumps(messages).replace('"', " ").split() if "SAID-" in word}
        if lost := sorted(word for word in {*words, "Read a file."} if word not in prompt):
            raise ColibriError(f"lost {lost[0]}")
        yield prompt


def repeated_share(template: str) -> float:
    """The bytes of earlier prompts that had to be computed again, as a share of the last prompt."""
    tokenizer, last, repeated = tokenizer_with(template), "", 0
    try:
        for prompt in prompts(tokenizer):
            repeated += len(last.encode()) - shared_length(last.encode(), prompt.encode())
            last = prompt
    finally:
        tokenizer.close()
    return repeated / len(last.encode())


def format_name(template: str) -> str:
    support = tool_support(tokenizer := tokenizer_with(template))
    tokenizer.close()
    name = next(name for name, dialect in DIALECTS.items() if dialect == support.dialect)
    return name + (", in place of an unknown one" if support.is_unknown else "" if support.lists_tools else ", taught")


def published(recipe: Recipe) -> str | None:
    """The Hub has a GGUF's template among its facts about the repository."""
    info: Any = huggingface_hub.model_info(recipe.source.partition(":")[0])
    config = info.config or {}
    in_config = config.get("chat_template_jinja") or config.get("tokenizer_config", {}).get("chat_template")
    return (info.gguf or {}).get("chat_template") or in_config


def templates(folder: Path | None) -> Iterator[tuple[str, str | None]]:
    files = {path.stem: path for path in sorted(folder.glob("*.jinja"))} if folder else {}
    for name, recipe in language_recipes().items():
        own = files.pop(name).read_text(encoding="utf-8") if name in files else None
        yield name, own or template_for_family(recipe.family) or (None if folder else published(recipe))
    yield from ((name, path.read_text(encoding="utf-8")) for name, path in files.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    failures = 0
    print("| template | calls | computed again | with `stable_history` | reads back |\n| --- | --- | --- | --- | --- |")
    for name, template in templates(parser.parse_args().folder):
        try:
            if not template:
                raise ColibriError("no template")
            shares = repeated_share(template), repeated_share(with_stable_history(template))
            verdict = "yes" if reads_back(template) else "NO"
            print(f"| {name} | {format_name(template)} | {shares[0]:.0%} | {shares[1]:.0%} | {verdict} |")
        except ColibriError as error:
            failures += 1
            print(f"| {name} | FAILED: {error} | | | |")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
