"""From the arguments of `Model.generate` to an answer, and from that to its `Completion`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from colibri_jax.api.chats.answers import chat_answers
from colibri_jax.api.chats.chat import Chat, new_call_id, parsed_arguments
from colibri_jax.api.chats.for_model import ChatForModel
from colibri_jax.api.chats.pictures import with_pictures
from colibri_jax.api.options import Options
from colibri_jax.api.runtime import Runtime
from colibri_jax.api.tokenizer import Tokenizer
from colibri_jax.errors import PromptError
from colibri_jax.generation.answer import Answer, Candidate, Completion, Extras, ToolCall
from colibri_jax.generation.likelihood import Top
from colibri_jax.generation.prompts import Framing, Prompt, Prompts, is_chat
from colibri_jax.text.parsing import Parser, Part, joined
from colibri_jax.text.tools import tool_support

if TYPE_CHECKING:
    from colibri_jax.generation.grammars.grammar import Matcher


@dataclass(frozen=True)
class Request:
    answer: Answer
    parser: Parser | None
    matcher: "Matcher | None"

    def check_grammar(self) -> None:
        """Raises if it cannot be enforced."""
        if self.matcher and (trial := self.matcher.check()):
            trial.result()

    def completion(self, runtime: Runtime) -> Completion:
        """Once, when the answer has ended."""
        tops = [_candidates(runtime.prompts, token.top) for token in self.answer.picked if token.top]
        plain = replace(runtime.completion(self.answer), top_logprobs=tops)
        if not self.parser:
            return plain
        parts = joined(self.parser.push(plain.text, is_final=True, is_cut=plain.finish_reason != "stop"))
        calls = _calls(parts)
        return replace(
            plain,
            reasoning="".join(part.text for part in parts if part.kind == "reasoning"),
            content="".join(part.text for part in parts if part.kind == "text"),
            tool_calls=calls,
            finish_reason="tool_calls" if calls and plain.finish_reason == "stop" else plain.finish_reason,
        )


def requests_for(runtime: Runtime, prompts: Iterable[Prompt], raw: bool, values: Mapping[str, Any]) -> list[Request]:
    options = Options.parse(values, runtime.prompts.recommended_sampling)
    runtime.warn_of_unmet(options)
    return [_request(runtime, with_pictures(prompt, options.images, raw), raw, options) for prompt in prompts]


def prompt_tokens(runtime: Runtime, prompt: Prompt, raw: bool, values: Mapping[str, Any]) -> list[int]:
    options = Options.parse(values)
    prompt = with_pictures(prompt, options.images, raw)
    if chat := _chat(runtime.prompts, prompt, raw, options):
        own = ChatForModel(chat, runtime, {}, runtime.constraints.can_hold(options))
        return runtime.prompts.encode_chat(own.messages, own.framing)
    return runtime.prompts.tokenize(prompt, raw, Framing(thinking=options.thinking))


def question_tokens(runtime: Runtime, prompt: Prompt, raw: bool, room: int) -> list[int]:
    """The prompt of a decision, with past tool calls written as for an answer."""
    prompt = with_pictures(prompt, (), raw)
    if chat := _chat(runtime.prompts, prompt, raw, Options.parse({})):
        own = ChatForModel(chat, runtime, {})
        return runtime.prompts.for_answer(own.messages, raw, room, own.framing)[0]
    return runtime.prompts.for_answer(prompt, raw, room)[0]


def _request(runtime: Runtime, prompt: Prompt, raw: bool, options: Options) -> Request:
    if chat := _chat(runtime.prompts, prompt, raw, options):
        made = chat_answers(runtime, chat, options, {}, top=options.top_logprobs)
        request, dropped = Request(made.answers[0], made.parsers[0], made.matcher), made.dropped_messages
    else:
        framing = Framing(thinking=options.thinking)
        tokens, dropped = runtime.prompts.for_answer(prompt, raw, options.max_tokens, framing)
        (matcher,) = runtime.constraints.for_text(options.schema, options, 1)
        extras = Extras(options.top_logprobs, constraint=matcher)
        request = Request(Answer(runtime.prompts, tokens, options, extras), None, matcher)
    request.answer.dropped_messages = dropped
    return request


def _chat(prompts: Prompts, prompt: Prompt, raw: bool, options: Options) -> Chat | None:
    """None if the prompt is to be taken as it is."""
    if raw or not (isinstance(prompt, str) or is_chat(prompt)):
        if options.needs_template:
            raise PromptError(
                "tools, tool_choice and chat_template_kwargs need the chat template, which a raw prompt and token ids "
                "skip. Pass a text or messages, without `raw`."
            )
        return None
    if not (options.shapes_chat or _needs_calls_mended(prompts, prompt)):
        return None
    if isinstance(prompt, str) and not prompt.strip():
        raise PromptError("The prompt is empty. Give the model some text.")
    return options.chat([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)


def _needs_calls_mended(prompts: Prompts, prompt: Prompt) -> bool:
    """Whether it has calls in OpenAI's shape that the template would drop, or that come without a content."""
    for message in () if isinstance(prompt, str) else prompt:
        match message:
            case {"tool_calls": [{"function": {"name": str()}}, *_], **rest}:
                if rest.get("content") is None or not tool_support(prompts.text_tokenizer).writes_calls:
                    return True
    return False


def _candidates(prompts: Prompts, top: Top) -> list[Candidate]:
    ids = top.ids.tolist()
    texts = Tokenizer(prompts).pieces(ids) if prompts.tokenizer else [""] * len(ids)
    return list(map(Candidate, ids, texts, top.logprobs.tolist()))


def _calls(parts: Sequence[Part]) -> list[ToolCall]:
    calls = []
    for part, following in zip(parts, [*parts[1:], None], strict=False):
        if part.kind == "call":
            written = following.text if following and following.kind == "arguments" else ""
            arguments = parsed_arguments(written) if written else None
            calls.append(ToolCall(new_call_id(), part.text, written if arguments is None else arguments))
    return calls
