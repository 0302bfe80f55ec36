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
from opgraft.hosts.fx.types import dtype_name, shape_of
from opgraft.ir import core
from opgraft.ir.op import Remark
from opgraft.ir.quantisation import Read, changed
from opgraft.ir.types import FLOAT_DTYPES, TensorType

aten = torch.ops.aten

_FARTHEST = 160
_MIXING = (aten.flip, torch.ops.prims.rev, aten.repeat, aten.mm, aten.bmm, aten.addmm)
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
        while (kind := nodes.kind(inner)) in (
            *RESHAPES,
            *COPIES,
            aten.expand,
            aten.permute,
            *CASTS,
        ):
            source = inner.all_input_nodes[0]
            if kind is aten.permute and [*nodes.arguments(inner, kind)[1]] == [0, 2, 1]:
                is_turned = not is_turned
            elif (
                kind is aten.permute
                or shape_of(source) != shape_of(inner)
                or (kind in CASTS and not (holds(inner, ["fp32"]) and holds(source, FLOAT_DTYPES)))
            ):
                break
            inner = source
        table, ids = nodes.lookup(inner)
        if holds(table, FLOAT_DTYPES) and len(shape_of(table)) == 3 == len(shape_of(inner)):
            if not isinstance(shape_of(table)[0], int):
                return None
            if stack := self._quantised(call, table, is_turned, {}):
                return stack, ids
            return build.transpose(call.value(table), (0, 2, 1) if is_turned else (0, 1, 2)), ids
        if not (found := self._after_lookups(node)):
            return None
        lookups, between, ids = found
        with _as_if_all(between, int(shape_of(next(iter(lookups.values())))[0])):
            stack = self._quantised(call, node, out_in, lookups, between)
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
                elif nodes.kind(own) not in (None, *_MIXING) and len(follows) < _FARTHEST:
                    is_call = own.op == "call_function"
                    follows[own] = any([*map(visit, own.all_input_nodes if is_call else ())])
            return follows[own]

        counts = {shape_of(table)[0] for table in lookups.values()} if visit(node) else set()
        between = [own for own, does in follows.items() if does]
        if len(picked) != 1 or [*map(type, counts)] != [int]:
            return None
        for own in (own for own in between if own not in lookups):
            likes = internals.tree_leaves(own.meta["val"])
            keeps_ids = nodes.kind(own) is not aten.permute or own.args[1][0] == 0  # type: ignore[index]
            others = (n for n in own.all_input_nodes if not follows.get(n) and "val" in n.meta)
            is_shared = all(_is_shared(n.meta["val"], likes[0].ndim) for n in others)
            in_front = all(
                hints(like.shape[:1]) == hints(node.meta["val"].shape[:1]) for like in likes
            )
            if not (keeps_ids and in_front and (is_shared or nodes.kind(own) is aten.index)):
                return None
        return lookups, between, picked.pop()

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
            unread = core.Opaque.of([call.value(stored)], [type_], core.HostOpName("weight"))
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
