import pytest
import torch
from devices import ARM, DTYPES, WEBGPU, device_of
from epilogues import draw_tensor
from hypothesis import given
from hypothesis import strategies as st
from launching import dtypes, examples, one_layer, run_expansion, run_kernel

from opgraft.ir.fused.linear import Linear
from opgraft.targets.detect import resolve_target

TARGETS = [ARM, "generic-cpu", "x86-avx2", "x86-avx512", "h100", WEBGPU]


def operands(target, dtype, tokens, in_features, out_features, axes="out_in"):
    shape = (out_features, in_features) if axes == "out_in" else (in_features, out_features)
    made = [torch.randn(tokens, in_features), torch.randn(shape)]
    return [tensor.to(device_of(target), DTYPES[dtype]) for tensor in made]


def assert_rounded_once(result, attrs, tensors):
    """Within half a unit of the exact value, beside what an fp32 sum of these terms can lose."""
    (attrs,) = attrs.layers
    x, weight, *addend = (tensor.double() for tensor in tensors)
    weight = weight.T if attrs.weight_axes == "out_in" else weight
    exact = attrs.alpha * (x @ weight) + attrs.beta * sum(addend)
    terms = abs(attrs.alpha) * (x.abs() @ weight.abs()) + abs(attrs.beta * sum(addend))
    stored = torch.finfo(DTYPES[attrs.dtype])
    allowed = stored.eps / 2 * (exact.abs() + stored.tiny) + 4 * 2**-23 * terms
    assert (result.dtype, result.shape) == (DTYPES[attrs.dtype], exact.shape)
    assert ((result - exact).abs() <= allowed).all()


@pytest.mark.parametrize("target", TARGETS)
@examples(6)
@given(data=st.data())
def test_any_shape_layout_and_type(target, data):
    def tensor(shape, dtype):
        return draw_tensor(data, target, shape, dtype, torch.randn(shape))

    leading = data.draw(st.sampled_from([(), (1,), (2,), (3,), (2, 3), (16,), (3, 1, 7)]))
    inputs = data.draw(st.sampled_from([257, 64, 33, 7, 1, 600]))
    outputs = data.draw(st.sampled_from([67, 130, 16, 3, 1]))
    dtype, axes = data.draw(dtypes), data.draw(st.sampled_from(["out_in", "in_out"]))
    weight = (outputs, inputs) if axes == "out_in" else (inputs, outputs)
    addend = data.draw(st.sampled_from([None, (outputs,), (), (*leading, outputs), (*leading, 1)]))
    tensors = [
        tensor((*leading, inputs), dtype),
        tensor(weight, data.draw(st.just(dtype) | dtypes)),
    ]
    tensors += [] if addend is None else [tensor(addend, data.draw(dtypes))]
    alpha, beta = data.draw(st.sampled_from([(1.0, 1.0), (0.3, -1.7)]))
    attrs = one_layer(data.draw(dtypes), axes, addend is not None, alpha, beta)

    (result,) = run_kernel(Linear, attrs, tensors, target)

    assert_rounded_once(result, attrs, tensors)
    assert_rounded_once(run_expansion(Linear, attrs, tensors)[0], attrs, tensors)


@pytest.mark.parametrize("target", [ARM, "host", "x86-avx2", "h100", WEBGPU])
@pytest.mark.parametrize("axes", ["out_in", "in_out"])
def test_both_sides_of_every_variant_switch(target, axes):
    descriptor = resolve_target(target, [])
    attrs = one_layer("bf16", axes)
    for tokens in (1, 2, 3, 4, 5, 8, 9, 16, 17):
        tensors = operands(target, "bf16", tokens, 161, 75, axes)
        assert_rounded_once(*run_kernel(Linear, attrs, tensors, descriptor), attrs, tensors)


@pytest.mark.parametrize("target", ["x86-avx2", "h100", WEBGPU])
@pytest.mark.parametrize("axes", ["out_in", "in_out"])
@pytest.mark.parametrize("sizes", [(0, 64, 32), (5, 0, 32), (5, 64, 0), (5, 300, 70), (1, 3, 5)])
def test_a_schedule_is_right_at_sizes_that_it_was_not_planned_for(target, axes, sizes):
    attrs, tensors = one_layer("fp32", axes), operands(target, "fp32", *sizes, axes)
    planned_for = operands(target, "fp32", 2, 64, 32, axes)
    assert_rounded_once(*run_kernel(Linear, attrs, tensors, target, planned_for), attrs, tensors)


@pytest.mark.parametrize("target", [ARM, "host", "h100", WEBGPU])
@pytest.mark.parametrize("tokens", [2, 5])
def test_nan_and_infinity_stay_in_their_row_and_column(target, tokens):
    x, weight = operands(target, "bf16", tokens, 45, 19)
    x[1, 44], weight[18, 0] = torch.nan, torch.inf
    (result,) = run_kernel(
        Linear, one_layer("bf16", "out_in"), [x, weight], resolve_target(target, [])
    )
    expected = x.float() @ weight.float().T
    assert torch.equal(result.isnan(), expected.isnan())
    assert torch.equal(result.isinf(), expected.isinf())


@pytest.mark.parametrize("target", ["x86-avx2", "h100", WEBGPU])
@pytest.mark.parametrize("tokens", [1, 16])
def test_fp32_weights_are_not_rounded_to_tf32(target, tokens):
    x = torch.ones(tokens, 64, device=device_of(target))
    weight = (
        torch.ones(32, 64, device=x.device) + torch.arange(32, device=x.device)[:, None] * 2**-16
    )
    (result,) = run_kernel(Linear, one_layer("fp32", "out_in"), [x, weight], target)
    assert torch.equal(result, (64 * weight[:, 0]).expand(tokens, 32))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_results_round_as_torch_does(target, dtype):
    halfway = (torch.arange(1, 400) * 2.0**-11 + 1).tolist()
    extremes = [65519.9, 65520, 3.4e38, 6e-8, 2.9e-8, 3.1e-8, 6.1e-5, torch.inf, torch.nan]
    weight = torch.tensor(halfway + extremes, device=device_of(target))[:, None]
    x = torch.tensor([[-1.0]], device=weight.device)
    (result,) = run_kernel(Linear, one_layer(dtype, "out_in"), [x, weight], target)
    expected = (-weight.T).to(DTYPES[dtype])
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
