import functools
import importlib
import io
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from both_hosts import Model, judged
from devices import TRITON_DEVICE
from exports import export
from transformers import Gemma2Config, Gemma2ForCausalLM

import opgraft
from opgraft.extend import CannotRun, Choice, register_pattern, remove_pattern
from opgraft.ir.fused import custom_ops
from opgraft.testing import NotEquivalent, assert_equivalent

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_pattern.py"


@pytest.fixture(autouse=True)
def _no_pattern_outlives_its_test():
    yield
    sys.modules.pop("own_pattern", None)
    for kind in custom_ops():
        remove_pattern(kind.pattern())


@pytest.fixture
def example():
    return importlib.import_module("own_pattern")


def register(formula, planner=lambda *_: Choice({}, True, "it is mine"), scale=1, **named):
    """With a kernel that is the formula itself, in fp32."""

    def kernel(out, **given):
        wide = {k: v.float() if torch.is_tensor(v) else v for k, v in given.items()}
        out.copy_(scale * formula(**wide))

    register_pattern("mine", formula, planner=planner, kernels={"cpu": kernel}, **named)


def head(spelling, dtype=torch.bfloat16):
    weight = torch.randn(300, 40, dtype=dtype)
    model = Model(lambda x, weight: spelling(F.linear(x, weight)), weight=weight)
    return model, torch.randn(2, 3, 40, dtype=dtype)


def capped(logits):
    return torch.tanh(logits / 30) * 30


def test_the_example_is_short_and_runs(capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 100
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "grafted 1 of 1 capped_head" in capsys.readouterr().out


def test_the_example_in_gemma_2(example):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 500}
    model = Gemma2ForCausalLM(Gemma2Config(num_hidden_layers=1, **sizes)).bfloat16().eval()
    for tokens, reason in ((1, "the logits are capped"), (2, "it has 2 tokens")):
        ids = torch.ones(1, tokens, dtype=torch.int64)
        report = opgraft.explain(model, ids, kwargs={"use_cache": False}, target="h100")
        (site,) = (site for site in report.sites if site.pattern == "capped_head" and site.problem)
        assert (site.fused, site.reason[: len(reason)]) == (tokens == 1, reason)
        assert "modeling_gemma2.py" in site.location
        # A site that is left is still open to the built-in patterns.
        assert report.found["linear"] == 7 + (not site.fused)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_examples_triton_kernel(example, dtype):
    report = judged("fx h100", *head(capped, dtype), expect={"capped_head": 1})
    assert "capped_head, rows 8, depth 64" in report.to_html()
    assert [(len(graph.calls), graph.failures) for graph in report.graphs] == [(1, [])]


def test_a_triton_kernel_is_emulated_where_triton_compiles(example, monkeypatch):
    monkeypatch.delitem(os.environ, "TRITON_INTERPRET", raising=False)
    assert_equivalent(*head(capped), target="h100", expect={"capped_head": 1})


def test_a_dynamic_count_gets_the_planners_guard():
    register(lambda x, y: (x * y).sin(), lambda *_: Choice({}, True, "few", max_tokens=4))
    compiled = torch.compile(lambda x: (x * x[0]).sin(), backend="opgraft", dynamic=True)
    earlier = len(opgraft.reports())
    for tokens in (2, 4, 9):
        x = torch.randn(tokens, 8)
        torch.testing.assert_close(compiled(x), (x * x[0]).sin())
    assert [report.fused["mine"] for report in opgraft.reports()[earlier:]] == [1, 0]


def snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2 / alpha


def layer_norm(x, weight, bias, eps: float):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def by_hand(x, weight, bias):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    root = (centred.square().mean(-1, keepdim=True) + 0.1).sqrt()
    return (bias + weight * (centred / root)).to(x.dtype)


def gated(x, gate):
    return F.gelu(gate, approximate="tanh") * x


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def adapter(x, weight, down, up, scale: float):
    return F.linear(x, weight) + F.linear(F.linear(x, down), up) * scale


def dense(x, weight, bias):
    return F.linear(x, weight, bias).abs().clamp(0.5, 3)


SPELLINGS = {
    "as written": (snake, lambda x, v, w: snake(x, v)),
    "in another order": (snake, lambda x, v, w: (s := (x * v).sin()) * s / v + x),
    "widened": (snake, lambda x, v, w: snake(x.float(), v.float()).to(x.dtype)),
    "strided": (snake, lambda x, v, w: snake(x.transpose(0, 1), w[:, 0])),
    "a layer norm": (layer_norm, lambda x, v, w: F.layer_norm(x, [40], v, w[0], 0.1)),
    "a layer norm by hand": (layer_norm, lambda x, v, w: by_hand(x, v, w[0])),
    "an activation": (gated, lambda x, v, w: gated(v, x)),
    "an activation by hand": (gated, lambda x, v, w: v * tanh_gelu(x)),
    "three layers": (adapter, lambda x, v, w: adapter(x, w, w[:8], w[:, :8], 0.25)),
    "a scale of 1": (adapter, lambda x, v, w: adapter(x, w, w[:8], w[:, :8], 1.0)),
    "a power of 2": (lambda x, p=3.0: (x**p).cos(), lambda x, v, w: (x**2).cos()),
    "batches of matrices": (
        lambda q, k: (q @ k).tanh(),
        lambda x, v, w: ((q := x.unflatten(-1, (4, 10)).transpose(1, 2)) @ q.mT).tanh(),
    ),
    "a bias inside": (dense, lambda x, v, w: dense(x, w, v)),
    "a bias after": (dense, lambda x, v, w: (v + x @ w.T).abs().clamp(min=0.5).clamp(max=3)),
}


DYNAMIC = ("in another order", "three layers")


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    formula, function = SPELLINGS[name]
    register(formula)
    v, w = (torch.rand(shape).add(0.5).bfloat16() for shape in ((40,), (40, 40)))
    x = torch.randn(3, 5, 40).bfloat16()
    judged("fx", Model(function, v=v, w=w), x, expect={"mine": 1}, dynamic=name in DYNAMIC)


NEAR_MISSES = {
    "cap is 30 in one place, and 50 in another|cap is 50": lambda y: torch.tanh(y / 30) * 50,
    "it has `mul` where the formula has `div`": lambda y: torch.tanh(y * 0.1) * 10,
    "cap is a tensor here": lambda y: torch.tanh(y / (cap := y.detach().amax())) * cap,
    "a cast to fp16": lambda y: torch.tanh((y / 30).half()).float() * 30,
}


@pytest.mark.parametrize("because", NEAR_MISSES)
def test_a_near_miss_says_what_differs(example, because):
    report = opgraft.explain(*head(NEAR_MISSES[because], torch.float32), policy="always")
    (site,) = (site for site in report.sites if site.pattern == "capped_head")
    assert any(words in site.reason for words in because.split("|")), site.reason
    assert report.found == {"linear": 1}


def test_fp64_and_other_code_are_not_taken(example):
    (site, *_) = opgraft.explain(*head(capped, torch.float64), policy="always").sites[::-1]
    assert (site.pattern, site.fused, "fp64" in site.reason) == ("capped_head", False, True)
    assert len(opgraft.explain(*head(tanh_gelu)).sites) == 1


def test_a_planner_is_offered_each_order_of_a_product():
    def planner(problem, target):
        if len(problem.operands["scale"].shape) != 1:
            raise CannotRun("the scale is no vector")
        return Choice({}, True, "it is")

    register(lambda x, scale: (x * scale).cos(), planner)
    x, scale = torch.randn(3, 8), torch.randn(8)
    (site,) = opgraft.explain(lambda: (scale * x).cos()).sites
    assert (site.fused, site.problem) == (True, "x fp32[3, 8], scale fp32[8]")
    (site,) = opgraft.explain(lambda: (x * x.flip(0)).cos(), policy="always").sites
    assert (site.fused, site.reason) == (False, "the scale is no vector")


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"disable": ["capped_head"]}, "turned off"), ({"target": "webgpu"}, "no kernel for wgsl")],
)
def test_a_site_that_is_left_says_why(example, options, reason):
    report = opgraft.explain(*head(capped), policy="always", **options)
    assert (report.found, report.fused) == ({"capped_head": 1, "linear": 1}, {"linear": 1})
    assert reason in str(report)
    assert reason in report.to_html()


def test_a_wrong_kernel_is_caught_at_its_site():
    register(snake, scale=1.002)
    with pytest.raises(NotEquivalent, match=r"from mine at test_extend\.py:\d+: .*its error is"):
        judged("fx", Model(snake), torch.randn(40, 40), torch.rand(40) + 1, expect={"mine": 1})


def test_a_kernel_that_returns_its_result_is_refused():
    kernels = {"cpu": lambda x, alpha, out: snake(x, alpha)}
    register_pattern("mine", snake, planner=lambda *_: Choice({}, True, "yes"), kernels=kernels)
    with pytest.raises(TypeError, match="write it into `out`"):
        judged("fx", Model(snake), torch.ones(4), torch.ones(4), expect={"mine": 1})


@pytest.mark.parametrize("versions", [(None, None), ("1", "2")])
def test_the_cache_does_not_serve_an_earlier_planners_choice(versions):
    x = torch.ones(4)
    for version, reason in zip(versions, ("first", "second"), strict=True):
        register(snake, lambda *_, reason=reason: Choice({}, True, reason), version=version)
        torch.compile(snake, backend="opgraft")(x, 2 * x)
        assert opgraft.reports()[-1].sites[0].reason == reason


def test_an_exported_program_holds_it_to_its_formula():
    register(snake)
    inputs = torch.randn(4, 8), torch.rand(8) + 1
    fast = opgraft.rewrite(torch.export.export(Model(snake), inputs))
    assert opgraft.reports()[-1].fused == {"mine": 1}
    torch.export.save(fast, file := io.BytesIO())
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    torch.testing.assert_close(module(*inputs), snake(*inputs))
    for formula, version in ((lambda x, alpha: (x * alpha).cos(), None), (snake, "2")):
        register(formula, version=version)
        with pytest.raises(ValueError, match="made for another formula or version"):
            module(*inputs)


def test_a_planner_learns_that_an_inner_value_has_another_reader():
    def normed_layer(x, weight):
        return F.linear(F.rms_norm(x, x.shape[-1:], eps=0.1), weight)

    def shared(x, weight):
        return F.linear(normed := F.rms_norm(x, x.shape[-1:], eps=0.1), weight), normed.sin()

    register(normed_layer, lambda problem, _: Choice({}, not problem.recomputes, "once"))
    inputs = torch.randn(2, 3, 8).bfloat16(), torch.randn(8, 8).bfloat16()
    assert [opgraft.explain(f, *inputs).fused["mine"] for f in (normed_layer, shared)] == [1, 0]


def test_the_search_among_a_long_sums_orders_ends():
    def terms(*tensors):
        return sum((tensor.sin() for tensor in tensors[1:]), tensors[0].sin())

    register(lambda a, b, c, d, e, f, g, h, i, j: terms(a, b, c, d, e, f, g, h, i) + j.cos())
    report = opgraft.explain(terms, *map(torch.clone, torch.randn(10, 4)))
    assert not report.found
    assert any("too many orders" in site.reason for site in report.sites)


def test_onnx_files_and_the_tuner_pass_it_by(example, tmp_path):
    model, x = head(capped, torch.float32)
    file = export(model, [x], tmp_path / "model.onnx", dynamo=False, opset=17)
    assert (
        "Only graphs that torch runs are searched for capped_head." in opgraft.explain(file).notes
    )
    with pytest.raises(ValueError, match="has no site that the tuner can time"):
        opgraft.tune(model, x, output=tmp_path / "tuning.json", policy="always")


def numbers_alone(x, cap: float):
    return x * (1 / cap)


BAD_FORMULAS = {
    "cannot call cumsum. It can call abs, add": lambda x: x.cumsum(-1),
    r"as mean\(-1, keepdim=True\)": lambda x: x.mean(0),
    "cannot call add with these arguments": lambda x, y: torch.add(x, y, alpha=2),
    "does not use y": lambda x, y: x.sin(),
    "returns one tensor": lambda x: (x.sin(), x.cos()),
    "cannot trace": lambda x: x.sin() if x.sum() > 0 else x,
    "not one of its arguments": lambda x: x * torch.ones(3, device=TRITON_DEVICE),
    "can cast only": lambda x: x.to(torch.float16).sin(),
    "not sizes": lambda x: x / x.shape[-1],
    "numbers alone": numbers_alone,
    "more than 200 terms": lambda x: functools.reduce(lambda y, _: y * y, range(60), x),
    "`out` is the name": lambda out: out.sin(),
}


@pytest.mark.parametrize("cause", BAD_FORMULAS)
def test_a_bad_formula_is_refused_when_it_is_registered(cause):
    with pytest.raises(ValueError, match=cause):
        register(BAD_FORMULAS[cause])
    assert not custom_ops()


@pytest.mark.parametrize("name", ["linear", "checked", "My pattern", "x_in_place", ""])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match="name"):
        register_pattern(name, snake, planner=print, kernels={"cpu": print})


def test_a_misspelt_parameter_is_named_when_it_is_registered():
    planner = lambda problem, target: Choice({}, True, "yes")  # noqa: E731
    with pytest.raises(TypeError, match=r"cpu kernel of mine is given x, alpha, out.*'alpha'"):
        register_pattern("mine", snake, planner=planner, kernels={"cpu": lambda x, alfa, out: 0})
    with pytest.raises(TypeError, match="planner of mine is given problem, target"):
        register(snake, lambda problem: planner(problem, None))
    assert not custom_ops()


def test_a_kernel_that_lacks_one_of_its_planners_params_is_named():
    kernels = {"cpu": lambda x, alpha, out, blok: None}
    register_pattern(
        "mine", snake, planner=lambda *_: Choice({"block": 4}, True, ""), kernels=kernels
    )
    with pytest.raises(TypeError, match=r"cpu kernel of mine is given .*block"):
        opgraft.explain(snake, torch.ones(4), torch.ones(4))


@pytest.mark.parametrize("entry", [opgraft.explain, assert_equivalent])
def test_a_planner_that_raises_is_named(entry):
    register(snake, lambda problem, target: problem.operands["beta"])
    with pytest.raises(TypeError, match="the planner of mine raised KeyError: 'beta'"):
        entry(snake, torch.ones(4), torch.ones(4))
