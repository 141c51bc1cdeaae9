"""The routes."""

import threading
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

from colibri_jax.generation.encoders.inputs import Intake
from colibri_jax.machine.memory import trim_heap
from colibri_jax.notation.sizes import KIB
from colibri_jax.serve.anthropic.requests import CountRequest, MessageRequest
from colibri_jax.serve.bodies import P, read_parameters
from colibri_jax.serve.choosing import choose, explaining_context
from colibri_jax.serve.encoders.embeddings import EmbeddingsRequest, OllamaEmbeddingsRequest, OllamaEmbedRequest
from colibri_jax.serve.encoders.replies import EncoderReply
from colibri_jax.serve.encoders.requests import EncoderOrder, EncoderRequest, Tokenizing
from colibri_jax.serve.encoders.reranking import CohereRerankRequest, RerankRequest
from colibri_jax.serve.failures import ApiError, departure_error, json_response, shutdown_error
from colibri_jax.serve.guards import Guards
from colibri_jax.serve.images.replies import ImageReply
from colibri_jax.serve.images.requests import EditRequest, GenerationRequest
from colibri_jax.serve.llama_cpp.requests import CompletionRequest, InfillRequest
from colibri_jax.serve.metrics import Metrics
from colibri_jax.serve.ollama import models as ollama_models
from colibri_jax.serve.ollama import requests as ollama
from colibri_jax.serve.openai.requests import ChatRequest, TextRequest
from colibri_jax.serve.orders import OrderBuilder, new_id
from colibri_jax.serve.own_requests import DecisionRequest, DetokenizeRequest, TokenizeRequest, tokenizer_info
from colibri_jax.serve.pace import MOST_WAIT_S, Lane, Pace
from colibri_jax.serve.page_files import PAGE_FILES, page_file
from colibri_jax.serve.replies import GenerationReply, JsonReply, Reply, departure
from colibri_jax.serve.responses.requests import InputCountRequest, ResponseRequest
from colibri_jax.serve.service import Service
from colibri_jax.serve.systemone.requests import SystemOneRequest, validating
from colibri_jax.serve.systemone.responses import SystemOneReply, model_card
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
_ENCODING: dict[str, Any] = {
    "/v1/embeddings": EmbeddingsRequest,
    "/api/embed": OllamaEmbedRequest,
    "/api/embeddings": OllamaEmbeddingsRequest,
    "/v1/rerank": RerankRequest,
    "/v1/reranking": RerankRequest,
    "/rerank": RerankRequest,
    "/reranking": RerankRequest,
    "/v2/rerank": CohereRerankRequest,
}
_PAINTING: dict[str, Any] = {"/v1/images/generations": GenerationRequest, "/v1/images/edits": EditRequest}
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
    """A request turned out to be slow to prepare. It waits as bytes, which are counted, and is parsed again."""


class App:
    """The ASGI application: the guards, then the routes. Whatever either raises becomes an API's error."""

    def __init__(self, service: Service, guards: Guards) -> None:
        self._service, self._guards, self._uploads = service, guards, Uploads(lambda: service.serving.max_body)
        self._pace, self._metrics = Pace(lambda: service.is_answering, service.serving.max_queue), Metrics(service)
        self._api = api = FastAPI(openapi_url=None, redirect_slashes=False)
        api.add_exception_handler(HTTPException, _no_such_route)
        for kind in (ApiError, Exception):
            api.add_exception_handler(kind, _reraise)
        self._posted: dict[str, Callable[[Request], Awaitable[Response]]] = {
            **dict.fromkeys(_ANSWERING, self._answer),
            **dict.fromkeys(_ENCODING, self._encode),
            **dict.fromkeys(_COUNTING, self._count),
            **dict.fromkeys(_PAINTING, self._paint),
            "/v1/decide": self._decide,
            "/v1/systemone": self._system_one,
        }
        for path, endpoint in self._posted.items():
            api.add_route(path, endpoint, ["POST"])
        pages: dict[str, Callable[[Request], Awaitable[Response]]] = {
            "/v1/models": self._models,
            "/v1/models/{name:path}": self._models,
            "/api/tags": self._telling(lambda: ollama_models.tags(service.builders, service.started_at)),
            "/api/ps": self._telling(lambda: ollama_models.running(service.builders)),
            "/api/version": self._version,
            "/tokenizer_info": self._telling(lambda: tokenizer_info(service.builder)),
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
                route = path if path in self._posted else "other"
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

    async def _read(
        self,
        request: Request,
        schema: type[P],
        use: Callable[[P, OrderBuilder], T],
        has_left: threading.Event | None = None,
    ) -> tuple[T, OrderBuilder]:
        """What `use` makes of the request, and the builder of the model that it is for."""
        self._service.require_ready()
        slow_lane: Lane = "bulk" if issubclass(schema, EncoderRequest) else "slow"

        async def leaves() -> None:
            await departure(request.receive)
            if has_left:
                has_left.set()

        def prepare(data: bytearray, lane: Lane) -> tuple[T, OrderBuilder] | _WrongLane:
            if self._service.is_cut_off:
                raise shutdown_error()
            parameters = read_parameters(
                data, schema, self._service.builder.ignore, request.headers.get("content-type", "")
            )
            builder = choose(self._service.builders, parameters.model, schema.needs, schema.hosted_names)
            if lane == "quick" and (parameters.needs_template or parameters.is_bulk):
                return _WrongLane()
            with explaining_context(builder):
                return use(parameters, builder), builder

        def prepare_and_tidy(data: bytearray, lane: Lane) -> tuple[T, OrderBuilder] | _WrongLane | ApiError:
            """Errors are returned without their traceback, whose frames would keep the parsed body in memory."""
            try:
                return prepare(data, lane)
            except Exception as error:
                found = self._service.api_error(error)
                return ApiError(str(found), found.param, found.status, found.code)
            finally:
                if len(data) > LARGE_BODY_BYTES:
                    trim_heap()

        async with self._uploads.body(request) as data:
            lane = slow_lane if len(data) > LARGE_BODY_BYTES or schema in _CHATS else "quick"
            while True:
                prepared = await self._pace.prepare(partial(prepare_and_tidy, data, lane), lane, leaves)
                if isinstance(prepared, ApiError):
                    raise prepared
                if not isinstance(prepared, _WrongLane):
                    return prepared
                lane = slow_lane

    def _check_wanted(self, has_left: threading.Event) -> None:
        """For a worker, between the parts of a request that is slow to prepare."""
        if self._service.is_cut_off:
            raise shutdown_error()
        if has_left.is_set():
            raise departure_error()

    async def _answer(self, request: Request) -> Response:
        schema = _ANSWERING[request.scope["path"]]
        writer, _ = await self._read(request, schema, schema.writer)
        if not isinstance(writer, Writer):  # The request asked for nothing to be computed.
            return json_response(writer)
        return GenerationReply(self._service, self._pace, self._metrics, writer)

    async def _encode(self, request: Request) -> Response:
        service, has_left = self._service, threading.Event()

        def order_of(parameters: EncoderRequest, builder: OrderBuilder) -> EncoderOrder | dict[str, Any]:
            tokenizing = Tokenizing(lambda: service.is_answering, partial(self._check_wanted, has_left))
            return parameters.order(builder, Intake(after_text=tokenizing))

        order, builder = await self._read(request, _ENCODING[request.scope["path"]], order_of, has_left)
        if not isinstance(order, EncoderOrder):
            return json_response(order)
        return EncoderReply(service, self._pace, self._metrics, builder.runtime, order)

    async def _paint(self, request: Request) -> Response:
        order, builder = await self._read(request, _PAINTING[request.scope["path"]], GenerationRequest.order)
        return ImageReply(self._service, self._pace, self._metrics, builder.runtime, order)

    async def _count(self, request: Request) -> Response:
        schema = _COUNTING[request.scope["path"]]
        answer, _ = await self._read(request, schema, schema.answer)
        return JsonReply(self._service, answer)

    async def _decide(self, request: Request) -> Response:
        (jobs, outcome), builder = await self._read(request, DecisionRequest, DecisionRequest.jobs)
        name = new_id("decision-")
        head = {"id": name, "object": "decision", "model": builder.name}
        return Reply(self._service, self._pace, self._metrics, name, jobs, lambda: head | outcome(), builder.runtime)

    async def _system_one(self, request: Request) -> Response:
        has_left = threading.Event()
        inquiry_of = partial(SystemOneRequest.inquiry, check_wanted=partial(self._check_wanted, has_left))
        with validating(request):
            inquiry, builder = await self._read(request, SystemOneRequest, inquiry_of, has_left)
        return SystemOneReply(self._service, self._pace, self._metrics, builder.runtime, inquiry)

    async def _models(self, request: Request) -> Response:
        """One response serves OpenAI's, Anthropic's and TypeSafe's clients, so it has the keys of all."""
        self._service.require_ready()
        builders, started = self._service.builders, int(self._service.started_at)
        if name := request.path_params.get("name"):
            return json_response(_model_entry(choose(builders, name), name, started))
        names = [(builder, name) for builder in builders for name in builder.catalog.listed]
        listed = [_model_entry(builder, name, started) for builder, name in names]
        return json_response(
            {"object": "list", "data": listed, "has_more": False}
            | {"first_id": listed[0]["id"], "last_id": listed[-1]["id"]}
            | {"models": [model_card(name, builder.name, started) for builder, name in names]}
        )

    def _telling(self, tell: Callable[[], Any]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            self._service.require_ready()
            with self._pace.counted():
                return JsonReply(self._service, tell())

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
                status |= {"models": [{"name": each.name, **_abilities(each)} for each in service.builders]}
                status |= {"started_at": service.started_at, **self._metrics.figures(), **self._metrics.layer_map()}
            return JsonReply(service, status)


def _model_entry(builder: OrderBuilder, name: str, started: int) -> dict[str, Any]:
    model = {"id": name, "object": "model", "created": started, "owned_by": "colibri", "type": "model"}
    model |= {"display_name": builder.name, "created_at": datetime.fromtimestamp(started, UTC), "lifecycle": "active"}
    model |= {"max_model_len": builder.prompts.context, "max_input_tokens": builder.prompts.context}
    return model | _abilities(builder)


def _abilities(builder: OrderBuilder) -> dict[str, Any]:
    return {"abilities": builder.runtime.abilities + ("read_images",) * builder.runtime.may_read_pictures}


async def _no_such_route(request: Request, error: Exception) -> Response:
    path, status = request.scope["path"], getattr(error, "status_code", 404)
    return ApiError(f"This server has no route {request.method:.20} {path:.200}.", status=status).response(path)


async def _reraise(request: Request, error: Exception) -> Response:
    raise error
