"""`opgraft.plan`: one op from the sizes that a user names, and what a target would do with it."""

from __future__ import annotations

import inspect
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import replace
from xdsl.ir import SSAValue

from opgraft.common.messages import as_json
from opgraft.common.rounding import ceil_div
from opgraft.declarations.families import MATRIX_TILE, VECTOR_BYTES
from opgraft.declarations.kernel import Extent, Kernel, Use, kernel_for
from opgraft.declarations.linear import LaneSplit
from opgraft.declarations.linear.triton import Gemm
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.ir import core
from opgraft.ir.activations import ACTIVATIONS, Activation
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.decode_attention import DecodeAttention, DecodeAttentionAttrs
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import (
    GatedMlp,
    GatedMlpAttrs,
    Layer,
    Linear,
    LinearAttrs,
    Router,
    RouterAttrs,
)
from opgraft.ir.fused.norm import LayerNorm, NormAttrs, RmsNorm
from opgraft.ir.fused.pointwise_conv import PointwiseConv, PointwiseConvAttrs
from opgraft.ir.fused.rope import Rope, RopeAttrs, Rotated
from opgraft.ir.fused.routed_experts import RoutedExperts, RoutedExpertsAttrs
from opgraft.ir.host import Facts
from opgraft.ir.quantisation import NF4, Lookup, in_rows
from opgraft.ir.types import KERNEL_DTYPES, KernelDType, TensorType, type_of
from opgraft.ir.weights import DENSE, Format, Quantised
from opgraft.lowering.plan import group_sizes
from opgraft.lowering.roofline import Roofline, roofline
from opgraft.pipeline.lower import plan_for, problem_of, select
from opgraft.pipeline.options import Options, require_known
from opgraft.targets.schema import BankedTarget, GpuTarget, Target

_LARGEST = 1 << 24
_FORMATS = {
    "int8": ("int8", 8, None),
    "fp8": ("e4m3", 8, None),
    "int4": ("uint8", 4, 128),
    "nf4": ("uint8", 4, 64),
}
"""The type that holds each one's codes, their bits, and its usual group. None is a whole row."""


class Plan(msgspec.Struct, frozen=True):
    """The schedule of an op that is legal is given even if it is not selected."""

    op: str
    problem: str
    target: str
    legal: bool
    """Whether a kernel can run it."""
    selected: bool
    """Whether the policy would graft it."""
    reason: str
    rule: str | None = None
    kernel: str | None = None
    workgroup: Extent | None = None
    grid: Extent | None = None
    """In workgroups."""
    params: dict[str, Any] = {}
    approximation: str = ""
    resources: list[Use] = []
    roofline: Roofline | None = None
    notes: list[str] = []
    format: Literal[1] = 1

    def to_json(self) -> str:
        return as_json(self)

    def __str__(self) -> str:
        verdict = "selected" if self.selected else "not selected" if self.legal else "cannot run"
        head = [f"{self.op} on {self.target}: {self.problem}", f"{verdict}: {self.reason}"]
        rows = [f"  {label:13} {text}" for label, text in self._rows()] if self.legal else []
        return "\n".join([*head, *self.notes, *rows])

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield from (("rule", str(self.rule)), ("kernel", str(self.kernel)))
        yield from (("workgroup", _text(self.workgroup)), ("grid", _text(self.grid)))
        yield "params", ", ".join(f"{name} {_text(value)}" for name, value in self.params.items())
        if self.approximation:
            yield "approximation", self.approximation
        for index, use in enumerate(self.resources):
            limit = "(no limit is known)" if use.limit is None else f"of {use.limit}"
            yield "" if index else "uses", f"{use.resource}: {use.used} {limit}"
        if not (floor := self.roofline):
            yield "roofline", "none: the descriptor has no peak rates"
            return
        yield "roofline", f"at least {floor.least_us:.3g} us, bound by {floor.bound}"
        yield "", f"{floor.bytes / 1e6:.3g} MB: {_time(floor.memory_us)}"
        yield "", f"{floor.operations / 1e9:.3g} GFLOP: {_time(floor.arithmetic_us)}"


def plan_on(
    target: Target, pattern: str, sizes: dict[str, Any], options: Options, cuda_graphs: bool
) -> Plan:
    op, facts = lone_op(pattern, sizes), LoneFacts(cuda_graphs)
    problem, notes = problem_of(op, target, options, facts), options.tuning.notes(target)
    subject = (pattern, op.describe(), target.name)
    try:
        plan = plan_for(op, problem, target, options.tuning)
    except CannotRun as refusal:
        return Plan(*subject, False, False, str(refusal), notes=notes)
    variant = plan.schedule.variant_for(problem.tokens or 0)
    kernel = kernel_for(target.kernels, op.pattern(), variant)
    return Plan(
        *subject,
        True,
        *select(op, plan, options, facts),
        rule=plan.rule or kernel.rule or kernel.name,
        kernel=kernel.name,
        workgroup=kernel.workgroup(target),
        grid=kernel.grid(problem.sizes),
        params=_params(pattern, kernel, problem, target),
        approximation=kernel.approximation,
        resources=kernel.resources(problem, target),
        roofline=roofline(op, kernel, problem, target),
        notes=notes,
    )


def _params(pattern: str, kernel: Kernel, problem: Problem[Any], target: Target) -> dict[str, Any]:
    """The kernel's own, and those that every plan of its op has, whatever the kernel."""
    params, (rows, channels), x = kernel.variant.params, kernel.tile, problem.operands["x"]
    inputs, (_, width) = x.shape[-1] or 1, kernel.results(problem.sizes)[0]
    threads = target.limits.lanes * params["warps"] if isinstance(target, GpuTarget) else 1
    loads = ceil_div(params.get("depth", 1) * x.element_bytes, threads * VECTOR_BYTES)
    common: dict[str, Any] = {"tile": kernel.tile}
    match pattern:
        case "linear" if isinstance(kernel, LaneSplit):
            common |= {"rows_per_wave": channels // kernel.workgroup_y, "unroll": 1}
        case "linear":
            common |= {"rows_per_wave": params.get("register_channels", channels), "unroll": loads}
        case "router":
            common = {"tile": (rows, channels, params.get("depth", inputs)), "split_k": 1}
        case "rms_norm" | "layer_norm" if "chunk" in params:
            steps = ceil_div(inputs, params["chunk"])
            common["elements_per_thread"] = ceil_div(rows * params["chunk"] * steps, threads)
        case "gated_mlp":
            subtile = MATRIX_TILE if isinstance(kernel, Gemm) else 1
            bank = target.limits.bank_values if isinstance(target, BankedTarget) else 1
            groups = group_sizes(ceil_div(width, bank), channels // bank)
            common |= {"subtiles": rows // subtile, "groups": groups}
    return common | params


def _text(value: Any) -> str:
    if isinstance(value, list):
        runs = [(size, len(list(run))) for size, run in itertools.groupby(value)]
        parts = (
            f"{count} of {size}" if count > 8 else ", ".join([str(size)] * count)
            for size, count in runs
        )
        return f"[{', '.join(parts)}]"
    return " x ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _time(microseconds: float | None) -> str:
    return "the rate is not known" if microseconds is None else f"{microseconds:.3g} us"


class LoneFacts(Facts):
    """Images are channels-last, and all else is contiguous."""

    def __init__(self, cuda_graphs: bool) -> None:
        self.cuda_graphs = cuda_graphs

    def contiguous_axis(self, value: SSAValue) -> int | None:
        is_image = any(isinstance(use.operation, PointwiseConv) for use in value.uses)
        return 1 if is_image and type_of(value).rank == 4 else super().contiguous_axis(value)


def lone_op(pattern: str, given: Mapping[str, Any]) -> FusedOp[Any]:
    pattern = str(pattern).lower().replace("-", "_")
    require_known("op", [pattern], _BUILDERS)
    parameters = inspect.signature(_BUILDERS[pattern]).parameters
    require_known(f"argument of {pattern}", given, parameters)
    if missing := [n for n, p in parameters.items() if p.default is p.empty and n not in given]:
        raise ValueError(f"{pattern} needs {', '.join(missing)}")
    return _BUILDERS[pattern](**{name: _checked(name, value) for name, value in given.items()})


def _checked(name: str, value: Any) -> Any:
    if name in ("dtype", "weight_dtype", "activation", "weight_format"):
        known = {"activation": ACTIVATIONS, "weight_format": _FORMATS}.get(name, KERNEL_DTYPES)
        require_known(name, [word := str(value).lower()], known)
        return word
    if name == "bias":
        if not isinstance(value, bool):
            raise ValueError(f"bias is {value!r}: use True or False")
        return value
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    least = 0 if name == "tokens" else 1
    if not is_integer or not least <= int(value) <= _LARGEST:
        raise ValueError(f"{name} is {value!r}: use an integer from {least} to 2^24")
    return int(value)


def _inputs(dtype: str, *shapes: Sequence[int]) -> list[SSAValue]:
    return [core.Input.of((), [TensorType.of(shape, dtype)]).result for shape in shapes]


def _steps(activation: Activation | None, dtype: KernelDType) -> tuple[Step, ...]:
    return (Step(activation, dtype),) if activation else ()


def _weight(
    matrix: tuple[int, int], dtype: KernelDType, name: str | None, group_size: int | None
) -> tuple[Format, list[SSAValue]]:
    if not name and group_size:
        raise ValueError("group_size is for a quantised weight: give a weight_format too")
    if not name:
        return DENSE, _inputs(dtype, matrix)
    (stored, bits, usual), (outputs, inputs) = _FORMATS[name], matrix
    group = group_size or usual or inputs
    scheme = in_rows(matrix, stored, bits, (1, group), 8 if name == "int4" else 0)
    if name == "nf4":
        scheme = replace(scheme, name=name, codes=Lookup(NF4, scheme.stored_codes))
    codes = _inputs(stored, (outputs, ceil_div(inputs * bits, 8)))
    return Quantised(scheme, dtype), codes + _inputs(dtype, (outputs, ceil_div(inputs, group)))


def _linear(
    tokens: int,
    in_features: int,
    out_features: int,
    dtype: KernelDType = "bf16",
    bias: bool = False,
    activation: Activation | None = None,
    weight_format: str | None = None,
    group_size: int | None = None,
) -> Linear:
    format, parts = _weight((out_features, in_features), dtype, weight_format, group_size)
    layer = Layer(dtype, "out_in", bias, epilogue=_steps(activation, dtype), format=format)
    x, *addend = _inputs(dtype, (tokens, in_features), *[(out_features,)] * bias)
    return Linear.from_operands(LinearAttrs((layer,)), [x, *parts, *addend])


def _router(
    tokens: int,
    in_features: int,
    out_features: int,
    dtype: KernelDType = "bf16",
    weight_dtype: KernelDType = "fp32",
) -> Router:
    if dtype == "fp32":
        raise ValueError("a router's dtype is that of its activation: use bf16 or fp16")
    x = _inputs(dtype, (tokens, in_features))
    weight = _inputs(weight_dtype, (out_features, in_features))
    return Router.from_operands(RouterAttrs((Layer("fp32", "out_in"),)), x + weight)


def _pointwise_conv(
    in_channels: int,
    out_channels: int,
    height: int,
    width: int,
    dtype: KernelDType = "fp16",
    batch: int = 1,
    bias: bool = False,
    activation: Activation | None = None,
) -> PointwiseConv:
    shapes = (batch, in_channels, height, width), (out_channels, in_channels, 1, 1)
    attrs = PointwiseConvAttrs(dtype, bias, _steps(activation, dtype))
    return PointwiseConv.from_operands(attrs, _inputs(dtype, *shapes, *[(out_channels,)] * bias))


def _gated_mlp(
    tokens: int,
    hidden: int,
    intermediate: int,
    dtype: KernelDType = "bf16",
    activation: Activation = "silu",
    weight_format: str | None = None,
    group_size: int | None = None,
) -> GatedMlp:
    (format, gate), (_, up) = (
        _weight((intermediate, hidden), dtype, weight_format, group_size) for _ in range(2)
    )
    layer = Layer(dtype, "out_in", format=format)
    layers = replace(layer, epilogue=_steps(activation, dtype)), layer
    operands = [*_inputs(dtype, (tokens, hidden)), *gate, *up]
    return GatedMlp.from_operands(GatedMlpAttrs(layers, dtype=dtype), operands)


def _routed_experts(
    tokens: int,
    hidden: int,
    intermediate: int,
    experts: int,
    top_k: int,
    dtype: KernelDType = "bf16",
    activation: Activation = "silu",
    weight_format: str | None = None,
    group_size: int | None = None,
) -> RoutedExperts:
    operands = _inputs(dtype, (tokens, hidden)) + _inputs("int64", pairs := (tokens, top_k))
    operands, layers = operands + _inputs(dtype, pairs), list[Layer]()
    for outputs, inputs in ((intermediate, hidden), (intermediate, hidden), (hidden, intermediate)):
        format, parts = _weight((experts * outputs, inputs), dtype, weight_format, group_size)
        operands += parts if weight_format else _inputs(dtype, (experts, outputs, inputs))
        steps = () if layers else _steps(activation, dtype)
        layers.append(Layer(dtype, "out_in", epilogue=steps, format=format))
    attrs = RoutedExpertsAttrs(experts, tuple(layers), dtype, dtype)
    return RoutedExperts.from_operands(attrs, operands)


def _rms_norm(
    tokens: int, hidden: int, dtype: KernelDType = "bf16", weight_dtype: KernelDType | None = None
) -> RmsNorm:
    operands = _inputs(dtype, (tokens, hidden)) + _inputs(weight_dtype or dtype, (hidden,))
    return RmsNorm.from_operands(NormAttrs(dtype, 1e-6, weight=True), operands)


def _layer_norm(
    tokens: int, hidden: int, dtype: KernelDType = "bf16", weight_dtype: KernelDType | None = None
) -> LayerNorm:
    vectors = _inputs(weight_dtype or dtype, (hidden,), (hidden,))
    attrs = NormAttrs("fp32", 1e-5, weight=True, centred=True, epilogue=(Step("add", dtype),))
    return LayerNorm.from_operands(attrs, _inputs(dtype, (tokens, hidden)) + vectors)


def _rope(tokens: int, heads: int, head_size: int, dtype: KernelDType = "bf16") -> Rope:
    if head_size % 2:
        raise ValueError(f"head_size is {head_size}, and channels rotate in pairs")
    operands = _inputs(dtype, (heads, tokens, head_size), *[(tokens, head_size)] * 2)
    return Rope.from_operands(RopeAttrs((Rotated(dtype),), head_size // 2), operands)


def _decode_attention(
    heads: int,
    kv_heads: int,
    head_size: int,
    cache_length: int,
    tokens: int = 1,
    batch: int = 1,
    dtype: KernelDType = "bf16",
) -> DecodeAttention:
    if heads % kv_heads:
        raise ValueError(f"{heads} heads cannot share {kv_heads} kv_heads evenly")
    if tokens > cache_length:
        raise ValueError(f"{tokens} tokens do not fit a cache_length of {cache_length}")
    new, cache = ((batch, kv_heads, count, head_size) for count in (tokens, cache_length))
    operands = [
        *_inputs(dtype, (batch, heads, tokens, head_size), new, new),
        *_inputs("int64", (tokens,)),
        *_inputs("bool", (batch, 1, tokens, cache_length)),
        *_inputs(dtype, cache, cache),
    ]
    softmax, hides = core.Softmax(head_size**-0.5), core.Filling(where=False)
    attrs = DecodeAttentionAttrs(dtype, softmax, masked=True, fill=hides)
    return DecodeAttention.from_operands(attrs, operands)


_BUILDERS: dict[str, Callable[..., FusedOp[Any]]] = {
    "linear": _linear,
    "router": _router,
    "pointwise_conv": _pointwise_conv,
    "gated_mlp": _gated_mlp,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "rope": _rope,
    "decode_attention": _decode_attention,
    "routed_experts": _routed_experts,
}
