"""Describe what a program can see of the package, for `record.py` to write down and the tests to compare."""

import contextlib
import dataclasses
import gc
import inspect
import io
import json
import logging
import re
import runpy
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax

import colibri_jax
from colibri_jax.plan import make_plan
from tests.released.models import CHECKPOINTS, PROMPT, SETTINGS

SAMPLE = CHECKPOINTS / "tiny-v1"
SAMPLE_TRACE = CHECKPOINTS / "trace-v1.jsonl"
FLAGS = ["--device", "cpu", "--context", "64", "--no-speculation", "--no-heat-profile"]


class Outcome(NamedTuple):
    status: int
    output: str
    log: str


def colibri(*words: object, module: str = "colibri_jax") -> Outcome:
    """`python -m colibri_jax`, in this process, which gets back the settings that a command changes."""
    output, log, logger = io.StringIO(), io.StringIO(), logging.getLogger("colibri_jax")
    handlers, propagate, level = logger.handlers[:], logger.propagate, logger.level
    options = {name: jax.config.values[name] for name in ("jax_platforms", "jax_cpu_enable_async_dispatch")}
    status = 0
    try:
        with (
            mock.patch.object(sys, "argv", ["colibri", *map(str, words)]),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(log),
        ):
            runpy.run_module(module, run_name="__main__")
    except SystemExit as end:
        status = end.code or 0
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
        for name, value in options.items():
            jax.config.update(name, value)
        gc.unfreeze()
    return Outcome(status, output.getvalue(), log.getvalue())


def json_of(*words: object, module: str = "colibri_jax") -> Any:
    outcome = colibri(*words, "--json", module=module)
    assert outcome.status == 0, outcome.log
    return json.loads(outcome.output)


def parameters_of(function) -> list[str]:
    """As they are spelled in a signature, without annotations. `*` comes before those that are keyword-only."""
    spelled = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(each.startswith("*") for each in spelled):
            spelled.append("*")
        if callable(parameter.default) and parameter.default is not parameter.empty:
            # A dtype's name is part of the surface, and that of a function inside the package is not.
            name = parameter.default.__name__ if isinstance(parameter.default, type) else "..."
            spelled.append(f"{parameter.name}={name}")
        else:
            spelled.append(str(parameter.replace(annotation=parameter.empty)))
        if parameter.kind is parameter.POSITIONAL_ONLY:
            spelled[-1] += "/"
    return spelled


def kinds_of(value: Any, path: str = "") -> dict[str, str]:
    """The JSON type at each path, such as `.advice.ladder[].context`. The items of a list share one path."""
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", list: "list", dict: "object"}
    found = {path: kinds.get(type(value), "null")}
    children = []
    if isinstance(value, dict):
        children = [(f"{path}.{key}", child) for key, child in value.items()]
    elif isinstance(value, list):
        children = [(f"{path}[]", child) for child in value]
    for child_path, child in children:
        for key, kind in kinds_of(child, child_path).items():
            if found.get(key, "null") == "null":
                found[key] = kind
    return found


def _lines_by(key: str, path: Path) -> dict[str, list]:
    groups: dict[str, list] = {}
    for line in map(json.loads, path.read_text().splitlines()):
        groups.setdefault(line.get(key, "use"), []).append(line)
    return groups


def documents(folder: Path) -> dict[str, Any]:
    """What each command prints with `--json`, and the other JSON that a run leaves."""
    trace, cold = folder / "trace.jsonl", folder / "cold"
    streamed = [SAMPLE, *FLAGS, "--hot-layers", 0]
    found = {
        "run": json_of("run", *streamed, "--prompt", "Why?", "--max-tokens", 4, "--ignore-eos", "--trace", trace),
        "decide": json_of("decide", *streamed, "--prompt", "Why?", "--choice", "a", "--choice", "b"),
        "plan": json_of("plan", *streamed, "--target-tok-s", 1, "--disk-rate", "1G"),
        "bench": json_of("bench", *streamed, "--prompt-tokens", 16, "--max-tokens", 4),
        "trace": json_of("trace", SAMPLE_TRACE),
        "trace with a later one": json_of("trace", SAMPLE_TRACE, SAMPLE_TRACE),
        "trace replay": json_of("trace", "replay", SAMPLE_TRACE, "--size", "50%"),
        "report": json_of("report", CHECKPOINTS / "run-v1", "--out", folder),
        "models --recipes": json_of("models", "--recipes"),
    }
    found["trace file"] = {kind: _lines_by("event", trace)[kind] for kind in ("start", "use", "request")}
    # Which remedies there are depends on the rates of the machine.
    found["plan"]["advice"]["remedies"] = []
    converted = colibri("convert", CHECKPOINTS / "tiny-v2" / "tiny.gguf", "--cold-dir", cold)
    found["manifest"] = json.loads(Path(converted.output.strip(), "manifest.json").read_text())
    found["models"] = json_of("models", "--cold-dir", cold)
    return found


def objects(model, folder: Path) -> dict[str, Any]:
    """One of each kind of object that the Python API gives."""
    plan = make_plan(SAMPLE, **SETTINGS, hot_layers=0, target_tok_s=1, disk_rate="1G")
    trace, handed = colibri_jax.read_trace(SAMPLE_TRACE), []
    make_plan(SAMPLE, **SETTINGS, placement=lambda block: handed.append(block) or "host")
    return {
        "Model": model,
        "Model.store": model.store,
        "Model.routing()": model.routing(PROMPT),
        "Model.blocks()": model.blocks(),
        "Completion": model.generate(PROMPT, max_tokens=2),
        "Decision": model.decide(PROMPT, ["a", "b"]),
        "Stream": model.stream(PROMPT, max_tokens=2),
        "Params": model.params(),
        "Plan": plan,
        "Plan.speed": plan.speed,
        "Plan.advice": plan.advice,
        "Plan.advice.ladder[0]": plan.advice.ladder[0],
        "Plan.advice.target": plan.advice.target,
        "placement's block": handed[0],
        "Trace": trace,
        "Trace.layers": trace.layers,
        "Trace.replay()": trace.replay(sizes=["50%"]),
        "Report": colibri_jax.read_report(shutil.copytree(CHECKPOINTS / "run-v1", folder / "run")),
        "Policy": colibri_jax.Policy(3),
        "Prefetcher": colibri_jax.Prefetcher(2, 3),
    }


def members_of(value: Any) -> dict[str, list[str] | None]:
    """The parameters of each public method, and None for each public attribute."""
    inherited = {name for base in (list, tuple) if isinstance(value, base) for name in dir(base)}
    members = {name: getattr(value, name) for name in dir(value) if name[0] != "_" and name not in inherited}
    return {name: parameters_of(member) if inspect.ismethod(member) else None for name, member in members.items()}


def plain(value: Any) -> Any:
    """As JSON would hold it."""
    return json.loads(json.dumps(dataclasses.asdict(value)))


def weight_shapes(weights: Any, path: str = "") -> dict[str, list[int]]:
    if hasattr(weights, "shape"):
        return {path: list(weights.shape)}
    children = weights.items() if isinstance(weights, Mapping) else enumerate(weights)
    return {key: shape for name, child in children for key, shape in weight_shapes(child, f"{path}/{name}").items()}


@contextlib.contextmanager
def server() -> Iterator[str]:
    """The URL of a server of the sample store, on a free port of the loopback."""
    command = [sys.executable, "-m", "colibri_jax", "serve", SAMPLE, *FLAGS, "--port", "0", "--batch-size", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=CHECKPOINTS.parent) as process:
        try:
            yield _when_ready(_url_in(process.stderr))
        finally:
            process.kill()


def _url_in(log: Iterable[str]) -> str:
    lines = []
    for line in log:
        if url := re.search(r"http://127\.0\.0\.1:\d+", line):
            return url[0]
        lines.append(line)
    raise AssertionError(f"The server ended before it listened:\n{''.join(lines)}")


def _when_ready(url: str) -> str:
    deadline = time.monotonic() + 120
    while True:
        try:
            fetch(f"{url}/health")
            return url
        except urllib.error.HTTPError as error:
            if error.code != 503 or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


_CHAT = {"model": "colibri", "messages": [{"role": "user", "content": "Why?"}]}
_GREEDY = {"max_tokens": 3, "temperature": 0}
_SAMPLING = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
_SAMPLING |= {"frequency_penalty": 0, "logit_bias": {"5": 1}, "seed": 1, "stop": ["never"], "ignore_eos": True}
# A name for each, which starts with its route; and its body, or None for a GET.
REQUESTS = {
    "/health": None,
    "/v1/models": None,
    "/v1/models/colibri": None,
    "/v1/chat/completions": _CHAT | _GREEDY | _SAMPLING | {"n": 2, "logprobs": True, "top_logprobs": 2, "user": "u"},
    "/v1/chat/completions streamed": _CHAT | _GREEDY | {"stream": True, "stream_options": {"include_usage": True}},
    "/v1/completions": _GREEDY | _SAMPLING | {"prompt": "Why?", "echo": True, "best_of": 1},
    "/v1/messages": _CHAT | _GREEDY | {"system": "Hi", "metadata": {}},
    "/v1/messages streamed": _CHAT | _GREEDY | {"stream": True},
    "/v1/messages/count_tokens": _CHAT,
    "/v1/decide": {"prompt": "Why?", "raw": True, "choices": ["a", "b"]},
    "/v1/decide messages": {"messages": _CHAT["messages"], "choices": ["a", "b"]},
    "/tokenize": {"prompt": "Why?", "add_special_tokens": False},
    "/tokenize messages": {"messages": _CHAT["messages"]},
    "/v1/tokenize": {"content": "Why?"},
    "/detokenize": {"tokens": [40, 41]},
    "/v1/detokenize": {"tokens": [40, 41]},
}


def fetch(url: str, body: dict | None = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return response.read().decode()


def reply_to(url: str, name: str) -> Any:
    """A stream's reply is the list of its events."""
    text = fetch(url + name.split()[0], REQUESTS[name])
    if not name.endswith("streamed"):
        return json.loads(text)
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.startswith("data: {")]
