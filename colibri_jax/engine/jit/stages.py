"""Compile a function in stages, so that Python can read and replace values in the middle of it.

A stage ends at each value that `checkpoint_name` marks, which must not be within a nested `jit` or a loop.
A host callback would run a user's code on one of XLA's threads, where it could neither use JAX nor raise.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from jax.extend.core.primitives import name_p
from jax.sharding import Sharding

from colibri_jax.engine.jit.compiling import Jitted, signature

Visit = Callable[[Any, Array], Array]  # From a pause's name and value to the value to go on with.


class Stage(NamedTuple):
    run: Jitted
    inputs: list[Var]
    outputs: list[Var]
    pause: JaxprEqn | None
    needed_later: set[Var]


class Staged:
    """The arrays in one argument are donated, each to the last stage that reads it."""

    def __init__(self, function: Callable[..., Any], donate_argnum: int, sharding: Sharding) -> None:
        self._function, self._donate_argnum, self._sharding = function, donate_argnum, sharding
        self._programs: dict[Hashable, _Program] = {}

    def __call__(self, visit: Visit, *args: Any) -> Any:
        if (key := signature(args)) not in self._programs:
            self._programs[key] = _Program(self._function, args, self._donate_argnum, self._sharding)
        return self._programs[key].run(visit, jax.tree.leaves(args))


class _Program:
    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], donate_argnum: int, sharding: Sharding
    ) -> None:
        traced, result = jax.make_jaxpr(function, return_shape=True)(*args)
        self._jaxpr, self._constants, self._structure = traced.jaxpr, traced.consts, jax.tree.structure(result)
        first, count = len(jax.tree.leaves(args[:donate_argnum])), len(jax.tree.leaves(args[donate_argnum]))
        donated = set(self._jaxpr.invars[first : first + count])
        self._stages: list[Stage] = []
        needed = set(_variables(self._jaxpr.outvars))
        for equations, end in reversed(_cut_at_pauses(self._jaxpr.eqns)):
            if end:
                needed = needed - set(end.outvars) | set(_variables(end.invars))
            made = [variable for equation in equations for variable in equation.outvars]
            read = _variables(atom for equation in equations for atom in equation.invars)
            inputs = [variable for variable in read if variable not in made]
            outputs = [variable for variable in made if variable in needed]
            used_up = [index for index, variable in enumerate(inputs) if variable in donated - needed]
            function = _as_function(self._jaxpr, equations, inputs, outputs)
            run = Jitted(function, None, donate_argnums=used_up, out_shardings=sharding)
            self._stages.insert(0, Stage(run, inputs, outputs, end, needed))
            needed = needed - set(made) | set(inputs)

    def run(self, visit: Visit, leaves: Sequence[Any]) -> Any:
        jaxpr = self._jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*self._constants, *leaves], strict=True))
        for run, inputs, outputs, end, needed_later in self._stages:
            values.update(zip(outputs, run(*(values[variable] for variable in inputs)), strict=True))
            values = {variable: values[variable] for variable in needed_later}
            if end:
                (before,), (after,) = _variables(end.invars), end.outvars
                values[after] = visit(end.params["name"], values[before])
        results = [atom.val if isinstance(atom, Literal) else values[atom] for atom in jaxpr.outvars]
        return jax.tree.unflatten(self._structure, results)


def _cut_at_pauses(equations: Iterable[JaxprEqn]) -> list[tuple[list[JaxprEqn], JaxprEqn | None]]:
    runs: list[tuple[list[JaxprEqn], JaxprEqn | None]] = []
    current: list[JaxprEqn] = []
    for equation in equations:
        if equation.primitive is name_p:
            runs.append((current, equation))
            current = []
        else:
            current.append(equation)
    return [*runs, (current, None)]


def _variables(atoms: Iterable[Var | Literal]) -> list[Var]:
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


def _as_function(whole: Jaxpr, equations: list[JaxprEqn], inputs: list[Var], outputs: list[Var]) -> Callable[..., Any]:
    part = whole.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations)
    compute = jaxpr_as_fun(ClosedJaxpr(part, []))

    def stage(*operands: Array) -> list[Array]:
        return compute(*operands)

    return stage
