"""`pytest -m exhaustive` runs the rest of the matrix, through Inductor and on every device."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from devices import DEVICES, DTYPES
from grafting import assert_as_accurate_as_eager, run_compiled, run_grafted
from zoo import ZOO

CASES = list(itertools.product(("fp32", "bf16"), (1, 3, 40)))


@contextlib.contextmanager
def eagers_experts(model, inputs):
    """Every run picks the experts that eager picked.

    In bf16, rounding before the router decides a near tie either way, and the other expert changes
    that token by half. The fp32 cases and test_experts.py compare free choices.
    """
    topk, choices = torch.topk, []

    def record(*arguments, **named):
        result = topk(*arguments, **named)
        choices.append(result.indices)
        return result

    def replay(scores, k, dim=-1, **_):
        choices.append(indices := choices.pop(0))
        return scores.gather(dim, indices), indices

    with mock.patch.object(torch, "topk", record):
        model(*inputs)
    with mock.patch.object(torch, "topk", replay):
        yield


def assert_grafted_and_accurate(run, family, dtype, tokens, device):
    entry = ZOO[family]
    model = entry.build(DTYPES[dtype]).to(device)
    inputs = [tensor.to(device) for tensor in entry.inputs(tokens, DTYPES[dtype])]
    # In an fp32 model a router has no casts, and is a linear layer like any other.
    sites = entry.sites | ({"router": 0} if dtype == "fp32" else {"routing": 0})
    experts = eagers_experts(model, inputs) if dtype == "bf16" else contextlib.nullcontext()
    with experts, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        result, report = run(model, *inputs)
        assert report.fused == {name: count for name, count in sites.items() if count}
        exact_dtype = torch.float64 if dtype == "fp32" else torch.float32
        assert_as_accurate_as_eager(result, model, *inputs, exact_dtype=exact_dtype)


@pytest.mark.parametrize("family", ZOO)
def test_each_family(family):
    # In fp32, so that rounding neither hides a mistake nor picks other experts.
    assert_grafted_and_accurate(run_grafted, family, "fp32", 3, DEVICES[-1])


@pytest.mark.parametrize("family", ["gemma4", "t5", "hunyuan_moe"])
def test_the_casts_of_bf16(family):
    assert_grafted_and_accurate(run_grafted, family, "bf16", 3, DEVICES[-1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ZOO)
@pytest.mark.parametrize(("dtype", "tokens"), CASES)
def test_the_whole_matrix(dtype, tokens, family, device):
    assert_grafted_and_accurate(run_compiled, family, dtype, tokens, device)
