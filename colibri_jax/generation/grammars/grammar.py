"""Hold an answer to a JSON schema, or to calls of tools.

What a schema costs cannot be told from its text, so llguidance runs in two worker processes, within limits. One tries
each new grammar, with a vocabulary of single bytes. The other computes the masks of the answers that run, which so
never wait for a grammar that is going to be refused. They do wait while it compiles one that has passed, which it does
once for each request.
"""

import itertools
import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import MachineError, PromptError
from colibri_jax.generation.grammars.lark import Form, lark_of
from colibri_jax.generation.grammars.loosening import loosenings
from colibri_jax.generation.grammars.matcher_worker import Matchers, Vocabulary
from colibri_jax.machine.worker import OverrunError, Worker
from colibri_jax.machine.worker_child import Limits
from colibri_jax.plan.footprint import GRAMMAR_CHECK_BYTES, GRAMMAR_MASKS_BYTES
from colibri_jax.store.files import checksum
from colibri_jax.text.tokenizer import Tokenizer

CHECK_LIMITS = Limits(2.0, GRAMMAR_CHECK_BYTES)
MASK_LIMITS = Limits(3.0, GRAMMAR_MASKS_BYTES)  # The time is for one mask, and the first includes compiling.
TOOLS_ALONE_S = 1.0  # For finding the tools that made a grammar fail.
REMEMBERED_GRAMMARS = 2048  # That passed their check. An agent sends the same tools in each request.

_SERVICE = f"{Matchers.__module__}:{Matchers.__name__}"


@dataclass
class _Start:
    """What the choices of one request share: a matcher that has had no token yet, and its mask."""

    form: Form
    lark: str  # Its check may put a looser one here, and must if this is empty.
    key: int
    # Of the choices that may yet need a copy of the matcher. Once there is a `mask`, the masking thread owns it.
    waiting_keys: set[int] = field(default_factory=set)
    mask: "futures.Future[bytes] | None" = None


class Grammars:
    """Any thread may use it. Each worker has a thread here that waits for it, and starts when it is first needed."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        on_loosening: Callable[[Form, Form, PromptError], None] = lambda *_: None,
    ) -> None:
        """`on_loosening` is told of a form that failed, the one that is used in its place, and the cause."""
        self._tokenizer, self.vocabulary, self._on_loosening = tokenizer, vocabulary, on_loosening
        whole = _vocabulary(tokenizer, vocabulary)
        self._single_bytes = {data[0] for data in whole.tokens if len(data) == 1}
        self._checker = Worker(_SERVICE, pickle.dumps(_bytes_only(whole)))
        self._masker = Worker(_SERVICE, pickle.dumps(whole), answer=self._encode)
        self._checking = futures.ThreadPoolExecutor(1, "colibri-check")
        self._masking = futures.ThreadPoolExecutor(1, "colibri-mask")
        self._passed: deque[str] = deque(maxlen=REMEMBERED_GRAMMARS)
        self._keys = itertools.count()
        self._opened: set[int] = set()  # The masking thread's.
        self._compiling: list[futures.Future[bytes]] = []  # The latest first mask, if there has been one.
        self._is_closed = False

    def matcher(self, form: Form) -> "Matcher":
        try:
            lark = lark_of(form, self._tokenizer)
        except PromptError:
            if not form.tools:
                raise
            lark = ""
        return Matcher(self, _Start(form, lark, self.new_key()))

    def close(self) -> None:
        """End the workers. What is under way or queued fails at once."""
        self._is_closed = True
        self._checker.close()
        self._masker.close()

    def check(self, start: _Start) -> "futures.Future[None] | None":
        """Start a trial of a grammar, which may loosen it, or fail with a PromptError. None if it has passed before."""
        return None if self._has_passed(start.lark) else self._checking.submit(self._check, start)

    def new_key(self) -> int:
        return next(self._keys)

    def may_compile(self, wait_s: float) -> bool:
        """Whether no other grammar is on its way to its first mask. It may wait so long for that.

        Compiling one at a time lets the running answers' masks in between, and keeps a queue from filling the worker.
        """
        return not futures.wait(self._compiling, wait_s).not_done

    def first_mask(self, start: _Start) -> "futures.Future[bytes]":
        if start.mask is None:
            start.mask = self.start_mask(start, start.key, [], slice(0, 0))
            self._compiling = [start.mask]
        return start.mask

    def start_mask(self, start: _Start, key: int, tokens: Sequence[int], new: slice) -> "futures.Future[bytes]":
        """The mask after `tokens[new]`. The worker has been told those before, and `tokens` may go on growing."""
        return self._masking.submit(self._mask, start, key, tokens, new)

    def forget(self, start: _Start, key: int) -> None:
        self._masking.submit(self._forget, start, key)

    def _call(self, worker: Worker, limits: Limits, method: str, *arguments: Any) -> Any:
        if self._is_closed:
            raise MachineError("The workers that enforce schemas have been closed.")
        return worker.call(limits, method, *arguments)

    def _call_masker(self, method: str, *arguments: Any) -> Any:
        return self._call(self._masker, MASK_LIMITS, method, *arguments)

    def _has_passed(self, lark: str) -> bool:
        return checksum(lark.encode()) in self._passed.copy()

    def _check(self, start: _Start) -> None:
        if (first_fault := self._fault_of(start.form)) is None:
            return
        # After an overrun, which took seconds, no tool is tried alone.
        deadline = time.monotonic() + (0 if isinstance(first_fault.__cause__, OverrunError) else TOOLS_ALONE_S)
        fault = first_fault
        for form in loosenings(start.form, lambda alone: time.monotonic() > deadline or not self._fault_of(alone)):
            if later_fault := self._fault_of(form):
                fault = later_fault
                continue
            self._on_loosening(start.form, form, first_fault)
            start.lark = lark_of(form, self._tokenizer)
            return
        raise fault

    def _fault_of(self, form: Form) -> PromptError | None:
        try:
            if not self._has_passed(lark := lark_of(form, self._tokenizer)):
                try:
                    self._call(self._checker, CHECK_LIMITS, "check", lark)
                except OverrunError as error:
                    raise _refusal("compiling it", error) from error
                self._passed.append(checksum(lark.encode()))
        except PromptError as error:
            return error
        return None

    def _mask(self, start: _Start, key: int, tokens: Sequence[int], new: slice) -> bytes:
        """A worker that was started again has lost every matcher. Each is rebuilt from its tokens when it is needed."""
        try:
            mask = self._call_masker("advance", key, tokens[new]) if key in self._opened else None
            return mask or self._open(start, key, tokens[: new.stop])
        except OverrunError as error:
            others, self._opened = self._opened - {key, start.key}, set()
            if error.is_memory and others:  # They may be what filled it.
                return self._mask(start, key, tokens, new)
            raise _refusal("following it", error) from None

    def _open(self, start: _Start, key: int, tokens: Sequence[int]) -> bytes:
        """The last choice takes the start's matcher itself, so that a single answer needs no copy."""
        start.waiting_keys.discard(key)
        keeps_start = key != start.key and bool(start.waiting_keys)
        self._opened.discard(start.key)
        self._opened |= {key, start.key} if keeps_start else {key}
        return self._call_masker("open", key, start.lark, tokens, start.key, keeps_start)

    def _forget(self, start: _Start, key: int) -> None:
        start.waiting_keys.discard(key)
        unused = {key} if start.waiting_keys else {key, start.key}
        for each in unused & self._opened:
            self._opened.remove(each)
            self._call_masker("close", each)

    def _encode(self, text: str) -> list[int] | None:
        tokenizer, data = self._tokenizer, text.encode()
        tokens = tokenizer.encode_unspaced(tokenizer.as_text(text))
        is_normalized = b"".join(map(tokenizer.token_bytes, tokens)) != data
        return None if is_normalized and self._single_bytes.issuperset(data) else tokens


class Matcher:
    """A `Constraint` that allows only the tokens that continue a grammar. It belongs to one thread at a time."""

    def __init__(self, grammars: Grammars, start: _Start) -> None:
        self._grammars, self._start, self._key = grammars, start, grammars.new_key()
        start.waiting_keys.add(self._key)
        self._tokens: list[int] = []
        self._known_count = 0
        self._mask: futures.Future[bytes] | None = None

    def check(self) -> "futures.Future[None] | None":
        return self._grammars.check(self._start)

    def copy(self) -> "Matcher":
        """Another, at the start of the same grammar, which is compiled once for both."""
        return Matcher(self._grammars, self._start)

    def is_ready(self, wait_s: float) -> bool:
        if self._start.mask is None and not self._grammars.may_compile(wait_s):
            return False
        return bool(futures.wait([self._next_mask()], wait_s).done)

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._next_mask().result(), np.uint8)
        return np.unpackbits(bits, count=self._grammars.vocabulary, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        self._mask = None

    def close(self) -> None:
        self._grammars.forget(self._start, self._key)

    def _next_mask(self) -> "futures.Future[bytes]":
        if not self._tokens:
            return self._grammars.first_mask(self._start)
        if self._mask is None:
            new = slice(self._known_count, len(self._tokens))
            self._mask = self._grammars.start_mask(self._start, self._key, self._tokens, new)
            self._known_count = new.stop
        return self._mask


def _refusal(work: str, error: OverrunError) -> PromptError:
    return PromptError(f"The JSON schema cannot be enforced: {work} {error}. Make it smaller or simpler.")


def _vocabulary(tokenizer: Tokenizer, size: int) -> Vocabulary:
    """llguidance would build a second tokenizer if it were given the JSON."""
    special = [token for token in range(size) if not tokenizer.is_text(token) or token in tokenizer.stop_ids]
    tokens = list(map(tokenizer.token_bytes, range(size)))
    for token in special:
        tokens[token] = f"<[{token}]>".encode()
    return Vocabulary(tokens, special, sorted(token for token in tokenizer.stop_ids if token < size))


def _bytes_only(whole: Vocabulary) -> Vocabulary:
    """The same ids, since a grammar names special tokens by them, but no text token longer than a byte."""
    special = set(whole.special_token_ids)
    tokens = [data if len(data) == 1 or token in special else b"" for token, data in enumerate(whole.tokens)]
    return Vocabulary(tokens, whole.special_token_ids, whole.end_token_ids)
