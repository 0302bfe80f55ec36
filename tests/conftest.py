import os
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from opgraft.common.extras import Unavailable, require
from opgraft.runtime import cpp_build
from opgraft.targets import adapter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=500)
settings.load_profile("seeded")

_NEEDS = {"vulkan": adapter.device, "mlir": lambda: require("torch_mlir.ir")}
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
        help="fail, and do not skip, a test that lacks a Vulkan adapter or torch-mlir",
    )


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        if _TO_INSTALL in reason:
            terminalreporter.line(f"{count} tests were skipped. {reason.split(_TO_INSTALL)[1]}")


_MATCHING = [
    Path(__file__).parent / name
    for name in (
        "hosts",
        "testing",
        "traps",
        "pipeline",
        "verify",
        "test_extend.py",
        "test_manual.py",
        "integrations/torch_export",
        "runtime/test_saved_calls.py",
        "integrations/torch_compile/test_decode_steps.py",
        "integrations/torch_compile/test_generate.py",
    )
]


@pytest.fixture(autouse=True)
def _quick_builds(request, monkeypatch):
    """Tests of matching build hundreds of C++ kernels, and optimising them doubles that time."""
    is_about_kernels = request.path.name == "test_kernels.py"
    in_ci = not request.node.get_closest_marker("exhaustive")
    if in_ci and not is_about_kernels and any(map(request.path.is_relative_to, _MATCHING)):
        monkeypatch.setattr(cpp_build, "_FLAGS", (*cpp_build._FLAGS, "-Og"))


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield
