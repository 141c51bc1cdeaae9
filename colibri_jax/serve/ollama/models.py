"""What Ollama's API tells of the model."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import ClassVar

from colibri_jax._version import VERSION
from colibri_jax.serve.bodies import Parameters
from colibri_jax.serve.catalog import LATEST
from colibri_jax.serve.orders import OrderBuilder
from colibri_jax.text.prompting.infill import can_infill
from colibri_jax.text.tools import Json

API_VERSION = "0.13.4"  # Clients compare this with Ollama's releases to learn what they may send.
_NEVER = timedelta(days=36_500)


def version() -> Json:
    return {"version": API_VERSION, "colibri_jax": VERSION}


def tags(builder: OrderBuilder, started_at: float) -> Json:
    started = datetime.fromtimestamp(started_at, UTC)
    return {"models": [_entry(builder, name) | {"modified_at": started} for name in builder.catalog.listed]}


def running(builder: OrderBuilder) -> Json:
    figures = builder.runtime.figures()
    memory = {"size": figures["host_bytes"] + figures["device_bytes"], "size_vram": figures["device_bytes"]}
    stay = {"expires_at": datetime.now(UTC) + _NEVER, "context_length": builder.prompts.context}
    return {"models": [_entry(builder, builder.name) | memory | stay]}


class ShowRequest(Parameters, kw_only=True):
    harmless: ClassVar = ("verbose",)

    name: str = ""  # The older spelling of `model`.

    def answer(self, builder: OrderBuilder) -> Json:
        builder.catalog.require(self.name)
        details, tokenizer = _details(builder), builder.prompts.tokenizer
        family, config = details["family"], builder.runtime.store.outline.config
        can = {
            "completion": True,
            "tools": tokenizer and tokenizer.template,
            "thinking": tokenizer and tokenizer.may_think,
            "insert": tokenizer and can_infill(tokenizer),
        }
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
            },
            "capabilities": [name for name, has in can.items() if has],
        }


def _entry(builder: OrderBuilder, name: str) -> Json:
    store, tagged = builder.runtime.store, name if ":" in name else name + LATEST
    sizes = {"size": int(store.outline.block_bytes), "digest": store.manifest.digest}
    return {"name": tagged, "model": tagged, **sizes, "details": _details(builder)}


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
