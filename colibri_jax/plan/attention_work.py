"""The multiply-adds that attention takes, in all of a model's layers."""

from collections import Counter
from collections.abc import Sequence

from colibri_jax.kernels.backend import Workload
from colibri_jax.models.family import LayerSpec


class AttentionWork:
    def __init__(self, layers: Sequence[LayerSpec], workload: Workload) -> None:
        # The multiply-adds for each earlier token, by the most tokens that get them; 0 for all.
        self._by_limit: Counter[int] = Counter()
        for spec in layers:
            state = spec.state if spec.lender is None else spec.state + layers[spec.lender].state
            if not state.paged:
                continue
            if all(paged.is_windowed for paged in state.paged):
                self._by_limit[state.window] += workload.attention_products
            else:
                self._by_limit[workload.attended_limit] += workload.attention_products
                self._by_limit[0] += workload.index_products

    def of_token(self, depth: int) -> int:
        """For the token after `depth` others."""
        return sum(products * min(depth, limit or depth) for limit, products in self._by_limit.items())

    def of_prompt(self, tokens: int) -> float:
        """For all of its tokens."""

        def pairs(limit: int) -> float:
            reach = min(tokens, limit or tokens)
            return reach**2 / 2 + (tokens - reach) * reach

        return sum(products * pairs(limit) for limit, products in self._by_limit.items())
