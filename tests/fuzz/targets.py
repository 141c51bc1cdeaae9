"""Each method damages a sound input and reads it as the product does. They run in a worker, which limits them."""

import base64
import json
import logging
import math
import os
import shutil
import traceback
import warnings
from pathlib import Path
from random import Random

import httpx
import numpy as np
from PIL import Image, ImageCms

from colibri_jax.errors import ColibriError
from colibri_jax.lab.traces.trace import read_trace
from colibri_jax.pictures.picture import from_bytes, from_inline
from colibri_jax.pictures.pixels import decoded, on_white
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.planner import plan_for
from colibri_jax.plan.vision import plan_tower
from colibri_jax.serve.bodies import read_parameters
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.images.requests import EditRequest
from colibri_jax.settings.schema import Settings
from colibri_jax.store.catalog import list_stores
from colibri_jax.store.consistency import require_consistent
from colibri_jax.store.files import checksum
from colibri_jax.store.importing.conversion import plan_conversion
from colibri_jax.store.records.history import read_history
from colibri_jax.store.records.prefix_cache import HEADER_BYTES, PrefixCache
from colibri_jax.store.records.routing import RoutingRecord, read_routing, write_routing
from colibri_jax.store.sources.from_gguf import gguf_source
from colibri_jax.store.sources.from_safetensors import folder_source
from colibri_jax.store.sources.gguf_header import read_gguf
from colibri_jax.store.sources.model_files import ModelFiles
from colibri_jax.store.sources.pipelines import pipeline_source
from colibri_jax.store.sources.towers import tower_in_mmproj
from colibri_jax.store.store import Store
from colibri_jax.text.dialects import DIALECTS, HARMONY
from colibri_jax.text.harmony import ChannelParser
from colibri_jax.text.reply import ReplyParser
from colibri_jax.text.tokenizer import Tokenizer
from tests.fuzz.mutations import mutate_bytes, mutate_json
from tests.pictures.tiny import encoded, picture

CHECKPOINTS = Path(__file__).parents[2] / "checkpoints"
TOOL = {
    "type": "object",
    "properties": {"a": {"anyOf": [{"$ref": "#/$defs/n"}, {"type": "string"}]}, "b": {"enum": [1]}},
}
PIPELINE_CONFIGS = ["model_index.json", "scheduler/scheduler_config.json", "processor/preprocessor_config.json"]
PIPELINE_CONFIGS += [f"{part}/config.json" for part in ("text_encoder", "transformer", "vae")]
DECODING_BYTES = 128 << 20  # As a budget would have it.


class DiscardedError(ColibriError):
    """For the readers that pass over a damaged input, and raise nothing."""


def damaged_json(random, data):
    if random.random() < 0.2:
        return mutate_bytes(random, data)
    text = json.dumps(mutate_json(random, json.loads(data)), ensure_ascii=random.random() < 0.5)
    return text.encode(errors="surrogatepass")


def plan(outline):
    plan_for(outline, Machine(1 << 32, "", 0, 2), Settings())


def read_source(source):
    plan(plan_conversion(source, None).outline)
    if text := source.read_text():
        Tokenizer(text).encode("the dog")


def picture_files():
    """Each format, in the modes and with the extras that take other paths."""
    (exif := Image.Exif())[0x0112] = 6
    extras = {"exif": exif.tobytes(), "icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}
    frames = {"save_all": True, "append_images": [picture(12, 8, 1)]}
    kinds = {
        "PNG": [("RGBA", extras), ("P", {"transparency": 1}), ("I;16", {"transparency": 1}), ("RGB", frames)],
        "JPEG": [("RGB", extras), ("CMYK", extras), ("L", {"progressive": True})],
        "WEBP": [("RGBA", extras), ("RGB", frames)],
        "GIF": [("P", {"transparency": 1}), ("RGB", frames)],
        "BMP": [("RGB", {}), ("P", {})],
        "TIFF": [("F", {}), ("I", {}), ("RGBA", extras | {"compression": "tiff_lzw"})],
        "AVIF": [("RGBA", extras)],
    }
    return [encoded(picture(12, 8, mode=mode), kind, **more) for kind in kinds for mode, more in kinds[kind]]


def read_picture(found):
    if found.decoding_bytes > DECODING_BYTES:
        raise DiscardedError
    image = on_white(decoded(found))
    assert (image.mode, image.size) == ("RGB", found.size)


class Targets:
    def __init__(self, ask, scratch, gguf, folder, pipeline, mmproj):
        logging.disable()
        self._scratch, self._gguf, self._folder = scratch / "input", gguf, folder
        self._pipeline, self._mmproj = pipeline, mmproj
        self._gguf_header_bytes = min(tensor.offset for tensor in read_gguf(gguf).tensors)
        self._outline = plan_conversion(gguf_source([gguf]), None).outline
        warnings.filterwarnings("ignore", module="PIL")
        self._pictures = picture_files()
        for data in self._pictures:
            read_picture(from_bytes(data, "It"))
        read_source(gguf_source([gguf]))  # Libraries load and start their threads before the limits apply.

    def run(self, target, seed):
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        try:
            getattr(self, target)(Random(seed))
        except (ColibriError, ApiError):
            return "refused"
        except Exception:
            return traceback.format_exc(limit=-2)
        return "read"

    def gguf(self, random):
        (path := self._scratch / "a.gguf").write_bytes(
            mutate_bytes(random, self._gguf.read_bytes(), self._gguf_header_bytes)
        )
        read_source(gguf_source([path]))

    def safetensors(self, random):
        data = (path := self._copy(self._folder) / "model.safetensors").read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        header = damaged_json(random, data[8:end])
        whole = len(header).to_bytes(8, "little") + header + data[end:]
        path.write_bytes(mutate_bytes(random, data, 16) if random.random() < 0.1 else whole)
        read_source(folder_source(self._scratch, "a"))

    def config(self, random):
        path = self._copy(self._folder) / random.choice(["config.json", "config.json", "tokenizer_config.json"])
        path.write_bytes(damaged_json(random, path.read_bytes()))
        read_source(folder_source(self._scratch, "a"))

    def index(self, random):
        shard = (self._copy(self._folder) / "model.safetensors").rename(self._scratch / "a.safetensors")
        index = {"metadata": {"total_size": 1}, "weight_map": dict.fromkeys(["a", "b", "c"], shard.name)}
        (self._scratch / "model.safetensors.index.json").write_bytes(damaged_json(random, json.dumps(index).encode()))
        folder_source(self._scratch, "a")

    def routing(self, random):
        config, path = self._outline.config, self._scratch / "a.routing"
        write_routing(path, RoutingRecord(np.ones((config.layers, config.experts)), np.ones(config.experts)))
        path.write_bytes(damaged_json(random, path.read_bytes()))
        if not (record := read_routing(path, self._outline)):
            raise DiscardedError
        assert record.uses.shape == (config.layers, config.experts)
        assert all(0 <= count < math.inf for count in (*record.uses.flat, *record.ranks))

    def manifest(self, random):
        """With a checksum that matches, as in a store that someone else made."""
        first_line, _, body = (
            (CHECKPOINTS / f"tiny-v{random.randint(1, 3)}/manifest.json").read_bytes().partition(b"\n")
        )
        changed = damaged_json(random, b"{" + body)[1:]
        first_line = first_line.replace(checksum(body).encode(), checksum(changed).encode())
        (self._scratch / "manifest.json").write_bytes(first_line + b"\n" + changed)
        list_stores(self._scratch.parent)
        store = Store(self._scratch)
        require_consistent(store.outline, "", "")
        store.spread  # noqa: B018
        plan(store.outline)

    def history(self, random):
        (self._scratch / "chat.json").write_bytes(
            damaged_json(random, (CHECKPOINTS / "session-v1/chat.json").read_bytes())
        )
        for message in read_history(self._scratch):
            message["content"].encode()
        if not (self._scratch / "chat.json").exists():
            raise DiscardedError

    def pages(self, random):
        data = (path := next(self._copy(CHECKPOINTS / "session-v1").glob("*.kv"))).read_bytes()
        header = json.loads(data[:HEADER_BYTES])
        changed = damaged_json(random, data[:HEADER_BYTES]).ljust(HEADER_BYTES) + data[HEADER_BYTES:]
        path.write_bytes(changed if random.random() < 0.6 else mutate_bytes(random, data))
        cache = PrefixCache(self._scratch, header["subject"], len(data) - HEADER_BYTES - 16, 1 << 30)
        try:
            pages = [cache.read(page.key) for page in cache.find(header["tokens"])]
        finally:
            cache.close()
        if not any(pages):
            raise DiscardedError
        assert pages == [data[HEADER_BYTES:-16]]

    def trace(self, random):
        sound = (CHECKPOINTS / "trace-v1.jsonl").read_bytes().splitlines()
        lines = list(sound)
        for index in random.sample(range(len(lines)), 3) + [0] * random.randrange(2):
            lines[index] = damaged_json(random, sound[index])
        (path := self._scratch / "a.jsonl").write_bytes(b"\n".join(lines))
        trace = read_trace(path)
        json.dumps(trace.to_json(), allow_nan=False), repr(trace)

    def calls(self, random):
        dialect = random.choice(list(DIALECTS.values()))
        calls = [("f", mutate_json(random, {"a": "text", "b": 1, "c": {"d": [1]}})), ("g", {})]
        text = mutate_bytes(random, dialect.spell(calls).encode(errors="replace")).decode(errors="replace")
        tools = {"f": mutate_json(random, TOOL | {"$defs": {"n": {"type": ["integer", "null"]}}}), "g": {}}
        parser, step = (
            ChannelParser() if dialect == HARMONY else ReplyParser(dialect, tools),
            random.choice([4, 1 << 30]),
        )
        text = text[:40_000]  # About 10,000 tokens.
        kinds = set()
        for start in range(0, len(text) + 1, step):
            for part in parser.push(text[start : start + step], start + step > len(text)):
                part.text.encode()
                kinds.add(part.kind)
        if "call" not in kinds:
            raise DiscardedError

    def picture(self, random):
        data = random.choice(self._pictures)
        if random.random() < 0.1:
            url = mutate_bytes(random, b"data:image/png;base64," + base64.b64encode(data))
            read_picture(from_inline(url.decode(errors="surrogateescape"), "It"))
        else:
            read_picture(from_bytes(mutate_bytes(random, data, random.choice([64, 256, None])), "It"))

    def form(self, random):
        headers = {"content-type": "multipart/form-data; boundary=edge"}
        fields, files = {"prompt": "A fox", "n": "2", "stream": "true"}, [("image[]", ("a.png", b"pixels"))] * 2
        body = httpx.Request("POST", "/", headers=headers, data=fields, files=files).read()
        kind = headers["content-type"]
        if random.random() < 0.2:
            kind = mutate_bytes(random, kind.encode()).decode("latin-1")
        read_parameters(mutate_bytes(random, body), EditRequest, lambda _: None, kind)

    def pipeline(self, random):
        shutil.copytree(self._pipeline, self._scratch, copy_function=os.symlink, dirs_exist_ok=True)
        data = (path := self._scratch / random.choice(PIPELINE_CONFIGS)).read_bytes()
        path.unlink()
        path.write_bytes(damaged_json(random, data))
        outline = plan_conversion(pipeline_source("a", ModelFiles(self._scratch)), None).outline
        plan(outline)
        assert np.isfinite(outline.config.schedule.levels(3, 4096)).all()

    def mmproj(self, random):
        header_bytes = min(tensor.offset for tensor in read_gguf(self._mmproj).tensors)
        (self._scratch / "a.gguf").write_bytes(mutate_bytes(random, self._mmproj.read_bytes(), header_bytes))
        source = tower_in_mmproj("a", ModelFiles(self._scratch), "a.gguf")
        plan_tower(plan_conversion(source, None).outline, source.family.grid(source.config, 64, 48, 100), Settings())

    def _copy(self, folder):
        return shutil.copytree(folder, self._scratch, dirs_exist_ok=True)
