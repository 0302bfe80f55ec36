"""Finds an op's kernel in a family."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from opgraft.ir.op import Attrs
from opgraft.ir.schedule import Variant
from opgraft.kernels.views import Matrix, Strided

Views = Mapping[str, Strided | Matrix]
"""The operands and then the results, as a kernel sees them."""


def instantiate(family: str, pattern: str, attrs: Attrs, variant: Variant, views: Views) -> Any:
    # Imported by name, so that a CPU-only machine needs no Triton.
    kernel = importlib.import_module(f"opgraft.kernels.{family}.{pattern}")
    return kernel.instantiate(attrs, variant, views)
