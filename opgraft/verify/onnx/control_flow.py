"""The ops that hold a graph, given a way to run a body."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

Attributes = Mapping[str, Any]
RunBody = Callable[[ir.Graph, Sequence[Any]], list[Any]]


def _if(attributes: Attributes, inputs: list[Any], run: RunBody) -> list[Any]:
    return run(attributes["then_branch" if inputs[0].item() else "else_branch"], [])


def _loop(attributes: Attributes, inputs: list[Any], run: RunBody) -> list[Any]:
    (trips, given, *carried), body = inputs, attributes["body"]
    going, steps = np.array(True) if given is None else given, list[list[Any]]()
    while (trips is None or len(steps) < trips.item()) and (given is None or going.item()):
        going, *results = run(body, [np.array(len(steps), np.int64), going, *carried])
        carried, scanned = results[: len(carried)], results[len(carried) :]
        steps.append(scanned)
        if trips is None and not going.item():
            break
    return [*carried, *_stacked(steps, body.outputs[1 + len(carried) :], {})]


def _scan(attributes: Attributes, inputs: list[Any], run: RunBody) -> list[Any]:
    count, body = attributes["num_scan_inputs"], attributes["body"]
    carried, steps = inputs[:-count], list[list[Any]]()
    axes, directions = (
        attributes.get(f"scan_input_{name}", [0] * count) for name in ("axes", "directions")
    )
    sequences = [
        np.moveaxis(array, axis, 0)[:: -1 if backwards else 1]
        for array, axis, backwards in zip(inputs[-count:], axes, directions, strict=True)
    ]
    for elements in zip(*sequences, strict=True):
        results = run(body, [*carried, *(np.array(element) for element in elements)])
        carried, scanned = results[: len(carried)], results[len(carried) :]
        steps.append(scanned)
    return [*carried, *_stacked(steps, body.outputs[len(carried) :], attributes)]


def _sequence_map(attributes: Attributes, inputs: list[Any], run: RunBody) -> list[Any]:
    body, count = attributes["body"], len(inputs[0])
    columns = (given if isinstance(given, list) else [given] * count for given in inputs)
    steps = [run(body, arguments) for arguments in zip(*columns, strict=True)]
    return [[step[index] for step in steps] for index in range(len(body.outputs))]


def _stacked(steps: list[list[Any]], declared: Sequence[ir.Value], attrs: Attributes) -> list[Any]:
    axes, directions = (
        attrs.get(f"scan_output_{name}", [0] * len(declared)) for name in ("axes", "directions")
    )
    if not steps:
        shapes = ([d if isinstance(d, int) else 0 for d in v.shape or ()] for v in declared)
        dtypes = ((value.dtype or ir.DataType.FLOAT).numpy() for value in declared)
        return [np.zeros([0, *shape], dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    return [
        np.stack(parts[:: -1 if backwards else 1], axis)
        for parts, axis, backwards in zip(zip(*steps, strict=True), axes, directions, strict=True)
    ]


CONTROL_FLOW = {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}
