"""An attention of any number of tokens, which gives its caches back with their keys and values in.

It is `decode_attention` for a host that has no writes in place, and no guards on sizes. So its
kernel checks the dynamic sizes itself, and the same node takes a prompt.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.base import FusedOp, Role, Roles, SizeT
from opgraft.ir.fused.rope import RopeAttrs
from opgraft.ir.op import Attrs
from opgraft.ir.sizes import sum_of
from opgraft.ir.types import (
    KERNEL_DTYPES,
    Dim,
    KernelDType,
    Shape,
    TensorType,
    may_be_equal,
    type_of,
)

Count = Annotated[int, msgspec.Meta(ge=1)]
_LENGTH = "present_length"


class CachedAttentionAttrs(Attrs, frozen=True):
    """The query, the key and the value are each [batch, heads, tokens, channels], or else
    [batch, tokens, heads * channels]. The caches are the former."""

    dtype: KernelDType
    heads: Count
    groups: Count
    width: Count
    value_width: Count
    softmax: core.Softmax
    cache: Literal["concat", "scatter", "lengths"]
    """The new tokens follow the cache, or go to `starts`, or are the last of each row's `lengths`.

    The third is `GroupQueryAttention`, whose operands say the rest.
    """
    out: Literal["heads", "tokens", "flat"] = "heads"
    """Which of the two comes first, after the batch. `flat` has three axes."""
    packed: bool = False
    """Whether `x` holds the key and the value after the query."""
    mask: Literal["exact", "broadcast", "prefix"] | None = None
    """Its last axis is as long as the keys, or may also be 1, or may also be longer."""
    fill: core.Filling | None = None
    window: int = 0
    """If any, how many keys a token sees, its own included."""
    sinks: Literal["zero", "given"] | None = None
    """One more score for each head, which has no value."""
    rope: RopeAttrs | None = None
    """With `lengths`, cos and sin have a row for each position. Otherwise for each token."""
    position_ids: bool = False


class CachedAttention(FusedOp[CachedAttentionAttrs]):
    name = "fused.cached_attention"
    attrs_type = CachedAttentionAttrs
    strided = checks_sizes = True

    @classmethod
    def site_pattern(cls) -> str:
        return "decode_attention"

    @staticmethod
    def operand_roles(attrs: CachedAttentionAttrs) -> Roles:
        by_lengths = attrs.cache == "lengths"
        present: dict[Role, Mapping[str, object]] = {
            "activation": {
                "x": True,
                **dict.fromkeys(("key", "value"), not attrs.packed),
                **dict.fromkeys(("keys", "values"), True),
                **dict.fromkeys(("cos", "sin"), attrs.rope),
                "mask": attrs.mask,
                "sinks": attrs.sinks == "given",
            },
            "index": {
                "starts": attrs.cache == "scatter",
                "lengths": by_lengths or attrs.softmax.has_lengths,
                "total": by_lengths,
                "position_ids": attrs.position_ids,
            },
        }
        return {name: role for role, own in present.items() for name in own if own[name]}

    @staticmethod
    def other_dtypes(attrs: CachedAttentionAttrs) -> Mapping[str, Collection[str]]:
        floats = dict.fromkeys(("keys", "values"), (attrs.dtype,))
        return {**floats, "mask": ("bool",) if attrs.fill else KERNEL_DTYPES, "total": ("int32",)}

    @classmethod
    def result_shapes(
        cls, attrs: CachedAttentionAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        named: dict[str, Any] = dict(zip(cls.operand_names(attrs), shapes, strict=True))
        batch, tokens, past = named["x"][0], named["x"][-2], named["keys"][2]
        length = _LENGTH if attrs.cache == "lengths" else past
        if attrs.cache == "concat":
            length = sum_of([past, named["key"][-2]])
        outs = {
            "heads": (batch, attrs.heads, tokens, attrs.value_width),
            "tokens": (batch, tokens, attrs.heads, attrs.value_width),
            "flat": (batch, tokens, attrs.heads * attrs.value_width),
        }
        results: dict[str, Any] = {
            "out": outs[attrs.out],
            "new_keys": (batch, attrs.groups, length, attrs.width),
            "new_values": (batch, attrs.groups, length, attrs.value_width),
        }
        return {name: (shape, attrs.dtype) for name, shape in results.items()}

    @property
    def sizes_from_values(self) -> Mapping[str, tuple[str, Dim]]:
        past = type_of(self.named_operands["keys"]).shape[2]
        return {_LENGTH: ("total", past)} if self.attrs.cache == "lengths" else {}

    @property
    def token_dims(self) -> Shape:
        return type_of(self.operands[0]).shape[-2:-1]

    @property
    def terms(self) -> Dim:
        return type_of(self.results[1]).shape[2]

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        attrs, by_lengths = self.attrs, self.attrs.cache == "lengths"
        self.require(
            not attrs.heads % attrs.groups, "its query heads cannot share the keys' equally"
        )
        is_whole = by_lengths or not (attrs.packed or attrs.position_ids)
        self.require(
            is_whole and (attrs.width == attrs.value_width or not attrs.packed), "mixes two forms"
        )
        heads = attrs.heads + 2 * attrs.groups * attrs.packed
        sides = {
            "x": (heads, attrs.width),
            "key": (attrs.groups, attrs.width),
            "value": (attrs.groups, attrs.value_width),
        }
        for name, (count, width) in sides.items():
            shape = types[name].shape if name in types else (1, 1, count * width)
            fits = shape[2:] == (count * width,) or (len(shape), shape[1::2]) == (4, (count, width))
            self.require(fits, f"{name} does not have {count} heads of {width} channels")
        for name in ("keys", "values"):
            fits = types[name].rank == 4 and all(
                map(may_be_equal, types[name].shape[1::2], sides[name[:-1]])
            )
            self.require(fits, f"{name} {types[name].text} does not fit its new tokens")
        ranks = {
            "mask": range(5),
            "sinks": [1],
            "starts": [1],
            "lengths": [1, 2],
            "position_ids": [2],
        }
        for name in types.keys() & ranks:
            self.require(
                types[name].rank in ranks[name], f"{name} {types[name].text} has other axes"
            )
        self.require(
            not by_lengths or types["total"].shape in ((), (1,)), "total is no single number"
        )
        if rope := attrs.rope:
            stops = [tensor.start + 2 * rope.pairs for tensor in rope.tensors]
            self.require(len(stops) == 2 and max(stops) <= attrs.width, "rotates past its heads")
            for name in ("cos", "sin"):
                shape = types[name].shape
                fits = shape[-1:] in ((rope.pairs,), (2 * rope.pairs,)) and len(shape) <= 4
                fits = fits and (len(shape) == 2 if by_lengths else shape[-3:-2] in ((), (1,)))
                self.require(fits, f"{name} {types[name].text} is not the same for all heads")

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        """`core` has no lengths for each row. hosts/onnx/attention.py writes it as ONNX's nodes."""
        op = core.Opaque.of(self.operands, self.result_types, core.HostOpName("attention"))
        build.insert(op)
        return op.results

    def describe(self) -> str:
        types = {name: type_of(value).text for name, value in self.named_operands.items()}
        mask = f", mask {types['mask']}" if self.attrs.mask else ""
        return f"query {types['x']}, cache {types['keys']}{mask}"

    def extras(self) -> str:
        turns = "the rotation and " * (self.attrs.cache == "lengths" and bool(self.attrs.rope))
        return f"{turns}the write to the caches"
