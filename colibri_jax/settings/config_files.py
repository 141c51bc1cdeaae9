"""Read a config file, flat or YAML, into keys and their text. What the keys mean is not known here."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from colibri_jax.errors import SettingsError
from colibri_jax.notation.sizes import KIB, format_size

MAX_BYTES = 64 * KIB
MAX_DEPTH = 8
MAX_ENTRIES = 1000  # YAML's aliases can make many entries out of few bytes.

_ASSIGNMENT = re.compile(r"([\w.-]+)\s*=(.*)")
# Text that is copied from a web page has no-break spaces, which YAML does not take for spaces.
_SPACING = re.compile(r"(?:^|(?<=[:,-]))[ \xa0]+|(?<![ \xa0])[ \xa0]++(?:#|\r?$)", re.MULTILINE)
_QUOTED = re.compile(r"""\s*(?:["\u201c]([^"\u201d]*)["\u201d]|['\u2018]([^'\u2019]*)['\u2019])\s*(?:#.*)?""")


class Entry(NamedTuple):
    key: str  # As it was written; dotted where it was nested.
    value: Any  # None where there was none.
    where: str


def read_text(path: Path, max_bytes: int, kind: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise SettingsError(f"{path} is larger than {format_size(max_bytes)}, the limit for a {kind}.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise SettingsError(f"Cannot read the {kind} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def read_config(path: Path) -> list[Entry]:
    text = read_text(path, MAX_BYTES, "config file")
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith(("#", ";"))]
    if any(_ASSIGNMENT.match(line) for _, line in lines[:2]):
        return [_flat_entry(line, f"{path}, line {number}") for number, line in lines]
    return yaml_entries(text, str(path)) if lines else []


def _flat_entry(line: str, where: str) -> Entry:
    if not (match := _ASSIGNMENT.fullmatch(line)):
        raise SettingsError(f"{where}: {line!r:.80} is not of the form key = value.")
    if quoted := _QUOTED.fullmatch(match[2]):
        return Entry(match[1], quoted[1] or quoted[2] or None, where)
    if match[2].lstrip().startswith(("'", '"')):
        raise SettingsError(f"{where}: the value of {match[1]} must end with the quote that it starts with.")
    # A comment follows a space; or, with a space after its #, a number or nothing. `/mnt/a#b` is a path.
    return Entry(match[1], re.split(r"(?:^|(?<=[\s\d]))#(?=\s|$)|\s#", match[2])[0].strip() or None, where)


def yaml_nodes(text: str, path: str) -> yaml.Node | None:
    """The parser's nodes keep their lines, repeated keys, and values as they were typed."""
    try:
        return yaml.compose(_SPACING.sub(lambda spaces: spaces[0].replace("\xa0", " "), text), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingsError(f"{path}{line}: this is not valid YAML ({error.problem}).") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid YAML ({str(error).splitlines()[0]}).") from error


def yaml_entries(text: str, path: str) -> list[Entry]:
    if not isinstance(root := yaml_nodes(text, path), yaml.MappingNode):
        if root is None or _value(root, path) is None:
            return []
        raise SettingsError(f"{path} holds no settings. Write `key: value` or `key = value` on each line.")
    entries = []
    for entry in _walk(root, (), path):
        entries.append(entry)
        if len(entries) > MAX_ENTRIES:
            raise SettingsError(f"{path} has more than {MAX_ENTRIES} settings.")
    return entries


def _walk(mapping: yaml.MappingNode, above: tuple[str, ...], path: str) -> Iterator[Entry]:
    for key, node in mapping.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        keys = (*above, str(_value(key, where)))
        if len(keys) > MAX_DEPTH:
            raise SettingsError(f"{where}: settings are nested more than {MAX_DEPTH} deep.")
        if isinstance(node, yaml.MappingNode) and node.value:
            yield from _walk(node, keys, path)
        else:
            yield Entry(".".join(keys), _value(node, where), where)


def _value(node: yaml.Node, where: str) -> str | list[str] | None:
    if isinstance(node, yaml.SequenceNode):
        if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
            raise SettingsError(f"{where}: a list may hold plain values only.")
        return [item.value for item in node.value]
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
        return node.value or None
    return None
