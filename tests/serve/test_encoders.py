"""Embeddings and reranking over HTTP, with the real clients, from a server that also chats and from one that cannot."""

import asyncio
import base64
import json

import numpy as np
import ollama
import openai
import pytest
from playwright.sync_api import expect

import colibri_jax
from colibri_jax.generation.encoders.embedding import EmbeddingOptions
from colibri_jax.generation.encoders.scheduler import EncoderJob
from colibri_jax.plan.footprint import MAX_TEXT_TOKENS, MAX_TEXTS
from colibri_jax.serve.encoders.requests import Tokenizing
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.service import Service
from colibri_jax.settings.schema import Serving
from tests.encoders import tiny
from tests.encoders.tiny_laya import save_laya
from tests.serve.running import Server, until, user

TEXTS = [text for text in tiny.TEXTS if text]
LONG = "the bird " * 100
QUERY = "the memory is fast"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("encoders")


@pytest.fixture(scope="module")
def embedder(folder):
    return tiny.save_embedder(folder / "embedder", normalize=False)


@pytest.fixture(scope="module")
def reranker(folder):
    return tiny.save_reranker(folder / "reranker")


@pytest.fixture(scope="module")
def together(talker, folder, embedder, reranker):
    """The main model's settings would each refuse or change a companion."""
    flags = "--context", 2048, "--hot-layers", 1, "--quantize", "q8_0", "--alias", "local", "--max-queue", 2
    others = f"{folder / 'reranker'},{save_laya(folder / 'decider')}"
    with Server("serve", talker, "--with", folder / "embedder", "--with", others, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def alone(folder, embedder):
    with Server("serve", folder / "embedder", "--trace", folder / "trace.jsonl") as server:
        yield server


def vectors(server, texts, model="embedder", **options):
    response = server.openai.embeddings.create(model=model, input=texts, **options)
    assert [each.index for each in response.data] == list(range(len(response.data)))
    return np.array([each.embedding for each in response.data])


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_openais_client_gets_the_vectors_of_sentence_transformers(together, alone, embedder):
    found, ids = vectors(together, TEXTS), embedder.tokenizer(TEXTS)["input_ids"]
    close(found, embedder.encode(TEXTS))
    for same in (
        vectors(alone, TEXTS),
        vectors(together, TEXTS, encoding_format="float"),
        vectors(together, ids),
        np.concatenate([vectors(together, TEXTS[0]), vectors(together, ids[1]), found[2:]]),
    ):
        assert np.array_equal(same, found)
    assert np.array_equal(vectors(together, TEXTS, dimensions=5), found[:, :5])
    response = together.openai.embeddings.create(model="embedder", input=TEXTS, encoding_format="base64")
    assert np.array_equal(np.frombuffer(base64.b64decode(response.data[0].embedding), "<f4"), found[0])
    assert response.usage.prompt_tokens == response.usage.total_tokens == sum(map(len, ids))


@pytest.mark.parametrize(
    ("given", "name"),
    [({"prompt_name": "query"}, "query"), ({"input_type": "query"}, "query"), ({"input_type": "document"}, "passage")],
)
def test_a_prompt_is_chosen_by_its_name_or_the_inputs_type(alone, embedder, given, name):
    close(vectors(alone, "the bird", extra_body=given), embedder.encode(["the bird"], prompt_name=name))


def test_a_long_text_is_refused_unless_it_may_be_cut(together, embedder):
    with pytest.raises(openai.BadRequestError, match=r"Text 2 has 202 tokens, but the context is 128.*--with"):
        vectors(together, ["a", LONG])
    status, body = together.call("/v1/embeddings", {"input": ["a", LONG], "truncate": True})
    assert (status, body["truncated"]) == (200, [1])
    close(body["data"][1]["embedding"], embedder.encode(LONG))


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/embeddings", {"input": LONG}),
        ("/v1/decide", {"prompt": LONG * 20, "choices": ["a", "b"]}),
        ("/v1/systemone", {"state": LONG * 20, "questions": {"q": {"type": "choice", "criteria": ["a", "b"]}}}),
    ],
)
def test_a_companion_says_that_the_context_flag_does_not_reach_it(together, route, body):
    error = together.call(route, body)[1]["error"]
    assert error["code"] == "context_length_exceeded" and "given with --with" in error["message"]


def test_ollamas_client_gets_unit_vectors_and_cuts_by_default(together, embedder):
    response = together.ollama.embed("embedder:latest", ["a", LONG], keep_alive="5m")
    close(response.embeddings, embedder.encode(["a", LONG], normalize_embeddings=True))
    assert response.prompt_eval_count == 3 + 128 and response.total_duration > 0
    cut = embedder.encode(["a"], normalize_embeddings=True, truncate_dim=8)
    close(together.ollama.embed("embedder", "a", dimensions=8).embeddings, cut)
    close(together.ollama.embeddings("embedder", LONG).embedding, embedder.encode(LONG))
    assert together.ollama.embed("embedder").embeddings == together.ollama.embeddings("embedder").embedding == []
    with pytest.raises(ollama.ResponseError, match="202 tokens"):
        together.ollama.embed("embedder", LONG, truncate=False)


def test_the_lists_tell_each_models_kind(together):
    kinds = {each.id: each.abilities[0] for each in together.openai.models.list()}
    assert kinds == dict.fromkeys(["talker", "colibri", "local"], "generate") | {
        "embedder": "embed",
        "reranker": "rerank",
        "decider": "decide",
    }
    assert together.openai.models.retrieve("embedder").max_model_len == 128
    shown = together.ollama.show("embedder")
    assert (shown.capabilities, shown.modelinfo["bert.embedding_length"]) == (["embedding"], 64)
    for route in ("/api/tags", "/api/ps"):
        kinds = {each["name"]: each["capabilities"][0] for each in together.call(route)[1]["models"]}
        assert [kinds[f"{name}:latest"] for name in ("talker", "embedder", "reranker")] == [
            "completion",
            "embedding",
            "reranking",
        ]


@pytest.mark.parametrize("route", ["/v1/rerank", "/rerank", "/v1/reranking", "/v2/rerank"])
def test_documents_are_ranked_as_by_a_cross_encoder(together, reranker, route):
    documents, expected = [TEXTS[0], *({"text": text} for text in TEXTS[1:])], reranker.rank(QUERY, TEXTS)
    results = together.call(route, {"query": QUERY, "documents": documents})[1]["results"]
    assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
    close([each["relevance_score"] for each in results], [each["score"] for each in expected])
    best = together.call(route, {"query": QUERY, "documents": documents, "top_n": 2, "return_documents": True})[1]
    assert best["results"] == [each | {"document": {"text": TEXTS[each["index"]]}} for each in results[:2]]
    assert together.call(route, {"query": QUERY, "documents": []})[1]["results"] == []


def test_a_document_is_cut_only_where_the_api_or_the_caller_asks(together, reranker):
    def score(route, **options):
        body = together.call(route, {"query": QUERY, "documents": [LONG], **options})[1]
        assert body["truncated"] == [0]
        return body["results"][0]["relevance_score"]

    status, body = together.call("/v1/rerank", {"query": QUERY, "documents": ["a", LONG]})
    assert status == 400 and "Document 2" in body["error"]["message"]
    close([score("/v2/rerank"), score("/v1/rerank", truncate=True)], [reranker.predict((QUERY, LONG))] * 2)
    close(score("/v2/rerank", max_tokens_per_doc=3), reranker.predict((QUERY, "the bird the")))


def test_a_name_chooses_the_model_and_an_unknown_one_is_refused(together):
    for name in ("", "colibri", "local", "text-embedding-3-small"):
        assert together.openai.embeddings.create(model=name, input="a").model == "embedder"
        assert name.startswith("text") or together.chat(model=name).model == "talker"
    with pytest.raises(openai.NotFoundError, match="embedder"):
        vectors(together, "a", model="nomic-embed-text")
    with pytest.raises(openai.BadRequestError, match=r"talker is a language model.*has embedder for that"):
        vectors(together, "a", model="talker")
    with pytest.raises(openai.BadRequestError, match=r"reranker is a reranker.*has talker for that"):
        together.chat(model="reranker")


CHAT = {"messages": user("why"), "max_tokens": 1}
GENERATING = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
    "/v1/responses/input_tokens": {"input": "a"},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/api/chat": CHAT,
    "/api/generate": {},
    "/completion": {"prompt": "a"},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
    "/tokenize": {"messages": user("why")},
    "/v1/decide": {"prompt": "a", "choices": ["a", "b"]},
    "/v1/systemone": {"state": "a", "questions": {"q": {"type": "noul", "instructions": "b"}}},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
}


@pytest.mark.parametrize("route", ["/v1/systemone", "/v1/decide"])
def test_a_decision_model_is_preferred_unless_the_language_model_is_named(together, route):
    for name, chosen in (("colibri", "decider"), ("talker", "talker")):
        assert together.call(route, GENERATING[route] | {"model": name})[1]["model"] == chosen


@pytest.mark.parametrize("route", GENERATING)
def test_an_embedder_refuses_all_else_in_each_apis_shape(alone, route):
    status, body = alone.call(route, GENERATING[route])
    assert status == (422 if route == "/v1/systemone" else 400)
    message = body["error"] if route.startswith("/api/") else body["error"]["message"]
    assert message.startswith("embedder is an embedder, so it cannot")
    assert body.get("type") == ("error" if route.startswith("/v1/messages") else None)


def test_a_language_model_says_how_to_add_an_embedder(server):
    with pytest.raises(openai.BadRequestError, match="add --with"):
        vectors(server, "a", model="text-embedding-3-small")
    with pytest.raises(ollama.ResponseError, match="add --with"):
        server.ollama.embed("nomic-embed-text", "a")


def test_what_any_model_has_works_on_an_embedder(alone, together, embedder, folder):
    ids = embedder.tokenizer("the bird")["input_ids"]
    for server in (alone, together):
        assert server.call("/tokenize", {"model": "embedder", "prompt": "the bird"})[1]["tokens"] == ids
        assert server.call("/detokenize", {"model": "embedder", "tokens": ids[1:-1]})[1]["prompt"] == "the bird"
    assert alone.call("/tokenizer_info")[1]["model_max_length"] == 128
    before = alone.metric("tokens_total", kind="prompt")
    request = alone.openai.embeddings.with_raw_response.create(model="", input="the bird").headers["x-request-id"]
    until(lambda: alone.metric("tokens_total", kind="prompt") == before + len(ids))
    until(lambda: request in (folder / "trace.jsonl").read_text())


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": []}, "empty list"),
        ({"input": [[3], []]}, "Text 2 cannot be used"),
        ({"input": [1, "a"]}, "Token ids"),
        ({"input": ["a", 1]}, "Text 2 must be"),
        ({"input": [[10**6]]}, "Token ids"),
        ({"input": "a", "dimensions": 65}, "from 1 to 64"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "prompt_name": "title"}, "no prompt called"),
        ({"input": "a", "prompt_name": "query", "input_type": "query"}, "Keep one"),
        ({"input": ["a"] * (MAX_TEXTS + 1)}, f"the limit is {MAX_TEXTS}"),
    ],
)
def test_a_bad_request_names_its_cause(alone, body, words):
    status, answer = alone.call("/v1/embeddings", body)
    assert status == 400 and words in answer["error"]["message"]


def test_the_tokens_of_a_request_are_limited():
    after_text = Tokenizing(lambda: False, lambda: None)
    after_text(MAX_TEXT_TOKENS)
    with pytest.raises(ApiError, match="tokens together"):
        after_text(1)


def test_the_memory_for_jobs_holds_two_of_the_largest_and_always_a_small_one(folder, embedder):
    async def scenario(service, runtime):
        job = runtime.embedding([[3]], EmbeddingOptions())
        largest = EncoderJob(
            [job.texts[0]._replace(tokens=job.texts[0].tokens * (MAX_TEXT_TOKENS // MAX_TEXTS))] * MAX_TEXTS
        )
        async with service.job_memory(runtime, [largest], 0), service.job_memory(runtime, [largest], 0):
            async with service.job_memory(runtime, [job], 0):
                pass
            with pytest.raises(ApiError, match="Try again"):
                await service.job_memory(runtime, [largest], 0).__aenter__()

    with colibri_jax.load(folder / "embedder") as model:
        (service := Service(Serving())).open(model, "embedder", {})
        asyncio.run(scenario(service, service.runtime))


def test_a_response_of_many_pieces_is_whole(alone):
    texts = [str(number % 7) for number in range(MAX_TEXTS)]
    found = vectors(alone, texts, encoding_format="float")
    assert np.array_equal(found, vectors(alone, texts[:7])[np.arange(MAX_TEXTS) % 7])


def test_bulk_work_holds_up_neither_a_chat_nor_a_query_and_ends_with_its_client(together):
    cancelled, done = (together.metric("answers_total", outcome=each) for each in ("cancelled", "done"))
    bulk = together.send("/v1/embeddings", {"input": ["the bird " * 63] * MAX_TEXTS})
    until(lambda: together.metric("running_answers") == 1)
    together.chat(max_tokens=2)
    vectors(together, "a")
    assert together.metric("running_answers") == 1
    bulk.close()
    until(lambda: together.metric("answers_total", outcome="cancelled") == cancelled + 1)
    until(lambda: together.metric("running_answers") == 0)
    assert together.metric("answers_total", outcome="done") == done + 2


def test_each_model_has_a_queue_of_its_own(together):
    body = {"query": "a", "documents": ["the bird " * 60] * 2000}
    waiting = [together.send("/v1/rerank", body) for _ in range(3)]
    until(lambda: together.metric("running_answers") == 3)
    status, answer = together.call("/v1/rerank", {"query": "a", "documents": ["b"]})
    assert (status, answer["error"]["code"]) == (429, "queue_full")
    assert len(vectors(together, "a")) == 1
    for connection in waiting:
        connection.close()
    until(lambda: together.metric("running_answers") == 0)


def test_the_page_says_what_an_embedder_is_for(browser, alone):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(alone.url)
    expect(page.locator("#purpose")).to_contain_text(f"{alone.url}/v1/embeddings")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#ask")).to_be_hidden()
    example = json.loads(page.locator("#purpose pre").inner_text().split("'")[-2])
    assert alone.call("/v1/embeddings", example)[0] == 200 and not faults
    page.close()
