"""Mixtures of experts as transformers and others spell them, and what looks like one and is not."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from both_hosts import Model, assert_left, judged, without_codegen
from devices import DEVICES, DTYPES, device_of
from grafting import run_grafted
from mixtures import (
    FAMILIES,
    IMPLEMENTATIONS,
    batched,
    deepseek_rule,
    family,
    given_ids,
    grouped,
    routed_by,
    softmax_rule,
    stacks,
    swiglu,
)

import opgraft
from opgraft.runtime import launch
from opgraft.testing import NotEquivalent, assert_equivalent

EXPERTS, BOTH = {"routed_experts": 1}, {"routing": 1, "routed_experts": 1}
IDS = [[0, 3], [2, 1], [3, 2]]
MODELS = [*itertools.product(FAMILIES, IMPLEMENTATIONS)]


def built(name, implementation, dtype, tokens, device):
    entry, dtype = family(name, implementation), DTYPES[dtype]
    return entry.build(dtype).to(device), *(t.to(device) for t in entry.inputs(tokens, dtype))


@pytest.mark.parametrize(("name", "implementation"), MODELS)
def test_each_family(name, implementation):
    model, *inputs = built(name, implementation, "fp32", 3, DEVICES[-1])
    result, report = run_grafted(model, *inputs)
    assert {pattern: report.fused[pattern] for pattern in BOTH} == BOTH
    torch.testing.assert_close(result, model(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("tokens", "dynamic"), [(1, False), (24, True)])
@pytest.mark.parametrize(("name", "implementation"), MODELS)
def test_each_family_in_bf16_through_inductor(name, implementation, tokens, dynamic, device):
    model, *inputs = built(name, implementation, "bf16", tokens, device)
    assert_equivalent(model, *inputs, expect=BOTH, dynamic=dynamic)


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        pytest.param(*own, marks=[pytest.mark.exhaustive] * (own != ("GptOss", "grouped_mm")))
        for own in MODELS
    ],
)
def test_each_family_as_a_program(name, implementation):
    model, *inputs = built(name, implementation, "bf16", 3, DEVICES[-1])
    assert_equivalent(torch.export.export(model, tuple(inputs)), expect=BOTH)


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize(
    ("name", "implementation"), [("DeepseekV3", "batched_mm"), ("GptOss", "grouped_mm")]
)
def test_any_token_count_and_floats_that_are_inputs(name, implementation, target):
    block = built(name, implementation, "fp32", 1, device_of(target))[0].model.model.layers[0].mlp
    x = torch.randn(2, 2, 128, device=device_of(target))
    result, report = run_grafted(block, x, dynamic=True, target=target)
    assert {pattern: report.fused[pattern] for pattern in BOTH} == BOTH
    torch.testing.assert_close(result, block(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss"])
def test_a_program_for_any_token_count_keeps_no_grouped_matmul(name):
    block = built(name, "grouped_mm", "bf16", 1, "cpu")[0].model.model.layers[0].mlp
    x, sizes = torch.randn(1, 3, 128).bfloat16(), [{1: torch.export.Dim("tokens", max=8)}]
    program = torch.export.export(block, (x,), dynamic_shapes=sizes)
    assert_equivalent(program, x.repeat(1, 2, 1), expect=BOTH)
    assert "grouped_mm" not in opgraft.rewrite(program, policy="always").graph_module.code


def halves(function):
    return lambda h: function(*h.chunk(2, -1))


INNER = {
    "the gate second": halves(lambda up, gate: F.gelu(gate) * up),
    "clamped before": halves(lambda gate, up: F.silu(gate.clamp(max=0.5)) * up.clamp(-1, 1)),
    "clamped in fp32": halves(
        lambda gate, up: F.silu(gate.float().clamp(max=0.5)).to(up.dtype) * up
    ),
    "clamped after": halves(lambda gate, up: F.silu(gate).clamp(max=0.5) * up),
    "no gate": lambda h: F.relu(h[:, 24:]),
}


@pytest.mark.parametrize("inner", INNER)
def test_other_activations(inner):
    judged("fx", *given_ids(partial(grouped, inner=INNER[inner]), IDS), expect=EXPERTS)


def test_a_gate_and_an_up_projection_of_their_own():
    def forward(x, ids, weights, gate, up, down):
        flat, rows = ids.flatten(), x[:, None].expand(-1, 2, -1).reshape(-1, 1, 32)
        rows = (F.silu(rows @ gate[flat].mT) * (rows @ up[flat].mT)) @ down[flat].mT
        return (rows.view(-1, 2, 32) * weights[..., None]).sum(1)

    own = stacks()
    gate, up = (half.contiguous() for half in own["first"].chunk(2, 1))
    judged("fx", *given_ids(forward, IDS, gate=gate, up=up, down=own["down"]), expect=EXPERTS)


def test_one_expert_for_one_token_as_a_gpu_gets_it():
    def forward(x, ids, weights, first, down):
        rows = swiglu((first[ids.flatten()].squeeze(0) @ x.view(-1, 1)).view(1, -1))
        rows = rows @ down[ids.flatten()].mT.squeeze(0)
        return (rows.view(1, 1, -1) * weights[..., None]).sum(1)

    judged("fx", *given_ids(forward, [[2]]), expect=EXPERTS)


def with_hidden(run, *inputs, **weights):
    seen = []
    return run(*inputs, **weights, inner=lambda h: swiglu(seen.append(h) or h)), seen[0].abs().sum()


LEFT = {
    "none of swish, SiLU": partial(batched, inner=halves(lambda gate, up: gate.tanh() * up)),
    "times one of its up": partial(grouped, inner=halves(lambda gate, up: F.silu(gate) + up)),
    "its rows go through": partial(grouped, inner=lambda h: swiglu(h).flip(0)),
    "something else reads": partial(with_hidden, batched),
    "else reads what its experts": partial(with_hidden, grouped),
    "a function of its gate": partial(batched, inner=lambda h: swiglu(h).cumsum(-1)),
    "as under autocast": lambda *inputs, first, down: batched(
        *inputs, lambda ids: first[ids].roll(1, 2), down
    ),
    "are computed": lambda *inputs, first, down: batched(*inputs, first * 2, down),
}


@pytest.mark.parametrize("because", LEFT)
def test_near_misses(because):
    assert_left("fx", *given_ids(LEFT[because], IDS), pattern="routed_experts", because=because)


@torch._inductor.config.patch(pattern_matcher=False)  # torch 2.11 would drop it first.
def test_a_rounding_to_another_type_is_not_dropped():
    run = partial(batched, inner=lambda h: swiglu(h).bfloat16().float().half().float())
    inputs = given_ids(run, IDS, dtype=torch.float32)
    assert_left("fx", *inputs, pattern="routed_experts", because="it rounds to")


def test_groups_that_are_not_those_of_the_ids():
    def forward(x, ids, weights, first, down):
        own, order = ids.flatten().sort()
        ends = own.float().histc(4, 0, 5).cumsum(0, dtype=torch.int32)
        rows = swiglu(torch._grouped_mm(x[order // 2], first.mT, ends))
        rows = torch._grouped_mm(rows, down.mT, ends)
        return (rows.index_put((order,), rows).view(3, 2, -1) * weights[..., None]).sum(1)

    assert_left("fx", *given_ids(forward, IDS), pattern="routed_experts", because="groups do not")


@pytest.mark.parametrize(("rest", "grafted"), [(0, 1), (0.25, 0)])
def test_every_expert_is_skipped_only_if_its_weight_is_zero(rest, grafted):
    def forward(x, logits, first, down):
        top, ids = logits.topk(2)
        weights = torch.full_like(logits, rest).scatter(1, ids, top.softmax(-1))
        rows = swiglu(x.repeat(4, 1).view(4, -1, 32) @ first.mT) @ down.mT
        return (rows * weights.T[..., None]).sum(0)

    model, inputs = Model(forward, **stacks(dtype=torch.float32)), torch.randn(2, 3, 32)
    judged("fx", model, inputs[0], inputs[1, :, :4], expect=BOTH if grafted else {})


def test_an_unknown_rule_stays_and_the_experts_are_grafted():
    def rule(logits):
        ids = (logits + torch.arange(4)).topk(2)[1]
        return ids, F.softplus(logits).gather(1, ids)

    inputs = routed_by(rule), torch.randn(3, 32), torch.randn(3, 4)
    assert_left("fx", *inputs, pattern="routing", because="other scores", beside=EXPERTS)


def test_ids_from_no_top_k_are_reported():
    def rule(logits):
        weights, ids = logits.max(-1, keepdim=True)
        return ids, weights

    inputs = routed_by(rule), torch.randn(3, 32), torch.randn(3, 4)
    assert_left("fx", *inputs, pattern="routing", because="straight from a top-k", beside=EXPERTS)


OTHER_MEANINGS = {
    "a softmax in each group": lambda x: x.view(-1, 2, 2).softmax(-1).view(-1, 4).topk(2)[::-1],
    "a softmax over all tokens": lambda x: x.flatten().softmax(-1).view(-1, 4).topk(2)[::-1],
    "a rounded sum": lambda x: (
        (top := x.softmax(-1).topk(2)).indices,
        top.values / top.values.sum(-1, keepdim=True).bfloat16(),
    ),
}


@pytest.mark.parametrize("rule", OTHER_MEANINGS)
def test_a_step_that_only_looks_known_stays(rule):
    model, inputs = routed_by(OTHER_MEANINGS[rule]), (torch.randn(9, 32), torch.randn(9, 4))
    result, report = run_grafted(model, *inputs)
    assert report.fused == BOTH
    torch.testing.assert_close(result, model(*inputs))


def test_unknown_steps_around_a_top_k_stay():
    def rule(logits):
        weights, ids = F.softplus(logits).sqrt().topk(2)
        return ids, (weights / weights.sum(-1, keepdim=True).clamp(min=0.1)).square()

    report = judged("fx", routed_by(rule), torch.randn(3, 32), torch.randn(3, 4), expect=BOTH)
    assert report.sites[0].problem.endswith(": top 2, normalise")


def quantised(stack):
    """4-bit codes in groups of 8."""
    codes = torch.randint(256, (*stack.shape[:2], stack.shape[2] // 2), dtype=torch.uint8)
    return codes, (torch.rand(*stack.shape[:2], stack.shape[2] // 8) / 16).bfloat16()


def dequantised(codes, scales, ids=slice(None)):
    values = torch.stack([codes[ids] & 15, codes[ids] >> 4], -1).flatten(2).bfloat16() - 8
    return (values.unflatten(2, (-1, 8)) * scales[ids][..., None]).flatten(2)


@pytest.mark.parametrize("host", ["fx", "fx h100"])
@pytest.mark.parametrize("form", ["grouped", "batched", "indexed first"])
def test_quantised_stacks(form, host):
    def forward(x, ids, weights, a, b, c, d):
        own = (partial(dequantised, *parts) for parts in ((a, b), (c, d)))
        own = own if form == "indexed first" else (stack() for stack in own)
        return (grouped if form == "grouped" else batched)(x, ids, weights, *own)

    parts = [part for stack in stacks(inner=32).values() for part in quantised(stack)]
    inputs = given_ids(forward, IDS, **dict(zip("abcd", parts, strict=True)))
    report = judged(host, *inputs, expect=EXPERTS, dynamic=False)
    assert "quantised int4" in report.sites[0].problem


def test_the_eager_loop_is_reported_with_its_remedy():
    report = opgraft.explain(*built("Mixtral", "eager", "fp32", 3, "cpu"))
    (site,) = (site for site in report.sites if site.pattern == "routed_experts")
    assert not site.fused and 'experts_implementation="grouped_mm"' in site.reason


def test_a_prompt_is_left_to_the_host_by_default():
    report = opgraft.explain(*built("Mixtral", "grouped_mm", "bf16", 128, "cpu"))
    sites = [site for site in report.sites if site.pattern in BOTH]
    assert len(sites) == 2 and all("it has 128 tokens" in site.reason for site in sites)


TIED = {
    "softmax": (softmax_rule, {}),
    "groups": (partial(deepseek_rule, groups=4, kept=2), {"bias": torch.zeros(8)}),
}


@pytest.mark.parametrize("rule", TIED)
def test_the_checker_takes_either_side_of_a_tie(rule):
    model, logits = routed_by(TIED[rule][0], 8, **TIED[rule][1]), torch.randint(2, (16, 8)).float()
    judged("fx", model, x := torch.randn(16, 32), logits, expect=BOTH)
    (_, ids, _), _ = run_grafted(model, x, logits)
    assert not ids.sort()[0].equal(model(x, logits)[1].sort()[0])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("routing", "other experts, and not for a tie"), ("routed_experts", "")],
)
def test_the_checker_catches_a_wrong_expert(pattern, message):
    def swapping(name, operands, spec, run=launch.run):
        if name == pattern == "routed_experts":
            operands = [t if t.is_floating_point() else t.flip(0) for t in operands]
        results = run(name, operands, spec)
        if name == pattern == "routing":
            results[0][1, 1] = 3
        return results

    logits = torch.tensor([[4.0, 3, 2, 1], [3, 4, 2.5, 2.9], [1, 2, 3, 4]])
    with (
        mock.patch.object(launch, "run", swapping),
        without_codegen(),
        pytest.raises(NotEquivalent, match=f"(?s){pattern} at .*{message}"),
    ):
        assert_equivalent(routed_by(softmax_rule), torch.randn(3, 32), logits)


def test_the_checker_tells_the_ids_from_as_many_other_indices():
    """The attention's `max` has one for each of 4 heads, and the router 4 for each token."""
    entry = family("GptOss", "grouped_mm", num_local_experts=32, num_experts_per_tok=4)
    model, inputs = entry.build(torch.bfloat16), entry.inputs(16, torch.bfloat16)
    assert judged("fx", model, *inputs, expect=None).fused["routing"] == 1
