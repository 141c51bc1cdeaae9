"""/v1/rerank. One response has the keys of llama.cpp's, Jina's and Cohere's."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import msgspec

from colibri_jax.generation.encoders.inputs import Intake
from colibri_jax.serve.encoders.requests import EncoderOrder, EncoderRequest, is_bulk, report, require_count, usage
from colibri_jax.serve.orders import OrderBuilder, new_id
from colibri_jax.text.tools import Json


class _Document(msgspec.Struct):
    text: str


class RerankRequest(EncoderRequest, kw_only=True):
    needs: ClassVar = "rerank"
    hosted_names: ClassVar = "rerank-", "jina-reranker-"
    harmless: ClassVar = "user", "priority"
    neutral: ClassVar = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,)}
    essential: ClassVar = ("rank_fields",)

    query: str
    documents: list[str | _Document]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # 0 for all.
    return_documents: bool = False
    truncate: bool = False
    truncation: bool = False  # The same, as Jina's clients call it.
    max_tokens_per_doc: Annotated[int, msgspec.Meta(ge=1)] | None = None

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    @property
    def is_bulk(self) -> bool:
        return is_bulk(len(self.documents), sum(len(self.query) + len(text) for text in self.texts))

    def order(self, builder: OrderBuilder, intake: Intake) -> EncoderOrder:
        require_count(self.documents, "documents")
        truncate = self.truncate or self.truncation or self.max_tokens_per_doc is not None
        job = builder.runtime.reranking(self.query, self.texts, truncate, intake, self.max_tokens_per_doc)
        # As JSON, the documents take no more memory than they did in the body.
        repeated = [msgspec.json.encode(text) for text in self.texts] if self.return_documents else []
        name, count = new_id("rerank-"), self.top_n or None

        def head() -> Json:
            counts = {"usage": usage(job), "meta": {"tokens": {"input_tokens": job.token_count}}}
            return {"id": name, "object": "list", "model": builder.name, **counts, **report(job)}

        def items() -> Iterator[Json]:
            for place, score in job.ranking()[:count]:
                document = {"document": {"text": msgspec.Raw(repeated[place])}} if repeated else {}
                yield {"index": place, "relevance_score": score, **document}

        return EncoderOrder(name, job, head, "results", items, kept_bytes=sum(map(len, repeated)))


class CohereRerankRequest(RerankRequest, kw_only=True):
    """In /v2/rerank, which only Cohere has, a document that is too long is cut."""

    truncate: bool = True
