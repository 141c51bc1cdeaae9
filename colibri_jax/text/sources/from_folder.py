"""The tokenizer, chat template and stop ids of a Hugging Face folder."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.notation.sizes import MIB
from colibri_jax.text.backend import Json, bos_processor, leading_ids, load_backend
from colibri_jax.text.marks import ends_of_turn, is_frame
from colibri_jax.text.sources.from_tekken import NAMED_TOKENS, tokenizer_from_tekken
from colibri_jax.text.sources.from_tiktoken import tokenizer_from_tiktoken
from colibri_jax.text.sources.sampling_defaults import from_generation_config
from colibri_jax.text.sources.small_files import damaged, is_listed, read_optional_json, read_text
from colibri_jax.text.spec import TextSpec

log = logging.getLogger(__name__)

TOKENIZER_MEMORY_BYTES = 768 * MIB  # By `parse_json`'s estimate, which is about twice what a real tokenizer takes.

_TOKENIZER_FILES = ("tokenizer.json", "tiktoken.model", "tekken.json")  # The first that is there counts.
_OTHER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "tokenizer_config.json")


def text_from_folder(folder: Path, generates: bool = True) -> TextSpec | None:
    """None if the folder has no tokenizer at all."""
    path = next(filter(is_listed, (folder / name for name in _TOKENIZER_FILES)), None)
    if path is None:
        refuse_other_tokenizers(folder)
        return None

    config = read_optional_json(folder / "tokenizer_config.json")
    if path.name == "tekken.json":
        tokenizer = tokenizer_from_tekken(path, read_optional_json(path, TOKENIZER_MEMORY_BYTES))
        config = NAMED_TOKENS | config
    elif path.suffix == ".json":
        tokenizer = read_optional_json(path, TOKENIZER_MEMORY_BYTES)
    else:
        tokenizer = tokenizer_from_tiktoken(path, read_text(path), config)
    tokenizer.update(truncation=None, padding=None)  # either would change a prompt in silence
    backend = load_backend(json.dumps(tokenizer), str(path))
    special_tokens = named_tokens(read_optional_json(folder / "special_tokens_map.json")) | named_tokens(config)
    ids = {name: backend.token_to_id(token) for name, token in special_tokens.items()}
    bos_id, eos_id = ids.get("bos_token"), ids.get("eos_token")

    if config.get("add_bos_token") and bos_id is not None and not leading_ids(backend):
        tokenizer["post_processor"] = bos_processor(special_tokens["bos_token"], bos_id)
    for token in tokenizer.get("added_tokens", ()):
        if token["special"] or token["content"] in special_tokens.values() or is_frame(token["content"]):
            token.update(special=True, normalized=False)  # see TextSpec

    stop_ids = {*_configured_stop_ids(folder), *([] if eos_id is None else [eos_id])}
    added = {token.content: token_id for token_id, token in backend.get_added_tokens_decoder().items()}
    ends = ends_of_turn([token for token in added if added[token] in stop_ids], added, add_usual=False)
    stop_ids = (stop_ids - set(added.values())) | {added[token] for token in ends}
    if generates and not stop_ids:
        log.warning("%s names no end-of-sequence token, so answers end only at max_tokens or a stop string.", folder)
    tokenizer_json = json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":"))
    sampling = from_generation_config(read_optional_json(folder / "generation_config.json"))
    return TextSpec(tokenizer_json, _chat_template(folder, config), special_tokens, tuple(sorted(stop_ids)), sampling)


def refuse_other_tokenizers(folder: Path, further_names: Sequence[str] = ()) -> None:
    """For a folder that has no tokenizer which can be read."""
    if other := next((name for name in (*further_names, *_OTHER_TOKENIZER_FILES) if is_listed(folder / name)), None):
        raise ModelError(
            f"{folder} has {other} but no tokenizer.json. Download that file, or write it with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )


def named_tokens(config: Json) -> dict[str, str]:
    """bos_token, eos_token and their like. Each is written as a string or as an object with its `content`."""
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}


def _configured_stop_ids(folder: Path) -> Iterator[int]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        config = read_optional_json(path)
        for section in (config, config.get("text_config")):
            named = section.get("eos_token_id") if isinstance(section, dict) else None
            if named is None:
                continue
            ids: list[Any] = named if isinstance(named, list) else [named]
            if not all(type(token_id) is int for token_id in ids):
                raise damaged(path, f"eos_token_id is {named!r}, not a number or a list of numbers")
            yield from (token_id for token_id in ids if token_id >= 0)


def _chat_template(folder: Path, config: Json) -> str | None:
    if is_listed(path := folder / "chat_template.jinja"):
        return read_text(path)
    template = read_optional_json(path := folder / "chat_template.json").get("chat_template")
    if template is None:
        path, template = folder / "tokenizer_config.json", config.get("chat_template")
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict):
        if "default" not in template:
            log.warning("None of the chat templates in %s is named 'default', so only raw prompts will work.", path)
        template = template.get("default")
    if not isinstance(template, str | None):
        raise damaged(path, "chat_template is not text")
    return template
