"""Shaders on this machine's Vulkan adapter: each planned workgroup beside two of 64 threads, and
what the copies of a whole call cost.

python benchmarks/vulkan.py --targets vulkan mali-g715 adreno-740
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from timing import DTYPES, describe_machine, medians, relative_error, seconds

from opgraft.declarations.kernel import kernel_for
from opgraft.ir.schedule import Schedule
from opgraft.lowering.planners import plan_by_rule
from opgraft.pipeline.lower import problem_of
from opgraft.pipeline.options import Options
from opgraft.pipeline.planning import LoneFacts, lone_op
from opgraft.runtime import specs
from opgraft.runtime.launchers import Call, wgsl
from opgraft.targets import adapter

SHAPES = ["64x128x378x504", "128x256x189x252", "256x64x56x56", "512x512x14x14"]
PLAIN = ((8, 8), (64, 1))
ROUNDS, ROUND_SECONDS = 7, 0.02


class Site:
    """One op, with random operands."""

    def __init__(self, pattern: str, dtype: str, **sizes: int) -> None:
        self.op = lone_op(pattern, {"dtype": dtype, **sizes})
        made = [torch.randn(t.shape) / 8 for t in (*self.op.operand_types, *self.op.result_types)]
        self.tensors = [tensor.to(DTYPES[dtype]) for tensor in made]
        self.views = specs.views_of(self.op, specs.layouts_of(self.tensors))

    def schedule(self, name: str) -> Schedule:
        target = adapter.named_or_adapter(name)
        problem = problem_of(self.op, target, Options(), LoneFacts(cuda_graphs=True))
        return plan_by_rule(self.op.pattern(), problem, target).schedule

    def call(self, schedule: Schedule) -> Call:
        kernel = kernel_for("wgsl", self.op.pattern(), schedule.variants[0])
        return Call(self.op, "", kernel, self.views, torch.device("cpu"))

    def whole_call(self, schedule: Schedule) -> Callable[[], object]:
        return functools.partial(wgsl.launcher(self.call(schedule)), self.tensors)

    def shader_timer(self, schedule: Schedule) -> Callable[[], float]:
        """The operands stay on the adapter, and the commands are recorded before the clock runs."""
        (dispatch,), queue = wgsl.dispatches_of(self.call(schedule)), adapter.device().queue
        pipeline = wgsl.pipeline_for(dispatch.shader)
        buffers = wgsl.uploaded(dispatch, dict(zip(self.views, self.tensors, strict=True)))

        def timer(repeats: int) -> float:
            recorded = wgsl.commands(pipeline, dispatch.shader, buffers, repeats)
            start = time.perf_counter()
            queue.submit([recorded])
            queue.read_buffer(buffers[1], 0, 16)
            return (time.perf_counter() - start) / repeats

        timer(1)
        return functools.partial(timer, min(max(int(ROUND_SECONDS / timer(4)), 1), 2000))


def convolution(shape: str, dtype: str) -> Site:
    names = ("in_channels", "out_channels", "height", "width")
    sizes = dict(zip(names, map(int, shape.split("x")), strict=True))
    return Site("pointwise_conv", dtype, **sizes)


def with_workgroup(schedule: Schedule, x: int, y: int) -> Schedule:
    (variant,) = schedule.variants
    params = variant.params | {"workgroup_x": x, "workgroup_y": y}
    return replace(schedule, variants=(replace(variant, params=params),))


def compare_workgroups(shapes: list[str], targets: list[str], dtype: str) -> None:
    print("shape | target | kernel | workgroup | µs | over 8 x 8 | over 64 x 1")
    gains: dict[str, list[list[float]]] = {target: [] for target in targets}
    for shape in shapes:
        site = convolution(shape, dtype)
        for target in targets:
            planned = site.schedule(target)
            schedules = [planned, *(with_workgroup(planned, *group) for group in PLAIN)]
            timers = {str(i): site.shader_timer(schedule) for i, schedule in enumerate(schedules)}
            ours, *plain = medians(timers, ROUNDS).values()
            gains[target].append([theirs / ours for theirs in plain])
            (variant,) = planned.variants
            group = f"{variant.params['workgroup_x']} x {variant.params['workgroup_y']}"
            cells = [f"{1e6 * ours:.1f}", *(f"{gain:.2f}x" for gain in gains[target][-1])]
            print(shape, target, variant.kernel, group, *cells, sep=" | ")
    for target, rows in gains.items():
        means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*rows, strict=True))
        print("geometric mean", target, *means, sep=" | ")


def compare_copies(dtype: str) -> None:
    print("\nop | shader, ms | whole call, ms | torch on the CPU in fp32, ms | error")
    sites = {
        F.linear: Site("linear", dtype, tokens=1, in_features=2048, out_features=2048),
        F.conv2d: convolution("256x64x56x56", dtype),
    }
    for function, site in sites.items():
        schedule, operands = site.schedule("vulkan"), [t.float() for t in site.tensors[:2]]
        on_cpu = functools.partial(function, *operands)
        timers = {
            "shader": site.shader_timer(schedule),
            "call": functools.partial(seconds, site.whole_call(schedule), "cpu"),
            "torch": functools.partial(seconds, on_cpu, "cpu"),
        }
        cells = (f"{1e3 * taken:.3f}" for taken in medians(timers, ROUNDS).values())
        error = relative_error(site.tensors[2], on_cpu())
        print(site.op.describe(), *cells, f"{error:.1e}", sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=["vulkan", "mali-g715", "adreno-740"])
    parser.add_argument("--dtype", choices=DTYPES, default="fp16")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="INxOUTxHEIGHTxWIDTH")
    arguments = parser.parse_args()
    print(f"{adapter.adapter_name()}, {describe_machine('cpu')}, {arguments.dtype}")
    compare_workgroups(arguments.shapes, arguments.targets, arguments.dtype)
    compare_copies(arguments.dtype)


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
