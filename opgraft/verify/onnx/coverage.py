"""What the inputs never reached: a branch, one side of a clamp or a `Where`, a layer with no rows.

A fault there could not show. That does no harm only if the other model has the same part.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from opgraft.hosts.onnx.nodes import all_graphs, describe, innermost_first, kind_of, subgraphs
from opgraft.hosts.onnx.shapes import Shapes
from opgraft.verify.compare import Array, distance, is_float
from opgraft.verify.onnx import digests
from opgraft.verify.onnx.discontinuous import COMPARISONS
from opgraft.verify.onnx.interpreter import NodeRun, RunValue

_SAMPLE = 4096
_WORST = 8
"""How much further apart than the rest one element may be."""
_MARGIN = 1 / 8
"""Of its input's spread. A bound that is passed by less hardly changes the result."""
_LOOK_UPS = ("Gather", "GatherBlockQuantized", "GatherElements", "GatherND", "Slice")
_FIXED_CLAMPS = {"Relu": {"lower": 0}, "HardSwish": {"lower": -3, "upper": 3}}


class _Paired(NamedTuple):
    """A kind that optimisers fold or fuse. It counts if each model has one that the other lacks."""

    name: str
    shape: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Unreached:
    node: ir.Node
    what: str
    kind: Hashable
    samples: Sequence[Array] = ()
    """Of the values that would have counted there."""
    deviations: float = np.nan
    """For a bound, how far it lies from its input's mean. A scale or a shift does not change it."""

    def __str__(self) -> str:
        return f"{self.what} {describe(self.node)}"

    def is_like(self, other: Unreached) -> bool:
        if self.kind != other.kind or len(self.samples) != len(other.samples):
            return False
        is_as_far = bool(np.isclose(self.deviations, other.deviations, rtol=2.0**-6))
        return is_as_far or all(map(_are_near, self.samples, other.samples))


_Part = tuple[str, Callable[[], Unreached] | None]
"""Its name within its node, and how to describe it if it was not reached."""


@dataclass
class Coverage:
    model: ir.Model
    parts: dict[Hashable, Unreached | None] = field(default_factory=dict)
    """None for each that was reached."""

    @property
    def unreached(self) -> list[Unreached]:
        return [part for part in self.parts.values() if part]

    @property
    def worth_naming(self) -> list[str]:
        return [str(part) for part in self.unreached if not isinstance(part.kind, _Paired)]

    def is_dead(self, part: Unreached) -> bool:
        """Whether it is a branch that no input could reach."""
        is_branch = kind_of(part.node) == "If" and part.node.graph not in self._function_graphs
        return is_branch and self._shapes.integers(part.node.inputs[0]) is not None

    def is_always_empty(self, output: str) -> bool:
        value = next(value for value in self.model.graph.outputs if value.name == output)
        return 0 in (self._shapes.sizes_of(value) or ())

    @functools.cached_property
    def _shapes(self) -> Shapes:
        return Shapes(self.model)

    @functools.cached_property
    def _function_graphs(self) -> set[ir.Graph]:
        """Each call gives their values other shapes."""
        return {*all_graphs(self.model)} - {*innermost_first(self.model.graph)}

    def add(self, later: Coverage) -> None:
        for key, part in later.parts.items():
            self.parts[key] = part and self.parts.get(key, part)

    def __call__(self, visit: NodeRun) -> None:
        with np.errstate(all="ignore"):
            for name, unreached in self._parts_of(visit):
                key = visit.callers, visit.node, name
                if unreached is None or key not in self.parts:
                    self.parts[key] = unreached and unreached()

    def _parts_of(self, visit: NodeRun) -> Iterator[_Part]:
        node, kind, inputs = (*visit.callers, visit.node)[0], kind_of(visit.node), visit.inputs
        for name, body in visit.attributes.items():
            if isinstance(body, ir.Graph):
                unentered = functools.partial(self._body, visit, name)
                yield name, None if body in visit.entered else unentered
        data = [held.array for held in inputs if held.is_data]
        # Exporters look for -1 in each shape that they expand to, which is no threshold.
        is_threshold = kind in (*COMPARISONS, "Min", "Max") and len(inputs) == 2
        if is_threshold and not data and (kind != "Equal" or visit.results[0].size == 1):
            yield from _compared(node, visit, _Paired("threshold of sizes"))
        if visit.node.op_type in _LOOK_UPS and not inputs[0].is_data and _is_table(inputs[0].array):
            yield "table", functools.partial(_table, node, inputs[0].array)
        if list(subgraphs(visit.node)) or not data or not isinstance(data[0], np.ndarray):
            return
        constants = [h.array for h in inputs if not h.is_data and _is_weight(h.array)]
        if constants and is_float(data[0]):
            weights = functools.partial(_weights, node, constants)
            yield "rows", None if data[0].size else weights
        if not all(isinstance(a, np.ndarray) and a.size for a in (*data, visit.results[0])):
            return
        if kind == "Where" and inputs[0].is_data:
            # Exporters guard each softmax against NaN, and a fused attention shows no such node.
            source = visit.node.inputs[0] and visit.node.inputs[0].producer()
            family = _Paired("guard") if source and source.op_type == "IsNaN" else "side"
            for side, held in zip((True, False), inputs[1:], strict=True):
                what = f"the {str(side).lower()} side of"
                unused = functools.partial(_with_samples, node, what, family, [held])
                yield what, None if (inputs[0].array == side).any() else unused
        elif kind in COMPARISONS:
            yield from _compared(node, visit, "threshold")
        elif (len(data) == 1 or kind == "Clip") and data[0].dtype.kind not in "bOSU":
            yield from _clamped(node, data[0], _bounds(visit))

    def _body(self, visit: NodeRun, name: str) -> Unreached:
        read: list[RunValue] = []

        def outer(value: ir.Value) -> bytes:
            if not (held := visit.read(value)).is_data:
                return digests.of_array(held.array)
            read.append(held)
            return str(len(read)).encode()

        digest = digests.of_body(self.model, visit.attributes[name], outer)
        return _with_samples(visit.node, f"the {name.replace('_', ' ')} of", digest, read)


def unreached_parts(first: Coverage, second: Coverage) -> list[str]:
    """A cause for each unreached part that only one of the models has, or has in this form."""
    others: dict[Hashable, list[Unreached]] = defaultdict(list)
    for part in second.unreached:
        others[part.kind].append(part)
    alone = []
    for part in first.unreached:
        if counterpart := next(filter(part.is_like, others[part.kind]), None):
            others[part.kind].remove(counterpart)
        else:
            alone.append(part)
    in_both = {part.kind for part in alone if others[part.kind]}
    own = ((first, "first", alone), (second, "second", [p for ps in others.values() for p in ps]))
    return [
        f"The inputs never reached {part} in the {which} model, and the other has none like it."
        for coverage, which, parts in own
        for part in parts
        if not coverage.is_dead(part) and (part.kind in in_both or type(part.kind) is not _Paired)
    ]


def _compared(node: ir.Node, visit: NodeRun, kind: Hashable) -> Iterator[_Part]:
    first, second = (held.array for held in visit.inputs)
    if first.dtype.kind in "bOSU" or not visit.results[0].size:
        return
    gap = first.astype(np.float64) - second.astype(np.float64)
    sides = visit.results[0] if kind_of(visit.node) in COMPARISONS else gap > 0
    samples, like = [RunValue(np.abs(gap), True)], first if is_float(first) else np.array(0)
    for side in (True, False):
        what = f"a {str(side).lower()} result of" if sides is visit.results[0] else "a side of"
        never = functools.partial(_with_samples, node, what, kind, samples, like)
        yield str(side), None if (sides == side).any() else never


def _is_table(array: Any) -> bool:
    is_quantised = isinstance(array, np.ndarray) and array.ndim > 1 and array.dtype in ("i1", "u1")
    return _is_weight(array) or (is_quantised and array.size > 1)


def _table(node: ir.Node, table: Array) -> Unreached:
    """One number stands for each row, whatever scale was folded into the table."""
    rows = table.reshape(-1, table.shape[-1] if table.ndim > 1 else 1)
    direction = np.random.default_rng(0).standard_normal(rows.shape[1], np.float32)
    chunks = (rows[start : start + _SAMPLE] for start in range(0, len(rows), _SAMPLE))
    sketch = np.concatenate([chunk.astype(np.float32) @ direction for chunk in chunks])
    sketch = (sketch / np.abs(sketch).mean()).astype(table.dtype if is_float(table) else np.float32)
    return Unreached(node, "some rows of the table of", _Paired("table", table.shape), [sketch])


def _bounds(visit: NodeRun) -> Mapping[str, Any]:
    if (kind := kind_of(visit.node)) == "HardSigmoid":
        alpha, beta = visit.attributes.get("alpha", 0.2), visit.attributes.get("beta", 0.5)
        ends = np.sort(np.array([-beta, 1 - beta]) / alpha)
        return {"lower": ends[0], "upper": ends[1]}
    if kind not in ("Clip", "Max", "Min"):
        return _FIXED_CLAMPS.get(kind, {})
    named = {"lower": visit.attributes.get("min"), "upper": visit.attributes.get("max")}
    for index, held in enumerate(visit.inputs):
        if not held.is_data or (kind == "Clip" and index):
            side = "lower" if kind == "Max" or (kind, index) == ("Clip", 1) else "upper"
            named[side] = held.array
    return {side: bound for side, bound in named.items() if bound is not None}


def _clamped(node: ir.Node, x: Array, given: Mapping[str, Any]) -> Iterator[_Part]:
    if not given or not (finite := np.isfinite(x)).any():
        return
    bounds = {side: np.asarray(bound).astype(np.float64) for side, bound in given.items()}
    values = np.where(finite, x.astype(np.float64), np.nan)
    mean, spread = np.nanmean(values), np.nanstd(values)
    largest = float(ml_dtypes.finfo(x.dtype).max) if is_float(x) else np.inf
    for side, bound in bounds.items():
        if (np.abs(bound) >= largest).all():
            continue
        is_past = (values - bound if side == "upper" else bound - values) > _MARGIN * spread
        number = bound.item() if bound.size == 1 else np.nan
        what = f"the {side} bound{f' {number:g}' * (bound.size == 1)} of"
        part = functools.partial(
            Unreached, node, what, side, [bound.ravel()], (number - mean) / spread
        )
        yield side, None if is_past.any() else part
    passes = (values > bounds.get("lower", -np.inf)) & (values < bounds.get("upper", np.inf))
    never = functools.partial(
        _with_samples, node, "the open range of", "range", [RunValue(x, True)]
    )
    yield "range", None if passes.any() else never


def _weights(node: ir.Node, constants: list[Array]) -> Unreached:
    fingerprints = Counter(digests.fingerprint(ir.Tensor(array)) for array in constants)
    return Unreached(node, "the weights of", frozenset(fingerprints.items()))


def _with_samples(
    node: ir.Node, what: str, kind: Hashable, values: Sequence[RunValue], like: Array | None = None
) -> Unreached:
    """`like` has the type that the values were rounded to, if that is not their own."""
    samples = []
    for array in (array for held in values for array in _arrays(held.array)):
        picks = np.random.default_rng(0).choice(array.size, min(array.size, _SAMPLE), replace=False)
        samples.append(array.flat[picks].astype(array.dtype if like is None else like.dtype))
    return Unreached(node, what, kind, samples)


def _arrays(value: Any) -> list[Array]:
    return [np.asarray(part) for part in (value if isinstance(value, list) else [value])]


def _is_weight(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.size > 1 and is_float(array)


def _are_near(first: Array, second: Array) -> bool:
    if not (is_float(first) and is_float(second)):
        return np.array_equal(first, second)
    is_narrow = min(first.itemsize, second.itemsize) <= 2 and first.size > 1
    limit = 2.0**-5 if is_narrow else 2.0**-14
    if distance(first, second) > limit:
        return False
    first, second = (np.nan_to_num(array.astype(np.float64)) for array in (first, second))
    return np.allclose(first, second, _WORST * limit, _WORST * limit * np.abs(second).mean())
