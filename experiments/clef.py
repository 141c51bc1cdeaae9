"""Hold Clef's probabilities against llama-server's, on a tiny random model that llama.cpp's own converter converts.

python -m experiments.clef llama.cpp
"""

import argparse
import contextlib
import logging
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import colibri_jax
from colibri_jax.generation.questions.answers import probabilities_of
from experiments.client import Client
from experiments.harness import print_table
from experiments.peer_logits import must_run
from tests.encoders.tiny_clef import BODY, REQUESTS, Clef

TOLERANCE = 1e-3
START_S = 120

# The converter knows published vocabularies only, so it is told how this one splits words. Nothing else is changed.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
script, sys.argv = sys.argv[1] + "/convert_hf_to_gguf.py", sys.argv[1:]
runpy.run_path(script, run_name="__main__")
"""

Probabilities = Mapping[str, Mapping[str, float]]  # By question and label.


@contextlib.contextmanager
def llama_server(program: Path, model: Path) -> Iterator[Client]:
    """Without flash attention, which would round keys and values to 16 bits."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    tokens = BODY["max_position_embeddings"]
    options = "--host", "127.0.0.1", "--port", port, "-c", tokens, "-b", tokens, "-ub", tokens, "-np", 1, "-fa", "off"
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, (program, "-m", model, "-t", 1, *options))), stdout=log, stderr=log)
        try:
            client, deadline = Client(port, process.pid), time.monotonic() + START_S
            while not is_ready(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"llama-server did not start:\n{log.read()}")
                time.sleep(0.1)
            yield client
        finally:
            process.kill()
            process.wait()


def is_ready(client: Client) -> bool:
    try:
        return client.call("/health")[0] == 200
    except ConnectionError:
        return False


def by_label(answers: Mapping[str, dict[str, Any]]) -> Probabilities:
    return {name: probabilities_of(answer) for name, answer in answers.items()}


def distance(found: Probabilities, wanted: Probabilities) -> float:
    return max(abs(found[name][label] - share) for name, shares in wanted.items() for label, share in shares.items())


def differences(source: Path, program: Path, is_tied: bool) -> Iterator[tuple[str, int, Sequence[float]]]:
    """For each request: its name, its tokens, and how far the folder, the GGUF and the tests' oracle are off."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        oracle, gguf = Clef(Path(name) / "clef", is_tied=is_tied), Path(name) / "clef.gguf"
        options = "--outtype", "f32", "--outfile", gguf
        must_run(sys.executable, "-c", CONVERT, source, oracle.folder, *options)
        peer = stack.enter_context(llama_server(program, gguf))
        models = [
            stack.enter_context(colibri_jax.load(each, cold_dir=Path(name) / "cold")) for each in (oracle.folder, gguf)
        ]
        for request, (state, questions) in REQUESTS.items():
            status, reply = peer.call("/v1/systemone", {"state": state, "questions": questions})
            if status != 200:
                sys.exit(f"llama-server answered {status}: {reply}")
            found = [by_label(model.decide(state, questions=questions).answers) for model in models]
            found.append(oracle.probabilities(state, questions))
            distances = [distance(each, by_label(reply["answers"])) for each in found]
            yield request + ", tied" * is_tied, reply["usage"]["input_tokens"], distances


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="The folder with convert_hf_to_gguf.py.")
    parser.add_argument("--server", type=Path, help="llama-server, if it is not in that folder's build/bin.")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    program = arguments.server or arguments.source / "build/bin/llama-server"
    results = [row for is_tied in (False, True) for row in differences(arguments.source, program, is_tied)]
    rows = ((name, tokens, *(f"{each:.1e}" for each in distances)) for name, tokens, distances in results)
    print("The largest difference from llama-server in a probability:\n")
    print_table(("request", "tokens", "from the folder", "from the GGUF", "the tests' oracle"), rows)
    if not all(each <= TOLERANCE for _, _, distances in results for each in distances):
        sys.exit(f"A difference is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
