"""`--stdin`, `--system`, and the warning for input that is ignored."""

import io
import json
import os
import socket
import sys
from contextlib import ExitStack

import pytest

import colibri_jax
from colibri_jax.api.model import Model
from colibri_jax.cli.standard_input import MAX_INPUT_BYTES, IgnoredInput
from tests.released.surface import colibri

WARNING = "Standard input has text, which is ignored. Add --stdin"
SHORT = "--max-tokens", 3, "--ignore-eos", "--json"


@pytest.fixture
def feed(monkeypatch):
    return lambda data: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.fixture
def attach(monkeypatch):
    """Makes a descriptor standard input."""
    with ExitStack() as files:
        yield lambda source: monkeypatch.setattr("sys.stdin", files.enter_context(os.fdopen(source)))


@pytest.fixture
def pipe(attach):
    reading, writing = os.pipe()
    attach(reading)
    with os.fdopen(writing, "wb", buffering=0) as writer:
        yield writer


@pytest.fixture
def warnings(monkeypatch):
    given = []
    monkeypatch.setattr("colibri_jax.cli.standard_input.log.warning", given.append)
    return given


@pytest.fixture(scope="module")
def model(dense):
    with colibri_jax.load(dense) as model:
        yield model


@pytest.mark.parametrize(
    ("flags", "data", "prompt"),
    [
        (["--prompt", "Explain:", "--stdin"], b"the dog\nthe fox\n", "Explain:\n\nthe dog\nthe fox\n"),
        (["--prompt", "Explain:", "--stdin"], b"\xef\xbb\xbfthe dog\r\nthe fox\r\n", "Explain:\n\nthe dog\nthe fox\n"),
        (["--stdin"], b"the dog", "the dog"),
        (["--prompt", "-", "--stdin"], b"the\r\ndog", "the\ndog"),
        (
            ["--system", "be quick", "--stdin"],
            b"why",
            [{"role": "system", "content": "be quick"}, {"role": "user", "content": "why"}],
        ),
    ],
)
def test_run_answers_the_prompt_that_its_flags_and_input_make(dense, model, feed, flags, data, prompt):
    feed(data)
    outcome, expected = colibri("run", dense, *flags, *SHORT), model.generate(prompt, max_tokens=3, ignore_eos=True)
    result = json.loads(outcome.output)
    assert (result["prompt_tokens"], result["logprobs"]) == (expected.prompt_tokens, expected.logprobs)


def test_decide_takes_them_too(dense, model, feed):
    feed(b"the dog")
    flags = "--system", "be quick", "--prompt", "Which?", "--stdin", "--choice", "a", "--choice", "b", "--json"
    messages = [{"role": "system", "content": "be quick"}, {"role": "user", "content": "Which?\n\nthe dog"}]
    assert (
        json.loads(colibri("decide", dense, *flags).output)["logprobs"] == model.decide(messages, ["a", "b"]).logprobs
    )


@pytest.mark.parametrize(
    ("flags", "data", "message"),
    [
        (["--stdin"], b"caf\xe9", "not UTF-8 text (byte 3)"),
        (["--stdin"], "why".encode("utf-16"), "not UTF-8 text (byte 0)"),
        pytest.param(["--stdin"], b"a" * (MAX_INPUT_BYTES + 1), "the limit for a prompt", id="long"),
        (["--stdin"], b"", "The prompt is empty"),
        (["--stdin", "--system", "be quick"], b"\n", "The prompt is empty"),
        (["--stdin", "--prompt", "Explain:"], b"\n", "--stdin has nothing to append"),
        ([], b"why", "pipe it to --stdin"),
        (["--prompt", "why", "--system", "be quick", "--raw"], b"", "--system needs the chat template"),
    ],
)
def test_a_bad_prompt_is_refused_before_the_model_is_looked_for(tmp_path, feed, flags, data, message):
    feed(data)
    outcome = colibri("run", tmp_path / "missing", *flags)
    assert outcome.status == 1
    assert message in outcome.log


def test_decide_without_a_prompt_is_a_usage_error(tmp_path):
    outcome = colibri("decide", tmp_path, "--choice", "a", "--choice", "b")
    assert outcome.status == 2
    assert "--prompt or --stdin is required" in outcome.log


def test_closed_input_is_named(tmp_path, monkeypatch, warnings):
    monkeypatch.setattr("sys.stdin", None)
    IgnoredInput(is_read=False).check()
    assert not warnings
    assert "Standard input is closed" in colibri("run", tmp_path, "--stdin").log


@pytest.mark.parametrize("command", [("run", *SHORT), ("decide", "--choice", "a", "--choice", "b")])
def test_piped_input_is_warned_of_once_and_left_for_others(dense, pipe, command):
    pipe.write(b"the dog\n")
    outcome = colibri(command[0], dense, "--prompt", "Explain:", "--quiet", *command[1:])
    assert (outcome.status, outcome.log.count(WARNING)) == (0, 1)
    assert os.read(sys.stdin.fileno(), 100) == b"the dog\n"


def test_input_that_comes_while_the_model_answers_is_warned_of(dense, pipe, monkeypatch):
    stream = Model.stream
    monkeypatch.setattr(Model, "stream", lambda *given, **named: pipe.write(b"late") and stream(*given, **named))
    assert WARNING in colibri("run", dense, "--prompt", "why", *SHORT).log


def test_an_open_and_idle_pipe_neither_blocks_nor_warns(dense, pipe):
    outcome = colibri("run", dense, "--prompt", "why", "--quiet", *SHORT)
    assert (outcome.status, outcome.log) == (0, "")


@pytest.mark.parametrize(
    ("text", "read_bytes", "is_warned"), [("a\nb\n", 0, True), ("a\nb\n", 2, False), ("", 0, False)]
)
def test_a_file_is_warned_of_unless_it_is_empty_or_a_loop_reads_it(
    tmp_path, attach, warnings, text, read_bytes, is_warned
):
    (path := tmp_path / "lines").write_text(text)
    attach(os.open(path, os.O_RDONLY))
    os.read(sys.stdin.fileno(), read_bytes)
    IgnoredInput(is_read=False).check()
    assert bool(warnings) == is_warned
    assert sys.stdin.read() == text[read_bytes:]


def test_a_socket_is_warned_of_only_once_it_has_text(attach, warnings):
    ours, theirs = socket.socketpair()
    attach(theirs.detach())
    with ours:
        (ignored := IgnoredInput(is_read=False)).check()
        assert not warnings
        ours.send(b"why")
        ignored.check()
    assert len(warnings) == 1


def test_an_ended_pipe_the_null_device_and_a_terminal_are_not_warned_of(attach, pipe, warnings):
    pipe.close()
    IgnoredInput(is_read=False).check()
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"typed ahead\n")
    for source in os.open(os.devnull, os.O_RDONLY), terminal:
        attach(source)
        IgnoredInput(is_read=False).check()
    os.close(keyboard)
    assert not warnings


def test_each_line_that_is_piped_to_chat_is_a_turn(dense, feed, tmp_path):
    feed(b"\xef\xbb\xbfone\r\n\r\n two\r\n")
    colibri("chat", dense, "--max-tokens", 1, "--sessions", tmp_path, "--session", "s")
    messages = json.loads((tmp_path / "s" / "chat.json").read_text())["messages"]
    assert [each["content"] for each in messages if each["role"] == "user"] == ["one", "two"]
