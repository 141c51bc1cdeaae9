"""A request for typed questions, and the refusal of a bad one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from fastapi import Request

from colibri_jax.api.deciding import Inquiry, inquire
from colibri_jax.generation.questions.question import parse_questions, parse_state
from colibri_jax.serve.bodies import Parameters
from colibri_jax.serve.failures import Api, ApiError
from colibri_jax.serve.orders import OrderBuilder

HOSTED_MODELS = "jev-latest", "jev-preview"  # TypeSafe's clients send the first unless they are given a name.

_NO_IMAGES = "The models here read text only, so a request cannot have images or other assets. Leave them out."


class SystemOneRequest(Parameters, kw_only=True):
    needs: ClassVar = "decide"
    hosted_names: ClassVar = HOSTED_MODELS
    harmless: ClassVar = "pin_state", "cache_slot"  # Colibri's hints for its cache.
    essential: ClassVar = "prefix", "images", "files", "videos"

    state: Any = None
    questions: Any = None
    assets: Any = None
    truncate: bool = False

    @property
    def needs_template(self) -> bool:
        return True

    def inquiry(self, builder: OrderBuilder, check_wanted: Callable[[], None]) -> Inquiry:
        if self.assets:
            raise ApiError(_NO_IMAGES, "assets")
        state, questions = parse_state(self.state), parse_questions(self.questions)
        return inquire(builder.runtime, state, questions, self.truncate, check_wanted)


class InvalidRequestError(ApiError):
    """TypeSafe's API has the status 422 for these, and a list of `detail`."""

    def __init__(self, message: str, param: str | None, code: str | None = None) -> None:
        super().__init__(message, param, 422, code)

    def body(self, api: Api) -> dict[str, Any]:
        place = ["body", *self.param.split(".")] if self.param else ["body"]
        return super().body(api) | {"detail": [{"loc": place, "msg": str(self), "type": self.code or "value_error"}]}


@contextmanager
def validating(request: Request) -> Iterator[None]:
    """Around the reading of a request. One that has images comes in several parts."""
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise InvalidRequestError(_NO_IMAGES, "assets")
    try:
        yield
    except ApiError as error:
        if error.status != 400:
            raise
        raise InvalidRequestError(str(error), error.param, error.code) from None
