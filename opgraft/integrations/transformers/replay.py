"""The memory that steps run in, and on a GPU the CUDA graphs that are bound to it."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opgraft.common.garbage import uncollected
from opgraft.common.rounding import ceil_div
from opgraft.hosts.fx import internals
from opgraft.hosts.fx.recording import CannotRecord
from opgraft.integrations.torch_compile.recordings import Sizes
from opgraft.integrations.transformers.inputs import Buffer

CAPTURE = threading.Lock()
"""Held to capture a CUDA graph, and to draw from the generator whose state a capture swaps."""
_ALIGNMENT, _MOST_GRAPHS = 256, 32
_spoilt: list[torch.cuda.CUDAGraph] = []
"""torch's allocator of pinned memory still points to them."""


@dataclass
class _Captured:
    graph: torch.cuda.CUDAGraph
    result: Tensor
    addresses: list[int]

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result


class Workspace:
    """One call of `generate` has it at a time. All batch sizes and capacities share its memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)
        self._graphs: dict[object, _Captured] = {}
        self._stream: torch.cuda.Stream | None = None
        self._tensors: list[Tensor] = []
        self._key: object = None
        self._used = 0

    def tensors(self, buffers: Sequence[Buffer], sizes: Sizes) -> list[Tensor]:
        """They lie where they did for the same buffers before, unless the memory had to grow."""
        if (key := [*sizes.values(), *((b.shape, b.dtype) for b in buffers)]) != self._key:
            self._tensors, self._key = [], None  # They would keep the old memory alive.
            self._tensors, self._key = self._laid_out(buffers, sizes), key
        return self._tensors

    def _laid_out(self, buffers: Sequence[Buffer], sizes: Sizes) -> list[Tensor]:
        shapes = [[sizes[n] if isinstance(n, str) else n for n in b.shape] for b in buffers]
        lengths = [math.prod(s) * b.dtype.itemsize for s, b in zip(shapes, buffers, strict=True)]
        padded = (ceil_div(length, _ALIGNMENT) * _ALIGNMENT for length in lengths)
        *starts, self._used = itertools.accumulate(padded, initial=0)
        if self._used > len(self._memory):
            self._graphs.clear()
            self._memory = self._memory.new_empty(0)  # So that the two are never held together.
            self._memory = self._memory.new_empty(self._used)
        return [
            self._memory[start : start + length].view(buffer.dtype).view(shape)
            for buffer, shape, start, length in zip(buffers, shapes, starts, lengths, strict=True)
        ]

    def zero(self) -> None:
        """A NaN that an earlier call left would pass through any mask."""
        self._memory[: self._used].zero_()

    def captured(self, key: object, addresses: list[int]) -> _Captured | None:
        """A graph reads the weights at the addresses that they had."""
        known = self._graphs.get(key)
        return known if known and known.addresses == addresses else None

    def capture(self, key: object, addresses: list[int], run: Callable[[], Tensor]) -> _Captured:
        """It takes one real step first, which loads kernels and lets libraries allocate."""
        # A graph that the collector freed meanwhile would spoil the capture.
        with CAPTURE, uncollected(), torch.cuda.device(self.device):
            self._stream = stream = self._stream or torch.cuda.Stream()
            self._graphs.pop(key, None)
            if len(self._graphs) >= _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            # They never run together, so they share the memory for their intermediate results.
            pool = next((other.graph.pool() for other in self._graphs.values()), None)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                run()
                stream.synchronize()
                with _own_blas_workspace():
                    graph, result = _capture(run, pool or torch.cuda.graph_pool_handle())
        self._graphs[key] = _Captured(graph, result, addresses)
        return self._graphs[key]


@contextlib.contextmanager
def _own_blas_workspace() -> Iterator[None]:
    """cuBLAS then takes one from the graph's pool. Inductor may free torch's at any time."""
    internals.cuda_clear_blas_workspaces()
    try:
        yield
    finally:
        internals.cuda_clear_blas_workspaces()


def _capture(run: Callable[[], Tensor], pool: Any) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph, device = torch.cuda.CUDAGraph(), torch.cuda.current_device()
    # A capture claims the default generator's state, and other threads then cannot draw from it.
    generator = torch.cuda.default_generators[device]
    state = generator.graphsafe_get_state()
    try:
        generator.graphsafe_set_state(generator.clone_state())
        graph.capture_begin(pool, capture_error_mode="thread_local")
        generator.graphsafe_set_state(state)
        return graph, run()
    finally:
        generator.graphsafe_set_state(state)
        try:
            graph.capture_end()
        except RuntimeError as error:
            _spoilt.append(graph)
            with contextlib.suppress(RuntimeError):  # Or torch's allocator goes on capturing.
                internals.cuda_end_pool(device, pool)
            raise CannotRecord("the step waits for the GPU, which a CUDA graph cannot") from error
