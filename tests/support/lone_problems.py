"""One op of each pattern at odd sizes, with random operands."""

import torch
from devices import device_of
from launching import run_expansion

from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.ir.types import type_of

PROBLEMS = {
    "linear": dict(tokens=3, in_features=136, out_features=37),
    "gated_mlp": dict(tokens=2, hidden=72, intermediate=21),
    "router": dict(tokens=19, in_features=384, out_features=20),
    "pointwise_conv": dict(in_channels=19, out_channels=21, height=5, width=7),
    "rms_norm": dict(tokens=3, hidden=700),
    "rope": dict(tokens=5, heads=3, head_size=12),
}


def operands_for(op, target):
    types = map(type_of, op.operands)
    return [torch.randn(t.shape).to(device_of(target), TORCH_DTYPES[t.dtype]) for t in types]


def assert_near_expansion(results, op, tensors):
    for ours, theirs in zip(results, run_expansion(type(op), op.attrs, tensors), strict=True):
        # Another order of sums may turn one rounding of a 16-bit value, or a gate's and an up's.
        unit = 2**-16 if ours.dtype == torch.float32 else 3 * torch.finfo(ours.dtype).eps
        assert ((ours - theirs).abs() <= unit * (theirs.abs() + theirs.abs().mean())).all()
