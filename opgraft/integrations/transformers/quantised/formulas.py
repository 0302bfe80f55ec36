"""The layers of quantised checkpoints in plain ops, over their tensors as they were saved."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = Mapping[str, Tensor]
"""By use: `codes`, `scale`, and any of `zero`, `groups`, `table`, `input_scale` and `bias`."""


class Rounding(NamedTuple):
    """Of the activation, to 8 bits around 0. With no `input_scale`, its largest value sets one."""

    to: Literal["fp8", "int8"]
    group: int | None
    """So many channels of a token share a scale. With None, all tokens do."""

    def __call__(self, x: Tensor, scale: Tensor | None) -> Tensor:
        least, most = (-448, 448) if self.to == "fp8" else (-128, 127)
        values = x.unflatten(-1, (-1, self.group)) if self.group else x
        if scale is None:
            largest = values.abs().amax(-1 if self.group else (), keepdim=True)
            scale = largest / ((most - least) / 2)
            scale = torch.where(scale == 0, torch.finfo(scale.dtype).eps, scale)
        codes = (values / scale).clamp(least, most)
        codes = codes.to(torch.float8_e4m3fn).to(codes.dtype) if self.to == "fp8" else codes.round()
        return (codes * scale).reshape(x.shape).to(x.dtype)


class Formula(NamedTuple):
    packing: Literal["dense", "bytes", "rows", "e2m1", "gptq", "awq"]
    """`rows` has words of codes along each row, and zero points in words along each column."""
    matrix: tuple[int, int]
    block: tuple[int, int] = (1, 1)
    """The output and input channels that share a scale."""
    bits: int = 8
    zero_plus: int = 0
    zero_wraps: bool = False
    """GPTQ's first format stores each zero point less 1, and so 0 as the highest code."""
    rounding: Rounding | None = None

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        rounded = self.rounding(x, tensors.get("input_scale")) if self.rounding else x
        bias = tensors["bias"].to(x.dtype) if "bias" in tensors else None
        return F.linear(rounded, self.weight(tensors).to(x.dtype), bias)

    def weight(self, tensors: Tensors) -> Tensor:
        if self.packing == "dense":
            return tensors["codes"]
        (codes, zero, scale), (outputs, inputs) = self._unpacked(tensors), self.matrix
        if scale.dtype == torch.uint8:
            scale = torch.exp2(scale.float() - 127)
        scale = scale.float() if scale.itemsize == 1 else scale

        def spread(values: Tensor) -> Tensor:
            values = values.reshape(-(-outputs // self.block[0]), -1)
            rows = values.repeat_interleave(self.block[0], 0)[:outputs]
            if "groups" in tensors:
                return rows[:, tensors["groups"].long()]
            return rows.repeat_interleave(self.block[1], 1)[:, :inputs]

        values = codes[:outputs, :inputs].to(scale.dtype)
        return (values if zero is None else values - spread(zero.to(scale.dtype))) * spread(scale)

    def _unpacked(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor]:
        """The codes, the zero points and the scales, each with the output channels first."""
        codes, zero, scale = tensors["codes"], tensors.get("zero"), tensors["scale"]
        outputs, half = self.matrix[0], 1 << self.bits - 1
        if self.packing == "bytes":
            return codes, zero, scale
        if self.packing == "e2m1":
            return tensors["table"][self._split(codes).long()], None, scale
        if self.packing == "rows":
            zero = None if zero is None else self._split(zero.T).T[:outputs] - half
            return self._split(codes) - half, zero, scale
        zero = self._split(tensors["zero"]).T[:outputs] + self.zero_plus
        zero = zero & 2 * half - 1 if self.zero_wraps else zero
        return (
            self._split(codes.T) if self.packing == "gptq" else self._split(codes).T,
            zero,
            scale.T,
        )

    def _split(self, words: Tensor) -> Tensor:
        """Along the last axis. AWQ has the even channels of a word first, and then the odd ones."""
        shifts = torch.arange(
            0, 8 * words.itemsize, self.bits, device=words.device, dtype=words.dtype
        )
        fields = words[..., None] >> shifts & (1 << self.bits) - 1
        return (fields.unflatten(-1, (2, -1)).mT if self.packing == "awq" else fields).flatten(1)
