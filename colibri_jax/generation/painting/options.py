"""The options of one picture."""

from dataclasses import dataclass

from colibri_jax.errors import SettingsError
from colibri_jax.settings.fields import MAX_SIDE, SIDE_STEP, number, picture_size, setting, whole
from colibri_jax.settings.schema import MAX_STEPS


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise SettingsError(f"This takes a text, not {type(value).__name__}.")
    return value


@dataclass(frozen=True)
class PaintingOptions:
    """The command line has flags for the first three among its settings and its sampling options."""

    size: tuple[int, int] | None = setting(None, picture_size, "")
    steps: int | None = setting(None, whole(1, MAX_STEPS), "")
    seed: int | None = setting(None, whole(0, (1 << 64) - 1), "")
    negative_prompt: str | None = setting(None, _text, "What the picture should not show. It doubles the time.")
    guidance: float | None = setting(
        None, number(1, 100), "How hard to steer away from the negative prompt. Default: 4 with one, and 1 without."
    )
    resolution: int | None = setting(
        None, whole(SIDE_STEP, MAX_SIDE), "Scale pictures to edit to the area of this square. Default: 1024."
    )
