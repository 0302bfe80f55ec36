"""Finds the layers that general compilers run badly and grafts fused kernels in their place."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from opgraft.runtime.program_loading import register_ops_when_needed

if TYPE_CHECKING:
    from opgraft import extend, functional, testing
    from opgraft.planning import Plan
    from opgraft.report import Report, Site
    from opgraft.runtime.backend import reports
    from opgraft.runtime.emit.api import emit
    from opgraft.runtime.emit.folder import Emitted
    from opgraft.runtime.explain import explain
    from opgraft.runtime.onnx.library import inference_session, write_library
    from opgraft.runtime.plan import plan
    from opgraft.runtime.rewrite import rewrite
    from opgraft.runtime.tune import tune
    from opgraft.runtime.tuner.summary import TuningReport

__all__ = [
    "Emitted",
    "Plan",
    "Report",
    "Site",
    "TuningReport",
    "emit",
    "explain",
    "extend",
    "functional",
    "inference_session",
    "plan",
    "reports",
    "rewrite",
    "testing",
    "tune",
    "write_library",
]

# Loaded on first use: importing torch takes seconds, and not every user needs it.
_SUBMODULES = ("extend", "functional", "testing")
_HOMES = {
    "Emitted": "opgraft.runtime.emit.folder",
    "emit": "opgraft.runtime.emit.api",
    "Plan": "opgraft.planning",
    "TuningReport": "opgraft.runtime.tuner.summary",
    "plan": "opgraft.runtime.plan",
    "tune": "opgraft.runtime.tune",
    "Report": "opgraft.report",
    "Site": "opgraft.report",
    "explain": "opgraft.runtime.explain",
    "reports": "opgraft.runtime.backend",
    "inference_session": "opgraft.runtime.onnx.library",
    "rewrite": "opgraft.runtime.rewrite",
    "write_library": "opgraft.runtime.onnx.library",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"opgraft.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'opgraft' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)


register_ops_when_needed()
