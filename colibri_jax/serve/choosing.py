"""Which of a server's models answers a request."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from colibri_jax.generation.window import TooLongError
from colibri_jax.models.abilities import Ability, AbilityError
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.serve.catalog import LATEST, OWN_NAME
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import OrderBuilder


def choose(
    builders: Sequence[OrderBuilder], name: str, needs: Ability | None = None, hosted_names: tuple[str, ...] = ()
) -> OrderBuilder:
    """The model that is named. A name of the server's, or a hosted model's, means the first that has the ability."""
    able = [builder for builder in builders if needs is None or needs in builder.runtime.abilities]
    able.sort(key=lambda builder: needs is not None and builder.runtime.abilities[0] != needs)  # Made for it: first.
    named = [builder for builder in builders if builder.catalog.is_called(name)]
    named.sort(key=lambda builder: builder.name != name.removesuffix(LATEST))  # Models may share a short name.
    is_open = builders[0].catalog.is_servers(name) or name.startswith(hosted_names)
    if able and not (named or is_open):
        raise _no_such_model(builders, name)
    chosen = (named or able or builders)[0]
    try:
        if needs:
            chosen.runtime.require(needs)
    except AbilityError as error:
        raise ApiError(f"{error} {_cure(chosen, able, needs)}", "model", code="unsupported_model") from None
    return chosen


@contextmanager
def explaining_context(builder: OrderBuilder) -> Iterator[None]:
    """A refusal for length may advise raising --context, which only the main model follows."""
    try:
        yield
    except TooLongError as error:
        if builder.catalog.is_main:
            raise
        note = "This model was given with --with, so it has its usual context: --context sets only the main model's."
        raise TooLongError(f"{error} {note}", error.tokens, error.most_tokens) from None


def _cure(chosen: OrderBuilder, able: Sequence[OrderBuilder], needs: Ability | None) -> str:
    if able:
        return f"This server has {able[0].name} for that."
    if needs in ("generate", "generate_images") and not isinstance(chosen.runtime.store.outline.config, EncoderConfig):
        return "A server has one language model or one image model. Start another for that one."
    if needs in ("generate", "generate_images"):
        return "To serve both, start `colibri serve` with that one as its model, and this one after --with."
    return "To serve both, add --with MODEL to `colibri serve`."


def _no_such_model(builders: Sequence[OrderBuilder], name: str) -> ApiError:
    others = "".join(f", and {builder.name}" for builder in builders[1:])
    return ApiError(
        f"There is no model {name!r:.80} here. This server has {builders[0].name}, also called {OWN_NAME}{others}. "
        "Start it with --alias NAME, or with --alias '*' to answer to any name.",
        "model",
        404,
        "model_not_found",
    )
