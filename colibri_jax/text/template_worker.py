"""Run a chat template in Jinja's sandbox, with what transformers offers templates. This is a `Worker`'s service."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from colibri_jax.errors import ColibriError, ModelError, PromptError

# A prompt may be this many characters long, plus this many for each character of its messages.
BASE_CHARS, CHARS_PER_INPUT_CHAR = 1 << 20, 16


class Renderer:
    """Even parsing is left to the methods, where the limits hold: Jinja computes constants as it compiles."""

    def __init__(self, ask: object, source: str) -> None:
        self._source = source
        # Some of Kimi's templates append to lists. What they can change is this process's copy of one request.
        self._environment = jinja2.sandbox.SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        self._environment.filters["tojson"] = _to_json

    def render(self, variables: Mapping[str, Any]) -> str:
        limit = BASE_CHARS + CHARS_PER_INPUT_CHAR * len(repr(variables))
        parts, length = [], 0
        try:
            for part in self._template.generate(variables):
                length += len(part)
                if length > limit:
                    raise ModelError(f"wrote more than {limit:,} characters")
                parts.append(part)
        except (ColibriError, MemoryError):
            raise
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            raise ModelError(f"failed ({type(error).__name__}: {error!s:.400})") from None
        return "".join(parts)

    def variables(self) -> frozenset[str]:
        try:
            return frozenset(node.name for node in self._environment.parse(self._source).find_all(jinja2.nodes.Name))
        except (jinja2.TemplateError, RecursionError, ValueError):
            return frozenset()

    @cached_property
    def _template(self) -> jinja2.Template:
        functions = {"raise_exception": _refuse, "strftime_now": _strftime_now}
        return self._environment.from_string(self._source, globals=functions)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. In a prompt it is only its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise PromptError(f"The model's chat template refuses these messages: {message!s:.400}")


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
