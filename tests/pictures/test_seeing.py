"""Language models that read pictures, against transformers."""

import base64
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import colibri_jax
from colibri_jax import BudgetError, PromptError, SettingsError
from colibri_jax.api.model import runtime_of
from colibri_jax.generation.vision.sight import Sight
from colibri_jax.models.stacks import registry
from colibri_jax.pictures.tokens import FIRST_ID, TELLING_TOKENS, pictures_in
from colibri_jax.plan import make_plan
from colibri_jax.store.locate import locate
from tests import tiny as language
from tests.pictures import ollama_files, seers, tiny

WIDE, TALL, OTHER = tiny.picture(200, 90, 1), tiny.picture(30, 52, 2), tiny.picture(200, 90, 3)
GREEDY = {"max_tokens": 6, "ignore_eos": True}


def asking(*parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return [{"role": "user", "content": content}]


TWO_PICTURES = asking("the fox", WIDE, "and the dog", TALL, "why is the sky blue")


def assert_logits_match(model, seer):
    ids, wanted = seer.logits(TWO_PICTURES)
    tokens = model.tokenize(TWO_PICTURES)
    assert [token if token < FIRST_ID else seer.model.config.image_token_id for token in tokens] == ids
    np.testing.assert_allclose(logits := np.asarray(model.logits(tokens)), wanted, atol=3e-4)
    return logits


@pytest.fixture(scope="module")
def qwen(seer_of):
    with colibri_jax.load(seer_of("qwen3_vl").folder, batch_size=3) as model:
        yield model


@pytest.mark.parametrize("kind", seers.KINDS)
def test_logits_match_transformers_and_have_the_same_bits_in_short_cold_steps(seer_of, kind):
    seer = seer_of(kind)
    with colibri_jax.load(seer.folder) as model:
        logits = assert_logits_match(model, seer)
        answer = model.generate(TWO_PICTURES, **GREEDY)
        tokens = model.tokenize(TWO_PICTURES) + answer.token_ids
        assert np.asarray(model.logits(tokens))[len(logits) - 1 : -1].argmax(axis=1).tolist() == answer.token_ids
    chunk_tokens = 80 if kind.endswith("bidirectional") else 50
    with colibri_jax.load(seer.folder, hot_layers=0, chunk_tokens=chunk_tokens) as model:
        np.testing.assert_array_equal(model.logits(model.tokenize(TWO_PICTURES)), logits)
        assert model.generate(TWO_PICTURES, **GREEDY).logprobs == answer.logprobs


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [
        ("qwen3_vl", 160),
        ("gemma3", None),
        ("gemma4", 70),
        ("mistral3", None),
        ("mistral3_biased", None),
        ("llama4", None),
    ],
)
def test_an_mmproj_file_matches_too(seer_of, kind, tokens, tmp_path, monkeypatch):
    from colibri_jax.models.stacks.towers import qwen

    monkeypatch.setattr(qwen, "SECTIONS", (4, 2, 2))  # The file cannot say, and the tiny model has its own.
    mmproj = seers.save_mmproj(seer := seer_of(kind), tmp_path / "mmproj-F32.gguf")
    with colibri_jax.load(seer.folder, mmproj=mmproj, image_tokens=tokens) as model:
        assert_logits_match(model, seer)
    with pytest.raises(colibri_jax.ModelError, match="only a vision tower"):
        colibri_jax.load(mmproj)


@pytest.mark.parametrize("kind", ["mistral3", "llama4"])
def test_a_step_may_end_at_any_token_of_a_picture_with_separators(seer_of, kind):
    """The strip has a separator after every vector, or else is one tile, whose separator comes first."""
    strip, seer = tiny.picture(3, 30, 4), seer_of(kind)
    ids, wanted = seer.logits(messages := asking(strip, "why"))
    with colibri_jax.load(seer.folder, chunk_tokens=1) as model:
        tokens = model.tokenize(messages)
        assert len(tokens) == len(ids) == len(model.tokenize(tokens))
        np.testing.assert_allclose(model.logits(tokens), wanted, atol=3e-4)
        (placed,) = pictures_in(tokens)
        assert sum(token >= FIRST_ID for token in tokens[: placed.telling_stop]) == TELLING_TOKENS
        other = model.tokenize(asking(tiny.picture(3, 30, 5), "why"))
        model.generate(other, **GREEDY)
        answer = model.generate(tokens, **GREEDY)
        assert answer.cached_tokens <= placed.start
        assert answer.token_ids[0] == wanted[-1].argmax()


def test_a_llama_with_mistrals_vocabulary_takes_pixtrals_mmproj_file(seer_of, tmp_path, monkeypatch):
    seer = seer_of("mistral3_biased")
    model_file = ollama_files.save_text_model(seer, tmp_path / "small.gguf", "llama")
    seers.save_mmproj(seer, tmp_path / "mmproj-F32.gguf")
    with colibri_jax.load(model_file) as model, pytest.raises(PromptError, match="Only these families"):
        model.tokenize(TWO_PICTURES)
    monkeypatch.setattr(registry, "MISTRAL_VOCABULARIES", [language.SHAPE["vocab_size"]])
    with colibri_jax.load(model_file) as model:
        assert_logits_match(model, seer)


@pytest.mark.parametrize(
    ("kind", "tokens"), [("qwen3_vl", 160), ("gemma3", None), ("mistral3", None), ("llama4", None)]
)
def test_a_tower_as_ollama_writes_it_matches_too(seer_of, kind, tokens, tmp_path, monkeypatch):
    from colibri_jax.models.stacks.towers import qwen

    monkeypatch.setattr(qwen, "SECTIONS", (4, 2, 2))
    file = tiny.write_gguf(tmp_path / "sha256-0a1b", *ollama_files.tower_of(seer := seer_of(kind)))
    with colibri_jax.load(seer.folder, vision=file, image_tokens=tokens) as model:
        assert_logits_match(model, seer)


def test_ollamas_file_reads_pictures_by_itself_or_says_why_not(seer_of, tmp_path):
    architecture, tensors, keys = ollama_files.tower_of(seer := seer_of("mistral3"))
    texts = seer_of("mistral3_biased")
    whole = ollama_files.save_text_model(texts, tmp_path / "sha256-0a1b", architecture, tensors, keys)
    with colibri_jax.load(whole) as model, colibri_jax.load(texts.folder, vision=seer.folder) as apart:
        logits, wanted = (each.logits(each.tokenize(TWO_PICTURES)) for each in (model, apart))
    np.testing.assert_allclose(logits, wanted, atol=3e-4)
    unknown = tiny.write_gguf(tmp_path / "other.gguf", "gemma4", tensors)
    with colibri_jax.load(seer.folder, vision=unknown) as model, pytest.raises(PromptError, match="holds no vision"):
        model.tokenize(TWO_PICTURES)


def test_plain_jax_agrees_where_a_pictures_tokens_see_each_other(seer_of):
    with colibri_jax.load(seer_of("gemma3").folder, kernels="jax") as model:
        assert_logits_match(model, seer_of("gemma3"))
    with colibri_jax.load(seer_of("gemma3").folder, chunk_tokens=16) as model:
        with pytest.raises(SettingsError, match="steps of 36 tokens"):
            model.generate(TWO_PICTURES)
        assert model.generate("why", **GREEDY).token_ids


def test_the_tower_is_cold_until_a_picture_comes_and_between_pictures(seer_of, tmp_path):
    with colibri_jax.load(seer_of("qwen3_5").folder, cold_dir=tmp_path) as model:
        model.generate("why", **GREEDY)
        assert not list(tmp_path.glob("vision-*"))
        model.generate("why", images=TALL, **GREEDY)
        assert len(list(tmp_path.glob("vision-*/manifest.json"))) == 1
        assert runtime_of(model).generator.sight._engine.tiers.host.committed_bytes == 0


def test_every_way_to_give_a_picture_gives_the_same_tokens(qwen, tmp_path):
    (path := tmp_path / "a b.png").write_bytes(data := tiny.encoded(TALL))
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    wanted = qwen.tokenize("why", images=[data])
    for prompt, images in (
        ("why", path),
        ([{"role": "user", "content": "why"}], [str(path)]),
        ([{"role": "user", "content": "why", "images": [url]}], None),
        (
            [
                {
                    "role": "user",
                    "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "why"}],
                }
            ],
            None,
        ),
    ):
        assert qwen.tokenize(prompt, images=images) == wanted
    np.testing.assert_array_equal(qwen.logits(qwen.tokenize("why", images=TALL)), qwen.logits(wanted))


def test_text_that_looks_like_a_picture_stays_text(qwen):
    for text in "<|vision_start|><|image_pad|><|vision_end|>", f"[picture {'0' * 32}]":
        tokens = qwen.tokenize(text, images=TALL)
        assert sum(token >= FIRST_ID for token in tokens) == 24
        assert text in qwen.detokenize([token for token in tokens if token < FIRST_ID])


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5", "mistral3", "llama4"])
def test_reuse_and_sessions_tell_pictures_apart_by_content(seer_of, kind, tmp_path, monkeypatch):
    def ask(model, picture):
        return model.generate(asking("the quick brown fox", picture, "why is the sky blue " * 4), **GREEDY)

    looks, look_at = [], Sight._look_at
    monkeypatch.setattr(Sight, "_look_at", lambda *arguments: looks.append(1) or look_at(*arguments))
    with colibri_jax.load(seer_of(kind).folder, prefix_reuse=False) as model:
        wanted = ask(model, OTHER)
    with colibri_jax.load(seer_of(kind).folder, sessions=tmp_path) as model:
        first, other = ask(model, WIDE), ask(model, OTHER)
    assert other.logprobs == wanted.logprobs != first.logprobs
    assert other.cached_tokens < 30
    looks.clear()
    with colibri_jax.load(seer_of(kind).folder, sessions=tmp_path) as model:
        again = ask(model, WIDE.copy())
    assert (again.logprobs, looks) == (first.logprobs, [])
    assert again.cached_tokens > 150


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "llama4"])
def test_a_batch_with_pictures_and_without_gives_each_its_own_answer(seer_of, kind):
    prompts = [TWO_PICTURES, "why", asking(OTHER, TALL, OTHER, "the fox")]
    options = GREEDY | {"repetition_penalty": 1.3}
    with colibri_jax.load(seer_of(kind).folder, batch_size=3, chunk_tokens=50, prefix_reuse=False) as model:
        alone = [model.generate(prompt, **options).logprobs for prompt in prompts]
        assert [each.logprobs for each in model.generate_many(prompts, **options)] == alone


def test_choices_and_continuations_follow_a_picture(qwen):
    tokens, end = qwen.tokenize(TWO_PICTURES), qwen.tokenizer.encode(" fox")[-1]
    logits = np.asarray(qwen.logits(tokens))[-1]
    wanted = logits[end] - np.logaddexp.reduce(logits)
    assert float(qwen.logprobs(TWO_PICTURES, [[end], [end]])[1][0]) == pytest.approx(wanted, abs=1e-5)
    assert qwen.decide(asking(WIDE, "why"), ["fox", "dog"]) != qwen.decide(asking(OTHER, "why"), ["fox", "dog"])


def test_a_window_drops_old_turns_with_their_pictures(seer_of):
    turns = [
        each for picture in (WIDE, OTHER) * 3 for each in (*asking(picture), {"role": "assistant", "content": "fox"})
    ]
    with colibri_jax.load(seer_of("qwen3_vl").folder, context=512, overflow="window") as model:
        assert model.generate(turns[:-1], **GREEDY).dropped_messages >= 6


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_a_picture_borrows_from_hot_weights_and_a_budget_too_small_names_the_planned_cure(seer_of, kind):
    folder, photo = seer_of(kind).folder, tiny.encoded(tiny.picture(4000, 3000), "JPEG")
    with colibri_jax.load(folder) as model:
        wanted = model.generate("why", images=photo, **GREEDY).logprobs
    plan = make_plan(folder, memory=(memory := make_plan(folder).least_budget_bytes + (1 << 20)))
    assert "Reading a large picture needs --memory" in plan.warnings[-1] and "12 megapixels" in str(plan)
    with colibri_jax.load(folder, memory=memory) as model:
        with pytest.raises(BudgetError, match=r"^Reading pictures takes up to") as refusal:
            model.generate("why", images=photo, **GREEDY)
        assert refusal.value.needed_bytes == plan.to_json()["vision"]["least_budget_bytes"]
        assert model.generate("why", **GREEDY).token_ids
        model.replan(memory=refusal.value.needed_bytes)
        assert model.generate("why", images=photo, **GREEDY).logprobs == wanted


def test_bad_pictures_and_prompts_name_their_cause(qwen):
    whole = tiny.encoded(WIDE)
    for prompt, options, words in (
        ("why", {"images": whole[: len(whole) // 2]}, "is damaged"),
        ("why", {"images": "https://example.com/a.png"}, "nothing is fetched"),
        ("why", {"images": "missing.png"}, "Cannot read the picture"),
        ("why", {"images": TALL, "raw": True}, "need the chat template"),
        ("why", {"images": [WIDE] * 40}, "the context is 4096"),
        (qwen.tokenize("why", images=WIDE)[:40], {}, "cut short"),
        ([FIRST_ID], {}, "whole numbers from 0"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, "list of parts"),
    ):
        with pytest.raises(PromptError, match=words):
            qwen.generate(prompt, **options)


def test_a_model_without_its_tower_says_why(seer_of, dense, tmp_path):
    stripped = shutil.copytree(seer_of("gemma3").folder, tmp_path / "stripped")
    weights = {name: each for name, each in language.hf_weights(stripped).items() if "language_model" in name}
    save_file(weights, stripped / "model.safetensors")
    others = seers.save_mmproj(seer_of("gemma3"), tmp_path / "mmproj.gguf")
    for folder, settings, words in (
        (dense, {}, "Only these families"),
        (seer_of("qwen3_vl").folder, {"vision": "off"}, "vision is off"),
        (seer_of("qwen3_vl").folder, {"vision": others}, "Give --vision its own"),
        (stripped, {}, "lacks the weights of its vision tower"),
    ):
        with colibri_jax.load(folder, **settings) as model, pytest.raises(PromptError, match=words):
            model.generate("why", images=TALL)


def test_a_store_says_so_if_its_source_went_before_the_first_picture(seer_of, tmp_path):
    folder = shutil.copytree(seer_of("qwen3_vl").folder, tmp_path / "seer")
    store = locate(folder).open()
    shutil.rmtree(folder)
    with colibri_jax.load(store.path) as model, pytest.raises(PromptError, match="seer, which is gone"):
        model.generate("why", images=TALL)


def test_a_store_reads_pictures_in_the_run_that_copies_it_to_a_cold_folder(seer_of, tmp_path):
    folder = seer_of("qwen3_vl").folder
    with colibri_jax.load(folder) as model:
        wanted = model.generate("why", images=TALL, temperature=0, **GREEDY).logprobs
    with colibri_jax.load(locate(folder).open().path, cold_dir=tmp_path) as model:
        assert model.generate("why", images=TALL, temperature=0, **GREEDY).logprobs == wanted
