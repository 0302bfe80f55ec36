"""Version 1 of each JSON format. Today's has each of its fields, with the same type."""

import json
from pathlib import Path

import msgspec
import pytest
from onnx_graphs import layer, saved

import opgraft

STORED = Path(__file__).with_name("version_1")
TARGET = "x86-avx512"
WRITERS = {
    "plan": lambda _: opgraft.plan(
        "router", target="h100", tokens=64, in_features=4096, out_features=192
    ),
    "report": lambda model: opgraft.explain(model, target=TARGET),
    "benchmark": lambda model: opgraft.benchmark(model, policy="always", budget=0),
    "launch": lambda model: opgraft.emit(
        model, target="webgpu", dims={"N": 2}, output=model.with_name("emitted")
    ),
}


def assert_holds(today, stored, path="$"):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(today[key], value, f"{path}.{key}")
    elif isinstance(stored, list):
        for item in stored[:1]:
            assert_holds(today[0], item, f"{path}[0]")
    else:
        assert type(today) is type(stored), path


@pytest.mark.parametrize("name", WRITERS)
def test_it_opens_and_we_still_write_its_fields(name, tmp_path):
    text = (STORED / f"{name}.json").read_text("utf-8")
    today = WRITERS[name](saved(layer(), tmp_path / "model.onnx"))
    assert_holds(json.loads(today.to_json()), json.loads(text))
    assert msgspec.json.decode(text, type=type(today)).format == 1
