"""The tiers as a plan lays them out, and the hot blocks as the machine's memory comes and goes."""

from functools import partial

import jax

from colibri_jax.gpu.card import Card
from colibri_jax.machine.cuda import Pinner
from colibri_jax.plan import Plan
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.footprint import BUFFERED_READS, staging
from colibri_jax.plan.measure.disk_probes import USUAL_DEPTH
from colibri_jax.plan.measure.rates import RateBook
from colibri_jax.plan.preload import preload_order
from colibri_jax.plan.vulkan_split import movable_experts
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import Progress
from colibri_jax.store.readers.registry import READERS, open_reader
from colibri_jax.store.records.routing import RoutingRecord
from colibri_jax.store.store import Store
from colibri_jax.tiers.filler import Filler
from colibri_jax.tiers.native.cuda.tier import CardUse
from colibri_jax.tiers.native.vulkan.tier import VulkanUse
from colibri_jax.tiers.policies import make_policy
from colibri_jax.tiers.pressure import Pressure
from colibri_jax.tiers.residence import Residence
from colibri_jax.tiers.tiers import Tiers


class Tiering:
    """For the thread that holds the engine's turn. The memory watcher acts through `pressure` without it."""

    def __init__(
        self,
        store: Store,
        outline: Outline,
        plan: Plan,
        settings: Settings,
        progress: Progress,
        device: jax.Device,
        pinner: Pinner | None,
        card: Card | None,
    ) -> None:
        layout = layout_of(plan)
        self.policy = make_policy(settings.policy, len(outline.blocks))
        self._progress, self._locks_in_ram = progress, settings.pin
        self._maps_files = READERS[settings.reader].kernel_caches
        self._hot_blocks = set(layout.placement.host_hot)  # The reader keeps this set, and copies these blocks.
        self.reader = open_reader(settings.reader, store, self._hot_blocks)
        self.queue_depth = _queue_depth(store, plan, settings)
        self._filler: Filler | None = None

        pinner = None if self._maps_files else pinner  # The pages of files cannot be pinned for a GPU.
        sizes, new_slab = outline.sizes.tolist(), layout.backend.device_slab
        card_use = CardUse(card, staging(outline), plan.threads, prefers_host=settings.host_compute) if card else None
        gpu = pinner, card_use, _vulkan_use(outline, plan)
        self.tiers = Tiers(sizes, layout.placement, plan.budget_bytes, self.policy, device, new_slab, *gpu)
        self.tiers.draw("runtime", plan.runtime_bytes + plan.draft_bytes)
        self.tiers.draw("trunk", plan.trunk_bytes)
        self.tiers.draw("devices", layout.device_charge_bytes + plan.other_devices_bytes)
        self.tiers.start_reading(store, self.reader, self.queue_depth)
        self.residence = Residence(self.tiers, layout.placement)
        self.pressure = Pressure(self.residence, plan.reserve_bytes)

    @property
    def should_let_go(self) -> bool:
        """Whether the machine needs the memory of the hot blocks."""
        return self.residence.is_loaded and not self.residence.has_room

    @property
    def should_load(self) -> bool:
        """Whether it has that memory to spare again."""
        return self.residence.has_room and not self.residence.is_loaded

    def load(self) -> None:
        self.residence.load(self._progress)
        if self._locks_in_ram:
            self.residence.lock_in_ram()

    def load_again(self) -> None:
        self.residence.load(self._progress)

    def adopt(self, plan: Plan) -> None:
        """Turn to another plan. Blocks that both keep in memory are not read again."""
        layout = layout_of(plan)
        with self.tiers.lock:
            self.tiers.ledger.settle("runtime", plan.runtime_bytes + plan.draft_bytes)
            self.tiers.ledger.settle("devices", layout.device_charge_bytes)
        self.residence.adopt(layout.placement, plan.budget_bytes)
        self.pressure.reserve_bytes = plan.reserve_bytes
        self._hot_blocks.clear()
        self._hot_blocks.update(layout.placement.host_hot)
        if self._maps_files:  # The kernel may drop a block that was mapped, so none can serve as a hot one.
            self.residence.recover()
        self.load()

    def fill_device(self, outline: Outline, plan: Plan, routing: RoutingRecord | None, preloads: bool) -> None:
        """Give a Vulkan device its experts now, unless that would read some from disk that may never be used."""
        if (tier := self.tiers.vulkan_tier) and (preloads or not plan.cold_bytes):
            with self.tiers.accounts.suspended():
                tier.fill(preload_order(outline, routing), partial(self._progress, "upload"))
            self.warn_of_failures()
            self.tiers.rerank()

    def warn_of_failures(self) -> None:
        """Between steps."""
        if pinner := self.tiers.host.pinner:
            pinner.warn_of_failure()
        if tier := self.tiers.vulkan_tier:
            with self.tiers.lock:
                tier.warn_of_failure()

    def start_filling(self, outline: Outline, routing: RoutingRecord | None) -> None:
        """Later calls must cost nothing, since `colibri run` makes one for each token."""
        if not self._filler:
            self._filler = Filler(self.tiers, preload_order(outline, routing))

    def resume_filling(self, outline: Outline, routing: RoutingRecord | None) -> None:
        """After a stop, if it had been started."""
        if self._filler:
            self._filler = Filler(self.tiers, preload_order(outline, routing))

    def stop_filling(self) -> None:
        if self._filler:
            self._filler.stop()


def _vulkan_use(outline: Outline, plan: Plan) -> VulkanUse | None:
    if not plan.vulkan:
        return None
    experts = movable_experts(outline)
    arrangements = {id(each.block.parts) for each in experts}
    blocks = frozenset(
        block.index for block in outline.blocks if block.role == "expert" and id(block.parts) in arrangements
    )
    kinds = tuple(kind for each in experts for kind in each.kinds)
    return VulkanUse(plan.vulkan.device, blocks, kinds, layout_of(plan).backend.name, plan.threads)


def _queue_depth(store: Store, plan: Plan, settings: Settings) -> int:
    """Its probe runs before anything is compiled, and so may use the memory that the plan keeps for the compiler."""
    if READERS[settings.reader].scratch_blocks:
        return BUFFERED_READS
    return RateBook().queue_depth(store) if plan.cold_bytes else USUAL_DEPTH
