"""A loaded model, as its users see it."""

import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from colibri_jax.engine.cache import Snapshot
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.generation import Completion, Request, Speaker, generate
from colibri_jax.engine.sampling import Sampling
from colibri_jax.errors import ColibriError, PromptError
from colibri_jax.machine.memory import trim_heap
from colibri_jax.plan import Plan
from colibri_jax.store.extents import aligned_zeros
from colibri_jax.store.progress import Progress
from colibri_jax.text.tokenizer import Tokenizer

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]

MAX_CHARACTERS_PER_TOKEN = 256  # Longer than any token, so a text past this many cannot fit and is not tokenized.
SLICE_CHARACTERS = 4096
TOKENS_PER_CUT = 16  # More than cutting a text adds to its count.


class Stream(Iterator[str]):
    """An answer's text, piece by piece. `completion` is set once it has ended."""

    def __init__(self, start: Callable[[Callable[[], bool]], Generator[str, None, Completion]]) -> None:
        self.completion: Completion | None = None
        self._cancelled = threading.Event()
        self._pieces = start(self._cancelled.is_set)

    def cancel(self) -> None:
        """End the answer within one layer. Safe to call from another thread or a signal handler."""
        self._cancelled.set()

    def __next__(self) -> str:
        try:
            return next(filter(None, self._pieces))
        except StopIteration as end:
            self.completion = self.completion or end.value
            raise StopIteration from None


class Model:
    """Made by `colibri_jax.load`. It answers one request at a time."""

    def __init__(self, speaker: Speaker, progress: Progress) -> None:
        self.plan: Plan = speaker.engine.plan
        self._speaker: Speaker | None = speaker
        self._progress = progress
        self._vocabulary = speaker.engine.store.outline.config.vocabulary
        self._lock = threading.RLock()
        self._requests = 0
        self._finalizer = weakref.finalize(self, speaker.close)

    def generate(self, prompt: Prompt, *, raw: bool = False, **options: Any) -> Completion:
        """Answer a text, a list of chat messages or a list of token ids. `raw` skips the chat template.

        The options are `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`,
        `presence_penalty`, `frequency_penalty`, `seed`, `stop` and `ignore_eos`.
        """
        with self._lock:
            stream = self.stream(prompt, raw=raw, **options)
            for _ in stream:
                pass
        assert stream.completion
        return stream.completion

    def stream(self, prompt: Prompt, *, raw: bool = False, **options: Any) -> Stream:
        """As `generate`, but giving the text as it comes. Starting another request ends this one."""
        sampling, tokens = Sampling.parse(options), self.tokenize(prompt, raw=raw)
        self._check_length(tokens, room=1)
        self._open()
        return Stream(lambda is_cancelled: self._answer(Request(tokens, sampling, self._progress, is_cancelled)))

    def logits(self, token_ids: Sequence[int]) -> jax.Array:
        """The logits after each of these tokens, `[tokens, vocabulary]`. The array is the caller's own."""
        tokens = self._token_ids(token_ids)
        self._check_length(tokens, room=0)
        logits = aligned_zeros(4 * len(tokens) * self._vocabulary).view(np.float32).reshape(len(tokens), -1)
        with self._lock:
            engine, sequence = self._engine, self._open().sequence
            self._requests += 1
            engine.cache.rollback(sequence, Snapshot(0))
            engine.feed(sequence, tokens, logits, lambda done: self._progress("prefill", int(done), len(tokens)))
            engine.rest()
        return jax.device_put(logits, may_alias=True)

    def tokenize(self, prompt: Prompt, *, raw: bool = False) -> list[int]:
        """The token ids that `generate` would give the model for this prompt."""
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)
        if not isinstance(prompt, str) and not is_chat:
            return self._token_ids(prompt)
        if (tokenizer := self._open().tokenizer) is None:
            raise PromptError("This model came without a tokenizer, so it takes token ids only.")
        if isinstance(prompt, str) and not (prompt if raw else prompt.strip()):
            raise PromptError("The prompt is empty. Give the model some text.")
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        texts = [str(message.get("content")) for message in messages if isinstance(message, Mapping)]
        _refuse_far_too_long(texts, tokenizer, self.plan.context)
        if raw and not isinstance(prompt, str):
            raise PromptError("A list of messages needs the chat template. Leave out `raw`, or pass a text.")
        return self._token_ids(tokenizer.encode(str(prompt)) if raw else tokenizer.encode_chat(messages))

    def close(self) -> None:
        """Stop the reading threads and give the memory back."""
        with self._lock:
            self._finalizer()
            self._speaker = None
        trim_heap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, request: Request) -> Generator[str, None, Completion]:
        self._requests = own = self._requests + 1
        pieces = generate(self._open(), request)
        while True:
            with self._lock:
                self._open()
                if self._requests != own:
                    raise ColibriError("This stream was ended by a later request to the same model.")
                try:
                    piece = next(pieces)
                except StopIteration as end:
                    return end.value
            yield piece

    def _open(self) -> Speaker:
        if self._speaker is None:
            raise ColibriError("This model has been closed. Load it again.")
        return self._speaker

    @property
    def _engine(self) -> Engine:
        return self._open().engine

    def _token_ids(self, values: Any) -> list[int]:
        ids = np.asarray(values, dtype=None if hasattr(values, "dtype") else object)
        if not ids.size:
            raise PromptError("The prompt is empty. Give the model at least one token.")
        tokens: list[Any] = ids.tolist() if ids.ndim == 1 else [None]
        if not all(np.issubdtype(type(token), np.integer) and 0 <= token < self._vocabulary for token in tokens):
            raise PromptError(f"Token ids must be a flat list of whole numbers from 0 to {self._vocabulary - 1}.")
        return list(map(int, tokens))

    def _check_length(self, tokens: Sequence[int], room: int) -> None:
        if len(tokens) + room > self.plan.context:
            raise PromptError(
                f"The prompt has {len(tokens)} tokens, but the context is {self.plan.context}"
                f"{', answer included' if room else ''}. Shorten it or raise --context."
            )


def _refuse_far_too_long(texts: Sequence[str], tokenizer: Tokenizer, context: int) -> None:
    """Tokenizing takes hundreds of bytes for each token, so a long text is first counted slice by slice."""
    length = sum(map(len, texts))
    found = f"{length} characters"
    if length <= MAX_CHARACTERS_PER_TOKEN * context:
        if length <= SLICE_CHARACTERS:
            return
        slices = (text[at : at + SLICE_CHARACTERS] for text in texts for at in range(0, len(text), SLICE_CHARACTERS))
        counts = [len(tokenizer.encode(piece)) for piece in slices]
        if sum(counts) <= context + TOKENS_PER_CUT * len(counts):
            return
        found = f"about {sum(counts)} tokens"
    raise PromptError(f"The prompt has {found}, but the context is {context} tokens. Shorten it or raise --context.")
