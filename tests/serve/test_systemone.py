"""`/v1/systemone`, through TypeSafe's own client."""

import asyncio
import json
import math

import pytest
import typesafe_sdk as typesafe

import colibri_jax
from colibri_jax.serve.uploads import zstd
from tests.encoders.tiny_laya import save_laya
from tests.generation.questions.samples import QUESTIONS, STATE
from tests.serve.running import Server, user

PATH = "/v1/systemone"
NOUL = {"q": {"type": "noul", "instructions": "So?"}}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(32)


def options_for(server):
    return {"api_key": "any", "base_url": server.url, "retry": typesafe.RetryPolicy(max_retries=0), "timeout": 120}


def answers_of(response):
    return response.model_dump(mode="json")["answers"]


@pytest.fixture
def client(server):
    with typesafe.TypeSafeClient(**options_for(server)) as opened:
        yield opened


@pytest.fixture(scope="module")
def decider(tmp_path_factory):
    """A server of a decision model, and the same model in the library."""
    folder = save_laya(tmp_path_factory.mktemp("laya"))
    with colibri_jax.load(folder) as model, Server("serve", folder) as running:
        yield running, model


@pytest.fixture(params=["language model", "decision model"])
def either(request):
    if request.param == "decision model":
        return request.getfixturevalue("decider")
    return request.getfixturevalue("server"), request.getfixturevalue("library")


def test_the_client_gets_the_librarys_answers_under_its_default_name(either):
    server, library = either
    expected, before = library.decide(STATE, questions=QUESTIONS), server.metric("responses_total", route=PATH)
    kinds = {"choice": typesafe.Choice, "score": typesafe.Score, "noul": typesafe.Noul}
    with typesafe.TypeSafeClient(**options_for(server)) as client:
        found = client.system_one(STATE, {name: kinds[each["type"]](**each) for name, each in QUESTIONS.items()})
    assert answers_of(found) == expected.answers
    assert found.scores["urgency"].legend[1] == {"by": "Friday"}
    assert (found.usage.input_tokens, found.usage.output_tokens) == (expected.usage["input_tokens"], 0)
    body = found.raw_http_response.json()
    assert (body["id"], body["provider"], body["truncated"]) == (found.request_id, "colibri", False)
    assert found.model == server.openai.models.list().data[0].id
    assert server.metric("responses_total", route=PATH) == before + 1


def test_the_async_client_asks_side_by_side(either):
    async def ask():
        async with typesafe.AsyncTypeSafeClient(**options_for(server)) as client:
            return await asyncio.gather(*(client.system_one(state, QUESTIONS) for state in states))

    server, library = either
    states = ["why", ["the", "sky"], STATE]
    expected = [library.decide(state, questions=QUESTIONS).answers for state in states]
    assert list(map(answers_of, asyncio.run(ask()))) == expected


def test_plain_choices_are_one_question_to_a_decision_model(decider):
    server, library = decider
    choices = ["billing", "support"]
    for given, state in ({"prompt": "why"}, "why"), ({"messages": user("why")}, user("why")):
        expected = library.decide(state, questions={"q": {"type": "choice", "criteria": choices}}).answers["q"]
        decision, (status, body) = (
            library.decide(state, choices),
            server.call("/v1/decide", given | {"choices": choices}),
        )
        assert (status, body["choice"], body["truncated"]) == (200, expected["choice"], False)
        assert body["probabilities"] == decision.probabilities == expected["probabilities"]
        assert math.exp(body["logprobs"]["support"]) == pytest.approx(expected["probabilities"]["support"])
    long = {"prompt": "why " * 2000, "choices": choices}
    for body, message in (long, "truncate"), ({"prompt": [1, 2], "choices": choices}, "a text or messages"):
        status, refusal = server.call("/v1/decide", body)
        assert status == 400 and message in refusal["error"]["message"]
    assert server.call("/v1/decide", long | {"truncate": True})[1]["truncated"]


def test_a_repeated_choice_is_refused_alike_by_any_model(either):
    status, body = either[0].call("/v1/decide", {"prompt": "why", "choices": ["a", "b", "a"]})
    assert (status, body["error"]["message"], body["error"]["param"]) == (400, "The choice 'a' is there twice.", None)


def test_it_lists_the_models_that_other_clients_see_and_each_can_be_asked(client, server):
    names = [model.name for model in client.models.list().models]
    assert names == [model.id for model in server.openai.models.list()]
    single = {"q": typesafe.Choice(criteria={"only": None})}
    assert {client.system_one("a", single, model=name).choices["q"].choice for name in names} == {"only"}
    with pytest.raises(typesafe.TypeSafeNotFoundError, match="no model 'other'"):
        client.system_one("a", single, model="other")


def test_a_long_state_comes_compressed_and_is_refused_or_cut(client, library):
    with pytest.raises(typesafe.TypeSafeUnprocessableEntityError, match=r"state has 3000 tokens.* of the 1024"):
        client.system_one("Z" * 3000, NOUL)
    response = (found := client.system_one("Z" * 3000, NOUL, extra_body={"truncate": True})).raw_http_response
    assert (response.request.headers["content-encoding"], response.json()["truncated"]) == ("zstd", True)
    assert answers_of(found) == library.decide("Z" * 3000, questions=NOUL, truncate=True).answers


def test_what_needs_images_is_refused(client, server):
    for state, questions in (typesafe.Image(PNG), NOUL), ("a", {"dog": typesafe.Box(instructions="The dog")}):
        with pytest.raises(typesafe.TypeSafeUnprocessableEntityError, match="text only"):
            client.system_one(state, questions)
    for key, message in ("assets", "text only"), ("images", "not supported"):
        status, body = server.call(PATH, {"state": "a", "questions": NOUL, key: {"a": {"data_base64": "AA=="}}})
        assert status == 422 and message in body["error"]["message"]


def test_a_refusal_has_the_place_of_the_fault(server):
    status, body = server.call(PATH, {"state": "a", "questions": {"q": {"type": "score"}}})
    assert (status, body["detail"][0]["loc"]) == (422, ["body", "questions", "q", "criteria"])
    assert body["error"]["param"] == "questions.q.criteria"


def test_questions_that_would_hold_too_much_memory_in_the_queue_are_refused(server):
    def status_for(count):
        questions = {"q": {"type": "choice", "criteria": {"only": ["😀" + "a" * 100] * count}}}
        return server.call(PATH, json.dumps({"state": "a", "questions": questions}))[0]

    assert (status_for(1000), status_for(30_000)) == (200, 400)


def test_a_compressed_body_is_held_to_the_limit_once_expanded(server):
    def outcome(data, encoding="zstd"):
        status, body = server.call("/tokenize", data, {"content-encoding": encoding})
        return status, body.get("count") or body["error"]["message"][:22]

    frames = zstd.compress(b'{"prompt": ') + zstd.compress(b'"ZZZ"}')
    assert outcome(frames) == (200, server.call("/tokenize", {"prompt": "ZZZ"})[1]["count"])
    assert outcome(frames[:-2]) == outcome(b"junk") == outcome(frames * 33) == (400, "The body cannot be exp")
    assert outcome(zstd.compress(b" " * 4_000_000) + frames) == outcome(frames)
    assert outcome(zstd.compress(b" " * 5_000_000)) == (413, "The body is larger tha")
    assert outcome(frames, "br") == (415, "The body is encoded as")


@pytest.mark.parametrize("encoding", ["utf-8", "gzip", "zstd"])
def test_plain_json_is_read_whatever_its_encoding_is_called(server, encoding):
    expected = server.call("/tokenize", {"prompt": "ZZZ"})
    for start in b"", b"\xef\xbb\xbf\r\n ":
        assert server.call("/tokenize", start + b'{"prompt": "ZZZ"}', {"content-encoding": encoding}) == expected
