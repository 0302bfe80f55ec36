"""Real runs of the tuner. Which candidate wins depends on the machine, so no test assumes it."""

import contextlib
from unittest import mock

import pytest
import quantised_layers
import torch
from both_hosts import without_codegen
from devices import DEVICES
from entries import entry, written
from zoo import ZOO

import opgraft
from opgraft.autotune import torch_sites
from opgraft.autotune.search import Candidates
from opgraft.lowering.tuning.file import load_tuning
from opgraft.runtime import launch
from opgraft.targets.detect_cpu import cpu_features


def only_two_candidates():
    take, given = Candidates.take, {}

    def take_once(self, count):
        return [] if self in given else given.setdefault(self, take(self, 2))

    return mock.patch.object(Candidates, "take", take_once)


def two_layers(device="cpu"):
    layers = (torch.nn.Linear(96, 96, dtype=torch.bfloat16, device=device) for _ in range(2))
    return torch.nn.Sequential(*layers), torch.randn(1, 3, 96, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_its_entry_joins_the_others_and_decides_the_compiled_graph(tmp_path, device):
    other = entry("linear", "mi355x", dict(tokens=1, in_features=8, out_features=9), "wave_split_k")
    (model, x), file = two_layers(device), written(tmp_path / "my tuning.json", other)
    with only_two_candidates():
        report = opgraft.tune(model, x, output=file, budget=600)
    (site,) = report.sites
    assert (site.count, site.timed, site.exhausted, report.notes) == (2, 3, True, [])
    assert site.entry.tokens == 3 and site.entry.tuned_us <= site.entry.untuned_us
    assert site.entry.original_us > 0 and "all 3 candidates" in str(report)
    stored = load_tuning(file).entries
    assert len(stored) == 2 and other in stored and site.entry in stored
    assert [path.name for path in tmp_path.iterdir()] == [file.name]

    checked = opgraft.testing.assert_equivalent(model, x, tuning=file)
    assert all(s.reason.endswith("and it is tuned") for s in checked.sites)
    assert opgraft.explain(model, x, tuning=file).fused["linear"] == 2 * (
        site.entry.faster == "opgraft"
    )


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.exhaustive), True])
@pytest.mark.parametrize(
    "family",
    ["llama", *(pytest.param(f, marks=pytest.mark.exhaustive) for f in ZOO if f != "llama")],
)
def test_every_site_that_the_backend_grafts_finds_its_entry(tmp_path, family, dynamic):
    model, inputs = ZOO[family].build(torch.bfloat16), ZOO[family].inputs(3, torch.bfloat16)
    options = {"policy": "always", "tuning": tmp_path / "tuning.json", "strict": True}
    with (
        mock.patch.object(Candidates, "take", return_value=[]),
        mock.patch.object(torch_sites._Bench, "host_timer", return_value=lambda: 1e-5),
    ):
        # Under dynamic shapes T5's layers merge otherwise, and a scale becomes an operand.
        # For the other families, static entries serve.
        given = {"policy": "always", "dynamic": dynamic and family in ("t5", "cohere", "gemma4")}
        assert not opgraft.tune(model, *inputs, output=options["tuning"], budget=900, **given).notes
    with without_codegen() if family == "llama" and dynamic else contextlib.nullcontext():
        torch.compile(model, backend="opgraft", options=options, dynamic=dynamic)(*inputs)
    grafted = [site for site in opgraft.reports()[-1].sites if site.fused]
    assert (
        grafted and [site for site in grafted if not site.reason.endswith("and it is tuned")] == []
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mxfp4", "fp8_in_blocks"])
def test_a_quantised_layer_has_an_entry_of_its_own(tmp_path, name, device):
    with torch.device(device):
        model, x = quantised_layers.layer(name), torch.randn(1, 256).bfloat16()
        dense = torch.nn.Linear(256, model(x).shape[-1], False, dtype=x.dtype)
    with only_two_candidates():
        report = opgraft.tune(model, x, output=(file := tmp_path / "tuning.json"), budget=600)
    assert ([site.timed for site in report.sites], report.notes) == ([3], [])
    for own in (model, dense):
        with without_codegen():
            (site,) = opgraft.testing.assert_equivalent(own, x, tuning=file).sites
        assert site.reason.endswith("and it is tuned") == (own is model)


def test_timing_for_a_target_that_is_not_this_device_warns(tmp_path):
    other = "x86-avx2" if "asimd" in cpu_features() else "arm-neon"
    with pytest.warns(UserWarning, match=f"for {other}, and this is another device"):
        opgraft.tune(*two_layers(), output=tmp_path / "tuning.json", target=other, budget=0.01)


def test_a_candidate_that_writes_nothing_is_dropped(tmp_path):
    launcher, variants = launch.cpu.launcher, []

    def idle_but_for_the_rule(call):
        variants.append(call.kernel)
        return launcher(call) if call.kernel == variants[0] else lambda _: None

    launch._bound.cache_clear()
    with (
        only_two_candidates(),
        mock.patch.object(launch.cpu, "launcher", idle_but_for_the_rule),
        pytest.warns(UserWarning, match="2 candidates of the linear at 0 were wrong"),
    ):
        (site,) = opgraft.tune(*two_layers(), output=tmp_path / "tuning.json", budget=600).sites
    launch._bound.cache_clear()
    assert site.timed == 1 and site.entry.tuned_us == site.entry.untuned_us


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"budget": 0}, "the budget is 0"),
        ({"budget": float("nan")}, "the budget is nan"),
        ({"target": "h100"}, "needs the real device"),
        ({"target": "trainium2"}, "times CPU and Triton kernels"),
        ({"disable": ["linear"]}, "no site"),
        ({"dims": {"tokens": 1}}, "for ONNX files"),
    ],
)
def test_a_bad_request_writes_nothing(tmp_path, given, cause):
    with pytest.raises(ValueError, match=cause):
        opgraft.tune(*two_layers(), output=tmp_path / "tuning.json", **given)
    assert not list(tmp_path.iterdir())


def test_another_kind_of_file_is_not_written_over(tmp_path):
    (file := tmp_path / "config.json").write_text('{"hidden_size": 8}')
    with pytest.raises(ValueError, match=r"config\.json"):
        opgraft.tune(*two_layers(), output=file)
    assert file.read_text() == '{"hidden_size": 8}'
