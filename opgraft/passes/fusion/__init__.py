"""Merges fused ops with their neighbours, where the merged op would be scheduled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from opgraft.ir.module import ops_of, restore_order
from opgraft.ir.op import Op
from opgraft.passes.draft import Veto
from opgraft.passes.fusion.attention import (
    merge_head_norms,
    merge_rotation,
    merge_rotations,
    merge_transposes,
)
from opgraft.passes.fusion.gated_mlp import merge_gate_and_up
from opgraft.passes.fusion.linear import merge_epilogue, merge_siblings
from opgraft.passes.fusion.norms import merge_norms, merge_residual, merge_steps

_MERGES = (
    merge_rotation,
    merge_head_norms,
    merge_transposes,
    merge_gate_and_up,
    merge_residual,
    merge_epilogue,
    merge_residual,
    merge_steps,
)


def fuse(module: ModuleOp, veto: Veto) -> None:
    for merge in _MERGES:
        _at_each_op(merge, module, veto)
    merge_siblings(ops_of(module), veto)
    restore_order(module)
    merge_norms(module, veto)
    restore_order(module)
    merge_rotations(module, veto)
    restore_order(module)


def _at_each_op(merge: Callable[[Op[Any], Veto], None], module: ModuleOp, veto: Veto) -> None:
    for op in ops_of(module):
        if op.parent:
            merge(op, veto)
