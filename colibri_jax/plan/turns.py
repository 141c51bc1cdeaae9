"""A stack's turn, planned as a model that has only that stack's blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from colibri_jax.models.family import ModelConfig
from colibri_jax.models.stacks.stack import CHUNK_ROWS, StackConfig, Work
from colibri_jax.plan import footprint
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.planner import plan_for
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.placement import DevicePlacement, Placement

# These describe the machine and the budget. The others that concern tiers are for a stack that is used many times.
_SHARED = ("memory", "reserve", "threads", "kernels", "reader", "device_memory", "gpu_memory", "prefetch")


class Demand(NamedTuple):
    """What a turn is to do."""

    config: ModelConfig  # The stack's own.
    layers: range  # Of the whole model.
    work: Work
    aside_bytes: int = 0  # What the process holds meanwhile for other turns.
    has_embedding: bool = False
    is_repeated: bool = False  # Whether hot layers would pay.


@dataclass(frozen=True)
class StackTurn:
    demand: Demand
    plan: Plan  # Its placement has the indices of the whole model's blocks.
    outline: Outline
    call_bytes: int

    def seconds(self, machine: Machine) -> float | None:
        """Predicted. Hot layers are read first, and the others while the layer before computes."""
        if not (rates := machine.rates):
            return None
        work, plan = self.demand.work, self.plan
        card = rates.card if layout_of(plan).backend.runs_on_card else None
        products_s = card.prompt_products_s if card else rates.prompt_products_s.__getitem__
        packings = [part.packing for block in self.outline.blocks if block.role == "dense" for part in block.parts]
        weights = sum(packing.rows * packing.columns for packing in packings)
        product_s = sum(each.rows * each.columns / products_s(each.encoding) for each in packings) / weights
        compute_s = work.products * product_s + work.attention_products / products_s("f16")
        layer_bytes, disk_bytes_s = sum(plan.layer_bytes), rates.disk_bytes_s * machine.fit.disk_efficiency
        hot_bytes = min(plan.hot_bytes + plan.device_hot_bytes, layer_bytes)
        streaming_s = work.passes * (layer_bytes - hot_bytes) / disk_bytes_s
        uploading_s = work.passes * max(layer_bytes - plan.device_hot_bytes, 0) / card.link.per_s if card else 0
        return hot_bytes / disk_bytes_s + max(compute_s, streaming_s, uploading_s)


def plan_turns(model: Outline, demands: Sequence[Demand], machine: Machine, settings: Settings) -> list[StackTurn]:
    """The kernels keep their buffers from one turn to the next, so each turn allows for the largest."""
    widest_input = max(demand.work.widest_input for demand in demands)
    return [_plan_turn(model, demand, widest_input, machine, settings) for demand in demands]


def between_turns(plan: Plan) -> Plan:
    """With no block in memory."""
    device = layout_of(plan).placement.device and DevicePlacement((), {}, {}, 0)
    return _placed(plan, Placement((), 0, device))


def _plan_turn(model: Outline, demand: Demand, widest_input: int, machine: Machine, settings: Settings) -> StackTurn:
    outline, indices = _outline_of(model, demand, widest_input)
    own = Settings(hot_layers=0, gpu_layers=0, **{name: getattr(settings, name) for name in _SHARED})
    if demand.is_repeated:
        own = replace(settings, context=None, batch_size=1, sessions=None)
    held_bytes = demand.aside_bytes + 4 * demand.work.host_floats
    held_bytes += footprint.BOOKKEEPING_BYTES * (len(model.blocks) - len(indices))
    machine = replace(machine, process_bytes=machine.process_bytes + held_bytes, rates=None)
    plan = plan_for(outline, machine, replace(own, chunk_tokens=CHUNK_ROWS))
    placement = layout_of(plan).placement
    device = placement.device and replace(placement.device, hot=tuple(indices[each] for each in placement.device.hot))
    placement = replace(placement, host_hot=tuple(indices[each] for each in placement.host_hot), device=device)
    return StackTurn(demand, _placed(plan, placement), outline, footprint.call_bytes(outline, CHUNK_ROWS))


def _outline_of(model: Outline, demand: Demand, widest_input: int) -> tuple[Outline, list[int]]:
    """Also gives the index that each of its blocks has in the model."""
    stages, first = model.stages, demand.layers.start
    indices = [*(stages.embedding if demand.has_embedding else ())]
    indices += (index for layer in demand.layers for index in stages.dense[layer])
    blocks = tuple(
        replace(block, index=number, layer=None if block.layer is None else block.layer - first)
        for number, block in enumerate(model.blocks[index] for index in indices)
    )
    workload = replace(demand.work.workload, widest_input=widest_input)
    family = replace(model.family, model_type="stack", workload=lambda config: workload)
    config = StackConfig(width=demand.config.width, layers=len(demand.layers))
    return replace(model, family=family, config=config, blocks=blocks), indices


def _placed(plan: Plan, placement: Placement) -> Plan:
    return replace(plan, _layout=replace(layout_of(plan), placement=placement))
