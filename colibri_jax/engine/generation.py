"""One request, from its prompt's tokens to its last one."""

import dataclasses
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from colibri_jax.engine.cache import Held, Snapshot
from colibri_jax.engine.engine import CancelledError, Engine
from colibri_jax.engine.feeds import Feed
from colibri_jax.engine.sampling import Sampler, Sampling
from colibri_jax.engine.speculation import Speculator
from colibri_jax.machine.memory import peak_rss_bytes
from colibri_jax.plan.footprint import MOST_GUESSES
from colibri_jax.store.progress import Progress
from colibri_jax.text.stream import TextStream
from colibri_jax.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Completion:
    """An answer and what it took. A rate is None when there was nothing to time."""

    text: str
    token_ids: list[int]  # With the end-of-sequence token, if one ended the answer.
    logprobs: list[float]
    finish_reason: str  # "stop", "length" or "cancelled"
    prompt_tokens: int
    cached_tokens: int  # Of the prompt, kept from the request before.
    ttft_s: float | None
    prefill_tok_s: float | None
    decode_tok_s: float | None
    disk_read_bytes: int
    hit_rate: float  # The share of the weight bytes used that were in memory, and not read for that use.
    decode_used_bytes: int  # These two count from the first token on.
    decode_missed_bytes: int
    guessed_tokens: int  # Those that speculation offered, and those of them that were right.
    accepted_tokens: int
    peak_rss_bytes: int
    load_s: float
    backend: str
    token_times_s: list[float] = field(default_factory=list)  # From the request's start to each token.
    altered: bool = False  # Whether `Model.intervene` changed the model for it.

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    options: Sampling
    progress: Progress
    is_cancelled: Callable[[], bool]


@dataclass(frozen=True)
class Speaker:
    """What a model keeps from one request to the next."""

    engine: Engine
    sequence: Held
    tokenizer: Tokenizer | None
    speculator: Speculator | None
    load_s: float

    def close(self) -> None:
        self.engine.close()
        if self.speculator and self.speculator.draft:
            self.speculator.draft.engine.close()


@dataclass
class _Guesses:
    made: int = 0
    accepted: int = 0


def generate(speaker: Speaker, request: Request) -> Generator[str, None, Completion]:
    """Yields the text that each token makes certain, which may be none."""
    engine, tokenizer, prompt, options = speaker.engine, speaker.tokenizer, request.prompt, request.options
    tiers, started = engine.tiers, time.perf_counter()
    read_before, at_start = tiers.reads.read_bytes, dataclasses.replace(tiers.traffic)
    engine.begin_request()
    # The prompt's last token is always computed, for its logits.
    cached = engine.keep(speaker.sequence, prompt[:-1] if engine.settings.prefix_reuse and engine.can_resume else [])
    stop_ids = tokenizer.stop_ids if tokenizer and not options.ignore_eos else frozenset()
    text, guesses = tokenizer and TextStream(tokenizer, options.stop, prompt), _Guesses()
    tokens, logprobs, pieces, times, at_first, reason = [], [], [], [], None, "length"
    try:
        for token, logprob in _pick_tokens(speaker, request, guesses):
            tokens.append(token)
            logprobs.append(logprob)
            times.append(time.perf_counter())
            at_first = at_first or dataclasses.replace(tiers.traffic)
            pieces.append(text.push(token) if text and token not in stop_ids else "")
            yield pieces[-1]
            if token in stop_ids or (text and text.stopped):
                reason = "stop"
                break
    except CancelledError:
        reason = "cancelled"
    engine.end_request()
    pieces.append(text.flush() if text else "")
    yield pieces[-1]

    traffic, at_first = tiers.traffic, at_first or tiers.traffic
    return Completion(
        text="".join(pieces),
        token_ids=tokens,
        logprobs=logprobs,
        finish_reason=reason,
        prompt_tokens=len(prompt),
        cached_tokens=cached,
        ttft_s=times[0] - started if times else None,
        prefill_tok_s=(len(prompt) - cached) / (times[0] - started) if times else None,
        decode_tok_s=(len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None,
        disk_read_bytes=tiers.reads.read_bytes - read_before,
        hit_rate=1 - (traffic.missed_bytes - at_start.missed_bytes) / max(traffic.used_bytes - at_start.used_bytes, 1),
        decode_used_bytes=traffic.used_bytes - at_first.used_bytes,
        decode_missed_bytes=traffic.missed_bytes - at_first.missed_bytes,
        guessed_tokens=guesses.made,
        accepted_tokens=guesses.accepted,
        peak_rss_bytes=peak_rss_bytes(),
        load_s=speaker.load_s,
        backend=engine.backend,
        token_times_s=[at - started for at in times],
        altered=engine.is_altered,
    )


def _pick_tokens(speaker: Speaker, request: Request, guesses: _Guesses) -> Iterator[tuple[int, float]]:
    """Each pass gives one token, and one more for each right guess that it took along."""
    engine, sequence, speculator, prompt = speaker.engine, speaker.sequence, speaker.speculator, request.prompt
    # The last token of the answer is never fed back, but it must have a place in the context.
    end = min(len(prompt) + (request.options.max_tokens or engine.plan.context), engine.plan.context)
    known, cached, sampler = list(prompt), len(sequence.tokens), Sampler(request.options, prompt)
    most = min(MOST_GUESSES, engine.plan.chunk_tokens - 1) if speculator else 0
    logits = np.empty((1 + most, engine.store.outline.config.vocabulary), np.float32)

    def report(done: float) -> None:
        if request.is_cancelled():
            raise CancelledError
        if len(known) == len(prompt):
            request.progress("prefill", int(done), len(prompt) - cached)

    while len(known) < end:
        guesser = speculator if len(known) > len(prompt) else None
        guessed = guesser.propose(known, min(most, end - len(known) - 1), report) if guesser else []
        started, before = time.perf_counter(), len(known)
        engine.feed([Feed(sequence, known[len(sequence.tokens) :] + guessed, logits[: 1 + len(guessed)])], report)
        engine.begin_decoding()
        pass_s = time.perf_counter() - started
        guesses.made += len(guessed)
        for row, guess in zip(logits, [*guessed, None], strict=False):
            token, logprob = sampler.pick(row)
            known.append(token)
            guesses.accepted += token == guess
            yield token, logprob
            if token != guess:
                break
        if guessed:
            engine.cache.rollback(sequence, Snapshot(len(known) - 1))
        if guesser:
            guesser.learn(known[before:], pass_s)
