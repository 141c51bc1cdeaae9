"""Which of a repository's GGUF files a tag such as Q4_K_M stands for."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from colibri_jax.errors import ModelError
from colibri_jax.settings.fields import suggestion
from colibri_jax.store.sources.from_gguf import gguf_name, part_names

SHOWN = 40

_AUXILIARY_FILE = re.compile(r"(^|[-_.])mmproj([-_.]|$)|(^|\.)imatrix([-_.]\w+)?\.gguf$", re.IGNORECASE)


def pick_gguf(repo: str, tag: str, paths: Iterable[str]) -> list[str]:
    """Every part of the one model that is called `tag`, or else has it as a word of its name or folder."""
    listed = {path for path in paths if path.endswith(".gguf") and not _AUXILIARY_FILE.search(PurePosixPath(path).name)}
    models = {_whole_name(path): path for path in sorted(listed)}
    if not models:
        raise ModelError(f"{repo} has no GGUF files. For its safetensors, leave out :{tag}.")
    wanted = tag.lower().removesuffix(".gguf")
    word = re.compile(rf"(^|[-_./]){re.escape(wanted)}($|[-./])")
    found = (
        [name for name in models if wanted == name.lower()]
        or [name for name in models if wanted == PurePosixPath(name).name.lower()]
        or [name for name in models if word.search(name.lower())]
    )
    if not found:
        tags = sorted({re.split(r"[-./]", name)[-1] for name in models})
        cure = suggestion(tag.upper(), (known.upper() for known in tags))
        raise ModelError(f"{repo} has no GGUF with the tag {tag}.{cure} Its tags: {', '.join(tags[:SHOWN])}.")
    if len(found) > 1:
        raise ModelError(
            f"{repo} has {len(found)} GGUFs with the tag {tag}. Put one of these after the colon: "
            f"{', '.join(found[:SHOWN])}."
        )
    any_part = PurePosixPath(models[found[0]])
    parts = [str(any_part.with_name(name)) for name in part_names(any_part.name)]
    if missing := [part for part in parts if part not in listed]:
        raise ModelError(f"{repo} lacks {missing[0]}, one of the model's {len(parts)} parts. Choose another tag.")
    return parts


def _whole_name(path: str) -> str:
    return str(PurePosixPath(path).with_name(gguf_name(PurePosixPath(path)))).removesuffix(".gguf")
