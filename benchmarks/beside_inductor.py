"""Times one function under Inductor and under opgraft, and holds both to a float64 run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from timing import kernel_timer, median_seconds, relative_error
from torch.utils._pytree import tree_leaves

import opgraft

HEADER = f"{'':34} {'Inductor':>11} {'opgraft':>11} {'GB/s':>6} {'speed-up':>8} {'errors':>17}"


def compare(
    label: str,
    pattern: str,
    function: Callable[..., Any],
    calls: Sequence[Sequence[torch.Tensor]],
    exact: torch.Tensor,
) -> float:
    """Each of `calls` is one call's arguments. `exact` is the first result of the first."""
    torch.compiler.reset()
    contenders = {
        "Inductor": torch.compile(function, dynamic=False),
        "opgraft": torch.compile(
            function, backend="opgraft", options={"policy": "always", "strict": True}, dynamic=False
        ),
    }
    results = {name: tree_leaves(run(*calls[0])) for name, run in contenders.items()}
    assert opgraft.reports()[-1].fused[pattern], opgraft.reports()[-1]
    errors = [f"{relative_error(outputs[0], exact):8.1e}" for outputs in results.values()]

    device = exact.device.type
    timers = {
        name: kernel_timer(lambda run=run: [run(*arguments) for arguments in calls], device)
        for name, run in contenders.items()
    }
    theirs, ours = (total / len(calls) for total in median_seconds(timers, rounds=15).values())
    moved = sum(tensor.nbytes for tensor in (*calls[0], *results["opgraft"]))
    print(
        f"{label:34} {theirs * 1e6:8.1f} us {ours * 1e6:8.1f} us {moved / ours / 1e9:6.0f} "
        f"{theirs / ours:7.2f}x {' '.join(errors)}",
        flush=True,
    )
    return theirs / ours
