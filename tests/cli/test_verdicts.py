"""`verify` says "agree" only where a fault could have shown, and "differ" only for a real one."""

import json
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from both_hosts import without_library
from commands import invoke
from onnx_graphs import model_of, normal, saved, weight

import opgraft
from opgraft.testing import CannotJudge, Verdict, assert_equivalent, verify

NUMPY = {"float": np.float32, "float16": np.float16}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with without_library():
        yield


def written(name, text, **options):
    onnx.save(model_of(text, **options), name)
    return name


def on_scores(name, dtype, tail, result="int64[?, ?]", product="t = MatMul(x, w)", **more):
    text = f"g ({dtype}[N, 64] x) => ({result} y) {{ {product} p = Add(t, b) {tail} }}"
    floats = {"w": normal(64, 256) / 8, "b": normal(256), "half": np.array(0.5)}
    floats |= {"low": floats["w"][:32], "high": floats["w"][32:], "table": normal(256, 16)}
    stored = {key: array.astype(NUMPY[dtype]) for key, array in floats.items()}
    return written(name, text, k=np.array([256]), **stored, **more)


IN_HALVES = """l, h = Split<axis = 1, num_outputs = 2>(x)
    u = MatMul(l, low) v2 = MatMul(h, high) t = Add(u, v2)"""


@pytest.mark.parametrize("dtype", NUMPY)
def test_a_permutation_of_well_separated_indices_is_always_caught(dtype):
    first, random = on_scores("a.onnx", dtype, "v, y = TopK(p, k)"), np.random.default_rng(0)
    orders = [np.r_[1, 0, 2:256], np.r_[255, 1:255, 0]]
    for count in random.integers(2, 7, 10):
        places = np.sort(random.choice(np.arange(0, 256, 16), count, replace=False))
        orders.append(order := np.arange(256))
        order[places] = np.roll(places, random.integers(1, count))
    for seed, order in enumerate(orders):
        tail = "v, i = TopK(p, k) y = Gather<axis = 1>(i, order)"
        verdict = verify(first, on_scores("b.onnx", dtype, tail, order=order), seed=seed)
        assert verdict.outcome == "differ" and "elements differ" in verdict.outputs[0].fault


@pytest.mark.parametrize(
    ("dtype", "fill"), [("float16", -65504), ("float16", -1e4), ("float16", -100), ("float", -1e8)]
)
def test_a_mask_on_most_scores_excuses_none_of_the_rest(dtype, fill):
    mask = np.where(np.arange(256) < 16, 0, fill).astype(NUMPY[dtype])
    stored, inputs = {"mask": mask, "few": np.array([8])}, {"x": normal(32, 64)}
    tail = "m = Add(p, mask) v, i = TopK(m, few) y = Gather<axis = 1>(i, order)"
    first, reversal = (
        on_scores(name, dtype, tail, order=np.arange(8)[::step].copy(), **stored)
        for name, step in (("a.onnx", 1), ("b.onnx", -1))
    )
    same = on_scores("c.onnx", dtype, tail, product=IN_HALVES, order=np.arange(8), **stored)
    assert verify(first, reversal, inputs=inputs).outcome == "differ"
    assert verify(first, same, inputs=inputs).outcome == "agree"


CHOICES = {
    "TopK": ("v, y = TopK(p, k)", "int64[?, ?]"),
    "ArgMax": ("y = ArgMax(p)", "int64[?, ?]"),
    "a look-up": ("i = ArgMin<axis = 1>(p) y = Gather(table, i)", "float16[?, ?, ?]"),
    "NonZero": ("g = Greater(p, half) y = NonZero(g)", "int64[?, ?]"),
    "a cast": ("y = Cast<to = 7>(p)", "int64[?, ?]"),
    "Round": ("r = Round(p) y = MatMul(r, table)", "float16[?, ?]"),
    "a quantiser": (
        "f = Cast<to = 1>(p) q, s, z = DynamicQuantizeLinear(f) y = Cast<to = 1>(q)",
        "float[?, ?]",
    ),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_choice_may_differ_in_a_near_tie_and_nowhere_else(name):
    first, dims = on_scores("a.onnx", "float16", *CHOICES[name]), {"N": 512}
    assert verify(first, first, dims=dims).outcome == "agree"
    verdict = verify(first, on_scores("b.onnx", "float16", *CHOICES[name], IN_HALVES), dims=dims)
    assert verdict.outcome == "agree" and "near tie" in str(verdict), str(verdict)
    bent = "e = Tanh(x) t = MatMul(e, w)"
    assert verify(first, on_scores("c.onnx", "float16", *CHOICES[name], bent)).outcome == "differ"


@pytest.mark.parametrize(
    "other",
    [
        "n = Neg(p) y = ArgMin<axis = 1, keepdims = 0>(n)",
        "n = Transpose(p) y = ArgMax<keepdims = 0>(n)",
    ],
)
def test_scores_may_be_negated_or_transposed(other):
    tails = {"a.onnx": "y = ArgMax<axis = 1, keepdims = 0>(p)", "b.onnx": other}
    paths = (on_scores(name, "float", tail, "int64[?]") for name, tail in tails.items())
    assert verify(*paths, dims={"N": 256}).outcome == "agree"


def test_equal_scores_may_come_in_either_order():
    order = np.array([1, 0, 2])
    text = "g (float[1, 3] x) => (int64[1, 3] y) {{ v, i = TopK(x, k) y = {} }}"
    first = written("a.onnx", text.format("Identity(i)"), k=np.array([3]))
    other = written("b.onnx", text.format("Gather<axis = 1>(i, o)"), k=np.array([3]), o=order)
    assert verify(first, other, inputs={"x": np.array([[2, 2, 1]])}).outcome == "agree"
    assert verify(first, other, inputs={"x": np.array([[2, 2.01, 1]])}).outcome == "differ"


@pytest.mark.parametrize(
    "bodies",
    [
        (
            "g = Greater(r, zero) y = Cast<to = 7>(g)",
            "g = GreaterOrEqual(r, zero) y = Cast<to = 7>(g)",
        ),
        ("y = ArgMin(r)", "y = ArgMin<select_last_index = 1>(r)"),
    ],
)
def test_an_exact_tie_follows_the_ops_own_rule(bodies):
    text = "g (float[8, 64] x) => (int64[?, ?] y) {{ r = Relu(x) {} }}"
    paths = [written(f"{i}.onnx", text.format(b), zero=np.float32(0)) for i, b in enumerate(bodies)]
    assert verify(*paths).outcome == "differ"


def test_both_sides_are_optimised_alike():
    text = """g (float[N, 64] x) => (float[N, 32] y, float[N, 40] z) {
        k = DequantizeLinear<axis = 1>(q, step) y = MatMul(x, k) z = MatMul(x, w) }"""
    stored = {"q": (normal(64, 32) * 30).astype(np.int8), "w": weight(64, 40)}
    first = written("a.onnx", text, opset=21, step=np.full(32, 0.01, np.float32), **stored)
    assert verify(first, first).outcome == "agree"
    assert opgraft.rewrite(first, "fast.onnx", verify=True).fused == {"linear": 1}
    other = written("b.onnx", text, opset=21, step=np.full(32, 0.01001, np.float32), **stored)
    assert verify(first, other).outcome == "differ"


def test_a_choice_does_not_excuse_all_that_the_optimiser_does():
    text = """g (float[8, 64] x, int64[1] n) => (float[8, 32] y) {} {{
        k = DequantizeLinear<axis = 1>(q, step) p = MatMul(x, k) v = Slice(x, start, n, start)
        s = Shape<end = 1>(v) f = Cast<to = 1>(s) m = Mul(p, f)
        g = Greater(m, zero) y = Where(g, m, zero) }}"""
    stored = {"q": (normal(64, 32) * 30).astype(np.int8), "step": np.full(32, 0.01, np.float32)}
    stored |= {"zero": np.float32(0), "start": np.array([0]), "opset": 21}
    first = written("a.onnx", text.format(""), **stored)
    stale = written("b.onnx", text.format("<float[1, 64] v>"), **stored)
    assert verify(first, first, inputs={"n": np.array([5])}).outcome == "agree"
    assert verify(first, stale, inputs={"n": np.array([5])}).outcome == "cannot judge"


NOISES = {
    "normal": "n = RandomNormalLike(x)",
    "uniform": "n = RandomUniform<shape = [1, 4, 64]>()",
    "Bernoulli": "s = Sigmoid(x) n = Bernoulli(s)",
    "dropout": "n = Dropout(x, ratio, on)",
    "in a body": """n = If(on) <
        then_branch = t () => (float[1, 4, 64] a) { a = RandomNormalLike(x) },
        else_branch = e () => (float[1, 4, 64] b) { b = Neg(x) }>""",
}


def speech(name, noise, scale=1):
    text = (
        f"g (float[1, 4, 64] x) => (float[1, 1, 64] y) {{ {noise} h = Add(x, n) y = Conv(h, w) }}"
    )
    stored = {"w": scale * normal(1, 4, 1), "ratio": np.float32(0.5), "on": np.array(True)}
    return saved(model_of(text, **stored), Path(name).absolute(), external=True)


@pytest.mark.parametrize("name", NOISES)
def test_random_nodes_get_the_same_numbers_on_both_sides(name):
    first = speech("a.onnx", NOISES[name])
    verdict = verify(
        first, speech("b.onnx", NOISES[name].replace("n = ", "m = ") + " n = Identity(m)")
    )
    assert verdict.outcome == "agree" and verdict.outputs[0].own_error < 1e-6
    for scale in (0, 1.001):
        assert verify(first, speech(f"{scale}.onnx", NOISES[name], scale)).outcome == "differ"


def test_another_distribution_is_a_difference():
    other = speech("b.onnx", "n = RandomNormalLike<scale = 1.01>(x)")
    assert verify(speech("a.onnx", NOISES["normal"]), other).outcome == "differ"


def test_nodes_of_one_seed_give_the_same_numbers():
    noise = "a = RandomNormalLike<seed = 1.0>(x) b = RandomNormalLike<seed = {}>(x) n = Sub(a, b)"
    first, other = (speech(f"{seed}.onnx", noise.format(seed)) for seed in (1.0, 2.0))
    assert verify(first, speech("none.onnx", "n = Sub(x, x)")).outcome == "agree"
    assert verify(first, other).outcome == "differ"


BRANCH = """y = If({}) <then_branch = t () => (float[T, 8] a) {{ a = Neg(x) }},
    else_branch = e () => (float[T, 8] b) {{ b = {} }}>"""
NORM = "p = Mul(x, x) m = ReduceMean(p, last) a = Add(m, {}) s = Sqrt(a) y = Div(x, s)"
OUT_OF_THE_WAY = {
    "an else branch": [BRANCH.format("flag", b) for b in ("Abs(x)", "Exp(x)")],
    "one of two flags": [
        f"o = Xor(flag, other) n = Not(o) {BRANCH.format('n', b)}" for b in ("Abs(x)", "Exp(x)")
    ],
    "a false entry of a mask": [f"y = Where(mask, x, {fill})" for fill in ("zero", "six")],
    "a flag as a number": [f"f = Cast<to = 1>(flag) y = {b}(x, f)" for b in ("Mul", "Div")],
    "the upper clamp of ReLU6": ["y = Clip(x, zero, six)", "y = Relu(x)"],
    "an epsilon": [NORM.format(epsilon) for epsilon in ("e5", "e6")],
}


def unary(name, body):
    text = (
        f"g (float[T, 8] x, bool flag, bool other, bool[T, 1] mask) => (float[T, 8] y) {{ {body} }}"
    )
    numbers = {"zero": 0, "six": 6, "e5": 1e-5, "e6": 1e-6, "far": 1e9, "further": 2e9}
    stored = {key: np.float32(number) for key, number in numbers.items()}
    return written(name, text, last=np.array([-1]), w=weight(8, 8), **stored)


@pytest.mark.parametrize("name", OUT_OF_THE_WAY)
def test_made_up_inputs_are_varied(name):
    first, second = map(unary, ("a.onnx", "b.onnx"), OUT_OF_THE_WAY[name])
    assert verify(first, first).outcome == "agree"
    assert verify(first, second).outcome == verify(second, first).outcome == "differ"


NEVER = "m = ReduceMax<keepdims = 0>(x) c = Less(m, far) "
UNSEEN = {
    "else branch of the If": [NEVER + BRANCH.format("c", b) for b in ("Abs(x)", "Exp(x)")],
    "upper bound 1e+09 of the Min": [f"y = Min(x, {bound})" for bound in ("far", "further")],
    "false side of the Where": [NEVER + f"y = Where(c, x, {fill})" for fill in ("zero", "six")],
    "true result of the Greater": [
        f"g = Greater(x, {bound}) f = Cast<to = 1>(g) y = Add(x, f)" for bound in ("far", "further")
    ],
    "no finite element": [f"z = Sub(x, x) n = Div(z, z) y = {op}(n)" for op in ("Neg", "Exp")],
    "it is empty": [f"e = Slice(x, last, last) y = {op}(e)" for op in ("Neg", "Exp")],
}


@pytest.mark.parametrize("cause", UNSEEN)
def test_where_a_fault_could_not_show_there_is_no_verdict(cause):
    first, second = map(unary, ("a.onnx", "b.onnx"), UNSEEN[cause])
    result = invoke("verify", first, second)
    assert result.exit_code == 3 and "We cannot judge" in result.stdout and cause in result.stdout
    stored = json.loads(invoke("verify", first, second, "--json").stdout)
    assert (stored["equivalent"], stored["outcome"]) == (False, "cannot judge")
    assert not verify(first, second) and any(cause in text for text in stored["blind_spots"])
    itself = invoke("verify", first, first)
    assert itself.exit_code == 0 and cause.split(" of the ")[-1] in itself.stdout


TABLE = normal(30000, 8).astype(np.float16).astype(np.float32)
ONE_ROW_OFF = np.where(np.arange(30000)[:, None] == 29999, 0, TABLE)
FAR_APART = {
    "a length": (
        "s = Shape<end = 1>(x) c = Greater(s, k) " + BRANCH.format("c", "Abs(x)"),
        (np.array([100]), np.array([200])),
    ),
    "a window": (
        "s = Shape<end = 1>(x) m = Min(s, k) f = Cast<to = 1>(m) y = Mul(x, f)",
        (np.array([512]), np.array([1024])),
    ),
    "a padding token": (
        "e = Gather(table, ids) p = Equal(ids, k) u = Unsqueeze(p, last) y = Where(u, x, e)",
        (np.array(0), np.array(1)),
    ),
    "an integer clamp": (
        "m = Min(ids, k) u = Unsqueeze(m, last) f = Cast<to = 1>(u) y = Mul(x, f)",
        (np.array(100), np.array(200)),
    ),
    "a clamp for each channel": (
        "t = Tanh(x) y = Min(t, k)",
        (np.full(8, 6, np.float32), np.full(8, 7, np.float32)),
    ),
    "a table of positions": (
        "s = Shape<end = 1>(x) o = Sub(s, s) e = Slice(k, o, s) y = Add(x, e)",
        (TABLE, ONE_ROW_OFF),
    ),
    "one row of a table": ("y = Gather(k, ids)", (TABLE, ONE_ROW_OFF)),
}


@pytest.mark.parametrize("name", FAR_APART)
def test_a_constant_that_no_input_comes_near_must_be_the_same(name):
    body, (one, other) = FAR_APART[name]
    text = "g (float[T, 8] x, int64[T] ids) => (float[T, 8] z) {{ {} z = {} }}"
    ends = ((one, "Add(y, y)"), (one, "Sum(y, y)"), (other, "Add(y, y)"))
    first, same, wrong = (
        written(f"{index}.onnx", text.format(body, end), k=k, table=TABLE, last=np.array([-1]))
        for index, (k, end) in enumerate(ends)
    )
    assert verify(first, same).outcome == "agree"
    assert verify(first, wrong).outcome == "cannot judge"


@pytest.mark.parametrize(
    ("inputs", "bodies", "outcome"),
    [
        (
            ", bool[N, 1, 8] m, bool[N, 1, 8] n",
            ("y = Where(m, x, k)", "y = Where(n, x, k)"),
            "differ",
        ),
        ("", ("y = Squeeze(x, one)", "y = Squeeze(x)"), "differ"),
        (
            "",
            (
                "t = Tanh(x) y = HardSigmoid<alpha = 0.25>(t)",
                "t = Tanh(x) u = Mul(t, q) y = Add(u, h)",
            ),
            "cannot judge",
        ),
        ("", ("t = IsNaN(x) y = Where(t, k, x)", "y = Identity(x)"), "agree"),
        ("", ("y = Clip(x, k, largest)", "y = Relu(x)"), "agree"),
        ("", ("t = Slice(x, one, one, one) y = Neg(t)", "y = Slice(x, one, one, one)"), "agree"),
    ],
    ids=[
        "two masks",
        "a batch of one",
        "a line",
        "a guard against NaN",
        "a bound that nothing passes",
        "never an element",
    ],
)
def test_what_usual_inputs_do_not_show(inputs, bodies, outcome):
    numbers = {"k": 0, "q": 0.25, "h": 0.5, "largest": np.finfo(np.float32).max}
    stored = {key: np.float32(number) for key, number in numbers.items()}
    text = f"g (float[N, 1, 8] x{inputs}) => (float[] y) {{{{ {{}} }}}}"
    paths = (
        written(f"{index}.onnx", text.format(body), one=np.array([1]), **stored)
        for index, body in enumerate(bodies)
    )
    assert verify(*paths).outcome == outcome


def test_the_bounds_of_an_old_clip_are_reached_too():
    text = "g (float[8, 8] x) => (float[8, 8] y) {{ t = Mul(x, small) y = {}(t) }}"
    paths = (
        written(f"{index}.onnx", text.format(op), opset=10, small=np.float32(0.02))
        for index, op in enumerate(("Clip<min = 0.0, max = 6.0>", "Relu"))
    )
    assert verify(*paths).outcome == "differ"


def test_unusual_inputs_on_which_the_original_is_unsteady_show_no_difference():
    """Only floats times 32 pass the ReLU. One rounding then decides how near a pole they come."""
    text = """g (float[64, 8] x) => (float[64, 8] y) {{ d = Sub(x, six) r = Relu(d) {}
        c = Cos(m) y = Pow(c, power) }}"""
    numbers = {"six": 6, "power": -4, "big": 3e5, "third": 1e5, "three": 3}
    stored = {key: np.float32(number) for key, number in numbers.items()}
    first = written("a.onnx", text.format("m = Mul(r, big)"), **stored)
    other = written("b.onnx", text.format("h = Mul(r, three) m = Mul(h, third)"), **stored)
    assert {verify(first, other, seed=seed).outcome for seed in range(12)} == {"agree"}


def test_a_harmless_input_does_not_make_up_for_one_that_showed_nothing():
    text = """g (float[32, 8] x) => (float[32, 8] y) {{
        s = {}(x) q = Mul(s, s) r = Mul(q, q) m = Mul(r, big) y = Cos(m) }}"""
    paths = [written(f"{op}.onnx", text.format(op), big=np.float32(1e9)) for op in ("Abs", "Tanh")]
    usual, zeros = {"x": normal(32, 8)}, {"x": np.zeros((32, 8))}
    for inputs in (None, [usual, zeros], [zeros, usual]):
        assert verify(*paths, inputs=inputs).outcome == "cannot judge"


def test_a_model_that_magnifies_its_roundings_is_judged_in_float64_or_not_at_all():
    def chaos(name, first):
        steps = " ".join(f"m{i} = Mul(s{i}, six) s{i + 1} = Sin(m{i})" for i in range(14))
        return unary(name, f"{first} {steps} y = Identity(s14)")

    first, inputs = chaos("a.onnx", "s0 = Sin(x)"), {"x": normal(32, 8)}
    same, wrong = (
        chaos("b.onnx", "n = Neg(x) t = Sin(n) s0 = Neg(t)"),
        chaos("c.onnx", "s0 = Cos(x)"),
    )
    assert verify(first, same, inputs=inputs).outcome == "agree"
    verdict = verify(first, wrong, inputs=inputs)
    assert verdict.outcome == "cannot judge" and "from its float64 run" in verdict.blind_spots[0]


def test_a_graft_that_never_ran_is_not_verified():
    source = unary("a.onnx", BRANCH.format("flag", "MatMul(x, w)"))
    for name, flag in (("on", True), ("off", False)):
        np.savez(name, flag=flag)
    arguments = ("rewrite", source, "-o", "fast.onnx", "--verify", "--inputs", "on.npz")
    result = invoke(*arguments)
    assert result.exit_code == 3 and "Verified" not in result.output
    assert "else branch" in result.stderr and not Path("fast.onnx").exists()
    with pytest.raises(CannotJudge, match="else branch"):
        assert_equivalent(source, "on.npz")
    for passing in ((*arguments, "--inputs", "off.npz"), arguments[:-2]):
        assert "in 1 grafted node" in invoke(*passing).stdout


def test_a_verdict_of_version_1_still_opens():
    stored = (Path(__file__).parent / "version_1" / "verdict.json").read_text()
    verdict = msgspec.json.decode(stored, type=Verdict)
    old, new = json.loads(stored), json.loads(verdict.to_json())
    assert new["outputs"][0].items() >= old.pop("outputs")[0].items() and new.items() >= old.items()
