"""Runs a Triton kernel on torch tensors, on the current stream of their device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch

from opgraft.kernels.triton.instance import Instance
from opgraft.runtime.detect import has_dependent_launch

_POINTER_ALIGNMENT = 16
"""Triton compiles another kernel for a pointer that is not a multiple of this."""


def launcher(
    instance: Instance, names: Sequence[str], device: torch.device
) -> Callable[[Sequence[torch.Tensor]], object]:
    """`names` are those of the tensors that the launcher will be given."""
    if device.type != "cuda" or not has_dependent_launch(torch.cuda.get_device_properties(device)):
        instance = _without_dependent_launch(instance)
    grid = (instance.grid, 1, 1)

    def through_jit(tensors: Sequence[torch.Tensor]) -> Any:
        arguments = instance.bind(dict(zip(names, tensors, strict=True)))
        with torch.cuda.device_of(tensors[0]):
            return instance.kernel[grid](*arguments, **instance.options)

    if device.type != "cuda":
        return through_jit

    # The JIT takes longer to find a kernel than a small one takes to run. Sizes and strides are
    # fixed here, so once it has found the kernel for aligned pointers we launch that directly.
    template = instance.bind({})
    slots = [instance.kernel.arg_names.index(name) for name in names]
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    index = device.index
    compiled = None

    def call(tensors: Sequence[torch.Tensor]) -> None:
        nonlocal compiled
        arguments, address_bits = template.copy(), 0
        for slot, tensor in zip(slots, tensors, strict=False):
            arguments[slot] = address = tensor.data_ptr()
            address_bits |= address
        if address_bits % _POINTER_ALIGNMENT or current_device() != index:
            through_jit(tensors)
        elif compiled is None:
            compiled = through_jit(tensors)[grid]
        else:
            compiled(*arguments, stream=current_stream(index))

    return call


def _without_dependent_launch(instance: Instance) -> Instance:
    """Lets a schedule run where that feature is missing: in the interpreter or on an older GPU."""
    params = {**instance.variant.params, "dependent_launch": 0}
    variant = msgspec.structs.replace(instance.variant, params=params)
    return dataclasses.replace(instance, variant=variant)
