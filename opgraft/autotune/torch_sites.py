"""Finds the sites of a torch model for the tuner."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from opgraft.autotune.run import run
from opgraft.autotune.sites import Site
from opgraft.autotune.summary import TuningReport
from opgraft.autotune.torch_bench import bench_for
from opgraft.hosts.fx.host import FxHost, parts_of
from opgraft.hosts.fx.internals import make_boxed_func
from opgraft.integrations.torch_compile.graphs import (
    call_once,
    inductor_settings,
    refuse_meta,
    setting_in_the_way,
    target_for,
)
from opgraft.integrations.torch_compile.whole_matmuls import trace_for
from opgraft.ir.fused import scheduled_ops
from opgraft.lowering.planners import plan_by_rule
from opgraft.pipeline import driver
from opgraft.pipeline.lower import problem_of
from opgraft.pipeline.options import Options
from opgraft.targets.detect import is_here, resolve_target
from opgraft.targets.schema import Target
from opgraft.verify.torch.excerpts import excerpts, snapshot

_REAL_DEVICES = {"cpu": "cpu", "triton": "cuda"}


def tune(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    dynamic: bool,
    output: str | os.PathLike[str],
    budget: float,
) -> TuningReport:
    settings, named = inductor_settings(options), resolve_target(options.target, [])
    refuse_meta(model, inputs)
    if refusal := setting_in_the_way(settings):
        raise ValueError(refusal)
    if named.kernels not in _REAL_DEVICES:
        raise ValueError(f"the tuner times CPU and Triton kernels, and {named.name} has neither")

    @functools.cache
    def graphs() -> list[tuple[GraphModule, Target]]:
        traced, devices = list[tuple[GraphModule, Target]](), set[str]()

        def keep(graph: GraphModule, examples: Sequence[Any], **_: Any) -> Any:
            traced.extend((part, target_for(options, examples)) for part in parts_of(graph))
            devices.update(t.device.type for t in examples if isinstance(t, torch.Tensor))
            return make_boxed_func(graph)

        call_once(model, inputs, kwargs, functools.partial(trace_for, keep), dynamic)
        needed = {_REAL_DEVICES[target.kernels] for _, target in traced}
        if devices and needed.isdisjoint(devices):
            where = f"runs on {needed.pop()}, and the model on {' and '.join(sorted(devices))}"
            raise ValueError(f"tuning needs the real device: the target {named.name} {where}")
        return traced

    def find_sites(chosen: Options) -> list[Site]:
        return [site for graph in graphs() for site in _sites_of(*graph, chosen, settings)]

    with torch.no_grad():
        return run(find_sites, options, output, budget)


def _sites_of(
    traced: GraphModule, target: Target, options: Options, settings: dict[str, Any]
) -> Iterator[Site]:
    graph = copy.deepcopy(traced.graph)
    before, cuda_graphs = snapshot(graph), settings.get("triton.cudagraphs", False)
    host = FxHost(graph, device_type=_REAL_DEVICES[target.kernels], cuda_graphs=cuda_graphs)
    module = driver.lowered(host, target, options, every_legal_op=True)
    problems = {op: problem_of(op, target, options, host) for op in scheduled_ops(module)}
    host.graft(module)
    for graft, excerpt in zip(host.grafts, excerpts(before, graph, host.grafts), strict=True):
        op, problem = graft.op, problems[graft.op]
        sizes = (size for operand in problem.operands.values() for size in operand.shape)
        if problem.tokens and all(sizes):
            ruled = plan_by_rule(op.pattern(), problem, target)
            location = str(host.locate_op(op))
            bench = functools.partial(bench_for, traced, graft, excerpt, settings)
            yield Site(op, problem, ruled, problem.tokens, target, is_here(target), location, bench)
