"""Hardware descriptors, and one planner for each op. Pure functions: no graph walk, no device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opgraft.lowering import linear, rms_norm
from opgraft.lowering.descriptor import Target
from opgraft.lowering.problem import Plan, Problem

PLANNERS: dict[str, Callable[[Problem[Any], Target], Plan]] = {
    "linear": linear.plan,
    "rms_norm": rms_norm.plan,
}
