"""Compiles a Triton kernel for a device that need not be here.

It replaces Triton's driver, so it runs only in a process of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from opgraft.aot.kernels import Call, Code
from opgraft.declarations.views import Matrix, Strided
from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.ir.types import element_bytes
from opgraft.kernels.triton.instance import pointer_type
from opgraft.targets.schema import GpuTarget

_ANY_DEVICE = GPUTarget("cuda", 80, 32)
"""Triton's own IR comes before all that is particular to a device."""
_SUFFIXES = {"cuda": ("ptx", "cubin"), "hip": ("amdgcn", "hsaco")}
_TRITONS_OWN = [{"type": "*i8", "value": 0}] * 2
"""It ends each kernel's arguments with two pointers to scratch memory, which ours do not use."""


@dataclass(frozen=True)
class _StubDriver:
    """As much of a driver as Triton needs to specialise and compile a kernel."""

    device: GPUTarget

    def get_current_device(self) -> GPUTarget:
        return self.device

    get_current_target = get_current_device

    def get_current_stream(self, device: object) -> int:
        return 0


@dataclass(frozen=True)
class _Pointer:
    """Aligned to 16 bytes. On AMD, a range under 2 GiB gets 32-bit offsets."""

    name: str
    dtype: Any
    span_bytes: int

    def data_ptr(self) -> int:
        return 0

    def ptr_range(self) -> int:
        return self.span_bytes


def compiled(name: str, call: Call, target: GpuTarget) -> Code:
    device, instances = _device_of(target), call.instance("triton")
    triton.runtime.driver.set_active(_StubDriver(device or _ANY_DEVICE))
    views = {**call.views, "scratch": Matrix.contiguous("fp32", [scratch := instances[0].scratch])}
    pointers = {tensor: _pointer(tensor, view) for tensor, view in views.items()}
    is_hopper_on = device and device.backend == "cuda" and device.arch >= 90
    files, launches = {}, list[dict[str, Any]]()
    for instance in instances:
        part = replace(instance, portable=not is_hopper_on)
        kernel, arguments = _built(part, pointers)
        stem = f"{name}_{len(launches)}" if launches else name
        suffixes = _SUFFIXES[device.backend] if device else ("ttir",)
        for suffix in suffixes:
            code = kernel.asm[suffix]
            files[f"{stem}.{suffix}"] = code.encode() if isinstance(code, str) else code
        launch = {
            "file": f"{stem}.{suffixes[-1]}",
            "entry": kernel.metadata.name,
            "workgroup": (part.launch.kernel.threads(target), 1, 1),
            "grid": part.launch.grid,
            "scratch_bytes": scratch * element_bytes("fp32"),
            "arguments": arguments,
            "options": part.options,
        }
        if device:
            launch |= {
                "shared_bytes": kernel.metadata.shared,
                "arguments": arguments + _TRITONS_OWN,
            }
            if (needed := kernel.metadata.shared) > (limit := target.limits.shared_bytes):
                raise ValueError(
                    f"compiled, the {call.pattern} of {call.problem} needs {needed} bytes of "
                    f"shared memory, and {target.name} has {limit}"
                )
        launches.append(launch)
    return files, launches


def _device_of(target: GpuTarget) -> GPUTarget | None:
    architecture, lanes = target.limits.architecture, target.limits.lanes
    if not architecture:
        return None
    if architecture.startswith("gfx"):
        return GPUTarget("hip", architecture, lanes)
    return GPUTarget("cuda", int(architecture.removeprefix("sm_")), lanes)


def _pointer(name: str, view: Matrix | Strided) -> _Pointer:
    sizes, strides = (view[1:3], view[3:]) if isinstance(view, Matrix) else view[1:]
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return _Pointer(name, TORCH_DTYPES[pointer_type(view.dtype)], span * element_bytes(view.dtype))


def _built(instance: Any, pointers: Mapping[str, _Pointer]) -> tuple[Any, list[dict[str, Any]]]:
    given = instance.bind(pointers)
    kernel = instance.function.warmup(*given, grid=instance.launch.grid, **instance.options)
    return kernel, list(_passed(tuple(kernel.src.signature.values()), given))


def _passed(types: Any, values: Any) -> Iterator[dict[str, Any]]:
    """The arguments that Triton has not made constants, with its tuples flattened."""
    if isinstance(types, tuple):
        for part in zip(types, values, strict=True):
            yield from _passed(*part)
    elif isinstance(values, _Pointer):
        yield {"type": types, "tensor": values.name}
    elif types != "constexpr":
        yield {"type": types, "value": values}
