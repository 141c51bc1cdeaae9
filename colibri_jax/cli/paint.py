"""`colibri run` with an image model."""

import argparse
import json
import logging
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colibri_jax.api.model import Model
from colibri_jax.errors import MachineError, SettingsError
from colibri_jax.machine.memory import peak_rss_bytes
from colibri_jax.notation.sizes import format_size
from colibri_jax.pictures.picture import Picture
from colibri_jax.settings.fields import expand

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def target_of(out: str | None) -> Path:
    """Checked before the work, which takes minutes."""
    if not out:
        raise SettingsError("An image model makes a picture. Name its file with --out FILE.png.")
    path = expand(out).absolute()
    if path.suffix.lower() not in FORMATS:
        raise SettingsError(f"--out {out} must end in one of {', '.join(FORMATS)}.")
    if os.path.isdir(path) or not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):  # noqa: PTH112
        raise SettingsError(f"Cannot write {path}: it is a folder, or its folder is missing or read-only.")
    return path


def paint(
    model: Model, prompt: str, edited: Sequence[Picture], options: dict[str, Any], arguments: argparse.Namespace
) -> None:
    path, started = target_of(arguments.out), time.perf_counter()
    image = model.generate_image(prompt, images=edited, **options)
    _save(image, path)
    figures = {"width": image.width, "height": image.height, "steps": image.info["steps"], "seed": image.info["seed"]}
    figures |= {"total_s": time.perf_counter() - started, "peak_rss_bytes": peak_rss_bytes()}
    print(json.dumps({"model": model.plan.model, "path": str(path), **figures}) if arguments.json else path)
    message = "%dx%d in %d steps with seed %d; %.1f s, peak memory %s"
    log.info(message, *list(figures.values())[:-1], format_size(peak_rss_bytes()))


def _save(image: "Image", path: Path) -> None:
    """Whatever is at `path` stays until all is written."""
    from colibri_jax.pictures.pixels import on_white

    kind, part_file = FORMATS[path.suffix.lower()], path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        (on_white(image) if kind == "JPEG" else image).save(part_file, kind, quality=95)
        part_file.replace(path)
    except OSError as error:
        seed = image.info["seed"]
        raise MachineError(f"Cannot write {path}: {error.strerror}. --seed {seed} makes the picture again.") from error
    finally:
        with suppress(OSError):
            part_file.unlink()
