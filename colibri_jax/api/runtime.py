"""What the command line, the server and the lab may use of a loaded model, beyond its public methods."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.api.chats.constraints import Constraints
from colibri_jax.api.notices import Notices
from colibri_jax.generation.answer import Answer, Completion
from colibri_jax.generation.decision import Decision, Weighing
from colibri_jax.generation.encoders.embedding import Embedding, EmbeddingOptions
from colibri_jax.generation.encoders.inputs import AS_GIVEN, Intake
from colibri_jax.generation.encoders.reranking import Reranking
from colibri_jax.generation.encoders.scheduler import EncoderScheduler
from colibri_jax.generation.prompts import Prompts
from colibri_jax.generation.sampling import Sampling
from colibri_jax.generation.scheduler import Scheduler
from colibri_jax.models.abilities import Ability, abilities_of, require_ability
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.plan import Plan
from colibri_jax.settings.schema import Serving
from colibri_jax.store.records.prefix_cache import PrefixCache
from colibri_jax.store.store import Store
from colibri_jax.text.prompting.thinking import EFFORTS

if TYPE_CHECKING:
    from colibri_jax.api.room import Room
    from colibri_jax.generation.painting.scheduler import PaintingScheduler


@dataclass(frozen=True)
class Runtime:
    """Whoever steps the scheduler must not call the `Model` meanwhile.

    Any thread may read the figures. They take no lock, so while a pass runs they may disagree by a few blocks.
    """

    scheduler: "Scheduler | EncoderScheduler | PaintingScheduler"
    prompts: Prompts
    room: "Room"
    load_s: float
    notices: Notices = field(default_factory=Notices)
    companions: tuple["Runtime", ...] = ()  # The encoders that a server holds beside this model. They close with it.
    may_read_pictures: bool = False  # As far as is known without asking the Hub.
    serving: Serving | None = None  # The server's settings that its plan allows for.

    @property
    def plan(self) -> Plan:
        return self.scheduler.engine.plan

    @property
    def store(self) -> Store:
        return self.scheduler.engine.store

    @property
    def prefix_cache(self) -> PrefixCache | None:
        return self.scheduler.sequences.prefix_cache if isinstance(self.scheduler, Scheduler) else None

    @property
    def abilities(self) -> tuple[Ability, ...]:
        return abilities_of(self.store.outline.config)

    def require(self, ability: Ability) -> None:
        require_ability(self.plan.model, self.store.outline.config, ability)

    @property
    def generator(self) -> Scheduler:
        """That of a language model. Any other model is refused."""
        self.require("generate")
        assert isinstance(self.scheduler, Scheduler)
        return self.scheduler

    def embedding(self, inputs: Sequence[Any], options: EmbeddingOptions, intake: Intake = AS_GIVEN) -> Embedding:
        """A job to submit."""
        self.require("embed")
        config = self.store.outline.config
        assert isinstance(config, EncoderConfig)
        return Embedding(self.prompts, config, inputs, options, intake)

    def reranking(
        self,
        query: str,
        documents: Sequence[str],
        truncate: bool,
        intake: Intake = AS_GIVEN,
        document_tokens: int | None = None,
    ) -> Reranking:
        """A job to submit."""
        self.require("rerank")
        return Reranking(self.prompts, query, documents, truncate, intake, document_tokens)

    @cached_property
    def constraints(self) -> Constraints:
        return Constraints(self.prompts, self.notices)

    def completion(self, answer: Answer) -> Completion:
        return answer.completion(self.scheduler.engine, self.load_s)

    def decision(self, weighing: Weighing) -> Decision:
        return weighing.decision(self.scheduler.engine.settings.prefer_cached)

    def warn_of_unmet(self, sampling: Sampling) -> None:
        """Say, once, which of these options have no effect on this model."""
        if not (tokenizer := self.prompts.tokenizer):
            return
        if sampling.model_sampling and tokenizer.sampling is None:
            self.notices.warn(
                "This store was imported without the model's own sampling options. Give them as options, or remove "
                "the store and import the model again."
            )
        if sampling.thinking and not tokenizer.obeys(sampling.thinking):
            if sampling.thinking in EFFORTS:
                self.notices.ignore(f"the effort {sampling.thinking}", "this model's reasoning, if any, has no levels")
            else:
                self.notices.ignore(f"thinking = {sampling.thinking}", "this model's template has no such switch")

    def close(self) -> None:
        for companion in self.companions:
            companion.close()
        self.scheduler.close()
        self.constraints.close()
        if self.prompts.tokenizer:
            self.prompts.tokenizer.close()

    def fill_cache(self) -> None:
        """Start filling what is free of the block cache, behind whatever else runs."""
        if not self.plan.image:
            self.scheduler.engine.fill_cache()

    @property
    def reader_description(self) -> str:
        return self.scheduler.engine.tiering.reader.description

    def read_latencies_s(self, count: int) -> NDArray[np.float32]:
        """Of the latest `count` reads, or of as many as are kept."""
        return self.scheduler.engine.tiers.readers.latencies_s(count)

    @property
    def scratch_peak_bytes(self) -> int:
        return self.scheduler.engine.tiers.ledger.peaks["scratch"]

    @property
    def expert_heat(self) -> NDArray[np.float64]:
        """`[layers, experts]`: the share of recent tokens that chose each expert."""
        return self.scheduler.engine.routing.heat

    def nearest_tiers(self) -> NDArray[np.intp]:
        """For each block: 0 if it is on disk alone, 1 if the host has it, and 2 if a device has."""
        tiers = self.scheduler.engine.tiers
        nearest = tiers.host.present.astype(np.intp)
        if tiers.device_pool:
            nearest[tiers.device_pool.present.copy()] = 2
        return nearest

    def read_counts(self) -> NDArray[np.int64]:
        """For each block: how often this process has read it from disk, for loading and prefetching too."""
        return self.scheduler.engine.tiers.readers.read_counts.copy()

    def figures(self) -> dict[str, Any]:
        """The bytes that have moved since loading, and those that are held now."""
        engine, tiers = self.scheduler.engine, self.scheduler.engine.tiers
        return {
            "used_bytes": tiers.traffic.used_bytes,
            "missed_bytes": tiers.traffic.missed_bytes,
            "read_bytes": tiers.read_bytes,
            "device_bytes": tiers.device_pool.committed_bytes if tiers.device_pool else 0,
            "host_bytes": tiers.host.committed_bytes + engine.plan.trunk_bytes,
            "disk_bytes": int(engine.outline.sizes[self.nearest_tiers() == 0].sum()),
            "kv_bytes": engine.cache.committed_bytes,
            "sessions_bytes": self.prefix_cache.nbytes if self.prefix_cache else 0,
        }
