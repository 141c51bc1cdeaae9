"""`colibri chat`: a conversation in the terminal."""

import argparse
import contextlib
import logging
import os
import shlex
import signal
import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote

from colibri_jax.api.loading import open_model
from colibri_jax.api.model import Model, runtime_of
from colibri_jax.api.stream import Stream
from colibri_jax.cli.flags import add_fields, add_model_flags, configuration_of, given
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.cli.prompt_flags import add_image_flag
from colibri_jax.cli.run import report
from colibri_jax.errors import BudgetError, PromptError, RecordError, StoreError
from colibri_jax.generation.answer import Completion
from colibri_jax.generation.sampling import Sampling
from colibri_jax.generation.window import DROP_DIVISOR
from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.notation.sizes import MIB, round_up
from colibri_jax.pictures.picture import Picture, pictures_of
from colibri_jax.settings.fields import expand
from colibri_jax.store.records.history import Message, claim_session, read_history, session_folder, write_history
from colibri_jax.text.prompting.thinking import OFF

if TYPE_CHECKING:
    from colibri_jax.cli.line_editor import LineEditor

log = logging.getLogger(__name__)

HELP = (
    "Ctrl-C stops an answer. /image FILE adds a picture. /compact sums up old turns. /clear forgets all. "
    "/exit or Ctrl-D leaves."
)
PICTURES_STEP_BYTES = 16 * MIB  # The memory for the files of a chat's pictures grows by this much at a time.
SUM_UP = "Sum up our conversation so far in a few sentences. Keep every name, number and decision."
SUMMARY_TOKENS = 512


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="A system prompt.")
    parser.add_argument("--session", metavar="NAME", help="Keep the conversation under this name, and resume it.")
    add_image_flag(parser, "A picture for the first message.")
    add_fields(parser, Sampling, "sampling (the model's own options apply, unless --no-model-sampling is given)")
    add_model_flags(parser)


def main(arguments: argparse.Namespace) -> None:
    configuration, options = configuration_of(arguments), {"model_sampling": True} | given(arguments, Sampling)
    Sampling.parse(options)
    settings = replace(configuration.settings, overflow=configuration.settings.overflow or "window")
    folder = None if arguments.session is None else session_folder(settings.sessions, arguments.session)
    configuration = replace(configuration, settings=replace(settings, sessions=folder or settings.sessions))
    pictures = pictures_of(arguments.image)
    editor = _line_editor()  # Before the plan is made, which counts what the process holds.
    with (
        claim_session(folder) if folder else contextlib.nullcontext(),
        ProgressDisplay() as progress,
        open_model(configuration, progress, whole_process=True, needs="generate") as model,
    ):
        runtime = runtime_of(model)
        if folder and runtime.prefix_cache:  # A session holds one conversation, so at most one context.
            runtime.prefix_cache.limit_pages(-(-model.plan.context // PAGE_TOKENS))
        runtime.fill_cache()
        chat = _Chat(model, options, folder, arguments.system)
        chat.attach(pictures)
        print(HELP, file=sys.stderr)
        for line in editor.turns(chat.questions) if editor else _piped_lines():
            if line in ("/exit", "/quit"):
                break
            try:
                chat.take(line, progress)
            except (PromptError, StoreError, RecordError, BudgetError) as error:  # That ends only this answer.
                progress.clear()
                print(f"colibri: {error}", file=sys.stderr)


class _Chat:
    def __init__(self, model: Model, options: Mapping[str, Any], folder: Path | None, system: str | None) -> None:
        self._model, self._options, self._folder = model, options, folder
        earlier = read_history(folder) if folder else []
        self._turns = [message for message in earlier if message["role"] != "system"]
        self._opening = [message for message in earlier if message["role"] == "system"]
        if system is not None:
            self._opening = [Message(role="system", content=system)] if system else []
        self._dropped = 0
        self._attached: list[Picture] = []  # For the next message.
        if self._turns:
            log.info("resuming %d messages", len(self._turns))

    @property
    def questions(self) -> list[str]:
        return [message["content"] for message in self._turns if message["role"] == "user"]

    def attach(self, pictures: Sequence[Picture]) -> None:
        """The files of all the chat's pictures count against the budget."""
        held = [*self._attached, *pictures, *(each for message in self._turns for each in message.get("images", ()))]
        if held:
            runtime, purpose = runtime_of(self._model), "Keeping the chat's pictures"
            runtime.prompts.tower.grid(held[0])  # Refuses them if the model has no tower.
            nbytes = round_up(sum(picture.nbytes for picture in held), PICTURES_STEP_BYTES)
            if nbytes > runtime.room.asides.get(purpose, 0):
                runtime.room.set_aside(purpose, nbytes)
        self._attached += pictures

    def take(self, line: str, progress: ProgressDisplay) -> None:
        if line.startswith(("/image ", "/image\t")):
            self.attach(pictures := pictures_of(_paths_in(line.removeprefix("/image").strip())))
            for picture in pictures:
                log.info("%s (%dx%d) goes with your next message", picture.name, *picture.size)
        elif line == "/clear":
            self._attached = []
            self._keep([])
            sequences = runtime_of(self._model).generator.sequences
            sequences.forget()
            if self._folder and sequences.prefix_cache:
                sequences.prefix_cache.clear()
        elif line == "/compact":
            self._compact()
        elif line.startswith("/") and line[1:].isalpha():
            print(HELP, file=sys.stderr)
        else:
            asked = [*self._turns, Message(role="user", content=line)]
            if self._attached:
                asked[-1]["images"], self._attached = self._attached, []
            completion = _show(self._model.stream([*self._opening, *asked], **self._options))
            progress.clear()
            report(completion, Sampling.parse(self._options))
            if (dropped := completion.dropped_messages) > self._dropped:
                log.warning("The context is full, so the model no longer sees the first %d messages.", dropped)
            self._dropped = dropped
            if completion.token_ids:
                self._keep([*asked, cast(Message, completion.message)])
            else:  # It was stopped before the first token, and the question is forgotten.
                self._attached = asked[-1].get("images", [])

    def _compact(self) -> None:
        """The last exchange stays as it is. Turns that do not fit one context are summed up part by part."""
        old, last = self._turns[:-2], self._turns[-2:]
        if not old:
            raise PromptError("There are no old turns to sum up yet.")
        question, summary = Message(role="user", content=SUM_UP), list[Message]()
        most = max(min(SUMMARY_TOKENS, self._model.plan.context // DROP_DIVISOR), 1)
        brief = OFF if runtime_of(self._model).prompts.text_tokenizer.obeys(OFF) else None

        def asking(count: int) -> list[Message]:
            return [*self._opening, *summary, *old[:count], question]

        def overflows(count: int) -> bool:
            try:
                return len(self._model.tokenize(asking(count))) + most > self._model.plan.context
            except PromptError:
                return True

        while old:
            count = 2 * max(bisect_left(range(2, len(old) + 1, 2), True, key=overflows), 1)
            completion = _show(self._model.stream(asking(count), max_tokens=most, thinking=brief))
            if completion.finish_reason == "cancelled" or not completion.content.strip():
                raise PromptError("There is no summary, so the conversation stays as it was.")
            summary, old = [question, Message(role="assistant", content=completion.content)], old[count:]
        log.info("%d messages were replaced by that summary", len(self._turns) - len(last))
        self._keep([*summary, *last])

    def _keep(self, turns: list[Message]) -> None:
        self._turns = turns
        if self._folder:
            write_history(self._folder, [*self._opening, *turns])


def _paths_in(text: str) -> list[Path]:
    """One as typed, or else as a terminal writes the files that are dropped on it: quoted, or as URLs."""
    if not os.path.lexists(expand(text)):
        with contextlib.suppress(ValueError):
            words = [
                unquote(word.removeprefix("file://")) if word.startswith("file://") else word
                for word in shlex.split(text)
            ]
            are_several = any(os.path.lexists(expand(word)) for word in words)
            return list(map(expand, words if are_several else [" ".join(words)]))
    return [expand(text)]


def _line_editor() -> "LineEditor | None":
    if sys.stdin is None or not sys.stdin.isatty():
        return None
    from colibri_jax.cli.line_editor import LineEditor

    return LineEditor()


def _piped_lines() -> Iterator[str]:
    """Each is a turn."""
    for line in sys.stdin or ():
        if turn := line.removeprefix("\ufeff").strip():
            yield turn


def _show(stream: Stream) -> Completion:
    previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        for piece in stream:
            print(piece, end="", flush=True)
    finally:
        signal.signal(signal.SIGINT, previous)
        print(flush=True)
    assert stream.completion
    return stream.completion
