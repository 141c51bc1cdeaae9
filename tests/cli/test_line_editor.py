"""`colibri chat` in a real terminal."""

import os
import subprocess
import sys
import time

import pexpect
import pytest

from colibri_jax.store.records.history import Message, read_history, write_history
from tests.store.probes import ROOT

UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"
PROMPT = "\x1b[?2004h"  # The editor asks the terminal to mark pastes.


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Terminal:
    def __init__(self, model, sessions, *flags, term="xterm", redirection=""):
        self._folder = sessions / "s"
        flags = "--sessions", sessions, "--session", "s", "--max-tokens", 2, "--ignore-eos", *flags
        command = [sys.executable, "-m", "colibri_jax", "chat", *map(str, (model, *flags))]
        environment = os.environ | {"TERM": term}
        shell = ["-c", f'exec "$@" {redirection}', "sh", *command]
        self.process = pexpect.spawn("sh", shell, cwd=ROOT, env=environment, encoding="utf-8", timeout=120)

    def wait_for_prompt(self):
        self.process.expect_exact(PROMPT)

    def type(self, *keys):
        for each in keys:
            self.process.send(each)
            time.sleep(0.05)

    def turns_made_by(self, *keys):
        before = len(self.questions)
        self.type(*keys)
        self.process.expect("generated at")
        self.wait_for_prompt()
        return self.questions[before:]

    @property
    def questions(self):
        return [message["content"] for message in read_history(self._folder) if message["role"] == "user"]

    def status(self):
        self.process.expect(pexpect.EOF)
        self.process.close()
        return self.process.exitstatus


@pytest.fixture(scope="module")
def terminal(dense, tmp_path_factory):
    sessions = tmp_path_factory.mktemp("sessions")
    (sessions / "s").mkdir(mode=0o700)
    write_history(sessions / "s", [Message(role="user", content="of old"), Message(role="assistant", content="yes")])
    terminal = Terminal(dense, sessions)
    terminal.wait_for_prompt()
    yield terminal
    terminal.process.close(force=True)


@pytest.mark.parametrize(
    ("keys", "turn"),
    [
        ([pasted("  one\r\n\r\n\ttwo\r/exit\r"), "\r"], "  one\n\n\ttwo\n/exit"),
        (["one\rtwo\r\rthree\r"], "one\ntwo\n\nthree"),
        (["one:\r\t\ttwo\tthree\r"], "one:\n\t\ttwo\tthree"),
        (["one \\\r\ntwo\r\n"], "one \\\ntwo"),
        (["one", "\x1b\r", "two", "\r"], "one\ntwo"),
        (["one\\", "\r", "two", "\r"], "one\ntwo"),
        (["é\n"], "é"),
        (["ne", "\x01", "o", "\r"], "one"),
    ],
    ids=["paste", "unmarked paste", "unmarked tabs", "unmarked CRLF", "Alt-Enter", "backslash", "line feed", "Ctrl-A"],
)
def test_keys_make_one_turn(terminal, keys, turn):
    assert terminal.turns_made_by(*keys) == [turn]


def test_the_arrows_reach_this_chats_turns_and_the_resumed_ones(terminal):
    terminal.turns_made_by("again\r")
    assert terminal.turns_made_by(UP, "\r") == ["again"]
    assert terminal.turns_made_by(UP * 100, "\r") == ["of old"]


def test_ctrl_c_drops_the_line_and_then_says_how_to_leave(terminal):
    terminal.type("never sent", CTRL_C)
    terminal.wait_for_prompt()
    assert "Ctrl-D leaves" not in terminal.process.before
    terminal.type(CTRL_C)
    terminal.wait_for_prompt()
    assert "Ctrl-D leaves" in terminal.process.before
    assert terminal.turns_made_by("sent\r") == ["sent"]


def test_a_paste_while_the_model_loads_is_one_turn_and_the_editor_stays_out_of_redirected_answers(dense, tmp_path):
    terminal = Terminal(dense, tmp_path, redirection=f">{tmp_path}/answers")
    assert terminal.turns_made_by("one\rtwo\r") == ["one\ntwo"]
    terminal.type(CTRL_D)
    assert terminal.status() == 0
    assert "\x1b[?" not in (tmp_path / "answers").read_text()


def test_a_dumb_terminal_is_sent_no_escapes(dense, tmp_path):
    terminal = Terminal(dense, tmp_path, term="dumb")
    terminal.process.expect_exact("earlier turns.\r\n> ")
    terminal.type("one\r")
    terminal.process.expect(r"generated at.*\n> ")
    assert "\x1b[?" not in terminal.process.before
    terminal.type(CTRL_D)
    assert (terminal.status(), terminal.questions) == (0, ["one"])


def run_python(program, **options):
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_editor_is_in_memory_before_the_plan_is_made_and_only_for_a_terminal(is_terminal):
    program = (
        "import sys; from colibri_jax.cli import chat, decide, main, run\n"
        "chat.open_model = lambda *_, **__: sys.exit(print('prompt_toolkit' in sys.modules))\n"
        "main.main(['chat', 'model'])"
    )
    keyboard, terminal = os.openpty()
    assert run_python(program, stdin=terminal if is_terminal else subprocess.DEVNULL) == f"{is_terminal}\n"
    os.close(keyboard), os.close(terminal)
