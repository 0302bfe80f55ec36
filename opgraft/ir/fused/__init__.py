"""The `fused` dialect: one op for each pattern."""

from __future__ import annotations

from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Dialect

from opgraft.ir.fused.base import FusedOp
from opgraft.ir.fused.cached_attention import CachedAttention
from opgraft.ir.fused.custom import CustomOp
from opgraft.ir.fused.decode_attention import CrossAttention, DecodeAttention
from opgraft.ir.fused.linear import GatedMlp, Linear, Router
from opgraft.ir.fused.norm import LayerNorm, RmsNorm
from opgraft.ir.fused.pointwise_conv import PointwiseConv
from opgraft.ir.fused.rope import Rope
from opgraft.ir.fused.routed_experts import RoutedExperts
from opgraft.ir.fused.routing import Routing

FUSED_OPS: dict[str, type[FusedOp[Any]]] = {
    op.pattern(): op
    for op in (
        Linear,
        RmsNorm,
        Rope,
        Router,
        PointwiseConv,
        GatedMlp,
        DecodeAttention,
        CachedAttention,
        Routing,
        RoutedExperts,
        LayerNorm,
        CrossAttention,
    )
}
"""Ours, and then those that users have registered."""

FUSED = Dialect("fused", list(FUSED_OPS.values()))

__all__ = ["FUSED", "FUSED_OPS", "FusedOp", "custom_ops", "scheduled_ops", "site_patterns"]


def site_patterns() -> list[str]:
    return [*dict.fromkeys(kind.site_pattern() for kind in FUSED_OPS.values())]


def custom_ops() -> list[type[CustomOp]]:
    return [kind for kind in FUSED_OPS.values() if issubclass(kind, CustomOp)]


def scheduled_ops(module: ModuleOp) -> list[FusedOp[Any]]:
    return [op for op in module.ops if isinstance(op, FusedOp) and op.schedule]
