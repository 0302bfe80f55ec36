"""ExecuTorch's rule for Vulkan. Its authors state branches; the sizes were worked out from it."""

import math

import pytest
from descriptors import extending

import opgraft

MALI, ADRENO, XCLIPSE = "mali-g715", "adreno-740", "xclipse-940"
FEWER_THREADS = {"limits.threads_per_workgroup": 512}
FEWER_GROUPS = {"limits.workgroup_counts": [65535] * 3}
ANY_COUNT = {"limits.workgroup_counts": [2**32 - 1] * 3}


def plan(target, inputs, outputs, height, width, dtype="fp16"):
    sizes = dict(in_channels=inputs, out_channels=outputs, height=height, width=width)
    return opgraft.plan("pointwise_conv", target=target, dtype=dtype, **sizes)


@pytest.mark.parametrize(
    ("name", "changes", "sizes", "workgroup", "rule"),
    [
        (MALI, {}, (64, 64, 756, 1008), (84, 8), "row-aligned"),
        (MALI, {}, (64, 128, 378, 504), (42, 16), "row-aligned"),
        (MALI, {}, (128, 256, 189, 252), (21, 32), "row-aligned"),
        (MALI, {}, (256, 512, 189, 252), (14, 64), "row-aligned"),
        (MALI, {}, (64, 128, 256, 254), (56, 16), "row-aligned"),
        (MALI, {}, (64, 128, 128, 256), (32, 16), "row-aligned"),
        (MALI, {}, (64, 128, 126, 256), (32, 16), "general"),
        (MALI, {}, (128, 64, 256, 256), (64, 8), "general"),
        (MALI, {}, (60, 57, 256, 256), (64, 8), "row-aligned"),
        (MALI, {}, (64, 96, 256, 256), (32, 16), "general"),
        (MALI, {}, (64, 1024, 256, 256), (16, 32), "general"),
        (MALI, FEWER_THREADS, (64, 128, 378, 504), (28, 16), "row-aligned"),
        (MALI, FEWER_GROUPS, (64, 512, 2048, 1024), (14, 64), "row-aligned"),
        (MALI, FEWER_GROUPS, (64, 512, 2048, 2048), (32, 16), "general"),
        (ADRENO, {}, (64, 128, 378, 504), (16, 8), "general"),
        ("adreno-750", {}, (64, 128, 378, 504), (16, 8), "general"),
        (XCLIPSE, {}, (64, 128, 378, 504), (4, 16), "general"),
        ("webgpu", {}, (64, 128, 378, 504), (4, 16), "general"),
        (XCLIPSE, {}, (64, 128, 1024, 1024), (8, 8), "general"),
        (XCLIPSE, {}, (64, 128, 4096, 4096), (128, 1), "general, re-tiled"),
        # Half of an odd cap is not rounded down: 3 is below half of 7.
        (
            MALI,
            {"preferences.pointwise_conv.row_aligned.threads": 448},
            (64, 512, 2048, 18),
            (7, 64),
            "row-aligned",
        ),
    ],
)
def test_wide_tiles(tmp_path, name, changes, sizes, workgroup, rule):
    chosen = plan(extending(tmp_path, name, changes), *sizes)
    assert (chosen.selected, chosen.kernel, chosen.rule) == (True, "wide_tiles", rule)
    assert chosen.workgroup == (*workgroup, 1)
    _, outputs, height, width = sizes
    tiles = math.ceil(height / 2) * math.ceil(width / 2), math.ceil(outputs / 8)
    assert chosen.grid == (
        *(math.ceil(n / size) for n, size in zip(tiles, workgroup, strict=True)),
        1,
    )


@pytest.mark.parametrize(
    ("name", "sizes", "dtype", "workgroup"),
    [
        (MALI, (64, 128, 378, 504), "fp32", (1, 64)),
        (MALI, (64, 32, 16, 16), "fp16", (1, 64)),
        (MALI, (64, 32, 9, 14), "fp16", (8, 8)),
        (ADRENO, (64, 32, 16, 16), "fp16", (8, 8)),
        (ADRENO, (64, 20, 16, 16), "fp16", (4, 16)),
        (ADRENO, (64, 32, 1, 10), "fp16", (16, 4)),
    ],
)
def test_narrow_tiles_are_never_row_aligned(name, sizes, dtype, workgroup):
    chosen = plan(name, *sizes, dtype)
    assert (chosen.kernel, chosen.rule, chosen.workgroup) == (
        "narrow_tiles",
        "narrow",
        (*workgroup, 1),
    )


@pytest.mark.parametrize(
    ("sizes", "dtype", "kernel"),
    [
        ((8, 8, 128, 128), "fp16", "wide_tiles"),
        ((8, 8, 127, 129), "fp16", "wide_tiles"),
        ((8, 8, 127, 127), "fp16", "narrow_tiles"),
        ((8, 8, 2, 2), "fp32", "wide_tiles"),
    ],
)
def test_the_tile_goes_by_pixels_and_not_by_pixel_tiles(sizes, dtype, kernel):
    assert plan(ADRENO, *sizes, dtype).kernel == kernel


def test_the_guard_acts_only_where_the_count_would_overflow(tmp_path):
    unguarded = extending(tmp_path, XCLIPSE, ANY_COUNT)
    large, small = (64, 128, 1024, 1024), (64, 128, 1022, 1024)
    assert (plan(unguarded, *large).workgroup, plan(unguarded, *large).grid[0]) == (
        (4, 16, 1),
        65536,
    )
    assert plan(XCLIPSE, *large).grid[0] == 32768
    assert plan(XCLIPSE, *small).workgroup == plan(unguarded, *small).workgroup


@pytest.mark.parametrize(
    ("name", "changes", "dtype", "workgroup", "grid"),
    [
        ("webgpu", {}, "fp16", (256, 1, 1), (32768, 1, 2)),
        (MALI, FEWER_GROUPS, "fp32", (1, 1024, 1), (2, 32768, 1)),
    ],
)
def test_an_image_past_every_workgroup_is_re_tiled(tmp_path, name, changes, dtype, workgroup, grid):
    chosen = plan(extending(tmp_path, name, changes), 8, 8, 8192, 8192, dtype)
    assert (chosen.selected, chosen.workgroup, chosen.grid) == (True, workgroup, grid)
