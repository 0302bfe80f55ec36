import atexit
import contextlib
import dataclasses
import gc
import importlib.util
import os
from collections import Counter

import pytest

# Each worker has torch's threads, and those that spin would take the other workers' cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import browsers
import emulation
import torch
from hypothesis import HealthCheck, settings

from opgraft.common import messages
from opgraft.common.extras import Unavailable, require
from opgraft.runtime import cpp_build
from opgraft.targets import adapter

if not torch.cuda.is_available():
    # No binary will run, so ptxas need not optimise. It is given the same PTX.
    os.environ.update(TRITON_INTERPRET="1", DISABLE_PTXAS_OPT="1", TRITON_DISABLE_LINE_INFO="1")


def _speed_up_the_interpreter():
    """It patches the language at every call of a device function, which is most of its time."""
    from triton.runtime import interpreter

    # It also repeats each integer operation in 64 bits, for an assertion that it then drops.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_if_new(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **named):
        modules.clear()
        return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh


def pytest_configure(config):
    if os.environ.get("TRITON_INTERPRET") and importlib.util.find_spec("triton"):
        _speed_up_the_interpreter()
    if config.option.markexpr == "not exhaustive":
        # Inductor's own C++ builds in half the time without vector code, which is not ours to test.
        os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def pytest_collection_finish():
    """The collector need not walk torch's and transformers' objects again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    atexit.register(gc.unfreeze)  # Or Triton's bindings report leaks.


settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=500)
settings.load_profile("seeded")

_NEEDS = {
    "vulkan": adapter.device,
    "mlir": lambda: require("torch_mlir.ir"),
    "qemu": emulation.require_tools,
    "arm": emulation.require_tools,
    "browser": browsers.chromium,
}
_TO_INSTALL = "Not installed: "


def pytest_runtest_setup(item):
    for marker, load in _NEEDS.items():
        try:
            if item.get_closest_marker(marker):
                load()
        except Unavailable as error:
            if item.config.getoption("--no-missing-extras"):
                raise
            pytest.skip(f"{_TO_INSTALL}{error}")


def pytest_addoption(parser):
    parser.addoption(
        "--no-missing-extras",
        action="store_true",
        help="fail a test that lacks a Vulkan adapter, torch-mlir, qemu or Chromium",
    )


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        if _TO_INSTALL in reason:
            terminalreporter.line(f"{count} tests were skipped. {reason.split(_TO_INSTALL)[1]}")


@pytest.fixture(autouse=True)
def _quick_builds(request, monkeypatch):
    """Tests that are not about kernels build hundreds, and optimising them doubles that time."""
    names = ("kernels", "test_kernels.py", "test_library.py", "test_cpp_build.py")
    is_about_kernels = request.path.name in names or request.path.parent.name in names
    if not is_about_kernels and not request.node.get_closest_marker("exhaustive"):
        monkeypatch.setattr(cpp_build, "_FLAGS", (*cpp_build._FLAGS, "-Og"))


@pytest.fixture(autouse=True)
def _on_arm(request):
    with emulation.on_arm() if request.node.get_closest_marker("arm") else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
    messages.forget()  # torch resets only a backend that it has loaded.
    with torch.no_grad():
        yield
