"""Puts one torch function through `assert_equivalent`, as an FX graph or as its ONNX export.

The quick hosts leave out what takes a compiler: Inductor's own code, and onnxruntime's library.
"""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from devices import HAS_GPU, device_of
from exports import export
from functorch.compile import make_boxed_func
from torch._inductor.fx_passes.post_grad import view_to_reshape

import opgraft
from opgraft.integrations.torch_compile.whole_matmuls import trace_for

QUICK = ["fx", "onnx bodies"]
FULL = ["inductor", "onnx", *["inductor h100"] * HAS_GPU]
HOSTS = [*QUICK, *(pytest.param(host, marks=pytest.mark.exhaustive) for host in FULL)]
WITH_KERNELS = ["fx", "fx h100", "onnx"]
on_each_host = pytest.mark.parametrize("host", HOSTS)


class Model(torch.nn.Module):
    """`function(*inputs, **weights)`"""

    def __init__(self, function, **weights):
        super().__init__()
        self.function, self.names = function, list(weights)
        for name, tensor in weights.items():
            self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs, **{name: getattr(self, name) for name in self.names})


def without_codegen():
    def compile_fx(graph, inputs, config_patches, **_):
        def run_our_pass(graph, inputs, **_):
            view_to_reshape(graph)
            config_patches["post_grad_custom_pre_pass"](graph.graph)
            graph.recompile()
            return make_boxed_func(graph)

        return trace_for(run_our_pass, graph, inputs)

    return mock.patch("opgraft.integrations.torch_compile.backend.compile_fx", compile_fx)


def without_library():
    return mock.patch("opgraft.verify.onnx.files.library_for", return_value=None)


def judged(host, model, *inputs, expect, dynamic=False, exporter=None, **options):
    """Returns the report, in which nothing but `expect` is grafted. None allows any counts."""
    counts = mock.patch("opgraft.testing.Expectation.check") if expect is None else None
    options["expect"] = {"linear": 0, **(expect or {})}
    with contextlib.ExitStack() as stack:
        stack.enter_context(counts or contextlib.nullcontext())
        if host.startswith("onnx"):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            exporter = {"dynamo": False, "opset": 17, "dynamic": dynamic, **(exporter or {})}
            model = export(model, [t.clone() for t in inputs], folder / "model.onnx", **exporter)
            stack.enter_context(without_library() if host in QUICK else contextlib.nullcontext())
        else:
            target = options["target"] = "h100" if host.endswith("h100") else "host"
            model, options["dynamic"] = model.to(device_of(target)), dynamic
            inputs = [tensor.to(device_of(target)) for tensor in inputs]
            stack.enter_context(without_codegen() if "fx" in host else contextlib.nullcontext())
        report = opgraft.testing.assert_equivalent(model, *inputs, **options)
    assert expect is None or report.fused == expect, str(report)
    return report


def assert_left(host, model, *inputs, pattern, because, beside=None, **options):
    """`beside` is what is grafted all the same."""
    report = judged(host, model, *inputs, expect=beside or {}, **options)
    reasons = [site.reason for site in report.sites if site.pattern == pattern and not site.fused]
    assert any(because in reason for reason in reasons), str(report)
