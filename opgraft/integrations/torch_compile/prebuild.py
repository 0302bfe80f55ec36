"""Builds a graph's kernels while it is compiled, when a failure can still leave it to Inductor."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, cast

import torch
from torch.fx import Node

from opgraft.hosts.fx.grafter import Graft
from opgraft.hosts.fx.sizes import hints
from opgraft.hosts.fx.types import TORCH_DTYPES, dtype_name
from opgraft.runtime.launch import bind
from opgraft.runtime.specs import Layout


class TracedCall(NamedTuple):
    pattern: str
    spec: str
    device: str
    operands: tuple[tuple[tuple[int, ...], tuple[int, ...], str], ...]
    """The shape, strides and type of each, in the call that was traced."""

    @property
    def layouts(self) -> list[Layout]:
        return [
            (torch.Size(shape), strides, TORCH_DTYPES[dtype], torch.device(self.device))
            for shape, strides, dtype in self.operands
        ]


def traced_calls(grafts: Sequence[Graft]) -> list[TracedCall]:
    """Each once. One with a size that depends on data is built when it runs."""
    calls: dict[TracedCall, None] = {}
    for graft in grafts:
        tensors = [node.meta["val"] for node in cast(list[Node], graft.call.args[0])]
        layouts = ((t.shape, t.stride(), dtype_name(t.dtype)) for t in tensors)
        operands = tuple((hints(shape), hints(strides), t) for shape, strides, t in layouts)
        if all(None not in (*shape, *strides) for shape, strides, _ in operands):
            spec, device = str(graft.call.args[1]), str(tensors[0].device)
            calls[TracedCall(graft.op.pattern(), spec, device, operands)] = None
    return list(calls)


def build_kernels(calls: Sequence[TracedCall]) -> None:
    # A C++ compiler is a process of its own. Triton's is not known to be safe in threads.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_build, [call for call in calls if call.device == "cpu"]))
    for call in calls:
        if call.device != "cpu":
            _build(call)


def _build(call: TracedCall) -> None:
    bind(call.pattern, call.spec, call.layouts)
