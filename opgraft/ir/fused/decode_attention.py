"""Writes a few tokens' keys and values into their caches, and attends over the whole caches.

The projections may first be normalised, and the query and the key then rotated. Tensors are
[batch, heads, tokens, channels], and neighbouring query heads share a head of the caches.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, TypeVar

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.base import FusedOp, Role, Roles, SizeT
from opgraft.ir.fused.norm import MergedNorms, NormAttrs, after_each, merged_mismatch, merged_roles
from opgraft.ir.fused.rope import RopeAttrs, rotated
from opgraft.ir.op import Attrs
from opgraft.ir.types import (
    KERNEL_DTYPES,
    Dim,
    KernelDType,
    Shape,
    TensorType,
    broadcasts_to,
    may_be_equal,
    type_of,
)

SWAPPED = (0, 2, 1, 3)
"""Heads and tokens trade places."""
SEEN = -1024.0
"""Kernels skip the keys that a mask hides, if each query has one with a bias above this."""
_LOWEST_FP16 = -65504.0
ABSORBING = -1e30
"""In fp32, adding a bias of at most this is the same as putting it in a finite score's place.

Kernels do the latter, so such a bias also hides a score that is not finite.
"""


def hiding_bias(dtype: str) -> float:
    """The highest that hides a key. Above it, a large score could still win."""
    return _LOWEST_FP16 if dtype == "fp16" else ABSORBING


class DecodeAttentionAttrs(Attrs, frozen=True):
    writes: ClassVar[bool] = True
    dtype: KernelDType
    """Of the caches and the result. The softmax's weights may be rounded to it."""
    softmax: core.Softmax
    masked: bool = False
    fill: core.Filling | None = None
    """How a mask of booleans becomes a bias. Without it, the mask is the bias."""
    consecutive: bool = False
    """Whether `position` is that of the first token. Otherwise it has one for each."""
    tokens_first: bool = False
    """Whether the caches are [batch, tokens, heads, channels]."""
    rope: RopeAttrs | None = None
    query_norm: NormAttrs | None = None
    key_norm: NormAttrs | None = None
    value_norm: NormAttrs | None = None
    norms_span_heads: bool = False
    """Whether a norm is over the channels of all heads. Otherwise each head has its own."""
    by_row: bool = False
    """Whether `position` has a first axis more, for the batch."""
    wraps: bool = True
    """Whether a negative position counts from the end. Otherwise it is outside the cache."""

    @property
    def place(self) -> core.Place:
        return core.Place(1 if self.tokens_first else 2, self.consecutive, self.by_row, self.wraps)

    @property
    def projections(self) -> dict[str, NormAttrs | None]:
        """Those operands, each with its norm."""
        new = {"key": self.key_norm, "value": self.value_norm} if self.writes else {}
        return {"x": self.query_norm, **new}

    def norms_of(self, projection: str) -> MergedNorms:
        return {f"{projection}_norm_": norm} if (norm := self.projections[projection]) else {}

    def hidden(self, mask_dtype: str) -> float:
        return hiding_bias(self.dtype if self.fill else mask_dtype)

    def heads_first(self, sizes: Sequence[SizeT]) -> tuple[SizeT, ...]:
        """A cache's sizes or strides, in the order of all other tensors'."""
        return tuple(sizes[axis] for axis in SWAPPED) if self.tokens_first else tuple(sizes)


class CrossAttentionAttrs(DecodeAttentionAttrs, frozen=True):
    writes = False


AttentionAttrsT = TypeVar("AttentionAttrsT", bound=DecodeAttentionAttrs)


class OverCaches(FusedOp[AttentionAttrsT]):
    """What the two ops below share."""

    strided = True

    @classmethod
    def site_pattern(cls) -> str:
        return "decode_attention"

    @staticmethod
    def operand_roles(attrs: AttentionAttrsT) -> Roles:
        roles: dict[str, Role] = {}
        for name in attrs.projections:
            roles |= merged_roles(attrs.norms_of(name), name)
        return {
            **roles,
            **dict.fromkeys(["position"] * attrs.writes, "index"),
            **dict.fromkeys(["mask"] * attrs.masked, "activation"),
            **dict.fromkeys(["sinks"] * attrs.softmax.has_sinks, "weight"),
            **dict.fromkeys(["cos", "sin"] * bool(attrs.rope), "activation"),
            **dict.fromkeys(["keys", "values"], "state" if attrs.writes else "activation"),
        }

    @staticmethod
    def other_dtypes(attrs: AttentionAttrsT) -> Mapping[str, Collection[str]]:
        return {"mask": ("bool", *KERNEL_DTYPES)}

    @classmethod
    def result_shapes(
        cls, attrs: AttentionAttrsT, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        x, *_, keys, values = shapes
        caches = dict(zip(cls.updates, (keys, values), strict=False))
        results = {"out": (*x[:-1], *values[-1:]), **caches}
        return {name: (shape, attrs.dtype) for name, shape in results.items()}

    @property
    def token_dims(self) -> Shape:
        return type_of(self.operands[0]).shape[2:3]

    @property
    def terms(self) -> Dim:
        return self.attrs.heads_first(type_of(self.operands[-1]).shape)[2]

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        attrs = self.attrs
        for name in (*attrs.projections, "keys", "values"):
            self.require(types[name].rank == 4, f"{name} {types[name].text} needs four axes")
        batch, heads, tokens, width = types["x"].shape
        _, groups, length, value_width = attrs.heads_first(types["values"].shape)
        fixed = all(isinstance(n, int) and n for n in (heads, groups, width, value_width))
        self.require(fixed, "the number and size of its heads must be fixed, and above zero")
        self.require(length != 0, "its cache is empty")
        shared = int(heads) % int(groups) == 0
        self.require(shared, f"{heads} query heads cannot share {groups} heads of keys")
        expected = {
            "key": (batch, groups, tokens, width),
            "value": (batch, groups, tokens, value_width),
            "keys": attrs.heads_first((batch, groups, length, width)),
            "values": attrs.heads_first((batch, groups, length, value_width)),
            "position": (batch,) * attrs.by_row + (tokens,) * (not attrs.consecutive),
            "sinks": (heads,),
        }
        for name in filter(types.__contains__, expected):
            given, shape = types[name].shape, expected[name]
            fits = len(given) == len(shape) and all(map(may_be_equal, given, shape))
            self.require(fits, f"{name} {types[name].text} does not fit x {types['x'].text}")
        for name in ("keys", "values"):
            self.require(types[name].dtype == attrs.dtype, f"{name} must be {attrs.dtype}")
        if mask := types.get("mask"):
            sides = zip(reversed(mask.shape), (length, tokens, heads, batch), strict=False)
            fits = mask.rank <= 4 and all(n == 1 or may_be_equal(n, size) for n, size in sides)
            fits = fits and (mask.dtype == "bool") == (attrs.fill is not None)
            self.require(fits, f"mask {mask.text} does not fit the scores")
        self._check_prologue(types)

    def _check_prologue(self, types: Mapping[str, TensorType]) -> None:
        attrs, (batch, _, tokens, width) = self.attrs, types["x"].shape
        for name, norm in attrs.projections.items():
            is_plain = not norm or not (norm.centred or norm.epilogue)
            self.require(is_plain, "its norms subtract no mean, and have no steps")
            rows = TensorType.of(self._normed_shape(types[name].shape), types[name].dtype)
            self.require_no(merged_mismatch(attrs.norms_of(name), {**types, name: rows}, name))
        if rope := attrs.rope:
            stops = [tensor.start + 2 * rope.pairs for tensor in rope.tensors]
            fits = len(stops) == 1 + attrs.writes and max(stops) <= int(width)
            self.require(fits, "it must rotate channels of the query, and of any new key")
            for name in ("cos", "sin"):
                shape = types[name].shape
                fits = shape[-1:] in ((rope.pairs,), (2 * rope.pairs,))
                fits = fits and broadcasts_to(shape[:-1], (batch, 1, tokens))
                self.require(fits, f"{name} {types[name].text} is not the same for all heads")

    def _normed_shape(self, shape: Shape) -> Shape:
        batch, heads, tokens, width = shape
        return (batch, tokens, int(heads) * int(width)) if self.attrs.norms_span_heads else shape

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        attrs, named = self.attrs, self.named_operands

        def scaled(name: str) -> SSAValue:
            norms, shape = attrs.norms_of(name), type_of(named[name]).shape
            if not (norms and attrs.norms_span_heads):
                return after_each(build, norms, named, name)[-1]
            by_token = build.transpose(named[name], SWAPPED)
            rows = build.reshape(by_token, self._normed_shape(shape))
            normed = after_each(build, norms, named | {name: rows}, name)[-1]
            return build.transpose(build.reshape(normed, type_of(by_token).shape), SWAPPED)

        def swapped(value: SSAValue) -> SSAValue:
            return build.transpose(value, SWAPPED) if attrs.tokens_first else value

        def written(cache: SSAValue, update: SSAValue) -> SSAValue:
            operands = cache, named["position"], swapped(build.cast(update, attrs.dtype))
            return build.add_op(core.Put.of(operands, [cache.type], attrs.place))

        projections = [*map(scaled, attrs.projections)]
        if attrs.rope:
            turning = [*projections[:2], named["cos"], named["sin"]]
            projections[:2] = rotated(build, attrs.rope, turning)
        query, *new = projections
        caches = [named["keys"], named["values"]]
        caches = [*map(written, caches, new)] or caches
        operands = [build.cast(query, attrs.dtype), *map(swapped, caches)]
        if attrs.fill:
            bias = TensorType.of(type_of(named["mask"]).shape, "fp32")
            zero = build.constant(0, "fp32")
            operands.append(build.add_op(core.Fill.of([zero, named["mask"]], [bias], attrs.fill)))
        elif attrs.masked:
            operands.append(named["mask"])
        operands += [named["sinks"]] if attrs.softmax.has_sinks else []
        shape = (*type_of(query).shape[:-1], type_of(caches[1]).shape[-1])
        attention = core.Attention.of(operands, [TensorType.of(shape, attrs.dtype)], attrs.softmax)
        return [build.add_op(attention), *caches[: len(new)]]

    def describe(self) -> str:
        types = {name: type_of(value).text for name, value in self.named_operands.items()}
        parts = [
            f"query {types['x']}",
            f"cache {types['keys']}" + " that is only read" * (not self.attrs.writes),
            self.attrs.masked and f"mask {types['mask']}",
            "sinks" in types and "sinks",
            self.attrs.softmax.cap and f"scores capped at {self.attrs.softmax.cap:g}",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))


class DecodeAttention(OverCaches[DecodeAttentionAttrs]):
    name = "fused.decode_attention"
    attrs_type = DecodeAttentionAttrs
    updates: ClassVar = {"new_keys": "keys", "new_values": "values"}

    def extras(self) -> str:
        return "the write to the caches"


class CrossAttention(OverCaches[CrossAttentionAttrs]):
    """It only reads its caches: those of an encoder, or of an earlier layer."""

    name = "fused.decode_cross_attention"
    attrs_type = CrossAttentionAttrs
