"""Writes a few tokens' keys and values into their caches, and attends over the whole caches.

The query and the key may first be normalised, head by head, and then rotated. Tensors are
[batch, heads, tokens, channels], and neighbouring query heads share a head of the caches.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.base import FusedOp, Roles, SizeT
from opgraft.ir.fused.rms_norm import RmsNorm, RmsNormAttrs, norm_roles, normalised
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
    query_norm: RmsNormAttrs | None = None
    key_norm: RmsNormAttrs | None = None

    @property
    def norms(self) -> dict[str, RmsNormAttrs | None]:
        """By the operand that each scales."""
        return {"x": self.query_norm, "key": self.key_norm}

    def hidden(self, mask_dtype: str) -> float:
        return hiding_bias(self.dtype if self.fill else mask_dtype)

    def norm_names(self, operand: str) -> dict[str, str]:
        """The norm's own name for each of its operands, with ours."""
        names = RmsNorm.operand_names(norm) if (norm := self.norms[operand]) else ("x",)
        return {name: operand if name == "x" else f"{operand}_norm_{name}" for name in names}

    def heads_first(self, sizes: Sequence[SizeT]) -> tuple[SizeT, ...]:
        """A cache's sizes or strides, in the order of all other tensors'."""
        return tuple(sizes[axis] for axis in SWAPPED) if self.tokens_first else tuple(sizes)


class DecodeAttention(FusedOp[DecodeAttentionAttrs]):
    name = "fused.decode_attention"
    attrs_type = DecodeAttentionAttrs
    strided = True
    updates: ClassVar = {"new_keys": "keys", "new_values": "values"}

    @staticmethod
    def operand_roles(attrs: DecodeAttentionAttrs) -> Roles:
        return {
            **norm_roles(attrs.query_norm, attrs.norm_names("x")),
            **norm_roles(attrs.key_norm, attrs.norm_names("key")),
            "value": "activation",
            "position": "index",
            **dict.fromkeys(["mask"] * attrs.masked, "activation"),
            **dict.fromkeys(["sinks"] * attrs.softmax.has_sinks, "weight"),
            **dict.fromkeys(["cos", "sin"] * bool(attrs.rope), "activation"),
            "keys": "state",
            "values": "state",
        }

    @staticmethod
    def other_dtypes(attrs: DecodeAttentionAttrs) -> Mapping[str, Collection[str]]:
        return {"mask": ("bool", *KERNEL_DTYPES)}

    @classmethod
    def result_shapes(
        cls, attrs: DecodeAttentionAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        x, *_, keys, values = shapes
        results = {"out": (*x[:-1], *values[-1:]), "new_keys": keys, "new_values": values}
        return {name: (shape, attrs.dtype) for name, shape in results.items()}

    @property
    def token_dims(self) -> Shape:
        return type_of(self.operands[0]).shape[2:3]

    @property
    def terms(self) -> Dim:
        return self.attrs.heads_first(type_of(self.operands[-1]).shape)[2]

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        attrs = self.attrs
        for name in ("x", "key", "value", "keys", "values"):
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
            "position": () if attrs.consecutive else (tokens,),
            **({"sinks": (heads,)} if attrs.softmax.has_sinks else {}),
        }
        for name, shape in expected.items():
            given = types[name].shape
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
        for operand, norm in attrs.norms.items():
            if norm:
                self.require(not norm.residual, "its norms cannot add a residual")
                own = {name: types[ours] for name, ours in attrs.norm_names(operand).items()}
                self.require_no(RmsNorm.mismatch(own, prefix=f"{operand}_norm_"))
        if rope := attrs.rope:
            stops = [tensor.start + 2 * rope.pairs for tensor in rope.tensors]
            fits = len(stops) == 2 and max(stops) <= int(width)
            self.require(fits, "it must rotate channels of both the query and the key")
            for name in ("cos", "sin"):
                shape = types[name].shape
                fits = shape[-1:] in ((rope.pairs,), (2 * rope.pairs,))
                fits = fits and broadcasts_to(shape[:-1], (batch, 1, tokens))
                self.require(fits, f"{name} {types[name].text} is not the same for all heads")

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        attrs, named = self.attrs, self.named_operands

        def scaled(operand: str) -> SSAValue:
            own = {name: named[ours] for name, ours in attrs.norm_names(operand).items()}
            return normalised(build, norm, own)[0] if (norm := attrs.norms[operand]) else own["x"]

        def swapped(value: SSAValue) -> SSAValue:
            return build.transpose(value, SWAPPED) if attrs.tokens_first else value

        def written(cache: str, update: SSAValue) -> SSAValue:
            operands = named[cache], named["position"], swapped(build.cast(update, attrs.dtype))
            place = core.Place(1 if attrs.tokens_first else 2, attrs.consecutive)
            return build.add_op(core.Put.of(operands, [named[cache].type], place))

        query, key = scaled("x"), scaled("key")
        if attrs.rope:
            query, key = rotated(build, attrs.rope, [query, key, named["cos"], named["sin"]])
        keys, values = written("keys", key), written("values", named["value"])
        operands = [build.cast(query, attrs.dtype), swapped(keys), swapped(values)]
        if attrs.fill:
            bias = TensorType.of(type_of(named["mask"]).shape, "fp32")
            zero = build.constant(0, "fp32")
            operands.append(build.add_op(core.Fill.of([zero, named["mask"]], [bias], attrs.fill)))
        elif attrs.masked:
            operands.append(named["mask"])
        operands += [named["sinks"]] if attrs.softmax.has_sinks else []
        shape = (*type_of(query).shape[:-1], type_of(values).shape[-1])
        attention = core.Attention.of(operands, [TensorType.of(shape, attrs.dtype)], attrs.softmax)
        return [build.add_op(attention), keys, values]

    def describe(self) -> str:
        types = {name: type_of(value).text for name, value in self.named_operands.items()}
        mask = f", mask {types['mask']}" if self.attrs.masked else ""
        return f"query {types['x']}, cache {types['keys']}{mask}" + ", sinks" * ("sinks" in types)

    def extras(self) -> str:
        return "the write to the caches"
