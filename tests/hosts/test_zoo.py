import pytest
import torch
from grafting import assert_as_accurate_as_eager, run_grafted
from zoo import ZOO

from opgraft.ir.fused import FUSED_OPS


@pytest.mark.parametrize("family", ZOO)
def test_every_site_is_grafted_and_the_model_stays_accurate(family):
    entry = ZOO[family]
    # In fp32, so that rounding neither hides a mistake nor picks other experts.
    model, inputs = entry.build(torch.float32), entry.inputs(3, torch.float32)
    result, report = run_grafted(model, *inputs)
    assert report.fused == {name: entry.sites[name] for name in FUSED_OPS if entry.sites[name]}
    assert_as_accurate_as_eager(result, model, *inputs)


@pytest.mark.parametrize("family", ["llama", "gemma4", "olmo2", "gpt2", "t5"])
def test_the_same_in_bf16(family):
    entry = ZOO[family]
    model, inputs = entry.build(torch.bfloat16), entry.inputs(3, torch.bfloat16)
    result, report = run_grafted(model, *inputs)
    assert report.fused == {name: entry.sites[name] for name in FUSED_OPS if entry.sites[name]}
    assert_as_accurate_as_eager(result, model, *inputs, exact_dtype=torch.float32)
