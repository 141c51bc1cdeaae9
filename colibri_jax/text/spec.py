"""All that a store keeps about text."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class TextSpec:
    tokenizer_json: str  # for the `tokenizers` library; its post-processor holds the rule for adding BOS
    chat_template: str | None  # Jinja source
    special_tokens: Mapping[str, str]  # the template's variables: bos_token, eos_token, ...
    stop_ids: tuple[int, ...]  # any of these ends an answer
