"""Benchmarks a module or a function: eagerly, under Inductor, and under our backend."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from opgraft.bench import contests
from opgraft.bench.contests import AGREE, OURS, Contender, Contest, Progress
from opgraft.bench.torch_profiles import spans_of
from opgraft.common.messages import counted
from opgraft.hosts.fx import internals
from opgraft.integrations.torch_compile import backend, equivalence, graphs
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.report.benchmark import Benchmark
from opgraft.report.text import kinds_of
from opgraft.targets.detect import resolve_target
from opgraft.targets.detect_cpu import cpu_name
from opgraft.verify.torch.outputs import check_outputs
from opgraft.verify.torch.runs import ModelUnderTest
from opgraft.verify.verdict import CannotJudge, NotEquivalent

_GPU_READS = 10
_UNCHANGED = "With no graft, there is nothing to check."


def benchmark(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    new_tokens: int,
    budget: float,
    progress: Progress,
) -> Benchmark:
    model = internals.uncompiled(model)
    if internals.has_compiled_parts(model):
        raise ValueError("benchmark compiles the model itself: give it one that is not compiled")
    graphs.refuse_bad_call(model, inputs)
    device = _device_of(model, [inputs, kwargs])
    if device.type != "cuda" and options.mode == "reduce-overhead":
        options = dataclasses.replace(options, mode=None)
    # Raised from inside Dynamo, an error would lose its type.
    graphs.inductor_settings(options)
    graphs.require_runner(resolve_target(options.target, [device]), emulate=False)
    wait = partial(torch.get_device_module(device).synchronize, device)
    mode = f', mode="{options.mode}"' if options.mode else ""
    adoption = f'Run torch.compile(model, backend="opgraft"{mode}) without gradients.'

    drawing = torch.random.fork_rng([device] * (device.type == "cuda"))
    with drawing, graphs.compiling_for_now(), contextlib.ExitStack() as stack:
        built = []
        if new_tokens and _can_generate(model):
            from opgraft.bench import generation

            given = model, inputs, kwargs, options, new_tokens, progress
            if made := generation.contest(*given):
                built, model, adoption = [made[0]], made[1], generation.adoption_for(model)
            kwargs = generation.with_decoder_ids(model, inputs, kwargs)
        built.append(
            stack.enter_context(_contest(model, inputs, kwargs, options, device, progress))
        )
        progress("timing")
        measured = [contests.timed(contest, budget / len(built), wait) for contest in built]
        name, bandwidth = _described(device, wait)
        progress("profiling")
        *generate, call = map(contests.profiled, built, measured)
    return Benchmark(
        name, bandwidth, call, next(iter(generate), None), contests.adopted(adoption, options)
    )


def _device_of(model: object, arguments: object) -> torch.device:
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    tensors = filter(torch.is_tensor, (*parameters, *internals.tree_leaves(arguments)))
    devices = {tensor.device for tensor in tensors} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        names = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"benchmark takes a model on the CPU or on one CUDA GPU, not on {names}")
    return next(iter(devices), torch.device("cpu"))


def _can_generate(model: object) -> bool:
    if not isinstance(model, torch.nn.Module) or "transformers" not in sys.modules:
        return False
    from transformers import GenerationMixin

    generates = any(isinstance(module, GenerationMixin) for module in model.modules())
    return generates and hasattr(model, "generate")


@contextlib.contextmanager
def _contest(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    device: torch.device,
    progress: Progress,
) -> Iterator[Contest]:
    subject, reports = ModelUnderTest(model, inputs, kwargs), list[Report]()
    runs = deque[Report]()

    def grafting(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
        compiled = backend.backend(graph, examples, options=options.given)
        reports.append(own := backend.reports()[-1])

        def run(*arguments: Any) -> Any:
            runs.append(own)  # One graph may serve many layers.
            return compiled(*arguments)

        return run

    ours = graphs.compiled(model, backend=grafting, dynamic=False)
    inductor = graphs.compiled(model, mode=options.mode, dynamic=False)
    original = subject.eagerly()
    with internals.inductor_config.patch(fallback_random=True):  # So that all draw alike.
        progress("compiling the model with opgraft")
        observed = subject.observe(ours)
        read = sum(graph.bytes_read for own in runs for graph in own.graphs)
        runs = deque(maxlen=0)
        if not reports:
            raise ValueError(graphs.NO_GRAPH)
        progress("compiling the model with torch alone")
        plain = subject.observe(inductor)
    report = merged(reports, reports[0].target, options.policy, [])
    progress("comparing the results")
    check = ""
    try:
        check = "" if check_outputs(subject, observed, original, [], lambda: plain) else AGREE
    except CannotJudge:
        pass
    except NotEquivalent:
        _by_sites(model, inputs, kwargs, options, report)  # It raises first, if a site is to blame.
        raise
    # The model magnifies its roundings, or a near tie fell inside a kernel.
    if not check and report.fused:
        progress("compiling the model again, to check each site")
        check = _by_sites(model, inputs, kwargs, options, report)

    def eagerly(inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return model(*inputs, **kwargs)

    with subject.repeating() as repeatable:

        def contender(name: str, invoke: Any) -> Contender:
            run = repeatable(invoke)
            return Contender(name, run, read, partial(spans_of, run, run, device, name == OURS))

        peers = [contender("torch eager", eagerly), contender("torch.compile", inductor)]
        work = f"One call ({kinds})" if (kinds := kinds_of(report.graphs)) else "One call"
        yield Contest(work, contender(OURS, ours), peers, report, check or _UNCHANGED)


def _by_sites(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    timed: Report,
) -> str:
    checked = dataclasses.replace(options, verify=True)
    with contextlib.suppress(CannotJudge):
        report, _, unchecked = equivalence.check(model, inputs, kwargs, checked, False, bool)
        if report.fused == timed.fused and not unchecked:
            return "Each grafted site agrees."
    return "The check cannot judge the results: see opgraft.testing.assert_equivalent."


def _described(device: torch.device, wait: contests.Work) -> tuple[str, float]:
    """Its name, and the rate at which it reads."""
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"{cpu_name()}, {counted(threads, 'thread')}", contests.cpu_bandwidth_gb_s(threads)
    numbers = torch.rand(contests.READ_BYTES // 4, device=device)
    rate = contests.bandwidth_gb_s(numbers.sum, numbers.nbytes, wait, _GPU_READS)
    return torch.cuda.get_device_name(device), rate
