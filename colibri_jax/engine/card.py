"""What an engine does only for a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from colibri_jax.engine.weights import Weights
from colibri_jax.errors import MachineError
from colibri_jax.formats.packing import Packing
from colibri_jax.gpu.card import Card, start_backend
from colibri_jax.kernels.backend import Backend
from colibri_jax.models.state import KV_DTYPES
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan import Plan
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.native.cuda.tier import CardTier
from colibri_jax.tiers.native.vulkan.tier import VulkanTier

_OF_TRUNK = Packing("f32", "panels", 0, 0)


def load_kernels(
    backend: Backend, outline: Outline, kv_dtype: str, device: jax.Device, keep_compiled: bool
) -> Card | None:
    """Load the kernels that this model needs, if they are of a kind that is loaded."""
    packings = {part.packing for block, _ in outline.kinds for part in block.parts}
    paged = {kind for state in outline.states for kind in state.paged}
    # A page of entries without its heads, or one of transposed keys.
    shapes = {
        kind.shape[-2:] if kind.holds_entries else kind.shape
        for kind in paged
        if kind.holds_entries or kind.vector_axis == 1
    }
    pages = {jax.ShapeDtypeStruct(shape, KV_DTYPES[kv_dtype]) for shape in shapes}
    return start_backend(backend, device, {*packings, _OF_TRUNK}, pages, keep_compiled)


def lend_experts_to_host(outline: Outline, weights: Weights, tier: CardTier | VulkanTier) -> None:
    for layer, spec in enumerate(outline.layers):
        if spec.experts:
            for experts in weights.experts_to_lease(layer, on_host=True):
                tier.add_experts(experts, spec.experts.activation)


@contextmanager
def explaining_full_gpu(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        is_full = any(words in str(error) for words in ("RESOURCE_EXHAUSTED", "CUDA_ERROR_OUT_OF_MEMORY"))
        if not (is_full and plan.gpu_bytes):
            raise
        raise MachineError(
            f"The GPU ran out of memory, although {format_size(plan.gpu_budget_bytes)} was free when the plan was "
            f"made. End the program that has taken it since, or set --gpu-memory below {format_size(plan.gpu_bytes)}."
        ) from error
