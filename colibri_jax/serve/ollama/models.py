"""What Ollama's API tells of the models."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import ClassVar

from colibri_jax._version import VERSION
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.serve.bodies import Parameters
from colibri_jax.serve.catalog import LATEST
from colibri_jax.serve.orders import OrderBuilder
from colibri_jax.text.prompting.infill import can_infill
from colibri_jax.text.tools import Json

API_VERSION = "0.13.4"  # Clients compare this with Ollama's releases to learn what they may send.
_ENCODER_CAPABILITIES = {"embed": "embedding", "rerank": "reranking", "decide": "decision", "generate_images": "image"}
_NEVER = timedelta(days=36_500)


def version() -> Json:
    return {"version": API_VERSION, "colibri_jax": VERSION}


def tags(builders: Sequence[OrderBuilder], started_at: float) -> Json:
    started = datetime.fromtimestamp(started_at, UTC)
    entries = (_entry(builder, name) for builder in builders for name in builder.catalog.listed)
    return {"models": [entry | {"modified_at": started} for entry in entries]}


def running(builders: Sequence[OrderBuilder]) -> Json:
    return {"models": list(map(_running_entry, builders))}


def _running_entry(builder: OrderBuilder) -> Json:
    figures = builder.runtime.figures()
    memory = {"size": figures["host_bytes"] + figures["device_bytes"], "size_vram": figures["device_bytes"]}
    stay = {"expires_at": datetime.now(UTC) + _NEVER, "context_length": builder.prompts.context}
    return _entry(builder, builder.name) | memory | stay


class ShowRequest(Parameters, kw_only=True):
    needs: ClassVar = None
    harmless: ClassVar = ("verbose",)

    name: str = ""  # The older spelling of `model`.

    def __post_init__(self) -> None:
        self.model = self.model or self.name

    def answer(self, builder: OrderBuilder) -> Json:
        details, tokenizer = _details(builder), builder.prompts.tokenizer
        family, config = details["family"], builder.runtime.store.outline.config
        embedder = config.embedder if isinstance(config, EncoderConfig) else None
        return {
            "modelfile": "",
            "parameters": f"num_ctx {builder.prompts.context}",
            "template": (tokenizer and tokenizer.template) or "",
            "details": details,
            "model_info": {
                "general.architecture": family,
                "general.basename": builder.name,
                "general.parameter_count": _weights_by_encoding(builder).total(),
                f"{family}.block_count": config.layers,
                f"{family}.context_length": builder.prompts.context,  # What a client may fill.
                **({f"{family}.embedding_length": embedder.vector_width(config.width)} if embedder else {}),
            },
            "capabilities": _capabilities(builder),
        }


def _capabilities(builder: OrderBuilder) -> list[str]:
    tokenizer, purpose = builder.prompts.tokenizer, builder.runtime.abilities[0]
    if purpose != "generate":
        return [_ENCODER_CAPABILITIES[purpose]]
    can = {
        "completion": True,
        "tools": tokenizer and tokenizer.template,
        "thinking": tokenizer and tokenizer.may_think,
        "vision": builder.runtime.may_read_pictures,
        "insert": tokenizer and can_infill(tokenizer),
    }
    return [name for name, has in can.items() if has]


def _entry(builder: OrderBuilder, name: str) -> Json:
    store, tagged = builder.runtime.store, name if ":" in name else name + LATEST
    sizes = {"size": int(store.outline.block_bytes), "digest": store.manifest.digest}
    return {
        "name": tagged,
        "model": tagged,
        **sizes,
        "details": _details(builder),
        "capabilities": _capabilities(builder),
    }


def _details(builder: OrderBuilder) -> Json:
    weights, family = _weights_by_encoding(builder), builder.runtime.store.outline.family.model_type
    count = weights.total()
    return {
        "parent_model": "",
        "format": "colibri",
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": weights.most_common(1)[0][0].upper(),
    }


def _weights_by_encoding(builder: OrderBuilder) -> Counter[str]:
    weights = Counter[str]()
    for block, count in builder.runtime.store.outline.kinds:
        for part in block.parts:
            weights[part.packing.encoding] += count * part.packing.rows * part.packing.columns
    return weights
