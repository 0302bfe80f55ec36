"""Runs the C++ kernels on another CPU under qemu-user, each call as a process of its own."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from opgraft.common.extras import Unavailable
from opgraft.runtime import cpp_build

ARM_CXX = "aarch64-linux-gnu-g++"
POOLS = Path(__file__).with_name("pools.h").read_text()
_DRIVER = POOLS + Path(__file__).with_name("one_kernel.cpp").read_text()


def require_tools():
    if not all(map(shutil.which, ("qemu-aarch64", "qemu-x86_64", ARM_CXX))):
        raise Unavailable("They need qemu-user and a cross-compiler: g++-aarch64-linux-gnu")


def run_on_arm(program, tensors, name="kernel"):
    from opgraft.runtime.launchers import cpu

    with mock.patch.dict(os.environ, CXX=ARM_CXX):
        library = cpp_build.build_library(cpu.source_for(program, len(tensors)), ["asimd"])
        driver = cpp_build._build(_DRIVER, ["asimd"], [], ".exe")
    memory, starts, storages = bytearray(program.launch(0)), {}, {}
    for storage in (tensor.untyped_storage() for tensor in tensors):
        if storage.data_ptr() not in starts:
            memory += bytes(-len(memory) % 64)
            starts[storage.data_ptr()] = len(memory)
            storages[len(memory)] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            memory += storages[len(memory)].tobytes()
    bases = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    offsets = [starts[base] + t.data_ptr() - base for base, t in zip(bases, tensors, strict=True)]
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(memory)
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", driver, library, file.name]
        status = subprocess.run([*command, *map(str, offsets)], timeout=300).returncode
        memory = Path(file.name).read_bytes()
    if status:
        raise cpu.failure(name, status)
    for start, array in storages.items():
        array.data[:] = memory[start : start + len(array)]


@contextlib.contextmanager
def on_arm():
    from opgraft.runtime import launch
    from opgraft.runtime.launchers import cpu

    def launcher(call):
        program = call.instance().program(list(call.views))
        return lambda tensors: run_on_arm(program, tensors, call.kernel.name)

    launch.forget()
    with mock.patch.object(cpu, "launcher", side_effect=launcher) as used:
        yield
    launch.forget()
    assert used.called, "no kernel ran on Arm"
