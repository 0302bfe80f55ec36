import itertools
import re

import pytest
import torch
from commands import assert_refused, invoke
from exports import export
from onnx_graphs import model_of, saved
from running_linalg import run_linalg, torch_mlir_opt
from six_patterns import model_and_inputs
from zoo import MIXTURES, ZOO

import opgraft

pytestmark = pytest.mark.mlir

FUNCTION = re.compile(
    r'func.func private @(\w+).*opgraft.pattern = "(\w+)", opgraft.schedule = (.*)'
)


def emitted(folder, model, *inputs, dialect="linalg", target="h100", **options):
    """Checks what holds for every export. Returns the report."""
    result = opgraft.emit(
        model, *inputs, output=folder, dialect=dialect, target=target, policy="always", **options
    )
    path, report = folder / "model.mlir", result.report
    text = torch_mlir_opt(path)
    assert "torch.operator" not in text and ("!torch." in text) == (dialect == "torch")
    assert text.count(" call @opgraft_") == report.launches > 0
    schedules = {schedule for *_, schedule in FUNCTION.findall(text)}
    for variant in (v for site in report.sites if site.fused for v in site.schedule.variants):
        wanted = [f"{name} = {value} : i64" for name, value in variant.params.items()]
        wanted += [f'kernel = "{variant.kernel}"', f"tile = {list(variant.tile)}"]
        assert any(all(part in schedule for part in wanted) for schedule in schedules), variant
    return report


def assert_computes(folder, model, inputs):
    result = run_linalg(folder / "model.mlir", *(x.numpy() for x in inputs))
    torch.testing.assert_close(torch.from_numpy(result), model(*inputs))


@pytest.mark.parametrize("dialect", ["torch", "linalg"])
@pytest.mark.parametrize("host", ["module", "onnx"])
def test_each_fused_op_is_a_function_with_its_schedule(tmp_path, host, dialect):
    model, inputs = model_and_inputs(torch.float16)
    given = (model, *inputs) if host == "module" else (export(model, inputs, tmp_path / "m.onnx"),)
    emitted(tmp_path, *given, dialect=dialect)
    patterns = [
        pattern for _, pattern, _ in FUNCTION.findall((tmp_path / "model.mlir").read_text())
    ]
    assert sorted(patterns) == [
        "gated_mlp",
        "linear",
        "pointwise_conv",
        "rms_norm",
        "rope",
        "router",
    ]


@pytest.mark.parametrize(("host", "target"), [("module", "webgpu"), ("onnx", "trainium2")])
def test_the_bodies_compute_the_model(tmp_path, host, target):
    model, inputs = model_and_inputs(torch.float32)
    given = (model, *inputs) if host == "module" else (export(model, inputs, tmp_path / "m.onnx"),)
    assert emitted(tmp_path, *given, target=target).fused["gated_mlp"] == 1
    assert_computes(tmp_path, model, inputs)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "llama")) for name in ZOO],
)
def test_a_zoo_model(tmp_path, family):
    entry = ZOO[family]
    model, inputs = entry.build(torch.float32), entry.inputs(3, torch.float32)
    # torch-mlir has no linalg for the complex numbers of its RoPE tables.
    dialect = "torch" if family == "llama4" else "linalg"
    report = emitted(tmp_path, model, *inputs, dialect=dialect)
    left = "router", *MIXTURES
    assert report.fused == {name: n for name, n in entry.sites.items() if n and name not in left}
    if dialect == "linalg":
        assert_computes(tmp_path, model, inputs)


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", ["module", "onnx"])
@pytest.mark.parametrize(
    ("family", "target"), [("llama", "h100"), ("llama", "trainium2"), ("gpt2", "webgpu")]
)
def test_a_zoo_model_with_dynamic_axes(tmp_path, family, host, target):
    def batch(rows, tokens):
        return [x[:1].repeat(rows, 1) for x in ZOO[family].inputs(tokens, torch.float32)]

    model, free = ZOO[family].build(torch.float32), torch.export.Dim.DYNAMIC
    if host == "module":
        given, options = (model, *batch(2, 3)), {"dynamic_shapes": [{0: free, 1: free}] * 3}
    else:
        given, options = [export(model, batch(2, 3), tmp_path / "m.onnx", dynamic=True)], {}
    emitted(tmp_path, *given, target=target, **options)
    assert_computes(tmp_path, model, batch(3, 5))


@pytest.mark.parametrize("host", ["module", "onnx"])
def test_a_dynamic_token_count_keeps_every_variant(tmp_path, host):
    class Block(torch.nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x)).relu()

    model, x = Block(torch.nn.RMSNorm(12), torch.nn.Linear(12, 7)), torch.randn(2, 5, 12)
    if host == "module":
        report = emitted(tmp_path, model, x, dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    else:
        report = emitted(tmp_path, export(model, [x], tmp_path / "m.onnx", dynamic=True))
    assert report.fused == {"rms_norm": 1, "linear": 1}
    assert max(len(site.schedule.variants) for site in report.sites) > 1
    assert_computes(tmp_path, model, [torch.randn(2, 19, 12)])


class Flattening(torch.nn.Linear):
    def forward(self, x):
        rows = super().forward(x.view(-1, 7)) + torch.arange(x.shape[0] * x.shape[1])[:, None]
        return rows.view(x.shape[1], x.shape[0], -1).mean(1) + x.flatten(1).mean()


@pytest.mark.parametrize("host", ["module", "onnx"])
def test_dynamic_axes_that_merge_and_split(tmp_path, host):
    model, x, free = Flattening(7, 5), torch.randn(2, 3, 7), torch.export.Dim.DYNAMIC
    if host == "module":
        emitted(tmp_path, model, x, dynamic_shapes=[{0: free, 1: free}])
    else:
        emitted(tmp_path, export(model, [x], tmp_path / "m.onnx", dynamic=True))
    assert_computes(tmp_path, model, [torch.randn(4, 5, 7)])


def test_each_activation_is_merged_and_other_layers_stay_lowerable(tmp_path):
    nn = torch.nn
    activations = nn.ReLU6(), nn.Hardswish(), nn.SiLU(), nn.GELU(), nn.GELU("tanh")
    blocks = [(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), step) for step in activations]
    model = nn.Sequential(*itertools.chain(*blocks), nn.MaxPool2d(2), nn.Hardsigmoid()).eval()
    report = emitted(tmp_path, model, x := torch.randn(1, 3, 4, 6))
    merged = [site.launch.rpartition(" ")[2] for site in report.sites]
    assert merged == ["relu6", "hardswish", "silu", "gelu", "gelu_tanh"]
    assert_computes(tmp_path, model, [x])


def test_a_buffer_that_the_model_changes_is_refused(tmp_path):
    class Counting(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.calls.add_(1)

    (model := Counting(3, 3)).register_buffer("calls", torch.zeros(1))
    with pytest.raises(ValueError, match="torch-mlir cannot import"):
        opgraft.emit(model, torch.ones(1, 3), output=tmp_path / "out", dialect="torch")
    assert not (tmp_path / "out").exists()


def test_an_op_that_torch_mlir_lacks_is_named(tmp_path):
    model = model_of("g (float[2, 3] x) => (float[2, 3] y) { y = com.microsoft.QuickGelu(x) }")
    arguments = ["emit", saved(model, tmp_path / "m.onnx"), "-o", tmp_path / "out", "--dialect"]
    assert_refused(invoke(*arguments, "linalg"), "QuickGelu")
    assert_refused(invoke(*arguments, "tosa"), "linalg")
