"""The custom-op library: how it is loaded, and what it does with a node that does not fit."""

import platform
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from descriptors import extending
from emulation import ARM_CXX
from onnx_graphs import (
    assert_close,
    assert_same_answers,
    layer,
    model_of,
    normal,
    rewritten,
    run,
    saved,
    weight,
    without_bodies,
)
from onnxruntime.capi.onnxruntime_pybind11_state import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    RuntimeException,
)

import opgraft
from opgraft.integrations.onnxruntime.sessions import carried_targets
from opgraft.runtime.cpp_build import BuildError
from opgraft.targets.detect_cpu import cpu_features, features_of

X = {"x": normal(3, 48)}
EXPECTED = [X["x"] @ weight(48, 40)]
RESIDUAL = """g (float[N, 48] x, float[M, 40] r) => (float[?, 40] y) {
    p = MatMul(x, w) y = Add(p, r) }"""


def grafted(model, path):
    assert opgraft.rewrite(saved(model, path), path).fused == {"linear": 1}
    return path


@pytest.fixture
def path(tmp_path):
    return grafted(layer(), tmp_path / "a layer.onnx")


def session_with(library, model):
    """As a C++, C# or Java program would."""
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize("target", ["host", "generic-cpu"])
def test_a_written_library_needs_no_function_body(path, tmp_path, target):
    (name,) = opgraft.write_library(path, tmp_path / "lib.so", target=target)
    model = onnx.load(path)
    assert [function.name for function in model.functions] == [name]
    del model.functions[:]
    assert_close(run(session_with(tmp_path / "lib.so", model), X), EXPECTED)


def test_a_node_that_the_library_lacks_runs_its_body(path, tmp_path):
    other = grafted(layer(outputs=72), tmp_path / "other.onnx")
    opgraft.write_library(other, tmp_path / "lib.so")
    assert_close(run(session_with(tmp_path / "lib.so", onnx.load(path)), X), EXPECTED)


def test_one_set_of_options_serves_several_models(path, tmp_path):
    both = """g (float[N, 48] x) => (float[N, 40] y, float[N, 72] z) {
        y = MatMul(x, w) n = Neg(x) z = MatMul(n, v) }"""
    larger = saved(model_of(both, w=weight(48, 40), v=weight(48, 72)), tmp_path / "larger.onnx")
    assert opgraft.rewrite(larger, larger).launches == 2
    options = onnxruntime.SessionOptions()
    sessions = [without_bodies(model, options) for model in (path, path, larger, path)]
    for session in sessions:
        assert_close(run(session, X)[:1], EXPECTED)


def test_a_model_with_no_graft_needs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    session = opgraft.inference_session(saved(layer(), tmp_path / "plain.onnx"))
    assert_close(run(session, X), EXPECTED)


@pytest.mark.parametrize("threads", [1, 4])
def test_concurrent_runs_repeat_bit_for_bit(tmp_path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = without_bodies(grafted(layer(512, 520), tmp_path / "wide.onnx"), options)
    feeds = [{"x": normal(tokens, 512)} for tokens in (1, 2, 7, 30, 150)]
    alone = [session.run(None, one)[0] for one in feeds]
    assert_close(alone, [one["x"] @ weight(512, 520) for one in feeds])
    with ThreadPoolExecutor(8) as pool:
        together = pool.map(lambda one: session.run(None, one)[0], feeds * 40)
    assert all(map(np.array_equal, together, alone * 40))


def test_a_dynamic_size_of_one_broadcasts_and_none_is_empty(tmp_path):
    sizes = [(3, 3), (3, 1), (1, 3), (0, 0), (0, 1)]
    feeds = [{"x": normal(n, 48), "r": normal(m, 40)} for n, m in sizes]
    assert_same_answers(tmp_path, model_of(RESIDUAL, w=weight(48, 40)), {"linear": 1}, *feeds)


def test_sizes_that_do_not_broadcast_are_an_error(tmp_path):
    model = model_of(RESIDUAL.replace("M", "N", 1), w=weight(48, 40))
    session = opgraft.inference_session(grafted(model, tmp_path / "model.onnx"))
    with pytest.raises(InvalidArgument, match=r"is \[2, 40\], and must be \[3, 40\]"):
        session.run(None, {**X, "r": normal(2, 40)})


@pytest.fixture
def library(path):
    opgraft.write_library(path, path.with_suffix(".so"))
    return path.with_suffix(".so")


@pytest.mark.parametrize("shape", [(3, 47), (3, 49), (48,), (1, 3, 48), ()])
def test_an_input_of_another_shape_is_an_error(path, library, shape):
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(InvalidArgument, match=r"x is \[.*\], and must be \[(d0|3), 48\]"):
        session_with(library, model).run(None, {"x": np.asarray(normal(*shape))})


def _short_weight(model):
    tensor = model.graph.initializer[0]
    tensor.dims[0], tensor.raw_data = 1, tensor.raw_data[: len(tensor.raw_data) // 2]


def _other_spec(model):
    spec = model.graph.node[-1].attribute[0]
    spec.s = spec.s.replace(b"48", b"96")


DAMAGE = {
    r"weight is \[1, 48, 32\]": _short_weight,
    "`spec` is missing, or is not the one": _other_spec,
    "`spec` is missing": lambda model: model.graph.node[-1].attribute.pop(),
    "input size": lambda model: model.graph.node[-1].input.pop(),
    "Type Error": lambda model: setattr(model.graph.input[0].type.tensor_type, "elem_type", 11),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_node_is_an_error(path, library, message):
    model = onnx.load(path)
    DAMAGE[message](model)
    del model.functions[:], model.graph.value_info[:]
    with pytest.raises((Fail, InvalidArgument, InvalidGraph, RuntimeException), match=message):
        session_with(library, model).run(None, X)


def test_nothing_is_compiled_from_a_spec_that_was_edited(path):
    model = onnx.load(path)
    _other_spec(model)
    with pytest.raises(ValueError, match="not the one that the op's name stands for"):
        opgraft.inference_session(saved(model, path))


def test_the_file_is_the_same_for_every_cpu(tmp_path):
    source, targets = saved(layer(), tmp_path / "in.onnx"), ("generic-cpu", "x86-avx2", "x86-amx")
    for target in targets:
        assert opgraft.rewrite(source, tmp_path / target, target=target).fused == {"linear": 1}
    assert len({(tmp_path / target).read_bytes() for target in targets}) == 1


def test_a_model_that_onnxruntime_saved_opens_again(path, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    opgraft.inference_session(path, options)
    assert_close(run(opgraft.inference_session(tmp_path / "saved.onnx"), X), EXPECTED)
    assert opgraft.write_library(tmp_path / "saved.onnx", tmp_path / "lib.so")
    # It also imports our domain where no node is of it.
    options.optimized_model_filepath = str(tmp_path / "plain.onnx")
    onnxruntime.InferenceSession(layer().SerializeToString(), options)
    assert opgraft.explain(tmp_path / "plain.onnx").fused == {"linear": 1}


def test_a_session_takes_whatever_onnxruntime_does(path, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(flat := tmp_path / "model.ort")
    onnxruntime.InferenceSession(old := saved(layer(opset=10), tmp_path / "old.onnx"), options)
    bodiless = onnx.load(path)
    del bodiless.functions[:]
    for model in (old, flat, flat.read_bytes(), bodiless.SerializeToString()):
        assert_close(run(opgraft.inference_session(model), X), EXPECTED)


def test_the_options_of_a_session_serve_the_next(path):
    model = onnx.load(path)
    del model.functions[:]  # So only our kernel could run it.
    session = opgraft.inference_session(path)
    for _ in range(4):
        session = opgraft.inference_session(
            model.SerializeToString(), session.get_session_options()
        )
        assert_close(run(session, X), EXPECTED)


def test_options_that_are_reused_or_copied_in_any_order_keep_our_kernels(tmp_path):
    choices, options, models = random.Random(0), [onnxruntime.SessionOptions()], {}
    for width in (40, 24):
        source = saved(layer(48, width), tmp_path / "model.onnx")
        model = onnx.load(rewritten(source, {"linear": 1})[0])
        del model.functions[:]
        models[width] = model.SerializeToString()
    for _ in range(30):
        width = choices.choice([*models])
        session = opgraft.inference_session(models[width], choices.choice(options))
        assert_close(run(session, X), [X["x"] @ weight(48, width)])
        options.append(session.get_session_options())


def test_no_library_is_written_for_another_architecture(path, tmp_path):
    other = "x86-avx2" if platform.machine() in ("aarch64", "arm64") else "arm-neon"
    with pytest.raises(BuildError, match=f"{other} is an .* CPU, and .* builds for .*set CXX"):
        opgraft.write_library(path, tmp_path / "lib.so", target=other)
    assert not (tmp_path / "lib.so").exists()


on_x86 = pytest.mark.skipif("avx2" not in cpu_features(), reason="needs an x86 CPU with AVX2")


@on_x86
def test_which_kernels_a_library_carries(tmp_path):
    def carried(*names):
        return [target.name for target, _ in carried_targets(names)]

    own = extending(tmp_path, "x86-avx2", {})
    assert carried("generic-cpu") == ["generic-cpu", "x86-avx2", "x86-avx512"]
    assert carried("X86-AVX2", "x86-avx2") == ["x86-avx2", "x86-avx512"]
    assert carried("x86-amx", "x86-avx2") == ["x86-amx", "x86-avx2"]
    assert (carried(own), carried(own, "x86-avx512")) == (["card"], ["card", "x86-avx512"])
    with pytest.raises(ValueError, match="card and x86-avx2 use the same instruction sets"):
        carried(own, "x86-avx2")
    with pytest.raises(ValueError, match="at least one target"):
        carried()


def norm_and_layer(folder):
    """A norm's sums follow the lanes, so its last bits show which kernels ran."""
    text = """g (float[N, 200] x) => (float[N, 40] y) {
        n = RMSNormalization(x, scale) y = MatMul(n, w) }"""
    model = model_of(text, opset=23, scale=normal(200), w=weight(200, 40))
    path, _ = rewritten(saved(model, folder / "model.onnx"), {"rms_norm": 1, "linear": 1})
    bare = onnx.load(path)
    del bare.functions[:]
    onnx.save(bare, folder / "bare.onnx")
    return path, bare, {"x": normal(30, 200)}


def from_kernels_of(target, path, bare, feeds):
    library = path.with_name(f"{target}.so")
    opgraft.write_library(path, library, target=extending(path.parent, target, {}))
    return run(session_with(library, bare), feeds)[0]


@on_x86
def test_a_library_takes_the_widest_kernels_that_the_cpu_runs(tmp_path):
    path, bare, feeds = norm_and_layer(tmp_path)
    opgraft.write_library(path, tmp_path / "lib.so", target="generic-cpu")
    (result,) = run(session_with(tmp_path / "lib.so", bare), feeds)
    targets = ("generic-cpu", "x86-avx2", "x86-avx512")
    *narrower, widest = (name for name in targets if {*features_of(name)} <= cpu_features())
    assert np.array_equal(result, from_kernels_of(widest, path, bare, feeds))
    for name in narrower:
        assert not np.array_equal(result, from_kernels_of(name, path, bare, feeds))


ON_ANOTHER_CPU = """if True:
    import numpy, onnxruntime
    options = onnxruntime.SessionOptions()
    try:
        options.register_custom_ops_library("./wide.so")
    except Exception as error:
        print(error)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library("./lib.so")
    session = onnxruntime.InferenceSession("bare.onnx", options)
    numpy.save("y.npy", session.run(None, {"x": numpy.load("x.npy")})[0])"""


@on_x86
@pytest.mark.qemu
def test_the_same_library_runs_on_a_cpu_without_avx512(tmp_path):
    path, bare, feeds = norm_and_layer(tmp_path)
    np.save(tmp_path / "x.npy", feeds["x"])
    opgraft.write_library(path, tmp_path / "lib.so", target=["x86-avx512", "x86-avx2"])
    opgraft.write_library(path, tmp_path / "wide.so", target="x86-avx512")
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", ON_ANOTHER_CPU]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0 and "this CPU has no avx512f" in ran.stdout, ran.stderr
    expected = from_kernels_of("x86-avx2", path, bare, feeds)
    assert np.array_equal(np.load(tmp_path / "y.npy"), expected)


@pytest.mark.qemu
def test_a_cross_compiler_writes_a_library_for_arm(path, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", ARM_CXX)
    opgraft.write_library(path, tmp_path / "lib.so", target="arm-neon")
    aarch64 = (183).to_bytes(2, "little")
    assert (tmp_path / "lib.so").read_bytes()[18:20] == aarch64
    assert [target.name for target, _ in carried_targets(["generic-cpu"])] == ["generic-cpu"]
