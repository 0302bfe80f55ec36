"""Merges fused ops with their neighbours, where the merged op would be scheduled."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from opgraft.ir.module import ops_of, restore_order
from opgraft.passes.fusion.attention import merge_head_norms, merge_rotation
from opgraft.passes.fusion.gated_mlp import merge_gate_and_up
from opgraft.passes.fusion.linear import merge_epilogue, merge_norm, merge_residual, merge_siblings
from opgraft.passes.fusion.merge import Veto
from opgraft.passes.fusion.rope import merge_rotations

_MERGES = (
    *(merge_rotation, merge_head_norms),
    *(merge_gate_and_up, merge_residual, merge_epilogue, merge_siblings, merge_norm),
)


def fuse(module: ModuleOp, veto: Veto) -> None:
    for merge in _MERGES:
        for op in ops_of(module):
            if op.parent:
                merge(op, veto)
    restore_order(module)
    merge_rotations(module, veto)
    restore_order(module)
