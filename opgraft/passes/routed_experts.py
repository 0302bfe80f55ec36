"""Matches the weighted sum of MLPs whose matrices are picked from stacks by ids."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.epilogue import WITH_NUMBER, Step
from opgraft.ir.fused.linear import Layer
from opgraft.ir.fused.routed_experts import RoutedExperts, RoutedExpertsAttrs
from opgraft.ir.op import Op, host_ids
from opgraft.ir.quantisation import Read
from opgraft.ir.types import Shape, static_size, type_of, without_unit_dims
from opgraft.ir.weights import Quantised
from opgraft.passes.activations import ACTIVATION_NAMES, LONGEST_WALK, Chain, factors_of, sources_of
from opgraft.passes.draft import Match
from opgraft.passes.matching import MatchPass, NearMiss, require_kernel_dtype, require_no_rounding
from opgraft.passes.values import (
    any_escapes,
    constant_of,
    either_order,
    is_stored,
    is_widening,
    kernel_dtype,
    look_through,
    only_user,
    other_operand,
    producer,
    readers_of,
    rounded_result,
    unshaped,
    unwidened,
)

_NUMBERED = {kind: name for name, kind in WITH_NUMBER.items()}
_ANY_SLOPE = 1.3579
"""It stands for a scalar operand while an activation is identified."""
_NO_PRODUCT = "it is not a function of its gate, times one of its up projection"
_NO_SUM = "its experts' results are not weighed once and then summed over the top k"


class _Projection(NamedTuple):
    """The result of one stack, or some of its channels."""

    value: SSAValue
    product: core.IndexedMatmul
    channels: range
    scale: core.Take | None
    bias: core.Take | None

    @property
    def lookups(self) -> list[core.IndexedMatmul | core.Take]:
        return [op for op in (self.product, self.scale, self.bias) if op]


@dataclass(frozen=True)
class MatchRoutedExperts(MatchPass):
    name = "match-routed-experts"
    pattern = "routed_experts"

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        """The anchor is the down projection."""
        if not isinstance(anchor, core.IndexedMatmul):
            return None
        inner = look_through(anchor.operands[0], core.Reshape)
        sources = sources_of(inner, lambda value: _projection(value) or _scalar(value))
        if not (first := [own for own in sources if isinstance(own, _Projection)]):
            if _follows_experts(inner):
                raise NearMiss(_NO_PRODUCT)
            return None
        if any(_is_unread(op) for op in (anchor, *(own.product for own in first))):
            return None  # The importer has said why.
        down, weights, total = _weighted_sum(anchor)
        require_kernel_dtype(total.result)
        *leading, top_k, _ = type_of(total.input).shape
        pairs = _tokens(tuple(leading)), top_k
        x, before = _activation(first[0].product.operands[0], pairs, build)
        if (weights is None) == (before is None):
            raise NearMiss(_NO_SUM)

        first = sorted(first, key=lambda own: own.channels.start)
        lookups = [op for own in (*first, down) for op in own.lookups]
        picks = {(look_through(op.operands[-1], core.Reshape), op.attrs.outside) for op in lookups}
        if len(picks) > 1 or len({unshaped(own.product.operands[0]) for own in first}) > 1:
            raise NearMiss("its layers differ in their ids or their input")
        ((ids, outside),) = picks
        if before and outside == "clamp":  # A weight of 0 would not hide the expert's biases.
            raise NearMiss("it clamps its ids, and weighs its experts' input")
        interleaved = _are_interleaved(first)
        scalars = [own for own in sources if isinstance(own, SSAValue)]
        steps = [*_activations(inner, first, dict.fromkeys(scalars[:1], _ANY_SLOPE)), ()]
        layers, operands = [], [x, *(_in_shape(v, pairs, build) for v in (ids, weights or before))]
        for index, own in enumerate((*first, down)):
            layer, parts = _layer(own, whole=interleaved and index < 2, build=build)
            layers.append(replace(layer, epilogue=steps[index]))
            operands += parts * (not interleaved or index != 1)
            operands += [_biases(own, own.bias, build)] if own.bias else []
            operands += (_slope(scalars[0]) for step in steps[index] if step.has_operand)
        reached = readers_of([own.product for own in first], up_to=total)
        if any_escapes(reached):
            raise NearMiss("something else reads what its experts compute on the way")
        require_no_rounding(reached, anchor.type.dtype)
        if any(look_through(value, core.VIEWS).owner in reached for value in operands):
            raise NearMiss("one of its operands is computed from its own experts")

        result = _last(total.result)
        attrs = RoutedExpertsAttrs(
            int(type_of(anchor.operands[1]).shape[0]),
            tuple(layers),
            kernel_dtype(unwidened(inner)),
            kernel_dtype(result),
            outside,
            interleaved,
            weighs_input=weights is None,
        )
        return Match(RoutedExperts, attrs, operands, [result])


def _follows_experts(value: SSAValue) -> bool:
    """Whether another stack's result leads to it, with no sum or fused op between."""
    level = {value}
    for _ in range(LONGEST_WALK):
        ops = [op for own in level if isinstance(op := own.owner, core.Computation | core.Opaque)]
        if any(isinstance(op, core.IndexedMatmul) for op in ops):
            return True
        level = {
            own for op in ops if not isinstance(op, core.Sum | core.Matmul) for own in op.operands
        }
    return False


def _is_unread(product: core.IndexedMatmul) -> bool:
    stack = producer(product.operands[1], core.Opaque)
    return bool(stack and stack.remarks)


def _tokens(leading: Shape) -> Any:
    dims = without_unit_dims(leading)
    if (count := dims[0] if len(dims) == 1 else static_size(dims)) is None:
        raise NearMiss("its tokens lie along several dynamic axes")
    return count


def _in_shape(value: Any, shape: Shape, build: CoreBuilder) -> SSAValue:
    return build.reshape(unshaped(value), shape)


def _last(value: SSAValue) -> SSAValue:
    """The sum after its rounding, in a shape that the host has it in."""
    later = value
    while reshape := only_user(later, core.Reshape):
        later = reshape.result
    is_rounded = rounded_result(later) is not later
    return rounded_result(later) if is_rounded or not host_ids(value) else value


def _by_id(value: SSAValue, kind: type[core.Add | core.Mul]) -> tuple[SSAValue, core.Take | None]:
    """What a row of a table, with a value for each channel, is added to or scales."""
    for rest, other in either_order(producer(unshaped(value), kind)):
        take = producer(unshaped(other), core.Take)
        if take and type_of(other).shape == type_of(rest).shape and is_stored(take.operands[0]):
            return rest, take
    return value, None


def _projection(value: SSAValue) -> _Projection | None:
    if producer(value, core.Cast):
        return None
    part = producer(value, core.Slice)
    whole = part.input if part else value
    scaled, bias = _by_id(whole, core.Add)
    sums, scale = _by_id(scaled, core.Mul)
    if not (product := producer(unshaped(sums), core.IndexedMatmul)):
        return None
    if not isinstance(width := product.type.shape[-1], int):
        return None
    if not part:
        return _Projection(value, product, range(width), scale, bias)
    if part.attrs.axis != part.type.rank - 1 or type_of(whole).shape[-1] != width:
        return None
    channels = range(width)[part.attrs.start : part.attrs.stop : part.attrs.step]
    return _Projection(value, product, channels, scale, bias)


def _scalar(value: SSAValue) -> SSAValue | None:
    """With dynamic shapes, a Python float is an input of the graph."""
    return value if not type_of(value).rank and is_stored(value) else None


def _slope(scalar: SSAValue) -> SSAValue:
    """torch does not round it to the type of the tensor that it multiplies."""
    return scalar if host_ids(scalar) else scalar.owner.operands[0]  # type: ignore[union-attr]


def _weighted_sum(product: core.IndexedMatmul) -> tuple[_Projection, SSAValue | None, core.Sum]:
    """The down projection, the weights of its rows if it has any, and the sum."""
    value, width = product.result, product.type.shape[-1]
    down, weights = _projection(value), None
    while op := only_user(value, (core.Reshape, core.Cast, core.Add, core.Mul)):
        if isinstance(op, core.Add | core.Mul):
            other = other_operand(op, value)
            if weights is None and (longer := _projection(op.result)):
                down = longer
            elif isinstance(op, core.Mul) and weights is None and _is_per_row(other, value, width):
                weights = other
            else:
                raise NearMiss(_NO_SUM)
        elif isinstance(op, core.Cast) and not is_widening(op):
            require_kernel_dtype(value)
        value = op.result
    total, shape = only_user(value, core.Sum), type_of(value).shape
    if not down or not total or total.attrs.axes != (len(shape) - 2,) or shape[-1] != width:
        raise NearMiss(_NO_SUM)
    return down, weights, total


def _is_per_row(factor: SSAValue, rows: SSAValue, width: Any) -> bool:
    *leading, last = type_of(rows).shape
    return last == width and type_of(factor).shape == (*leading, 1)


def _activation(rows: SSAValue, pairs: Shape, build: CoreBuilder) -> tuple[SSAValue, Any]:
    """What is repeated for each of a token's ids, and any weights of the copies."""
    width, weights, value = type_of(rows).shape[-1], None, unshaped(rows)
    for copies, factor in either_order(producer(value, core.Mul)):
        is_repeated = pairs[1] != 1 or producer(unshaped(factor), core.Gather)
        if is_repeated and _is_per_row(factor, copies, width):
            value, weights = unshaped(copies), factor
            break
    dtype, value = type_of(value).dtype, look_through(value, core.Reshape)
    if rounding := producer(value, core.Cast) if pairs[1] != 1 else None:
        value = unshaped(rounding.input)
    if pairs[1] != 1:
        value = _repeated(value, (pairs[1], width))
    x = _in_shape(value, (pairs[0], width), build)
    return build.cast(x, dtype) if rounding else x, weights


def _repeated(value: SSAValue, rows: Shape) -> SSAValue:
    """The [..., 1, channels] that it is a broadcast of, to `rows` in its last two axes."""
    if (copies := producer(value, core.Broadcast)) and copies.type.shape[-2:] == rows:
        source = (1, *type_of(copies.input).shape)
        is_alike = without_unit_dims(source[:-2]) == without_unit_dims(copies.type.shape[:-2])
        if is_alike and source[-2:] == (1, rows[1]):
            return copies.input
    raise NearMiss("its experts do not all read their token as it is")


def _are_interleaved(first: list[_Projection]) -> bool:
    width, stack = int(first[0].product.type.shape[-1]), _stack(first[0].product)[0]
    in_turns = [own.channels for own in first] == [range(0, width, 2), range(1, width, 2)]
    return in_turns and first[0].product is first[-1].product and is_stored(stack)


def _stack(product: core.IndexedMatmul) -> tuple[SSAValue, bool]:
    """Before it was widened and transposed, and whether it is [experts, out, in]."""
    stack, out_in = unwidened(product.operands[1]), False
    while (op := producer(stack, core.Transpose)) and op.attrs.axes == (0, 2, 1):
        stack, out_in = unwidened(op.input), not out_in
    return stack, out_in


def _layer(own: _Projection, whole: bool, build: CoreBuilder) -> tuple[Layer, list[SSAValue]]:
    """With the parts of its weight."""
    require_kernel_dtype(own.value)
    stack, out_in = _stack(own.product)
    layer = Layer(kernel_dtype(own.value), "out_in" if out_in else "in_out", own.bias is not None)
    if not (quantised := producer(look_through(stack, core.Reshape), core.Dequantize)):
        if not is_stored(stack) or own.scale:
            raise NearMiss(
                "its experts' weights are computed or, as under autocast, rounded in the graph"
            )
        return layer, [stack if whole else build.slice(stack, 1 if out_in else 2, own.channels)]
    scheme = quantised.attrs
    parts = dict(zip(scheme.parts, quantised.operands, strict=True))
    (experts, outputs, inputs), name = map(int, type_of(stack).shape), f"scale{len(parts)}"
    if own.scale:
        scheme = scheme.times(Read(name, (((experts * outputs, 1),), ((inputs, 0),))))
        parts[name] = unshaped(own.scale.operands[0])
    rows = np.add.outer(np.arange(experts) * outputs, own.channels).ravel().tolist()
    if not (cut := scheme.rows(rows) if len(own.channels) < outputs else scheme):
        raise NearMiss("the gate and the up projection share a weight that cannot be sliced")
    format_ = Quantised(cut, kernel_dtype(own.product.result))
    return replace(layer, format=format_), [parts[name] for name in cut.parts]


def _biases(own: _Projection, bias: core.Take, build: CoreBuilder) -> SSAValue:
    sizes = type_of(bias.operands[0]).shape[0], own.product.type.shape[-1]
    return build.slice(_in_shape(bias.operands[0], sizes, build), 1, own.channels)


def _activations(
    inner: SSAValue, first: list[_Projection], given: dict[SSAValue, float]
) -> list[tuple[Step, ...]]:
    """The steps of each projection, whose results multiply to `inner`."""
    chains = [Chain(own.value, given) for own in first]
    alike = all(type_of(own.value).shape == type_of(inner).shape for own in first)
    product = look_through(inner, core.Cast) if len(first) > 1 else inner
    factors = factors_of(product, chains, []) if alike and len(first) <= 2 else None
    if not factors or not all(factors):
        raise NearMiss(_NO_PRODUCT)
    return [_steps(own.value, results, given) for own, results in zip(first, factors, strict=True)]


def _with_number(op: Any) -> tuple[SSAValue, Step] | None:
    """What it reads, if it is a clamp or adds a constant."""
    for value, other in either_order(op) if type(op) in _NUMBERED else ():
        if (number := constant_of(other)) is not None:
            dtype = kernel_dtype(rounded_result(op.result))
            return unwidened(value), Step(_NUMBERED[type(op)], dtype, number=number)
    return None


def _steps(
    source: SSAValue, factors: list[SSAValue], given: dict[SSAValue, float]
) -> tuple[Step, ...]:
    """Clamps and shifts, an activation, and more of those. Any of the three may be absent."""
    before, after, own = list[Step](), list[Step](), type_of(source).dtype
    while len(factors) == 1 and (found := _with_number(look_through(factors[0], core.Cast).owner)):
        factors, after = [found[0]], [found[1], *after]
    if [look_through(factor, core.Cast) for factor in factors] == [source]:
        return tuple(after)
    while True:
        cast = only_user(source, core.Cast)
        op = (cast.result if cast and is_widening(cast) else source).get_user_of_unique_use()
        if not (op and (found := _with_number(op))):
            break
        source = rounded_result(op.results[0])
        before.append(found[1])
    chain = Chain(source, given, own)
    dtype = kernel_dtype(unwidened(factors[0])) if len(factors) == 1 else "fp32"
    if all(factor in chain.values for factor in factors):
        reads = {value for op in chain.ops_behind(factors) for value in op.operands}
        if not reads.isdisjoint(given):
            if chain.swish_slope(factors) == _ANY_SLOPE:
                return (*before, Step("swish_by", dtype), *after)
        elif activation := chain.steps(factors, dtype):
            return (*before, *activation, *after)
        elif slope := chain.swish_slope(factors):
            return (*before, Step("swish", dtype, number=slope), *after)
    raise NearMiss(f"its activation is none of swish, {ACTIVATION_NAMES}")
