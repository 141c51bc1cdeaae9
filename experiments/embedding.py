"""Texts a second beside llama.cpp and sentence-transformers, with the same weights, texts and threads.

python -m experiments.embedding LLAMA_CPP_SOURCE LLAMA_CPP_BIN

We and llama.cpp answer `/v1/embeddings` on loopback, from one GGUF. sentence-transformers is called in this process.
Each peer gets the best of its settings below, and we get our defaults.
"""

import argparse
import base64
import contextlib
import itertools
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from colibri_jax.lab.prose import prose
from colibri_jax.machine.cpu import thread_count
from experiments.client import Client, serving
from experiments.harness import print_table, run

TARGET = 1.25
MODELS = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "answerdotai/ModernBERT-base"
PRECISIONS = {"f32": "float32", "f16": "float16", "q8_0": None}  # As GGUF and torch name them.
WORDS = {"sentences": (4, 30), "passages": (30, 150)}  # The least and the most in a text.
LLAMA_FLAGS = [("-np", slots, "-fa", flash) for slots in ("1", "8", "32") for flash in ("on", "off")]
LONGEST_TEXT = 512  # In tokens. No text is cut.
BATCH_SIZES = 8, 32, 128
WORK = 1e11  # Words times the weights in layers, for one run. It takes a few seconds.

Embed = Callable[[list[str]], NDArray[np.float32]]


def texts_of(kind: str, words: int, seed: int) -> list[str]:
    """Of mixed lengths, with about so many words together."""
    least, most = WORDS[kind]
    lengths = np.random.default_rng(seed).integers(least, most + 1, max(2 * words // (least + most), 8))
    stream = iter(prose(int(lengths.sum()), skip=1000 * seed).split())
    return [" ".join(itertools.islice(stream, length)) for length in lengths]


def over_http(client: Client) -> Embed:
    def embed(texts: list[str]) -> NDArray[np.float32]:
        status, reply = client.call("/v1/embeddings", {"input": texts, "encoding_format": "base64"})
        if status != 200:
            sys.exit(f"The server answered {status}: {reply}")
        return np.stack([np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in reply["data"]])

    return embed


@contextlib.contextmanager
def llama_server(folder: Path, model: Path, threads: int, flags: Sequence[str]) -> Iterator[Embed]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    context = LONGEST_TEXT * int(flags[flags.index("-np") + 1])
    command = [folder / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", port, "-t", threads, *flags]
    command += ["--embeddings", "--pooling", "mean", "-c", context, "--cache-ram", 0, "--log-disable"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            client = Client(port, process.pid)
            while not _is_up(client):
                if process.poll() is not None:
                    sys.exit(f"llama-server ended with status {process.returncode}.")
                time.sleep(0.05)
            yield over_http(client)
        finally:
            process.kill()


def texts_s(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.2)  # The last one's threads stop spinning.
    started = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - started)


def warm_texts_s(embed: Embed, texts: list[str]) -> float:
    embed(texts[:4])
    return texts_s(embed, texts)


def rows(name: str, precision: str, model: Path, arguments: argparse.Namespace) -> Iterator[Sequence[object]]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads := thread_count())
    exact, dtype = SentenceTransformer(name, device="cpu"), PRECISIONS[precision]
    peer = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": dtype}) if dtype else None
    for each in filter(None, (exact, peer)):
        each.max_seq_length = LONGEST_TEXT
    words = int(WORK / sum(each.numel() for key, each in exact.named_parameters() if "layer" in key))

    def in_batches(size: int) -> Embed:
        return lambda texts: peer.encode(texts, batch_size=size)

    def trial_of(flags: Sequence[str], texts: list[str]) -> float:
        with llama_server(arguments.bin, model, threads, flags) as embed:
            return warm_texts_s(embed, texts)

    for kind in WORDS:
        trial = texts_of(kind, words // 3, seed=0)
        flags = max(LLAMA_FLAGS, key=lambda flags: trial_of(flags, trial))
        with serving(model) as client, llama_server(arguments.bin, model, threads, flags) as llama:
            arms = {"own": over_http(client), "llama": llama}
            if peer:
                arms["torch"] = max(map(in_batches, BATCH_SIZES), key=lambda embed: warm_texts_s(embed, trial))
            ours, _ = arms["own"](trial), llama(trial)
            runs = [texts_of(kind, words, seed) for seed in range(1, arguments.runs + 1)]
            rates = [{arm: texts_s(embed, texts) for arm, embed in arms.items()} for texts in runs]
        own, *peers = (median(each[arm] for each in rates) for arm in arms)
        cosine = (ours * exact.encode(trial, normalize_embeddings=True)).sum(axis=1).min()
        figures = [f"{rate:.3g}" for rate in (own, *peers)] + [""] * (2 - len(peers))
        ratio = f"{own / max(peers):.2f}x{'' if own >= TARGET * max(peers) else ', missed'}"
        yield name.partition("/")[2], precision, kind, *figures, ratio, f"{cosine:.5f}", f"`{' '.join(flags)}`"


def all_rows(arguments: argparse.Namespace) -> Iterator[Sequence[object]]:
    from sentence_transformers import SentenceTransformer

    for name, precision in itertools.product(arguments.models, arguments.precisions):
        with tempfile.TemporaryDirectory() as folder:
            SentenceTransformer(name, device="cpu").save(folder, create_model_card=False)  # Without any other head.
            script, model = arguments.source / "convert_hf_to_gguf.py", Path(folder) / "model.gguf"
            if (done := run([sys.executable, script, folder, "--outfile", model, "--outtype", precision])).returncode:
                sys.exit(f"The converter failed:\n{done.stderr[-2000:]}")
            yield from rows(name, precision, model, arguments)


def _is_up(client: Client) -> bool:
    try:
        return client.call("/health")[0] == 200
    except OSError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="llama.cpp's source, for its converter.")
    parser.add_argument("bin", type=Path, help="The folder of its llama-server.")
    parser.add_argument("--models", nargs="+", default=MODELS, help="Embedders with mean pooling.")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--runs", type=int, default=3)
    header = "model", "weights", "texts", "colibri_jax", "llama.cpp", "sentence-transformers", "ratio", "least cosine"
    print_table([*header, "llama.cpp's flags"], all_rows(parser.parse_args()))


if __name__ == "__main__":
    main()
