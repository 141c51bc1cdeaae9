"""Where a folder keeps its config, its tokenizer and its weights.

A language model has them all at the top. An encoder also has *side files*, which say how its states become an answer,
and may have further weights. Its family gets the side files, parsed, in the field `side_files`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.models.encoders.registry import FILES as ENCODER_FILES
from colibri_jax.models.family import Family
from colibri_jax.models.header import Fields
from colibri_jax.text.sources.small_files import damaged, is_listed, read_json, read_json_value

CONFIG, SINGLE, TOKENIZER_CONFIG = "config.json", "model.safetensors", "tokenizer_config.json"
MODULES, SENTENCE_CONFIG = "modules.json", "sentence_bert_config.json"
LAYA_CONFIG = "rl_agent_config.json"
CLEF_CONFIG, CLEF_HEAD = "joint_head_config.json", "joint_head.safetensors"
MARKERS = (CONFIG, LAYA_CONFIG)  # A model's folder has one of these.

EMBEDDING_DECODERS = ("qwen3", "qwen2", "llama", "mistral")  # Embedders if their states are pooled.
EMBEDDER = "_embedder"  # Ends the name of such a decoder's family.
MAX_MODULES = 16

_FOLDER_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_SENTENCE_CONFIGS = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta", "camembert")]
_MODULES_WITH_WEIGHTS = ("Dense", "LayerNorm")


@dataclass(frozen=True)
class Layout:
    """Paths are relative to the folder."""

    family: object  # Its name, as the files give it.
    fields: Fields
    files: tuple[str, ...] = ()  # All that an encoder's fields were read from.
    text_folder: str = ""  # With its slash.
    modules: Mapping[str, str] = field(default_factory=dict)  # sentence-transformers' classes, by their folders.

    @property
    def is_encoder(self) -> bool:
        return bool(self.files)

    @property
    def side_files(self) -> Mapping[str, Any]:
        return self.fields.values["side_files"] if self.is_encoder else {}

    @property
    def needed_weights(self) -> list[str]:
        """The files of weights, apart from the backbone's, that it cannot do without."""
        modules = [f"{path}/{SINGLE}" for path, kind in self.modules.items() if kind in _MODULES_WITH_WEIGHTS]
        return [CLEF_HEAD] if self.family == "clef" else modules

    def further_weights(self, exists: Callable[[str], bool], where: object) -> dict[str, str]:
        """The files of weights apart from the backbone's, each with what precedes the names of its tensors."""
        prefixes = {f"{path}/{SINGLE}": f"{path}/" for path in self.modules}
        if self.family == "clef":
            prefixes[CLEF_HEAD] = "joint_head."
        for path in self.modules:
            if not exists(f"{path}/{SINGLE}") and exists(f"{path}/pytorch_model.bin"):
                raise ModelError(
                    f"{where} has the weights of {path} only as pytorch_model.bin, which is not read. Write them as "
                    "safetensors with SentenceTransformer(model).save(folder), and pass that folder."
                )
        if missing := next((file for file in self.needed_weights if not exists(file)), None):
            raise ModelError(f"{where} lacks {missing}, which holds some of its weights. Download that file too.")
        return {file: prefix for file, prefix in prefixes.items() if exists(file)}


def is_decoder_embedder(family: Family[Any]) -> bool:
    return family.model_type.endswith(EMBEDDER)


def is_model_folder(folder: Path) -> bool:
    return any((folder / name).is_file() for name in MARKERS)


def read_layout(folder: Path, fetch: Callable[[str], None] = lambda file: None) -> Layout:
    """`fetch` is for a folder that is still being filled: it brings a file, if there is one, before that is read."""
    files = _Files(folder, fetch)
    if files.has(LAYA_CONFIG):
        files.add(LAYA_CONFIG)
        return files.encoder("laya", "encoder/config.json", text_folder="tokenizer/")
    fetch(CONFIG)
    fields = Fields(read_json(folder / CONFIG), str(folder / CONFIG))
    model_type = fields.get("model_type")
    if model_type == "extractor":
        files.add(CONFIG)
        return files.encoder("gliner2", "encoder_config/config.json")
    if files.add(CLEF_CONFIG):
        return files.encoder("clef")
    if isinstance(model_type, str) and model_type in ENCODER_FILES:
        return files.sentence_encoder(model_type, files.modules())
    # With `auto_map`, the model's own code may attend in another way than the decoder that it is named for.
    may_embed = model_type in EMBEDDING_DECODERS and not fields.get("auto_map")
    if may_embed and "Pooling" in (modules := files.modules()).values():
        return files.sentence_encoder(model_type + EMBEDDER, modules)
    if model_type is None:
        files.modules()  # Refuses sentence-transformers' oldest layout, whose config.json holds only a version.
    return Layout(model_type, fields)


class _Files:
    """Gathers the side files of one folder."""

    def __init__(self, folder: Path, fetch: Callable[[str], None]) -> None:
        self._folder, self._fetch = folder, fetch
        self._parsed: dict[str, Any] = {}
        self._read: list[str] = []

    def has(self, file: str) -> bool:
        self._fetch(file)
        return is_listed(self._folder / file)

    def add(self, file: str, known_as: str = "") -> bool:
        """Whether there is such a file."""
        if not self.has(file):
            return False
        path = self._folder / file
        self._parsed[known_as or file] = read_json_value(path) if file == MODULES else read_json(path)
        self._read.append(file)
        return True

    def modules(self) -> dict[str, str]:
        if not self.add(MODULES):
            return {}
        path, listed = self._folder / MODULES, self._parsed[MODULES]
        if not isinstance(listed, list) or not all(map(_is_module, listed)):
            raise damaged(path, "it is not a list of modules, each with a type and a path")
        if len(listed) > MAX_MODULES:
            raise ModelError(f"{path} lists {len(listed)} modules, and the limit is {MAX_MODULES}. Check the file.")
        modules = {module["path"]: module["type"].rpartition(".")[2] for module in listed if module["path"]}
        for folder in modules:
            if not _FOLDER_NAME.fullmatch(folder):
                raise ModelError(f"{path} has a module at {folder!r:.80}; its path must name a folder beside it.")
        if listed and (first := listed[0]["path"]):
            raise ModelError(
                f"{path} starts with a module in {first}, and not with a transformer beside it. If that folder holds "
                "one, write the model anew with SentenceTransformer(model).save(folder), and pass that folder."
            )
        return modules

    def sentence_encoder(self, family: str, modules: Mapping[str, str]) -> Layout:
        for path in modules:
            self.add(f"{path}/{CONFIG}")
        for file in _SENTENCE_CONFIGS:  # Early releases named it for the backbone.
            if self.add(file, known_as=SENTENCE_CONFIG):
                break
        self.add("config_sentence_transformers.json")
        return self.encoder(family, modules=modules)

    def encoder(
        self, family: str, config: str = CONFIG, text_folder: str = "", modules: Mapping[str, str] | None = None
    ) -> Layout:
        if not self.has(config):
            raise ModelError(f"{self._folder} lacks {config}, which a {family} model needs. Download that file too.")
        self.add(text_folder + TOKENIZER_CONFIG, known_as=TOKENIZER_CONFIG)
        path = self._folder / config
        fields = Fields(read_json(path) | {"side_files": self._parsed}, str(path))
        return Layout(family, fields, (config, *self._read), text_folder, modules or {})


def _is_module(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("type", "path"))
