"""On any valid descriptor, a plan keeps within the limits, and its tiles cover the result once.

Each test lays the tiles out as its kernel numbers them, from nothing but the plan.
"""

import itertools
import math
from collections import Counter

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lone_problems import limits_passed, result_of
from msgspec.structs import replace

from opgraft.pipeline.options import Options
from opgraft.pipeline.planning import plan_on
from opgraft.targets.catalog import load_target

many = settings(max_examples=200)
dtypes = st.sampled_from(["bf16", "fp16", "fp32"])
widths = st.integers(1, 70) | st.integers(1, 9000) | st.integers(1, 1100).map(lambda n: 8 * n)
tokens = st.integers(1, 5) | st.integers(1, 700)


def changed(section, **fields):
    return st.builds(replace, st.just(section), **fields)


def triples(values):
    return st.tuples(values, values, values)


def problems(op, **sizes):
    return st.tuples(st.just(op), st.fixed_dictionaries(sizes))


def layers(op, types=dtypes):
    return problems(op, tokens=tokens, in_features=widths, out_features=widths, dtype=types)


sides = st.integers(1, 12) | st.integers(1, 200)
convs = problems(
    "pointwise_conv",
    **dict.fromkeys(
        ("in_channels", "out_channels"), st.integers(1, 600) | st.sampled_from([64, 128])
    ),
    **dict.fromkeys(("height", "width"), sides),
    batch=st.integers(1, 2),
    dtype=dtypes,
)
mlps = problems("gated_mlp", tokens=tokens, hidden=widths, intermediate=widths, dtype=dtypes)
any_op = st.one_of(
    layers("linear"),
    layers("linear", st.just("bf16")),
    layers("router", st.sampled_from(["bf16", "fp16"])),
    mlps,
    convs,
    problems("rms_norm", tokens=tokens, hidden=widths, dtype=dtypes),
    problems(
        "rope", tokens=tokens, heads=st.integers(1, 9), head_size=st.sampled_from([2, 80, 256])
    ),
)


@st.composite
def gpus(draw):
    base = load_target(draw(st.sampled_from(["h100", "mi355x", "arc-b60"])))
    limits = changed(
        base.limits,
        compute_units=st.integers(1, 400),
        lanes=st.sampled_from([16, 32, 64]),
        threads_per_workgroup=st.integers(64, 2048),
        shared_bytes=st.integers(16384, 300_000),
        matrix_units=st.sampled_from([True, True, False]),
        workgroup_counts=triples(st.integers(1, 5000) | st.just(2**31 - 1)),
    )
    counts = st.integers(1, 16)
    preferences = changed(
        base.preferences, warps=counts, narrow_warps=counts, stages=st.integers(1, 6)
    )
    return replace(base, name="any", limits=draw(limits), preferences=draw(preferences))


@st.composite
def phones(draw):
    base = load_target(draw(st.sampled_from(["mali-g715", "adreno-740"])))
    threads = st.integers(1, 1024) | st.just(1024)
    limits = changed(
        base.limits,
        threads_per_workgroup=threads,
        workgroup_size=triples(threads),
        workgroup_counts=triples(st.integers(20, 400) | st.just(65535)),
        shared_bytes=st.integers(256, 65536),
    )
    conv = base.preferences.pointwise_conv
    aligned = conv.row_aligned and replace(conv.row_aligned, least_pixel_tiles=1)
    conv = replace(
        conv, threads=draw(threads), least_x=draw(st.integers(1, 40)), row_aligned=aligned
    )
    powers = st.sampled_from([1, 2, 16, 64, 1024])
    rows = changed(base.preferences.rows, threads=powers, lanes=powers)
    preferences = replace(base.preferences, pointwise_conv=conv, rows=draw(rows))
    return replace(base, name="any", limits=draw(limits), preferences=preferences)


@st.composite
def engines(draw):
    base = load_target("trainium2")
    limits = changed(
        base.limits,
        partitions=st.integers(16, 256),
        banks=st.integers(1, 16),
        bank_values=st.integers(16, 1024),
        buffer_bytes_per_partition=st.integers(20_000, 400_000),
    )
    return replace(base, name="any", limits=draw(limits))


@st.composite
def cpus(draw):
    base = load_target("x86-avx2")
    limits = changed(
        base.limits,
        cores=st.integers(1, 200),
        lanes=st.sampled_from([4, 8, 16]),
        vector_registers=st.integers(8, 64),
        l1_bytes=st.integers(4096, 1 << 18),
    )
    return replace(base, name="any", limits=draw(limits))


def planned(target, problem, excuses=(), cap=None):
    """It may be refused only for a limit that is named among `excuses`."""
    plan = plan_on(target, *problem, Options(policy="always", max_compute_units=cap), True)
    assert plan.legal or any(word in plan.reason for word in excuses), plan
    assume(plan.legal)
    if target.kernels != "mlir":  # Its test counts the banks and the buffer.
        tile = plan.params["tile"][:2]
        assert not limits_passed(target, *problem, plan.kernel, tile, plan.params), plan
    return plan


def assert_covered_once(corners, tile, rows, channels):
    """A tile that starts outside the result would be idle, so none may."""
    assert Counter(corners) == Counter(
        itertools.product(range(0, rows, tile[0]), range(0, channels, tile[1]))
    )


def assert_can_be_dispatched(plan, limits):
    assert math.prod(plan.workgroup) <= limits.threads_per_workgroup
    assert all(np.less_equal(plan.workgroup, limits.workgroup_size))
    assert all(np.less_equal(plan.grid, limits.workgroup_counts))


def corners_of(numbers, tile, channels):
    across = math.ceil(channels / tile[1])
    return [(number // across * tile[0], number % across * tile[1]) for number in numbers]


@many
@given(gpus(), any_op, st.none() | st.integers(1, 300))
def test_on_any_gpu(target, problem, cap):
    # Only a published policy has fixed tiles. Any other rule must shrink its own to fit.
    fixed = problem[0] == "router" and target.preferences.router.policies
    plan = planned(target, problem, ["workgroups on x", *["shared memory"] * bool(fixed)], cap)
    limits = target.limits
    params, (rows, channels), (workgroups, _, _) = plan.params, result_of(problem[1]), plan.grid
    tile, slices = params["tile"][:2], params.get("split_k", 1)
    assert (
        math.prod(plan.workgroup) == params["warps"] * limits.lanes <= limits.threads_per_workgroup
    )
    assert workgroups <= limits.workgroup_counts[0]
    blocks = [params.get(name, 1) for name in ("warps", "depth", "fold", "chunk")]
    assert all(size.bit_count() == 1 for size in (*blocks, tile[0]))
    if "stages" in params:
        assert params["stages"] >= 1 and min(*tile, params["depth"]) >= 16
        assert 2 * sum(tile) * params["depth"] * params["stages"] <= limits.shared_bytes

    tiles = math.ceil(rows / tile[0]) * math.ceil(channels / tile[1])
    assume(tiles < 50_000)
    if plan.kernel == "wave_split_k":
        assert workgroups <= min(limits.compute_units, cap or math.inf)
        assert 2 * params["stage_elements"] <= limits.shared_bytes
        assert tile[1] == params["warps"] * params["rows_per_wave"]
        numbers = [
            n for first in range(workgroups) for n in range(first, tiles, params["workgroups"])
        ]
    else:
        assert workgroups % slices == 0
        numbers = range(workgroups // slices)
    assert_covered_once(corners_of(numbers, tile, channels), tile, rows, channels)
    if slices > 1:
        inputs = problem[1]["hidden" if problem[0] == "gated_mlp" else "in_features"]
        steps = math.ceil(inputs / params["depth"])
        assert (slices - 1) * math.ceil(steps / slices) < steps, "a slice is empty"


@many
@given(cpus(), any_op)
def test_on_any_cpu(target, problem):
    plan, (rows, channels) = planned(target, problem), result_of(problem[1])
    params, tile = plan.params, plan.params["tile"][:2]
    columns = params.get("register_channels") or params.get("register_vectors", 1)
    assert (params.get("register_tokens", 1) + 1) * columns < target.limits.vector_registers
    assert tile[1] % params.get("register_channels", 1) == 0
    assume(plan.grid[0] < 50_000)
    assert_covered_once(corners_of(range(plan.grid[0]), tile, channels), tile, rows, channels)


@many
@given(phones(), convs)
def test_on_any_vulkan_device(target, problem):
    plan, limits, sizes = planned(target, problem, ["workgroups on"]), target.limits, problem[1]
    assert_can_be_dispatched(plan, limits)

    pixel_axis = int(plan.kernel == "narrow_tiles")
    threads = np.multiply(plan.workgroup, plan.grid)
    height, width = plan.params["tile"][0] // 2, 2
    down, across = math.ceil(sizes["height"] / height), math.ceil(sizes["width"] / width)
    numbers = (
        np.arange(threads[2])[:, None] * threads[pixel_axis] + np.arange(threads[pixel_axis])
    ).ravel()
    written = np.zeros((sizes["batch"], down * height, across * width), int)
    inside = numbers[numbers < sizes["batch"] * down * across]
    image, row, column = np.unravel_index(inside, (sizes["batch"], down, across))
    for dy, dx in itertools.product(range(height), range(width)):
        np.add.at(written, (image, row * height + dy, column * width + dx), 1)
    assert (written == 1).all()
    spare_channels = threads[1 - pixel_axis] * plan.params["tile"][1] - sizes["out_channels"]
    assert 0 <= spare_channels < plan.workgroup[1 - pixel_axis] * plan.params["tile"][1]


@many
@given(phones(), any_op.filter(lambda problem: problem[0] != "pointwise_conv"))
def test_rows_on_any_vulkan_device(target, problem):
    plan, limits = planned(target, problem, ["workgroups on", "bytes of a buffer"]), target.limits
    (rows, channels), tile = result_of(problem[1]), plan.params["tile"]
    assert_can_be_dispatched(plan, limits)

    tiles = math.ceil(rows / tile[0]) * math.ceil(channels / tile[1])
    if plan.kernel == "rotate_quads":
        tiles = math.ceil(tiles / plan.workgroup[0])
    assert 0 <= math.prod(plan.grid) - tiles < plan.grid[2]


@many
@given(engines(), mlps)
def test_on_any_engine_with_banks(target, problem):
    plan, limits, sizes = planned(target, problem, ["SBUF"]), target.limits, problem[1]
    subtiles, groups, (height, _) = (plan.params[name] for name in ("subtiles", "groups", "tile"))
    assert subtiles * max(groups) <= limits.banks and height == subtiles * limits.partitions
    assert sum(groups) == math.ceil(sizes["intermediate"] / limits.bank_values)
    assert len(set(groups[:-1])) <= 1 and min(groups) == groups[-1] > 0
    assert (plan.grid[0] - 1) * height < sizes["tokens"] <= plan.grid[0] * height
    held = height * sizes["hidden"] + height * sizes["intermediate"]
    element_bytes = 4 if sizes["dtype"] == "fp32" else 2
    assert element_bytes * held <= limits.partitions * limits.buffer_bytes_per_partition
