"""The layers of an ONNX file, on both sides of every switch of variant and edge of a tile."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from descriptors import extending
from msgspec.structs import replace
from onnx_graphs import BF16, assert_close, model_of, normal, rewritten, run, saved, weight

import opgraft
from opgraft.declarations.kernel import kernel_for
from opgraft.ir.fused.linear import Layer, Linear, LinearAttrs
from opgraft.ir.weights import Panels
from opgraft.lowering.linear.cpu import plan_node
from opgraft.runtime.launchers import Call, cpu
from opgraft.runtime.onnxruntime.op_table import stored_problem
from opgraft.runtime.specs import checked_op, layouts_of, views_of
from opgraft.targets.catalog import load_target
from opgraft.targets.detect_cpu import cpu_features, features_of

TOKENS = (0, 1, 2, 3, 5, 8, 9, 12, 13, 24, 25, 133, 257)
INPUTS, OUTPUTS = 291, 77
PRODUCTS = {"in_out": "MatMul(x, w)", "out_in": "Gemm<transB = 1>(x, w)"}


def session_for(folder, model, target, fused):
    if not set(features_of(target)) <= set(cpu_features()):
        pytest.skip(f"this CPU cannot run {target}")
    path, report = rewritten(saved(model, folder / "model.onnx"), fused)
    # A descriptor of one's own brings no wider kernels along.
    opgraft.write_library(path, folder / "lib.so", target=extending(folder, target, {}))
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = False  # So that AddressSanitizer sees each tensor's bounds.
    options.register_custom_ops_library(str(folder / "lib.so"))
    bare = onnx.load(path)
    del bare.functions[:]
    return onnxruntime.InferenceSession(bare.SerializeToString(), options), report


@pytest.mark.parametrize("target", ["generic-cpu", "x86-avx2", "x86-avx512"])
@pytest.mark.parametrize(
    ("layout", "exact_in", "packed"),
    [
        ("in_out", BF16, True),
        ("out_in", np.float16, True),
        ("out_in", np.float32, True),
        ("out_in", BF16, False),
        ("in_out", np.float16, False),
    ],
)
def test_one_layer(tmp_path, layout, exact_in, packed, target):
    values = weight(INPUTS, OUTPUTS, exact_in=exact_in)
    # A second reader keeps the weight from being packed.
    outputs, reader = ("", "") if packed else (", float[1, 1] top", "top = ReduceMax(w)")
    text = f"""g (float[N, {INPUTS}] x) => (float[N, {OUTPUTS}] y{outputs}) {{
        y = {PRODUCTS[layout]} {reader} }}"""
    model = model_of(text, w=values if layout == "in_out" else values.T)
    session, report = session_for(tmp_path, model, target, {"linear": 1})
    assert bool(report.sites[0].schedule.storage[0].panels) == packed
    for tokens in TOKENS:
        x = normal(tokens, INPUTS)
        exact = (x.astype(np.float64) @ values).astype(np.float32)
        x[1:2, -1] = np.nan
        result, others = run(session, {"x": x})[0], np.arange(tokens) != 1
        assert np.isnan(result[~others]).all()
        assert_close([result[others]], [exact[others]])


@pytest.mark.parametrize("target", ["generic-cpu", "x86-avx512"])
def test_merged_layers_of_different_types_and_sizes(tmp_path, target):
    text = """g (float[N, 45] x) => (float[N, 2] a, float[N, 33] b, float[N, 70] c) {
        n = RMSNormalization(x, scale) a = MatMul(n, u) b = Gemm(n, v, bias)
        p = MatMul(n, w) c = Relu(p) }"""
    stored = {"u": weight(45, 2), "v": weight(45, 33, exact_in=np.float16), "w": normal(45, 70)}
    model = model_of(text, opset=23, scale=normal(45), bias=normal(33), **stored)
    session, report = session_for(tmp_path, model, target, {"rms_norm": 1, "linear": 3})
    assert report.launches == 1
    stock = onnxruntime.InferenceSession(model.SerializeToString())
    for feeds in ({"x": normal(tokens, 45)} for tokens in TOKENS):
        results, expected = (np.hstack(run(one, feeds)) for one in (session, stock))
        assert_close([results], [expected])


@pytest.mark.arm
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("tokens", [1, 13, 133])
def test_a_nodes_kernels_on_arm(tokens, packed):
    x, matrix = torch.randn(tokens, INPUTS), torch.randn(OUTPUTS, INPUTS).bfloat16()
    layer, stored = Layer("fp32", "out_in"), matrix
    if packed:
        layer = replace(layer, format=Panels((OUTPUTS, INPUTS), 0, 32))
        padded = torch.nn.functional.pad(matrix, (0, 0, 0, -OUTPUTS % 32))
        stored = padded.unflatten(0, (-1, 32)).mT.contiguous()
    attrs, target = LinearAttrs((layer,)), load_target("arm-neon")
    op = checked_op(Linear, attrs, layouts_of([x, stored]))
    (variant,) = plan_node(stored_problem(op, target), target).schedule.variants
    assert variant.kernel.endswith("_panels") or (tokens, packed) == (1, False)
    tensors = [x, stored.flatten(1), torch.full((tokens, OUTPUTS), torch.nan)]
    kernel, views = kernel_for("cpu", "linear", variant), views_of(op, layouts_of(tensors))
    cpu.launcher(Call(op, "", kernel, views, x.device))(tensors)
    assert_close([tensors[2].numpy()], [(x.double() @ matrix.double().T).float().numpy()])
