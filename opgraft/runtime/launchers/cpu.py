"""Runs a C++ kernel on torch tensors, driven by torch's own thread pool."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch

from opgraft.hosts.fx.internals import parallel_for_address
from opgraft.kernels.cpu.instance import ERRORS
from opgraft.runtime.cpp_build import build_library
from opgraft.runtime.launchers import Call, Launcher
from opgraft.targets.detect_cpu import cpu_features


def launcher(call: Call) -> Launcher:
    program, name = call.instance().program(list(call.views)), call.kernel.name
    run = _load(program.source("run"), len(call.views))
    launch = program.launch(parallel_for_address())
    data_ptr = torch.Tensor.data_ptr

    def launched(tensors: Sequence[torch.Tensor]) -> None:
        if status := run(launch, *map(data_ptr, tensors)):
            raise RuntimeError(f"the {name} kernel failed: {ERRORS[status]}")

    return launched


@functools.cache
def _load(source: str, pointers: int) -> Callable[..., int]:
    # The running CPU decides the instructions, not the target, so any CPU schedule runs anywhere.
    run = ctypes.CDLL(str(build_library(source, cpu_features()))).run
    run.argtypes = [ctypes.c_char_p, *[ctypes.c_void_p] * pointers]
    return run
