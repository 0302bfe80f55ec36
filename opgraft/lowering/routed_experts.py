"""Plans `fused.routed_experts`, whose time is that of reading the chosen experts, and `routing`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from opgraft.common.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.families import MATRIX_TILE
from opgraft.declarations.kernel import KERNELS, Kernel
from opgraft.declarations.linear.cpu import AddCodes
from opgraft.declarations.linear.triton import DenseMma, Gemm, Gemv
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.declarations.routed_experts import (
    ExpertsDenseMma,
    ExpertsGemm,
    ExpertsGemv,
    Mixture,
    as_linear,
)
from opgraft.declarations.routing import CpuRouting, TritonRouting
from opgraft.ir.fused.routed_experts import RoutedExpertsAttrs
from opgraft.ir.fused.routing import RoutingAttrs
from opgraft.ir.schedule import Schedule
from opgraft.ir.weights import Quantised
from opgraft.lowering.linear import cpu, gpu, quantised
from opgraft.lowering.linear.weight import Stacked, unknown_gain, weight_of
from opgraft.lowering.plan import Plan, by_tokens, cost_benefit, only, warps_within
from opgraft.targets.schema import CpuTarget, GpuTarget

_TALLEST = 16
_CPU_TOKENS = 4
"""A task takes all tokens of its expert, so many at a time. Few tokens share an expert."""
_MOST_EXPERTS, _MOST_CHOSEN = 4096, 64
_SCORES_PER_THREAD = 16
_WIDE_TILE, _STEP_BYTES = 64, 256
_DOWN_CHANNELS, _EARLY_STEPS = 2, 3


def plan_routing(problem: Problem[RoutingAttrs], target: CpuTarget | GpuTarget) -> Plan:
    experts, limits = problem.sizes.shapes["x"][-1], target.limits
    if experts > _MOST_EXPERTS or problem.attrs.top_k > _MOST_CHOSEN:
        raise CannotRun(f"the kernels choose at most {_MOST_CHOSEN} of {_MOST_EXPERTS} experts")
    kernel: Kernel = CpuRouting((1, experts), lanes=limits.lanes)
    if isinstance(target, GpuTarget):
        warps = warps_within(experts / (limits.lanes * _SCORES_PER_THREAD), target.limits)
        launch = target.limits.dependent_launch
        kernel = TritonRouting((1, experts), warps=warps, dependent_launch=launch)
    return _verdict(only(kernel), problem, target, "a top-k and the launches around it")


def plan(problem: Problem[RoutedExpertsAttrs], target: CpuTarget | GpuTarget) -> Plan:
    attrs, mixture = problem.attrs, Mixture.of(problem.sizes)
    if mixture.top_k > _MOST_CHOSEN:
        raise CannotRun(f"the kernels take at most {_MOST_CHOSEN} experts for a token")
    if len({type(layer.format) for layer in attrs.layers}) > 1:
        raise CannotRun("only some of its weights are quantised")
    phases = [as_linear(problem, is_down) for is_down in (False, True)]
    outputs = mixture.first_outputs, mixture.width
    # As one token reads them.
    weights = [
        weight_of(own)._replace(out_features=mixture.top_k * count * own.attrs.rows_per_channel)
        for own, count in zip(phases, outputs, strict=True)
    ]
    choose: Callable[[int], Kernel]
    if isinstance(attrs.layers[0].format, Quantised):
        layers = zip(phases, weights, outputs, strict=True)
        choose = partial(_composed, [quantised.kernels(*own, target) for own in layers], outputs)
    elif isinstance(target, CpuTarget):
        choose = partial(_composed, [partial(_on_cpu, w, target) for w in weights], outputs)
    else:
        choose = partial(_on_gpu, weights, mixture, target)
    schedule = by_tokens(problem, choose, _CPU_TOKENS if target.kernels == "cpu" else _TALLEST)
    if reason := unknown_gain(phases[0]) or unknown_gain(phases[1]):
        return Plan(schedule, False, reason, can_be_timed=False)
    if isinstance(target, GpuTarget) and attrs.norm:
        takes_norm = problem.tokens == 1 and schedule.variant_for(1).kernel != ExpertsGemm.name
        if not takes_norm:
            return Plan(schedule, False, "a norm is faster in a launch of its own here")
    return _verdict(schedule, problem, target, "the launches that sort, copy and weigh")


def _verdict(
    schedule: Schedule, problem: Problem[Any], target: CpuTarget | GpuTarget, what: str
) -> Plan:
    gains = target.preferences.routed_experts
    if problem.tokens is None:
        return Plan(schedule, False, "the token count is not known in advance")
    saved_us = gains.saved_us[problem.operands["x"].dtype]
    verdict = cost_benefit(schedule, saved_us, what, problem.call_overhead_us)
    return verdict._replace(max_tokens=gains.max_tokens, can_be_timed=False)


def _composed(
    choosers: list[Callable[[int], Any]], outputs: tuple[int, int], tokens: int
) -> Kernel:
    first, down = (choose(tokens) for choose in choosers)
    if type(first) is not type(down):
        raise CannotRun("its weights differ in their types or layouts")
    if isinstance(first, AddCodes):
        panel = first.panel_channels
        if down.panel_channels != panel or any(count % panel for count in outputs):
            raise CannotRun(f"an expert's output channels are no multiple of {panel}")
    kinds: Any = KERNELS[first.family, "routed_experts"].values()
    return next(kind for kind in kinds if kind.kind is type(first)).of(first, down)  # type: ignore[no-any-return]


def _on_cpu(weight: Stacked, target: CpuTarget, tokens: int) -> Kernel:
    """A tile holds both of each pair of channels that take turns."""
    kernel = cpu.kernel(weight, target, tokens)
    step = 2 * kernel.multiples()[1]
    return replace(kernel, tile=(tokens, step * ceil_div(kernel.tile[1], step)))


def _on_gpu(weights: list[Stacked], mixture: Mixture, target: GpuTarget, tokens: int) -> Kernel:
    lie_across = not any(weight.k_contiguous for weight in weights)
    fit = target.preferences.register_bytes and all(gpu.can_mma(own, target) for own in weights)
    if tokens == 1 and lie_across and fit:
        return ExpertsDenseMma.of(*(_dense_mma(weight, target) for weight in weights))
    if tokens > 1 or not all(weight.k_contiguous for weight in weights):
        return ExpertsGemm.of(*(_gemm(weight, target) for weight in weights))
    (first, down), limits, preferences = weights, target.limits, target.preferences
    gemv = gpu.gemv(first, target, 1)
    gemv = replace(gemv, tile=(1, max(gemv.tile[1], mixture.first_outputs // mixture.inner)))
    warps = warps_within(preferences.warps, limits)
    step = warps * limits.lanes * preferences.weights_per_thread
    rows = power_of_two_at_least(mixture.top_k) * _DOWN_CHANNELS
    block_k = min(power_of_two_at_most(step / rows), power_of_two_at_least(down.in_features))
    summing = Gemv(
        (1, _DOWN_CHANNELS),
        block_k=block_k,
        fold=1,
        warps=warps,
        dependent_launch=limits.dependent_launch,
    )
    steps = min(ceil_div(down.in_features, block_k), _EARLY_STEPS)
    return ExpertsGemv.of(gemv, summing, early_steps=steps)


def _dense_mma(weight: Stacked, target: GpuTarget) -> DenseMma:
    """Few tiles get more warps each."""
    limits, channels = target.limits, _WIDE_TILE // weight.rows_per_channel
    are_few = weight.out_features < 2 * _WIDE_TILE * limits.compute_units
    warps = warps_within(target.preferences.warps * (1 + are_few), limits)
    launch, chunk = limits.dependent_launch, weight.norm_chunk(target, 1, warps)
    return DenseMma((1, channels), steps=1, warps=warps, dependent_launch=launch, chunk=chunk)


def _gemm(weight: Stacked, target: GpuTarget) -> Gemm:
    """Short steps in a deep pipeline, since many workgroups end at once and others are short."""
    limits, preferences = target.limits, target.preferences
    rows = _WIDE_TILE * weight.rows_per_channel + MATRIX_TILE
    longest, _ = gpu.pipeline(weight.bytes_of(rows), weight.in_features, target)
    block_k = max(min(longest, weight.count_in(_STEP_BYTES)), MATRIX_TILE)
    stages = min(preferences.stages + 1, limits.shared_bytes // weight.bytes_of(rows * block_k))
    warps = warps_within(preferences.warps, limits)
    return Gemm(
        (MATRIX_TILE, _WIDE_TILE),
        block_k=block_k,
        split_k=1,
        stages=1 if weight.normed and not preferences.pipelines_norm else max(stages, 1),
        warps=warps,
        dependent_launch=limits.dependent_launch,
        chunk=weight.norm_chunk(target, MATRIX_TILE, warps),
    )
