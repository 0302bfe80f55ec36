import pytest
import torch
from devices import ADRENO, MALI, device_of
from epilogues import assert_like_expansion, draw_epilogue, draw_tensor
from hypothesis import given
from hypothesis import strategies as st
from launching import dtypes, examples, run_kernel

from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.pointwise_conv import PointwiseConv, PointwiseConvAttrs


@pytest.mark.parametrize("target", ["generic-cpu", "x86-avx2", "x86-avx512", "h100", ADRENO, MALI])
@examples(4)
@given(data=st.data())
def test_any_shape_layout_type_and_epilogue(target, data):
    batch, *pixels = data.draw(
        st.sampled_from([(2, 5, 7), (1, 1, 1), (3, 50), (1, 16, 16), (1, 1)])
    )
    inputs, outputs = (data.draw(st.sampled_from([32, 1, 3, 70, 129])) for _ in range(2))
    dtype, has_bias = data.draw(dtypes), data.draw(st.booleans())
    x = draw_tensor(data, target, (batch, inputs, *pixels), dtype)
    if data.draw(st.booleans()):
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    weight_dtype = data.draw(st.just(dtype) | dtypes)
    tensors = [x, draw_tensor(data, target, (outputs, inputs, *[1] * len(pixels)), weight_dtype)]
    tensors += [draw_tensor(data, target, (outputs,))] * has_bias
    steps, operands = draw_epilogue(data, target, (batch, outputs, *pixels), outputs)
    attrs = PointwiseConvAttrs(data.draw(dtypes), has_bias, steps)
    assert_like_expansion(PointwiseConv, attrs, tensors + operands, target)


@pytest.mark.parametrize("target", ["x86-avx2", "h100", ADRENO, MALI])
def test_a_nan_stays_in_its_pixel_and_survives_relu(target):
    x = torch.randn(2, 19, 3, 5, device=device_of(target)).bfloat16()
    x[1, 18, 2, 4] = torch.nan
    attrs = PointwiseConvAttrs("bf16", epilogue=(Step("relu", "bf16"),))
    (result,) = run_kernel(PointwiseConv, attrs, [x, x.new_ones(7, 19, 1, 1)], target)
    assert torch.equal(result.isnan(), x.isnan().any(1, keepdim=True).expand_as(result))
