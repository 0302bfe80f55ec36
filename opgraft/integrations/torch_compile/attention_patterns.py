"""Keeps Inductor from turning what only looks like attention into `scaled_dot_product_attention`.

Its patterns match the ops and ignore their axes, shapes, types and constants. So it gives wrong
numbers for a softmax over the queries, keys permuted another way, or an inverted mask.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from opgraft.hosts.fx.internals import Match, PatternMatcherPass, compile_lock, joint_graph

aten = torch.ops.aten


@contextlib.contextmanager
def checking_attention() -> Iterator[None]:
    """Inductor registers its patterns during a compile, so they are copied only when applied."""
    theirs = joint_graph.patterns

    def apply(graph: Graph) -> int:
        return checked_patterns(theirs.patterns).apply(graph)

    with compile_lock, mock.patch.object(theirs, "apply", apply):
        yield


def checked_patterns(keys: Iterable[Any]) -> PatternMatcherPass:
    """Those of Inductor's joint-graph patterns that end in one of these ops."""
    patterns = PatternMatcherPass()
    for key in keys:
        patterns[key].extend(
            dataclasses.replace(entry, extra_check=partial(_check, entry.extra_check))
            for entry in joint_graph.patterns[key]
        )
    return patterns


def _check(theirs: Callable[[Match], bool], match: Match) -> bool:
    return ("query" not in match.kwargs or _is_attention(match)) and theirs(match)


def _is_attention(match: Match) -> bool:
    transposed: Any = min(n for n in match.nodes if n.target is aten.bmm.default).args[1]
    while transposed.target is not aten.permute.default:
        transposed = transposed.args[0]
    return _has_one_batch(match.nodes) and all(
        _is_as_in_attention(node, match, node is transposed) for node in match.nodes
    )


def _is_as_in_attention(node: Node, match: Match, transposes_keys: bool) -> bool:
    result, query = node.meta["val"], match.kwargs["query"].meta["val"]
    args, last = list[Any](node.args), result.ndim - 1
    match node.target:
        case aten.permute.default:
            order = [*range(last - 1), last, last - 1] if transposes_keys else [0, 2, 1, 3]
            return [axis % result.ndim for axis in args[1]] == order
        case aten.amax.default | aten.sum.dim_IntList:
            return args[1] in ([-1], [last])
        case aten.any.dim:
            return args[1] in (-1, last)
        case aten.view.default if result.dtype == torch.bool:
            return _same(result.shape[:-1], (query.shape[0], 1, 1))
        case aten.view.default | aten.expand.default if result.dtype != torch.bool:
            return _same(result.shape[-2:], args[0].meta["val"].shape[-2:])
        case aten.eq.Scalar:
            # It would test `mask == 1` instead of `mask != 0`.
            is_mask = args[0].meta["val"].dtype == torch.bool
            return bool(args[1] == (0 if is_mask else -math.inf))
        case aten.where.self:
            # A safe softmax writes 0. Any finite score would show in a row that is all masked.
            is_safe = args[0] in match.nodes and args[0].target is aten.logical_not.default
            fill = 0 if is_safe else -math.inf
            return any(n.target is aten.full.default and n.args[1] == fill for n in args[1:])
        case aten.div.Tensor if getattr(args[1], "target", None) is not aten.sum.dim_IntList:
            return _keeps_scale(args[1], match)
        case aten.add.Tensor:
            masks = (n for n in args if n not in match.nodes)
            return not node.kwargs and all(_keeps_mask(mask, query.dtype) for mask in masks)
        case torch.ops.prims.convert_element_type.default:
            return result.dtype in (query.dtype, torch.float32)
    return True


def _keeps_mask(mask: Any, dtype: torch.dtype) -> bool:
    """It is cast to the queries' type, and needs an axis for them."""
    value = mask.meta["val"] if isinstance(mask, Node) else mask
    is_numbers = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_numbers and value.ndim > 1 and torch.promote_types(value.dtype, dtype) == dtype


def _keeps_scale(divisor: Any, match: Match) -> bool:
    """In torch 2.11, some patterns put the root of the width in its place."""
    is_full = divisor in match.nodes and divisor.target is aten.full.default
    if not isinstance(number := divisor.args[1] if is_full else divisor, int | float):
        return False
    if number in match.kwargs.values():
        return True
    width = match.kwargs["value" if is_full else "query"].meta["val"].shape[-1]
    return isinstance(width, int) and math.isclose(number, math.sqrt(width))


def _has_one_batch(nodes: Iterable[Node]) -> bool:
    """Whether each matmul's batch is flattened from, and split into, the same leading axes."""
    views = (node for node in nodes if node.target is aten.view.default)
    sides = (side.meta["val"] for view in views for side in (view.all_input_nodes[0], view))
    batches = [side.shape[:-2] for side in sides if side.ndim > 3 and side.dtype != torch.bool]
    return all(_same(batch, batches[0]) for batch in batches)


def _same(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return statically_known_true(sym_eq(tuple(one), tuple(other)))
