"""Runs Triton kernels on torch tensors, on the current stream of their device."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import msgspec
import torch

from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.kernels.triton.instance import Instance, resolve
from opgraft.targets.detect import has_dependent_launch

Launcher = Callable[[Sequence[torch.Tensor]], object]

_POINTER_ALIGNMENT = 16
"""Triton compiles another kernel for a pointer that is not a multiple of this."""


def launcher(instance: Instance, dtypes: Mapping[str, str], device: torch.device) -> Launcher:
    """`dtypes` are those of the tensors that the launcher will be given, by name."""
    if not instance.then:
        return _one_kernel(instance, dtypes, device)
    dtypes = {**dtypes, "scratch": "fp32"}
    kernels = [_one_kernel(part, dtypes, device) for part in instance.launches]

    def call(tensors: Sequence[torch.Tensor]) -> None:
        tensors = [*tensors, torch.empty(instance.scratch, dtype=torch.float32, device=device)]
        for kernel in kernels:
            kernel(tensors)

    return call


def _one_kernel(instance: Instance, dtypes: Mapping[str, str], device: torch.device) -> Launcher:
    if device.type != "cuda" or not has_dependent_launch(torch.cuda.get_device_properties(device)):
        instance = portable(instance)
    names, grid = list(dtypes), (instance.grid, 1, 1)

    def through_jit(tensors: Sequence[torch.Tensor]) -> Any:
        arguments = instance.bind(dict(zip(names, tensors, strict=True)))
        with torch.accelerator.device_index(device.index):
            return instance.kernel[grid](*arguments, **instance.options)

    if device.type != "cuda":
        return through_jit

    # The JIT takes longer to find a kernel than a small one takes to run. Sizes and strides are
    # fixed here, so we compile the kernel for aligned pointers now, and launch that directly.
    aligned = {n: torch.empty(1, dtype=TORCH_DTYPES[t], device=device) for n, t in dtypes.items()}
    with torch.cuda.device(device):
        built = instance.kernel.warmup(*instance.bind(aligned), grid=grid, **instance.options)
        compiled = built[grid]
    template = instance.bind({})
    parameters = enumerate(instance.kernel.arg_names)
    slots = [
        (slot, instance.pointers[name]) for slot, name in parameters if name in instance.pointers
    ]
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    index, data_ptr = device.index, torch.Tensor.data_ptr

    def call(tensors: Sequence[torch.Tensor]) -> None:
        addresses = dict(zip(names, map(data_ptr, tensors), strict=False))
        if (
            reduce(operator.or_, addresses.values()) % _POINTER_ALIGNMENT
            or current_device() != index
        ):
            through_jit(tensors)
        else:
            arguments = template.copy()
            for slot, pointers in slots:
                arguments[slot] = resolve(pointers, addresses)
            compiled(*arguments, stream=current_stream(index))

    return call


def portable(instance: Instance) -> Instance:
    """Without dependent launch or a register cap, for the interpreter or another GPU."""
    params = {**instance.variant.params, "dependent_launch": 0}
    params.pop("most_registers", None)
    variant = msgspec.structs.replace(instance.variant, params=params)
    return dataclasses.replace(instance, variant=variant)
