"""fp32 logits from 16-bit matrix units: the weight is one short term, or the sum of two."""

from collections.abc import Mapping

import triton
import triton.language as tl
from msgspec.structs import replace

from opgraft.declarations.linear.triton import SplitTerms
from opgraft.declarations.problem import Sizes
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.linear import LOW_SCALE, RouterAttrs
from opgraft.kernels.triton.common import (
    Rows,
    Tile,
    await_operands,
    dot,
    narrow,
    span,
    with_new_axes,
)
from opgraft.kernels.triton.epilogue import finish
from opgraft.kernels.triton.instance import Instance
from opgraft.kernels.triton.linear import operand_strides
from opgraft.kernels.triton.weights import part_rows, place, weight_rows

_LARGEST_BF16 = tl.constexpr(3.3895313892515355e38)
_TF32_BITS = tl.constexpr(-(1 << 13))
_LOW_SCALE = tl.constexpr(LOW_SCALE)


@triton.jit
def _load(rows: Rows, k: tl.tensor, end: tl.constexpr, whole: tl.constexpr) -> tl.tensor:
    mask = rows.exist
    if not whole:
        mask &= k < end
    return tl.load(rows.starts + k.to(tl.int64) * rows.stride, mask, 0.0)


@triton.jit
def _dense_rows(weight: tl.tensor, placed: tl.constexpr, channel: tl.tensor) -> Rows:
    return part_rows(weight_rows((weight,), placed, channel), placed, 0)  # type: ignore[no-any-return]


@triton.jit
def _split(weight: tl.tensor, x_dtype: tl.constexpr) -> tl.tuple:
    """The high term stays finite, so an infinite weight is `high + inf`, and never `inf - inf`."""
    wide = weight.to(tl.float32)
    finite = tl.minimum(tl.maximum(wide, -_LARGEST_BF16), _LARGEST_BF16)
    if x_dtype == tl.bfloat16:
        high = narrow(finite, tl.bfloat16)
        low = narrow(wide - high.to(tl.float32), tl.bfloat16)
    else:
        high = (finite.to(tl.int32, bitcast=True) & _TF32_BITS).to(tl.float32, bitcast=True)
        low = wide - high
    return high, low


@triton.jit
def _add_product(term: tl.tensor, x: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """tf32 holds every bf16 and fp16 value."""
    if term.dtype == x.dtype:
        sums = dot(term, x, sums)
    else:
        sums = tl.dot(term.to(tl.float32), x.to(tl.float32), sums, input_precision="tf32")
    return sums


@triton.jit
def _pair_rows(pairs: tl.tensor, row: tl.tensor, in_features: tl.constexpr) -> tl.tensor:
    return pairs.to(tl.pointer_type(tl.bfloat16), bitcast=True) + row * in_features


@triton.jit
def split_weight(
    weight: tl.tensor,
    pairs: tl.tensor,
    in_features: tl.constexpr,
    placed: tl.constexpr,
    pairs_start: tl.constexpr,
    tile_channels: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """Each row of the weight becomes a row of its high terms, and then one of its low terms."""
    across: tl.constexpr = (in_features + tile_channels - 1) // tile_channels
    channel, k = span(tl.program_id(0) // across, 1), span(tl.program_id(0) % across, tile_channels)
    if dependent_launch:
        await_operands()
    row = _load(_dense_rows(weight, placed, channel), k, in_features, False)
    high, low = _split(row, tl.bfloat16)
    start = _pair_rows(pairs + pairs_start, 2 * channel, in_features)
    tl.store(start + k, high, k < in_features)
    tl.store(start + in_features + k, low, k < in_features)


@triton.jit(do_not_specialize=["tokens"])
def split_terms(
    x: tl.tensor,
    weight: tl.tensor,
    low_weight: tl.tensor,
    pairs: tl.tensor,
    operands: tl.tuple,
    out: tl.tensor,
    tokens: tl.tensor,
    x_strides: tl.tuple,
    strides: tl.tuple,
    in_features: tl.constexpr,
    placed: tl.constexpr,
    low_placed: tl.constexpr,
    pairs_start: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    block_k: tl.constexpr,
    terms: tl.constexpr,
    split_k: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """With `split_k` slices of the input channels, `out` is [slices, tokens, channels]."""
    across: tl.constexpr = placed.end_tile
    length: tl.constexpr = (in_features + block_k * split_k - 1) // (block_k * split_k) * block_k
    whole: tl.constexpr = length * split_k == in_features
    layer: tl.constexpr = placed.layer
    channel = span(tl.program_id(0) % across, tile_channels)
    part = tl.program_id(0) // across % split_k
    token = span(tl.program_id(0) // (across * split_k), tile_tokens)
    x_rows = with_new_axes(Rows(x + token * x_strides[0], token < tokens, x_strides[1]), 1)
    rows = with_new_axes(_dense_rows(weight, placed, channel), 1)
    if dependent_launch:
        await_operands()

    # Apart, the low term's sum is not rounded at the size of the high one's.
    if pairs is None:
        high_sums = tl.zeros((tile_channels, tile_tokens), tl.float32)
        low_sums = high_sums
        for start in range(0, length, block_k):
            k = part * length + start + tl.arange(0, block_k)[None, :]
            a, w = _load(x_rows, k, in_features, whole).T, _load(rows, k, in_features, whole)
            if terms == 1:
                high_sums = _add_product(w, a, high_sums)
            else:
                if low_weight is None:
                    high, low = _split(w, x.dtype.element_ty)
                else:
                    low_rows = _dense_rows(low_weight, low_placed, channel)
                    high, low = w, _load(with_new_axes(low_rows, 1), k, in_features, whole)
                high_sums = _add_product(high, a, high_sums)
                low_sums = _add_product(low, a, low_sums)
        high_sums, low_sums = high_sums.T, low_sums.T
    else:
        row = span(tl.program_id(0) % across, 2 * tile_channels)[:, None]
        starts = _pair_rows(pairs + pairs_start, row, in_features)
        rows = Rows(starts, row < 2 * placed.out_features, 1)
        both = tl.zeros((tile_tokens, 2 * tile_channels), tl.float32)
        for start in range(0, length, block_k):
            k = part * length + start + tl.arange(0, block_k)[None, :]
            a, w = _load(x_rows, k, in_features, whole), _load(rows, k, in_features, whole)
            both = dot(a, w.T, both)
        high_sums, low_sums = tl.split(tl.reshape(both, (tile_tokens, tile_channels, 2)))
    if low_weight is not None:
        low_sums *= _LOW_SCALE
    # An infinite activation times a low term of zero, or of the other sign, is no part of the sum.
    sums = tl.where(tl.abs(high_sums) == float("inf"), high_sums, high_sums + low_sums)

    tile = Tile((token,), token < tokens, channel, channel < placed.out_features)
    if split_k == 1:
        sums = finish(sums, layer, operands, strides, tile)
    offsets = (part.to(tl.int64) * tokens + token)[:, None] * placed.out_features + channel[None, :]
    tl.store(out + offsets, sums, tile.rows_exist[:, None] & tile.channels_exist[None, :])


@triton.jit(do_not_specialize=["tokens"])
def add_slices(
    slices: tl.tensor,
    operands: tl.tuple,
    out: tl.tensor,
    tokens: tl.tensor,
    strides: tl.tuple,
    placed: tl.constexpr,
    tile_channels: tl.constexpr,
    split_k: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """In the order of the slices, so that a call repeats bit for bit."""
    layer: tl.constexpr = placed.layer
    across: tl.constexpr = (placed.out_features + tile_channels - 1) // tile_channels
    token = span(tl.program_id(0) // across, 1)
    channel = span(tl.program_id(0) % across, tile_channels)
    tile = Tile((token,), token < tokens, channel, channel < placed.out_features)
    offsets = token[:, None] * placed.out_features + channel[None, :]
    mask = tile.channels_exist[None, :]
    if dependent_launch:
        await_operands()
    sums = tl.zeros((1, tile_channels), tl.float32)
    for part in tl.static_range(split_k):
        sums += tl.load(
            slices + tokens.to(tl.int64) * (part * placed.out_features) + offsets, mask, 0.0
        )
    tl.store(out + offsets, finish(sums, layer, operands, strides, tile), mask)


def instantiate(
    attrs: RouterAttrs, kernel: SplitTerms, matrices: Mapping[str, Matrix]
) -> list[Instance]:
    (layer,), (names,), x = attrs.layers, attrs.names, matrices["x"]
    presplit, sizes = attrs.presplit and x.dtype == "bf16", Sizes.of(attrs, matrices, x.rows)
    if x.dtype != "bf16" or presplit:
        kernel = replace(kernel, split_first=None)
    weight = "high" if presplit else "weight"
    stored = replace(layer, weight_axes="in_out") if presplit else layer
    placed = place(stored, [matrices[weight]], kernel.tile[1])
    arguments = {
        "pairs_start": kernel.partial_sums(sizes),
        "tokens": x.rows,
        "x_strides": (x.row_stride, x.col_stride),
        "strides": operand_strides(names, matrices),
        "in_features": x.cols,
        "placed": placed,
        "low_placed": place(stored, [matrices["low"]], kernel.tile[1]) if presplit else None,
    }
    pointers = {
        "x": "x",
        "weight": weight,
        "low_weight": "low" if presplit else None,
        "pairs": "scratch" if kernel.split_first else None,
        "operands": (names.addend,),
        "slices": "scratch",
        "out": "out",
    }
    functions = {"split": split_weight, "main": split_terms, "reduce": add_slices}
    own = {"main": {**pointers, "out": "scratch"}} if kernel.split_k > 1 else {}
    return [
        Instance(functions[step], launch, own.get(step, pointers), arguments, kernel.scratch(sizes))
        for step, launch in kernel.launches(sizes).items()
    ]
