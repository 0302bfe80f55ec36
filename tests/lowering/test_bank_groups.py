"""The NKI library's rule for PSUM banks. Sizes are those of one core."""

import pytest
import torch
from descriptors import extending

import opgraft

UNGROUPED = {"preferences.group_banks": False}


def plan(tokens, intermediate, hidden=4096, target="trainium2", dtype="bf16"):
    sizes = dict(tokens=tokens, hidden=hidden, intermediate=intermediate, dtype=dtype)
    return opgraft.plan("gated_mlp", target=target, **sizes)


@pytest.mark.parametrize(
    ("intermediate", "tokens", "hidden", "ungrouped", "subtiles", "groups"),
    [
        (1024, 512, 4096, 4, 4, [2]),
        (2048, 512, 8192, 2, 4, [2, 2]),
        (2049, 512, 4096, 1, 4, [2, 2, 1]),
        (3072, 4096, 8192, 1, 4, [2, 2, 2]),
        (3584, 512, 8192, 1, 4, [2, 2, 2, 1]),
        (4096, 3072, 3072, 1, 4, [2, 2, 2, 2]),
        (4096, 512, 8192, 1, 4, [2, 2, 2, 2]),
        (4096, 768, 8192, 1, 3, [2, 2, 2, 2]),
        (4096, 768, 4096, 1, 4, [2, 2, 2, 2]),
        (4096, 384, 4096, 1, 3, [2, 2, 2, 2]),
        (4096, 256, 4096, 1, 2, [4, 4]),
        (3584, 256, 4096, 1, 2, [4, 3]),
        (4096, 128, 4096, 1, 1, [8]),
        (4096, 1, 4096, 1, 1, [8]),
    ],
)
def test_subtiles_and_groups(tmp_path, intermediate, tokens, hidden, ungrouped, subtiles, groups):
    chosen = plan(tokens, intermediate, hidden)
    assert (chosen.selected, chosen.params["subtiles"]) == (True, subtiles)
    assert (chosen.params["groups"], chosen.params["tile"][0]) == (groups, 128 * subtiles)
    assert (chosen.resources[0].used, chosen.resources[0].limit) == (subtiles * groups[0], 8)

    old = plan(tokens, intermediate, hidden, extending(tmp_path, "trainium2", UNGROUPED))
    assert (old.params["subtiles"], old.params["groups"]) == (ungrouped, [sum(groups)])


def test_only_groups_reach_past_eight_tiles(tmp_path):
    refused = plan(512, 4097, target=extending(tmp_path, "trainium2", UNGROUPED))
    assert not refused.legal and "more than 8 banks" in refused.reason
    assert plan(512, 4097).params["groups"] == [2, 2, 2, 2, 1]


@pytest.mark.parametrize(
    ("hidden", "dtype", "subtiles"),
    [(16384, "bf16", 4), (32768, "bf16", 3), (16384, "fp32", 2), (65536, "bf16", 1)],
)
def test_the_token_tile_shrinks_to_fit_the_buffer(hidden, dtype, subtiles):
    chosen = plan(2048, 4096, hidden, dtype=dtype)
    assert chosen.params["subtiles"] == subtiles
    assert ("buffer holds" in chosen.reason) == (subtiles < 4)


def test_a_subtile_that_the_buffer_cannot_hold_is_refused():
    refused = plan(512, 4096, hidden=131072)
    assert not refused.legal and "SBUF" in refused.reason


def test_a_model_gets_the_groups_for_each_count_and_no_other_op():
    def mlp(x, gate, up, down):
        return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    x = torch.ones(300, 64)
    weights = [torch.ones(4096, 64), torch.ones(4096, 64), torch.ones(64, 4096)]
    torch._dynamo.mark_dynamic(x, 0)
    report = opgraft.explain(mlp, x, *weights, target="trainium2")
    assert report.fused == {"gated_mlp": 1, "linear": 2}
    schedule = next(site.schedule for site in report.sites if site.fused)
    counts = [schedule.variant_for(n).params["subtiles"] for n in (1, 128, 129, 384, 385, 9000)]
    assert counts == [1, 1, 2, 3, 4, 4]
