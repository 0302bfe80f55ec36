"""Rewrites the many spellings of one computation into the one that patterns look for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.rewriter import Rewriter

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.module import ops_of
from opgraft.ir.op import Op, add_host_ids, host_ids
from opgraft.passes import arithmetic, views

Rule = Callable[[Any, CoreBuilder], SSAValue | None]
"""Returns a simpler value that equals the op's result. It builds nothing if it returns None."""

_RULES: dict[type[Operation], tuple[Rule, ...]] = {
    core.Cast: (views.no_op, arithmetic.cast_of_widened),
    core.Broadcast: (views.no_op, views.broadcast_of_nothing),
    core.Slice: (views.whole_slice,),
    core.Scatter: (views.whole_scatter,),
    core.Reshape: (views.no_op, views.reshape_of_reshape, views.unflattened_matmul),
    core.Transpose: (
        views.transpose_of_transpose,
        views.transpose_of_unit_axes,
        views.transpose_of_unsqueezed,
    ),
    core.Matmul: (views.matmul_by_repeated_matrix,),
    core.Mul: (arithmetic.times_itself, arithmetic.times_one, arithmetic.scaled_sum),
    core.Div: (arithmetic.over_root, arithmetic.divided_sum),
    core.Pow: (arithmetic.known_power,),
}

_ONE_PER_SITE = (core.Matmul, core.Conv, core.Rsqrt, core.Sqrt, core.Pow, core.Div)
"""Patterns start from these or from what they become. Merging two would hide a site."""


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    name = "canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _merge_duplicates(op)
        PatternRewriteWalker(GreedyRewritePatternApplier([_ApplyRules()])).rewrite_module(op)
        _merge_duplicates(op)


class _ApplyRules(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        for rule in _RULES.get(type(op), ()):
            if simpler := rule(op, CoreBuilder(rewriter.insert)):
                add_host_ids(simpler, host_ids(op.results[0]))
                rewriter.replace(op, [], [simpler])
                return


def _merge_duplicates(module: ModuleOp) -> None:
    """xDSL's own CSE would lose the host ids, or keep ops apart because of them."""
    seen: dict[object, Op[Any]] = {}
    for op in ops_of(module):
        if isinstance(op, core.Computation) and not isinstance(op, _ONE_PER_SITE):
            commutes = isinstance(op, core.Add | core.Mul)
            operands = frozenset(op.operands) if commutes else tuple(op.operands)
            first = seen.setdefault((op.name, op.attrs, op.type, operands), op)
            if first is not op:
                add_host_ids(first.result, host_ids(op.result))
                Rewriter.replace_op(op, [], [first.result])
