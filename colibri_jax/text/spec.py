"""All that a store keeps about text."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class TextSpec:
    # For the `tokenizers` library. The post-processor holds the rule for adding BOS. Special tokens are matched
    # before normalization, which is what lets `Tokenizer` keep their spellings in a message as text.
    tokenizer_json: str
    chat_template: str | None  # Jinja source
    special_tokens: Mapping[str, str]  # the template's variables: bos_token, eos_token, ...
    stop_ids: tuple[int, ...]  # any of these ends an answer
    sampling: Mapping[str, float] | None = None  # the publisher's defaults; None if the import did not look for them
