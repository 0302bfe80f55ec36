import json
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from both_hosts import without_library
from commands import assert_refused, invoke
from exports import export
from onnx_graphs import BF16, layer, model_of, normal, saved, weight
from onnxscript.rewriter.ort_fusions import optimize_for_ort
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from zoo import ZOO

import opgraft
from opgraft.verify.onnx.feeds import feeds_for


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    (folder := tmp_path / "my models").mkdir()
    monkeypatch.chdir(folder)


def written(name, text, **options):
    onnx.save(model_of(text, **options), name)
    return name


def mlp(name, gelu="Gelu", epsilon=1e-6, dtype="float", prefix="", more="Identity"):
    p, cast = prefix, {"float": np.float32, "bfloat16": BF16, "float16": np.float16}[dtype]
    text = f"""g ({dtype}[batch, 48] x) => ({dtype}[batch, 48] y, {dtype}[batch, 48] same) {{
        {p}n = RMSNormalization<epsilon = {epsilon:f}>(x, scale) {p}h = MatMul({p}n, w)
        {p}a = {gelu}({p}h) {p}b = {more}({p}a) {p}d = MatMul({p}b, v) y = Add({p}d, x)
        same = Neg(x) }}"""
    weights = {"scale": weight(48) * 8, "w": weight(48, 96), "v": weight(96, 48)}
    return written(name, text, opset=23, **{k: a.astype(cast) for k, a in weights.items()})


def verdict(*arguments, status):
    result = invoke("verify", *arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("dtype", ["float", "float16", "bfloat16"])
def test_a_model_agrees_with_itself_and_not_with_the_other_gelu(dtype):
    first = mlp("a.onnx", dtype=dtype)
    assert verdict(first, mlp("b.onnx", dtype=dtype, prefix="p"), status=0)["equivalent"]
    other = mlp("c.onnx", 'Gelu<approximate = "tanh">', dtype=dtype)
    result = verdict(first, other, status=1)
    assert [bool(output["fault"]) for output in result["outputs"]] == [True, False]
    assert "first value that differs is 'a', from Gelu" in result["divergence"]


def test_the_table_has_a_row_for_each_output_and_points_at_a_renamed_value():
    result = invoke("verify", mlp("a.onnx"), mlp("b.onnx", epsilon=1e-3, prefix="my_"))
    rows = [line.split() for line in result.stdout.splitlines() if line[:2] in ("y ", "sa")]
    assert [(row[0], row[-1]) for row in rows] == [("y", "DIFFERS"), ("same", "ok")]
    assert "'my_n', from RMSNormalization" in result.stdout and "original's 'n'" in result.stdout
    assert result.exit_code == 1


def test_a_models_names_do_not_steer_the_terminal():
    for name, sign in (("a.onnx", 1), ("b.onnx", -1)):
        model = layer(w=sign * weight(48, 40))
        model.graph.output[0].name = model.graph.node[0].output[0] = "\x1b[2Jy"
        onnx.save(model, name)
    text = str(opgraft.testing.verify("a.onnx", "b.onnx"))
    assert "\x1b" not in text and "\n\\x1b[2Jy: its error is" in text


def test_a_function_that_is_given_a_graph():
    text = """g (bool flag) => (float[2] y) {{
        y = local.Pick<body = b () => (float[2] r) {{ r = Constant<value_floats = {}>() }}>(flag) }}
    <domain: "local", opset_import: ["" : 18]> Pick<body> (c) => (o) {{
        o = If<then_branch: graph = @body, else_branch: graph = @body>(c) }}"""
    first, second = (written(f"{n}.onnx", text.format([1.0, n])) for n in (2.0, 3.0))
    assert verdict(first, first, status=0)["equivalent"]
    assert not verdict(first, second, status=1)["equivalent"]


def test_what_onnxruntime_has_optimised_agrees():
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "b.onnx"
    onnxruntime.InferenceSession(mlp("a.onnx"), options)
    assert verdict("a.onnx", "b.onnx", status=0)["equivalent"]


def tables_by_matmul(self, x, position_ids):
    frequencies = self.inv_freq[None, :, None].float().expand(len(position_ids), -1, 1)
    half = (frequencies @ position_ids[:, None].float()).transpose(1, 2)
    angles = torch.cat([half, half], -1)
    return angles.cos(), angles.sin()


def plain_attention(module, query, key, value, attention_mask, scaling, **_):
    out = F.scaled_dot_product_attention(query, key, value, attention_mask, scale=scaling)
    return out.transpose(1, 2), None


def test_the_phi_model_that_optimize_for_ort_breaks():
    """The optimiser's faulty rule needs these two spellings, which transformers had at 5.17."""
    model, inputs = ZOO["phi"].build(torch.float32), ZOO["phi"].inputs(4, torch.float32)
    with (
        mock.patch.object(type(model.model.model.rotary_emb), "forward", tables_by_matmul),
        mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=plain_attention),
    ):
        export(model, inputs, "a.onnx")
    onnx_ir.save(optimize_for_ort(onnx_ir.load("a.onnx"))[0], "b.onnx")
    feeds = {f"in{index}": tensor.numpy() for index, tensor in enumerate(inputs)}
    (logits,) = onnxruntime.InferenceSession("b.onnx").run(None, feeds)
    if np.allclose(logits, model(*inputs), atol=1e-4):
        assert verdict("a.onnx", "b.onnx", status=0)["equivalent"]
        pytest.skip("this release of onnxscript leaves phi whole")
    divergence = verdict("a.onnx", "b.onnx", status=1)["divergence"]
    assert "from com.microsoft.RotaryEmbedding at model.model.layers.0.self_attn" in divergence


def test_other_outputs_types_and_failures_are_differences():
    def unary(name, body="y = Neg(x)", output="float[N, 4] y", given="x"):
        return written(name, f"g (float[N, 4] {given}) => ({output}) {{ {body} }}")

    def fault(other, first="a.onnx"):
        return " ".join(o["fault"] or "" for o in verdict(first, other, status=1)["outputs"])

    unary("a.onnx")
    assert "paired in order" in str(
        verdict("a.onnx", unary("b.onnx", "z = Neg(u)", "float[N, 4] z", "u"), status=0)
    )
    assert "it is fp64" in fault(
        unary("b.onnx", "n = Neg(x) y = Cast<to = 11>(n)", "double[N, 4] y")
    )
    assert "NaN" in fault(unary("b.onnx", "y = Sqrt(x)"))
    reshape = "s = Constant<value = int64[2] {3, 4}>() y = Reshape(x, s)"
    assert "does not run" in fault(unary("b.onnx", reshape))
    both = unary("c.onnx", "y = Neg(x) z = Abs(x)", "float[N, 4] y, float[N, 4] z")
    assert "lacks it" in fault("a.onnx", both)


TOP = "k = Constant<value = int64[1] {{2}}>() v, y = TopK<largest = {}>(x, k)"
LOOK_UP = """zero = Constant<value = int64 {{0}}>() low = Less(x, zero) up = Add(x, zero)
    at = Where(low, up, x) y = Gather({}, at)"""
SPLIT = "n = Constant<value = int64[2] {{{}}}>() y = SplitToSequence<axis = 1>(x, n)"
UNSEEN = {
    "the worst experts": ("float", "int64[N, 2]", TOP.format(1), TOP.format(0)),
    "ids behind a Where": ("int64", "float[N, 4, 8]", LOOK_UP.format("a"), LOOK_UP.format("b")),
    "integer features": ("int64", "int64[N, 4]", "y = Mul(x, x)", "y = Identity(x)"),
    "a sequence": ("float", "seq(float[N, M])", SPLIT.format("1, 3"), SPLIT.format("2, 2")),
    "float64": (
        "double",
        "double[N, 4]",
        "y = Identity(x)",
        "f = Cast<to = 1>(x) y = Cast<to = 11>(f)",
    ),
    "an fp16 epsilon": (
        "float16",
        "float16[N, 4]",
        "e = Constant<value = float16 {17}>() y = Add(x, e)",
        "e = Constant<value = float16 {3000}>() y = Add(x, e)",
    ),
}


@pytest.mark.parametrize("case", UNSEEN)
def test_a_difference_that_is_easy_to_miss(case):
    given, result, *bodies = UNSEEN[case]
    table = normal(100, 8)
    tables = {"a": table, "b": table * (np.arange(100) < 2)[:, None]}
    for name, body in zip(("a.onnx", "b.onnx"), bodies, strict=True):
        written(name, f"g ({given}[N, 4] x) => ({result} y) {{ {body} }}", **tables)
    assert verdict("a.onnx", "a.onnx", status=0)["equivalent"]
    assert not verdict("a.onnx", "b.onnx", status=1)["equivalent"]


def test_a_dropped_cast_shows_though_onnxruntime_widens_fp16():
    def norm(name, to):
        body = f"u = Cast<to = {to}>(x) p = Mul(u, u) r = Sqrt(p) y = Cast<to = 10>(r)"
        return written(name, f"g (float16[N, 64] x) => (float16[N, 64] y) {{ {body} }}")

    np.savez("x.npz", x=normal(4, 64) * 300)
    result = verdict(norm("a.onnx", 1), norm("b.onnx", 10), "--inputs", "x.npz", status=1)
    assert "infinity is misplaced" in result["outputs"][0]["fault"]


def test_a_right_op_with_no_float64_kernel_is_not_blamed():
    def model(name, gelu, epsilon):
        text = f"""g (float16[N, 64] x) => (float16[N, 64] y) {{ a = {gelu}(x) h = MatMul(a, w)
            y = LayerNormalization<epsilon = {epsilon:f}>(h, s) }}"""
        proto = model_of(text, opset=20, w=weight(64, 64).astype("f2"), s=np.ones(64, "f2"))
        proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        onnx.save(proto, name)
        return name

    first = model("a.onnx", 'Gelu<approximate = "tanh">', 1e-6)
    result = verdict(first, model("b.onnx", "com.microsoft.FastGelu", 1e-4), status=1)
    assert "differs is 'y', from LayerNormalization" in result["divergence"]


def test_an_input_of_a_narrower_type_gets_the_same_values():
    def look_up(name, dtype):
        text = f"g ({dtype}[N, 4] x) => (float[N, 4, 8] y) {{ y = Gather(a, x) }}"
        return written(name, text, a=normal(100, 8))

    first, second = look_up("a.onnx", "int64"), look_up("b.onnx", "int32")
    assert "'x' as INT32" in verdict(first, second, status=0)["notes"][0]
    refused = invoke("verify", mlp("a.onnx"), mlp("b.onnx", dtype="float16"))
    assert_refused(refused, "takes 'x' as fp16[2, 48], which cannot hold")


def test_types_narrower_than_16_bits():
    text = """g (float[N, 4] x) => (float[N, 4] y) { f = Cast<to = 17>(x) r = Cast<to = 1>(f)
        s = Constant<value = float {0.5}>() d = DequantizeLinear(w, s) y = Add(r, d) }"""
    written("a.onnx", text, opset=21, w=np.arange(4).astype(ml_dtypes.int4))
    assert verdict("a.onnx", "a.onnx", status=0)["outputs"][0]["largest_difference"] == 0


def test_what_a_pass_does_not_prove_is_said():
    def unary(name, body, rows="N"):
        return written(name, f"g (float[{rows}, 4] x) => (float[{rows}, 4] y) {{ {body} }}")

    first, frozen = unary("a.onnx", "y = Neg(x)"), unary("b.onnx", "y = Neg(x)", 3)
    assert "only 3 along axis 0" in verdict(first, frozen, status=0)["notes"][0]
    assert "it is empty" in verdict(first, first, "--dim", "N=0", status=0)["notes"][0]


def test_an_image_gets_the_channels_of_its_first_convolution():
    text = "g (float[N, C, H, W] x) => (float[N, 6, H, W] y) { n = Mul(x, x) y = Conv(n, w) }"
    feeds, _ = feeds_for(onnx_ir.from_proto(model_of(text, w=normal(6, 5, 1, 1))), None, {}, 0)
    assert feeds["x"].shape == (2, 5, 64, 64)


DECODER = """g (int64[b, t] tokens, int64[b, total] seen, int64[b, t] places,
    float[b, 2, p, 4] keys, float[b, 2, "p + t"] extra, bool flag)
    => (float[b, t, 8] e, float[b, t] c) {
    flat = Identity(tokens) e = Gather(table, flat) f = Cast<to = 1>(places) c = Cos(f) }"""


def test_inputs_are_made_up_by_what_reads_them():
    model = onnx_ir.from_proto(model_of(DECODER, table=normal(5, 8)))
    feeds, _ = feeds_for(model, None, {"T": 20, "p": 6}, seed=0)
    assert set(feeds["tokens"].flat) == set(range(5))
    assert feeds["places"].tolist() == [[*range(6, 26)], [*range(6, 16), *range(18, 28)]]
    assert feeds["seen"].tolist() == [[1] * 26, [1] * 25 + [0]]
    assert (feeds["keys"].shape, feeds["extra"].shape) == ((2, 2, 6, 4), (2, 2, 26))
    assert feeds_for(model, None, {"t": 1}, seed=0)[0]["seen"].tolist() == [[1] * 4, [0, 1, 1, 1]]
    again, other = (feeds_for(model, None, {"t": 20, "p": 6}, seed)[0] for seed in (0, 1))
    assert np.array_equal(feeds["keys"], again["keys"]) and (feeds["keys"] != other["keys"]).all()


@pytest.mark.parametrize("stored", [BF16, np.float32, np.float64])
def test_inputs_from_a_file(stored):
    first = mlp("a.onnx", dtype="bfloat16")
    other = mlp("b.onnx", dtype="bfloat16", more="Abs")
    np.savez("my inputs.npz", x=np.zeros((5, 48), stored))
    result = verdict(first, other, "--inputs", "my inputs.npz", status=0)
    assert result["inputs"] == {"x": "bf16[5, 48], given"}
    assert verdict(first, other, "--dim", "batch=3", status=1)["inputs"]["x"].startswith("bf16[3, ")


@pytest.mark.parametrize(
    ("arguments", "arrays", "cause"),
    [
        (["--dim", "tokens=3"], None, "no dynamic axis 'tokens': its inputs have 'batch'"),
        (["--dim", "batch"], None, "write a name and a size"),
        (["--dim", "batch=-1"], None, "write a name and a size"),
        (["--dim", "batch=1", "--dim", "batch=2"], None, "two sizes"),
        (["--dim", f"batch={10**12}"], None, "past 2^28"),
        (["--dim", "batch=3", "--inputs", "x.npz"], {"x": np.ones((2, 48))}, "also set to 3"),
        (["--inputs", "none.npz"], None, "No such file"),
        (["--inputs", "a.onnx"], None, "not an .npz file"),
        (["--inputs", "x.npz"], {"z": np.ones(3)}, "no input 'z': it takes x"),
        (["--inputs", "x.npz"], {"x": np.ones((2, 47))}, "takes ['batch', 48]"),
        (["--inputs", "x.npz"], {"x": np.ones((2, 48), complex)}, "takes float32"),
        (["--inputs", "x.npz"], {"x": np.array(["a"])}, "takes float32"),
        (["--inputs", "x.npz"], {"x": np.array([{}])}, "plain arrays"),
    ],
)
def test_bad_input_is_one_line(arguments, arrays, cause):
    np.savez("x.npz", **arrays or {})
    assert_refused(invoke("verify", mlp("a.onnx"), "a.onnx", *arguments), cause)


def test_a_model_that_does_not_run_says_what_it_was_given():
    text = "g (float[N, 4] x, float[M, 4] z) => (float[N, 4] y) { y = Add(x, z) }"
    result = invoke("verify", written("a.onnx", text), "a.onnx", "--dim", "M=3")
    assert_refused(result, "x fp32[2, 4], normal; z fp32[3, 4]")
    assert_refused(invoke("verify", "a.onnx", "none.onnx"), "none.onnx: No such file")


def test_rewrite_verifies_before_the_output_is_put_in_place(tmp_path):
    source = saved(layer(w=normal(48, 40)), tmp_path / "in.onnx", external=True)
    arguments = ("rewrite", source, "-o", tmp_path / "out.onnx", "--policy", "always", "--verify")
    result = invoke(*arguments, "--dim", "N=30")
    assert "Verified: the models agree up to rounding, in 1 grafted node" in result.stdout
    files = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    with (
        mock.patch("opgraft.hosts.onnx.tensors.holds_exactly", return_value=True),
        without_library(),
    ):
        result = invoke(*arguments)
    assert result.exit_code == 1 and "out.onnx was not written" in result.stderr
    assert "wrong result from linear" in result.stderr
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    assert_refused(invoke(*arguments[:-1], "--dim", "N=3"), "not turned on")


def test_a_rewrite_of_another_export_is_judged_by_its_outputs():
    text = "g (float[N, 48] x) => (float[N, 40] y) {{ {} }}"
    bodies = "h = MatMul(x, w) y = Abs(h)", "n = Neg(x) h = MatMul(n, w) y = Abs(h)"
    first, second = (
        written(f"{i}.onnx", text.format(b), w=weight(48, 40)) for i, b in enumerate(bodies)
    )
    assert opgraft.rewrite(second, "b.onnx").fused == {"linear": 1}
    with without_library():
        result = opgraft.testing.verify(first, "b.onnx")
    assert result.equivalent and "do not line up" in result.notes[0]
