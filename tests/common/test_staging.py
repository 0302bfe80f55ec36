"""No output takes the place of an input, and no failure leaves a part of one."""

import os
import re
from unittest import mock

import numpy as np
import pytest
import torch
from commands import assert_refused, invoke
from descriptors import extending
from onnx_graphs import layer, normal, saved

import opgraft
from opgraft.runtime.cpp_build import BuildError, build_library
from opgraft.testing import NotEquivalent, assert_equivalent

WRITERS = {
    "explain --html": lambda path: ("explain", "old.onnx", "--html", path),
    "rewrite --html": lambda path: ("rewrite", "old.onnx", "-o", "new.onnx", "--html", path),
    "rewrite": lambda path: ("rewrite", "old.onnx", "-o", path),
    "tune": lambda path: ("tune", "first.onnx", "-o", path),
    "library": lambda path: ("library", "old.onnx", "-o", path),
}
SPELLINGS = {
    "plain": lambda path: path,
    "roundabout": lambda path: path.parent / ".." / path.parent.name / path.name,
    "a link": lambda path: (link := path.with_name("link")).symlink_to(path) or link,
    "a hard link": lambda path: (link := path.with_name("link")).hardlink_to(path) or link,
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opgraft.rewrite(saved(layer(), tmp_path / "first.onnx", external=True), "old.onnx")
    (tmp_path / "tuning.json").write_text('{"format": 1}')
    np.savez("x.npz", x=normal(3, 48))
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def full_disk():
    return mock.patch.object(os, "fsync", side_effect=OSError(28, "No space left on device"))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("writer", WRITERS)
def test_no_command_writes_over_anything_that_it_reads(folder, writer, spelling):
    target = folder / extending(folder, "x86-avx2", {"limits.cores": 3})
    options = ["--tuning", "tuning.json", "--target", target]
    inputs = [folder / "old.onnx.data", folder / "tuning.json", target]
    if writer.startswith("rewrite"):
        options, inputs = [*options, "--verify", "--inputs", "x.npz"], [*inputs, folder / "x.npz"]
    if writer == "tune":
        options, inputs = options[2:], [folder / "first.onnx", *folder.glob("first.onnx?*"), target]
    # A rewrite may take its source's place.
    for path in inputs + [folder / "old.onnx"] * (writer != "rewrite"):
        (folder / "link").unlink(missing_ok=True)
        place, before = SPELLINGS[spelling](path), contents(folder)
        result = invoke(*WRITERS[writer](place), *options)
        assert result.exit_code == 2 and contents(folder).items() >= before.items(), result.output
        assert re.search("cannot write|a model's name|not a valid tuning file", result.stderr)


def test_a_page_replaces_neither_models_weights(folder):
    assert_refused(invoke(*WRITERS["rewrite --html"]("new.onnx.data")), "new model's weights")
    with pytest.raises(ValueError, match="holds the source's weights"):
        opgraft.explain("old.onnx").to_html("old.onnx.data")
    assert opgraft.testing.verify("first.onnx", "new.onnx")


def test_nor_a_saved_program(folder):
    torch.export.save(torch.export.export(torch.nn.Linear(8, 8), (torch.ones(1, 8),)), "a.pt2")
    with pytest.raises(ValueError, match="it is the model"):
        opgraft.explain("a.pt2").to_html("a.pt2")
    with pytest.raises(ValueError, match=r"cannot write tuning\.json"):
        opgraft.rewrite("a.pt2", "tuning.json", tuning="tuning.json")


def test_a_reproducer_does_not_replace_the_model_that_it_is_from(folder):
    source = saved(layer(w=normal(48, 40)), folder / "original.onnx")
    before, lossy = contents(folder), "opgraft.hosts.onnx.tensors.holds_exactly"
    with (
        mock.patch(lossy, return_value=True),
        pytest.raises(NotEquivalent, match=r"(?s)wrong result.*no reproducer.*an input"),
    ):
        assert_equivalent(source, reproducer=folder)
    assert contents(folder) == before


def test_emit_does_not_replace_a_model_that_an_earlier_run_has_named(folder):
    (name, *_) = opgraft.emit("first.onnx", output="kernels", target="webgpu").files
    source = saved(layer(), folder / "kernels" / name)
    with pytest.raises(ValueError, match="it is the model"):
        opgraft.emit(source, output="kernels", target="webgpu")
    assert opgraft.explain(source).fused


def test_a_full_disk_leaves_the_earlier_page_whole(folder):
    (folder / "report.html").write_text("earlier")
    before = contents(folder)
    with full_disk():
        assert_refused(invoke(*WRITERS["explain --html"]("report.html")), "No space left")
    assert contents(folder) == before and len([*folder.iterdir()]) == len(before)


def test_a_full_disk_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGRAFT_CACHE_DIR", str(tmp_path))
    (compiler := tmp_path / "cxx").write_text(
        '#!/bin/sh\nfor a; do case $a in -o*) echo part > "${a#-o}"; exit 1; esac; done\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(BuildError, match="failed"):
        build_library("", ())
    assert {path.suffix for path in (tmp_path / "cpu").iterdir()} <= {".cpp", ".lock"}


def test_a_cache_that_cannot_be_written_names_its_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPGRAFT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(BuildError, match="Set OPGRAFT_CACHE_DIR"):
        build_library("", ())
