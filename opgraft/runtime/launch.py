"""Runs a fused op on real tensors.

The first call with given sizes and strides checks them and binds a kernel; later ones only allocate
and launch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from opgraft.common.messages import warn_of_failure
from opgraft.declarations.kernel import kernel_for
from opgraft.hosts.fx import internals
from opgraft.hosts.fx.emitter import run_expansion
from opgraft.ir.fused import FUSED_OPS, FusedOp
from opgraft.ir.types import static_size
from opgraft.runtime.launchers import (
    Call,
    Launcher,
    cpu,
    custom,
    mlir,
    triton,
    triton_interprets,
    wgsl,
)
from opgraft.runtime.specs import (
    Layout,
    Tensors,
    allocate,
    checked_op,
    decode,
    layouts_of,
    prepared,
    view_of,
    views_of,
)
from opgraft.targets.detect import GPUS

_LAUNCHERS = {"cpu": cpu, "triton": triton, "wgsl": wgsl, "mlir": mlir, "custom": custom}
_range = functools.cache(functools.partial(internals.resolve, "RecordFunctionFast"))


def run(pattern: str, operands: Tensors, spec: str) -> Tensors:
    """It writes to no operand."""
    if not (count := len(_kind(pattern).updates)):
        return run_in_place(pattern, operands, spec)
    copies = _new_updates(pattern, spec, *layouts_of(operands))()
    for copy, operand in zip(copies, operands[-count:], strict=True):
        copy.copy_(operand)
    return run_in_place(pattern, [*operands[:-count], *copies], spec) + copies


@functools.lru_cache(maxsize=4096)
def _new_updates(pattern: str, spec_text: str, *layouts: Layout) -> Callable[[], Tensors]:
    op, spec, fresh = prepared(pattern, spec_text, layouts)
    results = op.result_shapes(op.attrs, [shape for shape, *_ in layouts])
    return allocator(allocate(results, spec, torch.device("meta"))[len(fresh) :], layouts[0][3])


def fake(pattern: str, operands: Tensors, spec: str) -> Tensors:
    kind = _kind(pattern)
    attrs, decoded = decode(kind, spec)
    results = kind.result_shapes(attrs, [operand.shape for operand in operands])
    return allocate(results, decoded, operands[0].device)


def fake_in_place(pattern: str, operands: Tensors, spec: str) -> Tensors:
    results = fake(pattern, operands, spec)
    return results[: len(results) - len(_kind(pattern).updates)]


def _kind(pattern: str) -> type[FusedOp[Any]]:
    if pattern not in FUSED_OPS:
        raise ValueError(f"the pattern {pattern} is not registered")
    return FUSED_OPS[pattern]


def forget() -> None:
    _bound.cache_clear()


def run_in_place(pattern: str, operands: Tensors, spec: str) -> Tensors:
    """The op's `updates` go into its operands, and are not returned."""
    return launcher_for(pattern, layouts_of(operands), spec)(operands)


def launcher_for(
    pattern: str, layouts: Sequence[Layout], spec: str, immutable: bool = False
) -> Callable[[Tensors], Tensors]:
    """Weights are `immutable` if no kernel that may still run writes them."""
    return _bound(pattern, spec, immutable, *layouts)


def recorded(pattern: str, operands: Tensors, spec: str) -> AbstractContextManager[None]:
    """A call's range in a profile."""
    call_id = _call_id(pattern, spec, *(operand.shape for operand in operands))
    return _range()(f"opgraft::{pattern}", (), {"call_id": call_id})  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4096)
def _call_id(pattern: str, spec: str, *shapes: torch.Size) -> str:
    kind = FUSED_OPS[pattern]
    return kind.call_id(decode(kind, spec)[0], shapes)


def device_type_for(kernels: str, present: Collection[str] = (), emulate: bool = False) -> str:
    """Where the tensors of a family of kernels must be, in a graph with these types of device."""
    if kernels != "triton" or triton_interprets():
        return "cpu"
    return next((gpu for gpu in GPUS if gpu in present), "cpu" if emulate else GPUS[0])


@functools.lru_cache(maxsize=4096)
def _bound(
    pattern: str, spec_text: str, immutable: bool, *layouts: Layout
) -> Callable[[Tensors], Tensors]:
    try:
        return bind(pattern, spec_text, layouts, immutable)
    except Exception as error:
        kind = FUSED_OPS[pattern]
        attrs, spec = decode(kind, spec_text)
        if not spec.fallback:
            raise
        op = checked_op(kind, attrs, layouts)
        warn_of_failure(error, f"a {pattern} runs as plain torch ops at this size")

    def expanded(operands: Tensors) -> Tensors:
        shapes = kind.result_shapes(attrs, [operand.shape for operand in operands])
        results = allocate(shapes, spec, operands[0].device)
        results = [*map(torch.Tensor.copy_, results, run_expansion(op, operands))]
        for index in range(len(kind.updates)):
            operands[-1 - index].copy_(results.pop())
        return results

    return expanded


@dataclass(frozen=True)
class Bound:
    """A call that only allocates and launches."""

    launch: Launcher
    like: Tensors
    """Its fresh results, on the meta device."""
    new_results: Callable[[], Tensors]

    def __call__(self, operands: Tensors) -> Tensors:
        results = self.new_results()
        self.launch(operands + results)
        return results


def bind(
    pattern: str, spec_text: str, layouts: Sequence[Layout], immutable: bool = False
) -> Callable[[Tensors], Tensors]:
    """Builds the kernel, unless it is cached. It runs as `run_in_place` does."""
    op, spec, like = prepared(pattern, spec_text, layouts)
    device, family = layouts[0][3], spec.schedule.kernels
    if device.type != device_type_for(family, [device.type], emulate=True):
        raise ValueError(f"{op.name}: {family} kernels cannot run on {device}")
    kernel = kernel_for(family, pattern, spec.schedule.variant_for(static_size(op.token_dims) or 0))
    new_results = allocator(like, device)
    if not any(result.numel() for result in like):
        return lambda operands: new_results()
    to_copy = [view_of(op, *own) is None for own in zip(op.named_operands, layouts, strict=True)]
    views = views_of(op, [*layouts, *layouts_of(like)])
    bound = Call(op, spec_text, kernel, views, device, immutable and not any(to_copy))
    call = Bound(_LAUNCHERS[kernel.launcher].launcher(bound), like, new_results)

    def copy_and_call(operands: Tensors) -> Tensors:
        return call(
            [t.contiguous() if copy else t for t, copy in zip(operands, to_copy, strict=True)]
        )

    return copy_and_call if any(to_copy) else call


def allocator(like: Tensors, device: torch.device) -> Callable[[], Tensors]:
    """On a CPU it takes Inductor's own shortcut, which takes a third of the time."""
    layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in like]
    if device.type != "cpu":
        return lambda: [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in layouts
        ]
    empty = internals.empty_strided_cpu
    return lambda: [empty(*layout) for layout in layouts]
