"""The requests of llama.cpp's /completion and /infill."""

from typing import Any, ClassVar

from msgspec import Struct

from colibri_jax.generation.answer import Extras
from colibri_jax.generation.sampling import Sampling
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.llama_cpp.responses import CompletionWriter, Reporting
from colibri_jax.serve.llama_cpp.sampling import SamplingOptions
from colibri_jax.serve.orders import OrderBuilder, TopCount
from colibri_jax.text.prompting.infill import SourceFile

LEAST_ANSWER_TOKENS = 64  # The room that other files leave an answer that was given no length.


class _Chunk(Struct):
    text: str
    filename: str | None = None


class _Completion(SamplingOptions, kw_only=True):
    harmless: ClassVar = ("cache_prompt", "id_slot", "n_keep", "n_cache_reuse")
    neutral: ClassVar = {"n_cmpl": (1,), "n_indent": (0,), "typical_p": (1,), "mirostat": (0,)}
    essential: ClassVar = ("grammar", "lora", "n_cmpl", "image_data", "multimodal_data")

    n_predict: int | None = None
    max_tokens: int | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, float | bool] | list[tuple[int, float | bool]] | None = None
    json_schema: dict[str, Any] | None = None
    n_probs: TopCount = 0
    return_tokens: bool = False
    response_fields: list[str] = []  # noqa: RUF012
    stream: bool = False

    def _sampling(self, builder: OrderBuilder) -> Sampling:
        given: dict[Any, Any] = dict(self.logit_bias or {})
        biases = {token: -100 if bias is False else float(bias) for token, bias in given.items()} or None
        most = self.max_tokens if self.n_predict is None else self.n_predict
        return builder.sampling(self.values | {"max_tokens": most, "ignore_eos": self.ignore_eos, "logit_bias": biases})

    def _writer(
        self, builder: OrderBuilder, prompt: Any, options: Sampling, extras: Extras, is_truncated: bool
    ) -> CompletionWriter:
        order = builder.completion([prompt], options, 1, extras, self.json_schema)
        order = builder.fit_memory(order, options, self.n_probs and 1 + self.n_probs)
        reporting = Reporting(bool(self.n_probs), self.return_tokens, is_truncated, self.response_fields)
        return CompletionWriter(order, builder, self.stream, reporting)


class CompletionRequest(_Completion, kw_only=True):
    prompt: str | list[int | str]

    def writer(self, builder: OrderBuilder) -> CompletionWriter:
        prompt = (
            self.prompt[0]
            if isinstance(self.prompt, list) and len(self.prompt) == 1 and isinstance(self.prompt[0], str)
            else self.prompt
        )
        if not isinstance(prompt, str) and any(isinstance(each, str) for each in prompt):
            raise ApiError("The prompt must be one text or token ids. /v1/completions takes several.", "prompt")
        return self._writer(builder, prompt, self._sampling(builder), Extras(self.n_probs), is_truncated=False)


class InfillRequest(_Completion, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[_Chunk] = []  # noqa: RUF012
    prompt: str = ""  # The line at the cursor, which goes on from the prefix.

    def writer(self, builder: OrderBuilder) -> CompletionWriter:
        """An editor sends as many other files as it has, the oldest first. Those that do not fit are left out."""
        options, prefix = self._sampling(builder), self.input_prefix + self.prompt
        own_tokens = len(builder.infill_prompt(prefix, self.input_suffix))
        answer_tokens = LEAST_ANSWER_TOKENS if options.max_tokens is None else max(options.max_tokens, 1)
        others = builder.infill.latest_fitting(
            [SourceFile(chunk.filename or "file", chunk.text) for chunk in self.input_extra],
            builder.prompts.context - own_tokens - answer_tokens,
            builder.prompts.count,
        )
        prompt = builder.infill_prompt(prefix, self.input_suffix, others)
        extras = builder.infill_extras(self.n_probs)
        return self._writer(builder, prompt, options, extras, is_truncated=len(others) < len(self.input_extra))
