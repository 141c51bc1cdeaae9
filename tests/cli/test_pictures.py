"""`run`, `plan` and `chat` with pictures."""

import json
import signal

import pytest
from PIL import Image

import colibri_jax
from colibri_jax.cli import chat
from colibri_jax.cli.main import main
from colibri_jax.cli.progress import ProgressDisplay
from tests.cli.test_commands import colibri, start
from tests.pictures import tiny

PHOTO = tiny.picture(30, 52)


def test_plan_times_a_picture_and_run_edits_one_as_the_library_does(painter, tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    flags = "--size", "96x64", "--steps", 3
    plan = json.loads(colibri("plan", painter[0], *flags, "--json")[0])
    assert plan["image"]["steps"] == 3 and plan["image"]["seconds"] > 0
    flags += "--seed", 5, "--image", tmp_path / "photo.png", "--resolution", 64, "--out", tmp_path / "fox.png"
    out, err = colibri("run", painter[0], "--prompt", "A fox", *flags, "--json")
    assert "denoise: 2 of 3 steps" in err
    with colibri_jax.load(painter[0]) as model:
        wanted = model.generate_image("A fox", size=(96, 64), steps=3, seed=5, images=PHOTO, resolution=64)
    assert Image.open(json.loads(out)["path"]).tobytes() == wanted.tobytes()


def test_ctrl_c_ends_a_picture_and_leaves_its_file_alone(painter, tmp_path):
    (path := tmp_path / "fox.png").write_text("earlier")
    ignoring = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    process = start("run", painter[0], "--prompt", "A fox", "--size", "512x512", "--steps", 250, "--out", path)
    signal.signal(signal.SIGINT, ignoring)
    assert any(line.startswith(b"denoise") for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, path.read_text(), len(list(tmp_path.iterdir()))) == (130, "earlier", 1)


@pytest.mark.parametrize(
    ("is_painter", "flags", "words"),
    [
        (True, [], "--out FILE.png"),
        (True, ["--out", "a.txt"], "must end in one of"),
        (True, ["--out", "missing/a.png"], "its folder is missing"),
        (True, ["--out", "a.png", "--top-k", "3"], "takes no --top-k"),
        (True, ["--out", "a.png", "--size", "770x512"], "nearest is 768x512"),
        (True, ["--out", "a.png", "--image", "missing.png"], "Cannot read the picture"),
        (True, ["--out", "a.png", "--prompt", " "], "Describe the picture"),
        (True, ["--out", "a.png", *["--image", "photo.png"] * 17], "17 pictures to edit"),
        (True, ["--out", "a.png", "--image", "photo.png", "--resolution", "4096"], "Lower the resolution"),
        (True, ["--out", "a.png", "--denoiser", "."], "is a folder"),
        (False, ["--image", "photo.png", "--raw"], "Drop --raw"),
        (False, ["--out", "a.png"], "cannot make pictures"),
    ],
)
def test_run_refuses_before_it_imports(painter, dense, tmp_path, monkeypatch, capsys, is_painter, flags, words):
    monkeypatch.chdir(tmp_path)
    PHOTO.save("photo.png")
    monkeypatch.setattr("colibri_jax.cli.process.prepare_process", lambda quiet: None)
    assert main(["run", str(painter[0] if is_painter else dense), "--prompt", "A fox", "--cold-dir", "cold", *flags])
    assert words in capsys.readouterr().err
    assert not list(tmp_path.rglob("manifest.json"))


def test_a_chat_takes_dropped_files_and_keeps_them_past_a_stopped_question(seer_of, tmp_path, monkeypatch):
    def show(stream):
        if not counts:
            stream.cancel()
        list(stream)
        counts.append(stream.completion.prompt_tokens)
        return stream.completion

    counts, paths = [], [tmp_path / "my photo.png", tmp_path / "b.png"]
    for path in paths:
        PHOTO.save(path)
    monkeypatch.setattr(chat, "_show", show)
    with colibri_jax.load(seer_of("qwen3_vl").folder) as model:
        talk = chat._Chat(model, {"max_tokens": 1, "ignore_eos": True}, None, None)
        for line in f"/image {paths[0].as_uri()} '{paths[1]}'", "what", "why":
            talk.take(line, ProgressDisplay())
        assert counts[1] == len(model.tokenize("why", images=paths))


def test_a_named_chat_keeps_its_picture(seer_of, tmp_path):
    PHOTO.save(path := tmp_path / "my photo.png")
    folder, flags = seer_of("qwen3_vl").folder, ("--max-tokens", 4, "--ignore-eos", "--temperature", 0)
    command = "chat", folder, *flags, "--sessions", tmp_path, "--session"
    whole, err = colibri(*command, "whole", stdin=f"/image nothing.png\n/image '{path}'\nwhy\nfox\n".encode())
    assert "Cannot read the picture" in err
    first, _ = colibri(*command, "parts", "--image", path, stdin=b"why\n")
    assert colibri("run", folder, *flags, "--prompt", "why", "--image", path)[0] == first
    path.unlink()
    assert first + colibri(*command, "parts", stdin=b"fox\n")[0] == whole
