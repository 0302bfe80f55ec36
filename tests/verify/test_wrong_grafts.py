"""The checker must be able to fail. Each fault is planted in a matcher, a kernel or a weight."""

import importlib
import re
import runpy
import shlex
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from both_hosts import judged, without_codegen
from commands import invoke
from devices import DEVICES, DTYPES
from msgspec.structs import replace

import opgraft
from opgraft.ir.fused import FUSED_OPS, scheduled_ops
from opgraft.ir.literals import LiteralAttr
from opgraft.pipeline import driver
from opgraft.runtime import launch
from opgraft.testing import NotEquivalent
from opgraft.verify.compare import site_fault

HOSTS = ["fx", "onnx bodies", *["inductor h100"] * ("cuda" in DEVICES)]


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(64))

    def forward(self, x):
        wide = x.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (normed * self.weight).to(x.dtype)


class Mlp(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(64, 64, bias=False, dtype=dtype) for _ in range(2))

    def forward(self, x):
        return F.gelu(self.gate(x)) * self.up(x)


class Rotary(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.cos, self.sin = (torch.nn.Buffer(torch.randn(64, dtype=dtype)) for _ in range(2))

    def forward(self, x):
        return x * self.cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * self.sin


class Router(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, x):
        return F.linear(x.float(), self.weight)


class Block(torch.nn.Module):
    """Its fp32 weights stay fp32. The steps between its parts keep them from merging."""

    def __init__(self, dtype):
        super().__init__()
        self.norm, self.mlp, self.rotary = Norm(), Mlp(dtype), Rotary(dtype)
        self.head, self.router = torch.nn.Linear(64, 64, dtype=dtype), Router()
        self.eval()

    def forward(self, x):
        for part in (self.norm, self.mlp, self.rotary, self.head):
            x = x + part(x).flip(1)
        return x, self.router(x)


def check(host, dtype, **options):
    x = torch.randn(2, 12, 64).to(DTYPES[dtype])
    return judged(host, Block(DTYPES[dtype]), x, expect=None, **options)


def first_layer(**changes):
    def changed(attrs):
        return replace(attrs, layers=(replace(attrs.layers[0], **changes), *attrs.layers[1:]))

    return changed


def other_gelu(attrs):
    (step,) = attrs.layers[0].epilogue
    return first_layer(epilogue=(replace(step, kind="gelu_tanh"),))(attrs)


FAULTS = {
    "a wrong epsilon": ("rms_norm", "norm", lambda attrs: replace(attrs, epsilon=1e-5)),
    "the other GELU": ("gated_mlp", "mlp", other_gelu),
    "swapped halves": ("rope", "rotary", lambda attrs: replace(attrs, signs=(1, -1))),
    "a scale of 0.2%": ("linear", "head", first_layer(alpha=1.002, beta=1.002)),
    "a misplaced cast": ("rms_norm", "norm", lambda attrs: replace(attrs, round_normed="bf16")),
    "a rounded router": ("router", "router", first_layer(dtype="bf16")),
}


@pytest.fixture(autouse=True)
def _no_kernel_is_bound_for_long():
    launch._bound.cache_clear()
    yield
    launch._bound.cache_clear()


def in_the_matcher(pattern, change):
    lower = driver.lower

    def lower_wrongly(module, *arguments):
        lower(module, *arguments)
        op = next(op for op in scheduled_ops(module) if op.pattern() == pattern)
        op.properties["attrs"] = LiteralAttr(change(op.attrs))

    return mock.patch.object(driver, "lower", lower_wrongly)


def in_the_kernel(host, pattern, change):
    """The op's expansion stays right, so only the numbers can tell."""
    family = "triton" if "h100" in host else "cpu"
    is_linear = pattern == "gated_mlp" or (pattern, family) == ("router", "cpu")
    module = "linear" if is_linear else pattern
    kernels = importlib.import_module(f"opgraft.kernels.{family}.{module}")
    right, kind = kernels.instantiate, FUSED_OPS[pattern].attrs_type

    def wrong(attrs, *others):
        return right(change(attrs) if type(attrs) is kind else attrs, *others)

    return mock.patch.object(kernels, "instantiate", wrong)


def named(pattern, module):
    return pytest.raises(NotEquivalent, match=rf"wrong result from {pattern} at {module}\b")


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_without_a_fault_it_passes(host, dtype):
    expected = {"rms_norm": 1, "gated_mlp": 1, "rope": 1, "linear": 4, "router": dtype == "bf16"}
    assert check(host, dtype).fused == {name: count for name, count in expected.items() if count}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", list(FAULTS)[:-1])
def test_a_wrong_match_is_caught_at_its_site(host, dtype, fault):
    pattern, module, change = FAULTS[fault]
    with in_the_matcher(pattern, change), named(pattern, module) as caught:
        check(host, dtype)
    assert re.search(r"at \[\d+, \d+, \d+\], is \S+, and the original is", str(caught.value))


@pytest.mark.parametrize(
    "host", ["fx", pytest.param("onnx", marks=pytest.mark.exhaustive), *HOSTS[2:]]
)
@pytest.mark.parametrize(
    ("fault", "dtype"),
    [
        ("a wrong epsilon", "fp32"),
        ("the other GELU", "fp32"),
        ("swapped halves", "bf16"),
        ("a scale of 0.2%", "bf16"),
        ("a misplaced cast", "bf16"),
        ("a rounded router", "bf16"),
    ],
)
def test_a_wrong_kernel_is_caught_at_its_site(host, fault, dtype):
    pattern, module, change = FAULTS[fault]
    with in_the_kernel(host, pattern, change), named(pattern, module):
        check(host, dtype)


def reading_fp32_as_bf16(host, pattern):
    if "onnx" in host:
        return mock.patch("opgraft.hosts.onnx.tensors.holds_exactly", return_value=True)
    run = launch.run

    def rounding(name, operands, spec):
        x, *others = operands
        rounded = [t.bfloat16().to(t.dtype) for t in others] if name == pattern else others
        return run(name, [x, *rounded], spec)

    return mock.patch.object(launch, "run", rounding)


@pytest.mark.parametrize("host", HOSTS)
def test_an_fp32_router_weight_that_is_read_as_bf16_changes_the_experts(host):
    with reading_fp32_as_bf16(host, "router"), named("router", "router") as caught:
        check(host, "bf16")
    assert re.search(r"prefers expert \d+ to expert \d+", str(caught.value))


def test_an_fp32_norm_weight_that_is_read_as_bf16_shows_in_a_bf16_result():
    with reading_fp32_as_bf16("fx", "rms_norm"), named("rms_norm", "norm"):
        check("fx", "bf16")


def after_each_launch(meddle):
    run = launch.run

    def meddling(pattern, operands, spec):
        results = run(pattern, operands, spec)
        return meddle(operands, *results) if pattern == "rope" else results

    return mock.patch.object(launch, "run", meddling)


def one_element(value):
    def meddle(operands, result):
        result[1, 7, 9] = value(result[1, 7, 9])
        return [result]

    return meddle


@pytest.mark.parametrize(
    ("meddle", "message"),
    [
        (one_element(lambda x: x + 0.5), r"The worst, at \[1, 7, 9\]"),
        (one_element(lambda x: torch.nan), r"NaN or infinity is misplaced .* at \[1, 7, 9\]"),
        (lambda operands, out: [out.float()], r"it is fp32\[2, 12, 64\], and the original is bf16"),
        (lambda operands, out: [out[:, 1:]], r"it is bf16\[2, 11, 64\]"),
        (
            lambda operands, out: operands[0].add_(1) is None or [out],
            "wrote to one of its operands",
        ),
    ],
    ids=["one element", "NaN", "dtype", "shape", "a write"],
)
def test_the_message_says_what_is_wrong(meddle, message):
    with after_each_launch(meddle), pytest.raises(NotEquivalent, match=message):
        check("fx", "bf16")


def test_the_first_of_two_wrong_sites_is_named():
    faults = [
        in_the_kernel("fx", *FAULTS[name][::2]) for name in ("a scale of 0.2%", "swapped halves")
    ]
    with faults[0], faults[1], named("rope", "rotary"):
        check("fx", "bf16")


def test_a_torch_reproducer_fails_while_the_fault_is_there(tmp_path, capsys):
    folder, (pattern, _, change) = tmp_path / "a case", FAULTS["the other GELU"]
    with in_the_matcher(pattern, change):
        with pytest.raises(NotEquivalent) as caught:
            check("fx", "bf16", reproducer=folder)
        _, script = shlex.split(str(caught.value).rpartition("run: ")[2])
        with without_codegen(), pytest.raises(NotEquivalent, match="another function"):
            runpy.run_path(script)
    with without_codegen():
        runpy.run_path(script)
    assert "grafted 1 of 1 gated_mlp" in capsys.readouterr().out
    assert sum(file.stat().st_size for file in folder.iterdir()) < 30_000


def test_an_onnx_reproducer_is_two_files_that_differ(tmp_path):
    pattern, _, change = FAULTS["a scale of 0.2%"]
    with in_the_matcher(pattern, change), pytest.raises(NotEquivalent) as caught:
        check("onnx bodies", "bf16", reproducer=tmp_path / "a case")
    _, *arguments = shlex.split(str(caught.value).rpartition("run: ")[2])
    result = invoke(*arguments)
    assert result.exit_code == 1 and "wrong result from linear" in result.stdout


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_option_verify_checks_a_graphs_first_call(device, mode):
    model, x = Norm().to(device), torch.randn(2, 12, 64, device=device)
    options = {"verify": True, "policy": "always", "strict": True, "mode": mode}
    with in_the_matcher(*FAULTS["a wrong epsilon"][::2]):
        compiled = torch.compile(model, backend="opgraft", options=options)
        for _ in range(2):
            with pytest.raises(NotEquivalent, match="wrong result from rms_norm"):
                compiled(x)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="opgraft", options=options)
    with mock.patch("opgraft.verify.torch.site_checks.site_fault", wraps=site_fault) as checks:
        for _ in range(4):
            torch.testing.assert_close(compiled(x.normal_()), model(x))
    assert opgraft.reports()[-1].fused == {"rms_norm": 1} and checks.call_count == 1
