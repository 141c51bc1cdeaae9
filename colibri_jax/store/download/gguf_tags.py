"""Which of a repository's GGUF files a name stands for, and which of them only lie beside a model."""

import re
from collections.abc import Collection, Iterable
from os.path import commonpath
from pathlib import PurePosixPath

from colibri_jax.errors import ModelError
from colibri_jax.settings.fields import suggestion
from colibri_jax.store.download.hub_names import HubName
from colibri_jax.store.sources.from_gguf import gguf_name, part_names

SHOWN = 40

_DRAFTERS = "mtp|eagle3|dflash|dspark"
_AUXILIARY_FILE = re.compile(r"(^|[-_.])mmproj([-_.]|$)|(^|\.)imatrix([-_.]\w+)?\.gguf$|^imatrix[-_.]", re.IGNORECASE)
_DRAFTER_FILE = re.compile(rf"^(?i:{_DRAFTERS})[-_.]|[-_.]({_DRAFTERS})-")
_DRAFTER_WORD = re.compile(rf"(^|[-_./])({_DRAFTERS})[-_./]", re.IGNORECASE)
_MMPROJ_WORD = re.compile(r"(^|[-_.])mmproj(?=[-_.]|$)", re.IGNORECASE)
_MTP_WORD = re.compile(r"(^|[-_./])mtp(?=[-_./]|$)", re.IGNORECASE)
_ENCODING = re.compile(r"(?:^|[-._])(?:UD-)?(?P<tag>(?:[IT]?Q|BF|FP?|MXFP|NVFP)(?P<bits>\d+)\w*)$", re.IGNORECASE)


def model_files(paths: Iterable[str]) -> list[str]:
    """The GGUFs that are neither projectors, importance matrices nor drafters.

    A name like Model-MTP-Q8_0 is a drafter's in some repositories, and in others that of a model which includes its
    drafter. It counts as a model only where no file has a plainer name.
    """
    files = [path for path in _weights(paths) if not _DRAFTER_FILE.search(gguf_name(PurePosixPath(path)))]
    return [path for path in files if not _DRAFTER_WORD.search(path)] or files


def pick_gguf(name: HubName, paths: Collection[str]) -> list[str]:
    """Every part of the file that is named, or of the one model that has the folder and the tag."""
    if name.is_file and not any(part in paths for part in _parts(name.path)):
        cure = suggestion(name.path, (path for path in paths if path.endswith(".gguf")))
        raise ModelError(f"{name.repo} has no file {name.path}.{cure or ' Check the name and its folder.'}")
    parts = _parts(name.path if name.is_file else _pick_model(name, paths))
    if missing := [part for part in parts if part not in paths]:
        raise ModelError(f"{name.repo} lacks {missing[0]}, one of the model's {len(parts)} parts. Choose another tag.")
    return parts


def mtp_files(model: str, paths: Collection[str]) -> list[str]:
    """Every part of the multi-token-prediction drafter that goes with the file `model`. Empty if there is none.

    It is not named after another of the repository's models. The best has the model's name, then lies nearest to it,
    then has its encoding, or the nearest number of bits. Only names are read, so the caller must check its header.
    """
    models, (title, tag, bits) = set(model_files(paths)), _described(model)
    other_titles = {_described(path)[0] for path in models} - {title, ""}
    drafters = [
        path
        for path in _weights(paths)
        if path not in models and path not in _parts(model) and _drafter_kind(path) == "mtp"
        if _described(path)[0] not in other_titles and all(part in paths for part in _parts(path))
    ]

    def distance(path: str) -> tuple[bool, int, bool, int]:
        its_title, its_tag, its_bits = _described(path)
        shared_folders = PurePosixPath(commonpath([path, model])).parts
        return its_title != title, -len(shared_folders), its_tag != tag, abs(its_bits - bits)

    return _parts(min(drafters, key=distance)) if drafters else []


def mmproj_file(model: str, paths: Collection[str]) -> str | None:
    """The vision tower that goes with the file `model`, which may be that tower itself.

    Its name has the model's title or none at all, as mmproj-F16.gguf has. The best then has the model's title, lies
    nearest to it, and has 16 bits. Only names are read, so the caller must check that it fits.
    """
    if _MMPROJ_WORD.search(PurePosixPath(model).name):
        return model
    title, candidates = _described(model)[0], []
    for path in paths:
        if _MMPROJ_WORD.search(name := PurePosixPath(path).name):
            its_title, _, bits = _described(_MMPROJ_WORD.sub("", name))
            is_named = its_title not in ("", "model")
            if not is_named or title.startswith(its_title):
                shared_folders = PurePosixPath(commonpath([path, model])).parts
                candidates.append((not is_named, -len(shared_folders), abs(bits - 16), path))
    return min(candidates)[-1] if candidates else None


def _pick_model(name: HubName, paths: Collection[str]) -> str:
    """Any part of it."""
    if name.path in paths:
        raise ModelError(f"{name.path} of {name.repo} is no GGUF. For the repository's safetensors, leave it out.")
    folder = f"{name.path}/" if name.path else ""
    where = f"{name.repo}/{name.path}" if name.path else name.repo
    ggufs = [path for path in sorted(paths) if path.startswith(folder) and path.endswith(".gguf")]
    if not ggufs:
        cure = "Safetensors are read only from the top of a repository." if folder else ""
        raise ModelError(f"{where} has no GGUF files. {cure or f'For its safetensors, leave out :{name.tag}.'}")
    models = {_whole_name(path): path for path in model_files(paths) if path.startswith(folder)}
    found = _with_tag(name.tag, models)
    if len(found) == 1:
        return models[found[0]]
    with_tag = f" with the tag {name.tag}" if name.tag else ""
    if found:
        raise ModelError(
            f"{where} has {len(found)} GGUFs{with_tag}. Put one of these after the colon: {', '.join(found[:SHOWN])}."
        )
    message = f"{where} has no GGUF{with_tag}"
    if others := _with_tag(name.tag, [_whole_name(path) for path in ggufs]):
        message += f" that is a model: by its name, {others[0]}.gguf only goes with one, as a drafter does"
    tags = sorted({re.split(r"[-./]", model)[-1] for model in models})
    cure = suggestion(name.tag.upper(), (known.upper() for known in tags))
    raise ModelError(f"{message}.{cure} Its tags: {', '.join(tags[:SHOWN]) or 'none'}.")


def _with_tag(tag: str, names: Collection[str]) -> list[str]:
    """Those that are called `tag`, or else have it as a word of their name or folder. Without a tag, all."""
    if not tag:
        return list(names)
    wanted = tag.lower().removesuffix(".gguf")
    word = re.compile(rf"(^|[-_./]){re.escape(wanted)}($|[-./])")
    return (
        [name for name in names if wanted == name.lower()]
        or [name for name in names if wanted == PurePosixPath(name).name.lower()]
        or [name for name in names if word.search(name.lower())]
    )


def _weights(paths: Iterable[str]) -> list[str]:
    ggufs = sorted(path for path in paths if path.endswith(".gguf"))
    return [path for path in ggufs if not _AUXILIARY_FILE.search(PurePosixPath(path).name)]


def _drafter_kind(path: str) -> str | None:
    word = _DRAFTER_WORD.search(PurePosixPath(path).name) or _DRAFTER_WORD.search(path)
    return word[2].lower() if word else None


def _described(path: str) -> tuple[str, str, int]:
    """The title, the encoding and its bits: mtp-Qwen3-8B-Q4_0.gguf gives qwen3-8b, q4_0 and 4."""
    name = _MTP_WORD.sub("", PurePosixPath(_whole_name(path)).name.lower()).lstrip("-_.")
    if encoding := _ENCODING.search(name):
        return name[: encoding.start()], encoding["tag"], int(encoding["bits"])
    return name, "", 0


def _parts(path: str) -> list[str]:
    any_part = PurePosixPath(path)
    return [str(any_part.with_name(name)) for name in part_names(any_part.name)]


def _whole_name(path: str) -> str:
    return str(PurePosixPath(path).with_name(gguf_name(PurePosixPath(path)))).removesuffix(".gguf")
