"""Exports a module as a graph that both our matchers and torch-mlir can read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape

from opgraft.common.extras import require
from opgraft.hosts.fx.parts import parts_of
from opgraft.hosts.fx.programs import functional

_AS_INDUCTOR_DOES = ("clamp", "gelu", "hardsigmoid", "hardswish", "hardtanh", "silu")
"""Our matchers know these by Inductor's spelling. torch-mlir cannot lower all its other rules."""
_WHOLE = ("addmm", "bmm", "clamp_max", "clamp_min", "mm")


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def exported(
    model: Callable[..., Any], inputs: Sequence[Any], kwargs: dict[str, Any], dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    table = torch.export.default_decompositions()
    table.update(require("torch_mlir.extras.fx_decomp_util").get_decomposition_table())
    inductors = select_decomp_table()
    table.update({op: inductors[op] for op in inductors if _name(op) in _AS_INDUCTOR_DOES})
    for op in [op for op in table.keys() if _name(op) in _WHOLE]:  # noqa: SIM118 (not a dict)
        table.pop(op)
    with torch.no_grad():
        program = torch.export.export(module, tuple(inputs), kwargs, dynamic_shapes=dynamic_shapes)
        # Decomposed, attention has other strides. Only a write can tell a view from a copy.
        nodes = (node for part in parts_of(program.graph_module) for node in part.graph.nodes)
        if not any(_writes(node.target) for node in nodes):
            view_to_reshape(program.graph_module)
    program = functional(program, table)
    # torch-mlir lowers only a sorted top-k, and any order serves for an unsorted one.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.topk.default):
        node.args, node.kwargs = (
            node.args[:4],
            {k: v for k, v in node.kwargs.items() if k != "sorted"},
        )
    return program


def _writes(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def _name(op: Any) -> str:
    return str(op.__name__).partition(".")[0]
