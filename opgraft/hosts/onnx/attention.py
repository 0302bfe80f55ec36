"""Reads the nodes that attentions are made of, and writes a cached attention as such nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.call import Call, NotCore, Reader, require
from opgraft.hosts.onnx.dims import Count
from opgraft.hosts.onnx.nodes import CONTRIB, is_read, kind_of
from opgraft.hosts.onnx.readers import READERS
from opgraft.hosts.onnx.selects import chooses, select
from opgraft.hosts.onnx.writer import Writer
from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.cached_attention import CachedAttention, CachedAttentionAttrs
from opgraft.ir.fused.decode_attention import SWAPPED
from opgraft.ir.fused.rope import Pairing, RopeAttrs, Rotated, rotated
from opgraft.ir.types import KERNEL_DTYPES, TensorType, as_kernel_dtype, type_of

GROUP_QUERY = f"{CONTRIB}.GroupQueryAttention"
_GROUP_QUERY_INPUTS = (
    *("x", "key", "value", "keys", "values", "lengths", "total"),
    *("cos", "sin", "position_ids", "mask", "sinks"),
)
_ONE_AXIS_OPSET = 13


def _static(size: Any) -> int:
    require(isinstance(size, int) and size > 0, "the size of its heads is not known in advance")
    return int(size)


def _group_query_attention(call: Call) -> Sequence[SSAValue | None]:
    given = dict(zip(_GROUP_QUERY_INPUTS, call.node.inputs, strict=False))
    require(
        not any(call.node.inputs[len(given) :]),
        "its cache is quantised, or it has norms or query lengths",
    )
    is_plain = call.attribute("causal", 1) == 1 and not call.attribute("sliding_window_cache")
    require(is_plain, "it is not causal, or its cache is a sliding window")
    require(not call.attribute("qk_output"), "it returns its scores")
    require(call.has(3) and call.has(4) and len(call.node.outputs) >= 3, "it has no cache")
    heads, groups = map(_static, (call.attribute("num_heads"), call.attribute("kv_num_heads")))
    x, window = type_of(call.tensor(0)), call.attribute("local_window_size", -1)
    flags = [
        call.attribute(name, 0) for name in ("do_rotary", "smooth_softmax", "rotary_interleaved")
    ]
    require(x.dtype in KERNEL_DTYPES and x.rank == 3 and window and {*flags} <= {-1, 0, 1})
    width = _static(_static(x.shape[-1]) // (heads if call.has(1) else heads + 2 * groups))
    dtype, rope = as_kernel_dtype(x.dtype), None
    if flags[0] == 1:
        pairing: Pairing = "interleaved" if flags[2] == 1 else "halves"
        pairs = _static(type_of(call.tensor(7)).shape[-1])
        rope = RopeAttrs((Rotated(dtype),) * 2, pairs, pairing, pairing)
    scale, cap = call.attribute("scale") or 1 / math.sqrt(width), call.attribute("softcap", 0.0)
    attrs = CachedAttentionAttrs(
        dtype,
        heads,
        groups,
        width,
        width,
        core.Softmax(scale, empty_is_zero=True, cap=max(cap, 0.0), causal="past"),
        "lengths",
        out="flat",
        packed=not call.has(1),
        mask="exact" if call.has(10) else None,
        window=max(window, 0),
        sinks="given" if call.has(11) else "zero" if flags[1] == 1 else None,
        rope=rope,
        position_ids=bool(rope) and call.has(9),
    )
    inputs = [
        call.input(_GROUP_QUERY_INPUTS.index(name)) for name in CachedAttention.operand_names(attrs)
    ]
    operands = [*map(call.value, inputs)]
    is_known = all(isinstance(value.type, TensorType) for value in operands)
    require(
        is_known and type_of(call.tensor(3)).rank == 4,
        "the graph does not show the axes of its operands",
    )
    call.build.insert(op := CachedAttention.from_operands(attrs, operands))
    return [*op.results, None]


def _attention(call: Call) -> Sequence[SSAValue | None]:
    build, is_flat = call.build, type_of(call.tensor(0)).rank == 3
    counts = [call.attribute("q_num_heads"), *[call.attribute("kv_num_heads")] * 2]
    require(not any(map(is_read, call.node.outputs[3:])), "it returns its scores")
    call.attribute("qk_matmul_output_mode")
    is_plain = call.attribute("softmax_precision", 1) == 1 and call.attribute("is_causal", 0) in (
        0,
        1,
    )
    require(is_plain and call.has(4) == call.has(5) and not (call.has(4) and call.has(6)))

    def by_heads(index: int) -> SSAValue:
        *leading, channels = type_of(value := call.tensor(index)).shape
        if not is_flat:
            return value
        require(len(leading) == 2 and not _static(channels) % _static(counts[index]))
        return build.transpose(
            build.reshape(value, (*leading, counts[index], int(channels) // counts[index])), SWAPPED
        )

    query, *caches = map(by_heads, range(3))
    if call.has(4):
        require(all(type_of(own).rank == 4 for own in (*caches, call.tensor(4), call.tensor(5))))
        caches = [_joined(call, call.tensor(4 + at), new) for at, new in enumerate(caches)]
    extra = [call.value(call.input(index)) for index in (3, 6) if call.has(index)]
    require(all(isinstance(value.type, TensorType) for value in extra) and type_of(query).rank == 4)
    if call.has(3) and type_of(extra[0]).dtype == "bool":
        extra[0] = _filled(call, extra[0], core.Filling(False), "fp32")
    causal: Literal["past", "length", "first"] = (
        "past" if call.has(4) else "length" if call.has(6) else "first"
    )
    softmax = core.Softmax(
        call.attribute("scale") or 1 / math.sqrt(_static(type_of(query).shape[-1])),
        empty_is_zero=True,
        cap=max(call.attribute("softcap", 0.0), 0.0),
        causal=causal if call.attribute("is_causal") else None,
        has_lengths=call.has(6),
        lowest_hides=True,
    )
    batch, heads, tokens, _ = type_of(query).shape
    shape = batch, heads, tokens, type_of(caches[1]).shape[-1]
    out = build.add_op(
        core.Attention.of(
            [query, *caches, *extra], [TensorType.of(shape, type_of(query).dtype)], softmax
        )
    )
    if is_flat:
        out = build.reshape(
            build.transpose(out, SWAPPED), (batch, tokens, int(heads) * int(shape[3]))
        )
    return [out, *(caches if call.has(4) else [None, None]), None]


def _joined(call: Call, past: SSAValue, new: SSAValue) -> SSAValue:
    batch, heads, _, width = type_of(new).shape
    type_ = TensorType.of((batch, heads, "present_length", width), type_of(new).dtype)
    return call.build.add_op(core.Concat.of([past, new], [type_], core.Axis(2)))


def _tensor_scatter(call: Call) -> SSAValue:
    require(call.attribute("mode", "linear") == "linear" and call.has(2))
    place = core.Place(call.attribute("axis", -2) % call.result.rank, consecutive=True)
    return call.make(
        core.Put, call.tensor(0), call.value(call.input(2)), call.tensor(1), attrs=place
    )


def _softmax(call: Call) -> SSAValue:
    x, build, rank = call.tensor(0), call.build, call.result.rank
    axis = call.attribute("axis", -1 if call.writer.opset >= _ONE_AXIS_OPSET else 1)
    require(rank == 4 and axis % rank == rank - 1)
    power = build.unary(core.Exp, build.binary(core.Sub, x, build.reduce(core.Amax, x, [-1])))
    return call.make(core.Div, power, build.reduce(core.Sum, power, [-1]))


def _filled(call: Call, mask: SSAValue, filling: core.Filling, dtype: str) -> SSAValue:
    type_ = TensorType.of(type_of(mask).shape, dtype)
    return call.build.add_op(core.Fill.of([call.build.constant(0, dtype), mask], [type_], filling))


def _where(call: Call) -> SSAValue:
    """As masks and the guard after a softmax use it."""
    if chooses(call.node):
        return select(call)
    numbers, test = [call.number(call.input(index)) for index in (1, 2)], call.input(0).producer()
    if test and kind_of(test) == "IsNaN" and numbers[0] == 0:
        require(test.inputs[0] is call.input(2))
        return call.make(core.NanToZero, call.tensor(2))
    hidden = [at for at, number in enumerate(numbers) if number is not None and number < 0]
    require(len(hidden) == 1 and call.result.rank == 4)
    number, mask = numbers[hidden[0]], call.value(call.input(0))
    filling = core.Filling(not hidden[0], None if number == -math.inf else number)
    return call.make(core.Fill, call.operand(2 - hidden[0]), mask, attrs=filling)


def _reshape(call: Call) -> Any:
    """That which repeats a cache's heads gets a computed length, and so a new symbol for it.

    The element count stays, so the length is the cache's, unless that is empty.
    """
    source = call.input(0)
    before, after = (call.shapes.sizes_of(own) or [] for own in (source, call.node.outputs[0]))
    if kind_of(source.producer()) == "Expand" and (len(before), len(after)) == (5, 4):
        names = type_of(call.tensor(0)).shape[3], call.result.shape[2]
        if names[0] == names[1] and Count.of(before) == Count.of([*after[:2], before[3], after[3]]):
            return call.make(core.Reshape, call.tensor(0))
    return READERS["Reshape"](call)


def _slice(call: Call) -> Any:
    """A mask is often cut to the length of the keys, which only the shape of a result shows."""
    node, shapes = call.node, call.shapes
    if not call.has(3) or shapes.integers(call.input(2)) is not None:
        return READERS["Slice"](call)
    rank, steps = len(shapes.sizes_of(call.input(0)) or ()), call.integers(4, "", [1])
    require(
        call.integers(1, "") == [0] and steps == [1] and call.integers(3, "") in ([-1], [rank - 1])
    )
    pending, end = [node.outputs[0]], shapes.elements(call.input(2))
    while pending:
        value = pending.pop()
        require(not value.is_graph_output())
        for reader, index in value.uses():
            if kind_of(reader) == "Where" and all(
                call.number(own) is not None for own in reader.inputs[1:]
            ):
                pending += reader.outputs
            elif kind_of(reader) == "Add":
                require(end == (shapes.sizes_of(reader.inputs[1 - index]) or [])[-1:] != [])
            else:
                raise NotCore
    source = call.value(call.input(0))
    return call.build.add_op(core.Prefix.of([source], [shapes.type_of(node.outputs[0])]))


ATTENTION: dict[str, Reader] = {
    GROUP_QUERY: _group_query_attention,
    "Attention": _attention,
    "TensorScatter": _tensor_scatter,
    "Softmax": _softmax,
    "Where": _where,
    "Reshape": _reshape,
    "Slice": _slice,
}
Emit = Callable[[Mapping[SSAValue, ir.Value], SSAValue], ir.Value]
"""Writes the nodes for a value, given some."""


def write(
    op: CachedAttention, named: Mapping[str, ir.Value], writer: Writer, emit: Emit
) -> Sequence[ir.Value]:
    """As the nodes that it was read from."""
    attrs, softmax = op.attrs, op.attrs.softmax
    if attrs.cache == "lengths":
        how = {"num_heads": attrs.heads, "kv_num_heads": attrs.groups, "scale": softmax.scale}
        how |= {"softcap": softmax.cap, "local_window_size": attrs.window or -1}
        how |= {"smooth_softmax": 1} if attrs.sinks == "zero" else {}
        if attrs.rope:
            how |= {"do_rotary": 1, "rotary_interleaved": int(attrs.rope.reads == "interleaved")}
        return writer.nodes(
            "GroupQueryAttention", [*map(named.get, _GROUP_QUERY_INPUTS)], 3, CONTRIB, **how
        ).outputs

    query, key, value = _by_heads(op, named, writer, emit)
    past, mask = [named["keys"], named["values"]], named.get("mask")
    if attrs.cache == "scatter":
        caches = [
            writer.node("TensorScatter", *pair, named["starts"])
            for pair in zip(past, (key, value), strict=True)
        ]
    elif softmax.causal != "past":
        caches = [
            writer.node("Concat", *pair, axis=2) for pair in zip(past, (key, value), strict=True)
        ]
    if mask and attrs.mask == "prefix":
        zero, last = writer.integers([0]), writer.integers([-1])
        mask = writer.node("Slice", mask, zero, writer.vector([(caches[0], 2)]), last)
    if mask and attrs.fill and not (softmax.lowest_hides and attrs.fill == core.Filling(False)):
        number = -math.inf if attrs.fill.number is None else attrs.fill.number
        sides = [
            writer.number(own, attrs.dtype if softmax.lowest_hides else "fp32")
            for own in (number, 0)
        ]
        mask = writer.node("Where", mask, *sides[:: 1 if attrs.fill.where else -1])
    how = {"scale": softmax.scale, "softcap": softmax.cap, "is_causal": int(bool(softmax.causal))}
    if softmax.causal == "past":
        out, *caches = writer.nodes(
            "Attention", [query, key, value, mask, *past], 3, "", **how
        ).outputs
    elif softmax.lowest_hides:
        lengths = [None, None, named["lengths"]] if softmax.has_lengths else []
        (out,) = writer.nodes("Attention", [query, *caches, mask, *lengths], 1, "", **how).outputs
    else:
        out = _in_plain_nodes(attrs, query, caches, mask, writer)
    out = out if attrs.out == "heads" else writer.node("Transpose", out, perm=SWAPPED)
    flat = [0, 0, attrs.heads * attrs.value_width]
    return [
        writer.node("Reshape", out, writer.integers(flat)) if attrs.out == "flat" else out,
        *caches,
    ]


def _by_heads(
    op: CachedAttention, named: Mapping[str, ir.Value], writer: Writer, emit: Emit
) -> list[ir.Value]:
    """The query, the key and the value, rotated."""
    attrs, types = op.attrs, {name: type_of(value) for name, value in op.named_operands.items()}
    sides = {
        "x": (attrs.heads, attrs.width),
        "key": (attrs.groups, attrs.width),
        "value": (attrs.groups, attrs.value_width),
    }
    given, build = dict[SSAValue, ir.Value](), CoreBuilder(lambda _: None)

    def operand(name: str) -> SSAValue:
        value, shape = named[name], [*types[name].shape]
        if name in sides and len(shape) == 3:
            value = writer.node(
                "Transpose",
                writer.node("Reshape", value, writer.integers([0, 0, *sides[name]])),
                perm=SWAPPED,
            )
        shape = ["", sides[name][0], "", sides[name][1]] if name in sides else shape
        dims = [
            n if isinstance(n, int) else f"d{len(shape) - axis}" for axis, n in enumerate(shape)
        ]
        given[own := build.add_op(core.Input.of((), [TensorType.of(dims, types[name].dtype)]))] = (
            value
        )
        return own

    query, key, value = map(operand, sides)
    if attrs.rope:
        query, key = rotated(build, attrs.rope, [query, key, operand("cos"), operand("sin")])
    return [emit(given, build.cast(own, attrs.dtype)) for own in (query, key, value)]


def _in_plain_nodes(
    attrs: CachedAttentionAttrs,
    query: ir.Value,
    caches: Sequence[ir.Value],
    mask: ir.Value | None,
    writer: Writer,
) -> ir.Value:
    """The heads that share their keys are rows of one matrix, so no cache is repeated."""
    keys, values, rows = (
        own if attrs.dtype == "fp32" else writer.cast(own, "fp32") for own in (*caches, query)
    )

    def moved(value: ir.Value, source: int, destination: int) -> ir.Value:
        """Moves a factor between two axes. A size of -1 would fail on an empty tensor."""
        times, over = (
            writer.integers(
                [attrs.heads // attrs.groups if axis == own else 1 for axis in range(4)]
            )
            for own in (destination, source)
        )
        sizes = writer.node("Div", writer.node("Mul", writer.node("Shape", value), times), over)
        return writer.node("Reshape", value, sizes)

    by_groups = partial(moved, source=1, destination=2)
    by_heads = partial(moved, source=2, destination=1)
    rows = by_groups(writer.node("Mul", rows, writer.number(attrs.softmax.scale, "fp32")))
    scores = by_heads(
        writer.node("MatMul", rows, writer.node("Transpose", keys, perm=[0, 1, 3, 2]))
    )
    weights = writer.node(
        "Softmax",
        writer.node("Add", scores, writer.cast(mask, "fp32")) if mask else scores,
        axis=-1,
    )
    if attrs.softmax.nan_is_zero:
        weights = writer.node(
            "Where", writer.node("IsNaN", weights), writer.number(0, "fp32"), weights
        )
    out = by_heads(writer.node("MatMul", by_groups(weights), values))
    return out if attrs.dtype == "fp32" else writer.cast(out, attrs.dtype)
