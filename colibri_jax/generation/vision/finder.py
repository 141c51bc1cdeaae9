"""A model's vision tower, found from its headers when the first picture comes."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from colibri_jax.models.stacks.registry import TOWERS, tower_name
from colibri_jax.models.stacks.towers.tower import TowerConfig, TowerFamily
from colibri_jax.pictures.picture import Picture, PictureError
from colibri_jax.pictures.tokens import Grid, tokens_of
from colibri_jax.plan.vision import most_picture_tokens
from colibri_jax.store.locate import Located
from colibri_jax.store.outline import Outline
from colibri_jax.store.sources.towers import NoTowerError
from colibri_jax.text.tokenizer import Tokenizer

MOST_REMEMBERED = 256


@dataclass(frozen=True)
class Tower:
    located: Located
    family: TowerFamily[Any]
    config: TowerConfig
    most_tokens: int  # Of one picture.
    stand_in: int
    separator_ids: Mapping[str, int]

    def grid(self, picture: Picture) -> Grid:
        return self.family.grid(self.config, *picture.size, self.most_tokens)

    def tokens(self, picture: Picture) -> list[int]:
        grid = self.grid(picture)
        layout: list[int | None] = []
        for part in self.family.layout(self.config, grid):
            layout += [self.separator_ids[part]] if isinstance(part, str) else [None] * part
        return tokens_of(picture, grid, self.located.digest, layout)

    def length(self, picture: Picture) -> int:
        """Of its tokens."""
        return sum(1 if isinstance(part, str) else part for part in self.family.layout(self.config, self.grid(picture)))


class Finder:
    def __init__(
        self,
        model: Outline,
        tokenizer: Tokenizer | None,
        context: int,
        image_tokens: int | None,
        locate: Callable[[], Located],
    ) -> None:
        """`locate` may ask the Hub. It raises a `NoTowerError` if there is none."""
        self._model, self._tokenizer, self._locate = model, tokenizer, locate
        self._context, self._image_tokens = context, image_tokens
        self._tower_name = tower_name(model.family, model.config.vocabulary)
        self._lock = threading.Lock()
        self._found: Tower | str | None = None  # A text says why there is none.
        # Of pictures with a sound header that could not be decoded. The stepping thread adds, and any may look.
        self.damaged_digests: deque[str] = deque(maxlen=MOST_REMEMBERED)

    @property
    def has_tower(self) -> bool:
        return isinstance(self._look(), Tower)

    @property
    def cure(self) -> str:
        return found if isinstance(found := self._look(), str) and self._tower_name else ""

    @property
    def tower(self) -> Tower:
        if isinstance(found := self._look(), str):
            raise PictureError(f"{self._model.name} cannot read pictures. {found}")
        return found

    def _look(self) -> Tower | str:
        with self._lock:
            if self._found is None:
                try:
                    self._found = self._fitted(self._locate())
                except NoTowerError as error:
                    self._found = str(error)
            return self._found

    def _fitted(self, located: Located) -> Tower:
        model, family, config = self._model, located.outline.family, located.outline.config
        assert isinstance(family, TowerFamily) and isinstance(config, TowerConfig)
        own_towers = self._tower_name, *map(TOWERS.get, model.family.other_model_types)
        if family.model_type not in own_towers or config.output_width != model.config.width:
            raise NoTowerError(
                f"{located.outline.name} is a {family.model_type} tower for vectors of {config.output_width} values, "
                f"and the model a {model.family.model_type} with {model.config.width}. Give --vision its own."
            )
        ids = {}
        for spelling in (each.strip() for each in (*(family.mark_tokens or family.marks), *family.separators) if each):
            if not self._tokenizer or (token := self._tokenizer.token_id(spelling)) is None:
                raise NoTowerError(f"The tokenizer of {model.name} lacks {spelling}, which a picture needs.")
            ids[spelling] = token
        most_tokens = most_picture_tokens(config, self._context, self._image_tokens)
        return Tower(located, family, config, most_tokens, ids[family.marks.stand_in], ids)
