"""External data, large models, and writes that fail."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_graphs import (
    BF16,
    assert_close,
    layer,
    model_of,
    normal,
    run,
    saved,
    weight,
    with_and_without_library,
)

import opgraft
from opgraft.hosts.onnx import saving

X = {"x": normal(3, 48)}
EXPECTED = [X["x"] @ weight(48, 40)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def assert_runs(path, expected=EXPECTED):
    assert_close(run(onnxruntime.InferenceSession(path), X), expected)


def in_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "my models").mkdir()
    return saved(layer(), folder / "Model.ONNX", external=True)


def test_from_another_folder_to_one_that_is_then_moved(source, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    assert opgraft.rewrite("../my models/Model.ONNX", "fast.onnx").fused == {"linear": 1}
    monkeypatch.chdir(tmp_path)
    source.with_name("Model.ONNX_data").unlink()
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert set(contents(moved)) == {"fast.onnx", "fast.onnx.data"}
    for results in with_and_without_library(moved / "fast.onnx", X)[0]:
        assert_close(results, EXPECTED)


def test_the_links_of_hugging_faces_cache(source, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(source.parent.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{number}")))
    assert opgraft.rewrite(snapshot / source.name, tmp_path / "fast.onnx").fused
    assert_runs(tmp_path / "fast.onnx")


def test_saving_twice_changes_nothing(source):
    output = source.with_name("fast.onnx")
    assert opgraft.rewrite(source, output).fused
    first = contents(source.parent)
    opgraft.rewrite(source, output)
    opgraft.rewrite(output, output)
    assert contents(source.parent) == first


def test_an_earlier_output_takes_its_data_with_it(source):
    output = source.with_name("fast.onnx")
    for disable in (["linear"], [], ["linear"]):
        opgraft.rewrite(source, output, disable=disable)
        assert len(list(source.parent.glob("fast.onnx*"))) == 2
        assert_runs(output)


def test_in_place_the_old_weights_stay_for_whatever_shares_them(source):
    before = contents(source.parent)["Model.ONNX_data"]
    assert opgraft.rewrite(source, source).fused
    assert_runs(source)
    assert contents(source.parent)["Model.ONNX_data"] == before


def test_the_sources_weights_are_no_destination(source):
    with pytest.raises(ValueError, match="holds the source's weights"):
        opgraft.rewrite(source, source.with_name("Model.ONNX_data"))
    opgraft.rewrite(source, output := source.with_name("fast.onnx"))
    with pytest.raises(ValueError, match="holds the weights"):
        opgraft.write_library(output, source.with_name("fast.onnx.data"))
    assert_runs(source)
    assert_runs(output)


def test_a_copy_of_an_earlier_output_keeps_its_data(source):
    opgraft.rewrite(source, output := source.with_name("fast.onnx"))
    (copy := source.with_name("backup")).write_bytes(output.read_bytes())
    opgraft.rewrite(source, output, disable=["linear"])
    assert_runs(copy)


def test_a_private_file_stays_private(source):
    source.chmod(0o600)
    opgraft.rewrite(source, source)
    written = source, source.with_name("Model.ONNX.data")
    assert [path.stat().st_mode & 0o777 for path in written] == [0o600] * 2


def test_a_full_disk_changes_nothing(source, monkeypatch):
    opgraft.rewrite(source, output := source.with_name("fast.onnx"), disable=["linear"])
    before = contents(source.parent)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saving.os, "fsync", full)
    with pytest.raises(OSError, match=r"cannot write .*fast\.onnx: No space left"):
        opgraft.rewrite(source, output)
    assert contents(source.parent) == before and len([*source.parent.iterdir()]) == len(before)


KILLED_AT_A_RENAME = """
import itertools, os, signal, sys, opgraft
renames, replace = itertools.count(), os.replace
def fatal(*arguments):
    if next(renames) == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
    replace(*arguments)
os.replace = fatal
opgraft.rewrite(sys.argv[1], sys.argv[2])
"""


@pytest.mark.parametrize("rename", ["0", "1"])
def test_a_killed_run_leaves_the_earlier_output_whole(source, tmp_path, rename):
    earlier = saved(layer(w=-weight(48, 40)), tmp_path / "earlier.onnx", external=True)
    opgraft.rewrite(earlier, output := tmp_path / "fast.onnx")
    assert in_python(KILLED_AT_A_RENAME, source, output, rename).returncode == -signal.SIGKILL
    assert_runs(output, [-EXPECTED[0]])
    opgraft.rewrite(source, output)
    assert_runs(output)
    assert len(list(tmp_path.glob("fast.onnx*"))) == 2


WITHIN_A_LIMIT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[3]),) * 2)
import opgraft
assert opgraft.rewrite(sys.argv[1], sys.argv[2]).launches == int(sys.argv[4])
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize(
    ("side", "layers"), [(8192, 3), pytest.param(8192, 20, marks=pytest.mark.exhaustive)]
)
def test_no_weight_has_to_fit_in_memory(tmp_path, side, layers, monkeypatch):
    steps = " ".join(f"h{index + 1} = MatMul(h{index}, w{index})" for index in range(layers))
    model = model_of(f"g (float[N, {side}] h0) => (float[N, {side}] h{layers}) {{ {steps} }}")
    size = 4 * side * side
    for index in range(layers):
        tensor = model.graph.initializer.add(name=f"w{index}", data_type=1, dims=[side, side])
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": "data", "offset": index * size, "length": size}.items():
            tensor.external_data.add(key=key, value=str(value))
    onnx.save(model, tmp_path / "large.onnx")
    with (tmp_path / "data").open("wb") as holes:
        holes.truncate(layers * size)

    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Each of its threads takes a buffer.
    paths = tmp_path / "large.onnx", tmp_path / "out.onnx"
    done = in_python(WITHIN_A_LIMIT, *paths, str(400 * 2**20), str(layers))
    assert done.returncode == 0, done.stderr
    data = tmp_path / "out.onnx.data"
    assert data.stat().st_size == layers * size // 2
    data.unlink()


def test_running_a_model_does_not_import_torch(source):
    code = """import sys, opgraft
assert opgraft.explain(sys.argv[1]).fused and opgraft.rewrite(sys.argv[1], sys.argv[1]).fused
opgraft.inference_session(sys.argv[1])
assert not {"torch", "triton"} & set(sys.modules)"""
    done = in_python(code, source)
    assert done.returncode == 0, done.stderr


def test_a_file_of_version_1_still_runs(tmp_path):
    """It holds a node of each op, and its source's results for the stored inputs."""
    stored = Path(__file__).with_name("version_1")
    path = tmp_path / "model.onnx"
    path.write_bytes((stored / "model.onnx").read_bytes())
    arrays = dict(np.load(stored / "arrays.npz"))
    arrays["h"] = arrays["h"].view(BF16)
    expected = [arrays[value.name] for value in onnx.load(path).graph.output]
    for results in with_and_without_library(path, arrays)[0]:
        assert_close(results, expected)
    assert not opgraft.rewrite(path, tmp_path / "again.onnx").fused
    assert onnx.load(tmp_path / "again.onnx") == onnx.load(path)
