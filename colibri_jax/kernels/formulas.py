"""Arithmetic on single values, written as a Python function and run by one kernel.

    ops.map(lambda x, gate: x * sigmoid(gate), x, gates)

The function is traced into a `Formula`, a short list of steps. The CPU and the GPU follow those with one source,
`cpu/formula_steps.h`, so a family's own arithmetic needs no kernel and has the same bits at any shape on either.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

MOST_OPERANDS, MOST_STEPS = 6, 32  # As in cpu/formula.h.


class Operation(IntEnum):
    """As in cpu/formula.h."""

    CONSTANT = 0
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    IF_NEGATIVE = auto()
    ABS = auto()
    FLOOR = auto()
    SQRT = auto()
    EXP = auto()
    LOG1P = auto()
    TANH = auto()
    TIMES_SIGMOID = auto()
    GELU = auto()


class Step(NamedTuple):
    operation: Operation
    inputs: tuple[int, ...] = ()  # Registers. The operands are the first, and each step's result is the next.
    constant: float = 0.0


@dataclass(frozen=True, eq=False)
class Value:
    """What a traced function gets for each operand. It has `+`, `-`, `*`, `/` and `abs`, and the functions below."""

    operation: Operation | None  # None for an operand.
    inputs: tuple["Value", ...] = ()
    constant: float = 0.0

    def __add__(self, other: "Term") -> "Value":
        return _apply(Operation.ADD, self, other)

    def __sub__(self, other: "Term") -> "Value":
        return _apply(Operation.SUBTRACT, self, other)

    def __rsub__(self, other: "Term") -> "Value":
        return _apply(Operation.SUBTRACT, other, self)

    def __mul__(self, other: "Term") -> "Value":
        return _apply(Operation.MULTIPLY, self, other)

    def __truediv__(self, other: "Term") -> "Value":
        return _apply(Operation.DIVIDE, self, other)

    def __rtruediv__(self, other: "Term") -> "Value":
        return _apply(Operation.DIVIDE, other, self)

    def __neg__(self) -> "Value":
        return self * -1.0

    def __abs__(self) -> "Value":
        return _apply(Operation.ABS, self)

    __radd__, __rmul__ = __add__, __mul__


Term = Value | float
Function = Callable[..., Value]


@dataclass(frozen=True)
class Formula:
    """Functions that do the same steps give equal formulas, so one may be part of a layer's spec."""

    operand_count: int
    steps: tuple[Step, ...]  # The last register is the result.

    @staticmethod
    def of(function: "Function | Formula") -> "Formula":
        """Each parameter without a default is an operand."""
        if isinstance(function, Formula):
            return function
        parameters = inspect.signature(function).parameters.values()
        operands = [Value(None) for parameter in parameters if parameter.default is parameter.empty]
        registers, steps = {operand: index for index, operand in enumerate(operands)}, list[Step]()

        def register_of(value: Value) -> int:
            if value not in registers:
                assert value.operation is not None
                step = Step(value.operation, tuple(map(register_of, value.inputs)), value.constant)
                if step not in steps:
                    steps.append(step)
                registers[value] = len(operands) + steps.index(step)
            return registers[value]

        if register_of(function(*operands)) != len(operands) + len(steps) - 1:
            raise ValueError("A formula must compute something, or give back its last operand.")
        if len(operands) > MOST_OPERANDS or len(steps) > MOST_STEPS:
            raise ValueError(
                f"A formula has {len(operands)} operands and {len(steps)} steps; the limits are {MOST_OPERANDS} and "
                f"{MOST_STEPS}. Split it in two."
            )
        return Formula(len(operands), tuple(steps))

    def __call__(self, *operands: Array) -> Array:
        """In plain JAX. The operands broadcast as NumPy's do, whatever their ranks."""
        shape = jnp.broadcast_shapes(*map(jnp.shape, operands))
        registers = [jnp.broadcast_to(operand, shape) for operand in operands]
        for operation, inputs, constant in self.steps:
            arguments = [registers[index] for index in inputs]
            registers.append(_IN_JAX[operation](*arguments) if inputs else jnp.asarray(constant, registers[0].dtype))
        return registers[-1]

    def words(self) -> NDArray[np.int64]:
        """The struct `Formula` of cpu/formula.h."""
        steps = np.zeros(MOST_STEPS, [("operation", "u1"), ("inputs", "u1", 3), ("constant", "f4")])
        for index, (operation, inputs, constant) in enumerate(self.steps):
            steps[index] = operation, (*inputs, 0, 0, 0)[:3], constant
        return np.concatenate([[self.operand_count, len(self.steps)], steps.view(np.int64)])


def maximum(a: Term, b: Term) -> Value:
    return _apply(Operation.MAXIMUM, a, b)


def minimum(a: Term, b: Term) -> Value:
    return _apply(Operation.MINIMUM, a, b)


def clip(x: Value, least: Term, most: Term) -> Value:
    return minimum(most, maximum(least, x))


def if_negative(x: Value, then: Term, otherwise: Term) -> Value:
    return _apply(Operation.IF_NEGATIVE, x, then, otherwise)


def floor(x: Value) -> Value:
    return _apply(Operation.FLOOR, x)


def sqrt(x: Value) -> Value:
    return _apply(Operation.SQRT, x)


def exp(x: Value) -> Value:
    """The kernels give 0 below -87, and take an `x` above 88 as 88."""
    return _apply(Operation.EXP, x)


def log1p(x: Value) -> Value:
    """For a finite `x` above -1."""
    return _apply(Operation.LOG1P, x)


def tanh(x: Value) -> Value:
    return _apply(Operation.TANH, x)


def times_sigmoid(x: Term, gate: Value) -> Value:
    """`x * sigmoid(gate)`, in one step."""
    return _apply(Operation.TIMES_SIGMOID, x, gate)


def sigmoid(x: Value) -> Value:
    return times_sigmoid(1.0, x)


def silu(x: Value) -> Value:
    return times_sigmoid(x, x)


def softplus(x: Value) -> Value:
    return maximum(x, 0.0) + log1p(exp(-abs(x)))


def gelu(x: Value) -> Value:
    """The exact GELU, `x * (1 + erf(x / sqrt(2))) / 2`, to within 1e-6."""
    return _apply(Operation.GELU, x)


def gelu_tanh(x: Value) -> Value:
    """GELU's usual approximation, in which `(1 + tanh(y)) / 2` is `sigmoid(2 * y)`."""
    return times_sigmoid(x, 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def softcap(x: Value, cap: float) -> Value:
    return cap * tanh(x / cap)


def _apply(operation: Operation, *inputs: Term) -> Value:
    values = (each if isinstance(each, Value) else Value(Operation.CONSTANT, constant=float(each)) for each in inputs)
    return Value(operation, tuple(values))


_IN_JAX: dict[Operation, Callable[..., Array]] = {
    Operation.ADD: jnp.add,
    Operation.SUBTRACT: jnp.subtract,
    Operation.MULTIPLY: jnp.multiply,
    Operation.DIVIDE: jnp.divide,
    Operation.MAXIMUM: jnp.maximum,
    Operation.MINIMUM: jnp.minimum,
    Operation.IF_NEGATIVE: lambda x, then, otherwise: jnp.where(x < 0, then, otherwise),
    Operation.ABS: jnp.abs,
    Operation.FLOOR: jnp.floor,
    Operation.SQRT: jnp.sqrt,
    Operation.EXP: jnp.exp,
    Operation.LOG1P: jnp.log1p,
    Operation.TANH: jnp.tanh,
    Operation.TIMES_SIGMOID: lambda x, gate: x * jax.nn.sigmoid(gate),
    Operation.GELU: lambda x: jax.nn.gelu(x, approximate=False),
}

SWIGLU = Formula.of(lambda gate, up: silu(gate) * up)
