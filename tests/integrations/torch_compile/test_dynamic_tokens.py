import pytest
import torch
from devices import DEVICES
from entries import entry, written
from grafting import assert_as_accurate_as_eager

import opgraft


def compiled_layer(device, dynamic=None, policy="profitable"):
    layer = torch.nn.Linear(2048, 2048, device=device, dtype=torch.bfloat16)
    target = "h100" if device == "cuda" else "x86-avx2"
    options = {"target": target, "policy": policy, "mode": "reduce-overhead", "strict": True}
    compiled = torch.compile(layer, backend="opgraft", options=options, dynamic=dynamic)

    def call(tokens, mark=lambda x: None):
        """Returns the reports of the graphs that the call compiled."""
        x = torch.randn(tokens, 2048, device=device, dtype=torch.bfloat16)
        mark(x)
        known = len(opgraft.reports())
        assert_as_accurate_as_eager(compiled(x), layer, x)
        return opgraft.reports()[known:]

    return call


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("first", [3, 300])
def test_one_guard_splits_few_tokens_from_many(device, first):
    # Twice, since the guard must also come back from Inductor's cache.
    for _ in range(2):
        torch.compiler.reset()
        call = compiled_layer(device, dynamic=True)
        reports = {tokens: call(tokens) for tokens in (first, 303 - first)}
        assert reports[3][0].fused == {"linear": 1}
        assert reports[300][0].sites[0].reason.startswith("it has 300 tokens")
        assert [call(tokens) for tokens in (2, 5, 16, 17, 40)] == [[]] * 5
    assert call(1)[0].fused == {"linear": 1}
    assert len(call(0)) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_policy_always_adds_no_guard(device):
    call = compiled_layer(device, dynamic=True, policy="always")
    (report,) = call(2)
    assert report.fused == {"linear": 1}
    assert len(report.sites[0].schedule.variants) > 1
    assert [call(tokens) for tokens in (16, 17, 70)] == [[]] * 3


def test_a_marked_range_is_never_narrowed_even_by_a_cached_graph():
    (cached,) = compiled_layer("cpu")(3, lambda x: torch._dynamo.mark_dynamic(x, 0))
    assert cached.fused == {"linear": 1}
    torch.compiler.reset()
    (report,) = compiled_layer("cpu")(3, lambda x: torch._dynamo.mark_dynamic(x, 0, min=2, max=99))
    assert "cannot be held to 16 by a guard" in report.sites[0].reason


@pytest.mark.parametrize("bounds", [{}, {"min": 2, "max": 8}])
def test_a_marked_size_is_grafted(bounds):
    (report,) = compiled_layer("cpu")(3, lambda x: torch._dynamo.mark_dynamic(x, 0, **bounds))
    assert report.fused == {"linear": 1}


def grafted_by_count(tmp_path, counts, marked=False):
    """The rule grafts up to 16 tokens. The entries for 8 and 40 contradict it."""
    sizes, verdicts = dict(in_features=512, out_features=512), {4: 1, 8: 0, 40: 1, 256: 0}
    entries = [
        entry(
            "linear", "x86-avx2", sizes | {"tokens": n}, "dot_rows", ("original", "opgraft")[wins]
        )
        for n, wins in verdicts.items()
    ]
    options = {
        "target": "x86-avx2",
        "tuning": written(tmp_path / "t.json", *entries),
        "strict": True,
    }
    layer, before = torch.nn.Linear(512, 512, bias=False).bfloat16(), len(opgraft.reports())
    compiled = torch.compile(layer, backend="opgraft", dynamic=True, options=options)
    grafted = {}
    for count in counts:
        x = torch.randn(1, count, 512).bfloat16()
        if marked:
            torch._dynamo.mark_dynamic(x, 1)
        assert_as_accurate_as_eager(compiled(x), layer, x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(x)
        grafted[count] = any(event.name == "opgraft::linear" for event in profile.events())
    return grafted, len(opgraft.reports()) - before


@pytest.mark.parametrize("counts", [(256, 4, 8, 40, 9, 41), (8, 40, 4, 256, 41, 9)])
def test_each_count_follows_its_entry_or_the_rule_whichever_call_came_first(tmp_path, counts):
    expected = {4: True, 8: False, 9: True, 40: True, 41: False, 256: False}
    assert grafted_by_count(tmp_path, counts) == (expected, 4)


def test_a_marked_size_is_never_pinned_by_an_entry(tmp_path):
    assert grafted_by_count(tmp_path, (8, 40, 4), marked=True) == ({8: True, 40: False, 4: True}, 2)
    assert "No guard can set" in opgraft.reports()[-1].sites[0].reason
