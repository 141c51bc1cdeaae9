import json

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import Headers

from colibri_jax.api.chats.json_values import parse_json
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.guards import Guards
from colibri_jax.settings.schema import Serving
from tests.cli.test_commands import colibri
from tests.serve.running import Server, user

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def locked(talker, tmp_path_factory):
    (config := tmp_path_factory.mktemp("config") / "colibri.yaml").write_text(
        f"model: {talker}\ncontext: 256\nserver:\n  api_key: open-sesame\nmax_body: 32K\noverflow: window\n"
        "allow_hosts: [llm.example]\nallow_origins: http://localhost:3000\n"
    )
    with Server("--config", config, key="open-sesame") as running:
        yield running


def test_a_key_is_needed_for_all_but_health_and_the_page_and_is_never_logged(locked):
    with pytest.raises(openai.AuthenticationError):
        locked.openai.with_options(api_key="open-sesam").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        locked.anthropic.with_options(api_key="x").messages.count_tokens(model="colibri", messages=user("x"))
    paths = "/health", "/", "/metrics", "/status", "/nowhere"
    assert [locked.call(path, headers={"x-api-key": "é"})[0] for path in paths] == [200, 200, 401, 401, 401]
    assert locked.chat().choices and locked.anthropic.models.list().data
    assert "sesame" not in locked.log


def test_a_window_says_what_it_dropped(locked):
    messages = [{"role": role, "content": "the quick brown fox"} for role in ("user", "assistant") * 40][:-1]
    assert locked.chat(messages=messages).dropped_messages > 50
    assert locked.chat().dropped_messages == 0


def test_listening_beyond_loopback_takes_a_key(talker):
    assert "needs a key" in colibri("serve", talker, "--host", "0.0.0.0", status=1)[1]


def test_a_port_that_is_taken_gets_one_message(talker, server):
    assert "Cannot listen on" in colibri("serve", talker, "--port", server.port, status=1)[1]


def test_foreign_hosts_and_origins_are_refused_unless_they_are_allowed(server, locked):
    def answer(to, **headers):
        response = to.send("/v1/models", headers=headers).getresponse()
        return response.status, response.headers["access-control-allow-origin"]

    assert answer(server, host="llm.example") == answer(server, origin="http://localhost:3000") == (403, None)
    assert answer(server, origin=server.url) == answer(locked, host="llm.example:80") == (200, None)
    assert answer(locked, origin="http://localhost:3000") == (200, "http://localhost:3000")
    assert answer(locked, origin="null") == (403, None)


@pytest.mark.parametrize(
    ("address", "key", "host", "is_taken"),
    [
        ("127.0.0.1", None, "LOCALHOST.:1", True),
        ("127.0.0.1", None, "[::1]:8000", True),
        ("127.0.0.1", "key", "localhost.example", False),
        ("127.0.0.1", None, "a.example@localhost", False),
        ("127.0.0.1", None, "[", False),
        ("127.0.0.1", None, "", False),
        ("0.0.0.0", None, "192.0.2.7:8000", True),
        ("0.0.0.0", None, "a.example", False),
        ("0.0.0.0", "key", "a.example", True),
    ],
)
def test_the_hosts_that_are_the_servers_own(address, key, host, is_taken):
    guards, headers = Guards(Serving(host=address, api_key=key), address), Headers({"host": host})
    if is_taken:
        assert guards.check_host(headers) is None
    else:
        with pytest.raises(ApiError, match="does not answer to"):
            guards.check_host(headers)


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_arrives(locked):
    assert locked.call(CHAT, b"", {"content-length": str(1 << 40)})[0] == 413
    status, body = locked.call("/v1/messages", iter([b" " * 20_000] * 2))
    assert (status, body["type"], body["error"]["type"]) == (413, "error", "request_too_large")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"model": "\xff"}', "UTF-8"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[" * 9999, "nested more than 64"),
        (b"[" + b"[]," * 999_999, "more than 300000 values"),
        (b'"' * 3_000_000, "more than 300000 values"),
        (b'"' + b'\\"' * 1_000_000, "not valid JSON"),
    ],
    ids=lambda value: str(value[:16]),
)
def test_a_malformed_body_gets_its_cause(server, body, message):
    status, found = server.call(CHAT, body)
    assert (status, message in found["error"]["message"]) == (400, True), found


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    scalars | st.text('[{"\\,a é<', max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "role", "[", "0"]), inner),
    max_leaves=6,
)


@given(values)
def test_brackets_in_strings_are_no_nesting(value):
    deep = b"[" * 50 + json.dumps([value, "[" * 99]).encode() + b"]" * 50
    assert parse_json(b"\xef\xbb\xbf" + deep) == json.loads(deep)


BODIES = {
    CHAT: "messages stop seed n logit_bias tools tool_choice response_format top_logprobs chat_template_kwargs top_p",
    "/v1/completions": "prompt echo logprobs stop seed temperature suffix best_of",
    "/v1/messages": "messages system tools tool_choice thinking output_config stop_sequences top_k",
    "/v1/decide": "choices prompt messages raw",
    "/tokenize": "prompt messages",
    "/detokenize": "tokens",
}
VALID = {"messages": user("a"), "prompt": "a", "choices": ["a", "b"], "tokens": [1]}


@pytest.mark.parametrize("path", BODIES)
@given(data=st.data())
def test_no_value_of_any_parameter_is_the_servers_fault(server, path, data):
    keys = BODIES[path].split()
    body = {next(key for key in keys if key in VALID and key != "choices"): None, "choices": None}
    body = {key: VALID[key] for key in body if key in keys} | ({"max_tokens": 2} if "stop" in BODIES[path] else {})
    status, found = server.call(path, body | data.draw(st.dictionaries(st.sampled_from(keys), values, max_size=2)))
    assert status in (200, 400), found


def test_an_unknown_route_is_an_error_in_the_apis_shape(server):
    assert server.call("/v1/audio/speech", {})[1]["error"]["type"] == "not_found_error"
    assert server.call("/v1/messages")[0] == 405
