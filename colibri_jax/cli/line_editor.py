"""The turns of a chat, as they are typed or pasted in a terminal. Only that pays for importing prompt_toolkit."""

import sys
from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

from colibri_jax.cli.standard_input import waiting_bytes

KEYS = "Enter sends. Alt-Enter, or \\ and Enter, starts a new line. Up and Down recall earlier turns."
_LINE_BREAKS = Keys.ControlM, Keys.ControlJ  # A terminal turns the first into the second while no prompt is shown.


class LineEditor:
    def __init__(self) -> None:
        self._output = create_output(always_prefer_tty=True)  # Standard error, if the answers go to a file.
        if isinstance(self._output, Vt100_Output):
            self._output.enable_cpr = False  # The terminal's report of its cursor would look like the rest of a paste.
        with create_app_session(output=self._output):
            self._session = PromptSession[str](
                "> ", multiline=True, prompt_continuation="  ", key_bindings=_bindings(), enable_suspend=True
            )

    def turns(self, earlier: Iterable[str]) -> Iterator[str]:
        """Until Ctrl-D. The arrow keys reach the `earlier` ones too."""
        for turn in earlier:
            self._session.history.append_string(turn)
        print(KEYS, file=sys.stderr)
        while True:
            try:
                with create_app_session(output=self._output):
                    text = self._session.prompt()
            except EOFError:
                return
            except KeyboardInterrupt:  # It drops what was typed.
                if not self._session.default_buffer.text:
                    print("/exit or Ctrl-D leaves.", file=sys.stderr)
                continue
            if turn := text.strip():
                yield text.rstrip().lstrip("\n") if "\n" in turn else turn  # Code keeps its first line's indent.


def _bindings() -> KeyBindings:
    bindings = KeyBindings()
    for key in _LINE_BREAKS:
        bindings.add(key)(_enter)
        bindings.add(Keys.Escape, key)(_new_line)
    bindings.add(Keys.Tab)(_tab)
    return bindings


def _tab(event: KeyPressEvent) -> None:
    """The library would take it as a request for completions, and so drop it from a paste that is not marked."""
    event.current_buffer.insert_text("\t")


def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def _enter(event: KeyPressEvent) -> None:
    buffer, queue = event.current_buffer, event.key_processor.input_queue
    if event.key_sequence[0].key == Keys.ControlM and queue and queue[0].key == Keys.ControlJ:
        queue.popleft()  # CRLF is one line break.
    if _is_amid_paste(event):
        _new_line(event)
    elif buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
        buffer.delete_before_cursor()
        _new_line(event)
    else:
        buffer.validate_and_handle()


def _is_amid_paste(event: KeyPressEvent) -> bool:
    """Whether more text came with this line break, as it does in a paste that the terminal has not marked as one.

    Some terminals mark none, and none marks one that is made while the model loads or answers.
    """
    if any(press.key == Keys.BracketedPaste for press in event.previous_key_sequence):
        return False
    if not (queue := event.key_processor.input_queue):
        return waiting_bytes(event.app.input.fileno()) > 0
    following = queue[0].key
    return not isinstance(following, Keys) or following in (*_LINE_BREAKS, Keys.Tab)
