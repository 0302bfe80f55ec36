"""Runs a C++ kernel on torch tensors, driven by torch's own thread pool."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Sequence

import torch

from opgraft.common.rounding import ceil_div
from opgraft.declarations.problem import Sizes
from opgraft.hosts.fx import internals
from opgraft.kernels.cpu.instance import ERRORS, Program
from opgraft.runtime.cpp_build import build_library
from opgraft.runtime.launchers import Call
from opgraft.targets.detect_cpu import cpu_features

_ON_ARRAY = """
extern "C" __attribute__((visibility("default"))) int run(const void* launch, void* const* data) {{
  return kernel(launch, {});
}}
"""


class Kernel:
    """Built and loaded for one call's layouts. A replay reads its members."""

    def __init__(self, call: Call) -> None:
        names, attrs = list(call.views), call.op.attrs
        self.name, self.program = call.kernel.name, call.instance().program(names)
        self._run = load(source_for(self.program, len(names))).run
        self.entry = ctypes.cast(self._run, ctypes.c_void_p).value
        self.streams = [*map(names.index, call.kernel.streams(attrs))]
        self.tasks = 0
        if self.streams:
            sizes = Sizes.of(attrs, call.views, 1)
            self.tasks = ceil_div(call.kernel.grid(sizes)[0], call.kernel.tiles_per_task)
        self._launch = self.program.launch(internals.parallel_for_address())
        self._pack = struct.Struct(f"{len(names)}P").pack

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        if status := self._run(self._launch, self._pack(*map(torch.Tensor.data_ptr, tensors))):
            raise failure(self.name, status)


launcher = Kernel


def source_for(program: Program, pointers: int) -> str:
    """Its function `run` takes them in one array, so a replay calls all kernels alike."""
    data = ", ".join(f"data[{slot}]" for slot in range(pointers))
    return program.source("kernel", "hidden") + _ON_ARRAY.format(data)


def failure(kernel: str, status: int) -> RuntimeError:
    return RuntimeError(f"the {kernel} kernel failed: {ERRORS[status]}")


@functools.cache
def load(source: str) -> ctypes.CDLL:
    _survive_forks()
    # The running CPU decides the instructions, not the target, so any CPU schedule runs anywhere.
    return ctypes.CDLL(str(build_library(source, cpu_features())))


@functools.cache
def _survive_forks() -> None:
    """GNU OpenMP's threads do not live on in a child, which would wait for them without end."""
    os.register_at_fork(before=internals.release_threads)
