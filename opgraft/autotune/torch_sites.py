"""Finds the sites of a torch model, and times each alone on random operands of its layouts."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import msgspec
import torch
from torch.fx import GraphModule, Node

from opgraft.autotune.run import run
from opgraft.autotune.sites import Bench, Reference, Site, Timer, clock_timer
from opgraft.autotune.summary import TuningReport
from opgraft.hosts.fx.grafter import Graft
from opgraft.hosts.fx.host import FxHost, parts_of
from opgraft.hosts.fx.internals import (
    callable_of,
    compile_fx,
    compile_fx_inner,
    functorch_config,
    make_boxed_func,
)
from opgraft.hosts.fx.sizes import hints
from opgraft.hosts.fx.types import dtype_name
from opgraft.integrations.torch_compile import direct_calls, graphs
from opgraft.integrations.torch_compile.whole_matmuls import trace_for
from opgraft.ir.fused import scheduled_ops
from opgraft.ir.fused.linear import Layers
from opgraft.ir.schedule import Spec, Variant
from opgraft.lowering.planners import plan_by_rule
from opgraft.pipeline import driver
from opgraft.pipeline.lower import problem_of
from opgraft.pipeline.options import Options
from opgraft.runtime import launch, specs
from opgraft.runtime.specs import Tensors, compact_copy
from opgraft.targets.detect import is_here, resolve_target
from opgraft.targets.detect_cpu import cpu_name
from opgraft.targets.schema import Target
from opgraft.verify.compare import Array
from opgraft.verify.torch.float64 import EagerRun, Float64Run
from opgraft.verify.torch.subgraphs import SubgraphPair, extract_pairs, snapshot

_REAL_DEVICES = {"cpu": "cpu", "triton": "cuda"}
_GRAPH_BYTES, _LEAST_LAUNCHES, _MOST_LAUNCHES = 200_000_000, 8, 128
"""A CUDA graph reads about so much, within these counts, so that starting it does not show."""


def tune(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    dynamic: bool,
    output: str | os.PathLike[str],
    budget: float,
) -> TuningReport:
    settings, named = graphs.inductor_settings(options), resolve_target(options.target, [])
    graphs.refuse_bad_call(model, inputs)
    if refusal := graphs.setting_obstacle(settings):
        raise ValueError(refusal)
    if named.kernels not in _REAL_DEVICES:
        raise ValueError(f"the tuner times CPU and Triton kernels, and {named.name} has neither")

    @functools.cache
    def traced_graphs() -> list[tuple[GraphModule, Target]]:
        traced, devices = list[tuple[GraphModule, Target]](), set[str]()

        def keep(graph: GraphModule, examples: Sequence[Any], **_: Any) -> Any:
            traced.extend((part, graphs.target_for(options, examples)) for part in parts_of(graph))
            devices.update(t.device.type for t in examples if isinstance(t, torch.Tensor))
            return make_boxed_func(graph)

        graphs.call_once(model, inputs, kwargs, functools.partial(trace_for, keep), dynamic)
        needed = {_REAL_DEVICES[target.kernels] for _, target in traced}
        if devices and needed.isdisjoint(devices):
            where = f"runs on {needed.pop()}, and the model on {' and '.join(sorted(devices))}"
            raise ValueError(f"tuning needs the real device: the target {named.name} {where}")
        return traced

    def find_sites(chosen: Options) -> list[Site]:
        return [site for graph in traced_graphs() for site in _sites_of(*graph, chosen, settings)]

    with torch.no_grad():
        return run(find_sites, options, output, budget)


def _sites_of(
    traced: GraphModule, target: Target, options: Options, settings: dict[str, Any]
) -> Iterator[Site]:
    graph = copy.deepcopy(traced.graph)
    graph.owning_module = traced  # It holds the literals.
    before, cuda_graphs = snapshot(graph), settings.get("triton.cudagraphs", False)
    host = FxHost(graph, device_type=_REAL_DEVICES[target.kernels], cuda_graphs=cuda_graphs)
    module = driver.lowered(host, target, options, every_legal_op=True)
    problems = {op: problem_of(op, target, options, host) for op in scheduled_ops(module)}
    host.graft(module)
    for graft, pair in zip(host.grafts, extract_pairs(before, graph, host.grafts), strict=True):
        op, problem = graft.op, problems[graft.op]
        sizes = (size for operand in problem.operands.values() for size in operand.shape)
        if problem.tokens and all(sizes):
            plan = plan_by_rule(op.pattern(), problem, target)
            location = str(host.locate_op(op))
            bench = functools.partial(_bench_for, traced, graft, pair, settings)
            yield Site(op, problem, plan, problem.tokens, target, is_here(target), location, bench)


@contextlib.contextmanager
def _bench_for(
    traced: GraphModule, graft: Graft, pair: SubgraphPair, settings: dict[str, Any], copies: int
) -> Iterator[Bench]:
    device = graft.call.meta["val"][0].device
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    direct_calls.install()
    with on_device, torch.autocast(device.type, enabled=False):
        yield _Bench(traced, graft, pair, {**settings, "triton.cudagraphs": False}, copies)


class _Bench:
    def __init__(
        self,
        traced: GraphModule,
        graft: Graft,
        pair: SubgraphPair,
        settings: dict[str, Any],
        copies: int,
    ) -> None:
        self._graft, self._pair, self._settings = graft, pair, settings
        self._spec = str(graft.call.args[1])
        self._on_gpu = graft.call.meta["val"][0].is_cuda
        threads = f"{cpu_name()}, {torch.get_num_threads()} threads"
        self.device = torch.cuda.get_device_name() if self._on_gpu else threads
        self.builders = 1 if self._on_gpu else os.cpu_count() or 1

        nodes, random = [*pair.tensors, *pair.sizes], torch.Generator().manual_seed(0)
        is_layer = isinstance(graft.op, Layers)
        self._checked = [_random_operand(node, traced, random, is_layer) for node in nodes]
        runs = (kind(pair.original).arrays(self._checked) for kind in (EagerRun, Float64Run))
        self.references: Sequence[Reference] = list(map(Reference, *runs))
        # Other values, so that no buffer which timing has left holds the right answer.
        timed = [_random_operand(node, traced, random, is_layer) for node in nodes]
        self._inputs = [timed] + [
            [compact_copy(value) if torch.is_tensor(value) else value for value in timed]
            for _ in range(copies - 1)
        ]
        self._operands = [self._operands_from(inputs) for inputs in self._inputs]

    def build(self, variant: Variant) -> Callable[[Tensors], Tensors]:
        layouts = specs.layouts_of(self._operands[0])
        return launch.bind(self._graft.op.pattern(), self._spec_with(variant), layouts)

    def results(self, variant: Variant) -> Sequence[Array]:
        run = _Recording(self._module_with(variant), self._spec_with(variant))
        arrays = [array.copy() for array in run.arrays(self._checked)]
        for result in run.results:
            result.fill_(torch.nan)
        return arrays

    def timer(self, variant: Variant) -> Timer:
        return self._timer(self.build(variant), self._operands)

    def host_timer(self, variant: Variant | None) -> Timer:
        module = self._module_with(variant) if variant else copy.deepcopy(self._pair.original)
        return self._timer(_compiled(module, self._inputs[0], self._settings), self._inputs)

    def _timer(self, call: Callable[[list[Any]], object], copies: Sequence[list[Any]]) -> Timer:
        if self._on_gpu:
            launches = _GRAPH_BYTES // sum(operand.nbytes for operand in self._operands[0])
            launches = min(max(launches, _LEAST_LAUNCHES), _MOST_LAUNCHES)
            copies = [*copies] * max(launches // len(copies), 1)

        def work() -> None:
            for arguments in copies:
                call([*arguments])

        return (_graph_timer if self._on_gpu else clock_timer)(work, len(copies))

    def _spec_with(self, variant: Variant) -> str:
        spec = msgspec.json.decode(self._spec, type=Spec)
        schedule = msgspec.structs.replace(spec.schedule, variants=(variant,))
        return msgspec.json.encode(msgspec.structs.replace(spec, schedule=schedule)).decode()

    def _module_with(self, variant: Variant) -> GraphModule:
        graph = copy.deepcopy(self._pair.grafted.graph)
        *_, call = graph.find_nodes(op="call_function", target=self._graft.call.target)
        call.update_arg(1, self._spec_with(variant))
        return GraphModule(torch.nn.Module(), graph)

    def _operands_from(self, inputs: Sequence[Any]) -> Tensors:
        run = _Recording(self._pair.grafted, self._spec)
        run.run(*inputs)
        return run.operands


class _Recording(EagerRun):
    """Keeps what goes into and comes out of the call with this spec."""

    def __init__(self, module: GraphModule, spec: str) -> None:
        super().__init__(module)
        self._spec, self.operands, self.results = spec, Tensors(), Tensors()

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        results = target(*args, **kwargs)
        if any(isinstance(argument, str) and argument == self._spec for argument in args):
            self.operands, self.results = list(args[0]), results
        return results


def _random_operand(
    node: Node, traced: GraphModule, random: torch.Generator, is_weight: bool
) -> Any:
    """`is_weight` says that any integers are a part of a quantised one, and no positions."""
    like = node.meta["val"]
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(traced)
    if not isinstance(like, torch.Tensor):
        return hints([like])[0]
    shape, strides = hints(like.shape), hints(like.stride())
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    values = torch.zeros(span, dtype=like.dtype, device=like.device)
    seed = int(torch.randint(1 << 31, (), generator=random))
    own = torch.Generator(like.device).manual_seed(seed)
    if like.dtype == torch.bool:
        values.bernoulli_(generator=own)
    elif like.itemsize == 1:  # Codes. As fp8 or as an exponent, these bytes are moderate numbers.
        bounds = (16, 64) if dtype_name(like.dtype) in ("e4m3", "e5m2") else (112, 128)
        values.view(torch.uint8).random_(*bounds, generator=own)
    elif is_weight and not like.is_floating_point():
        values.random_(0, 2 if like.ndim == 1 else None, generator=own)  # A vector holds indices.
    elif not (like.is_floating_point() or like.is_complex()):
        torch.arange(span, out=values)  # Positions in a cache must differ.
    elif like.ndim > 1:
        values.normal_(0, 1 / 8, generator=own)  # Small values keep fp16 products finite.
    else:
        values.uniform_(0.5, 1.5, generator=own)  # A vector may be a variance or an epsilon.
    return values.as_strided(shape, strides)


def _compiled(
    module: GraphModule, inputs: Sequence[Any], settings: dict[str, Any]
) -> Callable[[list[Any]], object]:
    """Inductor's code without the wrappers, which run only once for a whole graph."""
    codes = []

    def keep(*arguments: Any, **named: Any) -> Any:
        codes.append(compile_fx_inner(*arguments, **named))
        return codes[-1]

    with functorch_config.patch(enable_autograd_cache=False):
        compile_fx(module, inputs, inner_compile=keep, config_patches=settings)
    return cast(Callable[[list[Any]], object], callable_of(codes[0]))


def _graph_timer(work: Callable[[], object], runs: int) -> Timer:
    """It replays a CUDA graph between two events, which leaves out the host's time."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def timer() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / runs

    return timer
