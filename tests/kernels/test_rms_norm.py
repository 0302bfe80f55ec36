import itertools

import pytest
import torch
from devices import ARM, DTYPES, WEBGPU, device_of
from epilogues import draw_tensor
from hypothesis import given
from hypothesis import strategies as st
from launching import dtypes, examples, run_expansion, run_kernel

from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.norm import LayerNorm, NormAttrs, RmsNorm


def assert_like_expansion(attrs, tensors, target, planned_for=None):
    """The order of the sum moves the root by a few fp32 units, which flips a rare rounding."""
    out, *total = run_kernel(RmsNorm, attrs, tensors, target, planned_for)
    expected, *expected_total = run_expansion(RmsNorm, attrs, tensors)
    torch.testing.assert_close(total, expected_total, rtol=0, atol=0)
    assert (out.dtype, out.shape) == (expected.dtype, expected.shape)
    flipped = ~torch.isclose(out.float(), expected.float(), rtol=1e-6, atol=0)
    assert flipped.sum() <= 1 + 0.005 * out.numel()
    roundings = (attrs.dtype, attrs.round_normed)
    unit = sum(torch.finfo(DTYPES[dtype]).eps for dtype in roundings)
    torch.testing.assert_close(out.float(), expected.float(), rtol=unit + 1e-6, atol=2**-23)


@pytest.mark.parametrize("target", [ARM, "generic-cpu", "x86-avx2", "x86-avx512", "h100", WEBGPU])
@examples(6)
@given(data=st.data())
def test_any_shape_layout_and_rounding(target, data):
    def tensor(shape):
        return draw_tensor(data, target, shape, values=torch.randn(shape))

    leading = data.draw(st.sampled_from([(3,), (), (1,), (2, 5), (2, 1, 19)]))
    width = data.draw(st.sampled_from([200, 64, 33, 1, 1025]))
    has_weight = data.draw(st.booleans())
    attrs = NormAttrs(
        dtype=data.draw(dtypes),
        epsilon=data.draw(st.sampled_from([1e-6, 0.3, None])),
        residual=data.draw(st.none() | dtypes),
        weight=has_weight,
        one_plus_weight=data.draw(st.none() | dtypes) if has_weight else None,
        round_root=data.draw(st.just("fp32") | dtypes),
        round_normed=data.draw(dtypes) if has_weight else "fp32",
    )
    shapes = {"x": (*leading, width), "residual": (*leading, width), "weight": (width,)}
    tensors = [
        tensor(shapes[name]) if name in shapes else tensor(()).abs()
        for name in RmsNorm.operand_names(attrs)
    ]
    assert_like_expansion(attrs, tensors, target)


@pytest.mark.parametrize("target", ["x86-avx2", "h100"])
@pytest.mark.parametrize(("x_dtype", "weight_dtype"), list(itertools.product(DTYPES, DTYPES)))
def test_each_pair_of_input_and_weight_types(target, x_dtype, weight_dtype):
    x = torch.randn(4, 300).to(device_of(target), DTYPES[x_dtype])
    weight = torch.randn(300).to(x.device, DTYPES[weight_dtype])
    assert_like_expansion(NormAttrs(x_dtype, 1e-5, weight=True), [x, weight], target)


@pytest.mark.parametrize("target", ["x86-avx2", "h100", WEBGPU])
def test_large_fp16_values_and_a_zero_row_stay_finite_and_nan_stays_in_its_row(target):
    x = torch.full((3, 70), 300.0, dtype=torch.float16, device=device_of(target))
    x[1], x[2, 69] = 0, torch.nan
    (out,) = run_kernel(RmsNorm, NormAttrs("fp16", 1e-6), [x], target)
    assert (out[0] == 1).all()
    assert (out[1] == 0).all()
    assert out[2].isnan().all()


@pytest.mark.parametrize("target", ["x86-avx2", "h100", WEBGPU])
@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (9, 5), (2, 20000)])
def test_a_schedule_is_right_at_sizes_that_it_was_not_planned_for(target, shape):
    def operands(shape):
        made = [torch.randn(shape), torch.randn(shape), torch.randn(shape[-1])]
        return [tensor.to(device_of(target), torch.bfloat16) for tensor in made]

    attrs = NormAttrs("bf16", 1e-6, residual="bf16", weight=True, round_normed="bf16")
    assert_like_expansion(attrs, operands(shape), target, planned_for=operands((4, 1024)))


@pytest.mark.parametrize("target", [ARM, "x86-avx2", "x86-avx512", "h100"])
@pytest.mark.parametrize(("width", "residual"), [(1, None), (77, "fp32"), (20000, None)])
def test_a_layer_norm_keeps_a_small_variance_about_a_large_mean(target, width, residual):
    """`mean(x * x) - mean(x) ** 2` would lose all of it."""
    x, added = 1000 + torch.randn(3, width), torch.randn(3, width) * bool(residual)
    weight, bias = torch.randn(2, width)
    steps = (Step("add", "fp32"),)
    attrs = NormAttrs("fp32", 1e-5, residual, weight=True, centred=True, epilogue=steps)
    tensors = [t.to(device_of(target)) for t in (x, *[added] * bool(residual), weight, bias)]
    out, *_ = run_kernel(LayerNorm, attrs, tensors, target)
    wide = (t.double() for t in (weight, bias))
    exact = torch.nn.functional.layer_norm((x + added).double(), (width,), *wide)
    assert (out.cpu() - exact).abs().max() < 1e-3


@pytest.mark.parametrize("target", ["x86-avx2", "h100"])
def test_a_norm_is_rounded_before_its_steps(target):
    """One multiply-add would leave the product's rounding error, where there must be 0."""
    x, weight = (torch.randn(n, 256).to(device_of(target), torch.bfloat16) for n in (5, 1))
    named = {"dtype": "bf16", "epsilon": 1e-6, "weight": True, "round_normed": "bf16"}
    (plain,) = run_kernel(RmsNorm, NormAttrs(**named), [x, weight], target)
    attrs = NormAttrs(**named, epilogue=(Step("add", "bf16"),))
    assert not run_kernel(RmsNorm, attrs, [x, weight, -plain], target)[0].any()
