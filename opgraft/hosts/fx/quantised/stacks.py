"""Reads a stack of experts' matrices, dense or quantised, as a value [experts, in, out]."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.call import Call
from opgraft.hosts.fx.kinds import CASTS, COPIES, RESHAPES, Nodes, holds
from opgraft.hosts.fx.quantised import views
from opgraft.hosts.fx.quantised.bits import Unread
from opgraft.hosts.fx.quantised.nodes import sizes_of
from opgraft.hosts.fx.quantised.plain_ops import Interpreter
from opgraft.hosts.fx.quantised.products import codes_behind, stored_as
from opgraft.hosts.fx.quantised.schemes import scheme_of
from opgraft.hosts.fx.sizes import hints
from opgraft.hosts.fx.types import dtype_name, ir_type, shape_of
from opgraft.ir import core
from opgraft.ir.op import Remark
from opgraft.ir.quantisation import Read, changed
from opgraft.ir.types import FLOAT_DTYPES, TensorType

aten = torch.ops.aten

_FARTHEST = 160
_SAME_MATRICES = (*RESHAPES, *COPIES, aten.expand, aten.permute)
_WEIGHT = core.HostOpName("weight")
_MIXING = (aten.flip, torch.ops.prims.rev, aten.repeat)
"""They might move elements from one id's matrix into another's."""


class Stacks:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes

    def whole(self, call: Call, node: Node) -> SSAValue:
        """For a node that is [experts, in, out] itself."""
        return self._quantised(call, node, False, {}) or call.tensor(node)

    def chosen(self, call: Call, node: Node, out_in: bool) -> tuple[SSAValue, Node] | None:
        """The stack and the ids, if the node holds the matrix that each id names."""
        nodes, build, inner, is_turned = self._nodes, call.build, node, out_in
        while (kind := nodes.kind(inner)) in _SAME_MATRICES:
            source = inner.all_input_nodes[0]
            if kind is aten.permute and [*nodes.arguments(inner, kind)[1]] == [0, 2, 1]:
                is_turned = not is_turned
            elif kind is aten.permute or ir_type(source) != ir_type(inner):
                break
            inner = source
        widens = kind in CASTS and holds(inner, ["fp32"])
        table, ids = nodes.lookup(inner.args[0] if widens else inner)
        if holds(table, FLOAT_DTYPES) and len(shape_of(table)) == 3 == len(shape_of(inner)):
            if not isinstance(shape_of(table)[0], int):
                return None
            if stack := self._quantised(call, table, is_turned, {}):
                return stack, ids
            return build.transpose(call.value(table), (0, 2, 1) if is_turned else (0, 1, 2)), ids
        if not (found := self._after_lookups(node)):
            return None
        lookups, between, ids = found
        experts, stack = int(shape_of(next(iter(lookups.values())))[0]), None
        if self._keep_ids_apart([own for own in between if own not in lookups], between, node):
            with _as_if_all(between, experts):
                stack = self._quantised(call, node, out_in, lookups, between)
        is_stack = any(t.op != "call_function" and len(shape_of(t)) > 2 for t in lookups.values())
        if not stack and is_stack:  # The pass then says why it is left.
            type_ = TensorType.of(
                (experts, *shape_of(node)[1:][:: -1 if out_in else 1]), call.result.dtype
            )
            stack = build.add_op(core.Opaque.of([call.value(node)], [type_], _WEIGHT))
        return (stack, ids) if stack else None

    def _after_lookups(self, node: Node) -> tuple[dict[Node, Node], list[Node], Node] | None:
        """For codes and scales that are indexed first, and dequantised then.

        Gives the table of each lookup, all nodes from those on, and the ids.
        """
        nodes, first = self._nodes, shape_of(node)[:1]
        lookups, picked, follows = dict[Node, Node](), set[Node](), dict[Node, bool]()

        def visit(own: Node) -> bool:
            if own not in follows:
                follows[own], (table, ids) = False, nodes.lookup(own)
                if table is not None and shape_of(ids) == first and table.meta["val"].ndim:
                    lookups[own], follows[own] = table, True
                    picked.add(ids)
                elif (
                    nodes.kind(own) not in (None, aten.mm, aten.bmm, aten.addmm)
                    and len(follows) < _FARTHEST
                ):
                    is_call = own.op == "call_function"
                    follows[own] = any([*map(visit, own.all_input_nodes if is_call else ())])
            return follows[own]

        counts = {shape_of(table)[0] for table in lookups.values()} if visit(node) else set()
        between = [own for own, does in follows.items() if does]
        if len(picked) != 1 or [*map(type, counts)] != [int]:
            return None
        return lookups, between, picked.pop()

    def _keep_ids_apart(self, steps: Sequence[Node], between: Sequence[Node], last: Node) -> bool:
        """Whether each step works on one id's matrix at a time, and on all alike."""
        for own in steps:
            kind, likes = self._nodes.kind(own), internals.tree_leaves(own.meta["val"])
            if kind in _MIXING or (kind is aten.permute and self._nodes.arguments(own, kind)[1][0]):
                return False
            others = (n.meta.get("val") for n in own.all_input_nodes if n not in between)
            is_shared = kind is aten.index or all(_is_shared(n, likes[0].ndim) for n in others)
            firsts = {hints(like.shape[:1]) for like in (*likes, last.meta["val"])}
            if len(firsts) > 1 or not is_shared:
                return False
        return True

    def _quantised(
        self,
        call: Call,
        node: Node,
        out_in: bool,
        lookups: Mapping[Node, Node],
        between: Sequence[Node] = (),
    ) -> SSAValue | None:
        """None if it is dense."""
        shape, build = hints(node.meta["val"].shape), call.build
        if None in shape or not (stored := codes_behind(node, math.prod(shape))):
            return None
        order, dtype = (0, 1, 2) if out_in else (0, 2, 1), dtype_name(node.meta["val"].dtype)
        experts, outputs, inputs = sizes = [shape[axis] for axis in order]
        interpreter = Interpreter(math.prod(shape), self._nodes.hidden)

        def flattened(read: Read) -> Read:
            return views.reshaped(views.permuted(read, order), sizes, (experts * outputs, inputs))

        try:
            with internals.unset_fake_temporarily():
                for lookup, table in lookups.items():
                    interpreter.take_for(lookup, table)
                formula = changed(interpreter.term(node, sizes_of(node)), flattened)
            scheme, parts = scheme_of(formula, (experts * outputs, inputs), interpreter)
            if any(part in between for part in parts):
                raise Unread("its scales are computed after they are indexed")
        except Unread as cause:
            type_ = TensorType.of((experts, inputs, outputs), dtype)
            unread = core.Opaque.of([call.value(stored)], [type_], _WEIGHT)
            unread.remarks = (
                Remark("routed_experts", f"{stored_as(stored)}, and {cause}", call.node.name),
            )
            return build.add_op(unread)
        dense = build.dequantize(scheme, [*map(call.value, parts)], dtype)
        return build.transpose(build.reshape(dense, sizes), (0, 2, 1))


def _is_shared(like: Any, rank: int) -> bool:
    """Whether it is the same for each id, as an operand of an op with a result of that rank."""
    return not torch.is_tensor(like) or like.ndim < rank or hints(like.shape[:1]) == (1,)


@contextlib.contextmanager
def _as_if_all(nodes: Sequence[Node], experts: int) -> Iterator[None]:
    """For the time being they have the sizes that they would if the ids named each expert once."""
    traced = {node: node.meta["val"] for node in nodes}

    def resized(like: torch.Tensor) -> torch.Tensor:
        return like.new_empty((experts, *like.shape[1:]))

    try:
        for node, like in traced.items():
            node.meta["val"] = internals.tree_map_only(torch.Tensor, resized, like)
        yield
    finally:
        for node, like in traced.items():
            node.meta["val"] = like
