"""A node with an integer operand and sizes that are sums, as a growing cache needs."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import opgraft
from opgraft.declarations.families import CpuTiles
from opgraft.declarations.kernel import KERNELS
from opgraft.hosts.onnx.grafter import function_for
from opgraft.hosts.onnx.nodes import ONNX_DTYPES
from opgraft.hosts.onnx.signature import DOMAIN, Signature, op_type_for
from opgraft.ir import core
from opgraft.ir.fused import FUSED_OPS, FusedOp
from opgraft.ir.schedule import Schedule
from opgraft.ir.sizes import sum_of
from opgraft.ir.types import TensorType
from opgraft.kernels.cpu.instance import Instance, tensor
from opgraft.lowering.plan import Plan, only
from opgraft.lowering.planners import PLANNERS
from opgraft.lowering.tuning.file import Tuning
from opgraft.pipeline.planning import lone_op
from opgraft.runtime.onnxruntime.op_table import entry_for
from opgraft.targets.catalog import load_target

HEADER = """#include "call.h"
namespace opgraft {
template <class Config, class Past, class New, class Offset, class Scale, class Out>
Status append(const Config&, Past past, New added, Offset offset, Scale scale, Out out) {
  for (int64_t row = 0; row < out.rows; ++row)
    for (int64_t col = 0; col < out.cols; ++col)
      *out.at(row, col) = *scale.at(row, 0) * (row < past.rows ? *past.at(row, col)
                                               : *added.at(row - past.rows, col) + *offset.data);
  return kOk;
}
}"""
TYPES = {
    "x": TensorType.of(("past", 4), "fp32"),
    "added": TensorType.of(("new", 4), "fp32"),
    "offset": TensorType.of((1,), "int64"),
    "scale": TensorType.of((sum_of(["past", "new"]), 1), "fp32"),
}


class Append(FusedOp):
    name = "fused.append"

    @staticmethod
    def operand_roles(attrs):
        return {name: "index" if name == "offset" else "activation" for name in TYPES}

    @classmethod
    def result_shapes(cls, attrs, shapes):
        return {"out": ((sum_of(shape[0] for shape in shapes[:2]), 4), "fp32")}

    def check_shapes(self, types):
        self.require(types["x"].rank == 2, "takes matrices")

    def expand(self, build):
        past, added, offset, scale = self.operands
        grown = build.concat([past, build.add(added, build.cast(offset, "fp32"))], axis=0)
        return [build.mul(grown, scale)]

    def describe(self):
        return "append"


@pytest.fixture
def model(tmp_path, monkeypatch):
    (header := tmp_path / "append.h").write_text(HEADER)
    monkeypatch.setitem(KERNELS, ("cpu", "append"), {})

    class AppendRows(CpuTiles, frozen=True, kw_only=True):
        name, patterns = "append", ("append",)
        tiles_per_task: int

        def registers(self):
            return 1

    def instantiate(attrs, kernel, views):
        return Instance(str(header), kernel, [tensor(views, name) for name in views])

    schedule = only(AppendRows((1, 4), lanes=4, tiles_per_task=1))
    monkeypatch.setitem(FUSED_OPS, "append", Append)
    monkeypatch.setitem(PLANNERS, "append", {"cpu": lambda *_: Plan(schedule, True, "")})
    code = SimpleNamespace(instantiate=instantiate)
    monkeypatch.setitem(sys.modules, "opgraft.kernels.cpu.append", code)

    op = Append.from_operands(None, [core.Input.of((), [t]).result for t in TYPES.values()])
    op.schedule = schedule
    signature = Signature.of(op)
    assert json.loads(signature.text)["operands"][3]["shape"] == ["d1 + d0", 1]
    function = function_for(signature, 18)
    inputs = [ir.val(name, ONNX_DTYPES[t.dtype], [None] * t.rank) for name, t in TYPES.items()]
    outputs = [ir.val("out", ir.DataType.FLOAT)]
    node = ir.node(function.name, inputs, {"spec": signature.text}, domain=DOMAIN, outputs=outputs)
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports={"": 18, DOMAIN: 1}, name="g")
    return ir.to_proto(ir.Model(graph, ir_version=10, functions=[function])).SerializeToString()


def feeds(past, new, total):
    random = np.random.default_rng(0)
    shapes = {"x": (past, 4), "added": (new, 4), "scale": (total, 1)}
    floats = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return floats | {"offset": np.array([3])}


def test_the_kernel_and_the_function_body_both_grow_the_result(model):
    sessions = opgraft.inference_session(model), onnxruntime.InferenceSession(model)
    for past, new, total in [(5, 3, 8), (0, 2, 2), (1, 1, 2), (7, 1, 1), (0, 0, 0)]:
        given = feeds(past, new, total)
        expected = np.concatenate([given["x"], given["added"] + 3]) * given["scale"]
        for session in sessions:
            np.testing.assert_array_equal(session.run(None, given)[0], expected, strict=True)

    with pytest.raises(InvalidArgument, match=r"scale is \[7, 1\], and must be \[8, 1\]"):
        sessions[0].run(None, feeds(5, 3, 7))


def test_a_sum_whose_terms_no_operand_has_is_one_size():
    attrs = lone_op("rms_norm", {"tokens": 1, "hidden": 8}).attrs
    types = [TensorType.of(shape, "bf16") for shape in [(sum_of(["past", 1]), 8), (8,)]]
    op = FUSED_OPS["rms_norm"].from_types(attrs, types)
    op.schedule = Schedule("cpu", ())
    assert Signature.of(op).operands[0].shape == ("d0", 8)

    edited = Signature.of(op).text.replace("d0", "d0 + 1")
    with pytest.raises(ValueError, match="no operand gives d0"):
        entry_for(op_type_for("rms_norm", edited), edited, load_target("x86-avx2"), Tuning())
