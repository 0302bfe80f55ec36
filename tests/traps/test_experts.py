from functools import partial

import pytest
import torch
from both_hosts import Model, judged
from devices import device_of
from grafting import run_grafted
from mixtures import (
    batched,
    deepseek_rule,
    family,
    given_ids,
    grouped,
    routed_by,
    softmax_rule,
    stacks,
)

EXPERTS, BOTH = {"routed_experts": 1}, {"routing": 1, "routed_experts": 1}
on_each_target = pytest.mark.parametrize("target", ["host", "h100"])
in_each_form = pytest.mark.parametrize("run", [grouped, batched])


def results(model, *inputs, target, expect):
    """It passes the checker too."""
    judged("fx h100" if target == "h100" else "fx", model, *inputs, expect=expect)
    device = device_of(target)
    given = [tensor.to(device) for tensor in inputs]
    result, report = run_grafted(model.to(device), *given, target=target)
    assert report.fused == expect
    return result


def chosen(rule, logits, target, **tensors):
    logits = torch.as_tensor(logits)[None]
    model = routed_by(rule, logits.shape[-1], **tensors)
    _, ids, weights = results(model, torch.randn(1, 32), logits, target=target, expect=BOTH)
    return ids[0].tolist(), weights[0].tolist()


@on_each_target
@pytest.mark.parametrize(("normalise", "weights"), [(True, [4 / 7, 3 / 7]), (False, [0.4, 0.3])])
def test_weights_are_divided_only_if_the_graph_does(target, normalise, weights):
    rule, logits = partial(softmax_rule, normalise=normalise), torch.tensor([4.0, 3, 2, 1]).log()
    assert chosen(rule, logits, target) == ([0, 1], pytest.approx(weights))


@on_each_target
@pytest.mark.parametrize(
    ("scores", "bias", "expert"), [([0.9, 0.1], [0, 1.0], 1), ([0.9, 1e-8], [0, 12.0], 1)]
)
def test_a_bias_makes_the_choice_and_not_the_weight(target, scores, bias, expert):
    rule = partial(deepseek_rule, top_k=1, groups=0, normalise=False)
    found = chosen(rule, torch.tensor(scores).logit(), target, bias=torch.tensor(bias))
    assert found == ([expert], pytest.approx([scores[expert]], rel=1e-5, abs=0))


@on_each_target
@pytest.mark.parametrize(("filling", "ids"), [(-torch.inf, [2, 3]), (0.0, [2, 0])])
def test_a_masked_expert_has_the_graphs_own_score(target, filling, ids):
    bias, rule = torch.tensor([-1, -1, 1, -1.0]), partial(deepseek_rule, filling=filling)
    assert chosen(rule, [0.0] * 4, target, bias=bias)[0] == ids


def like_gpt_oss(h):
    gate, up = h[..., ::2].clamp(max=7), h[..., 1::2].clamp(-7, 7)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


@on_each_target
@in_each_form
def test_clamps_are_one_sided_and_the_bias_is_weighed_too(target, run):
    def forward(x, ids, weights, first, down, bias):
        return run(x, ids, weights, first.mT, down.mT, like_gpt_oss, (None, bias))

    first, down = (torch.eye(*sizes).repeat(2, 1, 1) for sizes in ((16, 16), (8, 16)))
    model = Model(forward, first=first, down=down, bias=torch.full((2, 16), 2.0)).bfloat16()
    model.bias[:, 1] = 0
    x = torch.tensor([[10, -10, -10, 0] + [0] * 12]).bfloat16()
    inputs = x, torch.tensor([[1]]), torch.tensor([[0.5]]).bfloat16()
    result = results(model, *inputs, target=target, expect=EXPERTS)[0].tolist()
    unclamped = -10 * torch.sigmoid(torch.tensor(-17.02)).item() / 2
    assert result[:3] == [(-42 + 2) / 2, pytest.approx(unclamped, rel=0.02), 1]


@on_each_target
@in_each_form
@pytest.mark.parametrize("ids", [[[1, 2]], [[1, 1], [1, 1], [1, 1]], [[2, 1], [1, 2], [2, 2]]])
def test_an_expert_that_no_token_chose_is_not_read(target, run, ids):
    model, *inputs = given_ids(run, ids)
    for stack in model.parameters():
        stack[[0, 3]] = torch.nan
    assert results(model, *inputs, target=target, expect=EXPERTS).isfinite().all()


def clamped(x, ids, weights, first, down):
    return batched(x, ids.clamp(0, 3), weights.masked_fill(ids >= 4, 0), first, down)


@on_each_target
@pytest.mark.parametrize("run", [partial(grouped, masks=True), clamped])
@pytest.mark.parametrize("ids", [[[4, 1]], [[4, 4], [1, 4], [4, 2]]])
def test_another_ranks_expert_adds_zero_and_reads_nothing(target, run, ids):
    model, *inputs = given_ids(run, ids)
    result = results(model, *inputs, target=target, expect=EXPERTS)
    assert (result == 0).all(-1).tolist() == [own == [4, 4] for own in ids]
    for stack in model.parameters():
        stack[3] = torch.nan
    again, _ = run_grafted(model, *(t.to(result.device) for t in inputs), target=target)
    assert again.equal(result)


@in_each_form
@pytest.mark.parametrize("inner", [16, 32])
@pytest.mark.parametrize("turned", [False, True])
def test_square_stacks_follow_the_graphs_transposes(run, inner, turned):
    def forward(*inputs, first, down):
        return run(*inputs, *(stack.mT if turned else stack for stack in (first, down)))

    own = {name: s.mT.contiguous() if turned else s for name, s in stacks(inner=inner).items()}
    judged("fx", *given_ids(forward, [[0, 3], [2, 1]], **own), expect=EXPERTS)


def test_the_routers_logits_survive_as_an_output():
    model = family("Mixtral", "grouped_mm").build(torch.float32).model

    def forward(ids):
        output = model(ids, use_cache=False, output_router_logits=True)
        return output.logits, output.router_logits

    expected = forward(ids := torch.tensor([[5, 9, 77]]))  # It installs its hooks.
    result, report = run_grafted(forward, ids)
    assert report.fused["routing"] == report.fused["routed_experts"] == 1
    torch.testing.assert_close(result, expected)
