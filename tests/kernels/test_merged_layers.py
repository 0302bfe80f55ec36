"""Linear layers with a norm before them, siblings beside them, a gate, or steps after them."""

import pytest
import torch
import torch.nn.functional as F
from devices import ARM, DTYPES, WEBGPU, device_of
from epilogues import assert_like_expansion, draw_epilogue, draw_tensor
from hypothesis import given
from hypothesis import strategies as st
from launching import dtypes, examples, one_layer, run_kernel

from opgraft.declarations.linear.triton import DenseMma, Gemm, Gemv
from opgraft.ir.activations import ACTIVATIONS
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import GatedMlp, GatedMlpAttrs, Layer, Linear, LinearAttrs
from opgraft.ir.fused.norm import NormAttrs, RmsNorm, kind_of, merged_roles

TORCH_ACTIVATIONS = {name: getattr(F, name, None) for name in ACTIVATIONS}
TORCH_ACTIVATIONS["relu2"] = lambda x: F.relu(x).square()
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


def op_of(layers, gated, *norms):
    if gated:
        return GatedMlp, GatedMlpAttrs(layers, *norms, dtype="bf16")
    return Linear, LinearAttrs(layers, *norms)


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
        (1, "out_in", NormAttrs("bf16", 0.3, weight=True, round_normed="bf16")),
        (2, "in_out", NormAttrs("fp32", None, weight=True, one_plus_weight="bf16")),
        (5, "out_in", NormAttrs("bf16", 1e-6, round_root="bf16")),
        (300, "out_in", NormAttrs("bf16", 1e-6, weight=True, one_plus_weight="fp32")),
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


ADD = Step("add", "bf16")
LAYER_NORM = NormAttrs("fp32", 1e-5, weight=True, centred=True, epilogue=(ADD,))
AFTER_A_LAYER = NormAttrs("bf16", None, weight=True, round_normed="bf16", epilogue=(ADD,))
LAUNCH = {"dependent_launch": True, "chunk": 64}
WITH_NORMS = {
    "cpu": "x86-avx2",
    "row in registers": Gemv((1, 8), block_k=32, fold=8, warps=1, early_load=3, **LAUNCH),
    "short last step": Gemv((1, 8), block_k=64, fold=8, warps=1, early_load=2, **LAUNCH),
    "row read again": Gemv((2, 16), block_k=32, fold=1, warps=1, early_load=1, **LAUNCH),
    "split": Gemm((16, 32), block_k=32, split_k=2, stages=1, warps=2, **LAUNCH),
    "one round": DenseMma((4, 64), steps=1, warps=4, **LAUNCH),
    "rounds": DenseMma((16, 64), steps=1, warps=2, **LAUNCH),
}


@pytest.mark.parametrize("kernel", WITH_NORMS)
@pytest.mark.parametrize(
    ("gated", "norm", "shared"),
    [(False, LAYER_NORM, None), (True, LAYER_NORM, AFTER_A_LAYER), (False, None, AFTER_A_LAYER)],
    ids=["layer norm", "two norms", "shared norm"],
)
def test_each_kernel_gives_what_separate_norms_do(kernel, gated, norm, shared):
    """The rows lie far from 0, and end inside a step. Their sums are exact in any order."""
    target = WITH_NORMS[kernel]
    device, tokens = device_of("x86-avx2" if kernel == "cpu" else "h100"), 3
    kind, attrs = op_of((Layer("fp32", "out_in"),) * (1 + gated), gated, norm, shared)
    offsets = torch.randint(-8, 9, (tokens, 36))
    named = {
        "x": 100 + torch.cat([offsets, -offsets], 1),
        "shared_norm_epsilon": torch.tensor(0.5),
        "shared_norm_step0": torch.randn(tokens, 72),
    }
    named = {n: named.get(n, torch.randn(72)) for n in merged_roles(attrs.norms)}
    named = {name: tensor.to(device, torch.bfloat16) for name, tensor in named.items()}
    picks = torch.eye(72).to(named["x"])[8:]
    weights = [picks, picks.flip(0)][: 1 + gated]

    out, *stored = run_kernel(kind, attrs, [*named.values(), *weights], target)

    values = [named["x"]]
    for prefix, own in attrs.norms.items():
        operands = [values[-1], *map(named.get, [*own.named(prefix).values()][1:])]
        values += run_kernel(kind_of(own), own, operands, target if kernel == "cpu" else "h100")
    expected = values[-1][:, 8:].float()
    expected = (expected * expected.flip(-1)).bfloat16() if gated else expected
    assert (out != expected).sum() <= 2 * gated  # The second norm's sums are not exact.
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(stored, values[1:2] if shared else [], rtol=0, atol=0)


@pytest.mark.parametrize("gated", [False, True], ids=["siblings", "gated"])
@examples(3)
@given(data=st.data())
def test_warps_that_share_out_a_row_take_any_shape_and_layout(gated, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    tile, dtype = (one_of(8, 1, 2, 16, 32), one_of(16, 8, 32, 64)), one_of("bf16", "fp16")
    kernel = DenseMma(tile, steps=one_of(1, 2, 3), warps=one_of(2, 1, 4), dependent_launch=True)
    tokens, inputs = one_of(tile[0], tile[0] + 1, max(tile[0] - 3, 1)), one_of(200, 128, 37, 1)
    tensors, layers = [draw_tensor(data, "h100", (tokens, inputs), dtype)], []
    widths = [one_of(72, 64, 5), one_of(16, 67)]
    for outputs in widths[:1] * 2 if gated else widths:
        axes = one_of("out_in", "in_out")
        shape = (outputs, inputs) if axes == "out_in" else (inputs, outputs)
        tensors.append(draw_tensor(data, "h100", shape, dtype))
        steps, operands = draw_epilogue(data, "h100", (tokens, outputs), outputs)
        layers.append(Layer(dtype, axes, epilogue=steps))
        tensors += operands
    assert_like_expansion(*op_of(tuple(layers), gated), tensors, kernel)


@pytest.mark.parametrize("target", [ARM, "generic-cpu", "x86-avx2", "x86-avx512", "h100", WEBGPU])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_torchs_over_the_whole_range(target, name):
    extremes = [0, 1e-30, 87, 89, 100, 1e4, 1e13, 1e30, torch.nan]
    values = torch.cat([torch.linspace(0, 12, 100), torch.tensor(extremes)]).to(device_of(target))
    values = torch.cat([values, -values])
    attrs = one_layer("fp32", "out_in", epilogue=(Step(name, "fp32"),))
    (result,) = run_kernel(Linear, attrs, [values.new_ones(1), values[:, None]], target)
    exact = TORCH_ACTIVATIONS[name](values.double())
    if name == "relu2":  # One rounding, which may overflow.
        torch.testing.assert_close(result, exact.float(), rtol=0, atol=0, equal_nan=True)
        return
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
