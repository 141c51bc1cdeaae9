"""Small inputs that would cost a great deal of time or memory, if nothing limited them."""

import io
import json
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

COSTLY_SCHEMAS: dict[str, dict[str, Any]] = {
    "references": {
        "$ref": "#/$defs/0",
        "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3200)} | {"3200": {"type": "string"}},
    },
    "repeats": {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"},
    "properties": {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(8000)}},
}

# To put before a chat template. A last message of just `LOOP` or `REPEAT` springs one.
LOOP, REPEAT = "<loop>", "<repeat>"
TRAPS = (
    f"{{% if messages[-1].content == '{LOOP}' %}}"
    "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    f"{{% elif messages[-1].content == '{REPEAT}' %}}"
    "{{ 'x' * 700000000 }}{% endif %}"
)

_CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
}


def gguf_of_arrays(folder: Path) -> Path:
    """Ten arrays of 4 million bytes, each of which would become an integer object."""
    int8, array, items = 1, 9, 4_000_000
    with (path := folder / "arrays.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, 0, 10))
        for number in range(10):
            file.write(struct.pack("<Q1sIIQ", 1, str(number).encode(), array, int8, items) + b"\x80" * items)
    return path


def safetensors_of_lists(folder: Path) -> Path:
    header = b'{"__metadata__": [' + b"[]," * 13_000_000 + b"[]]}"
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    return folder


def config_of_experts(folder: Path, layers: int = 1024, experts: int = 4096) -> Path:
    (folder / "config.json").write_text(
        json.dumps(_CONFIG | {"num_hidden_layers": layers, "num_local_experts": experts})
    )
    return folder


COSTLY_MODELS: dict[str, Callable[[Path], Path]] = {
    "GGUF arrays": gguf_of_arrays,
    "safetensors lists": safetensors_of_lists,
    "4 million experts": config_of_experts,
}


def blank_picture(side: int, kind: str, mode: str = "L", **options: Any) -> bytes:
    Image.new(mode, (side, side)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def inserted(data: bytes, at: int, more: bytes) -> bytes:
    return data[:at] + more + data[at:]


def jpeg_of_scans() -> bytes:
    """Each of them is a pass over all pixels."""
    data = blank_picture(3000, "JPEG", progressive=True)
    return inserted(data, -2, data[data.rindex(b"\xff\xda") : -2] * 5000)


COSTLY_PICTURES: dict[str, Callable[[], bytes]] = {
    "a PNG of 81 million pixels in 10 KB": lambda: blank_picture(9000, "PNG", "1"),
    "a PNG of 200,000 chunks": lambda: inserted(blank_picture(8, "PNG"), 33, b"\0\0\0\0abCd\x78\x06\xe9\xb3" * 200_000),
    "a JPEG after 3 MB of padding": lambda: inserted(blank_picture(8, "JPEG"), 2, b"\xff" * 3_000_000),
    "a JPEG of 5,000 scans": jpeg_of_scans,
}
