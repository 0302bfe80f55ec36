"""vLLM's rule for Xe2. Its authors list no choices: the table was worked out from the rule."""

import math

import pytest
import torch
from descriptors import extending

import opgraft

POLICIES = {"default": (128, 256), "medium": (64, 128), "small": (32, 64)}
SHAPES = [(192, 4096), (128, 6144), (256, 3072)]
DERIVED = {
    1: ["small 8 24", "small 12 24", "small 6 24"],
    32: ["small 8 24", "small 12 24", "small 6 24"],
    64: ["small 4 24", "small 6 24", "small 3 24"],
    127: ["small 2 24"],
    128: ["medium 4 24", "medium 4 16", "medium 2 16"],
    129: ["small 2 30"],
    256: ["medium 2 24", "medium 2 16", "medium 1 16"],
    512: ["default 1 12", "medium 1 16", "default 1 16"],
    1024: ["default 1 24", "default 1 16", "default 1 32"],
    16384: ["default 1 384", "default 1 256", "default 1 512"],
}


def plan(tokens, shape, target="arc-b60", **more):
    sizes = dict(tokens=tokens, out_features=shape[0], in_features=shape[1])
    return opgraft.plan("router", target=target, **sizes, **more)


@pytest.mark.parametrize(
    ("tokens", "shape", "expected"),
    [(tokens, *pair) for tokens, row in DERIVED.items() for pair in zip(SHAPES, row, strict=False)],
)
def test_the_policy_the_split_and_the_workgroups(tokens, shape, expected):
    policy, split_k, workgroups = expected.split()
    chosen, (height, threads) = plan(tokens, shape), POLICIES[policy]
    assert (chosen.selected, chosen.rule) == (True, f"{policy} tile policy")
    assert (chosen.params["tile"], chosen.params["split_k"]) == ((height, 64, 64), int(split_k))
    assert (chosen.workgroup, math.prod(chosen.grid)) == ((threads, 1, 1), int(workgroups))
    assert chosen.params["stages"] == 2 and "two bf16 terms" in chosen.approximation


def test_a_row_with_no_whole_slices_is_not_split():
    assert plan(1, (192, 4100)).params["split_k"] == 1


@pytest.mark.parametrize(
    ("shape", "more", "cause"),
    [
        ((190, 4096), {}, "a multiple of 4"),
        ((192, 4096), {"weight_dtype": "bf16"}, "an fp32 weight"),
        ((192, 4096), {"dtype": "fp16"}, "a bf16 activation"),
    ],
)
def test_what_breaks_a_precondition_is_left(shape, more, cause):
    chosen = plan(64, shape, **more)
    assert not chosen.selected and cause in chosen.reason


def test_other_devices_and_exact_sums_do_not_use_it():
    assert "policy" not in plan(64, SHAPES[0], target="h100").rule
    exact = plan(64, SHAPES[0], approximate=False)
    assert exact.legal and not exact.approximation


def test_the_choice_follows_the_core_count(tmp_path):
    larger = plan(
        512, SHAPES[0], target=extending(tmp_path, "arc-b60", {"limits.compute_units": 64})
    )
    assert (larger.rule, larger.params["split_k"]) == ("medium tile policy", 2)


def test_a_dynamic_count_gets_the_choice_of_each_static_one():
    def router(x, weight):
        return x.float() @ weight.T

    x, weight = torch.ones(9, 4096).bfloat16(), torch.ones(192, 4096)
    torch._dynamo.mark_dynamic(x, 0)
    schedule = opgraft.explain(router, x, weight, target="arc-b60").sites[0].schedule
    for tokens in range(1, 700):
        variant, static = schedule.variant_for(tokens), plan(tokens, SHAPES[0]).params
        assert (variant.tile, variant.params["split_k"]) == (static["tile"][:2], static["split_k"])
