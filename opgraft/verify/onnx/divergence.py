"""Finds the first inner value that differs, on the way to a wrong output.

An optimiser may rename, merge and reuse values, so they are paired by name or else by content.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from opgraft.hosts.onnx.nodes import kind_of, locate
from opgraft.verify.compare import Array, Tolerance, compare, distance, is_float
from opgraft.verify.onnx.interpreter import Interpreter, RunValue
from opgraft.verify.onnx.submodels import reads_of, values_in
from opgraft.verify.regions import reaches

_SAMPLE = 1 << 14
_PREFIX = 256
_RELATED = 0.9
"""Unrelated values of one scale are further apart than 1."""


def first_divergence(
    original: Interpreter, other: Interpreter, wrong: Mapping[str, str], tolerance: Tolerance
) -> str | None:
    """`wrong` maps the wrong outputs of `other` to the original's."""
    runs = other, original, original.but(in_float64=True)
    ours, theirs, exact = map(_Samples, runs)

    def agree(name: str, match: str) -> bool:
        own = theirs.samples[match]
        with np.errstate(all="ignore"):
            sample = ours.samples[name].astype(own.dtype)
        return not compare("", sample, own, exact.samples.get(match, own), tolerance).fault

    matches = {name: theirs.match_for(name, ours) for name in ours.samples if name not in wrong}
    right = {name: match for name, match in matches.items() if match and agree(name, match)}
    suspects = reaches(wrong, ours.reads, right)
    unexplained = reaches(wrong.values(), theirs.reads, set(right.values()))
    for name in filter(suspects.__contains__, ours.reads):
        match = wrong.get(name) or theirs.match_for(name, ours, unexplained)
        if name in wrong and name not in ours.samples:
            return f"The first value that differs is the output {ours.describe(name)}."
        if not match or (name not in wrong and agree(name, match)):
            continue
        arrays = [_whole(run, n) for run, n in zip(runs, (name, match, match), strict=True)]
        if original.in_float64:  # An op with no kernel for it has given fp32.
            arrays = [a.astype(np.float64) if a.dtype == np.float32 else a for a in arrays]
        if arrays[0].size == arrays[1].size and name not in wrong:
            arrays[0] = arrays[0].reshape(arrays[1].shape)
        if fault := compare("", arrays[0], arrays[1], arrays[2], tolerance).fault:
            return (
                f"The first value that differs is {ours.describe(name)}. "
                f"Beside the original's {theirs.describe(match)}, {fault}"
            )
    return None


class _Samples:
    """Some elements of each value of the main graph: the same ones, for values of one size."""

    def __init__(self, interpreter: Interpreter) -> None:
        graph = interpreter.model.graph
        self.values = values_in([graph])
        self.reads = reads_of(self.values)
        self.samples: dict[str, Array] = {}
        self.sizes: dict[str, int] = {}
        self._by_size: dict[int, list[str]] = defaultdict(list)
        interpreter.but(on_value=self._take).outputs()

    def match_for(
        self, name: str, of: _Samples, among: Collection[str] | None = None
    ) -> str | None:
        """Our value that stands for one `of` the other model."""
        if name not in of.samples:
            return None
        if self.sizes.get(name) == of.sizes[name]:
            return name
        sample = of.samples[name]
        names = [n for n in self._by_size[of.sizes[name]] if among is None or n in among]
        if not names or not is_float(sample):
            return None
        prefixes = _prefixes(self.samples[n] for n in names)
        with np.errstate(all="ignore"):
            gaps = np.abs(prefixes - _prefixes([sample])).sum(-1)
        nearest = names[np.argsort(gaps, kind="stable")[0]]
        return nearest if distance(sample, self.samples[nearest]) < _RELATED else None

    def describe(self, name: str) -> str:
        node = self.values[name].producer()
        return f"{name!r}, from {kind_of(node)} at {locate(node, name)}"

    def _take(self, value: ir.Value, held: RunValue) -> None:
        name, array = str(value.name), held.array
        if self.values.get(name) is not value or not isinstance(array, np.ndarray):
            return
        if array.size and array.dtype.kind not in "OSU":
            count = min(array.size, _SAMPLE)
            picks = np.random.default_rng(0).choice(array.size, count, replace=False)
            self.samples[name], self.sizes[name] = array.flat[picks], array.size
            self._by_size[array.size] += [name] if is_float(array) else []


def _prefixes(samples: Iterable[Array]) -> Array:
    return np.nan_to_num(np.array([sample[:_PREFIX] for sample in samples], np.float64))


def _whole(interpreter: Interpreter, name: str) -> Array:
    graph = interpreter.model.graph
    values = values_in([graph])
    needed = reaches([name], reads_of(values), ())
    nodes = [node for node in graph if any(value.name in needed for value in node.outputs)]
    return np.asarray(
        interpreter.but().compute(nodes, interpreter.inputs(), [values[name]])[0].array
    )
