import random

import numpy as np
import onnx
import pytest
from onnx_graphs import (
    assert_close,
    assert_same_answers,
    model_of,
    normal,
    op_types,
    rewritten,
    run,
    saved,
    unoptimised,
    weight,
)

import opgraft

ROTATION = """g (float[B, 2, T, 8] x, float[T, {width}] angles) => (float[B, 2, T, 8] y) {{
    {table} cos = Cos(both) sin = Sin(both)
    low, high = Split<axis = -1>(x) minus = Neg(high) turned = Concat<axis = -1>(minus, low)
    a = Mul(x, cos) b = Mul(turned, sin) y = Add(a, b) }}"""
NORM = """g (float[N, 48] x) => (float[N, 40] y) {
    square = Mul(x, x) mean = ReduceMean<axes = [1]>(square) total = Add(mean, epsilon)
    root = Sqrt(total) n = Div(x, root) scaled = Mul(n, scale) p = MatMul(scaled, w)
    deep = Unsqueeze<axes = [2]>(p) shares = Softmax(deep) y = Squeeze<axes = [2]>(shares) }"""


def norm_and_layer():
    epsilon = np.array(0.25, np.float32)
    return model_of(NORM, opset=11, epsilon=epsilon, scale=normal(48), w=weight(48, 40))


@pytest.mark.parametrize(
    ("width", "table", "fused"),
    [(4, "both = Concat<axis = -1>(angles, angles)", 1), (8, "both = Identity(angles)", 0)],
)
def test_full_width_tables_must_be_seen_to_repeat(tmp_path, width, table, fused):
    model = model_of(ROTATION.format(width=width, table=table), opset=13)
    feeds = {"x": normal(3, 2, 5, 8), "angles": normal(5, width)}
    sites = {"rope": 1} if fused else {}
    after, report = assert_same_answers(tmp_path, model, sites, feeds, standard_ops=True)
    assert op_types(after).count("RotaryEmbedding") == fused
    assert fused or "one angle for each pair" in str(report)


def test_old_nodes_keep_their_meaning_in_opset_23(tmp_path):
    """Before opset 13, Softmax took all axes from the second on together."""
    model, feeds = norm_and_layer(), {"x": normal(3, 48)}
    options = {"standard_ops": True, "target": "h100"}
    after, _ = assert_same_answers(tmp_path, model, {"rms_norm": 1}, feeds, **options)
    assert [(o.domain, o.version) for o in after.opset_import] == [("", 23)]
    assert {tensor.data_type for tensor in after.graph.initializer} == {onnx.TensorProto.FLOAT}


def test_a_file_with_our_nodes_loses_them(tmp_path):
    ours, _ = rewritten(saved(norm_and_layer(), tmp_path / "in.onnx"), {"rms_norm": 1, "linear": 1})
    model, feeds = onnx.load(ours), {"x": normal(3, 48)}
    after, _ = assert_same_answers(tmp_path, model, {"rms_norm": 1}, feeds, standard_ops=True)
    assert not after.functions and {node.domain for node in after.graph.node} == {""}


@pytest.mark.parametrize("shape", ["B, 2, T, 8", "B, T, 8"])
def test_no_tokens(tmp_path, shape):
    text = ROTATION.format(width=4, table="both = Concat<axis = -1>(angles, angles)")
    model = model_of(text.replace("B, 2, T, 8", shape), opset=13)
    feeds = {"x": normal(3, *[2] * ("2" in shape), 0, 8), "angles": normal(0, 4)}
    assert_same_answers(tmp_path, model, {"rope": 1}, feeds, standard_ops=True)


def test_a_function_keeps_its_meaning_for_each_caller(tmp_path):
    model = norm_and_layer()
    callers = model_of(
        """g (float[2, 3, 4] u, float[2, 3] v) => (float[2, 3, 4] a, float[2, 3] b) {
            a = local.Shares(u) b = local.Shares(v) }
        <domain: "local", opset_import: ["" : 11]> Shares (x) => (y) { y = Softmax(x) }""",
        opset=11,
    )
    del callers.opset_import[0]
    model.MergeFrom(callers)
    feeds = {"x": normal(3, 48), "u": normal(2, 3, 4), "v": normal(2, 3)}
    assert_same_answers(tmp_path, model, {"rms_norm": 1}, feeds, standard_ops=True)


def with_norm(node, opset, functions="", **weights):
    """`node` reads the norm of x, [2, 4, 6], and gives y."""
    axes = "(p, last)" if opset >= 18 else "<axes = [-1]>(p)"
    text = f"""g (float[N, 4, 6] x) => (float[?, ?, ?] y) {{
        p = Mul(x, x) m = ReduceMean{axes} a = Add(m, eps) s = Sqrt(a) n = Div(x, s) {node} }}"""
    constants = {"last": np.array([-1]), "eps": np.array(0.25, np.float32)}
    return model_of(text + functions, opset=opset, **constants, **weights)


FUNCTION = '<domain: "local", opset_import: ["" : {}]> F<k> (i) => (o) {{ o = {}(i) }}'
GROUPS = {"scale": normal(2), "bias": normal(2, seed=1)}
OLD_NODES = {
    "a scale for each group": with_norm(
        "y = GroupNormalization<num_groups = 2>(n, scale, bias)", 18, **GROUPS
    ),
    "a caller's attribute": with_norm(
        "y = local.F<k = 0.3>(n)", 18, FUNCTION.format(18, "Elu<alpha: float = @k>")
    ),
    "a caller's axes": with_norm(
        "y = local.F<k = [1]>(n)", 13, FUNCTION.format(13, "ReduceMax<axes: ints = @k>")
    ),
    "a window past the edge": with_norm(
        "y = MaxPool<kernel_shape = [2], strides = [3], pads = [1, 1], ceil_mode = 1>(n)", 18
    ),
    "an average past the edge": with_norm(
        "y = AveragePool<kernel_shape = [3], strides = [2], ceil_mode = 1, "
        "count_include_pad = 1>(n)",
        11,
    ),
    **{
        f"{op} over axis {axis}": with_norm(f"y = {op}<axis = {axis}>(n)", 11)
        for op, axis in (("Softmax", 0), ("LogSoftmax", 1), ("Hardmax", -2), ("Softmax", 2))
    },
    "a split": with_norm("y, z = Split<axis = 1, split = [1, 3]>(n)", 11),
    "an even split": with_norm("y, z = Split<axis = 2>(n)", 13),
    "a dropout": with_norm("y = Dropout<ratio = 0.3>(n)", 11),
    "a sum": with_norm("y = ReduceSum<axes = [1]>(n)", 11),
    "a sampled grid": with_norm(
        'v = Unsqueeze(n, last) r = GridSample<mode = "bicubic">(v, grid) y = Squeeze(r, last)',
        16,
        grid=normal(2, 3, 1, 2),
    ),
    "a Fourier transform": with_norm(
        "v = Unsqueeze(n, last) f = DFT(v) y = ReduceSum<keepdims = 0>(f, last)", 17
    ),
}


@pytest.mark.parametrize("name", OLD_NODES)
def test_a_node_of_an_old_opset_gives_what_it_gave(tmp_path, name):
    source = saved(OLD_NODES[name], tmp_path / "in.onnx")
    report = opgraft.rewrite(source, tmp_path / "out.onnx", standard_ops=True)
    assert report.fused == {"rms_norm": 1} and "to 23" in report.notes[0]
    feeds = {"x": normal(2, 4, 6)}
    assert_close(*(run(unoptimised(path), feeds) for path in (tmp_path / "out.onnx", source)))
    assert "has 1 such node already" in str(
        opgraft.explain(tmp_path / "out.onnx", standard_ops=True)
    )


def test_any_old_graph_is_raised_to_one_that_loads_and_gives_the_same(tmp_path):
    choices, feeds = random.Random(0), {"x": normal(2, 4, 6)}
    for _ in range(40):
        opset, steps = choices.randrange(11, 23), ["v0 = Identity(n)"]
        for index in range(3):
            axis, v = choices.randrange(-3, 3), f"v{index}"
            reduction = choices.choice(["ReduceMax", "ReduceL2", "ReduceLogSumExp"])
            axes = f"<axes = [{axis}]>({v})" if opset < 18 else f"({v}, last)"
            nodes = [
                f"{choices.choice(['Softmax', 'LogSoftmax', 'Hardmax'])}<axis = {axis}>({v})",
                f"{reduction}{axes}",
                f"{choices.choice(['MaxPool', 'AveragePool'])}<kernel_shape = [2], pads = [1, 1], "
                f"strides = [{choices.randint(1, 3)}], ceil_mode = {choices.randrange(2)}>({v})",
                f"local.F<k = {choices.random():.2f}>({v})",
                f"Dropout({v})",
            ]
            steps.append(f"v{index + 1} = {choices.choice(nodes)}")
        function = FUNCTION.format(opset, "Elu<alpha: float = @k>")
        model = with_norm(" ".join([*steps, "y = Identity(v3)"]), opset, function)
        source = saved(model, tmp_path / "in.onnx")
        assert opgraft.rewrite(source, tmp_path / "out.onnx", standard_ops=True).fused
        assert_close(*(run(unoptimised(path), feeds) for path in (tmp_path / "out.onnx", source)))


@pytest.mark.parametrize(
    ("node", "name"),
    [
        ("d, k = Dropout(n) y = Cast<to = 1>(k)", "Dropout node that gives 'd'"),
        ("y = RandomNormalLike(n)", "RandomNormalLike node that gives 'y'"),
        (
            'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(n, by, by)',
            "Resize node that gives 'y'",
        ),
    ],
)
def test_a_node_that_cannot_follow_is_named_and_nothing_is_written(tmp_path, node, name):
    source = saved(with_norm(node, 11, by=np.ones(3, np.float32)), tmp_path / "in.onnx")
    with pytest.raises(ValueError, match=f"{name} cannot be raised"):
        opgraft.rewrite(source, tmp_path / "out.onnx", standard_ops=True)
    assert [*tmp_path.iterdir()] == [source]


@pytest.mark.parametrize("standard_ops", [False, True])
@pytest.mark.parametrize(
    ("declared", "tables"), [("1, 2, 5, 8", "3, 1, 5, 4"), ("B, 2, T, 8", "C, 1, U, 4")]
)
def test_tables_that_broadcast_what_they_rotate(tmp_path, declared, tables, standard_ops):
    text = f"""g (float[{declared}] x, float[{tables}] cos, float[{tables}] sin)
        => (float[?, 2, ?, 8] y) {{ a, b = Split<axis = -1, num_outputs = 2>(x)
        ac = Mul(a, cos) bs = Mul(b, sin) bc = Mul(b, cos) as = Mul(a, sin)
        low = Sub(ac, bs) high = Add(bc, as) y = Concat<axis = -1>(low, high) }}"""
    feeds = {"x": normal(1, 2, 5, 8), "cos": normal(3, 1, 5, 4), "sin": normal(3, 1, 5, 4, seed=1)}
    fused = {"rope": 1} if "B" in declared else {}
    _, report = assert_same_answers(
        tmp_path, model_of(text), fused, feeds, standard_ops=standard_ops
    )
    assert [site.pattern for site in report.sites] == ["rope"]
    assert fused or "the tables have rows" in report.sites[0].reason
