"""The kernels of routed experts against a plain loop, and those of routing against a sort."""

import pytest
import torch
from devices import ARM, DTYPES, device_of
from expert_cases import Case
from hypothesis import given
from hypothesis import strategies as st
from launching import dtypes, examples, laid_out, layouts, planned, run_expansion, run_kernel

from opgraft.ir import core
from opgraft.ir.fused.routed_experts import RoutedExperts
from opgraft.ir.fused.routing import GroupLimit, Routing, RoutingAttrs, RoutingStep

TARGETS = ["x86-avx512", "h100"]
GPT_OSS = dict(layout="in_out", bias=True, interleaved=True, clamps=True)
CASES = {
    "one token": Case(1, 80, 300, top_k=3, norm=True, bias=True),
    "one token, interleaved": Case(1, bias=True, interleaved=True, clamps=True, dtype="fp16"),
    "gpt-oss": Case(1, 72, 40, **GPT_OSS),
    "two tiles of tokens": Case(19, 40, 24, dtype="fp32", norm=True),
    "no gate, weighed before": Case(3, gated=False, weighs_input=True, layout="in_out"),
    "int4": Case(1, 128, 128, experts=3, codes="int4", norm=True),
    "fp8, several tokens": Case(3, 128, 32, experts=3, codes="fp8", bias=True),
}


def assert_right(case, target):
    attrs, tensors = case.made(device_of(target))
    (result,) = run_kernel(RoutedExperts, attrs, tensors, target)
    (expansion,), exact = run_expansion(RoutedExperts, attrs, tensors), case.exact()
    unit = torch.finfo(DTYPES[case.dtype]).eps
    assert (expansion - exact).norm() <= 4 * unit * exact.norm()
    assert (result - exact).norm() <= 1.5 * (expansion - exact).norm() + unit * exact.norm()
    return result


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES)
def test_each_form(case, target):
    assert_right(CASES[case], target)


@pytest.mark.parametrize("target", [ARM, "x86-avx2"])
def test_narrower_vectors(target):
    assert_right(Case(5, 72, 43, **GPT_OSS), target)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", [*TARGETS, "x86-avx2", "generic-gpu"])
@examples(20)
@given(data=st.data())
def test_any_case(target, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    codes, gated = one_of(None, None, "int4", "int8", "fp8"), one_of(True, True, False)
    sizes = (32, 128, 160) if codes else (64, 7, 1, 130)
    case = Case(
        *(one_of(1, 2, 5, 18), one_of(*sizes), one_of(*sizes), one_of(3, 1, 9), one_of(2, 1, 3)),
        dtype=data.draw(dtypes),
        layout="out_in" if codes else one_of("out_in", "in_out"),
        gated=gated,
        interleaved=gated and not codes and one_of(False, True),
        clamps=gated and one_of(False, True),
        codes=codes,
        **{name: one_of(False, True) for name in ("bias", "norm", "residual", "weighs_input")},
    )
    assert_right(case, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("outside", ["nan", "zero", "clamp"])
def test_ids_outside_the_stack(outside, tokens, target):
    attrs, tensors = (case := Case(tokens, top_k=4, outside=outside)).made(device_of(target))
    for wrong in ([5, -1, 0, 0], [-6, 1, 2, 3], [2**40, 5, 6, 7]):
        case.named["ids"][0] = torch.tensor(wrong)
        (result,) = run_kernel(RoutedExperts, attrs, tensors, target)
        (expected,) = run_expansion(RoutedExperts, attrs, tensors)
        torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02, equal_nan=True)
        assert result[0].isnan().all() == (outside == "nan") and result[1:].isfinite().all()


@pytest.mark.parametrize("target", TARGETS)
def test_a_schedule_for_one_token_is_right_for_more_and_repeats_its_bits(target):
    attrs, tensors = (case := Case(3, top_k=4)).made(device_of(target))
    one = Case(1, top_k=4).made(device_of(target))[1]
    results = [run_kernel(RoutedExperts, attrs, tensors, target, one)[0] for _ in range(3)]
    torch.testing.assert_close(results[0].double(), case.exact(), rtol=0.03, atol=0.03)
    assert all(map(results[0].equal, results))


def test_only_the_chosen_experts_count_as_read():
    attrs, tensors = Case(2, experts=16).made()
    op = planned(RoutedExperts, attrs, tensors, "h100")
    assert (op.share_read("down_weight", 2), op.share_read("x", 2)) == (0.25, 1)
    assert op.share_read("gate_weight", 100) == 1


SOFTMAX, SIGMOID = RoutingStep("softmax", "fp32"), RoutingStep("sigmoid", "fp32")
RULES = {
    "softmax first": RoutingAttrs(
        8, "bf16", (SOFTMAX,), weighting=(RoutingStep("normalise", "bf16"),)
    ),
    "softmax last": RoutingAttrs(4, "fp32", weighting=(SOFTMAX, RoutingStep("scale_each", "fp32"))),
    "groups": RoutingAttrs(
        *(5, "fp32", (SIGMOID,), "fp32", GroupLimit(core.Groups(6), 3, 2, "fp32")),
        weighting=(RoutingStep("normalise", "fp32", 0.5, 4), RoutingStep("scale", "fp32", 2.5)),
    ),
    "masked scores": RoutingAttrs(
        12, "fp16", (SOFTMAX,), None, GroupLimit(core.Groups(6, 0), 1, 1, "fp32"), True
    ),
}


@pytest.mark.parametrize("target", [*TARGETS, ARM])
@pytest.mark.parametrize("rule", RULES)
@examples(1)
@given(layout=layouts)
def test_each_rule_with_many_ties(rule, target, layout):
    attrs, logits = RULES[rule], torch.randint(-6, 7, (9, 60)) / 2
    logits[0], logits[1, 7], logits[2, :55], logits[3, ::2] = 0, torch.nan, -torch.inf, -0.0
    tables = [torch.rand(60)] * (len(Routing.operand_names(attrs)) - 1)
    tensors = [laid_out(t.to(device_of(target)), layout) for t in (logits.bfloat16(), *tables)]
    (ids, weights), expected = (
        run_kernel(Routing, attrs, tensors, target),
        run_expansion(Routing, attrs, tensors),
    )
    assert ids.equal(expected[0])
    torch.testing.assert_close(weights, expected[1], equal_nan=True)


@pytest.mark.parametrize("target", TARGETS)
def test_nan_wins_and_then_the_lowest_expert(target):
    logits = torch.tensor([[1, 2, 2, 0, 2, -0.0], [0, 0, -1, 0, torch.nan, 0], [-torch.inf] * 6])
    ids, _ = run_kernel(Routing, RoutingAttrs(2, "fp32"), [logits.to(device_of(target))], target)
    assert ids.tolist() == [[1, 2], [4, 0], [0, 1]]
