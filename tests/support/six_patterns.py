"""A small model with one site of each pattern, at sizes that fill no tile."""

import torch
import torch.nn.functional as F
from torch import nn


class SixPatterns(nn.Module):
    """An image of 3 x 7 pixels becomes 21 tokens, or as many of them as `cos` has rows."""

    def __init__(self, dtype):
        super().__init__()
        self.conv = nn.Conv2d(19, 40, 1, dtype=dtype)
        self.scale = nn.Parameter(torch.rand(40) + 0.5)
        self.gate, self.up = (nn.Linear(40, 72, bias=False, dtype=dtype) for _ in range(2))
        self.down = nn.Linear(72, 384, dtype=dtype)
        self.router = nn.Linear(384, 13, bias=False)

    def forward(self, image, cos, sin):
        x = F.relu(self.conv(image)).flatten(2)[0].T[: cos.shape[0]]
        wide = x.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        x = (self.scale * normed).to(x.dtype)
        turned = x[:, :12] * cos + torch.cat([-x[:, 6:12], x[:, :6]], -1) * sin
        x = torch.cat([turned, x[:, 12:]], -1)
        return self.router(self.down(F.silu(self.gate(x)) * self.up(x)).float())


def model_and_inputs(dtype=torch.bfloat16, tokens=3):
    angles = torch.randn(tokens, 6).repeat(1, 2)
    inputs = torch.randn(1, 19, 3, 7), angles.cos(), angles.sin()
    return SixPatterns(dtype).eval(), [tensor.to(dtype) for tensor in inputs]
