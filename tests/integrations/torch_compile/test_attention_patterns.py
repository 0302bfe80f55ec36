"""Inductor still fuses attention that is written out, and nothing that only looks like it."""

import inspect
import math
from functools import partial

import pytest
import torch
from grafting import run_compiled, run_grafted
from torch._dynamo.utils import counters
from torch._inductor.fx_passes import fuse_attention, joint_graph

SIZE = 20
"""Every axis but the batch has it, so that any order of them runs."""


def heads(x):
    return x.transpose(1, 2)


def plain(q, k, v, mask, axis=-1):
    return (q @ k.mT / 3).softmax(axis) @ v


def with_heads(q, k, v, mask, keys=(0, 1, 3, 2), values=(0, 2, 1, 3)):
    return (heads(q) @ heads(k).permute(keys) / 3).softmax(-1) @ v.permute(values)


def masked(q, k, v, mask, inverted=False, fill=-torch.inf, shape=(1, 1, -1)):
    scores = heads(q) @ heads(k).mT / 3
    hides = (mask == (1 if inverted else 0)).view(len(q), *shape).expand_as(scores)
    return scores.masked_fill(hides, torch.full((), fill)).softmax(-1) @ heads(v)


def causal(q, k, v, mask, fill=-torch.inf, root=SIZE**0.5):
    scores = q @ k.mT / torch.full((), root)
    scores = torch.where(mask[:, None, None], scores, torch.full((), fill))
    return (scores + q[:, :1]).softmax(-1) @ v


def biased(q, k, v, mask, root=SIZE**0.5, bias=lambda q: q[:, :1], alpha=1):
    return torch.add(q @ k.mT / root, bias(q), alpha=alpha).softmax(-1) @ v


def added(q, k, v, mask):
    scores = heads(q) @ heads(k).mT + mask[:, None, None]
    return scores.softmax(-1) @ heads(v), heads(k), heads(v)


def flat(q, k, v, mask, axis=-1):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.bmm(q, k.mT).softmax(axis), v)


def with_the_batch_last(q, k, v, mask):
    q, k, v = (x.view(-1, SIZE, SIZE) for x in (q, k, v))
    scores = torch.bmm(q, k.mT).view(SIZE, 2, SIZE, SIZE) + mask[:, None]
    weights = scores.view(-1, SIZE, SIZE).softmax(-1)
    return torch.bmm(weights, v).view(2, SIZE, SIZE, SIZE)


def operands(dtype=torch.bool):
    mask = torch.arange(2 * SIZE).view(2, SIZE) % 3
    return *torch.randn(3, 2, SIZE, SIZE, SIZE).unbind(), mask.to(dtype)


def times_fused(function, inputs, run=run_grafted, **options):
    counters.clear()
    result, _ = run(function, *inputs, **options)
    torch.testing.assert_close(result, function(*inputs), equal_nan=True)
    return counters["inductor"]["fuse_attention"]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("attention", [plain, with_heads, masked, flat, added])
def test_attention_is_fused(attention, dynamic):
    inputs = operands(torch.float32 if attention is added else torch.bool)
    assert times_fused(attention, inputs, dynamic=dynamic) == 1


@pytest.mark.parametrize("attention", [causal, biased])
@pytest.mark.parametrize("root", [SIZE**0.5, 3.0])
def test_another_scale_is_fused_only_where_torch_keeps_it(attention, root):
    keeps_it = "inv_scale" in inspect.signature(fuse_attention._sfdp_pattern_5).parameters
    assert times_fused(partial(attention, root=root), operands()) == (keeps_it or root != 3)


LOOKALIKES = {
    "over the queries": (partial(plain, axis=2), torch.bool),
    "over the heads": (partial(plain, axis=1), torch.bool),
    "over the queries, without heads": (partial(flat, axis=1), torch.bool),
    "keys in another order": (partial(with_heads, keys=(0, 3, 2, 1)), torch.bool),
    "values in another order": (partial(with_heads, values=(0, 2, 3, 1)), torch.bool),
    "an inverted mask": (partial(masked, inverted=True), torch.bool),
    "a mask with twos": (masked, torch.int64),
    "a mask of heads": (partial(masked, shape=(-1, 1, 1)), torch.bool),
    "a finite fill": (partial(masked, fill=-2.0), torch.bool),
    "a finite fill in a where": (partial(causal, fill=-2.0), torch.bool),
    "a bool that is added": (added, torch.bool),
    "a multiple of a bias": (partial(biased, alpha=-3), torch.bool),
    "a bias of one axis": (partial(biased, bias=lambda q: q[0, 0, 0]), torch.bool),
    "a bias of integers": (partial(biased, bias=lambda q: q[:, :1].long()), torch.bool),
    "another batch": (with_the_batch_last, torch.float32),
}


@pytest.mark.parametrize(("function", "mask"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_lookalike_is_left(function, mask):
    assert times_fused(function, operands(mask)) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_bias_is_never_rounded_to_the_queries_type(dtype):
    def attention(q, k, v, bias):
        weights = (heads(q) @ heads(k).mT / 4 + bias).softmax(-1)
        return weights.to(q.dtype) @ heads(v)

    q, k, v = (x.bfloat16() for x in operands()[:3])
    bias = (1000 + torch.randn(2, 1, SIZE, SIZE)).to(dtype)
    counters.clear()
    result, _ = run_grafted(attention, q, k, v, bias)
    assert counters["inductor"]["fuse_attention"] == (dtype == q.dtype)
    exact = attention(*(x.double() for x in (q, k, v, bias)))
    assert (result - exact).norm() <= 2 * (attention(q, k, v, bias) - exact).norm()


@pytest.mark.parametrize("scaled", [torch.div, lambda scores, root: scores * (1 / root)])
def test_a_scale_from_a_dynamic_width_is_left(scaled):
    def attention(q, k, v, mask):
        return (scaled(q @ k.mT, math.sqrt(q.size(-1))) + q[:, :1]).softmax(-1) @ v

    assert times_fused(attention, operands(), dynamic=True) == 0


def test_the_backend_checks_too_and_leaves_inductor_as_it_was():
    assert times_fused(partial(masked, inverted=True), operands(), run_compiled) == 0
    assert "apply" not in vars(joint_graph.patterns)
