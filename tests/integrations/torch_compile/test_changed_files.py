"""A descriptor or a tuning file that changes gives new kernels, with no reset in between."""

from unittest import mock

import pytest
import torch
from descriptors import extending
from devices import device_of
from entries import entry, written
from grafting import assert_as_accurate_as_eager

import opgraft
from opgraft.integrations.torch_compile import direct_calls
from opgraft.runtime import launch
from opgraft.targets.catalog import as_toml, load_target

SIZES = dict(tokens=1, in_features=2048, out_features=24)


class Compiled:
    def __init__(self, device, **options):
        self.layer = torch.nn.Linear(2048, 24, bias=False, dtype=torch.bfloat16, device=device)
        self.x = torch.randn(1, 2048, dtype=torch.bfloat16, device=device)
        options = {"policy": "always", "strict": True, **options}
        self.run = torch.compile(self.layer, backend="opgraft", options=options)

    def launched(self):
        """The variant that a call binds its kernel for."""
        launch._bound.cache_clear()
        direct_calls.forget()
        with mock.patch.object(launch, "kernel_for", wraps=launch.kernel_for) as spy:
            assert_as_accurate_as_eager(self.run(self.x), self.layer, self.x)
        return spy.call_args and spy.call_args.args[2]


@pytest.mark.parametrize(
    ("name", "old", "new", "param", "values"),
    [
        ("h100", "threads_per_workgroup = 1024", "threads_per_workgroup = 64", "warps", [8, 2]),
        ("x86-avx2", "lanes = 8", "lanes = 4", "lanes", [8, 4]),
    ],
)
def test_editing_a_limit_in_a_copy_changes_the_launch(tmp_path, name, old, new, param, values):
    (file := tmp_path / "my card.toml").write_text(as_toml(load_target(name)))
    compiled = Compiled(device_of(name), target=str(file))
    before = compiled.launched()
    file.write_text(file.read_text().replace(old, new))
    assert [variant.params[param] for variant in (before, compiled.launched())] == values


def test_only_other_content_in_any_file_of_the_chain_compiles_again(tmp_path):
    base = extending(tmp_path, "x86-avx2", {}, "base.toml")
    compiled = Compiled("cpu", target=extending(tmp_path, "base.toml", {}))
    first, graphs = compiled.launched(), len(opgraft.reports())
    text = base.read_text()
    base.unlink()
    assert compiled.launched() == first
    base.touch()
    assert compiled.launched() == first
    base.write_text(text)
    assert compiled.launched() == first and len(opgraft.reports()) == graphs
    base.write_text(f"{text}\nlimits.lanes = 4")
    assert compiled.launched() != first


def test_a_new_entry_changes_the_graph(tmp_path):
    ours = entry("linear", "x86-avx2", SIZES, "dot_rows", register_channels=2)
    file = written(tmp_path / "tuning.json", ours)
    compiled = Compiled("cpu", target="x86-avx2", tuning=file, policy="profitable")
    assert compiled.launched().params["register_channels"] == 2
    written(file, entry("linear", "x86-avx2", SIZES, "dot_rows", "original"))
    assert not compiled.launched()
    assert "the original is faster" in opgraft.reports()[-1].sites[0].reason
