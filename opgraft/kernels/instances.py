"""Finds the code of a declared kernel, and fills in a kernel's text."""

from __future__ import annotations

import importlib
from string import Template
from typing import Any

from opgraft.declarations.kernel import Kernel
from opgraft.declarations.views import Views
from opgraft.ir.op import Attrs


def instantiate(attrs: Attrs, kernel: Kernel, views: Views) -> Any:
    if fault := kernel.unreadable(attrs):
        raise ValueError(fault)
    # Imported by name, so that a CPU-only machine needs no Triton.
    module = importlib.import_module(f"opgraft.kernels.{kernel.family}.{kernel.patterns[0]}")
    return module.instantiate(attrs, kernel, views)


def filled(template: str, **fields: object) -> str:
    return Template(template).substitute(fields)
