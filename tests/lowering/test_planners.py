import pytest
from hypothesis import given
from hypothesis import strategies as st
from launching import dtypes, one_layer
from msgspec.structs import replace

from opgraft.declarations.problem import Operand, Problem
from opgraft.ir.fused.norm import NormAttrs
from opgraft.lowering import linear, rms_norm
from opgraft.targets.catalog import load_target

sizes = st.integers(1, 100) | st.integers(1, 200_000)


def with_limits(name, **limits):
    target = load_target(name)
    return replace(target, limits=replace(target.limits, **limits))


def plan_linear(target, tokens, out_features, in_features, dtype="bf16", dense=1, overhead=0):
    """A `tokens` of None plans for a dynamic count."""
    operands = {
        "x": Operand(dtype, (tokens or 2, in_features), bool(tokens), 1),
        "weight": Operand(dtype, (out_features, in_features), True, dense),
    }
    attrs = one_layer(dtype, "out_in")
    return linear.plan(Problem(attrs, operands, tokens or 2, bool(tokens), overhead, True), target)


gpus = st.builds(
    with_limits,
    st.just("h100"),
    compute_units=st.integers(1, 400),
    lanes=st.sampled_from([32, 64]),
    threads_per_workgroup=st.integers(64, 2048),
    shared_bytes=st.integers(16384, 300_000),
    matrix_units=st.booleans(),
)


@given(gpus, sizes, sizes, dtypes, st.sampled_from([0, 1]))
def test_no_gpu_schedule_exceeds_a_limit(target, out_features, in_features, dtype, dense):
    limits = target.limits
    rows = {"x": Operand(dtype, (out_features, in_features), True, 1)}
    norm = rms_norm.plan(Problem(NormAttrs(dtype, 0.1), rows, 1, True, 0, True), target)
    layer = plan_linear(target, None, out_features, in_features, dtype, dense)
    for variant in (*layer.schedule.variants, *norm.schedule.variants):
        params = variant.params
        assert params["warps"] * limits.lanes <= limits.threads_per_workgroup
        blocks = [params.get(name, 1) for name in ("warps", "depth", "fold", "chunk")]
        assert all(size.bit_count() == 1 for size in (*blocks, variant.tile[0]))
        assert params.get("fold", 1) <= params.get("depth", 1)
        if variant.kernel == "matrix_units":
            assert limits.matrix_units and dtype != "fp32"
            staged = sum(variant.tile) * params["depth"] * 2 * params["stages"]
            assert 0 < staged <= limits.shared_bytes


@given(st.integers(8, 32), st.integers(1, 200), sizes, sizes, dtypes)
def test_no_cpu_schedule_needs_more_registers_than_there_are(registers, cores, outs, ins, dtype):
    target = with_limits("x86-avx2", vector_registers=registers, cores=cores)
    for variant in plan_linear(target, None, outs, ins, dtype).schedule.variants:
        tokens, channels = (variant.params[f"register_{axis}"] for axis in ("tokens", "channels"))
        assert 0 < tokens * channels + channels + 1 <= registers
        assert variant.tile[1] % channels == 0


def test_tiles_follow_the_descriptor_and_not_its_name():
    def variant(target, tokens):
        return plan_linear(target, tokens, 2048, 8192).schedule.variants[0]

    h100 = load_target("h100")
    assert variant(replace(h100, name="other"), 8) == variant(h100, 8)
    smaller = variant(with_limits("h100", compute_units=40), 8)
    assert (smaller.params["split_k"], variant(h100, 8).params["split_k"]) == (1, 4)
    smaller = variant(with_limits("h100", compute_units=40), 1)
    assert smaller.params["warps"] < variant(h100, 1).params["warps"]
    assert variant(with_limits("h100", matrix_units=False), 8).kernel == "multiply_sum"


@pytest.mark.parametrize(("waves", "warps"), [(0.5, 8), (1, 8), (1.1, 4), (1.9, 8), (3, 4)])
def test_long_rows_get_large_workgroups_unless_a_wave_would_be_nearly_empty(waves, warps):
    target = load_target("h100")
    rows = int(waves * target.limits.compute_units * target.preferences.warps_per_unit)
    assert plan_linear(target, 1, rows, 8192).schedule.variants[0].params["warps"] == warps


@pytest.mark.parametrize("name", ["h100", "x86-avx2", "x86-avx512"])
def test_a_dynamic_count_gets_the_variant_of_the_same_static_one(name):
    target = load_target(name)
    table = plan_linear(target, None, 4096, 2048).schedule
    for tokens in range(1, 20):
        (static,) = plan_linear(target, tokens, 4096, 2048).schedule.variants
        assert replace(table.variant_for(tokens), max_tokens=None) == static


def test_a_small_layer_does_not_pay_for_its_call():
    target = load_target("x86-avx2")
    small, large = (plan_linear(target, 1, size, size, overhead=10) for size in (64, 2048))
    assert (small.profitable, large.profitable) == (False, True)
    assert "no more than the 10 µs that a call costs" in small.reason


@pytest.mark.parametrize("in_features", [128, 576, 768])
def test_short_rows_share_a_workgroup(in_features):
    """One for each would take longer to start than to run."""
    (variant,) = plan_linear(load_target("h100"), 1, 50000, in_features).schedule.variants
    assert variant.tile[1] * in_features * 2 >= 4096


@pytest.mark.parametrize(
    ("shape", "dense", "profitable", "max_tokens"),
    [
        ((4096, 14336), 1, True, 16),
        ((1024, 4096), 1, True, 16),
        ((64, 16384), 1, True, 16),
        ((4096, 4096), 0, True, 16),
        ((32000, 128), 1, False, None),
    ],
)
def test_shapes_that_cublas_runs_faster_are_left(shape, dense, profitable, max_tokens):
    plan = plan_linear(load_target("h100"), 1, *shape, dense=dense)
    assert (plan.profitable, plan.max_tokens) == (profitable, max_tokens)


def test_a_weight_stored_in_out_is_left_where_it_was_not_measured():
    assert "stored (in, out)" in plan_linear(load_target("a100"), 1, 4096, 4096, dense=0).reason
