"""Compiles planned Triton kernels for devices that need not be here."""

import re

import pytest
import real_sized_ops
from launching import one_layer, planned
from msgspec.structs import replace

from opgraft.aot.kernels import Call, code_for
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import Linear
from opgraft.ir.types import type_of
from opgraft.pipeline.planning import lone_op
from opgraft.runtime.specs import layouts_of, views_of
from opgraft.targets.catalog import load_target

TARGETS = {
    "sm_80": "a100",
    "sm_89": "l4",
    "sm_90": "h100",
    "sm_100": "b200",
    "gfx942": "mi300x",
    "gfx950": "mi355x",
}
KERNELS = {
    "linear": {"multiply_sum", "matrix_units"},
    "merged": {"multiply_sum", "matrix_units"},
    "rms_norm": {"norm_rows"},
    "rope": {"rotate_rows"},
    "router": {"split_terms"},
    "pointwise_conv": {"conv_pixels"},
    "decode_attention": {"attend"},
    "routing": {"choose_experts"},
}
MATRIX_INSTRUCTION = re.compile(r"mma\.|mma_async|v_mfma")


def call_of(kind, attrs, tensors, target):
    op = planned(kind, attrs, tensors, target)
    fresh = op.result_types[: len(op.results) - len(op.updates)]
    results = [real_sized_ops.meta(type_.dtype, *type_.shape) for type_ in fresh]
    return Call.of(op, views_of(op, layouts_of([*tensors, *results])))


def calls_of(group, target):
    for kind, attrs, tensors in getattr(real_sized_ops, group)():
        yield call_of(kind, attrs, tensors, target), tensors


def assert_compiles_and_fits(call, tensors, architecture):
    target, kernel = load_target(TARGETS[architecture]), call.variant.kernel
    files, launches = code_for("k", call, target)
    params = call.variant.params
    main = params.get("split_first", 0)
    assert len(launches) == main + 1 + (params.get("split_k", 1) > 1)
    for index, launch in enumerate(launches):
        stem = launch["file"].partition(".")[0]
        text = files.get(f"{stem}.ptx", files.get(f"{stem}.amdgcn")).decode()
        assert files[launch["file"]].startswith(b"\x7fELF")
        assert architecture in text and launch["entry"] in text
        assert 0 <= launch["shared_bytes"] <= target.limits.shared_bytes, call
        assert launch["workgroup"][0] <= target.limits.threads_per_workgroup

        x = "" if index != main else call.views["x" if "x" in call.views else "out"].dtype
        x = x and getattr(call.attrs, "activation_dtype", str)(x)
        assert (bool(re.search("[.:_][tx]f32", text))) == (
            kernel == "split_terms" and x == "fp16"
        ), call
        multiplies = kernel in ("matrix_units", "split_terms", "conv_pixels", "attend")
        multiplies |= kernel in ("mma_codes", "mma_dense")
        # AMD's matrix units take fp32 as it is.
        if x != "fp32" or architecture.startswith("sm_"):
            assert bool(MATRIX_INSTRUCTION.search(text)) == (multiplies and x not in ("", "fp32"))

        before_wait, waits, _ = text.partition("griddepcontrol.wait")
        assert bool(waits) == target.limits.dependent_launch, call
        # An attention's volatile load only guesses what to prefetch.
        assert not (waits and re.search(r"ld\.global|st\.global|cp\.async", before_wait)), call
        # The first wait is skipped for immutable weights, which are then loaded before the second.
        early = text.rpartition("griddepcontrol.wait")[0]
        if params.get("early_load"):
            assert re.search(r"ld\.global\S*evict_first", early), call
        # Scalar loads of an aligned activation cost two thirds of the speed. A bias takes two.
        if (
            architecture == "sm_90"
            and kernel not in ("attend", "mma_codes", "choose_experts")
            and all(n % 16 == 0 for t in tensors for n in t.shape[-1:])
        ):
            assert text.partition("shfl")[0].partition("mma")[0].count("ld.global.b16") <= 2, call


@pytest.mark.parametrize("architecture", [name for name in TARGETS if name != "sm_90"])
@pytest.mark.parametrize("group", [group for group in KERNELS if group != "merged"])
def test_each_kernel_compiles_and_fits(group, architecture):
    """At one size. The next test has sm_90 at all of them."""
    first = {}
    for call, tensors in calls_of(group, TARGETS[architecture]):
        first.setdefault(call.variant.kernel, (call, tensors))
    assert first.keys() >= KERNELS[group]
    assert ("wave_split_k" in first) == ((group, architecture) == ("linear", "gfx950"))
    for call, tensors in first.values():
        assert_compiles_and_fits(call, tensors, architecture)


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "sm_90")) for name in TARGETS],
)
@pytest.mark.parametrize("group", KERNELS)
def test_at_every_size_and_type(group, architecture):
    calls = list(calls_of(group, TARGETS[architecture]))
    assert {call.variant.kernel for call, _ in calls} >= KERNELS[group]
    for call, tensors in calls:
        assert_compiles_and_fits(call, tensors, architecture)


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90", "gfx942", "gfx950"])
def test_the_hardest_cases_for_shared_memory(architecture):
    for call, tensors in calls_of("crowded", TARGETS[architecture]):
        assert_compiles_and_fits(call, tensors, architecture)


@pytest.mark.parametrize(
    ("architecture", "weight_format", "tokens", "kernel"),
    [
        ("sm_80", "int4", 1, "mma_codes"),
        ("sm_80", "fp8", 1, "multiply_sum"),
        ("sm_89", "fp8", 4, "mma_codes"),
        ("sm_90", "nf4", 1, "mma_codes"),
        ("sm_100", "int8", 16, "mma_codes"),
        ("gfx942", "int4", 2, "multiply_sum"),
        ("gfx950", "fp8", 1, "multiply_sum"),
    ],
)
def test_quantised_weights(architecture, weight_format, tokens, kernel):
    sizes = dict(tokens=tokens, in_features=4096, out_features=4096, weight_format=weight_format)
    op = lone_op("linear", sizes)
    tensors = [real_sized_ops.meta(own.dtype, *own.shape) for own in map(type_of, op.operands)]
    call = call_of(Linear, op.attrs, tensors, TARGETS[architecture])
    assert call.variant.kernel == kernel
    assert_compiles_and_fits(call, tensors, architecture)


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "sm_90")) for name in TARGETS],
)
def test_routed_experts(architecture):
    """The first launch loads nothing before its wait, so the next may load the ids before its."""
    target = load_target(TARGETS[architecture])
    for call, _ in calls_of("routed_experts", TARGETS[architecture]):
        files, launches = code_for("k", call, target)
        assert len(launches) == 3 - ("early_steps" in call.variant.params)
        if target.limits.dependent_launch:
            before, _, after = files["k.ptx"].decode().partition("griddepcontrol.wait")
            assert not re.search(r"ld\.global|launch_dependents", before)
            assert "griddepcontrol.launch_dependents" in after


def test_an_architecture_that_triton_lacks_is_named():
    (call, _), *_ = calls_of("rope", a100 := load_target("a100"))
    with pytest.raises(ValueError, match=r"limits\.architecture = sm_12"):
        code_for("k", call, replace(a100, limits=replace(a100.limits, architecture="sm_12")))


def test_a_kernel_that_compiles_to_more_shared_memory_than_there_is_is_refused():
    (call, _), *_ = calls_of("router", a100 := load_target("a100"))
    small = replace(a100, limits=replace(a100.limits, shared_bytes=1024))
    with pytest.raises(ValueError, match=r"needs \d+ bytes of shared memory, and a100 has 1024"):
        code_for("k", call, small)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_rounded_product_and_a_sum_are_not_one_instruction(dtype):
    attrs = one_layer(dtype, "out_in", epilogue=(Step("mul", dtype), Step("add", dtype)))
    shapes = (1, 2048), (2048, 2048), (2048,), (1, 2048), (1, 2048)
    *tensors, out = (real_sized_ops.meta(dtype, *shape) for shape in shapes)
    op = planned(Linear, attrs, tensors, "h100")
    files, _ = code_for(
        "k", Call.of(op, views_of(op, layouts_of([*tensors, out]))), load_target("h100")
    )
    (ptx,) = (text.decode() for name, text in files.items() if name.endswith(".ptx"))
    # Without `.rn`, the assembler is free to fuse them.
    assert not re.search(r"(fma\.rn|mul|add)\.b?f16", ptx) and re.search(r"add\.rn\.b?f16", ptx)
