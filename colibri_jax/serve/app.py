"""The routes."""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import msgspec
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from colibri_jax.machine.memory import trim_heap
from colibri_jax.notation.sizes import KIB
from colibri_jax.serve.anthropic.requests import CountRequest, MessageRequest
from colibri_jax.serve.bodies import P, read_parameters
from colibri_jax.serve.failures import ApiError, json_response, shutdown_error
from colibri_jax.serve.guards import Guards
from colibri_jax.serve.llama_cpp.requests import CompletionRequest, InfillRequest
from colibri_jax.serve.metrics import Metrics
from colibri_jax.serve.ollama import models as ollama_models
from colibri_jax.serve.ollama import requests as ollama
from colibri_jax.serve.openai.requests import ChatRequest, TextRequest
from colibri_jax.serve.orders import OrderBuilder, new_id
from colibri_jax.serve.own_requests import DecisionRequest, DetokenizeRequest, TokenizeRequest, tokenizer_info
from colibri_jax.serve.pace import MOST_WAIT_S, Pace
from colibri_jax.serve.page_files import PAGE_FILES, page_file
from colibri_jax.serve.replies import GenerationReply, JsonReply, Reply, departure
from colibri_jax.serve.responses.requests import InputCountRequest, ResponseRequest
from colibri_jax.serve.service import Service
from colibri_jax.serve.uploads import Uploads
from colibri_jax.serve.wire import Writer

T = TypeVar("T")

HEALTH_WAIT_S = 0.01
LARGE_BODY_BYTES = 256 * KIB
_OPEN = ("/health", *PAGE_FILES)  # These need no key.
_ANSWERING: dict[str, Any] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": TextRequest,
    "/v1/responses": ResponseRequest,
    "/v1/messages": MessageRequest,
    "/api/chat": ollama.ChatRequest,
    "/api/generate": ollama.GenerateRequest,
    "/completion": CompletionRequest,
    "/infill": InfillRequest,
}
_COUNTING: dict[str, Any] = {
    "/v1/messages/count_tokens": CountRequest,
    "/v1/responses/input_tokens": InputCountRequest,
    "/api/show": ollama_models.ShowRequest,
    "/tokenize": TokenizeRequest,
    "/v1/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
    "/v1/detokenize": DetokenizeRequest,
}
# These always need the template.
_CHATS = ChatRequest, CountRequest, MessageRequest, ResponseRequest, InputCountRequest, ollama.ChatRequest


class _WrongLane:
    """A request turned out to need the template. It waits as bytes, which are counted, and is parsed again."""


class App:
    """The ASGI application: the guards, then the routes. Whatever either raises becomes an API's error."""

    def __init__(self, service: Service, guards: Guards) -> None:
        self._service, self._guards, self._uploads = service, guards, Uploads(service.serving.max_body)
        self._pace, self._metrics = Pace(lambda: service.is_busy, service.serving.max_queue), Metrics(service)
        self._api = api = FastAPI(openapi_url=None, redirect_slashes=False)
        api.add_exception_handler(HTTPException, _no_such_route)
        for kind in (ApiError, Exception):
            api.add_exception_handler(kind, _reraise)
        for paths, endpoint in (_ANSWERING, self._answer), (_COUNTING, self._count), (["/v1/decide"], self._decide):
            for path in paths:
                api.add_route(path, endpoint, ["POST"])
        pages: dict[str, Callable[[Request], Awaitable[Response]]] = {
            "/v1/models": self._models,
            "/v1/models/{name:path}": self._models,
            "/api/tags": self._telling(lambda builder: ollama_models.tags(builder, service.started_at)),
            "/api/ps": self._telling(ollama_models.running),
            "/api/version": self._version,
            "/tokenizer_info": self._telling(tokenizer_info),
            "/health": self._health,
            "/metrics": self._exposition,
            "/status": self._status,
            **dict.fromkeys(PAGE_FILES, page_file),
        }
        for path, page in pages.items():
            api.add_route(path, page, ["GET"])
        api.add_route("/v1/responses/{name}", self._stored_response, ["GET", "DELETE"])
        self._checked: ASGIApp = self._check
        if guards.origins:
            self._checked = CORSMiddleware(self._check, guards.origins, ["GET", "POST", "DELETE"], ["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._checked(scope, receive, send)

    async def _check(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path, has_begun = Headers(scope=scope), scope["path"], False

        async def counted(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                route = path if path in _ANSWERING or path in _COUNTING or path == "/v1/decide" else "other"
                has_begun = True
                self._metrics.responses[route, message["status"]] += 1
            await send(message)

        try:
            self._guards.check_host(headers)
            if path not in _OPEN:
                self._guards.check_key(headers)
            self._uploads.check_size(int(headers.get("content-length", 0)))
            scope["asked_at"] = time.perf_counter()
            await self._pace.turn(HEALTH_WAIT_S if path == "/health" else MOST_WAIT_S)
            await self._api(scope, receive, counted)
        except Exception as error:
            response = self._service.api_error(error).response(path)
            if not has_begun:
                await response(scope, receive, counted)

    async def _read(self, request: Request, schema: type[P], use: Callable[[P, OrderBuilder], T]) -> T:
        self._service.require_ready()
        builder = self._service.builder

        def prepare(data: bytearray, may_be_slow: bool) -> T | _WrongLane:
            if self._service.is_cut_off:
                raise shutdown_error()
            parameters = read_parameters(data, schema, builder.ignore)
            builder.catalog.require(parameters.model)
            return _WrongLane() if parameters.needs_template and not may_be_slow else use(parameters, builder)

        def prepare_and_tidy(data: bytearray, may_be_slow: bool) -> T | _WrongLane | ApiError:
            """Errors are returned without their traceback, whose frames would keep the parsed body in memory."""
            try:
                return prepare(data, may_be_slow)
            except Exception as error:
                found = self._service.api_error(error)
                return ApiError(str(found), found.param, found.status, found.code)
            finally:
                if len(data) > LARGE_BODY_BYTES:
                    trim_heap()

        async with self._uploads.body(request) as data:
            may_be_slow, leaves = len(data) > LARGE_BODY_BYTES or schema in _CHATS, partial(departure, request.receive)
            while True:
                prepared = await self._pace.prepare(partial(prepare_and_tidy, data, may_be_slow), may_be_slow, leaves)
                if isinstance(prepared, ApiError):
                    raise prepared
                if not isinstance(prepared, _WrongLane):
                    return prepared
                may_be_slow = True

    async def _answer(self, request: Request) -> Response:
        schema = _ANSWERING[request.scope["path"]]
        writer = await self._read(request, schema, schema.writer)
        if not isinstance(writer, Writer):  # The request asked for nothing to be computed.
            return json_response(writer)
        return GenerationReply(self._service, self._pace, self._metrics, writer)

    async def _count(self, request: Request) -> Response:
        schema = _COUNTING[request.scope["path"]]
        return JsonReply(self._service, await self._read(request, schema, schema.answer))

    async def _decide(self, request: Request) -> Response:
        job, dropped = await self._read(request, DecisionRequest, DecisionRequest.job)
        name = new_id("decision-")
        head = {"id": name, "object": "decision", "model": self._service.builder.name}

        def make() -> dict[str, Any]:
            return head | self._service.runtime.decision(job).to_json() | {"dropped_messages": dropped}

        return Reply(self._service, self._pace, self._metrics, name, [job], make)

    async def _models(self, request: Request) -> Response:
        """One response serves OpenAI's and Anthropic's clients, so it has the keys of both."""
        self._service.require_ready()
        builder, started = self._service.builder, int(self._service.started_at)
        model = {"id": builder.name, "object": "model", "created": started, "owned_by": "colibri", "type": "model"}
        model |= {
            "display_name": builder.name,
            "created_at": datetime.fromtimestamp(started, UTC),
            "lifecycle": "active",
        }
        model |= {"max_model_len": builder.prompts.context, "max_input_tokens": builder.prompts.context}
        if name := request.path_params.get("name"):
            builder.catalog.require(name)
            return json_response(model | {"id": name})
        names = builder.catalog.listed
        listed = [model | {"id": name} for name in names]
        return json_response(
            {"object": "list", "data": listed, "has_more": False, "first_id": names[0], "last_id": names[-1]}
        )

    def _telling(self, tell: Callable[[OrderBuilder], Any]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            self._service.require_ready()
            with self._pace.counted():
                return JsonReply(self._service, tell(self._service.builder))

        return endpoint

    async def _version(self, request: Request) -> Response:
        return json_response(ollama_models.version())

    async def _stored_response(self, request: Request) -> Response:
        self._service.require_ready()
        name, stored = request.path_params["name"], self._service.builder.stored
        if request.method != "DELETE":
            return JsonReply(self._service, msgspec.Raw(stored.response(name)))
        stored.delete(name)
        return json_response({"id": name, "object": "response.deleted", "deleted": True})

    async def _health(self, request: Request) -> Response:
        status = self._service.status
        return json_response(
            {"status": status, **(self._service.progress if status == "loading" else {})},
            200 if status == "ready" else 503,
        )

    async def _exposition(self, request: Request) -> Response:
        with self._pace.counted():
            return Response(self._metrics.exposition(), headers={"content-type": prometheus_client.CONTENT_TYPE_LATEST})

    async def _status(self, request: Request) -> Response:
        service = self._service
        status = {"status": service.status, "at_s": time.monotonic(), "progress": service.progress}
        with self._pace.counted():
            if service.status != "loading":
                status |= {"model": service.builder.name, "context": service.builder.prompts.context}
                status |= {"started_at": service.started_at, **self._metrics.figures(), **self._metrics.layer_map()}
            return JsonReply(service, status)


async def _no_such_route(request: Request, error: Exception) -> Response:
    path, status = request.scope["path"], getattr(error, "status_code", 404)
    return ApiError(f"This server has no route {request.method:.20} {path:.200}.", status=status).response(path)


async def _reraise(request: Request, error: Exception) -> Response:
    raise error
