"""Which chat template a model gets: its own, one that ships with this package, or the user's."""

import json
from importlib import resources
from pathlib import Path

from colibri_jax.errors import SettingsError
from colibri_jax.machine.regular_files import read_file
from colibri_jax.notation.sizes import MIB
from colibri_jax.settings.fields import expand

MAX_TEMPLATE_BYTES = 16 * MIB  # A tokenizer_config.json with thousands of added tokens has one or two.

_FOR_FAMILIES = {"deepseek_v32": "deepseek-v3.2"}  # Whose publishers give a program in place of a template.

# Many templates drop the reasoning of past rounds once the user speaks again, so the prompt changes from there on.
# These variables are their publishers' way to keep it.
KEEPING_REASONING = {"preserve_thinking": True, "clear_thinking": False, "truncate_history_thinking": False}
# Where there is no such variable: the test for the current round, and one that treats every round as current.
_STABLE_TESTS = {
    "loop.index0 > ns.last_query_index": "true",  # Qwen
    "loop.index0 > ns.last_user_index": "true",  # GLM
    "loop.index0 > ns.last_question": "true",  # deepseek-v3.2.jinja
    "ns.last_non_tool_call_assistant_msg+1": "0",  # Kimi
    "not future_final_message.found": "true",  # gpt-oss
    "message == user_messages[-1]": "loop.first",  # Mistral, which moves the tools to the last question.
}


def chosen_template(setting: str | Path | None) -> str | None:
    """The text of the `chat_template` setting, which is a built-in template's name or a file."""
    if setting is None:
        return None
    return _built_in(setting) if isinstance(setting, str) else _read(expand(setting))


def template_for_family(model_type: str) -> str | None:
    return _built_in(_FOR_FAMILIES[model_type]) if model_type in _FOR_FAMILIES else None


def with_stable_history(source: str) -> str:
    """The template, changed so that it writes a past round as it did while that was the current one."""
    for test, stable in _STABLE_TESTS.items():
        source = source.replace(test, stable)
    return source


def rewrites_rounds(source: str) -> bool:
    """Whether `with_stable_history` is needed, even where `KEEPING_REASONING` is given."""
    return with_stable_history(source) != source and not any(name in source for name in KEEPING_REASONING)


def _built_in(name: str) -> str:
    return (resources.files(__package__) / f"{name}.jinja").read_text(encoding="utf-8")


def _read(path: Path) -> str:
    try:
        text = read_file(path, MAX_TEMPLATE_BYTES).decode("utf-8-sig")
        source = json.loads(text)["chat_template"] if path.suffix.lower() == ".json" else text
    except OSError as error:
        raise SettingsError(
            f"Cannot read the chat template {path}: {error.strerror}. Name a Jinja file, chatml or deepseek-v3.2."
        ) from None
    except UnicodeDecodeError:
        raise SettingsError(f"The chat template {path} is not UTF-8 text. Save it as that.") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid JSON: {error}.") from None
    except (LookupError, TypeError):
        source = None
    if not (isinstance(source, str) and "messages" in source and "{%" in source):
        raise SettingsError(
            f"{path} has no chat template. That is Jinja which goes through `messages`, alone in a file or as the "
            "text of the key chat_template in a .json file."
        )
    return source
