"""OpenAI's /v1/embeddings, and Ollama's /api/embed and /api/embeddings."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from colibri_jax.generation.encoders.embedding import Embedding, EmbeddingOptions
from colibri_jax.generation.encoders.inputs import Intake
from colibri_jax.serve.encoders.requests import EncoderOrder, EncoderRequest, is_bulk, report, require_count, usage
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.ollama.responses import NANOSECONDS
from colibri_jax.serve.orders import OrderBuilder, new_id
from colibri_jax.text.tools import Json

_InputType = Literal["query", "document", "passage", "search_query", "search_document"]


class _Embedding(EncoderRequest, kw_only=True):
    needs: ClassVar = "embed"

    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: _InputType | None = None

    @property
    def inputs(self) -> list[Any]:
        raise NotImplementedError

    @property
    def is_bulk(self) -> bool:
        return is_bulk(len(self.inputs), sum(len(each) for each in self.inputs if isinstance(each, str | list)))

    def _job(self, builder: OrderBuilder, intake: Intake, truncate: bool, normalize: bool | None = None) -> Embedding:
        require_count(self.inputs, "input")
        if self.input_type and self.prompt_name is not None:
            raise ApiError("input_type and prompt_name both choose the prompt. Keep one of them.", "input_type")
        prompt_name = self.prompt_name
        if self.input_type:
            prompt_name = "query" if self.input_type.endswith("query") else "document"
        options = EmbeddingOptions(
            prompt_name=prompt_name, dimensions=self.dimensions, normalize=normalize, truncate=truncate
        )
        return builder.runtime.embedding(self.inputs, options, intake)


class EmbeddingsRequest(_Embedding, kw_only=True):
    harmless: ClassVar = ("user",)
    hosted_names: ClassVar = ("text-embedding-",)

    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    truncate: bool | Literal["NONE", "END"] = False  # The words are those of NVIDIA's clients.

    @property
    def inputs(self) -> list[Any]:
        is_single = isinstance(self.input, str) or (self.input and isinstance(self.input[0], int))
        return [self.input] if is_single else list(self.input)

    def order(self, builder: OrderBuilder, intake: Intake) -> EncoderOrder:
        if not self.inputs:
            raise ApiError("input is an empty list. Give it at least one text.", "input")
        job, is_base64 = self._job(builder, intake, self.truncate in (True, "END")), self.encoding_format == "base64"

        def head() -> Json:
            return {"object": "list", "model": builder.name, "usage": usage(job), **report(job)}

        def items() -> Iterator[Json]:
            for place in range(len(job.texts)):
                vector = job.vector(place)
                values = vector.astype("<f4").tobytes() if is_base64 else vector.tolist()  # Bytes encode as base64.
                yield {"object": "embedding", "index": place, "embedding": values}

        return EncoderOrder(new_id("embd-"), job, head, "data", items)


class _Ollama(_Embedding, kw_only=True):
    harmless: ClassVar = ("keep_alive",)

    options: dict[str, Any] = {}  # noqa: RUF012

    def _ignore_options(self, builder: OrderBuilder) -> None:
        for key in (key for key, value in self.options.items() if value is not None):
            builder.ignore(f"the option {key}", "an embedder takes none")


class OllamaEmbedRequest(_Ollama, kw_only=True):
    input: str | list[str] = ""
    truncate: bool = True

    @property
    def inputs(self) -> list[Any]:
        return [self.input] if self.input and isinstance(self.input, str) else list(self.input)

    def order(self, builder: OrderBuilder, intake: Intake) -> EncoderOrder | Json:
        """A request without input asks only that the model be loaded."""
        model = self.model or builder.name
        self._ignore_options(builder)
        if not self.inputs:
            return {"model": model, "embeddings": []}
        self.dimensions = self.dimensions or None  # Ollama takes 0 for all.
        job = self._job(builder, intake, self.truncate, normalize=True)

        def head() -> Json:
            durations = {"total_duration": round(NANOSECONDS * (job.ended.at - job.asked_at)), "load_duration": 0}
            return {"model": model, **durations, "prompt_eval_count": job.token_count, **report(job)}

        def items() -> Iterator[list[float]]:
            return (job.vector(place).tolist() for place in range(len(job.texts)))

        return EncoderOrder(new_id("ollama-"), job, head, "embeddings", items)


class OllamaEmbeddingsRequest(_Ollama, kw_only=True):
    """The older route, for one text."""

    prompt: str = ""
    truncate: bool = True

    @property
    def inputs(self) -> list[Any]:
        return [self.prompt]

    def order(self, builder: OrderBuilder, intake: Intake) -> EncoderOrder | Json:
        self._ignore_options(builder)
        if not self.prompt:
            return {"embedding": []}
        job = self._job(builder, intake, self.truncate)
        return EncoderOrder(
            new_id("ollama-"), job, lambda: report(job), "embedding", lambda: iter(job.vector(0).tolist())
        )
