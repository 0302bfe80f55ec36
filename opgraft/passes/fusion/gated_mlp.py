"""Finds `activation(gate(x)) * up(x)`, with two layers or two parts of one.

It is a merge, not a match, so that the layers stay whole where one kernel for both would not run.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from msgspec.structs import replace
from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import GatedMlp, GatedMlpAttrs, Layer, Linear, Router
from opgraft.ir.op import Op, Remark
from opgraft.ir.types import type_of
from opgraft.passes.activations import ACTIVATION_NAMES, LONGEST_WALK, Chain, factors_of, sources_of
from opgraft.passes.draft import Draft, Match, Veto, first_host_id, sites_of
from opgraft.passes.matching import NearMiss, add_remark
from opgraft.passes.values import (
    kernel_dtype,
    producer,
    rounded_result,
    unshaped,
    unwidened,
    users,
)


class _Projection(NamedTuple):
    """The result of a layer, or some of its channels."""

    value: SSAValue
    linear: Linear
    part: core.Slice | None

    def layer(self, build: CoreBuilder) -> tuple[Layer, list[SSAValue]]:
        """With its operands."""
        (layer,), operands = self.linear.attrs.layers, self.linear.operands[1:]
        if not self.part:
            return layer, [*operands]
        parts, addend = operands[: len(layer.format.parts)], operands[len(layer.format.parts) :]
        width, bounds = self.linear.type.shape[-1], self.part.attrs
        channels = range(int(width))[bounds.start : bounds.stop : bounds.step]
        cut = [
            build.slice(a, -1, channels) if type_of(a).shape[-1:] == (width,) else a for a in addend
        ]
        if (weight := layer.format.slice(build, parts, 1 - layer.in_axis, channels)) is None:
            raise NearMiss("the gate and the up projection share a weight that cannot be sliced")
        return replace(layer, format=weight[0]), [*weight[1], *cut]


def merge_gate_and_up(product: Op[Any], veto: Veto) -> None:
    if not isinstance(product, core.Mul | core.Div):
        return
    at = first_host_id(product.results)
    try:
        if found := _gate_and_up(product):
            _merge(product, *found, veto)
        elif _joins_two_layers(product):
            if isinstance(product, core.Div):
                raise NearMiss("the gate and the up projection are divided, not multiplied")
            raise NearMiss("it is not an activation of one layer, times the other as it is")
    except NearMiss as miss:
        # In `up * gate * sigmoid(gate)`, the last product has the say.
        if not _continues(product):
            add_remark(product, Remark("gated_mlp", str(miss), at))


def _gate_and_up(product: core.Binary) -> tuple[_Projection, _Projection, tuple[Step, ...]] | None:
    """The two projections and the gate's activation."""
    projections = sources_of(product.result, _projection)
    if [type_of(p.value).shape for p in projections] != [product.type.shape] * 2:
        return None
    chains = [Chain(projection.value) for projection in projections]
    steps: list[Operation] = []
    factors = factors_of(product.result, chains, steps)
    if factors is None:
        return None
    plain = [
        [unwidened(f) for f in own] == [p.value]
        for own, p in zip(factors, projections, strict=True)
    ]
    if not any(plain) and any(map(Chain.identify, chains, factors)):
        raise NearMiss("the up projection is changed before it multiplies")
    if all(plain) or not any(plain):
        return None
    gate_index = plain.index(False)
    gate, up, chain = projections[gate_index], projections[1 - gate_index], chains[gate_index]

    activated = unwidened(factors[gate_index][0]) if len(factors[gate_index]) == 1 else None
    dtype = kernel_dtype(activated) if activated else "fp32"
    if not (activation := chain.steps(factors[gate_index], dtype)):
        raise NearMiss(f"the gate's function is none of {ACTIVATION_NAMES}")
    if gate.linear.operands[0] is not up.linear.operands[0]:
        raise NearMiss("the gate and the up projection read different tensors")
    steps += [op for c, own in zip(chains, factors, strict=True) for op in c.ops_behind(own)]
    steps += [p.part for p in projections if p.part]
    inner = [gate.linear.result, up.linear.result, *(op.results[0] for op in steps[1:])]
    if any(use.operation not in steps for value in inner for use in value.uses):
        raise NearMiss("something else reads the gate or the up projection")
    return gate, up, activation


def _joins_two_layers(product: core.Binary) -> bool:
    """Whether its operands come from two layers on one input, or parts of one, through any ops."""
    first = _only_layer_behind(product.lhs)
    second = _only_layer_behind(product.rhs) if first else None
    if not first or not second or first == second:
        return False
    return unshaped(first[0].operands[0]) is unshaped(second[0].operands[0])


def _only_layer_behind(value: SSAValue) -> tuple[Operation, set[Operation]] | None:
    """The one layer that `value` is computed from, and the slices on the way."""
    layers, slices, level = set[Operation](), set[Operation](), {value}
    for _ in range(2 * LONGEST_WALK):
        ops = {step.owner for step in level if isinstance(step.owner, Operation)}
        layers |= {op for op in ops if isinstance(op, Linear | Router)}
        ops -= layers
        if len(layers) > 1 or any(isinstance(op, FusedOp | core.Matmul | core.Conv) for op in ops):
            return None
        slices |= {op for op in ops if isinstance(op, core.Slice)}
        if not (level := {operand for op in ops for operand in op.operands}):
            return (layers.pop(), slices) if layers else None
    return None


def _projection(value: SSAValue) -> _Projection | None:
    part = producer(value, core.Slice)
    linear = producer(part.input if part else value, Linear)
    if not linear or len(linear.attrs.layers) > 1:
        return None
    if linear.attrs.norm or linear.attrs.layers[0].epilogue:
        return None
    cuts_channels = part and part.attrs.axis == linear.type.rank - 1
    if part and not (cuts_channels and isinstance(linear.type.shape[-1], int)):
        return None
    return _Projection(value, linear, part)


def _continues(product: core.Binary) -> bool:
    return any(sources_of(op.result, _projection) for op in users(product.result, core.Mul))


def _merge(
    product: core.Binary, gate: _Projection, up: _Projection, steps: tuple[Step, ...], veto: Veto
) -> None:
    result, at = rounded_result(product.result), first_host_id(product.results)
    with Draft() as draft:
        (gate_layer, gate_operands), (up_layer, up_operands) = (
            projection.layer(draft.build) for projection in (gate, up)
        )
        layers = replace(gate_layer, epilogue=steps), up_layer
        operands = [gate.linear.operands[0], *gate_operands, *up_operands]
        attrs = GatedMlpAttrs(layers, dtype=kernel_dtype(result))
        merged = draft.add(Match(GatedMlp, attrs, operands, [result]))
        kind = next(step.kind for step in steps if step.kind != "at_least")
        site = Remark("gated_mlp", at=at, problem=f"{kind}(gate) * up: {merged.describe()}")
        merged.remarks = (*sites_of(dict.fromkeys((gate.linear, up.linear))), site)
        if reason := veto(merged):
            add_remark(product, replace(site, reason=reason))
        else:
            draft.commit(merged.results, [result])
