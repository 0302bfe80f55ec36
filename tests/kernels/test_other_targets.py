"""The schedules of devices that are not here, and the tuner's candidates, on our own kernels."""

import itertools
import random
from unittest import mock

import pytest
import torch
from devices import HAS_GPU, device_of, needs_gpu
from launching import one_layer, planned, run_kernel, run_planned
from lone_problems import (
    PROBLEMS,
    assert_near_expansion,
    limits_passed,
    operands_for,
    workgroups_for,
)
from msgspec.structs import replace

import opgraft
from opgraft.autotune.search import Candidates
from opgraft.autotune.sites import Site
from opgraft.hosts.fx.sizes import RealStrides
from opgraft.ir.fused.linear import Linear, Router, RouterAttrs
from opgraft.lowering.planners import plan_by_rule
from opgraft.pipeline.lower import problem_of
from opgraft.pipeline.options import Options
from opgraft.pipeline.planning import LoneFacts, lone_op
from opgraft.runtime import launch
from opgraft.targets.catalog import built_in_names, load_target

TRITON = [name for name in built_in_names() if load_target(name).kernels == "triton"]


def run_and_watch(op, tensors):
    """Returns the results, and the grid that Triton is given for each launch."""
    from triton.compiler import CompiledKernel
    from triton.runtime.interpreter import InterpretedFunction

    kind = CompiledKernel if HAS_GPU else InterpretedFunction
    launch.forget()
    with mock.patch.object(kind, "__getitem__", autospec=True, side_effect=kind.__getitem__) as spy:
        return run_planned(op, tensors), [call.args[1] for call in spy.call_args_list]


@pytest.mark.parametrize("pattern", PROBLEMS)
@pytest.mark.parametrize("target", [name for name in TRITON if name != "h100"])
def test_a_gpus_schedule_is_right_and_launches_what_its_plan_says(target, pattern):
    lone = lone_op(pattern, PROBLEMS[pattern])
    tensors = operands_for(lone, target)
    op = planned(type(lone), lone.attrs, tensors, target)
    results, grids = run_and_watch(op, tensors)
    assert_near_expansion(results, op, tensors)

    plan = opgraft.plan(pattern, target=target, policy="always", **PROBLEMS[pattern])
    params, main = plan.params, plan.params.get("split_first", 0)
    assert len(grids) == main + 1 + (params.get("split_k", 1) > 1)
    workgroups = workgroups_for(PROBLEMS[pattern], params["tile"], params)
    assert grids[main] == plan.grid == (workgroups, 1, 1)


@pytest.mark.parametrize(
    ("outputs", "tokens", "inputs", "units"),
    [
        (9, 1, 8, 2),
        (10, 2, 64, 1),
        (11, 3, 64, 3),
        (257, 3, 520, 3),
        (257, 1, 1032, 4),
        (40, 9, 16, 2),
    ],
)
def test_a_persistent_grid_covers_sliced_rows_and_adds_the_addend(outputs, tokens, inputs, units):
    """The last case has more tokens than were planned for."""
    target = load_target("mi355x")
    target = replace(target, limits=replace(target.limits, compute_units=units))
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    wider = (
        torch.randn(rows, cols + 8).to(device_of("mi355x"), torch.bfloat16) for rows, cols in shapes
    )
    x, weight, addend = tensors = [tensor[:, :-8] for tensor in wider]
    attrs = one_layer("bf16", "out_in", addend=True, alpha=2.0, beta=0.5)
    op = planned(Linear, attrs, [x[:4], weight, addend[:4]], target)
    (variant,) = op.schedule.variants
    assert (variant.kernel, variant.params["workgroups"]) == ("wave_split_k", units)
    assert_near_expansion(run_planned(op, tensors), op, tensors)


XE2_SWEEP = itertools.product(
    (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096, 8192), (128, 192, 256), (3072, 4096, 6144)
)


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [
        (32, 128, 1536),
        *(pytest.param(*case, marks=[pytest.mark.exhaustive, needs_gpu]) for case in XE2_SWEEP),
    ],
)
def test_the_router_policies_meet_their_authors_tolerances(tokens, outputs, inputs):
    """Few tokens are pooled over calls, or one logit near zero would decide the mean."""
    rows = (max(tokens, 256 if HAS_GPU else 0), outputs)
    x, weight = (torch.randn(n, inputs, device=device_of("arc-b60")) / 8 for n in rows)
    attrs, calls = RouterAttrs(one_layer("fp32", "out_in").layers), x.bfloat16().split(tokens)
    ours = torch.cat([run_kernel(Router, attrs, [part, weight], "arc-b60")[0] for part in calls])
    theirs = x.bfloat16().float() @ weight.T
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    errors = (ours - theirs).abs()
    assert errors.max() < 1e-4 and (errors / (theirs.abs() + 1e-6)).mean() < 1e-4


def candidates_for(op, facts, target):
    problem = problem_of(op, target, Options(), facts)
    ruled = plan_by_rule(op.pattern(), problem, target)
    return Candidates(Site(op, problem, ruled, problem.tokens, target, True, "", None))


def limits_passed_by(variants, *subject):
    return {what for v in variants for what in limits_passed(*subject, v.kernel, v.tile, v.params)}


@pytest.mark.parametrize("pattern", PROBLEMS)
@pytest.mark.parametrize(
    ("target", "count"),
    [
        ("h100", 4),
        ("x86-avx2", 1),
        *(
            pytest.param(name, 40, marks=pytest.mark.exhaustive)
            for name in ("h100", "mi355x", "x86-avx2")
        ),
    ],
)
def test_the_tuners_candidates_are_legal_and_right(target, count, pattern):
    lone, descriptor = lone_op(pattern, PROBLEMS[pattern]), load_target(target)
    tensors = operands_for(lone, target)
    op = planned(type(lone), lone.attrs, tensors, target)
    candidates = candidates_for(
        op, RealStrides(dict(zip(op.operands, tensors, strict=True))), descriptor
    )
    assert candidates.untuned.variant == op.schedule.variants[0]

    variants = [candidate.variant for candidate in candidates.take(10_000)]
    assert len(set(map(repr, variants))) == len(variants) > 0 and not candidates.take(1)
    assert not limits_passed_by(variants, descriptor, pattern, PROBLEMS[pattern])
    for variant in random.Random(0).sample(variants, min(count, len(variants))):
        op.schedule = replace(op.schedule, variants=(variant,))
        assert_near_expansion(run_planned(op, tensors), op, tensors)


LARGE = {
    "linear": dict(tokens=64, in_features=4096, out_features=4096),
    "gated_mlp": dict(tokens=64, hidden=4096, intermediate=4096),
    "router": dict(tokens=256, in_features=4096, out_features=256),
    "pointwise_conv": dict(in_channels=512, out_channels=512, height=56, width=56),
    "rms_norm": dict(tokens=64, hidden=8192),
}


@pytest.mark.parametrize(
    ("name", "changes", "limit", "patterns"),
    [
        ("h100", {"threads_per_workgroup": 128}, "threads", [*LARGE]),
        ("h100", {"shared_bytes": 32768}, "shared bytes", [*LARGE][:-1]),
        (
            "h100",
            {"registers_per_thread": 64},
            "registers",
            ["linear", "gated_mlp", "pointwise_conv"],
        ),
        ("x86-avx2", {"vector_registers": 8}, "registers", [*LARGE]),
    ],
)
def test_the_tuner_keeps_within_a_limit_that_binds(name, changes, limit, patterns):
    """The small problems above come near few limits."""
    roomy = load_target(name)
    cramped = replace(roomy, limits=replace(roomy.limits, **changes))
    for pattern in patterns:
        op, passed = lone_op(pattern, LARGE[pattern]), []
        for target in (roomy, cramped):
            variants = [c.variant for c in candidates_for(op, LoneFacts(True), target).take(150)]
            assert variants
            passed.append(limits_passed_by(variants, cramped, pattern, LARGE[pattern]))
        assert passed == [{limit}, set()], pattern
