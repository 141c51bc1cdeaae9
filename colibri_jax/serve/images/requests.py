"""The requests of OpenAI's images API."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from msgspec import Meta

from colibri_jax.pictures.picture import Picture, from_bytes, from_inline
from colibri_jax.serve.bodies import Parameters
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import OrderBuilder

if TYPE_CHECKING:
    from colibri_jax.generation.painting.request import Painting

MAX_IMAGES = 10  # Of one request, as OpenAI has it.
ANY_SEED = -1  # As front ends for image models ask for a random one.


@dataclass(frozen=True)
class ImageOrder:
    jobs: list["Painting"]
    edited: list[Picture]
    event: str  # The start of its events' names.
    output_format: str
    quality: int  # Of a JPEG or a WebP.
    is_opaque: bool
    as_url: bool
    is_streamed: bool


class GenerationRequest(Parameters, kw_only=True):
    needs: ClassVar = "generate_images"
    hosted_names: ClassVar = ("gpt-image", "dall-e", "chatgpt-image")
    harmless: ClassVar = ("user", "moderation", "partial_images", "input_fidelity")
    neutral: ClassVar = {"quality": ("auto", "standard")}
    essential: ClassVar = ("mask", "image", "images")  # Of an edit, which has the last two as its own.
    event: ClassVar = "image_generation"

    prompt: str
    n: Annotated[int, Meta(ge=1, le=MAX_IMAGES)] = 1
    size: str = "auto"
    background: Literal["auto", "opaque", "transparent"] = "auto"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, Meta(ge=0, le=100)] = 100
    response_format: Literal["b64_json", "url"] = "b64_json"
    stream: bool = False
    # These are ours.
    seed: int | None = None
    steps: int | None = None
    negative_prompt: str | None = None
    guidance: float | None = None
    resolution: int | None = None

    @property
    def is_bulk(self) -> bool:
        return True

    def order(self, builder: OrderBuilder) -> ImageOrder:
        """Each further picture has the next seed."""
        from colibri_jax.api.painting import painting_for  # Imports Pillow.

        options = {name: getattr(self, name) for name in ("steps", "negative_prompt", "guidance", "resolution")}
        options["size"], edited = None if self.size == "auto" else self.size, self._edited()
        first = None if self.seed == ANY_SEED else self.seed
        seeds = [None if first is None else (first + number) % (1 << 64) for number in range(self.n)]
        return ImageOrder(
            jobs=[painting_for(builder.runtime, self.prompt, options | {"seed": seed}, edited) for seed in seeds],
            edited=edited,
            event=self.event,
            output_format=self.output_format,
            quality=self.output_compression,
            is_opaque=self.background == "opaque" or self.output_format == "jpeg",
            as_url=self.response_format == "url",
            is_streamed=self.stream,
        )

    def _edited(self) -> list[Picture]:
        return []


class EditRequest(GenerationRequest, kw_only=True):
    file_fields: ClassVar = ("image", "images", "mask")
    event: ClassVar = "image_edit"

    image: Any = None  # A form's files.
    images: list[Any] = []  # noqa: RUF012 (Those of a JSON body.)

    def _edited(self) -> list[Picture]:
        from colibri_jax.generation.painting.request import MAX_EDITED

        given = [*(self.image if isinstance(self.image, list) else filter(None, [self.image])), *self.images]
        if not 1 <= len(given) <= MAX_EDITED:
            raise ApiError(f"An edit takes 1 to {MAX_EDITED} pictures, and this has {len(given)}.", "image")
        return [_picture(each, f"Picture {number}") for number, each in enumerate(given, 1)]


def _picture(given: Any, name: str) -> Picture:
    match given:
        case bytes():
            return from_bytes(given, name)
        case str(url) | {"image_url": str(url) | {"url": str(url)}}:
            return from_inline(url, name)
    raise ApiError(f"{name} must be a file, or an image_url with a data URL. This server keeps no files.", "images")
