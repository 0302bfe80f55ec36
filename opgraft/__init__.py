"""Finds the layers that general compilers run badly and grafts fused kernels in their place."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opgraft import functional, testing
    from opgraft.report import Report, Site
    from opgraft.runtime.backend import reports
    from opgraft.runtime.explain import explain
    from opgraft.runtime.onnx.library import inference_session, write_library
    from opgraft.runtime.onnx.rewrite import rewrite

__all__ = [
    "Report",
    "Site",
    "explain",
    "functional",
    "inference_session",
    "reports",
    "rewrite",
    "testing",
    "write_library",
]

# Loaded on first use: importing torch takes seconds, and not every user needs it.
_HOMES = {
    "Report": "opgraft.report",
    "Site": "opgraft.report",
    "explain": "opgraft.runtime.explain",
    "reports": "opgraft.runtime.backend",
    "inference_session": "opgraft.runtime.onnx.library",
    "rewrite": "opgraft.runtime.onnx.rewrite",
    "write_library": "opgraft.runtime.onnx.library",
}


def __getattr__(name: str) -> Any:
    if name in ("functional", "testing"):
        return importlib.import_module(f"opgraft.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'opgraft' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
