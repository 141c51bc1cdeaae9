"""A model's own chat template, run in Jinja's sandbox with what transformers offers templates."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from colibri_jax.errors import ColibriError, ModelError, PromptError

# A prompt may be this many characters long, plus this many for each character of its messages.
BASE_CHARS, CHARS_PER_INPUT_CHAR = 1 << 20, 16

_CURE = "Write the prompt out in full and pass --raw (raw=True)."


class TemplateError(ModelError):
    """The fault may be the template's or that of what it was given."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault} {_CURE}")
        self.fault = fault


def render_chat(
    source: str,
    messages: Sequence[Mapping[str, Any]],
    special_tokens: Mapping[str, str],
    extra: Mapping[str, Any] | None = None,
) -> str:
    """The prompt for `messages`, ending where the assistant's answer begins."""
    variables = {"add_generation_prompt": True, "tools": None, "documents": None, **(extra or {}), "messages": messages}
    limit = BASE_CHARS + CHARS_PER_INPUT_CHAR * len(repr(variables))
    parts, length = [], 0
    try:
        for part in _compile(source).generate({**special_tokens, **variables}):
            length += len(part)
            if length > limit:
                raise TemplateError(f"The model's chat template wrote more than {limit:,} characters.")
            parts.append(part)
    except ColibriError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way that Python can
        raise TemplateError(f"The model's chat template failed ({type(error).__name__}: {error}).") from error
    return "".join(parts)


@functools.lru_cache(maxsize=4)
def variables_of(source: str) -> frozenset[str]:
    """The names that a template reads. One that cannot be parsed reads none, and says why when it is used."""
    try:
        return frozenset(node.name for node in _compile(source).environment.parse(source).find_all(jinja2.nodes.Name))
    except (jinja2.TemplateError, RecursionError):
        return frozenset()


@functools.lru_cache(maxsize=4)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source, globals={"raise_exception": _refuse, "strftime_now": _strftime_now})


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
    raise PromptError(f"The model's chat template refuses these messages: {message}")


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
