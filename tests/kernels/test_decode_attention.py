from dataclasses import replace

import msgspec
import pytest
import torch
from attention_cases import Case
from devices import DTYPES, HAS_GPU, TRITON_DEVICE
from launching import run_expansion

from opgraft.common.rounding import power_of_two_at_least
from opgraft.declarations.decode_attention import Cache
from opgraft.ir.core import Filling
from opgraft.ir.fused.decode_attention import SWAPPED
from opgraft.ir.fused.norm import NormAttrs
from opgraft.ir.fused.rope import RopeAttrs, Rotated
from opgraft.ir.schedule import Schedule, Spec, Variant
from opgraft.lowering.decode_attention import on_cpu
from opgraft.runtime import launch
from opgraft.targets.catalog import load_target
from opgraft.verify.compare import compare, site_tolerance
from opgraft.verify.torch.float64 import array_of, call_in_float64, same_bits

aten = torch.ops.aten
families = pytest.mark.parametrize("family", ["cpu", "triton"])
ON_ARM = pytest.param("cpu", marks=pytest.mark.arm, id="arm")
also_on_arm = pytest.mark.parametrize("family", ["cpu", "triton", ON_ARM])
CACHES = ("keys", "values")
PLAIN, BIASED = Case(), Case(dtype="fp32", mask="fp32", width=32)
SPLITS = {"cpu": 5, "triton": 3}


def device_of(family):
    return TRITON_DEVICE if family == "triton" else "cpu"


def variant_for(family, case, split_k=1, lanes=16, stages=1):
    if family == "triton":
        params = {"depth": 32, "split_k": split_k, "warps": 4, "dependent_launch": 1}
        height = min(power_of_two_at_least(case.heads // case.groups * case.tokens), 16)
        return Variant("attend", (height, case.width), params | {"stages": stages})
    registers = {"lanes": lanes, "register_tokens": 3, "register_vectors": 3}
    params = {"depth": 32, "cache_line_bytes": 64, "split_k": split_k, "rows_per_task": 1}
    return Variant("attend", (6, case.width), registers | params)


def spec_for(family, case, variant):
    spec = Spec(msgspec.to_builtins(case.attrs), Schedule(family, (variant,)))
    return msgspec.json.encode(spec).decode()


def run_in_place(family, case, operands, variant):
    spec = spec_for(family, case, variant)
    return launch.run_in_place(case.kind.pattern(), list(operands.values()), spec)[0]


def expansion(family, case, operands):
    """Triton rounds the softmax's weights, as the op allows and as torch's own attention does."""

    def call(target, *arguments):
        result = target(*arguments)
        is_softmax = target in (aten.softmax.int, aten._safe_softmax.default)
        rounds = is_softmax and family == "triton"
        return result.to(DTYPES[case.dtype]).float() if rounds else result

    return run_expansion(case.kind, case.attrs, operands, call)


def assert_equivalent(name, ours, original, exact, terms):
    arrays = map(array_of, (ours, original, exact))
    assert not compare(name, *arrays, site_tolerance(terms, on_matrix_units=False)).fault


def check(family, case, variant=None, **given):
    """Returns the result, after holding it and the caches to the op's expansion."""
    operands = case.operands(device_of(family), **given)
    before = {name: tensor.to("cpu", copy=True) for name, tensor in operands.items()}
    originals = expansion(family, case, list(before.values()))
    exact = run_expansion(case.kind, case.attrs, list(before.values()), call_in_float64)
    out = run_in_place(family, case, operands, variant or variant_for(family, case)).cpu()
    assert_equivalent("out", out, originals[0], exact[0], case.length)

    after = {name: tensor.cpu() for name, tensor in operands.items()}
    changed = CACHES * case.writes
    assert all(same_bits(after[name], before[name]) for name in before if name not in changed)
    written = torch.zeros(case.batch, case.length, dtype=torch.bool)
    if case.writes:
        places = case.positions if case.consecutive else before["position"]
        written[torch.arange(case.batch)[:, None], places] = True
    # Products of 16-bit values are exact. Other sums depend on their order and on fused steps.
    inexact = case.key_norm or (case.rope and case.projections == "fp32"), case.value_norm
    for at, name in enumerate(changed):
        caches = [after[name], originals[1 + at], exact[1 + at]]
        caches = [tensor if case.tokens_first else tensor.permute(SWAPPED) for tensor in caches]
        if inexact[at]:
            assert_equivalent(name, *(tensor[written] for tensor in caches), case.width)
            caches = [tensor[~written] for tensor in caches]
        assert same_bits(caches[0], caches[1])
    return out


def rope(dtype, pairs, starts=(0, 0), **named):
    return RopeAttrs(tuple(Rotated(dtype, start) for start in starts), pairs, **named)


QWEN3 = NormAttrs("bf16", 1e-6, weight=True, round_normed="bf16")
GEMMA = NormAttrs("bf16", 1e-6, weight=True, one_plus_weight="fp32")
FORMS = {
    "llama": Case(rope=rope("bf16", 32), table_width=64, heads=9, groups=3, batch=1),
    "qwen3": Case(width=128, rope=rope("bf16", 64), query_norm=QWEN3, key_norm=QWEN3, tokens=2),
    "gemma": Case(
        width=256,
        groups=1,
        heads=4,
        rope=rope("bf16", 128),
        table_width=256,
        query_norm=GEMMA,
        key_norm=GEMMA,
        mask="bf16",
        consecutive=True,
    ),
    "partial_rope": Case(
        dtype="fp16",
        width=80,
        heads=2,
        tokens=3,
        rope=rope("fp16", 10),
        mask="fp16",
        position=torch.int32,
        layout="sliced",
    ),
    "interleaved_rope_and_tokens_first": Case(
        rope=rope("bf16", 32, reads="interleaved", writes="interleaved"),
        tokens=5,
        tokens_first=True,
        consecutive=True,
        position=torch.int32,
        mask=Filling(where=True, number=-1e9),
    ),
    "narrower_values_and_a_rotated_end": Case(
        width=48,
        value_width=20,
        rope=rope("fp32", 8, (32, 32), reads="interleaved", signs=(1, -1)),
        table_width=16,
        projections="fp32",
        tokens=2,
        layout="stepped",
    ),
    "wider_values_and_no_mask": Case(
        dtype="fp32",
        width=7,
        value_width=72,
        mask=None,
        key_norm=NormAttrs("fp32"),
        tokens=3,
        layout="transposed",
    ),
    "capped_scores": Case(cap=1.5, mask="bf16", value_norm=NormAttrs("bf16", 1e-6)),
    "norms_over_all_heads": Case(
        width=24,
        tokens=3,
        rope=rope("bf16", 12),
        query_norm=QWEN3,
        key_norm=GEMMA,
        norms_span_heads=True,
    ),
    "a_position_for_each_row": Case(tokens=2, by_row=True, tokens_first=True),
    "a_first_position_for_each_row": Case(batch=3, tokens=2, by_row=True, consecutive=True),
    "only_read": Case(writes=False, mask=None, heads=2),
    "only_read_after_a_norm_and_a_rotation": Case(
        writes=False, rope=rope("bf16", 32, (0,)), query_norm=QWEN3, tokens=2
    ),
}


@also_on_arm
@pytest.mark.parametrize(("number", "name"), list(enumerate(FORMS)), ids=list(FORMS))
def test_each_form_of_attention(family, number, name):
    case = FORMS[name]
    check(family, case, variant_for(family, case, 1 + number % 2, lanes=(16, 8, 4)[number % 3]))


@families
@pytest.mark.parametrize(
    ("heads", "groups", "tokens"),
    [(6, 2, 1), (8, 1, 1), (3, 3, 1), (4, 2, 2), (5, 1, 7), (2, 1, 16), (2, 1, 19), (17, 17, 1)],
)
def test_any_count_of_heads_and_tokens(family, heads, groups, tokens):
    check(family, replace(PLAIN, batch=1, heads=heads, groups=groups, tokens=tokens))


@families
@pytest.mark.parametrize("length", [1, 16, 33])
def test_a_short_cache_that_is_full(family, length):
    check(family, replace(BIASED, batch=1, length=length, first_position=length - 1))


def left_padded(case):
    return case.causal & (torch.arange(case.length) >= torch.tensor([3, 37]).view(2, 1, 1, 1))


def windowed(case):
    return case.causal & (torch.arange(case.length) > case.positions[:, None] - 9)


def with_holes(case):
    """One of them is a whole block."""
    cached = torch.arange(case.length)
    return (torch.rand(case.causal.shape) < 0.5) & ((cached < 5) | (cached > 68)) | (cached == 1)


def for_each_head(case):
    starts = 8 * torch.arange(case.heads).view(-1, 1, 1)
    return case.causal & (torch.arange(case.length) >= starts)


def shared_by_all(case):
    return case.causal[0, 0, 0]


@also_on_arm
@pytest.mark.parametrize("case", [PLAIN, BIASED], ids=["booleans", "biases"])
@pytest.mark.parametrize("seen", [left_padded, windowed, with_holes, for_each_head, shared_by_all])
def test_each_pattern_of_mask(family, case, seen):
    """With three slices, each of Triton's workgroups has one block."""
    case = replace(case, tokens=2)
    variant = variant_for(family, case, 1 if case.mask == "fp32" and seen is windowed else 3)
    check(family, case, variant, mask=case.mask_for(seen(case)))


@families
def test_a_bias_that_is_the_same_for_all_keys(family):
    check(family, BIASED, mask=torch.randn(2, 1, 1, 1))


@families
@pytest.mark.parametrize("empty_is_zero", [False, True])
@pytest.mark.parametrize("split", [False, True])
def test_a_query_that_sees_nothing(family, empty_is_zero, split):
    case = replace(PLAIN, tokens=2, empty_is_zero=empty_is_zero)
    seen = case.causal
    seen[1, :, 0] = False
    out = check(family, case, variant_for(family, case, SPLITS[family] if split else 1), mask=seen)
    assert (out[1, :, 0] == 0).all() if empty_is_zero else out[1, :, 0].isnan().all()


@families
@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize("hidden", [torch.finfo(torch.float32).min, -65504.0, -1e4])
def test_a_finite_bias_hides_keys_only_from_a_query_that_sees_others(family, hidden, split_k):
    case = replace(BIASED, tokens=2)
    seen = left_padded(case)
    seen[1, :, 0] = False
    # The scores must survive being added to such a bias.
    x = torch.randn(2, 6, 2, 32) * seen.any(-1, keepdim=True)
    out = check(
        family, case, variant_for(family, case, split_k), x=x, mask=case.mask_for(seen, hidden)
    )
    assert out.isfinite().all()


@also_on_arm
def test_a_nan_in_a_bias_reaches_only_its_own_query(family):
    mask = BIASED.mask_for(BIASED.causal)
    mask[0, ..., -1] = torch.nan
    out = check(family, BIASED, mask=mask)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


@also_on_arm
def test_scores_far_apart_do_not_overflow(family):
    check(family, PLAIN, x=(100 * torch.randn(2, 6, 1, 64)).bfloat16())


@families
@pytest.mark.parametrize("split_k", [1, 3])
def test_what_the_mask_hides_at_either_end_is_not_read(family, split_k):
    operands = PLAIN.operands(device_of(family), mask=windowed(PLAIN))
    variant = variant_for(family, PLAIN, split_k)
    expected = run_in_place(family, PLAIN, operands, variant)
    for name in CACHES:
        operands[name].masked_fill_(~operands["mask"].mT, torch.nan)
    assert same_bits(run_in_place(family, PLAIN, operands, variant), expected)


@also_on_arm
@pytest.mark.parametrize(("length", "first_position"), [(2100, 2080), (300, 0), (300, 150)])
def test_slices_of_a_long_cache_of_which_some_may_be_empty(family, length, first_position):
    case = Case(batch=1, heads=3, groups=1, tokens=2, length=length, first_position=first_position)
    check(family, case, variant_for(family, case, SPLITS[family]))


@pytest.mark.parametrize("case", [PLAIN, BIASED], ids=["booleans", "biases"])
@pytest.mark.parametrize(("first_position", "split_k"), [(0, 1), (150, 3), (290, 1)])
def test_a_pipelined_loop_reads_the_keys_that_were_just_written(case, first_position, split_k):
    case = replace(case, batch=1, tokens=2, length=300, first_position=first_position)
    check("triton", case, variant_for("triton", case, split_k, stages=3))


@families
def test_slices_give_the_same_bits_each_time_and_on_any_number_of_threads(family):
    case, threads = replace(PLAIN, batch=1), torch.get_num_threads()
    operands, variant = case.operands(device_of(family)), variant_for(family, case, SPLITS[family])
    first = run_in_place(family, case, operands, variant)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert same_bits(run_in_place(family, case, operands, variant), first)
    finally:
        torch.set_num_threads(threads)


@families
def test_listed_positions_come_in_any_order_and_may_count_from_the_end(family):
    case = replace(PLAIN, tokens=4)
    check(family, case, position=torch.tensor([74, -75, 20, -2]), mask=torch.ones(75) > 0)


@families
def test_consecutive_positions_may_count_from_the_end(family):
    check(family, replace(FORMS["interleaved_rope_and_tokens_first"], first_position=-2))


@families
def test_run_returns_new_caches_and_leaves_its_operands_alone(family):
    operands = list(PLAIN.operands(device_of(family)).values())
    before = [tensor.to("cpu", copy=True) for tensor in operands]
    spec = spec_for(family, PLAIN, variant_for(family, PLAIN))
    _, *caches = launch.run("decode_attention", operands, spec)
    expected = [*before, *expansion(family, PLAIN, before)[1:]]
    for ours, theirs in zip(operands + caches, expected, strict=True):
        assert same_bits(ours.cpu(), theirs)


OUTSIDE = [75, -76, 2**32 + 5, 2**63 - 1, -(2**63)]


def with_margins(operands):
    """Makes the caches parts of larger tensors, and returns those."""
    larger = [torch.nn.functional.pad(operands[name], (0, 0, 2, 2)) for name in CACHES]
    operands.update({name: t[:, :, 2:-2] for name, t in zip(CACHES, larger, strict=True)})
    return larger


@pytest.mark.parametrize(
    ("case", "position"),
    [
        *((replace(PLAIN, tokens=2), [3, outside]) for outside in OUTSIDE),
        *((replace(PLAIN, tokens=2, consecutive=True), outside) for outside in (74, *OUTSIDE)),
    ],
)
def test_a_position_outside_the_cache_is_an_error_and_nothing_is_written(case, position):
    operands = case.operands("cpu", position=torch.tensor(position))
    larger = with_margins(operands)
    before = [tensor.clone() for tensor in larger]
    with pytest.raises(RuntimeError, match="a token's position is outside the cache"):
        run_in_place("cpu", case, operands, variant_for("cpu", case))
    assert all(map(same_bits, larger, before))


@pytest.mark.skipif(HAS_GPU, reason="a failed assertion ends the GPU's context")
@pytest.mark.parametrize("position", OUTSIDE)
def test_triton_writes_nothing_for_a_position_outside_the_cache(position):
    operands = PLAIN.operands("cpu", position=torch.tensor([position]))
    larger = with_margins(operands)
    before = [tensor.clone() for tensor in larger]
    run_in_place("triton", PLAIN, operands, variant_for("triton", PLAIN))
    assert all(map(same_bits, larger, before))


@pytest.mark.parametrize(
    ("target", "tokens"), [("generic-cpu", 1), ("x86-avx2", 4), ("x86-avx512", 16)]
)
def test_a_planned_cpu_variant_is_right_at_any_token_count(target, tokens):
    variant = on_cpu(Cache(2, 2, 3, 600, 64, 64), 2, load_target(target), tokens).variant
    for count in (1, tokens, 50):
        check("cpu", Case(length=600, first_position=500, tokens=count), variant)


@families
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("place", [0, 74])
def test_a_key_behind_a_large_finite_bias_wins_if_its_score_is_larger(family, dtype, place):
    case = Case(batch=1, heads=1, groups=1, dtype=dtype, mask=dtype)
    x = torch.zeros(1, 1, 1, 64, dtype=DTYPES[dtype]).index_fill(-1, torch.tensor(0), 800)
    mask = case.mask_for(case.causal).index_fill(-1, torch.tensor(place), -70_000)
    operands = case.operands(device_of(family), x=x, mask=mask)
    operands["keys"][0, 0, place, 0] = 900  # A score of 90,000.
    out = run_in_place(family, case, operands, variant_for(family, case))
    assert torch.equal(out[0, 0, 0], operands["values"][0, 0, place])


@families
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_lowest_value_of_a_masks_type_hides_a_key(family, dtype):
    case = replace(PLAIN, dtype=dtype, mask=dtype)
    mask = case.mask_for(case.causal, torch.finfo(DTYPES[dtype]).min)
    operands = case.operands(device_of(family), mask=mask)
    operands["values"][:, :, -1] = torch.nan
    assert run_in_place(family, case, operands, variant_for(family, case)).isfinite().all()
