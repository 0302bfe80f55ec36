"""The schedules of devices that are not here, and the tuner's candidates, on our own kernels."""

import itertools
import random

import pytest
import torch
from devices import HAS_GPU, device_of, needs_gpu
from launching import one_layer, planned, run_kernel, run_planned
from lone_problems import PROBLEMS, assert_near_expansion, operands_for
from msgspec.structs import replace

import opgraft
from opgraft.autotune.candidates import Candidates
from opgraft.autotune.sites import Site
from opgraft.declarations.kernel import kernel_for
from opgraft.hosts.fx.sizes import RealStrides
from opgraft.ir.fused.linear import Linear, Router, RouterAttrs
from opgraft.kernels.instances import instantiate
from opgraft.lowering.planners import plan_by_rule
from opgraft.pipeline.lone_ops import lone_op
from opgraft.pipeline.lower import problem_of
from opgraft.pipeline.options import Options
from opgraft.runtime import specs
from opgraft.targets.catalog import built_in_names, load_target

TRITON = [name for name in built_in_names() if load_target(name).kernels == "triton"]


@pytest.mark.parametrize("pattern", PROBLEMS)
@pytest.mark.parametrize("target", [name for name in TRITON if name != "h100"])
def test_a_gpus_schedule_is_right_and_launches_what_its_plan_says(target, pattern):
    lone = lone_op(pattern, PROBLEMS[pattern])
    tensors = operands_for(lone, target)
    op = planned(type(lone), lone.attrs, tensors, target)
    results = run_planned(op, tensors)
    assert_near_expansion(results, op, tensors)

    views = specs.views_of(op, specs.layouts_of(tensors + results))
    kernel = kernel_for("triton", pattern, op.schedule.variants[0])
    plan = opgraft.plan(pattern, target=target, policy="always", **PROBLEMS[pattern])
    assert instantiate(op.attrs, kernel, views)[0].launch.grid == plan.grid


def test_neons_schedule_is_right():
    op = lone_op("linear", PROBLEMS["linear"])
    tensors = operands_for(op, "arm-neon")
    assert_near_expansion(run_kernel(Linear, op.attrs, tensors, "arm-neon"), op, tensors)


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
    facts = RealStrides(dict(zip(op.operands, tensors, strict=True)))
    problem = problem_of(op, descriptor, Options(), facts)
    ruled = plan_by_rule(pattern, problem, descriptor)
    candidates = Candidates(Site(op, problem, ruled, problem.tokens, descriptor, True, "", None))
    assert candidates.ruled.variant == op.schedule.variants[0]

    variants = [candidate.variant for candidate in candidates.take(10_000)]
    assert len(set(map(repr, variants))) == len(variants) > 0 and not candidates.take(1)
    uses = (
        use
        for v in variants
        for use in kernel_for(descriptor.kernels, pattern, v).resources(problem, descriptor)
    )
    assert all(use.limit is None or use.used <= use.limit for use in uses)
    for variant in random.Random(0).sample(variants, min(count, len(variants))):
        op.schedule = replace(op.schedule, variants=(variant,))
        assert_near_expansion(run_planned(op, tensors), op, tensors)
