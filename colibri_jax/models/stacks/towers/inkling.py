"""The first Inkling's tower: each token's pixels alone, folded into one vector by a few projections."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from colibri_jax.errors import ModelError, PromptError
from colibri_jax.kernels.formulas import gelu
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.header import MAX_COUNT, Fields, require
from colibri_jax.models.projections import project
from colibri_jax.models.stacks.chunks import mapped
from colibri_jax.models.stacks.names import Names
from colibri_jax.models.stacks.stack import CHUNK_ROWS, Floats, Runner
from colibri_jax.models.stacks.towers import canvas, openai_clip, safetensors_only, tower
from colibri_jax.models.stacks.towers.embedding import FRAMES
from colibri_jax.models.stacks.towers.tower import CHANNELS, Marks, Patches, Pixels, TowerConfig, TowerFamily
from colibri_jax.models.weights import Weight
from colibri_jax.notation.sizes import round_up
from colibri_jax.pictures.tokens import Grid

if TYPE_CHECKING:
    from PIL.Image import Image

PREFIX = "model.visual."
LANCZOS = 1  # As Pillow numbers it.
USUAL_TOKENS = 1 << 20  # The processor sets no limit.
PADDING = -1.0  # On the pixels' scale of 0 to 255.
TEXT, END = "<|content_text|>", "<|end_message|>"
MARKS = Marks("<|content_image|>", END, "<|unused_200054|>")
_HEADER = re.compile(rf"(<\|message_(\w+)\|>[^<]*){re.escape(TEXT)}")


class Scale(NamedTuple):
    """What one row stands for between two projections, and how wide it is."""

    frames: int
    side: int  # In pixels.
    width: int


@dataclass(frozen=True, kw_only=True)
class InklingTowerConfig(TowerConfig):
    """A patch is all of a token's pixels. One layer holds every weight."""

    projections: int
    enlargement: float  # Of each side. It stops at `longest_enlarged` pixels.
    longest_enlarged: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.projections > (most := len(_prime_factors(self.patch)) + 1):
            raise ModelError(
                f"A vision tower with patches of {self.patch} pixels is supported with up to {most} layers, and this "
                f"one has {self.projections}."
            )

    @property
    def head_width(self) -> int:
        """Nothing attends."""
        return 1

    @property
    def widest_in_projector(self) -> int:
        """A token's rows together, at their widest."""
        return FRAMES * max((self.patch // each.side) ** 2 * each.width for each in scales(self))


def scales(config: InklingTowerConfig) -> list[Scale]:
    """Before each projection, and after the last.

    The side grows by its prime factors, the largest first, and then the frames join. Of those steps, the tower has
    the ones nearest to an even growth on a logarithmic scale.
    """
    sides = itertools.accumulate(_prime_factors(config.patch), lambda side, factor: side * factor)
    steps = [Scale(1, 1, CHANNELS), *(Scale(1, side, round_up(CHANNELS * side**2, 64)) for side in sides)]
    steps.append(Scale(FRAMES, config.patch, config.output_width))
    even = np.linspace(0, math.log(FRAMES * CHANNELS * config.patch**2), config.projections + 1)

    def unevenness(chosen: Sequence[Scale]) -> float:
        return float(np.abs(np.log([each.frames * each.side**2 for each in chosen]) - even).sum())

    return [steps[0], *min(itertools.combinations(steps, len(even)), key=unevenness)[1:-1], steps[-1]]


def _prime_factors(number: int) -> list[int]:
    """The largest first."""
    if number == 1:
        return []
    smallest = next(factor for factor in range(2, number + 1) if number % factor == 0)
    return [*_prime_factors(number // smallest), smallest]


def grid(config: InklingTowerConfig, width: int, height: int, most_tokens: int) -> Grid:
    return _grid_of(config, _scaled_size(config, width, height, most_tokens))


def scale(config: InklingTowerConfig, image: "Image", grid: Grid) -> Pixels:
    """`encode` pads it, as no pixel can hold the padding's value."""
    return canvas.scaled(config, image, _scaled_size(config, *image.size, grid.tokens))


def _grid_of(config: InklingTowerConfig, size: canvas.Size) -> Grid:
    """Each row ends in padding, even if that takes a token of its own."""
    return canvas.covering(config, (size[0] + 1, size[1]))


def _scaled_size(config: InklingTowerConfig, width: int, height: int, most_tokens: int) -> canvas.Size:
    longer = max(width, height)
    factor = min(longer * config.enlargement, max(config.longest_enlarged, longer)) / longer
    size = max(int(width * factor + 0.5), 1), max(int(height * factor + 0.5), 1)
    return canvas.shrunk(size, partial(_grid_of, config), most_tokens)


class PaddedPatches(NamedTuple):
    """Of a picture that need not fill its tokens."""

    patches: Patches
    height: int
    width: int

    @classmethod
    def of(cls, config: TowerConfig, pixels: Pixels, grid: Grid) -> "PaddedPatches":
        return cls(Patches.of(config, canvas.on_black(config, pixels, grid)), pixels.shape[0], pixels.shape[1])

    def normalized(self, config: TowerConfig, which: slice) -> Floats:
        rows, columns = (each[which, None] * config.patch + np.arange(config.patch) for each in self.patches[1:])
        is_padding = (rows >= self.height)[:, :, None] | (columns >= self.width)[:, None]
        values = self.patches.normalized(config, which)
        values[is_padding] = (PADDING / 255 - np.array(config.mean)) / config.deviation
        return values


def encode(run: Runner, config: InklingTowerConfig, pixels: Pixels) -> Floats:
    found = _grid_of(config, (pixels.shape[1], pixels.shape[0]))
    patches, vectors = (
        PaddedPatches.of(config, pixels, found),
        np.empty((found.tokens, config.output_width), np.float32),
    )

    def compute(params: Params) -> None:
        for start in range(0, found.tokens, CHUNK_ROWS):
            own = slice(start, start + CHUNK_ROWS)
            vectors[own] = _projected(run, config, params, patches.normalized(config, own))

    run.layer(0, compute)
    return vectors[None]


def inner_projection(ops: Ops, config: InklingTowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    return ops.map(gelu, projection(ops, config, params, x, batch))


def projection(ops: Ops, config: InklingTowerConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    return ops.rms_norm(project(ops, params, x, batch, "projection")[0], params["norm"], config.norm_epsilon)


def _projected(run: Runner, config: InklingTowerConfig, params: Params, x: Floats) -> Floats:
    """`x` is `[tokens, side, side, width]`. A picture's frames are alike, so one is computed and repeated."""
    for number, (before, after) in enumerate(itertools.pairwise(scales(config))):
        fold, side = after.side // before.side, config.patch // after.side
        rows = x.reshape(-1, side, fold, side, fold, before.width).swapaxes(2, 3).reshape(-1, fold**2 * before.width)
        rows = np.tile(rows, after.frames // before.frames)
        own = {name: params[f"{name}_{number}"] for name in ("projection", "norm")}
        function = projection if number == config.projections - 1 else inner_projection
        x = mapped(run, function, own, rows, np.empty((len(rows), after.width), np.float32))
    return x


def reframe(texts: Sequence[str]) -> list[str]:
    """The chat template has left each picture within a text's message. Inkling wants it in a message of its own."""
    framed, header, role = [], "", "other"
    for index, text in enumerate(texts):
        if index:  # The picture's closing mark ends its message.
            text = text.removeprefix(END) if text.startswith(END) else header + TEXT + text
        if index < len(texts) - 1:
            header, role = [(header, role), *_HEADER.findall(text)][-1]
            if role not in ("user", "tool"):
                raise PromptError("Inkling takes pictures only in the messages of users and tools.")
            text = text.removesuffix(TEXT) if text.endswith(TEXT) else text + END + header
        framed.append(text)
    return framed


def weights(config: InklingTowerConfig) -> Iterator[Weight]:
    names = Names(0, (PREFIX,))
    for number, (before, after) in enumerate(itertools.pairwise(scales(config))):
        inputs = after.frames // before.frames * (after.side // before.side) ** 2 * before.width
        yield names.matrix(f"projection_{number}", (after.width, inputs), f"layers.linear_{number}")
        norm = "final_norm" if number == config.projections - 1 else f"layers.norm_{number}"
        yield names.vector(f"norm_{number}", after.width, f"{norm}.weight")


def from_hf(fields: Fields) -> InklingTowerConfig:
    vision, processor = fields.section("vision_config"), fields.section("image_processor")
    require(vision, "vision_encoder_type", ("hmlp",))
    require(vision, "use_vision_norm", (True,))
    require(vision, "temporal_patch_size", (FRAMES,))
    for key in "n_channels", "num_channels":
        require(vision, key, (CHANNELS,))
    width, limit_key = fields.section("text_config").count("hidden_size", 6144), "rescale_image_max_upscaled_long_edge"
    has_no_limit = processor.values.get(limit_key, 0) is None
    return InklingTowerConfig(
        width=width,
        layers=1,
        depth=0,
        heads=1,
        hidden_width=0,
        norm_epsilon=1e-6,
        output_width=width,
        patch=vision.count("patch_size", 40, tower.MAX_PATCH),
        merge=1,
        usual_tokens=USUAL_TOKENS,
        projections=vision.count("n_layers", vision.count("num_hidden_layers", 4)),
        enlargement=processor.number("rescale_image_frac", 1.0),
        longest_enlarged=MAX_COUNT if has_no_limit else processor.count(limit_key, 2048),
        **openai_clip.processing_from_hf(processor, LANCZOS),
    )


FAMILY = TowerFamily(
    model_type="inkling_vision",
    config_class=InklingTowerConfig,
    config_from_hf=from_hf,
    config_from_gguf=safetensors_only.from_gguf,
    weights=weights,
    tensors=re.escape(PREFIX),
    marks=MARKS,
    reframe=reframe,
    grid=grid,
    scale=scale,
    encode=encode,
)
