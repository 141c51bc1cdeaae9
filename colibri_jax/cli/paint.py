"""`colibri run` with an image model."""

import argparse
import json
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colibri_jax.api.model import Model
from colibri_jax.cli.out_file import replacing
from colibri_jax.errors import SettingsError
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
    steps, seed = image.info["steps"], image.info["seed"]
    total_s, peak_bytes = time.perf_counter() - started, peak_rss_bytes()
    figures = {"width": image.width, "height": image.height, "steps": steps, "seed": seed}
    figures |= {"total_s": total_s, "peak_rss_bytes": peak_bytes}
    print(json.dumps({"model": model.plan.model, "path": str(path), **figures}) if arguments.json else path)
    message = "%dx%d in %d steps with seed %d; %.1f s, peak memory %s"
    log.info(message, *image.size, steps, seed, total_s, format_size(peak_bytes))


def _save(image: "Image", path: Path) -> None:
    from colibri_jax.pictures.pixels import on_white

    kind = FORMATS[path.suffix.lower()]
    with replacing(path, cure=f"--seed {image.info['seed']} makes the picture again.") as file:
        (on_white(image) if kind == "JPEG" else image).save(file, kind, quality=95)
