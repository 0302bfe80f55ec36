"""Hardware descriptors, and one planner for each op. Pure functions: no graph walk, no device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opgraft.lowering import linear, pointwise_conv, rms_norm, rope, router
from opgraft.lowering.descriptor import Target
from opgraft.lowering.problem import Plan, Problem

PLANNERS: dict[str, Callable[[Problem[Any], Target], Plan]] = {
    "linear": linear.plan,
    "rms_norm": rms_norm.plan,
    "rope": rope.plan,
    "router": router.plan,
    "pointwise_conv": pointwise_conv.plan,
    "gated_mlp": linear.plan,
}
