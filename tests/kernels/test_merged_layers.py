"""Linear layers with a norm before them, siblings beside them, a gate, or steps after them."""

import pytest
import torch
import torch.nn.functional as F
from devices import ARM, DTYPES, WEBGPU, device_of
from epilogues import assert_like_expansion, draw_epilogue, draw_tensor
from hypothesis import given
from hypothesis import strategies as st
from launching import dtypes, examples, one_layer, run_kernel

from opgraft.ir.activations import ACTIVATIONS
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import GatedMlp, GatedMlpAttrs, Layer, Linear, LinearAttrs
from opgraft.ir.fused.rms_norm import RmsNorm, RmsNormAttrs

TORCH_ACTIVATIONS = {name: getattr(F, name, None) for name in ACTIVATIONS}
TORCH_ACTIVATIONS["gelu_tanh"] = lambda x: F.gelu(x, approximate="tanh")


def draw_layers(data, target, gated):
    """The layers, and the activation with all of their operands."""
    leading = data.draw(st.sampled_from([(1,), (), (2,), (2, 3), (16,), (37,), (260,)]))
    inputs = data.draw(st.sampled_from([64, 257, 7, 1]))
    widths = data.draw(st.lists(st.sampled_from([67, 16, 3, 1, 130]), min_size=1, max_size=3))
    dtype, axes = data.draw(dtypes), data.draw(st.sampled_from(["out_in", "in_out"]))
    tensors, layers = [draw_tensor(data, target, (*leading, inputs), dtype)], []
    for outputs in widths[:1] * 2 if gated else widths:
        weight = (torch.randint(-8, 9, (outputs, inputs + 3)) / 16).to(
            device_of(target), DTYPES[dtype]
        )
        weight = weight[:, 1:-2]
        tensors.append(weight if axes == "out_in" else weight.T)
        has_bias = data.draw(st.booleans())
        tensors += [draw_tensor(data, target, (outputs,))] * has_bias
        steps, operands = draw_epilogue(data, target, (*leading, outputs), outputs)
        layers.append(Layer(data.draw(dtypes), axes, has_bias, epilogue=steps))
        tensors += operands
    return tuple(layers), tensors


def op_of(layers, gated, norm=None):
    if gated:
        return GatedMlp, GatedMlpAttrs(layers, norm, dtype="bf16")
    return Linear, LinearAttrs(layers, norm)


@pytest.mark.parametrize("target", [ARM, "x86-avx2", "x86-avx512", "h100", WEBGPU])
@pytest.mark.parametrize("gated", [False, True], ids=["siblings", "gated"])
@examples(4)
@given(data=st.data())
def test_any_shape_layout_type_and_epilogue(target, gated, data):
    layers, tensors = draw_layers(data, target, gated)
    assert_like_expansion(*op_of(layers, gated), tensors, target)


@pytest.mark.parametrize("target", ["x86-avx2", "h100", WEBGPU])
@pytest.mark.parametrize("gated", [False, True], ids=["siblings", "gated"])
@pytest.mark.parametrize(
    ("tokens", "axes", "norm"),
    [
        (1, "out_in", RmsNormAttrs("bf16", 0.3, weight=True, round_normed="bf16")),
        (2, "in_out", RmsNormAttrs("fp32", None, weight=True, one_plus_weight="bf16")),
        (5, "out_in", RmsNormAttrs("bf16", 1e-6, round_root="bf16")),
        (300, "out_in", RmsNormAttrs("bf16", 1e-6, weight=True, one_plus_weight="fp32")),
    ],
)
def test_a_merged_norm_gives_what_the_separate_one_does(target, gated, tokens, axes, norm):
    """Each weight row picks one channel, so the result shows the normalised values themselves."""
    x = (torch.randint(-8, 9, (tokens, 75)) / 4).to(device_of(target), torch.bfloat16)
    named = {"x": x, "weight": torch.randn(75).to(x.device), "epsilon": x.new_tensor(0.5)}
    operands = [named[name] for name in RmsNorm.operand_names(norm)]
    picks = torch.eye(75).to(x)
    layers, weights = (Layer("fp32", axes),) * 2, [picks, picks.flip(0)]

    results = run_kernel(*op_of(layers, gated, norm), operands + weights, target)

    (normed,) = run_kernel(RmsNorm, norm, operands, target)
    expected = [normed.float(), normed.float().flip(-1)]
    expected = [(expected[0] * expected[1]).bfloat16()] if gated else expected
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("target", [ARM, "generic-cpu", "x86-avx2", "x86-avx512", "h100", WEBGPU])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_torchs_over_the_whole_range(target, name):
    extremes = [0, 1e-30, 87, 89, 100, 1e4, 1e13, 1e30, torch.nan]
    values = torch.cat([torch.linspace(0, 12, 100), torch.tensor(extremes)]).to(device_of(target))
    values = torch.cat([values, -values])
    attrs = one_layer("fp32", "out_in", epilogue=(Step(name, "fp32"),))
    (result,) = run_kernel(Linear, attrs, [values.new_ones(1), values[:, None]], target)
    exact = TORCH_ACTIVATIONS[name](values.double())
    assert torch.equal(result.isnan(), values.isnan())
    assert not ((result - exact).abs() > 3 * 2**-23 * values.abs()).any()


@pytest.mark.parametrize("target", ["x86-avx2", "h100"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["add", "sub"])
@pytest.mark.parametrize("tokens", [1, 8])
def test_a_product_is_rounded_before_the_sum_after_it(target, dtype, kind, tokens):
    """One multiply-add would leave the product's rounding error, where there must be 0."""
    steps, device = (Step("mul", dtype), Step(kind, dtype)), device_of(target)
    attrs = LinearAttrs((Layer(dtype, "out_in", epilogue=steps),))
    x, scale = (torch.randn(64, device=device).to(DTYPES[dtype]) for _ in range(2))
    eye = torch.eye(64, device=device, dtype=x.dtype)
    tensors = [x.repeat(tokens, 1), eye, scale, x * scale * (1 if kind == "sub" else -1)]
    (out,) = run_kernel(Linear, attrs, tensors, target)
    assert not out.any()
