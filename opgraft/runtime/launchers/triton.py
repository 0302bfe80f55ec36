"""Runs Triton kernels on torch tensors, on the current stream of their device."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.kernels.triton.instance import Instance, pointer_type, resolve
from opgraft.runtime.launchers import Call, Launcher, triton_process
from opgraft.runtime.specs import compact_copy
from opgraft.targets.detect import has_dependent_launch

_POINTER_ALIGNMENT = 16
"""Triton compiles another kernel for a pointer that is not a multiple of this."""


def launcher(call: Call) -> Launcher:
    if call.needs_interpreter_process:
        return partial(_in_interpreter_process, call)
    device, instances = call.device, call.instance()
    dtypes = {name: pointer_type(view.dtype) for name, view in call.views.items()}
    if call.immutable_weights:  # It is the same compiled kernel.
        arguments = {**instances[0].arguments, "immutable": 1}
        instances[0] = dataclasses.replace(instances[0], arguments=arguments)
    if len(instances) == 1:
        return _one_kernel(instances[0], dtypes, device)
    scratch = instances[0].scratch
    kernels = [_one_kernel(part, {**dtypes, "scratch": "fp32"}, device) for part in instances]

    def launched(tensors: Sequence[torch.Tensor]) -> None:
        tensors = [*tensors, torch.empty(scratch, dtype=torch.float32, device=device)]
        for kernel in kernels:
            kernel(tensors)

    return launched


def _in_interpreter_process(call: Call, tensors: Sequence[torch.Tensor]) -> None:
    op, count = call.op, len(call.op.operands)
    operands, run = [tensor.detach() for tensor in tensors[:count]], "opgraft.runtime.launch:run"
    places = [*tensors[count:], *tensors[count - len(op.updates) : count]]
    results = triton_process.call(True, run, op.pattern(), operands, call.spec)
    for place, result in zip(places, results, strict=True):
        place.copy_(result)


def _one_kernel(instance: Instance, dtypes: Mapping[str, str], device: torch.device) -> Launcher:
    if device.type != "cuda" or not has_dependent_launch(torch.cuda.get_device_properties(device)):
        instance = dataclasses.replace(instance, portable=True)
    names, grid = list(dtypes), instance.launch.grid

    def through_jit(tensors: Sequence[torch.Tensor]) -> Any:
        named = {n: t.view(TORCH_DTYPES[dtypes[n]]) for n, t in zip(names, tensors, strict=True)}
        for name in filter(named.__contains__, instance.aligned):
            if named[name].data_ptr() % _POINTER_ALIGNMENT:
                named[name] = compact_copy(named[name])
        arguments = instance.bind(named)
        with torch.accelerator.device_index(device.index):
            return instance.function[grid](*arguments, **instance.options)

    if device.type != "cuda":
        return through_jit

    # The JIT takes longer to find a kernel than a small one takes to run. Sizes and strides are
    # fixed here, so we compile the kernel for aligned pointers now, and launch that directly.
    aligned = {n: torch.empty(1, dtype=TORCH_DTYPES[t], device=device) for n, t in dtypes.items()}
    with torch.cuda.device(device):
        built = instance.function.warmup(*instance.bind(aligned), grid=grid, **instance.options)
        compiled = built[grid]
    template = instance.bind({})
    parameters = enumerate(instance.function.arg_names)
    slots = [
        (slot, instance.pointers[name]) for slot, name in parameters if name in instance.pointers
    ]
    current_device, current_stream = internals.cuda_get_device, internals.cuda_get_raw_stream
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
