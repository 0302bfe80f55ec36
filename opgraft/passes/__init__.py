"""Graph passes. They know no host and no hardware."""

from __future__ import annotations

from xdsl.passes import ModulePass

from opgraft.passes.cached_attention import MatchCachedAttention
from opgraft.passes.canonicalize import Canonicalize
from opgraft.passes.decode_attention import MatchDecodeAttention
from opgraft.passes.linear import MatchLinear
from opgraft.passes.norms import MatchLayerNorm, MatchRmsNorm
from opgraft.passes.pointwise_conv import MatchPointwiseConv
from opgraft.passes.rope import MatchRope
from opgraft.passes.routed_experts import MatchRoutedExperts
from opgraft.passes.routing import MatchRouting

PASSES: tuple[type[ModulePass], ...] = (
    Canonicalize,
    MatchRope,
    MatchPointwiseConv,
    MatchRmsNorm,
    MatchLayerNorm,
    MatchLinear,
    MatchRoutedExperts,
    MatchRouting,
    MatchDecodeAttention,
)
"""In the order in which the pipeline runs them."""
NODE_PASSES: tuple[type[ModulePass], ...] = (*PASSES[:-1], MatchCachedAttention)
"""For a host that runs node by node, and so writes no cache in place."""
