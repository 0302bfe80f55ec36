"""Finds the layers that general compilers run badly and grafts fused kernels in their place."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from opgraft.integrations.torch_export.loading import register_ops_when_needed

if TYPE_CHECKING:
    from opgraft import extend, functional, testing
    from opgraft.aot.folder import Emitted
    from opgraft.api import (
        accelerate,
        benchmark,
        emit,
        explain,
        plan,
        release,
        restore,
        rewrite,
        tune,
    )
    from opgraft.autotune.summary import TuningReport
    from opgraft.integrations.onnxruntime.sessions import inference_session, write_library
    from opgraft.integrations.torch_compile.backend import reports
    from opgraft.pipeline.planning import Plan
    from opgraft.report import Report, Site
    from opgraft.report.benchmark import Benchmark

__all__ = [
    "Benchmark",
    "Emitted",
    "Plan",
    "Report",
    "Site",
    "TuningReport",
    "accelerate",
    "benchmark",
    "emit",
    "explain",
    "extend",
    "functional",
    "inference_session",
    "plan",
    "release",
    "reports",
    "restore",
    "rewrite",
    "testing",
    "tune",
    "write_library",
]

# Loaded on first use: importing torch takes seconds, and not every user needs it.
_SUBMODULES = ("extend", "functional", "testing")
_HOMES = {
    **dict.fromkeys(("accelerate", "release", "restore"), "api"),
    **dict.fromkeys(("benchmark", "emit", "explain", "plan", "rewrite", "tune"), "api"),
    **dict.fromkeys(("inference_session", "write_library"), "integrations.onnxruntime.sessions"),
    **dict.fromkeys(("Report", "Site"), "report"),
    "Benchmark": "report.benchmark",
    "Emitted": "aot.folder",
    "Plan": "pipeline.planning",
    "TuningReport": "autotune.summary",
    "reports": "integrations.torch_compile.backend",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"opgraft.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'opgraft' has no attribute {name!r}")
    return getattr(importlib.import_module(f"opgraft.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


register_ops_when_needed()
