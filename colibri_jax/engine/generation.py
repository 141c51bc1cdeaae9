"""One request, from its prompt's tokens to its last one."""

import dataclasses
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from colibri_jax.engine.cache import Held, Snapshot
from colibri_jax.engine.engine import CancelledError, Engine
from colibri_jax.engine.sampling import Sampler, Sampling
from colibri_jax.machine.memory import peak_rss_bytes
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
    peak_rss_bytes: int
    load_s: float
    backend: str

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    options: Sampling
    progress: Progress
    is_cancelled: Callable[[], bool]


def generate(
    engine: Engine, tokenizer: Tokenizer | None, sequence: Held, request: Request, load_s: float
) -> Generator[str, None, Completion]:
    """Yields the text that each token makes certain, which may be none."""
    prompt, options, tiers = request.prompt, request.options, engine.tiers
    started, read_before, at_start = time.perf_counter(), tiers.reads.read_bytes, dataclasses.replace(tiers.traffic)
    cached = _keep_prefix(engine, sequence, prompt)
    # The last token of the answer is never fed back, but it must have a place in the context.
    most = min(options.max_tokens or engine.plan.context, engine.plan.context - len(prompt))
    stop_ids = tokenizer.stop_ids if tokenizer and not options.ignore_eos else frozenset()
    sampler, text = Sampler(options, prompt), tokenizer and TextStream(tokenizer, options.stop, prompt)
    logits = np.empty((1, engine.store.outline.config.vocabulary), np.float32)
    tokens: list[int] = []
    logprobs, pieces, times, at_first, reason = [], [], [], None, "length"

    def report(done: float) -> None:
        if request.is_cancelled():
            raise CancelledError
        if not tokens:
            request.progress("prefill", int(done), len(prompt) - cached)

    try:
        while reason == "length" and len(tokens) < most:
            engine.feed(sequence, tokens[-1:] or prompt[cached:], logits, report)
            token, logprob = sampler.pick(logits[0])
            tokens.append(token)
            logprobs.append(logprob)
            times.append(time.perf_counter())
            at_first = at_first or dataclasses.replace(tiers.traffic)
            pieces.append(text.push(token) if text and token not in stop_ids else "")
            if token in stop_ids or (text and text.stopped):
                reason = "stop"
            yield pieces[-1]
    except CancelledError:
        reason = "cancelled"
    engine.rest()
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
        peak_rss_bytes=peak_rss_bytes(),
        load_s=load_s,
        backend=engine.backend,
    )


def _keep_prefix(engine: Engine, sequence: Held, prompt: Sequence[int]) -> int:
    """Roll the sequence back to what it shares with the prompt, short of the last token, whose logits are needed."""
    shared = 0
    # Plain JAX rounds by shape, so there a kept prefix would make an answer depend on the request before it.
    if engine.settings.prefix_reuse and engine.settings.kernels != "jax" and not engine.cache.is_recurrent:
        most = min(len(sequence.tokens), len(prompt) - 1)
        shared = next((index for index in range(most) if sequence.tokens[index] != prompt[index]), most)
    engine.cache.rollback(sequence, Snapshot(shared))
    return shared
