"""Imports the packages that only some targets need."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
from typing import Any

_PACKAGES = {
    "wgpu": ("Running WGSL", "opgraft's extra `vulkan`: pip install wgpu"),
    "torch_mlir": ("Running or exporting MLIR", "opgraft's extra `mlir`: pip install torch-mlir"),
    "transformers": ("`accelerate`", "opgraft's extra `transformers`: pip install transformers"),
    "triton": ("A GPU target", "Triton: pip install triton"),
}


class Unavailable(RuntimeError):
    """This machine lacks a package, an adapter or a device feature. The message names it."""


def require(module: str) -> Any:
    package = module.partition(".")[0]
    flags = sys.getdlopenflags()
    # Once a graphics driver has made its LLVM global, a package with another must keep to its own.
    if hasattr(ctypes.CDLL(None), "LLVMContextCreate"):
        sys.setdlopenflags(flags | os.RTLD_DEEPBIND)
    try:
        return importlib.import_module(module)
    except ImportError as error:
        work, remedy = _PACKAGES[package]
        raise Unavailable(f"{work} needs {remedy} ({error})") from None
    finally:
        sys.setdlopenflags(flags)
