"""Matching a fused op's own expansion gives the op back."""

import itertools

import pytest
from xdsl.dialects.builtin import ModuleOp

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.linear import Linear, LinearAttrs
from opgraft.ir.fused.rms_norm import RmsNorm, RmsNormAttrs
from opgraft.ir.module import new_context, verify
from opgraft.ir.types import TensorType
from opgraft.passes import PASSES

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
    matched, output = list(module.ops)[len(inputs) :]
    assert (type(matched), matched.attrs, list(matched.operands)) == (kind, attrs, operands)
    assert list(output.operands) == list(matched.results)


@pytest.mark.parametrize("axes", ["out_in", "in_out"])
def test_linear(axes):
    for x, weight, out, addend in itertools.product(DTYPES, DTYPES, DTYPES, (False, True)):
        attrs = LinearAttrs(out, axes, addend, alpha=0.5, beta=3.0 if addend else 1.0)
        types = {
            "x": (("batch", 3, 8), x),
            "weight": ((5, 8) if axes == "out_in" else (8, 5), weight),
            "addend": ((5,), weight),
        }
        assert_matches_back(Linear, attrs, types)


@pytest.mark.parametrize("epsilon", [1e-6, None])
@pytest.mark.parametrize("residual", [None, "bf16", "fp32"])
def test_rms_norm(epsilon, residual):
    weights = [(False, None, "fp32")]
    weights += itertools.product([True], [None, "bf16", "fp32"], ["bf16", "fp32"])
    for out, root, (weight, one_plus, normed) in itertools.product(DTYPES, DTYPES, weights):
        attrs = RmsNormAttrs(out, epsilon, residual, weight, one_plus, root, normed)
        rows = (("batch", 8), "bf16")
        types = {"x": rows, "residual": rows, "weight": ((8,), "fp16"), "epsilon": ((), "fp32")}
        assert_matches_back(RmsNorm, attrs, types)
