"""Imports a product with a quantised weight, or says why its format is not read."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any, cast

import torch
from torch.fx import Node, map_arg
from xdsl.ir import SSAValue

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.call import Call, NotCore, by_name
from opgraft.hosts.fx.kinds import CASTS, COPIES, RESHAPES, kind_of
from opgraft.hosts.fx.quantised import views
from opgraft.hosts.fx.quantised.bits import Unread
from opgraft.hosts.fx.quantised.groups import grouped_products
from opgraft.hosts.fx.quantised.named_ops import NAMED_OPS, Operands, stored_inputs
from opgraft.hosts.fx.quantised.plain_ops import Interpreter
from opgraft.hosts.fx.quantised.schemes import scheme_of
from opgraft.hosts.fx.readers import READERS
from opgraft.hosts.fx.sizes import hints
from opgraft.hosts.fx.types import dtype_name, shape_of
from opgraft.ir import core
from opgraft.ir.op import Op, Remark
from opgraft.ir.quantisation import Scheme, changed
from opgraft.ir.types import FLOAT_DTYPES, KERNEL_DTYPES, TensorType, type_of

aten = torch.ops.aten

_MATMULS = {aten.mm: 1, aten.bmm: 1, aten.addmm: 2, aten.baddbmm: 2}
"""Each with the place of its right operand."""
_ROUNDING = (
    *(*RESHAPES, *COPIES, *CASTS, aten.abs, aten.amax, aten.amin, aten.max, aten.div, aten.mul),
    *(aten.clamp_min, aten.clamp_max, aten.round, aten.where, aten.eq, aten.full, aten.reciprocal),
    aten.scalar_tensor,
)
"""What an activation is quantised with."""
_FARTHEST, _DEEPEST = 160, 24


class Products:
    """`hidden` are the nodes before a barrier, whose inputs may have changed since."""

    def __init__(self, hidden: Container[Node]) -> None:
        self._hidden = hidden
        self._first: dict[Node, Node] = {}
        self._by_call: dict[str, Node] = {}
        self._causes: dict[Node, str] = {}

    def read(self, call: Call) -> Op[Any] | None:
        """None if it is no such product."""
        node = call.node
        try:
            if _name(node) in NAMED_OPS:
                return self._named(call)
        except Unread as cause:
            self._causes[node] = str(cause)
            raise NotCore from None
        if node.target is aten.sum.dim_IntList:
            return self._grouped(call)
        return self._plain(call) if kind_of(node) in _MATMULS else None

    def remarks(self, node: Node) -> tuple[Remark, ...] | None:
        """For a node that stays opaque."""
        if not isinstance(node.target, internals.OpOverload) or node.target.is_view:
            return None
        result, name = node.meta.get("val"), _name(node).replace("::", ".")
        is_product = node.target.namespace not in ("aten", "prims") or "mm" in name
        if not (is_product and isinstance(result, torch.Tensor) and result.ndim):
            return None
        tensors = [n for n in node.all_input_nodes if _rank(n)]
        sizes = [hints([n.meta["val"].shape[-1], result.shape[-1]]) for n in tensors[:1]]
        counts = [math.prod(pair) for pair in sizes if None not in pair]
        codes = (
            found for n in tensors[1:] for count in counts if (found := codes_behind(n, count))
        )
        if not (stored := next(codes, None)) and node not in self._causes:
            return None
        what = stored_as(stored) if stored else "its weight is quantised"
        why = self._causes.get(node, "opgraft has no reader for it")
        return (Remark("linear", f"{what} for {name}, and {why}", node.name),)

    def _plain(self, call: Call) -> Op[Any] | None:
        place = _MATMULS[kind_of(call.node)]
        lhs, rhs = call.argument(place - 1), call.argument(place)
        matrix = rhs
        while _rank(matrix) > 2 and kind_of(matrix) in (*RESHAPES, aten.expand):
            if shape_of(matrix.args[0])[-2:] != shape_of(matrix)[-2:]:
                break
            matrix = matrix.args[0]
        shape = hints(matrix.meta["val"].shape)
        if None in shape or min(shape[-2:]) < 2 or call.result.dtype not in KERNEL_DTYPES:
            return None
        *batch, inputs, outputs = shape
        if math.prod(batch) != 1:  # einsum leaves an axis of size 1.
            return None
        if not (stored := codes_behind(matrix, inputs * outputs)):
            return None
        interpreter, given = Interpreter(inputs * outputs, self._hidden), call.value
        try:
            with internals.unset_fake_temporarily():
                turned = interpreter.term(matrix, shape)
            formula = changed(turned, lambda read: views.permuted(read, (-1, -2)))
            weight = _weight(
                call, scheme_of(formula, (outputs, inputs), interpreter), call.result.dtype
            )
        except Unread as cause:
            unread = core.Opaque.of(
                [given(matrix)], [given(matrix).type], core.HostOpName("weight")
            )
            unread.remarks = (
                Remark("linear", f"{stored_as(stored)}, and {cause}", call.node.name),
            )
            weight = call.build.add_op(unread)
        x = given(self._first_equal(lhs))
        values = {lhs: x, rhs: weight}
        own = Call(call.build, lambda node: values.get(node) or given(node), call.node, call.result)
        return READERS[kind_of(call.node)](own)

    def _grouped(self, call: Call) -> Op[Any] | None:
        build, result = call.build, call.result.dtype
        for product in grouped_products(call.node, self._hidden):
            (groups, _, outputs, size), sums = product.sizes, call.value(product.bmm)
            matrix, elements = (outputs, groups * size), outputs * groups * size
            stored = codes_behind(product.bmm.args[product.place], elements)
            if not stored or min(matrix) < 2 or result not in KERNEL_DTYPES:
                continue
            interpreter = Interpreter(elements, self._hidden)
            dtype = result if result == type_of(sums).dtype else "fp32"
            try:
                with internals.unset_fake_temporarily():
                    formula = product.weight(interpreter)
                weight = _weight(call, scheme_of(formula, matrix, interpreter), dtype)
            except Unread as cause:
                remark = Remark("linear", f"{stored_as(stored)}, and {cause}", product.bmm.name)
                cast(Op[Any], sums.owner).remarks = (remark,)
                continue
            source, axes = product.activation(self._hidden)
            x = build.transpose(call.value(source), axes) if axes else call.value(source)
            tokens = [*shape_of(product.scaled)]
            del tokens[product.axis], tokens[-1]
            y = build.matmul(build.cast(build.reshape(x, (*tokens, matrix[1])), dtype), weight)
            return call.make(core.Reshape, build.cast(y, result))
        return None

    def _named(self, call: Call) -> Op[Any]:
        node, build, dtype = call.node, call.build, call.result.dtype
        named = by_name(node.target, node.args, node.kwargs)
        x = next(iter(named.values()))
        if kind_of(x) is aten.constant_pad_nd and _pads_rows_with_zeros(x):
            x = x.args[0]
        inputs, outputs = shape_of(x)[-1], call.result.shape[-1]
        inputs = inputs if isinstance(inputs, int) else stored_inputs(named)
        if not (isinstance(inputs, int) and isinstance(outputs, int) and inputs and outputs):
            raise Unread("its shape is dynamic or empty")
        if dtype not in KERNEL_DTYPES or [*named.get("shapeB", [outputs, inputs])] != [
            outputs,
            inputs,
        ]:
            raise Unread(f"it computes in {dtype}, or is stored in another shape")
        interpreter = Interpreter(inputs * outputs, self._hidden)
        with internals.unset_fake_temporarily():
            product = NAMED_OPS[_name(node)](named, Operands(interpreter, (outputs, inputs)))
        read = scheme_of(product.weight, (outputs, inputs), interpreter, product.kernel)
        weight = _weight(call, read, dtype)
        rows = call.value(self._first_equal(x))
        if type_of(rows).dtype not in FLOAT_DTYPES:  # Any 16-bit type holds every fp8 value.
            rows = build.cast(rows, "fp16" if dtype == "fp16" else "bf16")
        rows = build.cast(rows, dtype)
        if product.token_scale:
            factor = call.tensor(self._first_equal(product.token_scale))
            rows = build.add_op(core.ScaleRows.of([rows, factor], [rows.type]))
        bias = [call.promoted(product.bias)] if product.bias else []
        return call.make(core.Matmul, rows, weight, *bias)

    def _first_equal(self, node: Node, depth: int = 0) -> Node:
        """Each layer quantises its activation anew, and layers merge only on one value."""
        if kind_of(node) not in _ROUNDING or depth > _DEEPEST or node in self._hidden:
            return node
        if node not in self._first or self._first[node] in self._hidden:
            given = map_arg((node.args, node.kwargs), lambda n: self._first_equal(n, depth + 1))
            key = f"{node.target} {given!r}"
            if key not in self._by_call or self._by_call[key] in self._hidden:
                self._by_call[key] = node
            self._first[node] = self._by_call[key]
        return self._first[node]


def _weight(call: Call, read: tuple[Scheme, list[Node]], dtype: str) -> SSAValue:
    scheme, parts = read
    dense = call.build.dequantize(scheme, [*map(call.value, parts)], dtype)
    return call.build.transpose(dense, (1, 0))


def _name(node: Node) -> str:
    return node.target.name() if isinstance(node.target, internals.OpOverload) else ""


def _rank(node: Node) -> int:
    value = node.meta.get("val")
    return value.ndim if isinstance(value, torch.Tensor) else 0


def _pads_rows_with_zeros(pad: Node) -> bool:
    _, sides, number = by_name(pad.target, pad.args, pad.kwargs).values()
    return (
        len(sides) == 2 and sides[0] == 0 == number and isinstance(sides[1], int) and sides[1] >= 0
    )


def stored_as(stored: Node) -> str:
    like = TensorType.of(shape_of(stored), dtype_name(stored.meta["val"].dtype))
    return f"its weight is quantised, stored as {like.text}"


def codes_behind(node: Node, elements: int) -> Node | None:
    """A stored tensor of integers or fp8 with a bit or more for each element, if it reads one."""
    pending, seen = [node], {node}
    while pending and len(seen) < _FARTHEST:
        node = pending.pop(0)
        if node.op == "call_function" and kind_of(node) not in _MATMULS:
            pending += (own for own in node.all_input_nodes if own not in seen)
            seen.update(node.all_input_nodes)
        elif node.op != "call_function" and _rank(node):
            like = node.meta["val"]
            is_narrow = (
                dtype_name(like.dtype) not in (*FLOAT_DTYPES, "bool") and not like.is_complex()
            )
            shape = hints(like.shape)
            if is_narrow and None not in shape and math.prod(shape) * like.itemsize * 8 >= elements:
                return node
    return None
