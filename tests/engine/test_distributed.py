"""Experts spread over several processes on loopback, and over several CPU devices."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import colibri_jax
from colibri_jax.errors import SettingsError
from colibri_jax.store.locate import locate
from tests import tiny

PROMPT = list(range(5, 45))
LEAD = f"""
import json, sys, numpy, colibri_jax
with colibri_jax.load(sys.argv[1], **json.loads(sys.argv[2])) as model:
    logits = numpy.asarray(model.logits({PROMPT})).tobytes().hex()
    answer = model.generate({PROMPT}, max_tokens=12, ignore_eos=True, temperature=3.0, seed=0)
    held = sorted({{row["expert"] for row in model.blocks().records}} - {{None}})
print(json.dumps([logits, answer.logprobs, answer.disk_read_bytes, held]))
"""
COMMAND = "-m", "colibri_jax"
SLOW_TO_REPORT = """
import runpy, time
from colibri_jax.errors import StoreError
StoreError.__str__ = lambda error, delays=[4, 0]: time.sleep(delays.pop() if delays else 0) or error.args[0]
runpy.run_module("colibri_jax", run_name="__main__")
"""


@pytest.fixture
def start():
    started = []

    def start(*arguments, **environment):
        command, pipes = [sys.executable, *map(str, arguments)], dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(command, text=True, env=os.environ | environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def coordinator():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def host(start, command, model, coordinator, count, index, *more, program=COMMAND):
    flags = "--coordinator", coordinator, "--num-hosts", count, "--host-index", index, "--threads", 1
    return start(*program, command, model, *flags, *more)


def result(process):
    output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return json.loads(output)


def alone(model, **settings):
    with colibri_jax.load(model, **settings) as loaded:
        logits = np.asarray(loaded.logits(PROMPT)).tobytes().hex()
        return [logits, list(loaded.generate(PROMPT, max_tokens=12, ignore_eos=True, temperature=3.0, seed=0).logprobs)]


@pytest.mark.parametrize(("count", "flags"), [(2, ()), (3, ("--hot-layers", 0, "--chunk-tokens", 16))])
def test_several_processes_give_the_bits_of_one(moe, start, coordinator, count, flags):
    expected = alone(moe)
    others = [host(start, "run", moe, coordinator, count, index, *flags) for index in range(1, count)]
    lead = start("-c", LEAD, moe, json.dumps({"coordinator": coordinator, "num_hosts": count, "threads": 1}))
    *found, read_bytes, held = result(lead)
    assert found == expected
    assert (held, read_bytes > 0) == (list(range(0, 8, count)), bool(flags))
    assert [other.wait(30) for other in others] == [0] * len(others)


@pytest.mark.parametrize("settings", [{}, {"kernels": "jax", "device_memory": "100K", "hot_layers": 1}], ids=str)
def test_several_devices_give_the_bits_of_one(moe, start, settings):
    expected = alone(moe, kernels=settings.get("kernels"))
    *found, _, held = result(start("-c", LEAD, moe, json.dumps(settings | {"devices": 3}), JAX_NUM_CPU_DEVICES="3"))
    assert (found, held) == (expected, [0, 3, 6])


@pytest.mark.parametrize("second", [COMMAND, ("-c", SLOW_TO_REPORT)], ids=["in step", "host 0 ends first"])
def test_hosts_with_different_stores_all_say_so(moe, tmp_path, start, coordinator, second):
    tiny.save_hf(tmp_path, "granitemoe", seed=1)
    stores = [locate(model).open().path for model in (moe, tmp_path)]
    for process in [
        host(start, "run", stores[index], coordinator, 2, index, "--prompt", "Hi", program=program)
        for index, program in enumerate((COMMAND, second))
    ]:
        errors = process.communicate(timeout=120)[1]
        assert (process.returncode, "Host 1 holds another store" in errors) == (1, True), errors


@pytest.mark.parametrize(("victim", "how"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (0, signal.SIGSTOP)])
def test_a_host_that_dies_or_freezes_ends_the_run_clearly(moe, start, coordinator, victim, how):
    store = locate(moe).open().path
    hosts = [host(start, "serve", store, coordinator, 2, index, "--port", 0) for index in range(2)]
    assert any(line.startswith("serving") for line in hosts[0].stderr)
    time.sleep(1)
    sockets = [each for process in hosts for each in psutil.Process(process.pid).net_connections()]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
    hosts[victim].send_signal(how)
    assert hosts[1 - victim].wait(30) == 1
    assert "start all hosts again" in hosts[1 - victim].stderr.read().splitlines()[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hosts": 2}, "needs a coordinator"),
        ({"num_hosts": 2, "host_index": 1}, "Only host 0 answers"),
        ({"coordinator": "localhost"}, "not an address and a port"),
    ],
)
def test_settings_that_make_no_run_are_refused(moe, settings, message):
    with pytest.raises(SettingsError, match=message):
        colibri_jax.load(moe, **settings)
