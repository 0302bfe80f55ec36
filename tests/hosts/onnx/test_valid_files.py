"""Valid files of unusual kinds. A rewrite that reports success gives a file that loads."""

import cProfile
import itertools
import pstats
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx_graphs import assert_close, layer, model_of, normal, run, saved, weight

import opgraft
from opgraft.hosts.onnx import loading

ONES = {"x": np.ones((1, 64), np.float32)}
ADD = "t = MatMul(x, w) {y} = Add(t, {b})"


def with_sparse_bias(folder, place, external, name, width):
    """All of x, w and the bias are 1."""
    values = numpy_helper.from_array(np.ones(width, np.float32), name)
    indices = numpy_helper.from_array(np.arange(width))
    for tensor in (values, indices) * external:
        with (folder / "bias").open("ab") as file:
            onnx.external_data_helper.set_external_data(
                tensor, "bias", file.tell(), file.write(tensor.raw_data)
            )
        tensor.ClearField("raw_data")
    bias = helper.make_sparse_tensor(values, indices, [width])
    body = ADD.format(y="y", b="b")
    if place == "body":
        body = f"""flag = Constant<value = bool {{1}}>() y = If(flag) <
            then_branch = yes () => (float[1, {width}] a) {{ {ADD.format(y="a", b="b")} }},
            else_branch = no () => (float[1, {width}] c) {{ c = MatMul(x, w) }}>"""
    default = f", float[{width}] b" * (place == "default")
    text = f"g (float[1, 64] x{default}) => (float[1, {width}] y) {{ {body} }}"
    model = model_of(text, w=np.ones((64, width), np.float32))
    graph = model.graph.node[1].attribute[0].g if place == "body" else model.graph
    graph.node[1].input[1] = name
    for value in model.graph.input[1:]:
        value.name = name
    if place == "constant":
        graph.node.insert(0, helper.make_node("Constant", [], [name], sparse_value=bias))
    else:
        graph.sparse_initializer.append(bias)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("place", "external", "name", "width"),
    [
        *itertools.product(("main", "constant"), (False, True), ["b"], [32]),
        ("body", False, "b", 32),
        ("main", False, "w.packed", 32),
        ("default", False, "b", 32),
        ("main", True, "b", 512),
    ],
)
def test_a_sparse_tensor_stays_sparse_and_comes_along(tmp_path, place, external, name, width):
    for folder in ("from", "to"):
        (tmp_path / folder).mkdir()
    source = with_sparse_bias(tmp_path / "from", place, external, name, width)
    assert (run(onnxruntime.InferenceSession(source), ONES)[0] == 65).all()
    report = opgraft.rewrite(source, fast := tmp_path / "to" / "fast.onnx", verify=True)
    assert report.fused["linear"]
    (tmp_path / "from").rename(tmp_path / "gone")
    assert "sparse_" in str(onnx.load(fast, load_external_data=False).graph)
    for start in (onnxruntime.InferenceSession, opgraft.inference_session):
        assert (run(start(fast), ONES)[0] == 65).all()


def test_the_body_of_another_op_is_left_and_still_verified(tmp_path):
    text = """g (float[4, 48] x) => (float[4, 40] y, float[4, 40] z) { rows = SplitToSequence(x)
        each = SequenceMap(rows) <
            body = b (float[1, 48] r) => (float[1, 40] o) { o = MatMul(r, w) }>
        y = ConcatFromSequence<axis = 0>(each) z = MatMul(x, w) }"""
    source, x = saved(model_of(text, w=weight(48, 40)), tmp_path / "model.onnx"), normal(4, 48)
    report = opgraft.rewrite(source, tmp_path / "fast.onnx", verify=True)
    assert report.fused == {"linear": 1} and "in the body of a SequenceMap" in str(report)
    results = run(onnxruntime.InferenceSession(tmp_path / "fast.onnx"), {"x": x})
    assert_close(results, [x @ weight(48, 40)] * 2)


def test_metadata_keeps_its_order(tmp_path):
    model = layer()
    for owner, key in itertools.product((model, model.graph), "zam"):
        owner.metadata_props.add(key=key, value=key.upper())
    assert opgraft.rewrite(saved(model, tmp_path / "a.onnx"), tmp_path / "b.onnx").fused
    after = onnx.load(tmp_path / "b.onnx")
    assert after.metadata_props == model.metadata_props == after.graph.metadata_props


def test_a_rewrite_that_would_not_load_is_not_written(tmp_path):
    source = saved(layer(), tmp_path / "a.onnx")
    with (
        mock.patch("opgraft.hosts.onnx.grafter.op_type_for", side_effect=["Called", "Defined"]),
        pytest.raises(ValueError, match=r"not written: onnxruntime loads .* would refuse"),
    ):
        opgraft.rewrite(source, tmp_path / "b.onnx")
    assert [*tmp_path.iterdir()] == [source]


def with_functions(levels, calls):
    def function(level):
        op = f"local.F{level - 1}" if level else "Neg"
        steps = " ".join(f"v{i + 1} = {op}(v{i})" for i in range(calls))
        imports = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
        return f"{imports} F{level} (v0) => (v{calls}) {{ {steps} }}"

    text = (
        f"g (float[N, 48] x) => (float[N, 40] y) {{ h = local.F{levels - 1}(x) y = MatMul(h, w) }}"
    )
    return model_of(text + " ".join(map(function, range(levels))), w=weight(48, 40))


def with_loops(levels):
    """Each doubles the rows of its value, so no size holds from one round to the next."""
    model = model_of(
        "g (float[N, 8] v0, int64 n) => (float[?, 8] r0) { t = Neg(v0) }", w=weight(8, 8)
    )
    graph = model.graph
    for level in range(levels):
        loop = graph.node.add(op_type="Loop", input=["n", "", f"v{level}"], output=[f"l{level}"])
        graph.node.add(op_type="Concat", input=[f"l{level}"] * 2, output=[f"r{level}"])
        graph.node[-1].attribute.append(helper.make_attribute("axis", 0))
        graph = loop.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
        graph.name, inner = "b", level + 1
        for name, dtype in ((f"i{inner}", 7), (f"c{inner}", 9), (f"v{inner}", 1)):
            graph.input.append(
                helper.make_tensor_value_info(name, dtype, None if dtype == 1 else [])
            )
        graph.node.add(op_type="Identity", input=[f"c{inner}"], output=[f"d{inner}"])
        for name, dtype in ((f"d{inner}", 9), (f"r{inner}", 1)):
            graph.output.append(helper.make_tensor_value_info(name, dtype, None))
    graph.node.add(op_type="MatMul", input=[f"v{levels}", "w"], output=[f"r{levels}"])
    return model


@pytest.mark.parametrize("build", [lambda levels: with_functions(levels, 1), with_loops])
def test_nesting_is_followed_up_to_the_limit_and_refused_past_it(tmp_path, build):
    (path := tmp_path / "model.onnx").write_bytes(build(loading.MOST_LEVELS).SerializeToString())
    assert opgraft.explain(path).fused == {"linear": 1}
    for levels in (loading.MOST_LEVELS + 1, 60):
        path.write_bytes(build(levels).SerializeToString())
        with pytest.raises(ValueError, match="nest more than 30 deep"):
            opgraft.explain(path)


def test_functions_that_stand_for_too_many_nodes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="more than 1,000,000 nodes"):
        opgraft.explain(saved(with_functions(20, 10), tmp_path / "model.onnx"))


def test_the_work_for_each_layer_does_not_grow_with_their_number(tmp_path):
    """It counts Python's calls, which no other load on the machine changes."""

    def calls(layers):
        names = [f"t{index}" for index in range(layers)]
        body = " ".join(f"{name} = MatMul(x, w{name})" for name in names)
        body += f" y = Concat<axis = 1>({', '.join(names)})"
        text = f"g (float[N, 8] x) => (float[N, ?] y) {{ {body} }}"
        source = saved(
            model_of(text, **{f"w{n}": weight(8, 8) for n in names}), tmp_path / "a.onnx"
        )
        with cProfile.Profile() as profile:
            assert opgraft.explain(source).launches == layers // 4
        return pstats.Stats(profile).total_calls

    calls(4)
    assert calls(600) < 6.3 * calls(100)
