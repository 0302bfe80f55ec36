"""It runs in the kernels of a linear layer."""

from opgraft.kernels.wgsl.linear import instantiate

__all__ = ["instantiate"]
