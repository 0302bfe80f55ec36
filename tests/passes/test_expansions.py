"""Matching a fused op's own expansion gives the op back."""

import itertools

import pytest
from launching import one_layer
from xdsl.dialects.builtin import ModuleOp

from opgraft.ir import core
from opgraft.ir.activations import ACTIVATIONS
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import GatedMlp, GatedMlpAttrs, Layer, Linear, Router, RouterAttrs
from opgraft.ir.fused.norm import NormAttrs, RmsNorm
from opgraft.ir.fused.pointwise_conv import PointwiseConv, PointwiseConvAttrs
from opgraft.ir.fused.rope import Rope, RopeAttrs, Rotated
from opgraft.ir.module import new_context, verify
from opgraft.ir.types import TensorType
from opgraft.passes import PASSES
from opgraft.passes.fusion import fuse

DTYPES = ("bf16", "fp16", "fp32")


def assert_matches_back(kind, attrs, types):
    inputs = [
        core.Input.of((), [TensorType.of(*types[name])]) for name in kind.operand_names(attrs)
    ]
    operands, steps = [op.result for op in inputs], []
    original = kind.from_operands(attrs, operands)
    results = original.expand(CoreBuilder(steps.append))
    module = ModuleOp([*inputs, *steps, core.Output.of(results, ())])
    for graph_pass in PASSES:
        graph_pass().apply(new_context(), module)
        verify(module)
    fuse(module, lambda op: None)
    verify(module)
    matched, output = list(module.ops)[len(inputs) :]
    assert (type(matched), matched.attrs, list(matched.operands)) == (kind, attrs, operands)
    assert list(output.operands) == list(matched.results)


@pytest.mark.parametrize("axes", ["out_in", "in_out"])
def test_linear(axes):
    for x, weight, out, addend in itertools.product(DTYPES, DTYPES, DTYPES, (False, True)):
        attrs = one_layer(out, axes, addend, alpha=0.5, beta=3.0 if addend else 1.0)
        types = {
            "x": (("batch", 3, 8), x),
            "weight": ((5, 8) if axes == "out_in" else (8, 5), weight),
            "addend": ((5,), weight),
        }
        if out == "fp32" != x:
            assert_matches_back(Router, RouterAttrs(attrs.layers), types)
        else:
            assert_matches_back(Linear, attrs, types)


@pytest.mark.parametrize("epsilon", [1e-6, None])
@pytest.mark.parametrize("residual", [None, "bf16", "fp32"])
def test_rms_norm(epsilon, residual):
    weights = [(False, None, "fp32")]
    weights += itertools.product([True], [None, "bf16", "fp32"], ["bf16", "fp32"])
    for out, root, (weight, one_plus, normed) in itertools.product(DTYPES, DTYPES, weights):
        attrs = NormAttrs(out, epsilon, residual, weight, one_plus, root, normed)
        rows = (("batch", 8), "bf16")
        types = {"x": rows, "residual": rows, "weight": ((8,), "fp16"), "epsilon": ((), "fp32")}
        assert_matches_back(RmsNorm, attrs, types)


@pytest.mark.parametrize("reads", ["halves", "interleaved"])
@pytest.mark.parametrize("writes", ["halves", "interleaved"])
def test_rope(reads, writes):
    shapes = itertools.product([(0, 6), (0, 10), (4, 10), (1, 10)], (3, 6), [(-1, 1), (1, -1)])
    for ((start, width), columns, signs), dtype in itertools.product(shapes, DTYPES):
        attrs = RopeAttrs((Rotated(dtype, start),), 3, reads, writes, signs)
        table = (("tokens", columns), "fp16")
        types = {"x": (("batch", 4, "tokens", width), "bf16"), "cos": table, "sin": table}
        assert_matches_back(Rope, attrs, types)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_pointwise_conv(dtype, activation):
    norm = Step("sub", "fp32"), Step("over_root", "fp32", 0.1), Step("mul", dtype)
    attrs = PointwiseConvAttrs(dtype, True, (*norm, Step("add", dtype), Step(activation, dtype)))
    types = dict.fromkeys(("bias", "step0", "step1", "step2"), ((5,), "fp16"))
    types |= {"x": (("batch", 8, 5, 5), "bf16"), "weight": ((5, 8, 1, 1), "bf16")}
    assert_matches_back(PointwiseConv, attrs, types | {"step3": (("batch", 5, 5, 5), "bf16")})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_mlp(dtype, activation):
    layers = Layer(dtype, "out_in", epilogue=(Step(activation, dtype),)), Layer(dtype, "in_out")
    types = {
        "x": (("batch", 8), dtype),
        "weight": ((5, 8), dtype),
        "layer1_weight": ((8, 5), dtype),
    }
    assert_matches_back(GatedMlp, GatedMlpAttrs(layers, dtype=dtype), types)
