"""Reads the `ScatterND` that torch's exporters write for `base[..., a:b:c] = update`."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.call import Call, NotCore, require
from opgraft.hosts.onnx.nodes import attribute, kind_of
from opgraft.ir import core
from opgraft.ir.types import type_of


def slice_assignment(call: Call) -> SSAValue:
    require(call.attribute("reduction", "none") == "none")
    build, base, indices = call.build, call.tensor(0), call.input(1)
    order = [*range(call.result.rank)]
    if (call.shapes.sizes_of(indices) or [])[1:] == [1]:
        axis, places, update = 0, call.shapes.integers(indices), call.tensor(2)
        # The exporter has moved the axis to the front. Moved back, the transposes cancel.
        if turn := _node(call.input(2), "Transpose"):
            order = [*attribute(turn, "perm", order[::-1])]
    else:
        (axis, places), update = _grid(call, indices), _unexpanded(call, call.input(2))
    shape = [*type_of(base).shape]
    if not places or not isinstance(size := shape[axis], int):
        raise NotCore
    part = range(places[0], places[-1] + 1, max(places[1] - places[0], 1) if places[1:] else 1)
    shape[axis] = len(part)
    require(places == [*part] and places[0] >= 0 and places[-1] < size)
    require(type_of(update).shape == (*shape,))
    operands = [build.transpose(value, np.argsort(order).tolist()) for value in (base, update)]
    bounds = core.Range(order[axis], part.start, part.stop, part.step)
    return build.transpose(build.computed(core.Scatter, *operands, attrs=bounds), order)


def _node(value: ir.Value | None, kind: str) -> Any:
    node = None if value is None else value.producer()
    return node if node is not None and kind_of(node) == kind else None


def _grid(call: Call, indices: ir.Value) -> tuple[int, list[int] | None]:
    """The older exporter gives each element's index on each axis. All but one count up in full."""
    joined, sizes = _node(indices, "Concat"), call.shapes.sizes_of(call.input(0)) or []
    require(joined and len(joined.inputs) == len(sizes) and attribute(joined, "axis") == -1)
    partial = []
    for axis, (column, size) in enumerate(zip(joined.inputs, sizes, strict=True)):
        stacked = _node(column, "Unsqueeze")
        require(stacked and call.shapes.integers(stacked.inputs[-1]) == [-1])
        require(spread := _node(stacked.inputs[0], "Expand"))
        line = spread.inputs[0]
        require((call.shapes.sizes_of(line) or [0, 0])[1:] == [1] * (len(sizes) - axis - 1))
        places, reshape = call.shapes.integers(line), _node(line, "Reshape")
        if steps := _node(reshape.inputs[0] if reshape else line, "Range"):
            bounds = [call.shapes.elements(bound) for bound in steps.inputs]
            if bounds == [[0], [size], [1]]:
                continue
        if not isinstance(size, int) or places != [*range(size)]:
            partial.append((axis, places))
    require(len(partial) == 1)
    return partial[0]


def _unexpanded(call: Call, update: ir.Value) -> SSAValue:
    """It is spread to the slice's shape, and reshaped to that of the indices: to its own, here."""
    reshape = _node(update, "Reshape")
    spread = _node(reshape.inputs[0], "Expand") if reshape else None
    source = spread.inputs[0] if spread else update
    call.float_type(source)
    return call.value(source)
