"""`jax.jit` for a process that must stay small and start quickly."""

import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax import Array

from colibri_jax.engine.jit.executables import Executables


class Jitted:
    """A jitted function that keeps its executables and nothing else.

    `jax.jit` also keeps the MLIR context of every lowering, 1.3 MiB each, for as long as the function lives. So each
    shape is compiled from a function of its own, which is then dropped. Static values go in as leafless pytrees, whose
    `repr` must tell them apart.
    """

    def __init__(self, function: Callable[..., Any], on_disk: Executables | None, **options: Any) -> None:
        self._function, self._on_disk, self._options = function, on_disk, options
        self._executables: dict[Hashable, jax.stages.Compiled] = {}
        self.while_compiling: Callable[[], AbstractContextManager[None]] = nullcontext
        self.compile_s = 0.0  # So far, with the loading of what was compiled earlier.

    def __call__(self, *args: Any) -> Any:
        return self.executable(args)(*args)

    def executable(self, args: tuple[Any, ...], key: Hashable = None) -> jax.stages.Compiled:
        """A caller with hundreds of arguments saves time with a `key` of its own, that tells their shapes apart."""
        if (executable := self._executables.get(key := key or signature(args))) is None:
            started = time.perf_counter()
            with self.while_compiling():
                executable = self._obtain(repr((self._function.__name__, signature(args))), args)
            self._executables[key] = executable
            self.compile_s += time.perf_counter() - started
        return executable

    def forget(self) -> None:
        self._executables.clear()

    def _obtain(self, call: str, args: tuple[Any, ...]) -> jax.stages.Compiled:
        if self._on_disk and (executable := self._on_disk.load(call, args)):
            return executable
        executable = jax.jit(lambda *args: self._function(*args), **self._options).lower(*args).compile()
        if self._on_disk:
            self._on_disk.save(call, executable)
        return executable


def signature(args: tuple[Any, ...]) -> Hashable:
    leaves, structure = jax.tree.flatten(args)
    return structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]


@jax.tree_util.register_static
class Fixed:
    """A tree that never changes, as a static argument.

    Dispatch costs by the argument, and a whole pass names a few slabs hundreds of times. So only the distinct
    JAX arrays are passed, as `operands`; all other leaves are compiled in.
    """

    def __init__(self, tree: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(tree)
        self.operands = list({id(leaf): leaf for leaf in self._leaves if isinstance(leaf, Array)}.values())

    def tree(self, operands: Sequence[Any]) -> Any:
        return jax.tree.unflatten(self._structure, self._leaves_with(operands))

    def __repr__(self) -> str:
        leaves = self._leaves_with([f"operand {index}" for index in range(len(self.operands))])
        return f"Fixed({self._structure}, {[np.asarray(leaf).tolist() for leaf in leaves]})"

    def _leaves_with(self, operands: Sequence[Any]) -> list[Any]:
        given = dict(zip(map(id, self.operands), operands, strict=True))
        return [given.get(id(leaf), leaf) for leaf in self._leaves]
