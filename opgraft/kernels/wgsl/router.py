"""A router is a linear layer with an fp32 result. The weight is read whole, and never split."""

from opgraft.kernels.wgsl.linear import instantiate

__all__ = ["instantiate"]
