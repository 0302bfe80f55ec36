"""Times contenders side by side, in turns, so that a noisy moment hits them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import archspec.cpu
import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DEFAULT_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPU_CYCLES_A_SECOND = 2e9

Work = Callable[[], object]


def describe_machine(device: str) -> str:
    cpu = f"{archspec.cpu.host().name} CPU, {torch.get_num_threads()} threads"
    return f"{torch.cuda.get_device_name() if device == 'cuda' else cpu}, torch {torch.__version__}"


def seconds(work: Work, device: str) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def medians(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The first round warms up, and is not counted."""
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(one_round[name] for one_round in times) for name in timers}


def device_seconds(work: Work, device: str) -> float:
    """Leaves out the host's time on a GPU, which spins until all of `work` has been queued."""
    whole = seconds(work, device)
    if device == "cpu":
        return whole
    torch.cuda._sleep(int((whole + 1e-3) * GPU_CYCLES_A_SECOND))
    return seconds_between_events(work)


def seconds_between_events(work: Work) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return ((result.double() - exact).norm() / exact.double().norm()).item()
