"""What a response holds while its client does not read."""

import asyncio
import socket

import pytest
import uvicorn

from colibri_jax.api.chats.chat import Chat
from colibri_jax.generation.answer import Extras
from colibri_jax.machine.worker import Worker
from colibri_jax.notation.sizes import MIB
from colibri_jax.plan import footprint
from colibri_jax.serve import connection
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.openai.requests import TextRequest
from colibri_jax.serve.replies import JsonReply
from colibri_jax.serve.service import Service
from colibri_jax.settings.schema import Serving, Settings
from tests.serve.running import user


@pytest.fixture
def service(library):
    service = Service(Serving())
    service.open(library, "talker", {})
    return service


def test_an_echo_is_charged_for_each_choice(service):
    text = "the lazy dog " * 50
    order = TextRequest(prompt=text, n=64, echo=True, max_tokens=0).writer(service.builder).order
    assert order.response_bytes >= 64 * len(text)


def test_the_budget_counts_the_memory_that_tokenizing_gives_the_template(service, monkeypatch):
    def counted():
        return footprint.server_bytes(service.runtime.store.outline, Settings(context=1024), Serving())

    service.builder.tokenize(Chat(user("why")))
    given, with_template = [], counted()
    monkeypatch.setattr(Worker, "call", lambda _, limits, *rest: given.append(limits.memory_bytes) or "a")
    service.builder.tokenize(Chat(user("why")))
    monkeypatch.setattr(footprint, "render_bytes", lambda _: 0)
    assert given == [with_template - counted()]


def test_a_choice_that_fails_cancels_the_others(service):
    async def scenario():
        answers = service.builder.completion(["a"], service.builder.sampling({}), 3, Extras()).answers
        service.enqueue("request", answers, asyncio.Event(), each_token=False)
        answers[1].error = ApiError("It failed.")
        answers[1].end(answers[1].began)
        assert answers[0].is_cancelled and answers[2].is_cancelled

    asyncio.run(scenario())


def test_unread_bodies_are_charged_until_their_connections_are_reset(service, monkeypatch):
    async def app(scope, receive, send):
        try:
            await JsonReply(service, "x" * 5 * MIB).send(send)
        except ApiError as error:
            await error.response("/")(scope, receive, send)

    async def ask(address):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n")
        writers.append(writer)
        return await reader.readexactly(12)

    async def scenario(listener):
        server = uvicorn.Server(uvicorn.Config(app, http=connection.Connection, lifespan="off", log_config=None))
        serving, address = asyncio.create_task(server.serve([listener])), listener.getsockname()
        assert [await ask(address), await ask(address)] == [b"HTTP/1.1 200", b"HTTP/1.1 429"]
        writers.pop().close()
        while server.server_state.connections:
            await asyncio.sleep(0.02)
        assert await ask(address) == b"HTTP/1.1 200"
        server.should_exit = True
        await serving
        for writer in writers:
            writer.close()

    writers = []
    monkeypatch.setattr(connection, "SEND_TIMEOUT_S", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        asyncio.run(asyncio.wait_for(scenario(listener), 30))
