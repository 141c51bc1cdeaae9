"""The `tokenizers` library and its JSON format, as both importers and the tokenizer need them."""

from itertools import takewhile
from typing import Any

import tokenizers

from colibri_jax.errors import ModelError

Json = dict[str, Any]

# A byte-level vocabulary spells a printable byte as itself, and the others with the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
CHARACTER_OF = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + rank) for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def load_backend(tokenizer_json: str, source: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(tokenizer_json)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises plain Exception, and its panics are not even that
        raise ModelError(f"{source} is damaged: {error}. Get a fresh copy of the model.") from error


def leading_ids(backend: tokenizers.Tokenizer) -> list[int]:
    """What the post-processor puts before every text: BOS, or nothing."""
    probe = backend.encode("a")
    added = zip(probe.ids, probe.special_tokens_mask, strict=True)
    return [token_id for token_id, _ in takewhile(lambda pair: pair[1], added)]


def added_token(token: str, token_id: int, is_special: bool) -> Json:
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": token, "special": is_special, **exact}


def bos_processor(token: str, token_id: int) -> Json:
    """A post-processor that puts `token` before every text."""
    bos = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, second],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }
