"""`colibri embed` and `colibri rerank`, and the other commands on an encoder."""

import argparse
import json
import re

import numpy as np
import pytest

from colibri_jax.cli import texts
from colibri_jax.cli.results import write_array
from colibri_jax.errors import ColibriError
from tests.cli.test_commands import colibri
from tests.encoders import tiny

LINES = [*tiny.TEXTS, *map(str, range(texts.BATCH_TEXTS))]
LONG = "the bird " * 100


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("encoders")


@pytest.fixture(scope="module")
def embedder(folder):
    return tiny.save_embedder(folder / "embedder")


def rows_of(out):
    return [json.loads(line) for line in out.splitlines()]


def read(path, data):
    path.write_bytes(data)
    with texts.opened_texts(argparse.Namespace(text=None, file=str(path), jsonl=False)) as items:
        return [(item.text, item.carried) for item in items]


def test_each_line_gets_its_vector_as_json_and_in_an_array(folder, embedder, tmp_path):
    rows = rows_of(colibri("embed", folder / "embedder", stdin="\n".join(LINES).encode())[0])
    found = np.array([row["embedding"] for row in rows], np.float32)
    assert [row["index"] for row in rows] == list(range(len(LINES)))
    np.testing.assert_allclose(found, embedder.encode(LINES), atol=1e-4)
    (tmp_path / "in.txt").write_bytes("\ufeff".encode() + "".join(f"{line}\r\n" for line in LINES).encode())
    flags = "--file", tmp_path / "in.txt", "--out", tmp_path / "out.npy", "--trace", tmp_path / "trace.jsonl"
    colibri("embed", folder / "embedder", *flags, "--hot-layers", 0)
    assert np.array_equal(np.load(tmp_path / "out.npy"), found)
    assert "embedder" in colibri("trace", tmp_path / "trace.jsonl")[0]


def test_the_options_shape_the_vectors(folder, embedder):
    flags = "--prompt-name", "query", "--dimensions", 8, "--truncate", "--json"
    result = json.loads(colibri("embed", folder / "embedder", "--text", "a", "--text", LONG, *flags)[0])
    expected = embedder.encode(["a", LONG], prompt_name="query", truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose([row["embedding"] for row in result["data"]], expected, atol=1e-4)
    assert [row["truncated"] for row in result["data"]] == [False, True]
    assert (result["texts"], result["truncated_texts"]) == (2, 1)


def test_a_line_that_is_too_long_is_named_and_no_object_is_begun(folder, embedder):
    out, err = colibri("embed", folder / "embedder", "--json", stdin="\n".join([*LINES, LONG]).encode(), status=1)
    assert not out and f"Line {len(LINES) + 1} of standard input has 202 tokens" in err


def test_an_error_leaves_the_earlier_array_and_nothing_else(tmp_path):
    def failing():
        yield np.ones((2, 3), np.float32)
        raise KeyboardInterrupt

    np.save(path := tmp_path / "out.npy", [7])
    with pytest.raises(KeyboardInterrupt):
        write_array(path, failing())
    assert np.load(path) == [7] and list(tmp_path.iterdir()) == [path]


def test_blank_lines_are_kept_with_one_warning(tmp_path, caplog):
    assert [text for text, _ in read(tmp_path / "in.txt", b"a\n\n \nb")] == ["a", "", " ", "b"]
    assert ["Line 2 of" in message for message in caplog.messages] == [True]


def test_lines_of_json_keep_their_ids(tmp_path):
    data = b'\xef\xbb\xbf{"text": "a\\nb", "id": 7, "more": 1}\r\n\r\n"c"\r\n'
    assert read(tmp_path / "in.jsonl", data) == [("a\nb", {"id": 7}), ("c", {})]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("in.txt", b"", "There is no text"),
        ("in.txt", "a\nb\xe9".encode("latin-1"), "Line 2 of .* is not UTF-8"),
        ("in.txt", "a".encode("utf-16-le"), "Line 1 of .* is not UTF-8"),
        ("in.txt", b"a" * (texts.MAX_LINE_CHARACTERS + 1), "the limit"),
        ("in.jsonl", b'"a"\nb', "Line 2 of .* is not valid JSON"),
        ("in.jsonl", b'{"body": "a"}', "Line 1 of .* must be a string"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, data, words):
    with pytest.raises(ColibriError, match=words):
        read(tmp_path / name, data)


def test_rerank_orders_the_texts_of_all_batches_as_a_cross_encoder(folder):
    oracle, lines = tiny.save_reranker(folder / "reranker"), list(filter(None, LINES))
    out, _ = colibri("rerank", folder / "reranker", "--query", "the bird", stdin="\n".join(lines).encode())
    rows, expected = rows_of(out), oracle.predict([("the bird", line) for line in lines])
    assert [row["text"] for row in rows] == [lines[row["index"]] for row in rows]
    np.testing.assert_allclose([row["score"] for row in rows], expected[[row["index"] for row in rows]], atol=1e-4)
    np.testing.assert_allclose([row["score"] for row in rows], np.sort(expected)[::-1], atol=1e-4)


def test_a_budget_too_small_for_all_is_refused_before_an_import_with_the_one_that_plan_names(
    dense, folder, embedder, tmp_path
):
    flags = dense, "--with", folder / "embedder", "--memory", "100M", "--cold-dir", tmp_path / "cold"
    err = colibri("serve", *flags, "--port", 0, status=1)[1]
    named = int(re.search(r"and embedder with these settings, the smallest that works is --memory (\d+)M", err)[1])
    assert not list(tmp_path.rglob("*.json"))
    plan = json.loads(colibri("plan", *flags, "--json")[0])
    assert [each["model"] for each in plan["companions"]] == ["embedder"]
    assert abs(int(re.search(r"also imports .* --memory (\d+)M", " ".join(plan["warnings"]))[1]) - named) <= 16


@pytest.mark.parametrize("command", [["run", "--prompt", "a"], ["chat"], ["bench"], ["rerank", "--query", "a"]])
def test_the_commands_for_other_kinds_refuse_an_embedder(folder, embedder, command):
    assert "embedder is an embedder, so it cannot" in colibri(*command, folder / "embedder", status=1)[1]
