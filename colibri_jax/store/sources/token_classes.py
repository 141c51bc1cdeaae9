"""The classes of tokens that Engram hashes, which safetensors leave to be derived from the tokenizer."""

import re

from tokenizers import Tokenizer, normalizers

_SPACING = re.compile(r"[ \t\r\n]+")
_BROKEN = "\ufffd"
_AS_SPACE = "\ue000"  # The model's own code marks a lone space with it, and so reads it as one.


def token_classes(tokenizer_json: str) -> tuple[int, ...]:
    """Tokens that differ only in case, accents or spacing share a class. Classes are numbered as they first occur."""
    tokenizer, strip = Tokenizer.from_str(tokenizer_json), normalizers.Strip()
    fold = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    )

    def spelling(token: int) -> str:
        text = tokenizer.decode([token], skip_special_tokens=False)
        if _BROKEN in text:  # It has only a part of a character.
            return tokenizer.id_to_token(token) or text
        folded = _SPACING.sub(" ", fold.normalize_str(text))
        return folded if folded == " " else strip.normalize_str(folded).replace(_AS_SPACE, " ") or text

    numbers: dict[str, int] = {}
    return tuple(numbers.setdefault(spelling(token), len(numbers)) for token in range(tokenizer.get_vocab_size()))
