"""What the requests to an encoder have in common: their limits, and tokenizing many texts beside running answers."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from colibri_jax.generation.decision import effort_of
from colibri_jax.generation.encoders.embedding import Embedding
from colibri_jax.generation.encoders.inputs import Intake
from colibri_jax.generation.encoders.reranking import Reranking
from colibri_jax.plan.footprint import MAX_TEXT_TOKENS, MAX_TEXTS
from colibri_jax.serve.bodies import Parameters
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import OrderBuilder
from colibri_jax.text.tools import Json

BULK_TEXTS, BULK_CHARACTERS = 256, 128 * 1024  # A request with more is tokenized where it holds no other kind up.
WORK_S, REST_S = 0.002, 0.006  # How that thread spends its time while a language model is answering.


@dataclass(frozen=True)
class EncoderOrder:
    """One job, and the JSON object that answers it: `head`, and under `key` a list that is made as it is sent."""

    id: str
    job: Embedding | Reranking
    head: Callable[[], Json]
    key: str
    items: Callable[[], Iterator[Any]]
    kept_bytes: int = 0  # Of the request, for the response.


class EncoderRequest(Parameters, kw_only=True):
    def order(self, builder: OrderBuilder, intake: Intake) -> EncoderOrder | Json:
        raise NotImplementedError


class Tokenizing:
    """Called after each text of one request."""

    def __init__(self, is_answering: Callable[[], bool], check_wanted: Callable[[], None]) -> None:
        self._is_answering, self._check_wanted = is_answering, check_wanted
        self._token_count, self._rested_at = 0, time.monotonic()

    def __call__(self, token_count: int) -> None:
        self._token_count += token_count
        if self._token_count > MAX_TEXT_TOKENS:
            raise ApiError(f"The texts have over {MAX_TEXT_TOKENS} tokens together, the limit. Send fewer at once.")
        self._check_wanted()
        if time.monotonic() - self._rested_at > WORK_S and self._is_answering():
            time.sleep(REST_S)
            self._rested_at = time.monotonic()


def is_bulk(text_count: int, characters: int) -> bool:
    return text_count > BULK_TEXTS or characters > BULK_CHARACTERS


def require_count(texts: Sequence[Any], param: str) -> None:
    if len(texts) > MAX_TEXTS:
        raise ApiError(f"{param} has {len(texts)} texts; the limit is {MAX_TEXTS}. Send fewer at once.", param)


def report(job: Embedding | Reranking) -> Json:
    """The keys that every response adds to its API's. `truncated` has the indices of the texts that were cut."""
    timings = {"queue_s": job.began.at - job.asked_at, **effort_of([job])._asdict()}
    return {"truncated": job.cut_places, "timings": timings}


def usage(job: Embedding | Reranking) -> Json:
    return {"prompt_tokens": job.token_count, "total_tokens": job.token_count}
