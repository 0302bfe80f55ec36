"""Operands for a decode attention, and masks of the kinds that models make."""

from dataclasses import dataclass

import torch
from devices import DTYPES
from launching import laid_out

from opgraft.ir import core
from opgraft.ir.fused.decode_attention import SWAPPED, CrossAttention, DecodeAttention
from opgraft.ir.fused.norm import NormAttrs
from opgraft.ir.fused.rope import RopeAttrs

BOOLEAN = core.Filling(where=False)


@dataclass(frozen=True)
class Case:
    batch: int = 2
    heads: int = 6
    groups: int = 2
    length: int = 75
    first_position: int = 50
    empty_is_zero: bool = False
    tokens: int = 1
    dtype: str = "bf16"
    width: int = 64
    value_width: int | None = None
    mask: core.Filling | str | None = BOOLEAN
    """How booleans are read, or the type of a bias."""
    position: torch.dtype = torch.int64
    consecutive: bool = False
    tokens_first: bool = False
    layout: str = "contiguous"
    projections: str | None = None
    """The type of the query, the key and the value, if it is not that of the caches."""
    rope: RopeAttrs | None = None
    table_width: int | None = None
    query_norm: NormAttrs | None = None
    key_norm: NormAttrs | None = None
    value_norm: NormAttrs | None = None
    norms_span_heads: bool = False
    by_row: bool = False
    cap: float = 0.0
    writes: bool = True

    @property
    def kind(self):
        return DecodeAttention if self.writes else CrossAttention

    @property
    def attrs(self):
        return self.kind.attrs_type(
            self.dtype,
            core.Softmax(self.width**-0.5, self.empty_is_zero, cap=self.cap),
            masked=self.mask is not None,
            fill=self.mask if isinstance(self.mask, core.Filling) else None,
            consecutive=self.consecutive,
            tokens_first=self.tokens_first,
            rope=self.rope,
            query_norm=self.query_norm,
            key_norm=self.key_norm,
            value_norm=self.value_norm,
            norms_span_heads=self.norms_span_heads,
            by_row=self.by_row,
        )

    @property
    def positions(self):
        firsts = self.first_position - 7 * torch.arange(self.batch)[:, None]
        return (firsts if self.by_row else self.first_position) + torch.arange(self.tokens)

    @property
    def causal(self):
        """[batch, 1, tokens, length]: whether a query sees a key."""
        seen = torch.arange(self.length) <= self.positions[..., None] % self.length
        return seen.expand(self.batch, -1, -1)[:, None].clone()

    def mask_for(self, seen, hidden=-torch.inf):
        if isinstance(self.mask, core.Filling):
            return seen != self.mask.where
        return torch.where(seen, torch.randn(seen.shape), hidden).to(DTYPES[self.mask])

    def operands(self, device, **given):
        """By name, in the op's order."""

        def random(*shape, dtype=self.projections or self.dtype):
            return torch.randn(shape).to(DTYPES[dtype])

        def cache(width):
            tensor = random(self.batch, self.groups, self.length, width, dtype=self.dtype)
            return tensor.permute(SWAPPED).contiguous() if self.tokens_first else tensor

        def projection(heads, width):
            return random(self.batch, self.tokens, heads, width).permute(SWAPPED)

        value_width = self.value_width or self.width
        position = self.positions.to(self.position)
        made = {
            "x": projection(self.heads, self.width),
            "key": projection(self.groups, self.width),
            "value": projection(self.groups, value_width),
            "position": position[..., 0] if self.consecutive else position,
            "keys": cache(self.width),
            "values": cache(value_width),
        }
        for name in ("x", "key", "value"):
            _, heads, _, width = made[name].shape
            made[f"{name}_norm_weight"] = random(width * heads**self.norms_span_heads) / 2
            made[f"{name}_norm_epsilon"] = torch.tensor(0.1)
        if self.mask is not None:
            made["mask"] = self.mask_for(self.causal)
        if self.rope:
            angles = 3 * random(self.batch, 1, self.tokens, self.table_width or self.rope.pairs)
            made["cos"], made["sin"] = angles.cos(), angles.sin()
        names, made = self.kind.operand_names(self.attrs), made | given
        return {name: _laid_out(made[name].to(device), self.layout) for name in names}


def _laid_out(tensor, layout):
    if tensor.is_floating_point() or not tensor.ndim or layout in ("contiguous", "transposed"):
        return laid_out(tensor, layout)
    return torch.stack([tensor, ~tensor], -1)[..., 0]
