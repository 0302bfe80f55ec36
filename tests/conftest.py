import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from opgraft.runtime import cpp_build

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


_MATCHING = [Path(__file__).parent / name for name in ("hosts", "testing", "traps")]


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
