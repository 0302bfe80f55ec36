"""One op of each pattern at odd sizes, with random operands, and what a schedule for one needs."""

import math

import torch
from devices import device_of
from launching import run_expansion

from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.ir.types import type_of

PROBLEMS = {
    "linear": dict(tokens=3, in_features=136, out_features=37),
    "gated_mlp": dict(tokens=2, hidden=72, intermediate=21),
    "router": dict(tokens=19, in_features=384, out_features=20),
    "pointwise_conv": dict(in_channels=19, out_channels=21, height=5, width=7),
    "rms_norm": dict(tokens=3, hidden=700),
    "rope": dict(tokens=5, heads=3, head_size=12),
}


def operands_for(op, target):
    types = map(type_of, op.operands)
    return [torch.randn(t.shape).to(device_of(target), TORCH_DTYPES[t.dtype]) for t in types]


def assert_near_expansion(results, op, tensors):
    for ours, theirs in zip(results, run_expansion(type(op), op.attrs, tensors), strict=True):
        # Another order of sums may turn one rounding of a 16-bit value, or a gate's and an up's.
        unit = 2**-16 if ours.dtype == torch.float32 else 3 * torch.finfo(ours.dtype).eps
        assert ((ours - theirs).abs() <= unit * (theirs.abs() + theirs.abs().mean())).all()


def result_of(sizes):
    """Its rows and channels."""
    names = ("out_features", "intermediate", "out_channels", "head_size", "hidden")
    rows = math.prod(sizes.get(name, 1) for name in ("tokens", "heads", "batch", "height", "width"))
    return rows, next(sizes[name] for name in names if name in sizes)


def limits_passed(target, pattern, sizes, kernel, tile, params):
    """Worked out here, since the kernel's own account is the one that chose the schedule."""
    matrices = 2 if pattern == "gated_mlp" else 1
    needs = _NEEDS[target.kernels](target.limits, pattern, sizes, kernel, tile, params, matrices)
    return {what: (used, has) for what, used, has in needs if has is not None and used > has}


def _on_a_gpu(limits, pattern, sizes, kernel, tile, params, matrices):
    threads, (rows, channels) = params["warps"] * limits.lanes, tile
    x_bytes = 4 if sizes.get("dtype") == "fp32" else 2
    weight_bytes = 4 if pattern == "router" else x_bytes
    sums, shared = rows * channels * matrices, 0
    if kernel in ("matrix_units", "split_terms", "conv_pixels"):
        sums *= params.get("terms", 1)
        step = rows * x_bytes + matrices * channels * weight_bytes
        shared = params["stages"] * params["depth"] * step
    elif kernel in ("multiply_sum", "wave_split_k"):
        sums *= params["depth"] // params["fold"]
        shared = params.get("stage_elements", 0) * x_bytes
    elif kernel == "mma_dense":
        # Each warp has sums for the whole tile, and holds a round of weights and tokens.
        held = params["steps"] * 16 * (rows + channels * matrices)
        sums = params["warps"] * (sums + held)
    elif kernel == "norm_rows":
        sums = rows * params["chunk"]
    else:
        assert kernel == "rotate_rows"
    yield "threads", threads, limits.threads_per_workgroup
    yield "shared bytes", shared, limits.shared_bytes
    yield "registers", sums / threads, limits.registers_per_thread
    workgroups = workgroups_for(sizes, tile, params)
    yield "workgroups", workgroups, limits.workgroup_counts and limits.workgroup_counts[0]


def _on_a_cpu(limits, pattern, sizes, kernel, tile, params, matrices):
    # A block of sums, a row of weights for it, and one activation.
    columns = params.get("register_channels") or params.get("register_vectors", 2)
    block = (params.get("register_tokens", 1) + 1) * columns + 1
    yield "registers", max(block, params.get("accumulators", 0) + 1), limits.vector_registers
    if pattern in ("linear", "gated_mlp", "router"):
        yield "stack bytes", 4 * math.prod(tile) * matrices, 2**19


def _in_a_shader(limits, pattern, sizes, kernel, tile, params, matrices):
    threads = params["workgroup_x"] * params.get("workgroup_y", 1)
    quads = threads if kernel == "norm_rows" else 0
    if kernel == "lane_split":  # It stages a block of each token, and then each thread's sums.
        quads = tile[0] * max(params["depth"] // 4, threads * matrices)
        inputs = sizes.get("in_features") or sizes["hidden"]
        weight_bytes = 4 if pattern == "router" or sizes.get("dtype") == "fp32" else 2
        weights = matrices * result_of(sizes)[1] * inputs * weight_bytes
        yield "buffer bytes", weights, limits.buffer_bytes or 2**27
    yield "threads", threads, limits.threads_per_workgroup
    yield "shared bytes", 16 * quads, limits.shared_bytes


_NEEDS = {"triton": _on_a_gpu, "cpu": _on_a_cpu, "wgsl": _in_a_shader}


def workgroups_for(sizes, tile, params):
    """Of a Triton kernel: one for each slice of each tile, unless they are persistent."""
    rows, channels = result_of(sizes)
    tiles = math.ceil(rows / tile[0]) * math.ceil(channels / tile[1])
    return params.get("workgroups") or tiles * params.get("split_k", 1)
