"""The kernels as plain functions on tensors, for fusing by hand.

They plan for the device of their arguments, always run our kernel, and have no gradients.
"""

from opgraft.functional.linear import gated_mlp, linear, linears
from opgraft.functional.pointwise_conv import BatchNorm, pointwise_conv
from opgraft.functional.rms_norm import Norm, rms_norm
from opgraft.functional.rope import rope, rope_tables
from opgraft.functional.router import SplitWeight, router, split_weight
from opgraft.functional.weights import QuantisedWeight

__all__ = [
    "BatchNorm",
    "Norm",
    "QuantisedWeight",
    "SplitWeight",
    "gated_mlp",
    "linear",
    "linears",
    "pointwise_conv",
    "rms_norm",
    "rope",
    "rope_tables",
    "router",
    "split_weight",
]
