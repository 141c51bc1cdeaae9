"""What is asked of an image model, checked and made ready to compute."""

import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from colibri_jax.errors import ModelError, PromptError
from colibri_jax.generation.jobs import Submission
from colibri_jax.generation.painting.options import PaintingOptions
from colibri_jax.generation.prompts import Prompts
from colibri_jax.models.stacks.painting.painting import PICTURE, SYSTEM_TURN, USER_TURN, Canvas
from colibri_jax.models.stacks.painting.qwen_image import (
    MAX_PROMPT_TOKENS,
    USUAL_SIDE,
    PainterConfig,
    Sketch,
    grid_of,
    size_like,
    size_of,
)
from colibri_jax.models.stacks.stack import Floats
from colibri_jax.models.stacks.towers.qwen import FAMILY as TOWER
from colibri_jax.pictures.picture import Picture
from colibri_jax.pictures.tokens import Grid, tokens_of
from colibri_jax.settings.fields import MAX_SIDE

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_EDITED = 16
USUAL_GUIDANCE = 4.0  # With a negative prompt.

OnStep = Callable[[int, Floats], None]


class Painting(Submission):
    """Once it has ended without an error or a cancellation, it has its `image`."""

    def __init__(
        self,
        prompts: Prompts,
        config: PainterConfig,
        prompt: str,
        options: PaintingOptions,
        edited: Sequence[Picture] = (),
        latents: Any = None,
        on_step: OnStep | None = None,
    ) -> None:
        super().__init__()
        require_paintable(prompt, edited, options)
        self.seed = secrets.randbits(32) if options.seed is None else options.seed
        self.image: Image | None = None
        self.on_step, self.steps_done, self._edited, self._config = on_step, 0, edited, config
        self._guidance = options.guidance or (USUAL_GUIDANCE if options.negative_prompt else 1.0)
        side = options.resolution or USUAL_SIDE
        grids = tuple(grid_of(size_like(picture.size, side)) for picture in edited)
        texts = [prompt, options.negative_prompt or " "] if self._guidance > 1 else [prompt]
        self._tokens = [_tokens(prompts, text, edited, grids) for text in texts]
        self._system_tokens = len(prompts.text_tokenizer.encode(SYSTEM_TURN))
        self.sketch = Sketch(
            grid=grid_of(options.size) if options.size else grids[-1] if grids else grid_of(size_like((1, 1), side)),
            steps=config.schedule.steps(options.steps),
            text_tokens=max(map(len, self._tokens)) - sum(grid.tokens // 4 for grid in grids),
            prompts=len(texts),
            edited=grids,
            decoding_bytes=max((picture.decoding_bytes for picture in edited), default=0),
        )
        self._noise = None if latents is None else _given_noise(latents, self.sketch.grid, config.denoiser.channels)

    @property
    def size(self) -> tuple[int, int]:
        return size_of(self.sketch.grid)

    def canvas(self) -> Canvas:
        """This decodes the pictures, so its memory must have been planned."""
        from PIL import Image

        from colibri_jax.pictures.pixels import decoded, on_white

        noise, pairs = self._noise, zip(self._edited, self.sketch.edited, strict=True)
        if noise is None:  # NumPy promises never to change this generator's numbers.
            random = np.random.RandomState(divmod(self.seed, 1 << 32))
            noise = random.standard_normal((self.sketch.grid.tokens, self._config.denoiser.channels)).astype(np.float32)
        scaled = [decoded(each).convert("RGBA").resize(size_of(grid), Image.Resampling.LANCZOS) for each, grid in pairs]
        return Canvas(
            sketch=self.sketch,
            prompts=self._tokens,
            system_tokens=self._system_tokens,
            guidance=self._guidance,
            noise=noise,
            edited=list(map(np.asarray, scaled)),
            edited_on_white=[np.asarray(on_white(image)) for image in scaled],
        )


def require_paintable(prompt: object, edited: Sequence[Picture], options: PaintingOptions) -> None:
    """The checks that need no model."""
    if not isinstance(prompt, str) or not prompt.strip():
        raise PromptError("The prompt is empty, or is no text. Describe the picture.")
    if len(edited) > MAX_EDITED:
        raise PromptError(f"There are {len(edited)} pictures to edit; the limit is {MAX_EDITED}.")
    resolution = options.resolution or USUAL_SIDE
    for picture in edited:
        if max(size := size_like(picture.size, resolution)) > MAX_SIDE:
            raise PromptError(
                f"At a resolution of {resolution}, {picture.name} would be {size[0]}x{size[1]}; a side may have "
                f"{MAX_SIDE} pixels. Lower the resolution, or crop it."
            )


def _tokens(prompts: Prompts, text: str, edited: Sequence[Picture], grids: Sequence[Grid]) -> list[int]:
    tokenizer, marks = prompts.text_tokenizer, TOWER.marks
    too_long = f"The prompt is longer than {MAX_PROMPT_TOKENS} tokens, the limit. Shorten it."
    if len(text) > 64 * MAX_PROMPT_TOKENS or prompts.count(text) > 2 * MAX_PROMPT_TOKENS:
        raise PromptError(too_long)
    mark = marks.opening + marks.stand_in + marks.closing
    named = " ".join(PICTURE.format(number=1 + index, mark=mark) for index in range(len(edited)))
    ids = prompts.token_ids(
        tokenizer.encode(SYSTEM_TURN + USER_TURN.format(pictures=named, prompt=tokenizer.as_text(text)))
    )
    if len(ids) > MAX_PROMPT_TOKENS:
        raise PromptError(too_long)
    if not edited:
        return ids
    if ids.count(stand_in := tokenizer.token_id(marks.stand_in) or 0) != len(edited):
        raise ModelError(f"This model's tokenizer lacks the special token {marks.stand_in}, so it cannot edit.")
    runs = (
        tokens_of(each, Grid(rows // 2, columns // 2), "") for each, (rows, columns) in zip(edited, grids, strict=True)
    )
    return [each for token in ids for each in (next(runs) if token == stand_in else [token])]


def _given_noise(latents: Any, grid: Grid, channels: int) -> Floats:
    wanted = 1, grid.tokens, channels
    try:
        noise = np.array(latents.float().numpy(force=True) if hasattr(latents, "detach") else latents, np.float32)
    except (TypeError, ValueError):
        raise PromptError(f"latents must be an array of the shape {wanted}.") from None
    if noise.shape not in (wanted, wanted[1:]):
        width, height = size_of(grid)
        raise PromptError(f"latents has the shape {noise.shape}; a picture of {width}x{height} takes {wanted}.")
    if not np.isfinite(noise).all():
        raise PromptError("latents has values that are not finite.")
    return noise.reshape(wanted[1:])
