"""What `emit` writes is enough to run a kernel: these tests read only the folder."""

import ctypes
import json
import struct
import subprocess

import numpy as np
import pytest
import torch
from commands import assert_refused, invoke
from devices import needs_gpu
from onnx_graphs import layer, saved
from six_patterns import model_and_inputs

import opgraft
from opgraft.targets import adapter


def manifest_of(folder):
    manifest = json.loads((folder / "launch.json").read_text())
    assert sorted(file.name for file in folder.iterdir()) == sorted(
        [*manifest["files"], "launch.json"]
    )
    return manifest


def one_launch(folder, target, device="cpu"):
    """Of a linear layer. Returns it with the operands, a result to fill, and the right result."""
    x, weight = torch.randn(3, 40, device=device), torch.randn(12, 40, device=device)
    opgraft.emit(
        torch.nn.functional.linear, x, weight, output=folder, target=target, policy="always"
    )
    ((launch,),) = (kernel["launches"] for kernel in manifest_of(folder)["kernels"])
    tensors = {"x": x, "weight": weight, "out": torch.full((3, 12), torch.nan, device=device)}
    return launch, tensors, (x.double() @ weight.double().T).float()


@pytest.mark.parametrize(
    ("target", "suffixes", "kernels"),
    [
        ("mali-g715", {".wgsl"}, 6),
        ("x86-avx2", {".cpp", ".h"}, 6),
        ("arc-b60", {".ttir"}, 6),
        ("trainium2", {".mlir"}, 1),
    ],
)
def test_a_module_gets_its_targets_kind_of_code(tmp_path, target, suffixes, kernels):
    model, inputs = model_and_inputs()
    emitted = opgraft.emit(model, *inputs, output=tmp_path, target=target, policy="always")
    manifest = manifest_of(tmp_path)
    assert manifest == json.loads(emitted.to_json()) and manifest["format"] == 1
    assert {(tmp_path / name).suffix for name in manifest["files"]} == suffixes
    assert len(emitted.kernels) == emitted.report.launches == kernels
    for kernel in emitted.kernels:
        assert kernel.launches and all(x["file"] in emitted.files for x in kernel.launches)


@pytest.mark.parametrize(
    ("target", "files"), [("h100", ["ptx", "cubin"]), ("mi355x", ["amdgcn", "hsaco"])]
)
def test_the_command_writes_code_objects_for_the_sizes_given(tmp_path, target, files):
    source, folder = saved(layer(), tmp_path / "my model.onnx"), tmp_path / "new" / "my kernels"
    options = ["--target", target, "--dim", "N=3", "--policy", "always"]
    result = invoke("emit", source, "-o", folder, *options)
    assert result.exit_code == 0 and "N = 3" in result.stdout, result.output
    manifest = manifest_of(folder)
    assert manifest["files"] == [f"linear_0.{suffix}" for suffix in files]
    assert manifest["kernels"][0]["tensors"]["x"]["rows"] == 3


@pytest.mark.vulkan
def test_a_shader_runs_from_its_launch(tmp_path):
    launch, tensors, expected = one_launch(tmp_path, "webgpu")
    device, data = adapter.device(), np.zeros(launch["buffer_bytes"][0] // 4, np.float32)
    for name in ("x", "weight"):
        start = launch["placements"][name]["offset"] // 4
        data[start : start + tensors[name].numel()] = tensors[name].flatten()
    buffers = [
        device.create_buffer_with_data(data=data, usage="STORAGE"),
        device.create_buffer(size=launch["buffer_bytes"][1], usage="STORAGE|COPY_SRC"),
    ]
    module = device.create_shader_module(code=(tmp_path / launch["file"]).read_text())
    stage = {"module": module, "entry_point": launch["entry"]}
    pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
    entries = [{"binding": i, "resource": {"buffer": buffer}} for i, buffer in enumerate(buffers)]
    work = (encoder := device.create_command_encoder()).begin_compute_pass()
    work.set_pipeline(pipeline)
    layout = pipeline.get_bind_group_layout(0)
    work.set_bind_group(0, device.create_bind_group(layout=layout, entries=entries))
    work.dispatch_workgroups(*launch["grid"])
    work.end()
    device.queue.submit([encoder.finish()])
    result = torch.frombuffer(device.queue.read_buffer(buffers[1]), dtype=torch.float32)
    torch.testing.assert_close(result.view(3, 12), expected)


def test_a_cpp_file_runs_from_its_launch(tmp_path):
    launch, tensors, expected = one_launch(tmp_path, "generic-cpu")
    command = ["c++", "-std=c++17", "-shared", "-fPIC", launch["file"], "-o", "kernel.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    index, pointer = ctypes.c_int64, ctypes.c_void_p

    @ctypes.CFUNCTYPE(
        ctypes.c_int32, *[index] * 3, ctypes.CFUNCTYPE(None, index, index, pointer), pointer
    )
    def one_thread(begin, end, grain, body, context):
        body(begin, end, context)
        return 0

    sizes, scalars = launch["sizes"], launch["scalars"]
    layout, address = f"P{len(sizes)}q{len(scalars)}d", ctypes.cast(one_thread, pointer).value
    kernel = ctypes.CDLL(tmp_path / "kernel.so")[launch["entry"]]
    data = (pointer(tensors[name].data_ptr()) for name in launch["arguments"][1:])
    assert kernel(struct.pack(layout, address, *sizes, *scalars), *data) == 0
    torch.testing.assert_close(tensors["out"], expected)


@needs_gpu
def test_a_cubin_runs_from_its_launch(tmp_path):
    launch, tensors, expected = one_launch(tmp_path, "host", "cuda")
    tensors["scratch"] = torch.empty(launch["scratch_bytes"], dtype=torch.uint8, device="cuda")
    cuda, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert not cuda.cuModuleLoad(ctypes.byref(module), bytes(tmp_path / launch["file"]))
    assert not cuda.cuModuleGetFunction(ctypes.byref(kernel), module, launch["entry"].encode())
    kinds = {"i32": ctypes.c_int32, "fp32": ctypes.c_float}
    values = [
        ctypes.c_void_p(tensors[given["tensor"]].data_ptr())
        if "tensor" in given
        else kinds.get(given["type"], ctypes.c_int64)(given["value"])
        for given in launch["arguments"]
    ]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    sizes = *launch["grid"], *launch["workgroup"], launch["shared_bytes"]
    assert not cuda.cuLaunchKernel(kernel, *sizes, None, pointers, None)
    torch.testing.assert_close(tensors["out"], expected)


def test_each_site_names_the_models_tensors(tmp_path):
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k = (torch.nn.Linear(8, 8, bias=False) for _ in range(2))
            self.both = torch.nn.Parameter(torch.randn(16, 8))

        def forward(self, x):
            q, k = self.q(x), self.k(x)
            return k, q, x.sin() @ self.both[8:]

    emitted = opgraft.emit(Attention(), torch.ones(1, 8), output=tmp_path, target="webgpu")
    (siblings,), (sliced,) = sorted(
        ([site.tensors for site in kernel.sites] for kernel in emitted.kernels),
        key=lambda sites: -len(sites[0]),
    )
    layers = {siblings[f"{p}weight"]: siblings[f"{p}out"].split()[1] for p in ("", "layer1_")}
    assert (layers, siblings["x"]) == ({"q.weight": "q", "k.weight": "k"}, "inputs.0")
    assert sliced["weight"].startswith("slice(both, axis=0, start=8")
    axes = {kernel.attrs["layers"][0]["weight_axes"] for kernel in emitted.kernels}
    assert axes == {"out_in", "in_out"}

    (kernel,) = opgraft.emit(
        saved(layer(), tmp_path / "m.onnx"), output=tmp_path, target="webgpu"
    ).kernels
    assert kernel.sites[0].tensors == {"x": "x", "weight": "w", "out": "y"}


def test_a_call_with_no_fixed_size_is_left_out_with_a_note(tmp_path):
    def positive_rows(x, weight):
        return x[x[:, 0] > 0] @ weight.T

    inputs = torch.ones(3, 8), torch.ones(5, 8)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        emitted = opgraft.emit(
            positive_rows, *inputs, output=tmp_path, target="webgpu", policy="always"
        )
    assert (emitted.report.launches, emitted.kernels) == (1, [])
    assert "known only when it runs" in emitted.report.notes[0]


def test_a_second_run_replaces_only_its_own_files(tmp_path):
    source, folder = saved(layer(), tmp_path / "m.onnx"), tmp_path / "out"
    opgraft.emit(source, output=folder, target="generic-cpu", policy="always")
    (folder / "notes.txt").write_text("mine")
    opgraft.emit(source, output=folder, target="webgpu")
    assert {file.name for file in folder.iterdir()} == {"launch.json", "linear_0.wgsl", "notes.txt"}


@pytest.mark.parametrize("name", ["launch.json", "linear_0.wgsl"])
def test_a_users_file_is_not_overwritten(tmp_path, name):
    source, mine = saved(layer(), tmp_path / "m.onnx"), tmp_path / name
    mine.write_text('{"version": "0.2.0"}')
    assert_refused(invoke("emit", source, "-o", tmp_path, "--target", "webgpu"), "is not ours")
    assert set(tmp_path.iterdir()) == {source, mine} and "version" in mine.read_text()


def test_a_bad_request_names_its_cause(tmp_path):
    source, folder = saved(layer(), tmp_path / "m.onnx"), tmp_path / "out"
    opgraft.rewrite(source, tmp_path / "fast.onnx", policy="always")
    assert_refused(invoke("emit", tmp_path / "fast.onnx", "-o", folder), "rewritten already")
    assert_refused(invoke("emit", source, "-o", source), "not a folder")
    assert_refused(invoke("emit", source, "-o", folder, "--dim", "tokens=3"), "tokens")
    assert not folder.exists()
