import pytest
import torch
from devices import ADRENO, ARM, DTYPES, MALI, device_of
from epilogues import assert_like_expansion, draw_epilogue, draw_tensor
from hypothesis import given
from hypothesis import strategies as st
from launching import dtypes, examples, planned, run_kernel
from msgspec.structs import replace

from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.pointwise_conv import PointwiseConv, PointwiseConvAttrs
from opgraft.targets.catalog import load_target

ON_PHONES = [pytest.param(*phone.values, "bf16", marks=phone.marks) for phone in (ADRENO, MALI)]


@pytest.mark.parametrize(
    "target", [ARM, "generic-cpu", "x86-avx2", "x86-avx512", "h100", ADRENO, MALI]
)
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


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("x86-avx2", "bf16"), *(("h100", name) for name in DTYPES), *ON_PHONES],
)
def test_a_nan_stays_in_its_pixel_and_survives_relu(target, dtype):
    x = torch.randn(2, 19, 3, 5, device=device_of(target)).to(DTYPES[dtype])
    x[1, 18, 2, 4] = torch.nan
    attrs = PointwiseConvAttrs(dtype, epilogue=(Step("relu", dtype),))
    (result,) = run_kernel(PointwiseConv, attrs, [x, x.new_ones(7, 19, 1, 1)], target)
    assert torch.equal(result.isnan(), x.isnan().any(1, keepdim=True).expand_as(result))


def residual_block(dtype, root, total):
    """BatchNorm, whose root is rounded to `root`, and a residual whose sum is a `total`."""
    steps = [Step("sub", "fp32"), Step("over_root", root, 0.25), Step("mul", "fp32")]
    steps += [Step("add", dtype), Step("add", total), Step("relu", total)]
    shapes = [(2, 256, 11, 11), (128, 256, 1, 1), *[(128,)] * 4, (2, 128, 11, 11)]
    tensors = [torch.randint(-8, 9, shape) / 16 for shape in shapes]
    tensors[3] = torch.rand(128)
    for image in (0, -1):
        tensors[image] = tensors[image].contiguous(memory_format=torch.channels_last)
    tensors = [tensor.to(device_of("h100"), DTYPES[dtype]) for tensor in tensors]
    return PointwiseConvAttrs(dtype, epilogue=tuple(steps)), tensors


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("narrow_root", "narrow_total"), [(False, True), (True, True), (False, False)]
)
def test_steps_that_share_work_keep_each_rounding(dtype, narrow_root, narrow_total):
    root, total = (dtype if narrow else "fp32" for narrow in (narrow_root, narrow_total))
    assert_like_expansion(PointwiseConv, *residual_block(dtype, root, total), "h100")


def test_a_square_tile_under_its_register_cap():
    h100, block = load_target("h100"), residual_block("fp16", "fp32", "fp16")
    one_unit = replace(h100, limits=replace(h100.limits, compute_units=1))
    (variant,) = planned(PointwiseConv, *block, one_unit).schedule.variants
    assert (variant.tile, variant.params["most_registers"]) == ((128, 128), 128)
    assert_like_expansion(PointwiseConv, *block, one_unit)


@pytest.mark.parametrize(("sums", "result"), [("fp16", "bf16"), ("bf16", "fp16"), ("fp16", "fp32")])
def test_a_relu_may_round_to_another_type(sums, result):
    x, weight = (torch.randint(-8, 9, (n, 32, 1, 1), device=device_of("h100")) for n in (9, 20))
    attrs = PointwiseConvAttrs(sums, epilogue=(Step("relu", result),))
    assert_like_expansion(PointwiseConv, attrs, [x.half(), weight.half()], "h100")
