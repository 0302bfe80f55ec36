"""Runs WGSL shaders on CPU tensors. Each call copies its tensors to and from the adapter."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from opgraft.common.extras import Unavailable
from opgraft.declarations.views import Matrix
from opgraft.ir.schedule import QUAD
from opgraft.kernels.wgsl.buffers import Tensor, buffer_bytes
from opgraft.kernels.wgsl.shader import Dispatch, Shader
from opgraft.runtime.launchers import Call, Launcher
from opgraft.targets import adapter

_LLVMPIPE_STEPS = 65535
"""Mesa's CPU driver silently leaves a shader's loops after so many steps in all."""
_one_call_at_a_time = threading.Lock()


def dispatches_of(call: Call) -> list[Dispatch]:
    """Where this adapter takes less than the target, the same work is dispatched in parts."""
    limits, kernel = adapter.device().limits, call.kernel
    fitted = replace(
        kernel,
        max_workgroups=min(kernel.max_workgroups, limits["max-compute-workgroups-per-dimension"]),
        buffer_bytes=min(kernel.buffer_bytes, adapter.buffer_limit(limits)),
    )
    return list(call._replace(kernel=fitted).instance())


def launcher(call: Call) -> Launcher:
    device, dispatches, views = adapter.device(), dispatches_of(call), call.views
    pipelines = [pipeline_for(dispatch.shader) for dispatch in dispatches]

    def launched(tensors: Sequence[torch.Tensor]) -> None:
        named = {
            name: tensor.reshape(view.rows, view.cols) if isinstance(view, Matrix) else tensor
            for (name, view), tensor in zip(views.items(), tensors, strict=True)
        }
        for dispatch, pipeline in zip(dispatches, pipelines, strict=True):
            with _one_call_at_a_time:
                operands, results = uploaded(dispatch, named)
                device.queue.submit([commands(pipeline, dispatch.shader, [operands, results])])
                data = torch.frombuffer(device.queue.read_buffer(results), dtype=torch.uint8)
                operands.destroy()
                results.destroy()
            for name, placed in dispatch.tensors.items():
                if placed.role == "result":
                    for own, staged in _matching_parts(named[name], placed, data):
                        own.copy_(staged)

    return launched


def uploaded(dispatch: Dispatch, named: Mapping[str, torch.Tensor]) -> list[Any]:
    """The operands' buffer, filled, and one for the results."""
    device, (operand_bytes, result_bytes) = adapter.device(), buffer_bytes(dispatch.tensors)
    data = torch.zeros(operand_bytes, dtype=torch.uint8, device="cpu")
    for name, placed in dispatch.tensors.items():
        if placed.role != "result":
            for own, staged in _matching_parts(named[name], placed, data):
                staged.copy_(own)
    return [
        device.create_buffer_with_data(data=data.numpy(), usage="STORAGE"),
        device.create_buffer(size=result_bytes, usage="STORAGE|COPY_SRC"),
    ]


def commands(pipeline: Any, shader: Shader, buffers: Sequence[Any], repeats: int = 1) -> Any:
    device = adapter.device()
    entries = [{"binding": i, "resource": {"buffer": buffer}} for i, buffer in enumerate(buffers)]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    encoder = device.create_command_encoder()
    work = encoder.begin_compute_pass()
    work.set_pipeline(pipeline)
    work.set_bind_group(0, group)
    for _ in range(repeats):
        work.dispatch_workgroups(*shader.grid)
    work.end()
    return encoder.finish()


def pipeline_for(shader: Shader) -> Any:
    device, name = adapter.device(), adapter.adapter_name()
    needs = {
        "max-compute-invocations-per-workgroup": math.prod(shader.workgroup),
        "max-compute-workgroup-size-x": shader.workgroup[0],
        "max-compute-workgroup-size-y": shader.workgroup[1],
        "max-compute-workgroup-storage-size": shader.shared_bytes,
        "max-compute-workgroups-per-dimension": max(shader.grid),
    }
    for limit, needed in needs.items():
        if needed > (has := device.limits[limit]):
            raise Unavailable(f"the schedule needs {needed} as {limit}, and {name} has {has}")
    if name.startswith("llvmpipe") and shader.loop_steps > _LLVMPIPE_STEPS:
        raise Unavailable(
            f"the shader loops {shader.loop_steps} times, and {name} stops at {_LLVMPIPE_STEPS}"
        )
    with _one_call_at_a_time:
        return _compiled(device, shader.source)


@functools.lru_cache(maxsize=1024)
def _compiled(device: Any, source: str) -> Any:
    module = device.create_shader_module(code=source)
    return device.create_compute_pipeline(layout="auto", compute={"module": module})


def _matching_parts(
    tensor: torch.Tensor, placed: Tensor, data: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views of the tensor and of its place in `data`: the whole quads, and then what is left."""
    part = tuple(slice(at, at + size) for at, size in zip(placed.corner, placed.shape, strict=True))
    own = tensor.detach()[part].movedim(placed.channel_axis, -1)
    rows, quads, whole = own.shape[:-1], placed.quads, placed.channels // QUAD
    flat = data[placed.offset : placed.end].view(tensor.dtype)[: placed.rows * quads * QUAD]
    if placed.rows_innermost:
        staged = flat.view(quads, *rows, QUAD).movedim(0, -2)
    else:
        staged = flat.view(*rows, quads, QUAD)
    yield own[..., : whole * QUAD].unflatten(-1, (whole, QUAD)), staged[..., :whole, :]
    if whole < quads:
        yield own[..., whole * QUAD :], staged[..., whole, : placed.channels % QUAD]
