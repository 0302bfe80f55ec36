import collections
import io
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from both_hosts import Model
from commands import invoke
from devices import DEVICES
from grafting import assert_as_accurate_as_eager
from six_patterns import model_and_inputs
from torch.export import Dim, export
from torch.utils import _pytree as pytree
from zoo import ZOO

import opgraft
from opgraft.runtime import launch
from opgraft.testing import CannotJudge, NotEquivalent, assert_equivalent

SIX = {"pointwise_conv": 1, "rms_norm": 1, "rope": 1, "gated_mlp": 1, "router": 1, "linear": 4}
IN_CI = ("gptj", "mixtral")


def ops_of(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def layer(device="cpu", width=64):
    return torch.nn.Linear(width, width, device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize("device", DEVICES)
def test_a_program_is_rewritten_saved_loaded_and_run(device):
    model, inputs = model_and_inputs()
    model, inputs = model.to(device), tuple(tensor.to(device) for tensor in inputs)
    program = export(model, inputs)
    before = str(program)
    fast = opgraft.rewrite(program, policy="always", verify=True)
    report = opgraft.reports()[-1]
    assert report.fused == SIX == opgraft.explain(program, policy="always").fused
    assert sum("opgraft" in op for op in ops_of(fast)) == report.launches
    assert str(program) == before
    result = reloaded(fast).module()(*inputs)
    assert result.equal(fast.module()(*inputs))
    assert_as_accurate_as_eager(result, model, *inputs, exact_dtype=torch.float32)


@pytest.mark.parametrize("run", [lambda m: m, partial(torch.compile, backend="aot_eager")])
@torch.enable_grad()
def test_a_gradient_through_our_ops_is_an_error_and_not_a_part_of_it(run):
    x, w = torch.randn(2, 64, requires_grad=True), torch.randn(64, 64)
    tokens = [({0: Dim("tokens", max=8)}, None)]
    program = export(Model(lambda x, w: (x @ w).sin() + x), (x, w), dynamic_shapes=tokens)
    result = run(opgraft.rewrite(program, policy="always").module())(x, w)
    assert opgraft.reports()[-1].fused == {"linear": 1}
    torch.testing.assert_close(result, (x @ w).sin() + x, atol=1e-4, rtol=0)
    with pytest.raises(RuntimeError, match="have no gradients"):
        result.sum().backward()


@pytest.mark.parametrize("imports", ["opgraft, torch", "torch._export.serde.serialize, opgraft"])
def test_importing_opgraft_is_enough_to_load_a_file(imports, tmp_path):
    model, x = layer(), torch.ones(1, 64, dtype=torch.bfloat16)
    torch.export.save(export(model, (x,)), source := tmp_path / "my model.PT2")
    report = opgraft.rewrite(source, tmp_path / "fast.pt2", policy="always")
    assert report.fused == {"linear": 1}
    run = "p = torch.export.load('fast.pt2'); print(p.module()(*p.example_inputs[0]).tolist())"
    command = [sys.executable, "-c", f"import {imports}; {run}"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert printed.strip() == str(opgraft.functional.linear(x, model.weight, model.bias).tolist())


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n not in IN_CI)) for n in ZOO]
)
def test_the_zoo(name):
    entry = ZOO[name]
    program = export(entry.build(torch.bfloat16), tuple(entry.inputs(3, torch.bfloat16)))
    assert assert_equivalent(program, expect=entry.sites).fused


def test_what_is_not_grafted_keeps_its_spelling():
    def block(x, weight):
        normed = F.layer_norm(x, x.shape[-1:]).softmax(-1)
        return F.gelu(normed @ normed.T), F.silu(F.linear(x, weight)), x.chunk(2)[1].sum()

    program = export(Model(block, weight=torch.randn(8, 32)), (torch.randn(4, 32),))
    fast = opgraft.rewrite(program, policy="always", disable=["layer_norm"])
    left = [op.split(".")[1] for op in ops_of(fast) if op.startswith("aten")]
    assert {"layer_norm", "softmax", "matmul", "gelu"} <= set(left)
    assert not {"linear", "silu", "exp", "erf", "var_mean", "mm"} & set(left)
    x = torch.randn(4, 32)
    torch.testing.assert_close(fast.module()(x), program.module()(x))


def test_alike_ops_on_other_inputs_stay_apart():
    def block(x, y, weight):
        a, b = x.T.T, y.T.T
        return F.linear(torch.stack([a, a]), weight), F.linear(torch.stack([a, b]), weight)

    program = export(Model(block, weight=torch.randn(40, 32)), tuple(torch.randn(2, 4, 32)))
    assert_equivalent(program, expect={"linear": 2})


@pytest.mark.parametrize(("most", "grafted"), [(8, 1), (None, 0)])
def test_a_dynamic_range_is_never_narrowed(most, grafted):
    model, x = layer(width=1024), torch.randn(1, 3, 1024, dtype=torch.bfloat16)
    program = export(model, (x,), dynamic_shapes=[{1: Dim("tokens", max=most)}])
    fast = reloaded(opgraft.rewrite(program, target="x86-avx2"))
    (site,) = opgraft.reports()[-1].sites
    assert site.fused == grafted
    assert grafted or "cannot be held to" in site.reason
    for tokens in (1, 2, most or 40):
        x = torch.randn(1, tokens, 1024, dtype=torch.bfloat16)
        assert_as_accurate_as_eager(fast.module()(x), model, x)


def test_a_dynamic_batch_and_length():
    entry, sizes = ZOO["llama"], {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    traced, other = ([t.repeat(n, 1) for t in entry.inputs(n + 1, torch.float32)] for n in (2, 3))
    program = export(entry.build(torch.float32), tuple(traced), dynamic_shapes=[sizes] * 3)
    assert_equivalent(reloaded(program), *other, expect=entry.sites)


def test_a_buffer_is_still_written():
    class Accumulating(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.total = torch.nn.Linear(32, 300), torch.nn.Buffer(torch.zeros(1, 300))

        def forward(self, x):
            return self.total.add_(self.layer(x)).relu()

    model, x = Accumulating(), torch.randn(1, 32)
    program = export(model, (x,))
    assert_equivalent(program, expect={"linear": 1})
    fast = reloaded(opgraft.rewrite(program, policy="always", verify=True)).module()
    assert not model.total.any()
    for calls in (1, 2):
        torch.testing.assert_close(fast(x), (calls * model.layer(x)).relu())


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T.T], ids=["whole", "a view"])
def test_a_buffer_that_takes_over_from_another(view):
    class Delayed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.now, self.before = (torch.nn.Buffer(torch.randn(1, 300)) for _ in range(2))
            self.layer = torch.nn.Linear(32, 300)

        def forward(self, x):
            change = self.now - self.before
            self.before.copy_(view(self.now))
            self.now.copy_(self.layer(x))
            return change

    assert_equivalent(export(Delayed(), (torch.randn(1, 32),)), expect={"linear": 1})


def test_a_written_buffer_with_two_names_is_refused_with_the_remedy():
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = self.alias = torch.nn.Buffer(torch.zeros(4))

        def forward(self, x):
            return self.total.add_(x) * self.alias

    with pytest.raises(ValueError, match="strict=True"):
        opgraft.rewrite(export(Twice(), (torch.ones(4),)))


def test_preserved_signatures_and_other_strides():
    layers = torch.nn.Conv2d(4, 4, 3), torch.nn.Flatten(), torch.nn.Linear(16, 8), torch.nn.ReLU()
    model, x = torch.nn.Sequential(*layers), torch.randn(2, 4, 4, 4)
    program = export(model, (x,), preserve_module_call_signature=("2",))
    fast = reloaded(opgraft.rewrite(program, policy="always"))
    assert opgraft.reports()[-1].fused == {"linear": 1}
    torch.testing.assert_close(fast.module()(x.to(memory_format=torch.channels_last)), model(x))
    torch.testing.assert_close(torch.export.unflatten(fast)(x), model(x))


def test_the_branches_of_a_condition():
    def block(x, weight):
        return torch.cond(x.sum() > 0, lambda: F.linear(x, weight), lambda: -F.linear(x, weight))

    model = Model(block, weight=torch.randn(8, 32))
    fast = reloaded(opgraft.rewrite(export(model, (torch.ones(1, 32),)), policy="always"))
    assert opgraft.reports()[-1].fused == {"linear": 2}
    for x in (torch.ones(1, 32), -torch.ones(1, 32)):
        torch.testing.assert_close(fast.module()(x), model(x))


def test_a_rewritten_program_can_be_compiled_or_rewritten_again():
    model, x = layer(), torch.randn(1, 64, dtype=torch.bfloat16)
    fast = opgraft.rewrite(export(model, (x,)), policy="always")
    assert opgraft.reports()[-1].fused == {"linear": 1}
    assert ops_of(opgraft.rewrite(fast, policy="always")) == ops_of(fast)
    assert torch.compile(fast.module(), fullgraph=True)(x).equal(fast.module()(x))


def test_verify_stops_a_wrong_kernel(monkeypatch, tmp_path):
    right = launch.run
    monkeypatch.setattr(launch, "run", lambda *call: [1.01 * t for t in right(*call)])
    program = export(layer(width=512), (torch.randn(1, 512, dtype=torch.bfloat16),))
    with pytest.raises(NotEquivalent, match="wrong result from linear"):
        opgraft.rewrite(program, tmp_path / "fast.pt2", policy="always", verify=True)
    assert not list(tmp_path.iterdir())


def test_a_file_that_cannot_be_loaded_gives_torchs_real_cause_in_one_line(tmp_path, capfd):
    outputs = collections.namedtuple("Outputs", "y")
    pytree._register_namedtuple(outputs, serialized_type_name="elsewhere.Outputs")
    program = export(Model(lambda x: outputs(x.sin())), (torch.ones(2),))
    torch.export.save(program, tmp_path / "own.pt2")
    pytree._deregister_pytree_node(outputs)
    result = invoke("explain", tmp_path / "own.pt2")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "elsewhere.Outputs" in result.stderr and "Traceback" not in capfd.readouterr().err


def test_bad_input(tmp_path):
    (tmp_path / "text.pt2").write_text("no archive")
    with pytest.raises(ValueError, match=r"cannot load .*text\.pt2"):
        opgraft.rewrite(tmp_path / "text.pt2", tmp_path / "out.pt2")
    with pytest.raises(TypeError, match=r"torch\.export program, not Linear"):
        opgraft.rewrite(layer())
    with pytest.raises(ValueError, match="needs a destination"):
        opgraft.rewrite("model.onnx")
    program = export(layer(), (torch.ones(1, 64, dtype=torch.bfloat16),))
    with pytest.raises(ValueError, match="standard_ops is for ONNX files"):
        opgraft.rewrite(program, standard_ops=True)


def test_verify_checks_the_branch_that_the_example_does_not_take(monkeypatch):
    def branched(x, w):
        return torch.cond(x.sum() > 0, lambda: x.sin(), lambda: x @ w, ())

    program = export(Model(branched, w=torch.randn(32, 32)), (torch.rand(4, 32),))
    opgraft.rewrite(program, policy="always", verify=True)
    assert opgraft.reports()[-1].notes[-1].startswith("Verified")
    right = launch.run
    monkeypatch.setattr(launch, "run", lambda *call: [2 * t for t in right(*call)])
    with pytest.raises(NotEquivalent, match="wrong result from linear"):
        opgraft.rewrite(program, policy="always", verify=True)


def test_an_example_of_nans_verifies_nothing(tmp_path):
    program = export(torch.nn.Linear(32, 32), (torch.full((4, 32), torch.nan),))
    with pytest.raises(CannotJudge, match="no finite element"):
        opgraft.rewrite(program, tmp_path / "fast.pt2", policy="always", verify=True)
    assert not [*tmp_path.iterdir()]


def test_torchs_rms_norm_and_a_where_with_a_number_merge():
    def block(x, weight):
        return torch.where((y := F.linear(F.rms_norm(x, [32], weight[0]), weight)) < 0, 0.0, y)

    program = export(Model(block, weight=torch.randn(8, 32)), (torch.randn(4, 32),))
    report = assert_equivalent(program, expect={"rms_norm": 1, "linear": 1})
    assert {site.launch for site in report.sites} == {"rms_norm + linear, with relu"}
