"""A size is trusted only where the nodes prove it, whatever the file calls it."""

import warnings

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import random_shapes
from onnx.backend.test.case.node import collect_testcases
from onnx_graphs import (
    assert_close,
    assert_same_answers,
    grafted_nodes,
    model_of,
    normal,
    op_types,
    rewritten,
    run,
    saved,
    unoptimised,
    weight,
    with_and_without_library,
    without_bodies,
)

import opgraft
from opgraft.hosts.onnx.shapes import Shapes

W = weight(48, 40)
ROTATION = """{x}_low, {x}_high = Split<axis = -1, num_outputs = 2>({x}) {x}_minus = Neg({x}_high)
    {x}_turned = Concat<axis = -1>({x}_minus, {x}_low)
    {x}_a = Mul({x}, cos) {x}_b = Mul({x}_turned, sin) {x}_out = Add({x}_a, {x}_b)"""


def integers(*numbers):
    return np.array(numbers, np.int64)


@pytest.mark.parametrize("flattened", [False, True])
@pytest.mark.parametrize(
    "likened", ["", "turned = Transpose<perm = [1, 0, 2]>(x) z = Add(x, turned)"]
)
def test_a_reshape_that_swaps_two_sizes_is_not_dropped(tmp_path, likened, flattened):
    text = f"""g (float[B, T, 48] x) => (float[B, T, 40] y, float[?, ?, ?] z) {{
        {likened or "z = Neg(x)"}
        {"rows = Reshape(x, flat)" if flattened else "rows = Identity(x)"}
        p = MatMul(rows, w) sizes = Shape(x) swapped = Gather(sizes, order)
        target = Concat<axis = 0>(swapped, rest) y = Reshape(p, target) }}"""
    model = model_of(text, w=W, flat=integers(-1, 48), order=integers(1, 0), rest=integers(40))
    assert_same_answers(tmp_path, model, {"linear": 1}, {"x": normal(1, 5, 48)})


def test_a_reshape_to_alike_sizes_is_not_dropped(tmp_path):
    text = """g (float[B, T, 48] x, float[B, T, 48] r) => (float[?, ?, 40] y, float[?, ?, 48] z) {
        z = Add(x, r) target = Shape(r) v = Reshape(x, target) y = MatMul(v, w) }"""
    feeds = {"x": normal(1, 5, 48), "r": normal(5, 1, 48)}
    assert_same_answers(tmp_path, model_of(text, w=W), {"linear": 1}, feeds)


def test_a_flattened_layer_still_takes_its_residual(tmp_path):
    text = """g (float[B, T, 48] x, float[B, T, 40] r) => (float[B, T, 40] y) {
        rows = Reshape(x, flat) p = MatMul(rows, w) leading = Shape<end = 2>(x)
        target = Concat<axis = 0>(leading, rest) v = Reshape(p, target) y = Add(v, r) }"""
    model = model_of(text, w=W, flat=integers(-1, 48), rest=integers(-1))
    feeds = {"x": normal(2, 5, 48), "r": normal(2, 5, 40)}
    after, _ = assert_same_answers(tmp_path, model, {"linear": 1}, feeds)
    assert op_types(after) == ["Linear"]


def test_a_size_is_read_from_its_own_input(tmp_path):
    text = """g (float[T, 48] x, float[T, 40] memory) => (float[?, 40] y, int64[2] sizes) {
        y = MatMul(x, w) keys = Transpose(y) scores = MatMul(memory, keys)
        sizes = Shape(scores) }"""
    feeds = {"x": normal(3, 48), "memory": normal(7, 40)}
    assert_same_answers(tmp_path, model_of(text, w=W), {"linear": 1}, feeds)


def test_a_squeeze_of_no_axes_may_drop_a_dynamic_one(tmp_path):
    text = """g (float[B, 1, 48] x) => (float[?] y, float[B, 1, 40] z) {
        s = Squeeze(x) p = MatMul(s, w) y = Reshape(p, flat) z = MatMul(x, w) }"""
    feeds = [{"x": normal(batch, 1, 48)} for batch in (1, 3)]
    model = model_of(text, w=W, flat=integers(-1))
    _, report = assert_same_answers(tmp_path, model, {"linear": 1}, *feeds)
    assert "does not show how many axes" in str(report)


def test_an_expand_to_computed_sizes_keeps_its_rank(tmp_path):
    text = """g (float[1, 1, 48] x, int64[3] sizes) => (float[?, ?, 40] y) {
        e = Expand(x, sizes) y = MatMul(e, w) }"""
    feeds = {"x": normal(1, 1, 48), "sizes": integers(2, 3, 1)}
    assert_same_answers(tmp_path, model_of(text, w=W), {"linear": 1}, feeds)


def test_an_expanded_table_can_be_larger_than_what_it_rotates(tmp_path):
    text = f"""g (float[B, 8] q, float[1, 8] c, float[1, 8] s, float[N, 1] like)
        => (float[?, 8] q_out) {{
        sizes = Shape(like) cos = Expand(c, sizes) sin = Expand(s, sizes)
        {ROTATION.format(x="q")} }}"""
    feeds = {"q": normal(1, 8), "c": normal(1, 8, seed=1), "s": normal(1, 8, seed=2)}
    assert_same_answers(tmp_path, model_of(text), {"rope": 1}, {**feeds, "like": normal(4, 1)})


def test_results_of_different_sizes_share_no_node(tmp_path):
    text = f"""g (float[Q, 8] q, float[K, 8] k, float[H, 8] cos, float[H, 8] sin)
        => (float[?, 8] q_out, float[?, 8] k_out) {{
        {ROTATION.format(x="q")} {ROTATION.format(x="k")} }}"""
    feeds = {"q": normal(6, 8), "k": normal(2, 8), "cos": normal(1, 8), "sin": normal(1, 8, seed=1)}
    after, _ = assert_same_answers(tmp_path, model_of(text), {"rope": 2}, feeds)
    assert op_types(after) == ["Rope", "Rope"]


def test_siblings_with_addends_of_different_sizes_share_no_node(tmp_path):
    text = """g (float[M, N, 48] x, float[A, B, 40] a, float[A, C, 40] b)
        => (float[?, ?, 40] y, float[?, ?, 40] z) {
        p = MatMul(x, w) y = Add(p, a) q = MatMul(x, v) z = Add(q, b) }"""
    feeds = {"x": normal(2, 1, 48), "a": normal(2, 3, 40), "b": normal(2, 5, 40)}
    assert_same_answers(tmp_path, model_of(text, w=W, v=-W), {"linear": 2}, feeds)


def test_shapes_from_before_the_inputs_were_freed_are_ignored(tmp_path):
    text = """g (float[N, 48] x, int64[2] target) => (float[?, 40] y)
        <float[4, 48] n, float[4, 48] v> {
        v = Reshape(x, target) n = Add(x, x) y = MatMul(v, w) }"""
    model, feeds = model_of(text, w=W), {"x": normal(3, 48), "target": integers(-1, 48)}
    path, _ = rewritten(saved(model, tmp_path / "model.onnx"), {"linear": 1})
    options = onnxruntime.SessionOptions()  # Its optimiser would believe the old shapes.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert_close(run(without_bodies(path, options), feeds), [feeds["x"] @ W])


def test_a_resize_is_as_large_as_onnxruntime_makes_it(tmp_path):
    text = """g (float[1, 1, 10, 48] x) => (float[1, 1, ?, 40] y) {
        r = Resize(x, "", scales) y = MatMul(r, w) }"""
    model = model_of(text, w=W, scales=np.array([1, 1, 0.7, 1], np.float32))
    assert_same_answers(tmp_path, model, {"linear": 1}, {"x": normal(1, 1, 10, 48)})


COMPUTED = {
    "a split": "m = Sub(eight, n) s = Concat<axis = 0>(n, m) v, u = Split(x, s)",
    "a slice to a negative end": "e = Neg(n) v = Slice(x, zero, e, zero)",
    "a slice from a negative start": "s = Neg(n) v = Slice(x, s, eight, zero)",
    "a squeeze": """c = Squeeze(n) t = Range(start, c, c) axes = Mul(t, t) d = Unsqueeze(x, pair)
        s = Squeeze(d, axes) v = Flatten<axis = -1>(s)""",
    "a reversed shape": """s = Shape(x) t = Slice(s, before_last, least, zero, back)
        u = Concat<axis = 0>(t, eight, stop_vector) e = Expand(x, u) v = Flatten<axis = 2>(e)""",
}


@pytest.mark.parametrize("name", COMPUTED)
def test_sizes_that_the_graph_computes_are_not_guessed(tmp_path, name):
    text = f"""g (float[8, 48] x, float[K, 48] k) => (float[?, 40] y, int64[2] sizes) {{
        n = Shape<end = 1>(k) {COMPUTED[name]} p = MatMul(v, w) y = Relu(p) sizes = Shape(p) }}"""
    vectors = {"zero": 0, "eight": 8, "before_last": -2, "least": 1 - 2**63, "back": -1}
    constants = {name: integers(n) for name, n in {**vectors, "stop_vector": 1}.items()}
    model = model_of(
        text, w=W, start=np.array(0), stop=np.array(1), pair=integers(0, 1), **constants
    )
    fused = {} if name == "a squeeze" else {"linear": 1}
    _, report = assert_same_answers(
        tmp_path, model, fused, {"x": normal(8, 48), "k": normal(3, 48)}
    )
    assert fused or "does not show how many axes" in str(report)


def test_an_einsum_broadcasts(tmp_path):
    text = """g (float[1, 48] x, float[K, 48] k) => (float[?, 40] y) {
        v = Einsum<equation = "td,td->td">(x, k) y = MatMul(v, w) }"""
    feeds = {"x": normal(1, 48), "k": normal(3, 48)}
    assert_same_answers(tmp_path, model_of(text, w=W), {"linear": 1}, feeds)


def test_the_report_says_what_could_hide_a_site(tmp_path):
    text = """g (float[N, 48] x, float[1] e) => (float[?] y, seq(float) parts) {
        s = Squeeze(x) p = Mul(s, e) y = Reshape(p, flat) parts = SplitToSequence(x) }"""
    model = model_of(text, e=normal(1), flat=integers(-1))
    notes = opgraft.explain(saved(model, tmp_path / "model.onnx")).notes
    assert [note.split()[1] for note in notes] == ["initializers", "Mul", "tensors"]


def _with_inputs(case, dynamic, constants):
    """The first input may be `dynamic`, and the others `constants`. No result states a shape."""
    model, arrays = ir.from_proto(case.model), case.data_sets[0][0]
    for value, array in list(zip(model.graph.inputs, arrays, strict=False))[dynamic:] * constants:
        model.graph.inputs.remove(value)
        value.const_value = ir.from_proto(onnx.numpy_helper.from_array(np.asarray(array)))
    for value in model.graph.inputs[:dynamic]:
        value.shape = ir.Shape([None] * np.ndim(arrays[0]))
    for value in model.graph.outputs:
        value.shape = None
    return model


@pytest.mark.exhaustive
@pytest.mark.parametrize("constants", [False, True])
@pytest.mark.parametrize("dynamic", [0, 1])
def test_no_inferred_size_contradicts_onnxs_own_examples(dynamic, constants):
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if "expanded" not in case.name]
    checked = 0
    for case in cases:
        inputs, results = case.data_sets[0]
        if all(isinstance(array, np.ndarray | np.generic) for array in (*inputs, *results)):
            shapes = Shapes(model := _with_inputs(case, dynamic, constants))
            symbols = [s for value in model.graph.inputs[:dynamic] for s in shapes.sizes_of(value)]
            known = {str(s): np.shape(inputs[0])[axis] for axis, s in enumerate(symbols)}
            for value, result in zip(model.graph.outputs, results, strict=True):
                if (sizes := shapes.sizes_of(value)) is not None:
                    sizes = [s if isinstance(s, int) else s.evaluate(known) for s in sizes]
                    pairs = zip(sizes, result.shape, strict=True)
                    assert all(s == n for s, n in pairs if isinstance(s, int)), case.name
                    checked += 1
    assert checked > 1000


NORM = "p = Mul(v, v) m = ReduceMean(p, last) a = Add(m, eps) s = Sqrt(a) y = Div(v, s)"
OF_32 = NORM.replace("m = ReduceMean(p, last)", "t = ReduceSum(p, last) m = Div(t, count)")
UNPROVED = {
    "a stale row count": (
        """(float[8, 48] x, int64[1] n) => (float[1, 40] y) <float[1, 48] v> {
            v = Slice(x, zero, n, zero) l = Slice(v, last, end, zero) y = MatMul(l, w) }""",
        {"x": normal(8, 48), "n": integers(5)},
        {"linear": 1},
    ),
    "a stale width": (
        f"""(float[4, 64] x, bool[64] k) => (float[4, ?] y) <float[4, 32] v> {{
            v = Compress<axis = 1>(x, k) {OF_32} }}""",
        {"x": normal(4, 64), "k": np.arange(64) < 48},
        {},
    ),
    "a stale output that is read again": (
        """(float[N, 64] x, bool[64] k) => (float[1, 48] v, float[?, 40] y) {
            v = Compress<axis = 1>(x, k) y = MatMul(v, w) }""",
        {"x": normal(4, 64), "k": np.arange(64) < 48},
        {"linear": 1},
    ),
    "a padding of given axes": (
        f"""(float[2, 64] x, int64[2] axes) => (float[?, ?] y) {{
            v = Pad(x, pads, "", axes) {NORM} }}""",
        {"x": normal(2, 64), "axes": integers(1, 0)},
        {},
    ),
    "a transposed convolution": (
        f"""(float[1, 2, 8] x) => (float[1, 2, ?] y) {{
            v = ConvTranspose<auto_pad = "SAME_UPPER", strides = [3]>(x, kernel) {NORM} }}""",
        {"x": normal(1, 2, 8)},
        {},
    ),
    "a computed size of 0": (
        """(float[B, T, 48] x) => (float[?, ?, 40] y) { rows = Reshape(x, flat) p = MatMul(rows, w)
            leading = Shape<end = 2>(x) t = Concat<axis = 0>(leading, width) y = Reshape(p, t) }""",
        {"x": normal(0, 0, 48)},
        {"linear": 1},
    ),
    "a slice backwards to the end": (
        """(float[8, 48] x) => (float[?, 40] y) {
            v = Slice(x, last, end, zero, last) y = MatMul(v, w) }""",
        {"x": normal(8, 48)},
        {"linear": 1},
    ),
    "a scale that the library rounds down": (
        """(float[1, 1, 6, 48] x) => (float[1, 1, ?, 40] y) {
            v = Resize(x, "", scales) y = MatMul(v, w) }""",
        {"x": normal(1, 1, 6, 48)},
        {"linear": 1},
    ),
    "an empty operand of another width": (
        f"""(float[4, P, 32] e, float[4, T, W] x) => (float[4, ?, ?] y) {{
            v = Concat<axis = 1>(e, x) {OF_32} }}""",
        {"e": normal(4, 0, 32), "x": normal(4, 3, 48)},
        {},
    ),
    "a 0 from another input": (
        """(float[B, 48] x, float[Z] z, float[48] b) => (float[?, 40] y) { n = Shape(z)
            t = Concat<axis = 0>(n, last) v = Reshape(x, t) u = Add(v, b) p = MatMul(u, w)
            k = Shape<end = 1>(u) d = Sub(k, n) e = Sub(d, last) f = Cast<to = 1>(e)
            y = Mul(p, f) }""",
        {"x": normal(3, 48), "z": normal(0), "b": normal(48)},
        {"linear": 1},
    ),
    "a -1 beside an allowed 0": (
        """(float[B, T, 48] x) => (float[?, ?, 40] y) { b = Shape<end = 1>(x)
            t = Concat<axis = 0>(b, flat) v = Reshape<allowzero = 1>(x, t) y = MatMul(v, w) }""",
        {"x": normal(0, 0, 48)},
        {"linear": 1},
    ),
    "a body's stale input": (
        """(float[2, N, 48] x) => (float[2, ?, 40] y) { y = Scan(x) <num_scan_inputs = 1,
            body = b (float[1, 48] v) => (float[?, 40] o) {
            l = Slice(v, last, end, zero) o = MatMul(l, w) }> }""",
        {"x": normal(2, 3, 48)},
        {"linear": 1},
    ),
}


@pytest.mark.parametrize("name", UNPROVED)
def test_a_size_that_nothing_proves_changes_no_result(tmp_path, name):
    text, feeds, fused = UNPROVED[name]
    vectors = {"zero": [0], "last": [-1], "end": [2**63 - 1], "flat": [-1, 48], "width": [40]}
    constants = {k: integers(*v) for k, v in {**vectors, "pads": [2, 0, 2, 0]}.items()}
    constants |= {"eps": np.float32(0.25), "count": np.float32(32), "kernel": normal(2, 2, 1)}
    constants["scales"] = np.array([1, 1, 7 / 6, 1], np.float32)
    source = saved(model_of(f"g {text}", w=W, **constants), tmp_path / "model.onnx")
    report = opgraft.rewrite(source, tmp_path / "fast.onnx", policy="always")
    assert report.fused == fused and (fused or report.sites)
    for results in with_and_without_library(tmp_path / "fast.onnx", feeds)[0]:
        assert_close(results, run(unoptimised(source), feeds))


def test_a_later_reshape_shows_what_a_minus_one_comes_to():
    """As torch exports an attention: the batch is read from another input."""
    text = """g (float[B, 64] x, int64[B] ids) => (float[?, 4, 16] y) { batch = Shape(ids)
        a = Concat<axis = 0>(batch, any) heads = Reshape<allowzero = 1>(x, a)
        b = Concat<axis = 0>(batch, four) y = Reshape<allowzero = 1>(heads, b) }"""
    model = ir.from_proto(model_of(text, any=integers(-1, 16), four=integers(4, 16)))
    assert Shapes(model).sizes_of(model.graph[2].outputs[0])[1:] == [4, 16]


def test_no_inferred_size_contradicts_a_run_of_a_random_graph():
    assert sum(random_shapes.check_inference(seed) or 0 for seed in range(300)) > 3000


def test_random_stale_shapes_change_no_result(tmp_path):
    assert sum(random_shapes.check_rewrite(seed, tmp_path) or 0 for seed in range(120)) > 50


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 300), marks=pytest.mark.exhaustive)], ids=str
)
def test_nor_with_our_library(tmp_path, seeds):
    def start(path):
        nodes.extend(grafted_nodes(onnx.load(path).graph))
        return without_bodies(path)

    nodes = []
    for seed in seeds:
        random_shapes.check_rewrite(seed, tmp_path, [start])
    assert nodes
