"""A kernel's one declaration is what planners, launchers and the tuner all go by."""

import msgspec
import pytest
import torch
from launching import planned
from lone_problems import PROBLEMS, operands_for
from msgspec.structs import replace

from opgraft.declarations.families import CpuKernel, TritonKernel
from opgraft.declarations.kernel import KERNELS, Kernel, kernel_for
from opgraft.declarations.linear.triton import Gemm, Gemv
from opgraft.declarations.problem import Sizes
from opgraft.ir.schedule import Variant
from opgraft.lowering.planners import PLANNERS
from opgraft.pipeline.planning import lone_op

ADD_ROWS = {"lanes": 16, "register_rows": 4, "tiles_per_task": 1}
GEMV = Variant("multiply_sum", (1, 2), {"depth": 512, "fold": 1, "warps": 4, "dependent_launch": 1})
RELEASED = {
    "cpu": "add_panels add_rows attend block_panels conv_pixels dot_rows norm_rows rotate_rows",
    "triton": "attend conv_pixels matrix_units multiply_sum norm_rows rotate_rows split_terms "
    "wave_split_k",
    "wgsl": "lane_split narrow_tiles norm_rows rotate_quads wide_tiles",
    "mlir": "bank_groups",
}


@pytest.mark.parametrize("family", RELEASED)
def test_every_name_that_stored_files_hold_is_declared(family):
    names = {name for (own, _), kernels in KERNELS.items() if own == family for name in kernels}
    assert names >= set(RELEASED[family].split())


def test_each_planner_has_a_kernel_and_each_kernel_a_planner():
    assert {(family, op) for op, row in PLANNERS.items() for family in row} == set(KERNELS)


def test_parameters_are_typed_and_keep_their_stored_keys():
    kernel = kernel_for("triton", "linear", GEMV)
    assert kernel == Gemv((1, 2), block_k=512, fold=1, warps=4, dependent_launch=True)
    assert msgspec.json.encode(kernel.variant) == msgspec.json.encode(GEMV)


@pytest.mark.parametrize(
    ("family", "pattern", "variant", "cause"),
    [
        ("triton", "linear", replace(GEMV, kernel="gemv2"), "no triton kernel 'gemv2' for linear"),
        ("cpu", "linear", GEMV, "no cpu kernel 'multiply_sum' for linear"),
        ("triton", "rope", GEMV, "no triton kernel 'multiply_sum' for rope"),
        ("triton", "linear", replace(GEMV, params={"depth": 512}), "missing required field `fold`"),
        ("triton", "linear", replace(GEMV, params=GEMV.params | {"a": 1}), "unknown field `a`"),
        ("cpu", "linear", Variant("add_rows", (1, 24), ADD_ROWS), "no multiple of 16"),
        ("triton", "linear", replace(GEMV, tile=(1, 0)), r">= 1 - at `\$.tile\[1\]`"),
    ],
)
def test_what_is_not_declared_is_an_error(family, pattern, variant, cause):
    with pytest.raises(ValueError, match=cause):
        kernel_for(family, pattern, variant)


def test_a_call_with_an_unknown_kernel_is_refused():
    lone = lone_op("rms_norm", PROBLEMS["rms_norm"])
    tensors = operands_for(lone, "x86-avx2")
    spec = planned(type(lone), lone.attrs, tensors, "x86-avx2").spec()
    with pytest.raises(ValueError, match="no cpu kernel 'attend' for rms_norm"):
        torch.ops.opgraft.rms_norm(tensors, spec.replace("norm_rows", "attend"))


@pytest.mark.parametrize(
    "account",
    [
        lambda: Kernel.resources(kernel_for("triton", "linear", GEMV), None, None),
        lambda: TritonKernel.accumulators(kernel_for("triton", "linear", GEMV), None),
        lambda: CpuKernel.registers(kernel_for("triton", "linear", GEMV)),
    ],
)
def test_resources_have_no_default_of_zero(account):
    with pytest.raises(NotImplementedError, match="multiply_sum declares no"):
        account()


@pytest.mark.parametrize(("split_k", "slices"), [(1, 1), (3, 3), (4, 3), (64, 5)])
def test_only_slices_that_hold_a_block_are_launched(split_k, slices):
    attrs = lone_op("linear", PROBLEMS["linear"]).attrs
    sizes = Sizes(attrs, {"x": (20, 300), "weight": (100, 300)}, 20)
    gemm = Gemm((16, 32), block_k=64, split_k=split_k, stages=2, warps=4, dependent_launch=False)
    grids = {step: launch.grid[0] for step, launch in gemm.launches(sizes).items()}
    # The sums are added in tiles of 8 tokens.
    assert grids == ({"main": 8 * slices, "reduce": 12} if slices > 1 else {"main": 8})
    assert gemm.scratch(sizes) == (8 * slices * 16 * 32 if slices > 1 else 0)
