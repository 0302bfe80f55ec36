"""Turns channel pairs `(a, b)` to `(a * cos - b * sin, b * cos + a * sin)`, and copies the rest.

A cos or sin cache has a column for each pair, or one for each rotated channel of the result. Its
other axes broadcast. Several tensors, such as a query and a key, can share the caches.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import msgspec
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.base import FusedOp, Roles, SizeT
from opgraft.ir.op import Attrs
from opgraft.ir.types import KernelDType, TensorType, broadcasts_to, type_of

Pairing = Literal["halves", "interleaved"]
Sign = Literal[-1, 1]


class Rotated(Attrs, frozen=True):
    dtype: KernelDType
    """Of the result."""
    start: Annotated[int, msgspec.Meta(ge=0)] = 0
    """The first rotated channel."""


class RopeAttrs(Attrs, frozen=True):
    tensors: tuple[Rotated, ...]
    pairs: Annotated[int, msgspec.Meta(ge=1)]
    reads: Pairing = "halves"
    writes: Pairing = "halves"
    signs: tuple[Sign, Sign] = (-1, 1)
    """Of the sine's term in each member of a pair."""


def members(pairing: Pairing, pairs: int, start: int = 0) -> tuple[range, range]:
    """The channels of the first and of the second member of each pair."""
    stop = start + 2 * pairs
    if pairing == "halves":
        return range(start, start + pairs), range(start + pairs, stop)
    return range(start, stop, 2), range(start + 1, stop, 2)


def tensor_names(attrs: RopeAttrs) -> list[tuple[str, str]]:
    """For each rotated tensor, its name and its result's."""
    return [(f"x{index or ''}", f"out{index or ''}") for index in range(len(attrs.tensors))]


class Rope(FusedOp[RopeAttrs]):
    name = "fused.rope"
    attrs_type = RopeAttrs
    strided = True

    @staticmethod
    def operand_roles(attrs: RopeAttrs) -> Roles:
        return dict.fromkeys([*(x for x, _ in tensor_names(attrs)), "cos", "sin"], "activation")

    @classmethod
    def result_shapes(
        cls, attrs: RopeAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        parts = zip(tensor_names(attrs), shapes, attrs.tensors, strict=False)
        return {out: (shape, rotated.dtype) for (_, out), shape, rotated in parts}

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        pairs = self.attrs.pairs
        self.require(bool(self.attrs.tensors), "rotates no tensor")
        for (name, _), rotated in zip(tensor_names(self.attrs), self.attrs.tensors, strict=True):
            x, stop = types[name], rotated.start + 2 * pairs
            fits = x.rank >= 1 and isinstance(x.shape[-1], int) and x.shape[-1] >= stop
            self.require(fits, f"{name} {x.text} needs a fixed width of at least {stop}")
            for cache in ("cos", "sin"):
                shape = types[cache].shape
                fits = shape[-1:] in ((pairs,), (2 * pairs,))
                fits = fits and broadcasts_to(shape[:-1], x.shape[:-1])
                self.require(fits, f"{cache} {types[cache].text} does not fit {name} {x.text}")

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        return rotated(build, self.attrs, self.operands)

    def describe(self) -> str:
        attrs, start = self.attrs, self.attrs.tensors[0].start
        x, cos = type_of(self.operands[0]), type_of(self.operands[-2])
        pairing = attrs.reads + (f" to {attrs.writes}" if attrs.writes != attrs.reads else "")
        channels = f"channels {start} to {start + 2 * attrs.pairs - 1}"
        return f"{x.text}, {channels}, {pairing}, tables {cos.text}"


def rotated(build: CoreBuilder, attrs: RopeAttrs, operands: Sequence[SSAValue]) -> list[SSAValue]:
    *tensors, cos, sin = (build.cast(operand, "fp32") for operand in operands)

    def columns(cache: SSAValue) -> list[SSAValue]:
        if type_of(cache).shape[-1] == attrs.pairs:
            return [cache, cache]
        return [build.slice(cache, -1, part) for part in members(attrs.writes, attrs.pairs)]

    def rotate(x: SSAValue, tensor: Rotated) -> SSAValue:
        *leading, width = type_of(x).shape
        a, b = (build.slice(x, -1, m) for m in members(attrs.reads, attrs.pairs, tensor.start))
        terms = zip((a, b), (b, a), columns(cos), columns(sin), attrs.signs, strict=True)
        parts = [
            build.binary(core.Add if sign > 0 else core.Sub, build.mul(u, c), build.mul(v, s))
            for u, v, c, s, sign in terms
        ]
        if attrs.writes == "interleaved":
            stacked = [build.reshape(part, (*leading, attrs.pairs, 1)) for part in parts]
            parts = [build.reshape(build.concat(stacked), (*leading, 2 * attrs.pairs))]
        copied = range(tensor.start), range(tensor.start + 2 * attrs.pairs, int(width))
        before, after = ([build.slice(x, -1, part)] if part else [] for part in copied)
        return build.cast(build.concat([*before, *parts, *after]), tensor.dtype)

    return [rotate(*pair) for pair in zip(tensors, attrs.tensors, strict=True)]
