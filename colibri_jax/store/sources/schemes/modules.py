"""The lists of modules in a quantization_config. Only a plan without headers needs them."""

import fnmatch
import logging
import re
from functools import cached_property
from itertools import product

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields

log = logging.getLogger(__name__)

MAX_ALTERNATIVES = 256

# A file's regular expression could take for ever to match. The plain ones become wildcards, which cannot.
_PIECE = re.compile(r"\.\*|\\?\.|\w+|\((?:\?:)?(\w*(?:\|\w*)*)\)")
_WILDCARDS = {".*": "*", ".": "?", r"\.": "."}


class Modules:
    """An entry is the start or the end of a module's name, a start with `*` in it, or `re:` and an expression."""

    def __init__(self, fields: Fields, *keys: str) -> None:
        self._where = fields.where
        self._entries: set[str] = set()
        for key in keys:
            entries = fields.get(key, [])
            if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
                raise ModelError(f"{fields.where}: {key} is {entries!r:.60}; it must be a list of modules' names.")
            self._entries.update(map(_as_text_model, entries))

    def __contains__(self, module: str) -> bool:
        name = _as_text_model(module)
        words = name.split(".")
        ends = (".".join(end) for cut in range(len(words)) for end in (words[: cut + 1], words[cut:]))
        return not self._entries.isdisjoint(ends) or any(pattern.match(name) for pattern in self._patterns)

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        wildcards = []
        for entry in sorted(self._entries):
            if not entry.startswith("re:"):
                if "*" in entry:
                    wildcards += [entry, f"{entry}.*"]
            elif found := _as_wildcards(entry.removeprefix("re:")):
                wildcards += found
            else:
                log.warning("%s: the plan passes over %.80r, so its sizes may be off.", self._where, entry)
        return [re.compile(fnmatch.translate(wildcard)) for wildcard in wildcards]


def _as_text_model(name: str) -> str:
    return name.replace("language_model.", "") if not name.startswith("re:") else name


def _as_wildcards(expression: str) -> list[str]:
    """Nothing for an expression with more than words, dots, `.*`, `(a|b)` and anchors."""
    body = expression.removeprefix("^").removesuffix("$")
    choices, count, position = [], 1, 0
    while position < len(body):
        if not (piece := _PIECE.match(body, position)):
            return []
        choices.append([_WILDCARDS.get(piece[0], piece[0])] if piece[1] is None else piece[1].split("|"))
        count *= len(choices[-1])
        if count > MAX_ALTERNATIVES:
            return []
        position = piece.end()
    return ["".join(pieces) + ("" if expression.endswith("$") else "*") for pieces in product(*choices)]
