"""Where a user may look into a pass, or change it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.errors import SettingsError
from colibri_jax.kernels.operands import Routing
from colibri_jax.models.family import Carry, Family

AfterLayer = Callable[[int, Array, Array], Array]


@dataclass
class Taps:
    """Each is given a layer's index, and arrays without the padding that are its own to keep."""

    after_layer: AfterLayer | None = None
    see_hidden: Callable[[int, NDArray[np.float32]], None] | None = None
    see_attended: Callable[[int, NDArray[np.float32]], None] | None = None  # What a layer's router and experts take.
    see_routing: Callable[[int, NDArray[np.int32], NDArray[np.float32]], None] | None = None

    @property
    def is_set(self) -> bool:
        return bool(self.after_layer or self.see_hidden or self.look_inside_layers)

    @property
    def look_inside_layers(self) -> bool:
        return bool(self.see_attended or self.see_routing)

    def routed(self, layer: int, routing: Routing, count: int) -> None:
        if self.see_routing:
            self.see_routing(layer, np.array(routing.experts)[:count], np.array(routing.weights)[:count])

    def attended(self, layer: int, family: Family[Any], carry: Carry, count: int) -> None:
        if self.see_attended:
            self.see_attended(layer, np.array(family.hidden(carry))[:count])

    def passed(self, layer: int, family: Family[Any], carry: Carry, positions: Array, count: int) -> Carry:
        """What the next layer is to take."""
        if not (self.after_layer or self.see_hidden):
            return carry
        hidden = family.hidden(carry)
        padded = np.array(hidden)
        if self.after_layer:
            altered = self.after_layer(layer, *jax.device_put((padded[:count].copy(), np.array(positions)[:count])))
            if (shape := getattr(altered, "shape", None)) != padded[:count].shape:
                raise SettingsError(
                    f"after_layer was given hidden states of shape {padded[:count].shape}, and must return an array "
                    f"of that shape, not {'one of ' + str(shape) if shape else type(altered).__name__}."
                )
            padded[:count] = altered
            carry = family.with_hidden(carry, jax.device_put(padded, hidden.sharding))
        if self.see_hidden:
            self.see_hidden(layer, padded[:count].copy())
        return carry
