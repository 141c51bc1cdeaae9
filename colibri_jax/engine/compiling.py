"""`jax.jit` for a process that must stay small."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array


class Jitted:
    """A jitted function that keeps its executables and nothing else.

    `jax.jit` also keeps the MLIR context of every lowering, 1.3 MiB each, for as long as the function lives. So each
    shape is compiled from a function of its own, which is then dropped. Static values go in as leafless pytrees.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function, self._options = function, options
        self._executables: dict[Hashable, jax.stages.Compiled] = {}

    def __call__(self, *args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        key = structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]
        if (executable := self._executables.get(key)) is None:
            jitted = jax.jit(lambda *args: self._function(*args), **self._options)
            executable = self._executables[key] = jitted.lower(*args).compile()
        return executable(*args)

    def forget(self) -> None:
        self._executables.clear()


@jax.tree_util.register_static
class Fixed:
    """A tree that never changes, as a static argument.

    Dispatch costs by the argument, and a run of layers names a few slabs hundreds of times. So only the distinct
    JAX arrays are passed, as `operands`; all other leaves are compiled in.
    """

    def __init__(self, tree: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(tree)
        self.operands = list({id(leaf): leaf for leaf in self._leaves if isinstance(leaf, Array)}.values())

    def tree(self, operands: Sequence[Array]) -> Any:
        traced = dict(zip(map(id, self.operands), operands, strict=True))
        return jax.tree.unflatten(self._structure, [traced.get(id(leaf), leaf) for leaf in self._leaves])
