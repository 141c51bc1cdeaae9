"""Which chat template a model gets: its own, one that ships with this package, or the user's."""

from importlib import resources
from pathlib import Path

from colibri_jax.errors import SettingsError
from colibri_jax.machine.regular_files import read_file
from colibri_jax.notation.json_text import parse_json
from colibri_jax.notation.sizes import MIB
from colibri_jax.settings.fields import expand

MAX_TEMPLATE_BYTES = 16 * MIB  # A tokenizer_config.json with thousands of added tokens has one or two.

# The files that add up to a template, for the families whose publishers give a program in place of one.
_FOR_FAMILIES = {
    "deepseek_v32": ("deepseek-v3.2",),
    "deepseek_v4": ("deepseek-v4", "deepseek-v4-turns"),
    "deepseek_v41": ("deepseek-v4.1", "deepseek-v4-turns"),
    "kimi_k3": ("kimi-k3",),
}

# Many templates drop the reasoning of past rounds once the user speaks again, so the prompt changes from there on.
# These variables are their publishers' way to keep it.
KEEPING_REASONING = {
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
    "keep_all_reasoning": True,
}
# Where there is no such variable: the test for the current round, and one that treats every round as current.
_STABLE_TESTS = {
    "loop.index0 > ns.last_query_index": "true",  # Qwen
    "loop.index0 > ns.last_user_index": "true",  # GLM, MiniMax M2
    "loop.index0 > ns_turn.last_user_idx": "true",  # Gemma 4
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
    return "".join(map(_built_in, _FOR_FAMILIES.get(model_type, ()))) or None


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
        data = read_file(path, MAX_TEMPLATE_BYTES)
        source = parse_json(data)["chat_template"] if path.suffix.lower() == ".json" else data.decode("utf-8-sig")
    except OSError as error:
        raise SettingsError(
            f"Cannot read the chat template {path}: {error.strerror}. Name a Jinja file, chatml or deepseek-v3.2."
        ) from None
    except UnicodeDecodeError:
        raise SettingsError(f"The chat template {path} is not UTF-8 text. Save it as that.") from None
    except ValueError as error:
        raise SettingsError(f"{path} is not valid JSON: {error}.") from None
    except (LookupError, TypeError):
        source = None
    if not (isinstance(source, str) and "messages" in source and "{%" in source):
        raise SettingsError(
            f"{path} has no chat template. That is Jinja which goes through `messages`, alone in a file or as the "
            "text of the key chat_template in a .json file."
        )
    return source
