"""Binds a run of C++ kernels once, and then runs it by one native call, in one parallel region."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opgraft.common.rounding import ceil_div
from opgraft.hosts.fx import internals
from opgraft.hosts.fx.internals import profiler, storage_address
from opgraft.runtime import launch
from opgraft.runtime.launchers import cpu
from opgraft.runtime.runs import Run, decode
from opgraft.runtime.specs import Layout, Tensors, layouts_of

Inputs = Sequence[Any]
"""A run's tensors and dynamic sizes."""
_ALIGNMENT, _MOST_BINDINGS = 64, 64
_CPU = torch.device("cpu")


class _Address(ctypes.Structure):
    _fields_ = (("base", c_int64), ("offset", c_int64))


class _Stream(ctypes.Structure):
    _fields_ = (("start", _Address), ("bytes", c_int64))


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("launch", c_char_p),
        ("addresses", POINTER(_Address)),
        ("streams", POINTER(_Stream)),
        *((name, c_int64) for name in ("address_count", "stream_count", "tasks")),
    )


@functools.cache
def library() -> ctypes.CDLL:
    loaded = cpu.load('#define OPGRAFT_LANES 4\n#include "replay.h"\n')
    loaded.replay.argtypes = [c_void_p, c_int64, c_char_p, c_void_p, c_int64]
    loaded.replay.restype = c_int64
    return loaded


class Replay:
    """A run, with a binding for each of the last layouts that it was given."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._bindings = functools.lru_cache(_MOST_BINDINGS)(functools.partial(_bind, run))

    def binding_for(self, inputs: Inputs) -> Callable[[Inputs], Tensors]:
        """It is for any inputs that have these layouts and sizes."""
        return self._bindings(*(layouts_of([x])[0] if isinstance(x, Tensor) else x for x in inputs))


def run(tensors: Tensors, sizes: list[int], spec: str) -> Tensors:
    inputs = [*tensors, *sizes]
    return Replay(decode(spec)).binding_for(inputs)(inputs)


def fake(tensors: Tensors, sizes: list[Any], spec: str) -> Tensors:
    return decode(spec).evaluate([*tensors, *sizes], launch.fake_in_place)


class _NotPlain(Exception):
    """A step takes more than a launch of its kernel, such as a copy of an operand."""


class _Launch(NamedTuple):
    pattern: str
    spec: str
    operands: Tensors
    kernel: cpu.Kernel
    tensors: Tensors
    """Its operands and then its results, on the meta device."""


def _bind(run: Run, *given: Layout | int) -> Callable[[Inputs], Tensors]:
    inputs = [_meta(x) if isinstance(x, tuple) else x for x in given]
    launches: list[_Launch] = []
    roots = {_root(tensor): tensor for tensor in inputs if isinstance(tensor, Tensor)}

    def record(pattern: str, operands: Tensors, spec: str) -> Tensors:
        layouts = [(*layout[:3], _CPU) for layout in layouts_of(operands)]
        bound = launch.launcher_for(pattern, layouts, spec)
        if not isinstance(bound, launch.Bound) or not isinstance(bound.launch, cpu.Kernel):
            raise _NotPlain
        if not all(_root(operand) in roots for operand in operands):
            raise _NotPlain
        results = [*map(_meta, layouts_of(bound.like))]
        roots.update((_root(result), result) for result in results)
        launches.append(_Launch(pattern, spec, operands, bound.launch, [*operands, *results]))
        return results

    try:
        results = run.evaluate(inputs, record)
        if not all(_root(result) in roots for result in results):
            raise _NotPlain
    except _NotPlain:
        return lambda inputs: run.evaluate(inputs, _separately)
    return _Binding(inputs, launches, [(roots[_root(t)], t) for t in results])


def _separately(pattern: str, operands: Tensors, spec: str) -> Tensors:
    with launch.recorded(pattern, operands, spec):
        return launch.run_in_place(pattern, operands, spec)


class _Binding:
    """It keeps no tensor and no state, so any number of threads may call it at once."""

    def __init__(
        self, inputs: Inputs, launches: Sequence[_Launch], results: Sequence[tuple[Tensor, Tensor]]
    ) -> None:
        """Each result comes after the tensor that it is a view of."""
        self._tensors = [index for index, x in enumerate(inputs) if isinstance(x, Tensor)]
        fresh = [whole for whole, _ in results]
        # The first base is the memory for all other results.
        bases = [*fresh, *map(inputs.__getitem__, self._tensors)]
        starts = {_root(tensor): (index, 0) for index, tensor in enumerate(bases, start=1)}
        offsets, size = _lay_out(launches, {*starts})
        starts |= {root: (0, offset) for root, offset in offsets.items()}

        def address(tensor: Tensor) -> _Address:
            base, offset = starts[_root(tensor)]
            return _Address(base, offset + int(tensor.storage_offset()) * tensor.itemsize)

        team = ctypes.cast(library().team_parallel_for, c_void_p).value or 0
        self._kernels = (_Kernel * len(launches))()
        for index, (*_, kernel, tensors) in enumerate(launches):
            streams = [_Stream(address(tensors[n]), tensors[n].nbytes) for n in kernel.streams]
            self._kernels[index] = _Kernel(
                kernel.entry,
                kernel.program.launch(team),
                (_Address * len(tensors))(*map(address, tensors)),
                (_Stream * len(streams))(*streams),
                len(tensors),
                len(streams),
                kernel.tasks,
            )
        self._launches = launches
        scratch = torch.empty(size, dtype=torch.uint8, device="meta")
        self._allocate = launch.allocator([scratch, *fresh], _CPU)
        self._views = [
            None if view is whole else (view.shape, view.stride(), view.storage_offset())
            for whole, view in results
        ]
        self._pack = struct.Struct(f"{1 + len(bases)}P").pack

    def __call__(self, inputs: Inputs) -> Tensors:
        fresh = self._allocate()
        tensors = (*fresh, *map(inputs.__getitem__, self._tensors))
        bases = self._pack(*map(Tensor.data_ptr, tensors))
        if not profiler._is_profiler_enabled:  # `internals` has checked that it exists.
            self._run(0, len(self._launches), bases)
        else:
            for index, one in enumerate(self._launches):
                with launch.recorded(one.pattern, one.operands, one.spec):
                    self._run(index, 1, bases)
        views = zip(fresh[1:], self._views, strict=True)
        return [whole.as_strided(*view) if view else whole for whole, view in views]

    def _run(self, first: int, count: int, bases: bytes) -> None:
        kernels = ctypes.addressof(self._kernels) + first * ctypes.sizeof(_Kernel)
        pool, threads = internals.parallel_for_address(), torch.get_num_threads()
        if outcome := library().replay(kernels, count, bases, pool, threads):
            index, status = divmod(outcome, 256)
            raise cpu.failure(self._launches[first + index].kernel.name, status)


def _lay_out(launches: Sequence[_Launch], placed: set[int]) -> tuple[dict[int, int], int]:
    """Where each result that stays inside the run lies in one block of memory, and its size."""
    last = {_root(t): index for index, one in enumerate(launches) for t in one.tensors}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []
    size = 0
    for index, one in enumerate(launches):
        live = [(start, end, until) for start, end, until in live if until >= index]
        for tensor in one.tensors:
            if (root := _root(tensor)) in placed or root in offsets:
                continue
            length, offset = ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT, 0
            for start, end, _ in sorted(live):
                if offset + length <= start:
                    break
                offset = end
            live.append((offset, offset + length, last[root]))
            offsets[root], size = offset, max(size, offset + length)
    return offsets, size


def _meta(layout: Layout) -> Tensor:
    shape, strides, dtype, _ = layout
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _root(tensor: Tensor) -> int:
    """The same for all views of one tensor."""
    return storage_address(tensor.untyped_storage())  # type: ignore[no-any-return]
