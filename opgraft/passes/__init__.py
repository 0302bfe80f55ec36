"""Graph passes. They know no host and no hardware."""

from __future__ import annotations

from xdsl.passes import ModulePass

from opgraft.passes.canonicalize import Canonicalize
from opgraft.passes.linear import MatchLinear
from opgraft.passes.rms_norm import MatchRmsNorm

PASSES: tuple[type[ModulePass], ...] = (Canonicalize, MatchRmsNorm, MatchLinear)
"""In the order in which the pipeline runs them."""
