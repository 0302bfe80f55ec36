"""Tells what kind of work a graph is, and what its user could change for more speed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, get_args

from msgspec.structs import replace
from xdsl.dialects.builtin import ModuleOp

from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.pointwise_conv import PointwiseConv
from opgraft.ir.host import Facts
from opgraft.ir.module import ops_of
from opgraft.ir.types import TensorType, static_size, type_of
from opgraft.passes.decode_attention import GROWING_CACHE, MatchDecodeAttention
from opgraft.passes.scores import is_like_a_softmax
from opgraft.report.figures import Change, Graph, Phase, Work
from opgraft.targets.schema import GpuTarget, Target

Works = Mapping[FusedOp[Any], Work]
_FEW_TOKENS = 64
"""With more, arithmetic takes longer than launches and weights do."""


def phase_of(module: ModuleOp, works: Works, facts: Facts) -> tuple[Phase, int | None]:
    """And the token count, by the layers that do most of the arithmetic."""
    layers = {op: work for op, work in works.items() if work.weights} or works
    # Experts see the tokens of all rows as one axis, which does not tell a prompt from a batch.
    layers = {op: work for op, work in layers.items() if len(op.token_dims) > 1} or layers
    operations = Counter[tuple[Phase, int | None]]()
    for op, work in layers.items():
        operations[_phase(op, facts)] += work.operations
    phase, tokens = operations.most_common(1)[0][0] if operations else ("", None)
    # With its tokens first, a prompt in a batch of one looks like a step of many rows.
    is_unsure = phase == "decode" and tokens != 1 and not _has_cache(module)
    return "tokens" if is_unsure else phase, tokens


def _has_cache(module: ModuleOp) -> bool:
    """A prompt starts one, which shows only in the keys and values that it returns."""
    ops = ops_of(module)
    results = (value for op in ops if isinstance(op, core.Output) for value in op.operands)
    heads = (v for v in results if isinstance(v.type, TensorType) and v.type.rank == 4)
    patterns = {remark.pattern for op in ops for remark in op.remarks or ()}
    return (
        MatchDecodeAttention.pattern in patterns or sum(not is_like_a_softmax(v) for v in heads) > 1
    )


def _phase(op: FusedOp[Any], facts: Facts) -> tuple[Phase, int | None]:
    dims = op.token_dims
    if isinstance(op, PointwiseConv):
        return "images", facts.typical_size(dims[:1])
    tokens, in_a_row = facts.typical_size(dims), facts.typical_size(dims[-1:])
    if in_a_row == 1:
        return "decode", tokens
    return "prompt" if in_a_row and len(dims) == 2 else "tokens", tokens


def changes_for(
    module: ModuleOp, works: Works, phase: Phase, facts: Facts, target: Target
) -> tuple[Change, ...]:
    remarks = [remark for op in ops_of(module) for remark in op.remarks or ()]
    short = {
        op: w for op, w in works.items() if (facts.typical_size(op.token_dims) or 1) <= _FEW_TOKENS
    }
    wide = sum(work.weights for op, work in short.items() if _reads_fp32(op))
    in_torch = facts.framework == "torch"
    applies: dict[Change, bool] = {
        "accelerate": phase != "images" and _has_cache(module) and facts.is_from_transformers(),
        "cuda graphs": bool(short) and isinstance(target, GpuTarget) and not facts.cuda_graphs,
        "16-bit weights": 2 * wide > sum(work.weights for work in works.values()),
        "static cache": in_torch and any(remark.reason == GROWING_CACHE for remark in remarks),
    }
    return tuple(change for change in get_args(Change) if applies[change])


def _reads_fp32(op: FusedOp[Any]) -> bool:
    """Of its largest weight, as it will be stored."""
    roles = op.operand_roles(op.attrs)
    stored = {s.operand: s.dtype for s in op.schedule.storage} if op.schedule else {}
    weights = {n: type_of(value) for n, value in op.named_operands.items() if roles[n] == "weight"}
    name = max(weights, key=lambda name: static_size(weights[name].shape) or 0, default=None)
    return name is not None and stored.get(name, weights[name].dtype) == "fp32"


def as_decode_step(graph: Graph) -> Graph:
    """For a part of the step of `accelerate`, which has made the other changes."""
    changes = tuple(change for change in graph.changes if change == "16-bit weights")
    return replace(graph, phase="decode" if graph.phase else "", changes=changes)
