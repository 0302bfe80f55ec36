"""hipBLASLt's examples for wave-split-K. Shapes are (outputs, inputs)."""

import pytest
import torch
from descriptors import extending

import opgraft

IN_RANGE = [(2048, 2048), (6144, 2048), (4096, 2048), (6144, 4096), (16384, 2048)]
TILES = {1: (2, 2), 2: (2, 2), 3: (1, 4), 4: (1, 4)}


def plan(tokens, shape=(4096, 2048), target="mi355x", **more):
    sizes = dict(tokens=tokens, out_features=shape[0], in_features=shape[1])
    return opgraft.plan("linear", target=target, **sizes, **more)


@pytest.mark.parametrize("tokens", TILES)
@pytest.mark.parametrize("shape", [*IN_RANGE, (1024, 4096), (32768, 1024), (9, 8)])
def test_a_shape_in_range_gets_the_tile_of_its_token_count(shape, tokens):
    chosen = plan(tokens, shape)
    assert (chosen.selected, chosen.rule) == (True, "wave-split-K")
    assert (chosen.params["rows_per_wave"], chosen.params["unroll"]) == TILES[tokens]
    assert (chosen.workgroup, chosen.grid) == ((64, 16, 1), (256, 1, 1))
    assert 2 * chosen.params["stage_elements"] == 128 * 1024


@pytest.mark.parametrize("tokens", TILES)
@pytest.mark.parametrize("shape", [(2624, 6144), (6144, 16384), (4096, 4104)])
def test_a_longer_row_can_run_but_is_not_the_default(shape, tokens):
    chosen = plan(tokens, shape)
    assert (chosen.selected, chosen.kernel) == (False, "wave_split_k")
    assert "can run it" in chosen.reason and "4096 input channels" in chosen.reason


@pytest.mark.parametrize(
    ("tokens", "shape", "more", "cause"),
    [
        (5, (4096, 2048), {}, "used past 4"),
        (0, (4096, 2048), {}, "at least one token"),
        (1, (8, 2048), {}, "at least 9 output channels"),
        (1, (4096, 2044), {}, "a multiple of 8"),
        (2, (4096, 2048), {"bias": True}, "no bias"),
        (2, (4096, 2048), {"activation": "gelu"}, "no step after"),
        (2, (4096, 2048), {"dtype": "fp16"}, "bf16 only"),
        (1, (4096, 2048), {"target": "mi300x"}, "bf16 dot instruction"),
    ],
)
def test_what_it_cannot_run_falls_back(tokens, shape, more, cause):
    chosen = plan(tokens, shape, **more)
    assert not chosen.selected and cause in chosen.reason
    assert plan(tokens, shape, policy="always", **more).kernel in ("multiply_sum", "matrix_units")


@pytest.mark.parametrize(
    ("outputs", "tokens", "inputs"),
    [
        *[(9, 1, 8), (10, 2, 64), (11, 3, 64), (257, 3, 520), (2624, 4, 6144), (16384, 4, 2048)],
        *[(6144, 3, 16384), (6144, 4, 16384), (4096, 3, 24576), (4096, 4, 20480)],
    ],
)
def test_it_can_be_forced_on_any_length(outputs, tokens, inputs):
    chosen = plan(tokens, (outputs, inputs), policy="always")
    assert (chosen.selected, chosen.kernel) == (True, "wave_split_k")


@pytest.mark.parametrize(
    ("tokens", "inputs", "staged"),
    [(1, 73728, 65536), (2, 36864, 65536), (4, 24576, 65536), (4, 4096, 16384), (3, 520, 1560)],
)
def test_the_activation_is_staged_as_far_as_the_budget_goes(tokens, inputs, staged):
    chosen = plan(tokens, (4096, inputs), policy="always")
    (shared,) = (use for use in chosen.resources if "shared" in use.resource)
    assert (chosen.kernel, shared.used) == ("wave_split_k", 2 * staged)


@pytest.mark.parametrize(
    ("cap", "workgroups"), [(None, 256), (64, 64), (128, 128), (48, 48), (999, 256)]
)
def test_a_cap_lowers_the_grid_and_its_stride_alike(cap, workgroups):
    chosen = plan(1, max_compute_units=cap)
    assert (chosen.grid, chosen.params["workgroups"]) == ((workgroups, 1, 1), workgroups)


@pytest.mark.parametrize(
    ("function", "selected"),
    [
        (lambda x, w, c: x[:, :64] @ w.T, True),
        (lambda x, w, c: torch.addmm(c, x[:, :64], w.T, beta=0.5, alpha=2), True),
        (lambda x, w, c: x[:, ::2] @ w.T, False),
        (lambda x, w, c: x[:, :32] @ w, False),
        (lambda x, w, c: torch.bmm(x.view(2, 2, 64), w.view(2, 64, 16)), False),
    ],
    ids=["sliced activation", "beta", "stepped activation", "stored (in, out)", "batch of 2"],
)
def test_layouts_and_addends_in_a_graph(function, selected):
    inputs = (torch.randn(shape).bfloat16() for shape in ((2, 128), (32, 64), (2, 32)))
    report = opgraft.explain(function, *inputs, target="mi355x")
    kernels = [site.schedule.variants[0].kernel for site in report.sites if site.fused]
    assert kernels == ["wave_split_k"] * selected, report


def test_a_dynamic_count_gets_each_tile_at_its_count():
    layer = torch.nn.Linear(64, 32, bias=False).bfloat16()
    report = opgraft.explain(layer, torch.ones(3, 64).bfloat16(), target="mi355x", dynamic=True)
    rows = [report.sites[0].schedule.variant_for(tokens).params for tokens in TILES]
    assert [(row["rows_per_wave"], row["unroll"]) for row in rows] == list(TILES.values())


def test_the_rule_follows_the_fields(tmp_path):
    changes = {"limits.bf16_dot": True, "limits.threads_per_workgroup": 512}
    chosen = plan(1, target=extending(tmp_path, "mi300x", changes))
    assert (chosen.selected, chosen.workgroup, chosen.grid) == (True, (64, 8, 1), (304, 1, 1))
    assert 2 * chosen.params["stage_elements"] == 64 * 1024


def test_false_takes_the_rule_away(tmp_path):
    general = plan(1, target=extending(tmp_path, "mi300x", {"preferences.wave_split": False}))
    assert (general.selected, general.kernel) == (True, "multiply_sum")


@pytest.mark.parametrize(
    ("width", "threads", "elements"),
    [
        *[(512, 64, 8), (1024, 128, 8), (2048, 256, 8), (4096, 256, 16), (5376, 256, 24)],
        *[(6144, 256, 24), (8192, 256, 32)],
        (8200, 1024, 16),
    ],
)
def test_aiters_blocks_for_a_norm_end_at_8192(width, threads, elements):
    chosen = opgraft.plan("rms_norm", target="mi355x", tokens=4, hidden=width, weight_dtype="fp32")
    assert (chosen.workgroup[0], chosen.params["elements_per_thread"]) == (threads, elements)
