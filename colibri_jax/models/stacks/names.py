"""Make a stack's weights from their names in both kinds of source."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from colibri_jax.models.projections import fused_origins
from colibri_jax.models.weights import Origin, Role, Weight


@dataclass(frozen=True)
class Names:
    """For one layer. A tensor's name may follow any of the `prefixes` in safetensors, and follows one in a GGUF."""

    layer: int
    prefixes: tuple[str, ...]
    gguf_prefix: str = ""

    def weight(self, name: str, shape: tuple[int, ...], role: Role, hf: Origin, gguf: Origin | None = None) -> Weight:
        in_hf = tuple(hf._replace(tensor=prefix + hf.tensor) for prefix in self.prefixes)
        in_gguf = (gguf._replace(tensor=self.gguf_prefix + gguf.tensor),) if gguf else ()
        return Weight(name, shape, role, {"safetensors": in_hf, "gguf": in_gguf}, self.layer)

    def vector(self, name: str, width: int, hf: str, gguf: str = "") -> Weight:
        return self.weight(name, (width,), "trunk", Origin(hf, (width,)), Origin(gguf, (width,)))

    def matrix(self, name: str, shape: tuple[int, ...], hf: str, gguf: str = "", role: Role = "dense") -> Weight:
        """A convolution's kernel has more than two axes, and all but its first become the columns."""
        origins = (Origin(f"{tensor}.weight", shape, is_kernel=len(shape) > 2) for tensor in (hf, gguf))
        return self.weight(name, (shape[0], prod(shape[1:])), role, *origins)

    def biased(self, name: str, shape: tuple[int, ...], hf: str, gguf: str = "") -> Iterator[Weight]:
        yield self.matrix(name, shape, hf, gguf)
        yield self.vector(f"{name}_bias", shape[0], f"{hf}.bias", f"{gguf}.bias")

    def layer_norm(self, name: str, width: int, hf: str, gguf: str) -> Iterator[Weight]:
        yield self.vector(name, width, f"{hf}.weight", f"{gguf}.weight")
        yield self.vector(f"{name}_bias", width, f"{hf}.bias", f"{gguf}.bias")

    def fused(self, rows: Mapping[str, int], columns: int, hf: str, gguf: str) -> Iterator[Weight]:
        """Biased matrices that lie one above another."""
        in_hf, in_gguf = fused_origins(hf, rows, columns), fused_origins(gguf, rows, columns)
        for name, count in rows.items():
            yield self.weight(name, (count, columns), "dense", in_hf[name], in_gguf[name])
            yield self.weight(f"{name}_bias", (count,), "trunk", in_hf[f"{name}_bias"], in_gguf[f"{name}_bias"])
