import io

import numpy as np
import pytest
import torch
from launching import one_layer, planned, run_expansion
from xdsl.parser import Parser
from xdsl.printer import Printer

from opgraft.hosts.onnx import tensors
from opgraft.ir.fused.linear import Linear, with_panels
from opgraft.ir.literals import parse_literal, print_literal
from opgraft.ir.module import new_context
from opgraft.ir.schedule import Packing
from opgraft.ir.types import TensorType
from opgraft.ir.weights import Panels
from opgraft.pipeline.planning import lone_op
from opgraft.runtime import specs


def packed_layer(axes, outputs=70, inputs=9):
    dense = torch.randn(outputs, inputs) if axes == "out_in" else torch.randn(inputs, outputs)
    panels = Panels.of(dense.shape, Packing(int(axes == "in_out")))
    stored = torch.tensor(np.asarray(tensors.packed(dense.numpy, "fp32", panels).numpy()))
    return one_layer("fp32", axes, format=panels), stored, dense


@pytest.mark.parametrize("outputs", [1, 32, 70])
@pytest.mark.parametrize("axes", ["out_in", "in_out"])
def test_panels_dequantize_to_the_matrix_that_was_packed(axes, outputs):
    attrs, stored, dense = packed_layer(axes, outputs)
    (result,) = run_expansion(Linear, attrs, [torch.eye(9), stored])
    assert torch.equal(result, dense.T if axes == "out_in" else dense)


def test_a_weight_has_its_logical_shape_in_any_format():
    attrs, stored, _ = packed_layer("out_in")
    (weight,) = attrs.weights({"weight": TensorType.of(stored.shape, "bf16")})
    assert stored.shape == (3, 9, 32)
    assert (weight.in_features, weight.out_features, weight.bits) == (9, 70, 16)


def test_parts_that_do_not_fit_their_format_are_refused():
    attrs, stored, _ = packed_layer("out_in")
    with pytest.raises(ValueError, match=r"weight fp32\[70, 9\] does not fit"):
        specs.checked_op(Linear, attrs, specs.layouts_of([torch.ones(1, 9), stored[:2]]))
    with pytest.raises(ValueError, match="no kernel reads x in panels"):
        with_panels(attrs, {"x": attrs.layers[0].format})


@pytest.mark.parametrize(("target", "family"), [("h100", "triton"), ("webgpu", "wgsl")])
def test_a_kernel_declines_a_format_that_it_cannot_load(target, family):
    attrs, stored, _ = packed_layer("out_in")
    op = planned(Linear, attrs, [torch.ones(1, 9), stored], target)
    assert not op.schedule
    assert op.remarks[0].reason.startswith(f"the {family} kernel ")
    assert op.remarks[0].reason.endswith(" reads no panels weight")


@pytest.mark.parametrize("weight_format", [None, "int4", "nf4"])
def test_a_format_is_read_back_from_ir_text(weight_format):
    sizes = dict(tokens=1, in_features=256, out_features=8, weight_format=weight_format)
    attrs = lone_op("linear", sizes).attrs if weight_format else packed_layer("out_in")[0]
    text = io.StringIO()
    print_literal(Printer(text), attrs)
    assert parse_literal(Parser(new_context(), text.getvalue()), type(attrs)) == attrs


@pytest.mark.parametrize("shape", [(), (9,), (1, 9, 70), ("d0", 70)])
def test_only_a_matrix_of_known_shape_is_packed(shape):
    with pytest.raises(ValueError, match="only a matrix of known shape"):
        Panels.of(shape, Packing(0))
