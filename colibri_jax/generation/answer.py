"""One answer, from its prompt's tokens to its last one."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from colibri_jax.engine.engine import Engine
from colibri_jax.engine.feeds import Indices, Logits, Readout
from colibri_jax.errors import SettingsError
from colibri_jax.generation.jobs import Counters, Job
from colibri_jax.generation.likelihood import Likelihood, Top, likeliest, require_finite
from colibri_jax.generation.prompts import Prompts
from colibri_jax.generation.sampling import Constraint, Sampler, Sampling
from colibri_jax.machine.memory import peak_rss_bytes
from colibri_jax.notation.tables import data_frame
from colibri_jax.text.marks import THINK_TAGS
from colibri_jax.text.reply import split_reasoning
from colibri_jax.text.stream import Start, TextStream

MAX_TOP = 20  # Of the likeliest tokens at each place.


@dataclass(frozen=True)
class Candidate:
    """One of the likeliest tokens at a place of an answer."""

    id: int
    text: str  # With U+FFFD for a part of a character. Empty if the model has no tokenizer.
    logprob: float


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any] | str  # As they were written, if they are no JSON object: garbled, or cut short.


@dataclass(frozen=True)
class Completion:
    """An answer and what it took. A rate is None when there was nothing to time.

    In a batch, the bytes are those of all its passes, which the other answers in it share.
    """

    text: str
    token_ids: list[int]  # With the end-of-sequence token, if one ended the answer.
    logprobs: list[float]
    finish_reason: str  # "stop", "length", "tool_calls" or "cancelled"
    prompt_tokens: int
    cached_tokens: int  # Of the prompt, kept from earlier requests.
    ttft_s: float | None
    prefill_tok_s: float | None
    decode_tok_s: float | None
    disk_read_bytes: int
    hit_rate: float  # The share of the weight bytes used that were in memory, and not read for that use.
    decode_used_bytes: int  # These two count from the first token on.
    decode_missed_bytes: int
    guessed_tokens: int  # The draft tokens that speculation offered, and those of them that were right.
    accepted_tokens: int
    peak_rss_bytes: int
    load_s: float
    backend: str
    token_times_s: list[float] = field(default_factory=list)  # From the request's start to each token.
    altered: bool = False  # Whether `Model.intervene` changed the model for it.
    dropped_messages: int = 0  # The oldest of the conversation, which `overflow = window` left out.
    prefer_cached: float = 0.0  # That setting. Above zero, the routers were swayed by what was in memory.
    reasoning: str = ""  # These two are `text` in its parts, without the marks around the first.
    content: str = ""
    top_logprobs: list[list[Candidate]] = field(default_factory=list)  # If asked for: for each token, best first.
    tool_calls: list[ToolCall] = field(default_factory=list)  # They are in `text`, and not in `content`.

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next message of its conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: each for key, each in optional.items() if each}

    def to_pandas(self) -> Any:
        """A row for each token. With `top_logprobs`, a row for each of its candidates."""
        rows: list[dict[str, Any]] = []
        for place, (token_id, logprob) in enumerate(zip(self.token_ids, self.logprobs, strict=True)):
            token = {"position": self.prompt_tokens + place, "token_id": token_id, "logprob": logprob}
            candidates = [
                {"rank": rank, "candidate_id": each.id, "candidate": each.text, "candidate_logprob": each.logprob}
                for rank, each in enumerate(self.top_logprobs[place] if self.top_logprobs else ())
            ]
            rows += [token | candidate for candidate in candidates] or [token]
        return data_frame(rows)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


class Token(NamedTuple):
    id: int
    logprob: float
    text: str  # What it made certain, which may be nothing.
    at: float
    top: Top | None


@dataclass(frozen=True)
class Extras:
    """What a request may ask for besides sampling."""

    top: int = 0  # How many of the likeliest tokens to keep at each place.
    scores_prompt: bool = False
    constraint: Constraint | None = None
    spelled: frozenset[int] = frozenset()  # Special tokens that are to appear in the text.
    end_ids: frozenset[int] = frozenset()  # Tokens that end the answer, besides the model's own.
    start: Start = Start()


class Answer(Job):
    """`picked` only grows, so another thread may follow it. `rest` is the text that the end made certain."""

    def __init__(
        self, prompts: Prompts, prompt: Sequence[int], options: Sampling, extras: Extras | None = None
    ) -> None:
        super().__init__(prompt)
        if outside := [token for token in options.logit_bias or () if token >= prompts.vocabulary]:
            raise SettingsError(f"logit_bias names token {outside[0]}; the tokens are 0 to {prompts.vocabulary - 1}.")
        tokenizer, extras = prompts.tokenizer, extras or Extras()
        self.picked: list[Token] = []
        self.before_token: Callable[[], None] = lambda: None  # What it raises ends the answer.
        self.rest, self.finish_reason, self.dropped_messages = "", "cancelled", 0
        self.prompt_scores = Likelihood(prompt[1:], extras.top) if extras.scores_prompt else None
        if extras.scores_prompt:  # It needs the logits after every token.
            self.reusable = 0
        # The last token of the answer is never fed back, but it must have a place in the context.
        wanted = prompts.context if options.max_tokens is None else options.max_tokens
        self._end = min(len(prompt) + wanted, prompts.context)
        self._context_binds = len(prompt) + wanted > prompts.context
        self._stop_ids = tokenizer.stop_ids | extras.end_ids if tokenizer and not options.ignore_eos else frozenset()
        self._text = tokenizer and TextStream(tokenizer, options.stop, prompt, extras.spelled, extras.start)
        self._thought = tokenizer.thought if tokenizer else THINK_TAGS
        self._sampler, self._top = Sampler(options, prompt, extras.constraint), extras.top
        self._constraint = extras.constraint
        self._logits = np.empty((0, prompts.vocabulary), np.float32)
        self._drafts: list[int] = []  # They are also at the end of `tokens`.
        self._drafted = self._accepted = 0
        self._first: Counters | None = None

    @property
    def room(self) -> int:
        """How many more tokens it may have."""
        return self._end - len(self.prompt) - len(self.picked)

    @property
    def stop_string(self) -> str | None:
        return self._text.stopped_by if self._text else None

    @property
    def has_filled_context(self) -> bool:
        """Whether it ended for that reason, before it had the tokens that it was allowed."""
        return self.finish_reason == "length" and self._context_binds

    def is_end(self, token: Token) -> bool:
        """Whether this is an end token, which is no part of the text."""
        return token.id in self._stop_ids

    def shorten(self, most_tokens: int) -> None:
        self._end = min(self._end, len(self.prompt) + most_tokens)

    def set_drafts(self, tokens: list[int]) -> None:
        """Have the next pass check these draft tokens, in place of any that an abandoned pass left."""
        self.tokens[len(self.tokens) - len(self._drafts) :] = tokens
        self._drafts = tokens

    def is_ready(self, wait_s: float) -> bool:
        return self._constraint is None or self._constraint.is_ready(wait_s)

    def readout(self, start: int, stop: int) -> Readout:
        last = len(self.tokens) - len(self._drafts) - 1  # The first whose logits give a new token.
        if stop > last and len(self._logits) != 1 + len(self._drafts):
            self._logits = np.empty((1 + len(self._drafts), self._logits.shape[1]), np.float32)
        if not self.prompt_scores or self.is_decoding:
            places = np.arange(max(start, last), stop)
            return Readout.into(self._logits, places - start)
        places, scores = np.arange(start, stop), self.prompt_scores
        scores.reset(places[places < last])

        def take(places: Indices, first: int, logits: Logits) -> None:
            scored = np.count_nonzero(places < last)
            self._logits[: len(places) - scored, first : first + logits.shape[1]] = logits[scored:]
            scores.take(places[:scored], first, logits[:scored])

        return Readout(places - start, places, take)

    def advance(self, now: Counters) -> int | None:
        """A pass gives one token, and one more for each of its draft tokens that was right."""
        if self.prompt_scores and not self.is_decoding:
            require_finite(self.prompt_scores.logprobs)
        drafts = self._drafts
        self.is_decoding, self._first = True, self._first or now
        self._drafted += len(drafts)
        self.set_drafts([])
        for logits, draft in zip(self._logits[: self.room], [*drafts, None], strict=False):
            token = self._pick(logits, now.at)
            if token == draft:
                self._accepted += 1
            if token in self._stop_ids or self.stop_string:
                self.finish_reason = "stop"
                return None
            if token != draft:
                break
        if not self.room:
            self.finish_reason = "length"
            return None
        self.notify()
        return len(self.tokens) - 1

    def end(self, now: Counters) -> None:
        self.rest = self._text.flush() if self._text else ""
        if self.stop_string and self.finish_reason == "length":  # It was in what the stream had held back.
            self.finish_reason = "stop"
        self._logits = self._logits[:0].copy()  # Frees them, since an answer may be kept for long.
        if self._constraint:
            self._constraint.close()
        super().end(now)

    def completion(self, engine: Engine, load_s: float) -> Completion:
        """Once it has ended."""
        began, first, ended = self.began, self._first or self.ended, self.ended
        times = [token.at - self.asked_at for token in self.picked]
        text = "".join(token.text for token in self.picked) + self.rest
        reasoning, content = split_reasoning(text, self._thought, bool(self._text and self._text.begins_thinking))
        return Completion(
            text=text,
            token_ids=[token.id for token in self.picked],
            logprobs=[token.logprob for token in self.picked],
            finish_reason=self.finish_reason,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            ttft_s=times[0] if times else None,
            prefill_tok_s=(len(self.prompt) - self.cached_tokens) / (first.at - began.at) if self._first else None,
            decode_tok_s=(len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None,
            disk_read_bytes=ended.read_bytes - began.read_bytes,
            hit_rate=ended.hit_rate_since(began),
            decode_used_bytes=ended.used_bytes - first.used_bytes,
            decode_missed_bytes=ended.missed_bytes - first.missed_bytes,
            guessed_tokens=self._drafted,
            accepted_tokens=self._accepted,
            peak_rss_bytes=peak_rss_bytes(),
            load_s=load_s,
            backend=engine.backend_name,
            token_times_s=times,
            altered=engine.is_altered,
            dropped_messages=self.dropped_messages,
            prefer_cached=engine.settings.prefer_cached,
            reasoning=reasoning,
            content=content,
        )

    def _pick(self, logits: Logits, at: float) -> int:
        self.before_token()
        token, logprob = self._sampler.pick(logits)
        best = likeliest(logits, self._top) if self._top else None
        top = None if best is None else Top(best, logits[best].astype(np.float64) - float(logits[token]) + logprob)
        text = self._text.push(token) if self._text and token not in self._stop_ids else ""
        self.tokens.append(token)
        self.picked.append(Token(token, logprob, text, at, top))
        return token
