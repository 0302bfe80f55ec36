import pytest
import torch
from devices import device_of
from launching import one_layer, planned

from opgraft.ir.fused.linear import Linear
from opgraft.ir.fused.norm import NormAttrs, RmsNorm


@pytest.mark.parametrize("target", ["x86-avx2", "h100"])
@pytest.mark.parametrize(
    ("kind", "attrs"),
    [(Linear, one_layer("fp16", "out_in")), (RmsNorm, NormAttrs("bf16", 1e-6, "fp32"))],
)
def test_the_fake_kernel_and_the_schema_describe_the_real_one(target, kind, attrs):
    tensors = [torch.randn(5, 3, device=device_of(target)).T for _ in range(2)]
    op = getattr(torch.ops.opgraft, kind.pattern()).default
    arguments = tensors, planned(kind, attrs, tensors, target).spec()
    checks = torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
    assert set(checks.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ([torch.ones(2, 8), torch.ones(4, 9)], r"weight fp32\[4, 9\] does not fit"),
        ([torch.ones(2, 8), torch.ones(4, 8).double()], "cannot read weight as fp64"),
        ([torch.ones(2, 8)], "takes the operands x, weight"),
    ],
)
def test_operands_that_do_not_fit_never_reach_a_kernel(operands, message):
    fitting = [torch.ones(2, 8), torch.ones(4, 8)]
    spec = planned(Linear, one_layer("fp32", "out_in"), fitting, "x86-avx2").spec()
    with pytest.raises(ValueError, match=message):
        torch.ops.opgraft.linear(operands, spec)
