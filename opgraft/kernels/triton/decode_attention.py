"""A workgroup takes the queries that share one head of the caches, over a slice of its tokens.

Each workgroup writes the new keys and values itself. All write the same bits, so none waits for
another.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import triton
import triton.language as tl

from opgraft.declarations.decode_attention import Cache, TritonAttention
from opgraft.declarations.problem import Sizes
from opgraft.declarations.views import Strided, on_four_axes
from opgraft.ir.fused.decode_attention import DecodeAttentionAttrs
from opgraft.ir.fused.rms_norm import RmsNormAttrs
from opgraft.kernels.triton.common import await_operands, dot, narrow, prefetch_block
from opgraft.kernels.triton.heads import (
    NOTHING,
    Index,
    Projected,
    View,
    bias_at,
    biased,
    gather,
    prepared,
    projected,
    scatter,
    visible,
)
from opgraft.kernels.triton.instance import Instance, Pointers

_SHORTEST_SIDE = 16
_SCANNED_PER_WARP = 1024


@dataclass(frozen=True)
class _Shape:
    attrs: DecodeAttentionAttrs
    norms: tuple[RmsNormAttrs | None, ...]
    groups: int
    sharing: int
    """The query heads in a group."""
    width: int
    value_width: int
    padded_width: int
    padded_value_width: int
    slice_width: int
    full_cos: bool
    full_sin: bool
    token_block: int
    mask_heads: int
    """How many of a group's heads have a mask of their own."""
    hidden: float
    scanned: int
    """How much of a row of the mask is read at once."""
    scans_once: bool
    sink_stride: int


@triton.jit
def _share(first: tl.tensor, end: tl.tensor, part: tl.tensor, parts: tl.constexpr) -> tl.tuple:
    each = tl.cdiv(end - first, parts)
    return first + part * each, tl.minimum(first + (part + 1) * each, end)


@triton.jit
def _prefetch(
    cache: View,
    batch: tl.tensor,
    group: tl.tensor,
    extent: tl.tuple,
    width: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    first, end, strides = extent[0], extent[1], cache.strides
    corner = cache.start + batch.to(tl.int64) * strides[0] + group.to(tl.int64) * strides[1]
    if (strides[3] == 1) & (first < end):
        corner += first.to(tl.int64) * strides[2]
        block: tl.constexpr = triton.next_power_of_2(width)
        prefetch_block(corner, end - first, width, block_k, block, strides[2])


@triton.jit
def _new_rows(
    key: Projected, value: View, position: View, at: Index, shape: tl.constexpr
) -> tl.tuple:
    place = tl.load(position.start + at.token * position.strides[3], at.exist, 0).to(tl.int64)
    if shape.attrs.consecutive:
        place += at.token
    channel = tl.arange(0, shape.padded_value_width)[None, :]
    values = gather(value, at, channel, channel < shape.value_width)
    return place, prepared(key, at, shape, 1), values.to(tl.float32)


@triton.jit
def _write(
    keys: View, values: View, at: Index, new: tl.tuple, length: tl.tensor, shape: tl.constexpr
) -> None:
    dtype: tl.constexpr = keys.start.dtype.element_ty
    place = tl.where(new[0] < 0, new[0] + length, new[0])
    inside = (place >= 0) & (place < length)
    tl.device_assert(inside | ~at.exist, "a token's position is outside the cache")
    slots = Index(at.batch, at.head, place, at.exist & inside)
    scatter(keys, slots, tl.constexpr(shape.width), narrow(new[1], dtype))
    scatter(values, slots, tl.constexpr(shape.value_width), narrow(new[2], dtype))


@triton.jit
def _store(out: View, sinks: tl.tensor, at: Index, gathered: tl.tuple, shape: tl.constexpr) -> None:
    sums, top, total = gathered
    if sinks is not None:
        head = at.head + tl.zeros_like(at.token)
        sink = tl.load(sinks + head * shape.sink_stride, at.exist, 0.0).to(tl.float32)
        total += tl.exp(sink[:, None] - top)
    if shape.attrs.softmax.empty_is_zero:
        total = tl.where(total == 0, 1.0, total)
    attended = narrow(sums / total, out.start.dtype.element_ty)
    scatter(out, at, tl.constexpr(shape.value_width), attended)


@triton.jit
def attend(
    heads: tl.tuple,
    others: tl.tuple,
    sinks: tl.tensor,
    out: tl.tensor,
    head_strides: tl.tuple,
    strides: tl.tuple,
    out_strides: tl.tuple,
    tokens: tl.tensor,
    length: tl.tensor,
    shape: tl.constexpr,
    tile_tokens: tl.constexpr,
    block_k: tl.constexpr,
    split_k: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """With `split_k` slices of the cache, `out` is scratch memory for `add_slices`."""
    x, key = projected(heads[0], head_strides[0]), projected(heads[1], head_strides[1])
    value, position = View(others[0], strides[0]), View(others[1], strides[1])
    mask = View(others[2], strides[2])
    keys, values = View(others[3], strides[3]), View(others[4], strides[4])
    dtype: tl.constexpr = keys.start.dtype.element_ty
    queries = shape.sharing * tokens
    part, tile = tl.program_id(0) % split_k, tl.program_id(0) // split_k
    number, tile = tile // tl.cdiv(queries, tile_tokens), tile % tl.cdiv(queries, tile_tokens)
    batch, group = number // shape.groups, number % shape.groups
    if dependent_launch:
        # The position may be stale here, so it only guesses how much of the cache is in use.
        guess = tl.minimum(tl.load(position.start, volatile=True).to(tl.int32) + tokens, length)
        extent = _share(0, tl.where(guess > 0, guess, length), part, split_k)
        _prefetch(keys, batch, group, extent, tl.constexpr(shape.width), 2 * block_k)
        _prefetch(values, batch, group, extent, tl.constexpr(shape.value_width), 2 * block_k)
        await_operands()

    row, token = tile * tile_tokens + tl.arange(0, tile_tokens), tl.arange(0, shape.token_block)
    at = Index(batch, group * shape.sharing + row // tokens, row % tokens, row < queries)
    new_at = Index(batch, group, token, token < tokens)
    query = narrow(prepared(x, at, shape, 0), dtype)
    new = _new_rows(key, value, position, new_at, shape)
    first, end = 0, length
    if shape.attrs.masked:
        first, end = visible(mask, batch, group, tokens, length, shape)
    first, end = _share(first, end, part, split_k)
    _write(keys, values, new_at, new, length, shape)
    for start in range(shape.token_block, tokens, shape.token_block):
        later = Index(batch, group, start + token, start + token < tokens)
        _write(keys, values, later, _new_rows(key, value, position, later, shape), length, shape)
    tl.debug_barrier()

    channel = tl.arange(0, shape.padded_width)[None, :]
    value_channel = tl.arange(0, shape.padded_value_width)[None, :]
    top = tl.full((tile_tokens, 1), NOTHING, tl.float32)
    total = tl.zeros((tile_tokens, 1), tl.float32)
    sums = tl.zeros((tile_tokens, value_channel.numel), tl.float32)
    for start in range(first, end, block_k):
        cached = start + tl.arange(0, block_k)
        seen = Index(batch, group, cached, cached < end)
        some_keys = gather(keys, seen, channel, channel < shape.width)
        some_values = gather(values, seen, value_channel, value_channel < shape.value_width)
        if shape.attrs.masked:
            bias = bias_at(mask, at, cached[None, :], seen.exist[None, :], shape)
        scores = dot(query, some_keys.T, tl.zeros((tile_tokens, block_k), tl.float32))
        scores *= shape.attrs.softmax.scale
        if shape.attrs.masked:
            scores = biased(scores, bias)
        scores = tl.where(seen.exist[None, :], scores, NOTHING)
        higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        shift = tl.where(higher == NOTHING, 0.0, higher)
        weights, fade = tl.exp(scores - shift), tl.exp(top - shift)
        total = total * fade + tl.sum(weights, 1, keep_dims=True)
        sums, top = dot(narrow(weights, dtype), some_values, sums * fade), higher

    if split_k == 1:
        _store(View(out, out_strides), sinks, at, (sums, top, total), shape)
    else:
        slot = ((number.to(tl.int64) * queries + row) * split_k + part)[:, None]
        slices, exist = out + slot * shape.slice_width, at.exist[:, None]
        tl.store(slices + value_channel, sums, exist)
        tl.store(slices + shape.padded_value_width, top, exist)
        tl.store(slices + shape.padded_value_width + 1, total, exist)


@triton.jit
def add_slices(
    scratch: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    tokens: tl.tensor,
    shape: tl.constexpr,
    split_k: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """A workgroup for each query."""
    heads: tl.constexpr = shape.groups * shape.sharing
    number, part = tl.program_id(0), tl.arange(0, triton.next_power_of_2(split_k))[:, None]
    slices = scratch + (number.to(tl.int64) * split_k + part) * shape.slice_width
    if dependent_launch:
        await_operands()
    tops = tl.load(slices + shape.padded_value_width, part < split_k, NOTHING)
    totals = tl.load(slices + shape.padded_value_width + 1, part < split_k, 0.0)
    sums = tl.load(slices + tl.arange(0, shape.padded_value_width)[None, :], part < split_k, 0.0)
    top = tl.max(tops)
    fade = tl.exp(tops - tl.where(top == NOTHING, 0.0, top))
    head, token = number // tokens, number % tokens + tl.zeros((1,), tl.int32)
    at = Index(head // heads, head % heads, token, token >= 0)
    gathered = tl.sum(sums * fade, 0, True), top, tl.sum(totals * fade)
    _store(View(out, out_strides), sinks, at, gathered, shape)


def instantiate(
    attrs: DecodeAttentionAttrs, kernel: TritonAttention, tensors: Mapping[str, Strided]
) -> list[Instance]:
    views = on_four_axes(attrs, tensors)
    sizes = Sizes.of(attrs, tensors, tokens := views["x"].shape[2])
    _, groups, sharing, length, width, value_width = cache = Cache.of(sizes)
    token_block = min(triton.next_power_of_2(tokens), _SHORTEST_SIDE)
    scanned = min(
        kernel.warps * _SCANNED_PER_WARP // token_block,
        triton.next_power_of_2(kernel.mask_block or length),
    )
    full = [bool(attrs.rope and views[t].shape[-1] != attrs.rope.pairs) for t in ("cos", "sin")]
    shape = _Shape(
        attrs,
        tuple(attrs.norms.values()),
        groups,
        sharing,
        width,
        value_width,
        padded_width=cache.padded_widths[0],
        padded_value_width=cache.padded_widths[1],
        slice_width=cache.slice_width,
        full_cos=full[0],
        full_sin=full[1],
        token_block=token_block,
        mask_heads=sharing if attrs.masked and views["mask"].strides[1] else 1,
        hidden=attrs.hidden(views["mask"].dtype) if attrs.masked else 0,
        scanned=scanned,
        scans_once=length <= scanned and not kernel.mask_block,
        sink_stride=views["sinks"].strides[-1] if "sinks" in views else 0,
    )

    def present(*names: str) -> tuple[str, ...]:
        """Triton cannot build a tuple that holds None, so the query stands in."""
        return tuple(name if name in views else "x" for name in names)

    def strides(names: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        return tuple(views[name].strides for name in names)

    prologues = tuple(
        present(name, f"{name}_norm_weight", f"{name}_norm_epsilon", "cos", "sin")
        for name in attrs.norms
    )
    others = present("value", "position", "mask", "keys", "values")
    pointers: dict[str, Pointers] = {"heads": prologues, "others": others, "out": "out"}
    pointers["sinks"] = "sinks"
    arguments = {
        "head_strides": tuple(map(strides, prologues)),
        "strides": strides(others),
        "out_strides": views["out"].strides,
        "tokens": tokens,
        "length": length,
        "shape": shape,
    }
    main, *reduces = kernel.launches(sizes).values()
    first = {**pointers, "out": "scratch" if reduces else "out"}
    adding = {**pointers, "scratch": "scratch"}
    return [
        Instance(attend, main, first, arguments, kernel.scratch(sizes), asserts=True),
        *(Instance(add_slices, launch, adding, arguments) for launch in reduces),
    ]
