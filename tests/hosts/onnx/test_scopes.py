"""Subgraphs, functions, opsets and names."""

import numpy as np
import onnx
import pytest
from onnx_graphs import (
    assert_close,
    assert_same_answers,
    layer,
    model_of,
    normal,
    op_types,
    rewritten,
    run,
    saved,
    unoptimised,
    weight,
    with_and_without_library,
)

import opgraft

X = {"x": normal(3, 48)}
NORM = """square = Mul(x, x)
    mean = {mean}
    epsilon = Constant<value = float {{0.25}}>()
    total = Add(mean, epsilon)
    root = Sqrt(total)
    n = Div(x, root)"""
NORM_18 = NORM.format(mean="ReduceMean(square, last)").replace(
    "mean =", "last = Constant<value = int64[1] {-1}>() mean =", 1
)


@pytest.mark.parametrize(("opset", "ir_version"), [(11, 6), (12, 7), (13, 7), (17, 8), (25, 12)])
def test_old_and_new_opsets(tmp_path, opset, ir_version):
    norm = NORM_18 if opset >= 18 else NORM.format(mean="ReduceMean<axes = [-1]>(square)")
    text = f"g (float[N, 48] x) => (float[N, 40] y) {{ {norm} y = Gemm<transB = 1>(n, w, b) }}"
    model = model_of(text, opset=opset, ir_version=ir_version, w=weight(40, 48), b=normal(40))
    after, _ = assert_same_answers(tmp_path, model, {"rms_norm": 1, "linear": 1}, X)
    assert {o.domain: o.version for o in after.opset_import} == {"": opset, "opgraft": 1}
    assert after.ir_version == max(ir_version, 8)


def test_before_ir_4_every_initializer_is_an_input_and_a_constant(tmp_path):
    model = layer(opset=11, ir_version=3)
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [48, 40]))
    after, _ = assert_same_answers(tmp_path, model, {"linear": 1}, X)
    assert [value.name for value in after.graph.input] == ["x"]


def test_branches_are_rewritten_and_what_they_read_survives(tmp_path):
    text = f"""g (float[N, 48] x, bool flag) => (float[N, 40] y, float[N, 48] n) {{
        {NORM_18}
        y = If(flag) <
            then_branch = yes () => (float[N, 40] a) {{ a = MatMul(n, w) }},
            else_branch = no () => (float[N, 40] b) {{ p = MatMul(square, w) b = Relu(p) }}> }}"""
    model, fused = model_of(text, w=weight(48, 40)), {"rms_norm": 1, "linear": 2}
    feeds = [{**X, "flag": np.array(flag)} for flag in (True, False)]
    after, _ = assert_same_answers(tmp_path, model, fused, *feeds)
    assert sorted(op_types(after)) == ["If", "Mul", "RmsNorm"]


def test_a_loop_body_is_rewritten(tmp_path):
    text = f"""g (float[N, 48] first, int64 count) => (float[N, 48] y) {{
        y = Loop(count, "", first) <body = step (int64 i, bool on, float[N, 48] x)
            => (bool again, float[N, 48] next) {{
                again = Identity(on) {NORM_18} p = MatMul(n, w) next = Add(p, x) }}> }}"""
    feeds = [{"first": X["x"], "count": np.array(count)} for count in (0, 3)]
    model = model_of(text, w=weight(48, 48))
    assert_same_answers(tmp_path, model, {"rms_norm": 1, "linear": 1}, *feeds)


def test_a_loop_may_change_the_shape_of_what_it_carries(tmp_path):
    text = """g (float[1, 48] first, int64 count) => (float[M, 48] y) {
        y = Loop(count, "", first) <body = step (int64 i, bool on, float[?, 48] x)
            => (bool again, float[?, 48] next) {
                again = Identity(on) p = MatMul(x, w) next = Concat<axis = 0>(x, p) }> }"""
    feeds = {"first": normal(1, 48), "count": np.array(3)}
    assert_same_answers(tmp_path, model_of(text, w=weight(48, 48)), {"linear": 1}, feeds)


FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'


def test_a_function_is_inlined_only_where_it_holds_a_graft(tmp_path):
    text = f"""g (float[N, 48] x) => (float[N, 48] y) {{
        a = local.Block(x, w) b = local.Squash(a) y = local.Block(b, v) }}
    {FUNCTION} Norm (x) => (n) {{ {NORM_18} }}
    {FUNCTION} Block (x, w) => (y) {{ n = local.Norm(x) y = MatMul(n, w) }}
    {FUNCTION} Squash (x) => (y) {{ y = Softsign(x) }}"""
    model = model_of(text, w=weight(48, 48), v=weight(48, 48, seed=2))
    after, _ = assert_same_answers(tmp_path, model, {"rms_norm": 2, "linear": 2}, X)
    assert op_types(after) == ["Linear", "Squash", "Linear"]
    assert [f.name for f in after.functions if f.domain == "local"] == ["Norm", "Block", "Squash"]


def test_a_familiar_name_in_another_domain_is_not_read(tmp_path):
    text = f"""g (float[N, 48] x) => (float[N, 48] y) {{ y = local.MatMul(x, w) }}
    {FUNCTION} MatMul (a, b) => (c) {{ row = ReduceMax(b) c = Mul(a, row) }}"""
    after, _ = assert_same_answers(tmp_path, model_of(text, w=weight(48, 48)), {}, X)
    assert op_types(after) == ["MatMul"]


def test_names_stay_text_and_new_ones_are_unique(tmp_path):
    name = '"); abort(); /* \n ü'
    model = layer()
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = name
    for taken in ("w.packed", "opgraft_Constant_out"):
        model.graph.node.append(onnx.helper.make_node("Neg", ["y"], [taken], name=taken))
        model.graph.output.append(onnx.helper.make_tensor_value_info(taken, 1, [name, 40]))
    assert_same_answers(tmp_path, model, {"linear": 1}, {name: X["x"]})


def test_all_metadata_is_kept(tmp_path):
    text = """g (float[rows, 48] x, float[7] unused) => (float[rows, 40] z, float[rows, 40] y) {
        y = MatMul(x, w) z = Softsign(y) }"""
    model = model_of(text, w=weight(48, 40), spare=normal(3))
    model.MergeFrom(
        onnx.ModelProto(producer_name="p", producer_version="1", domain="d", model_version=9)
    )
    graph = model.graph
    for index, part in enumerate([model, graph, *graph.node, *graph.input, *graph.initializer]):
        part.doc_string = f"note {index}"
        part.metadata_props.add(key="owner", value=str(index))
    graph.quantization_annotation.add(tensor_name="y").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="spare"
    )
    graph.output[1].type.denotation = "TENSOR"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    feeds = {**X, "unused": normal(7)}
    after, _ = assert_same_answers(tmp_path, model, {"linear": 1}, feeds)

    for field in ("producer_name", "producer_version", "domain", "model_version"):
        assert getattr(after, field) == getattr(model, field)
    stored = {tensor.name: tensor for tensor in after.graph.initializer}
    pairs = [(model, after), (graph, after.graph), (graph.initializer[0], stored["w.packed"])]
    for old, new in [*pairs, *zip(graph.node, after.graph.node, strict=True)]:
        assert (old.doc_string, old.metadata_props) == (new.doc_string, new.metadata_props)
    assert after.graph.quantization_annotation == graph.quantization_annotation
    assert after.graph.name == "g" and stored["spare"] == graph.initializer[1]


def test_a_sparse_initializer_is_kept(tmp_path):
    text = "g (float[N, 48] x) => (float[N, 40] y) { p = MatMul(x, w) y = Add(p, s) }"
    model = model_of(text, w=weight(48, 40))
    values = onnx.numpy_helper.from_array(normal(2), "s")
    indices = onnx.numpy_helper.from_array(np.array([3, 9]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [40]))
    source = saved(model, tmp_path / "model.onnx")
    assert opgraft.rewrite(source, tmp_path / "out.onnx").fused == {"linear": 1}
    after = onnx.load(tmp_path / "out.onnx")
    assert after.graph.sparse_initializer == model.graph.sparse_initializer
    for results in with_and_without_library(tmp_path / "out.onnx", X)[0]:
        assert_close(results, run(unoptimised(source), X))


def test_a_classifier_that_returns_maps(tmp_path):
    text = """g (float[N, 48] x) => (seq(map(int64, float)) y) {
        p = MatMul(x, w) y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(p) }"""
    model = model_of(text, w=weight(48, 2))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    path, _ = rewritten(saved(model, tmp_path / "model.onnx"), {"linear": 1})
    (rows,) = opgraft.inference_session(path).run(None, X)
    assert_close(
        [np.array([[row[4], row[7]] for row in rows], np.float32)], [X["x"] @ weight(48, 2)]
    )


def test_onnxruntimes_own_domain_need_not_be_imported(tmp_path):
    model = layer()
    model.graph.node[0].domain, model.graph.node[0].op_type = "com.microsoft", "FusedMatMul"
    assert_same_answers(tmp_path, model, {"linear": 1}, X)
