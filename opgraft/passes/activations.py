"""Names the activation that a chain of elementwise ops computes, by evaluating it in float64."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.activations import ACTIVATIONS, Activation
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.epilogue import Step, applied
from opgraft.ir.types import KERNEL_DTYPES, KernelDType, TensorType, type_of
from opgraft.passes.values import constant_of, is_widening, kernel_dtype, look_through, producer

_Floats = NDArray[np.float64]
_T = TypeVar("_T")

_FUNCTIONS: dict[type, Callable[..., _Floats]] = {
    core.Cast: lambda x: x,
    core.Neg: np.negative,
    core.Square: np.square,
    core.Sqrt: np.sqrt,
    core.Rsqrt: lambda x: 1 / np.sqrt(x),
    core.Exp: np.exp,
    core.Tanh: np.tanh,
    core.Erf: np.vectorize(math.erf),
    core.Sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    core.Add: np.add,
    core.Sub: np.subtract,
    core.Mul: np.multiply,
    core.Div: np.divide,
    core.Pow: np.power,
    core.Max: np.maximum,
    core.Min: np.minimum,
    core.NanToZero: lambda x: np.where(np.isnan(x), 0, x),
    core.Select: np.where,
}
ACTIVATION_NAMES = "SiLU, GELU, hardswish, ReLU, and its squared, leaky and ReLU6 forms"
_COMPARISONS = {"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal}
_NOT_FINITE = np.array([np.nan, np.inf, -np.inf])
_BEFORE = (), (Step("at_least", "fp32", number=-1024.0),), (Step("minus_inf_to_nan", "fp32"),)
"""A `where` may keep minus infinity from an activation, and `x * (x > 0)` makes NaN of it."""
_LONGEST_CHAIN, LONGEST_WALK = 32, 16
_MAGNITUDES = np.concatenate([np.arange(0.0625, 8, 0.0625), 2.0 ** np.arange(-40, 128, 2.1)])
_TOLERANCE = 2.0**-22
"""Relative to the argument or the result. It lets a constant be rounded to fp32, and no further."""
_ROOT = math.sqrt(2 / math.pi)
_KNOWN_CONSTANTS = (0.044715, _ROOT, 0.044715 * _ROOT, math.sqrt(0.5), math.sqrt(2), 1 / 6)


def _rounded(number: float, bits: int) -> float:
    """To so many significant bits. Importing ml_dtypes for it would delay every start."""
    fraction, exponent = math.frexp(number)
    return math.ldexp(round(fraction * 2**bits), exponent - bits)


EXACT_CONSTANTS = {
    dtype: {_rounded(constant, bits): constant for constant in _KNOWN_CONSTANTS}
    for dtype, bits in (("bf16", 8), ("fp16", 11))
}
"""An export in 16 bits rounds the activations' constants, which the model itself never did."""


class Found(NamedTuple):
    steps: tuple[Step, ...]
    result: SSAValue


class Chain:
    """The values that elementwise ops compute from `source` and constants alone.

    Casts between fp32 and the source's own type count as exact, as they do in a fused kernel.
    """

    def __init__(
        self, source: SSAValue, given: Mapping[SSAValue, float] | None = None, dtype: str = ""
    ) -> None:
        """Scalars that are `given` count as constants, and `dtype` as the source's own."""
        self.source, self.values, self.given = source, [source], given or {}
        dtypes, uncast = ("fp32", dtype or type_of(source).dtype), look_through(source, core.Cast)
        for value in self.values:
            for op in (use.operation for use in value.uses):
                if type(op) not in _FUNCTIONS or len(self.values) > _LONGEST_CHAIN:
                    continue
                known = all(v in self.values or self.number(v) is not None for v in op.operands)
                result = op.results[0]
                if isinstance(op, core.Select):  # We only know where the source meets a bound.
                    known &= look_through(op.operands[0], core.Cast) is uncast
                if known and type_of(result).dtype in dtypes and result not in self.values:
                    self.values.append(result)

    def number(self, value: SSAValue) -> float | None:
        return self.given.get(value, constant_of(value))

    def ops_behind(self, results: Iterable[SSAValue]) -> list[Operation]:
        """Those that lead from the source to `results`, in order."""
        needed, ops = set(results), []
        for value in reversed(self.values[1:]):
            if value in needed and isinstance(value.owner, Operation):
                ops.append(value.owner)
                needed.update(value.owner.operands)
        return ops[::-1]

    def identify(self, factors: Sequence[SSAValue]) -> Activation | None:
        """The activation of the source that equals the product of `factors`."""
        steps = self.steps(factors, "fp32")
        return next((name for name in ACTIVATIONS if steps == (Step(name, "fp32"),)), None)

    def steps(self, factors: Sequence[SSAValue], dtype: KernelDType) -> tuple[Step, ...]:
        """Those that compute their product, if it is an activation.

        Spellings differ in what they make of a NaN and of minus infinity, and so do the steps.
        """
        if not (step := self._equal_to(factors, _candidates)):
            return ()
        ops, main = self.ops_behind(factors), replace(step, dtype=dtype)
        with np.errstate(all="ignore"):
            values = _evaluated(ops, {**self.given, self.source: _NOT_FINITE})
            theirs = np.prod([values[factor] for factor in factors], axis=0)
        for before, after in itertools.product(_BEFORE, [(), (Step("nan_to_zero", dtype),)]):
            steps = (*before, main, *after)
            if np.allclose(_values_of(steps, _NOT_FINITE), theirs, equal_nan=True):
                return steps
        return ()

    def swish_slope(self, factors: Sequence[SSAValue]) -> float | None:
        """The `slope`, if their product is `x * sigmoid(slope * x)`."""

        def swishes(constants: frozenset[float]) -> dict[float, _Floats]:
            x = _samples(constants)
            return {slope: x / (1 + np.exp(-slope * x)) for slope in sorted(constants)}

        return self._equal_to(factors, swishes)

    def _equal_to(
        self,
        factors: Sequence[SSAValue],
        candidates: Callable[[frozenset[float]], dict[_T, _Floats]],
    ) -> _T | None:
        ops = self.ops_behind(factors)
        constants = {abs(c) for op in ops for v in op.operands if (c := self.number(v))}
        x = _samples(frozenset(constants))
        with np.errstate(all="ignore"):
            values = _evaluated(ops, {**self.given, self.source: x})
            product = np.prod([values[factor] for factor in factors], axis=0)
            for name, expected in candidates(frozenset(constants)).items():
                if (
                    abs(product - expected) <= _TOLERANCE * np.maximum(abs(x), abs(expected))
                ).all():
                    return name
        return None


def activation_of(source: SSAValue) -> Found | None:
    """The activation that alone reads `source`, and whose steps nothing else reads."""
    chain = Chain(source)
    for result in reversed(chain.values[1:]):
        ops = chain.ops_behind([result])
        inner = [source, *(op.results[0] for op in ops[:-1])]
        private = all(use.operation in ops for value in inner for use in value.uses)
        # A last widening belongs to whatever reads it.
        widened = isinstance(result.owner, core.Cast) and type_of(result).dtype == "fp32"
        if (
            private
            and not widened
            and type_of(result).dtype in KERNEL_DTYPES
            and (steps := chain.steps([result], kernel_dtype(result)))
        ):
            return Found(steps, result)
    return None


def sources_of(value: SSAValue, read: Callable[[SSAValue], _T | None]) -> list[_T]:
    """Those that it is computed from elementwise. Empty if it reads more than constants too."""
    found: dict[SSAValue, _T] = {}
    level = {value: None}
    for _ in range(LONGEST_WALK):
        below: dict[SSAValue, None] = {}
        for step in level:
            if source := read(step):
                found[step] = source
            elif op := producer(step, (*_FUNCTIONS, core.Elementwise, core.Constant)):
                below |= dict.fromkeys(op.operands)
            else:
                return []
        if not (level := below):
            return list(found.values())
    return []


def factors_of(
    value: SSAValue, chains: list[Chain], steps: list[Operation]
) -> list[list[SSAValue]] | None:
    """For each chain, its values among the factors of `value`. Adds the products to `steps`."""
    if any(value in chain.values for chain in chains):
        return [[value] if value in chain.values else [] for chain in chains]
    op = producer(value, (core.Mul, core.Cast))
    rounds = isinstance(op, core.Cast) and not is_widening(op)
    if not op or rounds or type_of(value).dtype == "fp64":
        return None
    steps.append(op)
    factors: list[list[SSAValue]] = [[] for _ in chains]
    for operand in op.operands:
        if (inner := factors_of(operand, chains, steps)) is None:
            return None
        factors = [own + more for own, more in zip(factors, inner, strict=True)]
    return factors


def _samples(constants: frozenset[float]) -> _Floats:
    """All of fp32's range, and around and between the constants, where a clamp would show."""
    bounds = np.array(sorted(constants))
    near = np.outer(bounds, [0.5, 0.999, 1, 1.001, 2, 16]).ravel()
    near = np.concatenate([near, (bounds[1:] + bounds[:-1]) / 2])
    return np.concatenate([[0.0], _MAGNITUDES, -_MAGNITUDES, near, -near])


@cache
def _candidates(constants: frozenset[float]) -> dict[Step, _Floats]:
    steps = [Step(name, "fp32") for name in ACTIVATIONS]
    steps += (Step("leaky_relu", "fp32", number=slope) for slope in sorted(constants) if slope < 1)
    return {step: _values_of([step], _samples(constants)) for step in steps}


def _values_of(steps: Sequence[Step], x: _Floats) -> _Floats:
    ops: list[Operation] = []
    source: SSAValue = core.Input.of((), [TensorType.of((), "fp32")]).result
    result = source
    for step in steps:
        result = applied(CoreBuilder(ops.append), step, result)
    with np.errstate(all="ignore"):
        return _evaluated((op for op in ops if op.operands), {source: x})[result]


def _evaluated(ops: Iterable[Operation], values: dict[SSAValue, Any]) -> dict[SSAValue, _Floats]:
    for op in ops:
        exact = EXACT_CONSTANTS.get(type_of(op.results[0]).dtype, {})
        constants = {v: c for v in op.operands if (c := constant_of(v)) is not None}
        operands: Any = tuple(
            exact.get(constants[v], constants[v]) if v in constants else values[v]
            for v in op.operands
        )
        if isinstance(op, core.Select):
            operands = (_COMPARISONS[op.attrs.holds](*operands[:2]), *operands[2:])
        values[op.results[0]] = _FUNCTIONS[type(op)](*operands)
    return values
