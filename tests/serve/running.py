"""A real server process, and its clients."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import ollama
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.store.probes import ROOT


def user(text):
    return [{"role": "user", "content": text}]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Server:
    module = "colibri_jax"

    def __init__(self, *arguments, key="any"):
        self._folder, self._key = tempfile.TemporaryDirectory(), key
        self._log = Path(self._folder.name) / "log"
        self._script = Path(self._folder.name) / "script"
        with self._log.open("w") as log:
            command = [sys.executable, "-m", self.module, *map(str, arguments), "--port", "0"]
            self.process = subprocess.Popen(
                command, cwd=ROOT, stderr=log, env=os.environ | {"SCRIPT": str(self._script)}
            )

    def __enter__(self):
        try:
            self.port = int(until(lambda: self._alive() and re.search(r"listening on .*:(\d+)\n", self.log))[1])
            self.url = f"http://127.0.0.1:{self.port}"
            self.first_health = self.call("/health")
            until(lambda: self._alive() and self.call("/health")[0] == 200)
        except BaseException:
            self.process.kill()
            raise
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=self._key, max_retries=0)
        self.ollama = ollama.Client(self.url, headers={"authorization": f"Bearer {self._key}"})
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        log = self.log
        self._folder.cleanup()
        assert "Traceback" not in log, log

    @property
    def log(self):
        return self._log.read_text()

    def send(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"x-api-key": self._key, **(headers or {})}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        response = connection.getresponse()
        data = response.read().decode()
        connection.close()
        return response.status, json.loads(data) if response.headers["content-type"] == "application/json" else data

    def chat(self, text="why", **options):
        options = {"model": "colibri", "messages": user(text), "max_tokens": 8, "temperature": 0} | options
        return self.openai.chat.completions.create(**options)

    def metric(self, name, **labels):
        samples = (s for family in text_string_to_metric_families(self.call("/metrics")[1]) for s in family.samples)
        return sum(s.value for s in samples if s.name == f"colibri_{name}" and labels.items() <= s.labels.items())

    def _alive(self):
        assert self.process.poll() is None, self.log
        return True


class ScriptedServer(Server):
    module = "tests.serve.scripted"

    def says(self, text):
        """Each answer from now on, which then ends."""
        self._script.write_bytes(text.encode())
        return self

    def prompt_for(self, messages):
        return self.call("/detokenize", {"tokens": self.call("/tokenize", {"messages": messages})[1]["tokens"]})[1][
            "prompt"
        ]
