"""A refused or failed request, in the error shape of the API that it came by."""

import logging
from typing import Any, Literal

import msgspec
from fastapi import Response

from colibri_jax.errors import BudgetError, ColibriError, PromptError, RequestError, SettingsError
from colibri_jax.generation.window import TooLongError
from colibri_jax.models.abilities import AbilityError
from colibri_jax.text.template import TemplateError

log = logging.getLogger(__name__)

Api = Literal["openai", "anthropic", "ollama"]

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message.encode(errors="replace").decode())
        self.status, self.param, self.code = status, param, code

    def body(self, api: Api) -> dict[str, Any]:
        if api == "ollama":
            return {"error": str(self)}
        error = {"type": _TYPES.get(self.status, "invalid_request_error"), "message": str(self)}
        if api == "anthropic":
            return {"type": "error", "error": error}
        return {"error": error | {"param": self.param, "code": self.code}}

    def response(self, path: str) -> Response:
        headers = {"retry-after": "1"} if self.status in (429, 503) else {}
        headers |= {"www-authenticate": "Bearer"} if self.status == 401 else {}
        api: Api = (
            "anthropic" if path.startswith("/v1/messages") else "ollama" if path.startswith("/api/") else "openai"
        )
        return json_response(self.body(api), self.status, headers)


def departure_error() -> ApiError:
    return ApiError("The client left before its request was read.", status=408)


def shutdown_error() -> ApiError:
    return ApiError("The server was shut down before this request ended.", status=503)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TooLongError):
        return _too_long(error)
    if isinstance(error, RequestError):
        return ApiError(str(error), error.param)
    if isinstance(error, PromptError | SettingsError | AbilityError):
        return ApiError(str(error))
    if isinstance(error, BudgetError):  # Asking again would not help, so this is no fault of the server's.
        return ApiError(str(error), code="budget_exceeded")
    if isinstance(error, TemplateError):
        return ApiError(f"{error.fault} Change the request, or write the prompt out for /v1/completions.")
    if isinstance(error, ColibriError):
        log.warning("A request failed: %s", error)
        return ApiError(str(error), status=500)
    log.error("A request failed through a fault of colibri_jax.", exc_info=error)
    return ApiError(f"The server failed ({type(error).__name__}). Its log has the cause.", status=500)


def _too_long(error: TooLongError) -> ApiError:
    """Clients trim their history and try again only if they find Anthropic's or OpenAI's own words, or the code."""
    anthropics = f"prompt is too long: {error.tokens} tokens > {error.most_tokens} maximum."
    openais = f"This model's maximum context length is {error.most_tokens} tokens."
    return ApiError(f"{anthropics} {openais} {error}", code="context_length_exceeded")


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")
