"""Runs a function with opgraft's kernels grafted in, and judges it against the original."""

import copy
from functools import partial

import torch
from functorch.compile import make_boxed_func
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.utils._pytree import tree_leaves, tree_map_only

import opgraft
import opgraft.runtime.torch_ops
from opgraft.hosts.fx.host import FxHost
from opgraft.integrations.torch_compile.graphs import target_for
from opgraft.integrations.torch_compile.whole_matmuls import trace_for
from opgraft.pipeline import driver
from opgraft.pipeline.options import Options
from opgraft.runtime.launch import device_type_for


def run_compiled(function, *inputs, dynamic=False, **options):
    """Through the real backend. Returns the result and the report."""
    options = {"policy": "always", "strict": True, **options}
    compiled = torch.compile(
        function, backend="opgraft", options=options, fullgraph=True, dynamic=dynamic
    )
    return compiled(*inputs), opgraft.reports()[-1]


def run_grafted(function, *inputs, dynamic=False, **options):
    """The same, but the rest of the graph runs eagerly, which takes no time to compile."""
    chosen, reports = Options.parse({"policy": "always", **options}), []

    def graft(graph, inputs, **_):
        target = target_for(chosen, inputs)
        view_to_reshape(graph)
        host = FxHost(graph.graph, device_type=device_type_for(target.kernels), cuda_graphs=False)
        reports.append(driver.run(host, target, chosen))
        calls = [node for node in graph.graph.nodes if "opgraft" in str(node.target)]
        assert len(calls) == reports[-1].launches
        graph.recompile()
        return make_boxed_func(graph)

    backend = partial(trace_for, graft)
    result = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*inputs)
    (report,) = reports
    return result, report


def assert_as_accurate_as_eager(result, function, *inputs, exact_dtype=torch.float64):
    """No further from a run in `exact_dtype` than twice eager is, or than a few fp32 units."""

    def widened(tensor):
        return tensor.to(exact_dtype, copy=True) if tensor.is_floating_point() else tensor

    is_module = isinstance(function, torch.nn.Module)
    wide = copy.deepcopy(function).to(exact_dtype) if is_module else function
    exact = wide(*tree_map_only(torch.Tensor, widened, inputs))
    eager = function(*copy.deepcopy(inputs))
    for ours, theirs, truth in zip(*map(tree_leaves, (result, eager, exact)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        truth = truth.double()
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + 2**-21 * truth.norm()
