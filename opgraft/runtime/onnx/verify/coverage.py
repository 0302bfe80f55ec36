"""What the inputs never reached: a branch, one side of a clamp or a `Where`, a layer with no rows.

A fault there could not show. That does no harm only if the other model has the same part.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.equivalence.compare import Array, distance, is_float
from opgraft.hosts.onnx.nodes import all_graphs, describe, innermost_first, kind_of, subgraphs
from opgraft.hosts.onnx.shapes import Shapes
from opgraft.runtime.onnx.verify import digests
from opgraft.runtime.onnx.verify.folding import fingerprint
from opgraft.runtime.onnx.verify.interpreter import Held, Visit
from opgraft.runtime.onnx.verify.jumps import COMPARISONS

_SAMPLE = 4096
_MARGIN = 1 / 8
"""Of its input's spread. A bound that is passed by less hardly changes the result."""
_FIXED_CLAMPS = {"Relu": {"lower": 0}, "HardSwish": {"lower": -3, "upper": 3}}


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

    def is_dead(self, part: Unreached) -> bool:
        """Whether it is a branch that no input could reach."""
        is_branch = kind_of(part.node) == "If" and part.node.graph not in self._function_graphs
        return is_branch and self._shapes.integers(part.node.inputs[0]) is not None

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

    def __call__(self, visit: Visit) -> None:
        with np.errstate(all="ignore"):
            for name, unreached in self._parts_of(visit):
                key = visit.callers, visit.node, name
                if unreached is None or key not in self.parts:
                    self.parts[key] = unreached and unreached()

    def _parts_of(self, visit: Visit) -> Iterator[_Part]:
        node, kind, inputs = (*visit.callers, visit.node)[0], kind_of(visit.node), visit.inputs
        for name, body in visit.attributes.items():
            if isinstance(body, ir.Graph):
                unentered = functools.partial(self._body, visit, name)
                yield name, None if body in visit.entered else unentered
        data = [held.array for held in inputs if held.is_data]
        if list(subgraphs(visit.node)) or not data or not isinstance(data[0], np.ndarray):
            return
        constants = [h.array for h in inputs if not h.is_data and _is_weight(h.array)]
        if constants and is_float(data[0]):
            weights = functools.partial(_weights, node, constants)
            yield "rows", None if data[0].size else weights
        if not all(isinstance(a, np.ndarray) and a.size for a in (*data, visit.results[0])):
            return
        if kind == "Where" and inputs[0].is_data:
            for side, held in zip((True, False), inputs[1:], strict=True):
                what = f"the {str(side).lower()} side of"
                unused = functools.partial(_with_samples, node, what, "side", [held])
                yield what, None if (inputs[0].array == side).any() else unused
        elif kind in COMPARISONS and is_float(data[0]):
            gap = Held(np.abs(np.subtract(*(h.array for h in inputs), dtype=np.float64)), True)
            for side in (True, False):
                what = f"a {str(side).lower()} result of"
                never = functools.partial(_with_samples, node, what, "threshold", [gap], data[0])
                yield what, None if (visit.results[0] == side).any() else never
        elif is_float(data[0]) and len(data) == 1:
            yield from _clamped(node, data[0], _bounds(kind, inputs))

    def _body(self, visit: Visit, name: str) -> Unreached:
        read: list[Held] = []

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
        if twin := next(filter(part.is_like, others[part.kind]), None):
            others[part.kind].remove(twin)
        else:
            alone.append(part)
    own = ((first, "first", alone), (second, "second", [p for ps in others.values() for p in ps]))
    return [
        f"The inputs never reached {part} in the {which} model, and the other has no such part."
        for coverage, which, parts in own
        for part in parts
        if not coverage.is_dead(part)
    ]


def _bounds(kind: str, inputs: Sequence[Held]) -> Mapping[str, float]:
    if kind not in ("Clip", "Max", "Min"):
        return _FIXED_CLAMPS.get(kind, {})
    return {
        "lower" if kind == "Max" or (kind, index) == ("Clip", 1) else "upper": float(
            held.array.item()
        )
        for index, held in enumerate(inputs)
        if not held.is_data and held.array is not None and held.array.size == 1
    }


def _clamped(node: ir.Node, x: Array, bounds: Mapping[str, float]) -> Iterator[_Part]:
    values = x[np.isfinite(x)].astype(np.float64) if bounds else x
    if not bounds or not values.size:
        return
    spread = values.std()
    for side, bound in bounds.items():
        past = values.max() - bound if side == "upper" else bound - values.min()
        what, deviations = f"the {side} bound {bound:g} of", (bound - values.mean()) / spread
        part = functools.partial(Unreached, node, what, side, [np.array(bound)], deviations)
        yield side, None if past > _MARGIN * spread else part
    passes = (values > bounds.get("lower", -np.inf)) & (values < bounds.get("upper", np.inf))
    never = functools.partial(_with_samples, node, "the open range of", "range", [Held(x, True)])
    yield "range", None if passes.any() else never


def _weights(node: ir.Node, constants: list[Array]) -> Unreached:
    marks = Counter(fingerprint(ir.Tensor(array)) for array in constants)
    return Unreached(node, "the weights of", frozenset(marks.items()))


def _with_samples(
    node: ir.Node, what: str, kind: Hashable, values: Sequence[Held], like: Array | None = None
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
    return distance(first, second) <= (2.0**-5 if is_narrow else 2.0**-14)
