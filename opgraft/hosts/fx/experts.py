"""Reads each way of running chosen experts as `core.indexed_matmul`, with rows in the ids' order.

A graph copies each chosen matrix and takes a `bmm`, or sorts the rows by expert for a grouped
matmul, or runs every expert and weighs those that were not chosen by zero.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from opgraft.hosts.fx import routing
from opgraft.hosts.fx.attention import number_of
from opgraft.hosts.fx.call import Call, NotCore, by_name
from opgraft.hosts.fx.kinds import CASTS, COPIES, RESHAPES, Nodes, holds, is_last
from opgraft.hosts.fx.quantised.stacks import Stacks
from opgraft.hosts.fx.readers import READERS
from opgraft.hosts.fx.routing import ids_in
from opgraft.hosts.fx.sizes import generic_shape
from opgraft.hosts.fx.types import ir_type, shape_of
from opgraft.ir import core
from opgraft.ir.op import Op, Remark
from opgraft.ir.types import FLOAT_DTYPES, Shape, TensorType, type_of, without_unit_dims

aten = torch.ops.aten

_GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
_SPLITS = (aten.split, aten.split_with_sizes)
_ZERO = core.Indexing("zero")
_DEEPEST = 64
_EAGER_LOOP = (
    "its experts run in a Python loop over `nonzero()`, which breaks the graph. In transformers, "
    'pass experts_implementation="grouped_mm", or call set_experts_implementation("grouped_mm")'
)


class _Unfit(NotCore):
    """The message says why, to the user."""


class Experts:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes, self._stacks = nodes, Stacks(nodes)

    def read(self, call: Call, remark: Callable[[Node, Remark], None]) -> Op[Any] | None:
        """None if it is no such op. `remark` may be told why a block that it ends is not read."""
        if not self._unsorts(call.node) and (op := routing.read(call, self._nodes)):
            return op
        if call.result.dtype not in FLOAT_DTYPES:
            return None
        if call.node.target in (aten.bmm.default, aten.mm.default):
            return self._batched(call)
        if not (rows := self._rows_for(call)):
            return None
        try:
            return call.make(core.Reshape, rows.whole())
        except NotCore as cause:
            if rows.product and isinstance(cause, _Unfit):
                remark(rows.product, Remark("routed_experts", str(cause), rows.product.name))
            return None

    def remarks(self, node: Node) -> tuple[Remark, ...] | None:
        """For a node that stays opaque."""
        if self._starts_a_loop(node):
            return (Remark("routed_experts", _EAGER_LOOP, node.name),)
        if _is_grouped(node) and not _feeds_a_product(node):
            why = "its rows are not sorted by expert and put back in a way that opgraft reads"
            return (Remark("routed_experts", why, node.name),)
        return None

    def _starts_a_loop(self, node: Node) -> bool:
        """`one_hot(ids).permute(2, 1, 0).sum((1, 2)) > 0`, which goes on to `nonzero`."""
        nodes = self._nodes
        if nodes.kind(node) is not aten.gt or nodes.kind(total := node.args[0]) is not aten.sum:
            return False
        hot = nodes.arguments(total, aten.sum)[0]
        hot = nodes.unshaped(hot.args[0] if nodes.kind(hot) is aten.permute else hot, casts=True)
        is_one_hot = nodes.kind(hot) is aten.eq and nodes.counts_up(hot.args[1])
        leaves = any(user.op == "output" or nodes.kind(user) is aten.nonzero for user in node.users)
        return is_one_hot and len(shape_of(hot)) == 3 and leaves

    def _batched(self, call: Call) -> Op[Any] | None:
        """`bmm(stack[ids], rows[..., None])`, or `bmm(rows[:, None], stack[ids])`."""
        for place in (0, 1):
            matrices, rows = call.argument(place), call.argument(1 - place)
            if len(sides := shape_of(matrices)) == 2:  # On a GPU, Inductor squeezes a batch of one.
                matrices = matrices.args[0] if self._nodes.kind(matrices) in RESHAPES else matrices
            if shape_of(rows)[-1 - place] != 1 or shape_of(matrices)[1:] != sides[-2:]:
                continue
            if found := self._stacks.chosen(call, matrices, out_in=not place):
                stack, given = found
                ids, outside = self._nodes.unclamped(given, type_of(stack).shape[0])
                sizes = shape_of(matrices)[0], type_of(stack).shape[1]
                flat = call.build.reshape(call.promoted(rows), sizes)
                operands = flat, stack, ids_in(call, ids, given)
                product = call.build.computed(
                    core.IndexedMatmul, *operands, attrs=core.Indexing(outside)
                )
                return call.make(core.Reshape, product)
        return None

    def _unsorts(self, node: Node) -> tuple[Node, Node] | None:
        """The sorted rows and the `sort`, if it puts them back."""
        nodes, (rows, inverse) = self._nodes, self._nodes.lookup(node)
        put = nodes.arguments(node if rows is None else inverse, aten.index_put)
        if (
            not put
            or len(put[1]) != 1
            or put[3]
            or not (sort := nodes.item(put[1][0], aten.sort, 1))
        ):
            return None
        order, rows = shape_of(put[1][0]), put[2] if rows is None else rows
        is_whole = len(order) == 1 and shape_of(put[0]) == shape_of(put[2])
        if not is_whole or shape_of(put[0])[:1] != order or shape_of(rows)[:1] != order:
            return None
        return (rows, sort) if rows is put[2] or nodes.counts_up(put[2]) else None

    def _rows_for(self, call: Call) -> _Rows | None:
        nodes = self._nodes
        if unsorted := self._unsorts(call.node):
            return _Sorted(call, nodes, self._stacks, *unsorted)
        if call.node.target is not aten.sum.dim_IntList:
            return None
        rows, axes = call.argument(0), call.argument(1)
        is_over_first = (
            holds(rows, FLOAT_DTYPES) and len(shape_of(rows)) == 3 and axes in ([0], [-3])
        )
        scatter = _scatter_behind(rows, nodes) if is_over_first else None
        return _Everyone(call, nodes, self._stacks, rows, scatter) if scatter else None


class _Rows:
    """Reads anew the nodes before `last`, each of which has a row for each id."""

    def __init__(self, call: Call, nodes: Nodes, stacks: Stacks, last: Node) -> None:
        self.call, self.build, self.nodes, self.stacks = call, call.build, nodes, stacks
        self.last, self.values, self.depth = last, dict[Node, SSAValue](), 0
        self.product: Node | None = None
        """The last matmul, where the block is reported."""

    def whole(self) -> SSAValue:
        raise NotImplementedError

    def special(self, node: Node) -> SSAValue | None:
        raise NotImplementedError

    def shape(self, node: Node) -> Shape:
        """That of its new value. Raises `NotCore` unless it has the rows in front."""
        raise NotImplementedError

    def rows(self, node: Node) -> SSAValue:
        if not shape_of(node):  # With dynamic shapes, a Python float is such a tensor.
            return self.call.value(node)
        if node not in self.values:
            if self.depth > _DEEPEST or not holds(node, FLOAT_DTYPES):
                raise NotCore
            self.depth += 1
            self.values[node] = self.special(node) or self._row_by_row(node)
            self.depth -= 1
        return self.values[node]

    def _row_by_row(self, node: Node) -> SSAValue:
        kind, rank = self.nodes.kind(node), len(shape_of(node))
        cut = node.args[0] if kind is operator.getitem else node
        if found := self.nodes.arguments(cut, aten.slice, *_SPLITS):
            axis = found[1 if kind is aten.slice else 2]
            fits = is_last(axis, node) and len(self.shape(node)) == rank > 1
        else:
            tags = getattr(node.target, "tags", ()) if kind else ()
            alike = all(
                len(shape_of(n)) in (0, rank)
                for n in node.all_input_nodes
                if holds(n, FLOAT_DTYPES)
            )
            fits = kind in (*RESHAPES, *COPIES, *CASTS) or (torch.Tag.pointwise in tags and alike)
        if not fits or kind not in READERS or kind is aten.where:
            name = getattr(kind, "__name__", "an unknown op")
            raise _Unfit(f"its rows go through {name}, which the kernels do not have")
        type_ = ir_type(node)
        assert isinstance(type_, TensorType)
        call = Call(self.build, self.rows, node, TensorType.of(self.shape(node), type_.dtype))
        return self.build.add_op(READERS[kind](call))

    def require_private(self, shared: Callable[[Node], bool]) -> None:
        """Or torch would run the experts as well."""
        inside = {*self.values, self.call.node}
        inside |= {node.args[0] for node in self.values if node.target is operator.getitem}  # type: ignore[misc]
        for node in inside - {self.call.node}:
            readers = (user for user in node.users if user.target is not aten.sym_size.int)
            if not shared(node) and not inside.issuperset(readers):
                raise _Unfit("something else reads what its experts compute on the way")


class _Sorted(_Rows):
    """A grouped matmul leaves the rows of ids past the last expert unwritten. Here they are 0."""

    def __init__(self, call: Call, nodes: Nodes, stacks: Stacks, last: Node, sort: Node) -> None:
        super().__init__(call, nodes, stacks, last)
        self.sort, self.ids = sort, nodes.arguments(sort, aten.sort)[0]
        self.masks: dict[Node, tuple[Any, bool]] = {}
        """Each with its least id, and whether a matmul follows it."""
        self.counts, self.products = set[Any](), 0

    def whole(self) -> SSAValue:
        value, sort = self.rows(self.last), self.sort
        if by_name(sort.target, sort.args, sort.kwargs)["descending"] or not self.product:
            raise NotCore
        if any({least} != self.counts for least, _ in self.masks.values()):
            raise _Unfit("it masks the rows of some of its experts")
        for node, (_, is_early) in self.masks.items():
            if not is_early and not _is_zero(self.values[node], _skips_outside):
                raise _Unfit("an id past its last expert adds something other than 0")
        self.require_private(lambda node: self.nodes.lookup(node)[0] is not None)
        return value

    def shape(self, node: Node) -> Shape:
        if shape_of(node)[:1] != shape_of(self.ids):
            raise _Unfit("its sorted rows are reshaped before they are put back")
        return shape_of(node)

    def special(self, node: Node) -> SSAValue | None:
        nodes, (table, picks) = self.nodes, self.nodes.lookup(node)
        if table is not None:
            return self._looked_up(node, table, picks)
        if nodes.kind(node) and _is_grouped(node):
            return self._product(node)
        if nodes.kind(node) is aten.add and not node.kwargs and len(node.args) == 2:
            for product, bias in (node.args, node.args[::-1]):
                table, picks = nodes.lookup(bias)
                if table is not None and _is_grouped(product) and self._are_ids(picks, table):
                    operands = self.call.promoted(table), self._ids()
                    biases = self.build.computed(core.Take, *operands, attrs=_ZERO)
                    if type_of(biases) == ir_type(node) == ir_type(product):  # type: ignore[arg-type]
                        return self.build.add(self.rows(product), biases)  # type: ignore[arg-type]
        if (found := nodes.arguments(node, aten.where)) and number_of(found[1]) == 0:
            test = nodes.arguments(nodes.unshaped(found[0]), aten.ge)
            by_row = shape_of(found[0]) == (*shape_of(self.ids), 1) and len(self.shape(node)) == 2
            if test and self._are_ids(test[0]) and by_row and ir_type(found[2]) == ir_type(node):
                self.masks[node] = test[1], self.products > 0
                return self.rows(found[2])
        return None

    def _looked_up(self, node: Node, table: Node, picks: Node) -> SSAValue | None:
        nodes, build, pairs = self.nodes, self.build, generic_shape(self.ids)[0]
        if nodes.item(picks, aten.sort, 1) is self.sort and shape_of(table) == shape_of(node):
            return self.call.tensor(table)
        order, count, *mode = nodes.arguments(picks, aten.div, aten.floor_divide) or [None, None]
        floors = mode == ["floor"] or nodes.kind(picks) is aten.floor_divide
        if not floors or nodes.item(order, aten.sort, 1) is not self.sort:
            return None
        if type(count) is not int:
            raise _Unfit("its top k is dynamic. Write it as a number")
        if len(shape_of(table)) != 2 or generic_shape(table)[0] * count != pairs:
            return None
        tokens, width = shape_of(table)
        rows = build.reshape(self.call.tensor(table), (tokens, 1, width))
        return build.reshape(build.broadcast(rows, (tokens, count, width)), self.shape(node))

    def _ids(self) -> SSAValue:
        return ids_in(self.call, self.nodes.unshaped(self.ids), self.ids)

    def _are_ids(self, node: Any, table: Node | None = None) -> bool:
        """Sorted. Those for a `table` may have been held to its last row."""
        nodes = self.nodes
        if table and (found := nodes.arguments(node, aten.clamp_max, aten.clamp)):
            bounds, last = [None, *found[1:]][-2:], int(shape_of(table)[0]) - 1
            node = found[0] if bounds in ([None, last], [0, last]) else None
        source, order = nodes.lookup(node)
        is_indexed = source is self.ids and nodes.item(order, aten.sort, 1) is self.sort
        return is_indexed or nodes.item(node, aten.sort, 0) is self.sort

    def _product(self, node: Node) -> SSAValue:
        nodes, self.product = self.nodes, self.product or node
        rows, stack, ends, *others = nodes.arguments(node, nodes.kind(node))
        experts = shape_of(stack)[0]
        counts, axis, _ = nodes.arguments(ends, aten.cumsum) or [None] * 3
        ids, *bins = nodes.arguments(counts, aten.histc) or [None]
        if nodes.kind(ids) in CASTS and holds(ids, ("fp32", "fp64", "int32", "int64")):
            ids = ids.args[0]
        is_counted = isinstance(experts, int) and experts > 1 and bins == [experts, 0, experts - 1]
        is_counted = is_counted and (ids is self.ids or self._are_ids(ids)) and axis in (0, -1)
        if not is_counted or any(others) or len(shape_of(stack)) != 3 or len(shape_of(rows)) != 2:
            raise _Unfit("its groups do not end where a count of its sorted ids says")
        self.counts.add(experts)
        self.products += 1
        operands = self.rows(rows), self.stacks.whole(self.call, stack), self._ids()
        self.products -= 1
        return self.build.computed(core.IndexedMatmul, *operands, attrs=_ZERO)


class _Everyone(_Rows):
    """Nodes are [experts, tokens, channels], and their values [tokens, top k, channels]."""

    def __init__(self, call: Call, nodes: Nodes, stacks: Stacks, last: Node, scatter: Node) -> None:
        super().__init__(call, nodes, stacks, last)
        self.scatter, self.ids = scatter, nodes.arguments(scatter, aten.scatter)[2]
        self.weights: list[SSAValue] = []

    def whole(self) -> SSAValue:
        is_top_k = self.nodes.item(self.ids, aten.topk, 1)  # So no id comes twice.
        if not is_top_k or shape_of(self.last)[:2] != shape_of(self.scatter)[::-1]:
            raise NotCore
        value = self.rows(self.last)
        if not self.product or not _is_zero(value, self.weights.__contains__):
            raise _Unfit("an expert that was not chosen adds something other than 0")
        self.require_private(lambda node: self.values.get(node) in self.weights)
        return self.build.reduce(core.Sum, self.build.cast(value, self.call.result.dtype), [1])

    def shape(self, node: Node) -> Shape:
        tokens, experts = generic_shape(self.scatter)
        if generic_shape(node)[:-1] not in ((experts, tokens), (experts * tokens,)):
            raise NotCore
        return (*shape_of(self.ids), shape_of(node)[-1])

    def special(self, node: Node) -> SSAValue | None:
        nodes, build, shape = self.nodes, self.build, self.shape(node)
        source, (tokens, _, width) = nodes.unshaped(node), shape
        ids = self.call.value(self.ids)
        if node.target is aten.bmm.default and nodes.kind(node):
            self.product = self.product or node
            rows, stack = nodes.arguments(node, aten.bmm)
            operands = self.rows(rows), self.stacks.whole(self.call, stack), ids
            return build.computed(core.IndexedMatmul, *operands)
        if found := nodes.arguments(node, aten.repeat, aten.expand):
            if shape_of(found[0]) == shape_of(node):
                return self.rows(found[0])
            if without_unit_dims(shape_of(found[0])) != without_unit_dims((tokens, width)):
                raise NotCore
            if shape_of(found[0])[-1] != width or shape_of(found[0])[-2:-1] not in ((), (tokens,)):
                raise NotCore
            return build.broadcast(
                build.reshape(self.call.tensor(found[0]), (tokens, 1, width)), shape
            )
        turned = nodes.arguments(source, aten.permute)
        scores = (
            turned[0] if turned and list(turned[1]) == [1, 0] else source if tokens == 1 else None
        )
        if width == 1 and scores is not None and self._is_zero_unless_chosen(scores):
            weights = build.computed(core.Gather, self.call.tensor(scores), ids)
            self.weights.append(build.reshape(weights, shape))
            return self.weights[-1]
        return None

    def _is_zero_unless_chosen(self, node: Node) -> bool:
        sigmoids = 0
        while (kind := self.nodes.kind(node)) in (*CASTS, aten.sigmoid):
            node, sigmoids = node.all_input_nodes[0], sigmoids + (kind is aten.sigmoid)
        rest = self.nodes.filled_with(self.scatter.args[0])
        return node is self.scatter and (sigmoids, rest) in ((0, 0), (1, -math.inf))


def _is_grouped(node: Any) -> bool:
    return getattr(getattr(node, "target", None), "name", str)() in _GROUPED


def _feeds_a_product(node: Node) -> bool:
    """Only the last matmul of a block stands for it."""
    level = {node}
    for _ in range(_DEEPEST // 4):
        level = {
            user for own in level for user in own.users if user.target is not aten.sum.dim_IntList
        }
        if any(map(_is_grouped, level)):
            return True
    return False


def _scatter_behind(node: Node, nodes: Nodes) -> Node | None:
    """One along the last axis of a matrix, on a path of elementwise ops, views and batched rows."""
    pending, seen = [node], {node}
    while pending and len(seen) < _DEEPEST:
        kind = nodes.kind(node := pending.pop())
        if kind is aten.scatter:
            fits = len(shape_of(node)) == 2 and is_last(nodes.arguments(node, kind)[1], node)
            return node if fits and node.target is aten.scatter.src else None
        if kind in (*READERS, *_SPLITS) and kind not in (aten.mm, aten.addmm, aten.sum, aten.mean):
            reads = node.all_input_nodes[: 1 if kind is aten.bmm else None]
            pending += (own for own in reads if own not in seen)
            seen.update(reads)
    return None


def _skips_outside(value: SSAValue) -> bool:
    return isinstance(op := value.owner, core.IndexedMatmul | core.Take) and op.attrs == _ZERO


def _is_zero(value: SSAValue, known: Callable[[SSAValue], bool]) -> bool:
    """Whether it is 0 in the rows where the `known` values are, given that all is finite."""
    if known(value):
        return True
    match op := value.owner:
        case core.Mul():
            return any(_is_zero(own, known) for own in op.operands)
        case core.Add():
            return all(_is_zero(own, known) for own in op.operands)
        case core.Cast() | core.Reshape() | core.Slice() | core.IndexedMatmul():
            return _is_zero(op.operands[0], known)
    return False
