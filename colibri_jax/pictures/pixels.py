"""Decode a picture to what a person sees of it: upright, in sRGB, with 8 bits for each channel."""

import io
import logging
import re
from typing import cast

import numpy as np
from PIL import Image, ImageCms

from colibri_jax.pictures.picture import Picture, explaining, open_image

log = logging.getLogger(__name__)

_PLAIN_SRGB = re.compile(r"(?!.*(linear|g10)).*sRGB", re.IGNORECASE)  # A profile's name. g10 is a gamma of 1.0.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decoded(picture: Picture) -> Image.Image:
    """In RGBA if it has transparency, and else in RGB. Of an animation, the first frame."""
    with explaining(picture.name):
        image = open_image(picture.content) if isinstance(picture.content, bytes) else picture.content
        image.load()
        profile = image.info.get("icc_profile")
        image = _with_8_bits(image)
        if image.mode != "CMYK" or not profile:
            mode = "RGBA" if image.has_transparency_data else "RGB"
            image = image if image.mode == mode else image.convert(mode)
        if profile:
            image = _in_srgb(image, profile, picture.name)
        return image.transpose(_TURNS[picture.orientation]) if picture.orientation in _TURNS else image


def on_white(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    return flat


def _with_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of deep greys would clip them to white."""
    if image.mode.startswith("I;16"):
        greys = _scaled_greys(image.convert("I"), white=65535)
        if isinstance(clear := greys.info.pop("transparency", None), int):
            greys.putalpha(Image.fromarray(np.asarray(image) != clear))
        return greys
    if image.mode in ("I", "F"):  # Nothing says which value is white, so the brightest chooses among the usual ones.
        brightest = cast(float, image.getextrema()[1])
        usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        return _scaled_greys(image, next((white for white in usual if brightest < 1.5 * white), brightest))
    return image


def _scaled_greys(image: Image.Image, white: float) -> Image.Image:
    return image.point(lambda value: value * (255 / white) + 0.5).convert("L")


def _in_srgb(image: Image.Image, profile: bytes, name: str) -> Image.Image:
    mode = "RGB" if image.mode == "CMYK" else image.mode
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if own.profile.xcolor_space.strip() == "GRAY" or _PLAIN_SRGB.match(own.profile.profile_description or ""):
            return image.convert(mode) if image.mode != mode else image
        converted = ImageCms.profileToProfile(image, own, ImageCms.createProfile("sRGB"), outputMode=mode)
        assert converted
        return converted
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        log.warning("%s has a colour profile that cannot be used (%s), so it is taken as it is.", name, error)
        return image.convert(mode)
