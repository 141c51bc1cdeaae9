"""Formulas against float64, and the other operations that families build on against plain JAX."""

import functools

import jax
import numpy as np
import pytest

from colibri_jax.kernels import formulas
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.cuda.modules import Modules
from colibri_jax.kernels.formulas import Formula
from colibri_jax.kernels.reference import JaxOps
from experiments.gpu.layer_operations import layer_cases

CASES = {case.name: case for case in layer_cases(Modules("portable"))}
SIZES = np.geomspace(1e-12, 80, 2000, dtype=np.float32)
FUNCTIONS = {
    "exp": (formulas.exp, np.exp),
    "tanh": (formulas.tanh, np.tanh),
    "sigmoid": (formulas.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "softplus": (formulas.softplus, lambda x: np.logaddexp(x, 0)),
    "log1p": (lambda x: formulas.log1p(x * x * 1000), lambda x: np.log1p(x * x * 1000)),
    "floor": (formulas.floor, np.floor),
}


def run(case, ops):
    return jax.tree.leaves(jax.jit(case.function, static_argnums=0)(ops, *case.arguments))


@functools.cache
def expected(name):
    case = CASES[name]
    # A cache that was never written holds NaN, which the kernels do not read and plain JAX multiplies by zero.
    arguments = jax.tree.map(np.zeros_like, case.arguments[0]) if case.modules else case.arguments[0]
    return jax.tree.leaves(jax.jit(case.function, static_argnums=0)(JaxOps(), arguments, *case.arguments[1:]))


@pytest.mark.parametrize("name", CASES)
def test_every_instruction_set_matches_the_reference(name):
    for isa in instruction_sets():
        for ours, reference in zip(run(CASES[name], CpuOps(isa, 2)), expected(name), strict=True):
            np.testing.assert_allclose(ours, reference, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_right_to_a_few_units_in_the_last_place(name):
    (ours, exact), x = FUNCTIONS[name], np.concatenate([SIZES, -SIZES])
    for isa in instruction_sets():
        np.testing.assert_allclose(CpuOps(isa, 1).map(ours, x), exact(x.astype(np.float64)), rtol=6e-7)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_sum_has_the_same_bits_alone_and_among_others(axis):
    x = np.random.default_rng(0).normal(size=(200, 3, 211)).astype(np.float32)
    total = functools.partial(CpuOps(instruction_sets()[-1], 2).sum, lambda a, b: formulas.tanh(a) * b, axis=axis)
    np.testing.assert_array_equal(total(x, x[0])[77:78], total(x[77:78], x[0]))


def test_a_formula_shares_its_steps_and_has_limits():
    assert len(Formula.of(lambda x: (x * 2 + 1) * (x * 2 + 1)).steps) == 5
    with pytest.raises(ValueError, match="Split it"):
        Formula.of(lambda x: sum((x * factor for factor in range(20)), x))
    with pytest.raises(TypeError, match="float32, and got int32"):
        CpuOps("portable", 1).map(formulas.exp, np.int32([1]))
