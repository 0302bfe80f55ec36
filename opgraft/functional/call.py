"""Checks a user's arguments, plans one op for their device, and runs it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from opgraft.hosts.fx.sizes import RealStrides, memory_order
from opgraft.hosts.fx.types import dtype_name
from opgraft.ir.activations import ACTIVATIONS
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.op import Attrs
from opgraft.ir.types import KERNEL_DTYPES, KernelDType, as_kernel_dtype, type_of
from opgraft.pipeline.lower import lower
from opgraft.pipeline.options import Options, require_known
from opgraft.runtime import launch, specs
from opgraft.targets.detect import GPUS, resolve_target


def dtype_of(name: str, tensor: object) -> KernelDType:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {type(tensor).__name__}")
    if (dtype := dtype_name(tensor.dtype)) not in KERNEL_DTYPES:
        raise TypeError(f"{name} is {dtype}, and the kernels take bf16, fp16 and fp32")
    return as_kernel_dtype(dtype)


def epsilon(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < float("inf"):
        raise ValueError(f"{name} must be a number that is not negative, not {value!r}")
    return float(value)


def activation_steps(activation: Any, dtype: KernelDType) -> tuple[Step, ...]:
    if activation is None:
        return ()
    require_known("activation", [activation], ACTIVATIONS)
    return (Step(activation, dtype),)


def optional(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _call(
    kind: type[FusedOp[Any]],
    attrs: Attrs,
    given: Mapping[str, Tensor],
    *,
    approximate: bool = True,
) -> list[Tensor]:
    """`given` are the operands in order, under the user's names."""
    first_name, first = next(iter(given.items()))
    codes = {name for name, types in kind.other_dtypes(attrs).items() if "uint8" in types}
    for (name, tensor), own in zip(given.items(), kind.operand_names(attrs), strict=True):
        if own not in codes:
            dtype_of(name, tensor)
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, and {first_name} on {first.device}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} needs a gradient: call this under torch.no_grad()")
    if first.device.type not in ("cpu", *GPUS):
        raise ValueError(f"{first_name} is on {first.device}: the kernels take cpu, cuda and xpu")
    operands = [tensor.resolve_neg() for tensor in given.values()]
    spec = _spec(kind, attrs, tuple(given), approximate, *specs.layouts_of(operands))
    return launch.run(kind.pattern(), operands, spec)


call = cast(Callable[..., list[Tensor]], torch.compiler.disable(_call))
"""Dynamo must not trace the planning."""


@functools.lru_cache(maxsize=4096)
def _spec(
    kind: type[FusedOp[Any]],
    attrs: Attrs,
    names: Sequence[str],
    approximate: bool,
    *layouts: specs.Layout,
) -> str:
    try:
        op = specs.checked_op(kind, attrs, layouts)
    except ValueError as error:
        theirs = dict(zip(kind.operand_names(attrs), names, strict=True))
        message = str(error).removeprefix(f"{kind.name}: ")
        raise ValueError(
            re.sub(r"\w+", lambda word: theirs.get(word[0], word[0]), message)
        ) from None
    tensors = [torch.empty_strided(shape, strides, device="meta") for shape, strides, *_ in layouts]
    facts = RealStrides(dict(zip(op.operands, tensors, strict=True)))
    options = Options.parse({"policy": "always", "approximate": approximate})
    lower(ModuleOp([op]), resolve_target("host", [layouts[0][3]]), options, facts)
    if not op.schedule:
        given = ", ".join(f"{n} {type_of(v).text}" for n, v in zip(names, op.operands, strict=True))
        raise ValueError(f"{kind.pattern()} cannot run on {given}: {op.site_remarks()[0].reason}")
    # As in torch, a result follows the memory order of its input.
    inputs = tensors[: len(op.results)] if op.strided else []
    return op.spec([memory_order(torch.empty_like(tensor)) for tensor in inputs])
