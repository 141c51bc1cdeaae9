"""Gather the settings: flags or keywords first, then `COLIBRI_*` environment variables, then a config file."""

import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from colibri_jax.errors import SettingsError
from colibri_jax.notation.sizes import exact_size
from colibri_jax.notation.urls import public_name
from colibri_jax.settings.config_files import Entry, read_config
from colibri_jax.settings.fields import ALL_LAYERS, Parser, expand, folder, layers, suggestion, switch
from colibri_jax.settings.schema import NO_VISION, OWN_MTP, Serving, Settings

log = logging.getLogger(__name__)

ModelName = str | os.PathLike[str]

PREFIX = "COLIBRI_"
PLANNED_SERVING = ("with_models", "max_body", "max_queue")  # The settings of a server that take memory.

# The other spellings of each setting.
ALIASES = {
    "ctx_len": "context",
    "cold_mmap": "reader",
    "with": "with_models",
    "mmproj": "vision",
    "inference.max_context": "context",
    "inference.batch_size": "batch_size",
    "storage.cold_layer_dir": "cold_dir",
    "storage.hot_layer_limit": "hot_layer_limit",
    "storage.tiering.enabled": "tiering",
    "storage.tiering.offload_dir": "cold_dir",
    "storage.tiering.cache_size": "cache_size",
    "layers.hot.count": "hot_layers",
    "layers.hot.indices": "hot_layers",
    "layers.hot.pin": "pin",
    "layers.cold.path": "cold_dir",
    "layers.cold.preload": "preload",
    "server.host": "host",
    "server.port": "port",
    "server.api_key": "api_key",
}
_SIZES = (
    "keep_download",
    "memory",
    "reserve",
    "hot_layer_limit",
    "cache_size",
    "device_memory",
    "gpu_memory",
    "sessions_size",
    "max_body",
)
# Kubernetes sets these in every pod for each service, so a service named colibri brings COLIBRI_PORT=tcp://...
_SERVICE_LINK_NAME = re.compile(r"\w+_(SERVICE_HOST|SERVICE_PORT|PORT_\d+_(TCP|UDP|SCTP))(_\w+)?")
_SERVICE_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://")
_SERVING = {field.name: field.default for field in dataclasses.fields(Serving)}


def _model_name(value: Any) -> ModelName:
    if value != "":  # The search for the model says more about an empty name.
        folder(value)
    return value


_PARSERS: dict[str, Parser] = {
    "model": _model_name,
    **{field.name: field.metadata["parse"] for schema in (Settings, Serving) for field in dataclasses.fields(schema)},
    "cold_mmap": lambda value: "mmap" if switch(value) else Settings.reader,
    "layers.hot.indices": lambda value: layers(f"{value}," if str(value).isdecimal() else value),
}
_KEYS = {name: name for name in _PARSERS if name not in ALIASES} | ALIASES


class Choice(NamedTuple):
    value: Any
    entry: Entry


@dataclasses.dataclass(frozen=True)
class Configuration:
    named_model: ModelName | None
    settings: Settings
    serving: Serving = dataclasses.field(default_factory=Serving)
    named: frozenset[str] = frozenset()  # The settings that were given, even if with their default values.

    @property
    def model(self) -> ModelName:
        if self.named_model is None:
            raise SettingsError(f"No model is named. Pass one, or set `model` in a --config file, or {PREFIX}MODEL.")
        return self.named_model


def configure(given: Mapping[str, Any], where: str, serves: bool = False) -> Configuration:
    """`given` may hold `model` and `config` beside the settings, and came from `where`. None stands for absent."""
    given = dict(given)
    refuse_serving(() if serves else given)
    config = given.pop("config", None) or os.environ.get(f"{PREFIX}CONFIG")
    from_file = read_config(expand(folder(config))) if config else []
    chosen: dict[str, Choice] = {}
    typed = [Entry(key, value, where) for key, value in given.items()]
    replaced = {_KEYS.get(_key(entry)) for entry in typed if entry.value is not None and _key(entry) != "cold_mmap"}
    unused = replaced if serves else replaced | _SERVING.keys()
    from_environment = [entry for entry in _environment() if _KEYS[_key(entry)] not in unused or _is_valid(entry)]
    for entries in (from_file, from_environment, typed):
        chosen |= {name: new for name, new in _choose(entries).items() if not _gives_way(new, chosen.get(name))}
    for name, (value, entry) in chosen.items():
        if value != _SERVING.get(name, getattr(Settings, name, None)) and (name, entry.where) != ("model", where):
            log.info("%s = %.200s, from %s", name, _shown(name, value), _origin(name, entry))
    values = {name: choice.value for name, choice in chosen.items()}
    serving = Serving(**{name: values.pop(name) for name in _SERVING if name in values})
    return Configuration(values.pop("model", None), Settings(**values), serving, frozenset(chosen))


def refuse_serving(names: Iterable[str]) -> None:
    """Refuse server settings that were passed to another command. A file or the environment may still hold them."""
    if found := [name for name in names if name in _SERVING]:
        raise SettingsError(f"{found[0]} is a setting of `colibri serve`, and has no effect here.")


def write_config(path: Path, model: ModelName, settings: Settings, serving: Serving | None = None) -> None:
    """A new YAML file with the model and each setting that is not a default, good from any working folder.

    Of a server's settings it has those that a plan depends on.
    """
    values: dict[str, Any] = {"model": from_anywhere(model)}
    for name in PLANNED_SERVING if serving else ():
        if (value := getattr(serving, name)) != _SERVING[name]:
            values |= (
                {"with": list(map(from_anywhere, value))} if name == "with_models" else {name: _spell(name, value)}
            )
    for name, value in dataclasses.asdict(settings).items():
        if value != getattr(Settings, name):
            values[name] = _portable(name, value)
    try:
        with path.open("x", encoding="utf-8") as file:
            yaml.safe_dump(values, file, sort_keys=False, allow_unicode=True)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}. Give --write-config a new file.") from error


def spelled(entries: Iterable[Entry], others: Iterable[str]) -> dict[str, Any]:
    """Settings by their own names, as plain data that reads back from any working folder.

    `others` are further keys that the caller takes, to suggest for a mistyped one.
    """
    refuse_serving(chosen := _choose(entries, tuple(others)))
    return {name: _portable(name, v) for name, (v, _) in chosen.items()}


def from_anywhere(model: ModelName) -> str:
    """A model's name that works from any folder: a local path is made absolute."""
    return str(local.absolute()) if (local := expand(model)).exists() else os.fspath(model)


def _portable(name: str, value: Any) -> Any:
    names_a_model = name in ("draft", "vision", "denoiser") and value not in (OWN_MTP, NO_VISION)
    return from_anywhere(value) if names_a_model else _spell(name, value)


def _environment() -> Iterable[Entry]:
    """Other programs set variables with this prefix too, so only a near miss is an error."""
    known = [f"{PREFIX}{key.upper()}" for key in (*_KEYS, "config") if "." not in key]
    for name, value in sorted(os.environ.items()):
        if _SERVICE_LINK_NAME.fullmatch(name) or (name.endswith("_PORT") and _SERVICE_LINK_VALUE.match(value)):
            continue
        if name in known:
            if name != f"{PREFIX}CONFIG":
                yield Entry(name, value.strip() or None, "the environment")
        elif name.startswith(PREFIX):
            tails = [key.removeprefix(PREFIX) for key in known]
            if cure := suggestion(name.removeprefix(PREFIX).upper(), tails, cutoff=0.8):
                raise SettingsError(f"There is no setting called {name}.{cure.replace('mean ', f'mean {PREFIX}')}")
            log.warning("The environment has %s, which is no setting of colibri_jax and is ignored.", name)


def _is_valid(entry: Entry) -> bool:
    """A variable that a flag replaces, or that is another command's, is no error whatever it holds."""
    try:
        _choose([entry])
    except SettingsError:
        return False
    return True


def _choose(entries: Iterable[Entry], others: tuple[str, ...] = ()) -> dict[str, Choice]:
    """The settings of one source, by their own names."""
    chosen: dict[str, Choice] = {}
    for entry in sorted(entries, key=lambda entry: _key(entry) == "cold_mmap"):  # Last, since it may give way.
        if (name := _name(entry, others)) is None or entry.value is None:
            continue
        try:
            value = _PARSERS.get(_key(entry), _PARSERS[name])(entry.value)
        except SettingsError as error:
            raise SettingsError(f"{entry.key}: {error} (In {entry.where}.)") from None
        new = Choice(value, entry)
        earlier, first = chosen.setdefault(name, new)
        if earlier != value and not _gives_way(new, chosen[name]):
            one, other = (f"{e.key} = {'***' if name == 'api_key' else e.value} (in {e.where})" for e in (first, entry))
            raise SettingsError(f"{one} and {other} disagree: both set {name}. Keep one of them.")
    return chosen


def _gives_way(new: Choice, old: Choice | None) -> bool:
    """Whether `old` stays: `cold_mmap = false` only rules mmap out, so it does not override another reader."""
    return old is not None and _key(new.entry) == "cold_mmap" and "mmap" not in (new.value, old.value)


def _key(entry: Entry) -> str:
    return entry.key.removeprefix(PREFIX).lower().replace("-", "_")


def _name(entry: Entry, others: tuple[str, ...]) -> str | None:
    """The setting that an entry names, or None for an empty section."""
    if (key := _key(entry)) in _KEYS:
        return _KEYS[key]
    if inside := [known for known in _KEYS if known.startswith(f"{key}.")]:
        if entry.value is None:
            return None
        cure = f" It is a section, with {', '.join(inside)}."
    else:
        misplaced = [known for known in _KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
        cure = (
            suggestion(key, misplaced or (*_KEYS, *others), 0 if misplaced else 0.6)
            or f" These exist: {', '.join(dict.fromkeys(_KEYS.values()))}."
        )
    raise SettingsError(f"There is no setting called {entry.key:.200} (in {entry.where}).{cure}")


def _origin(name: str, entry: Entry) -> str:
    return entry.where if entry.key == name else f"{entry.key} in {entry.where}"


def _shown(name: str, value: Any) -> str:
    """Without keys and passwords."""
    if name == "with_models":
        return ", ".join(map(public_name, value))
    return "***" if name == "api_key" else public_name(str(_spell(name, value)))


def _spell(name: str, value: Any) -> Any:
    """A value as people write it, and as it reads back."""
    if isinstance(value, Fraction):
        return f"{float(100 * value):.12g}%"
    if isinstance(value, Path):
        return str(value if str(value).startswith("~") else value.absolute())
    if name == "cold_dir" and isinstance(value, tuple):
        return [_spell(name, each) for each in value]
    if name == "size":
        return "{}x{}".format(*value)
    if name == "hot_layers":
        return "all" if value == ALL_LAYERS else list(value) if isinstance(value, tuple) else value
    return exact_size(value) if name in _SIZES else value
