"""A workgroup takes the queries that share one head of the caches, over a slice of its tokens.

Each workgroup writes the new keys and values itself. All write the same bits, so none waits for
another. Over a short cache its time is that of the instructions after the wait, so addresses are
worked out before it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import triton
import triton.language as tl

from opgraft.declarations.decode_attention import Cache, TritonAttention
from opgraft.declarations.problem import Sizes
from opgraft.declarations.views import Strided, on_four_axes
from opgraft.ir.fused.decode_attention import DecodeAttentionAttrs
from opgraft.ir.fused.norm import NormAttrs
from opgraft.ir.fused.rope import RopeAttrs, Rotated
from opgraft.kernels.triton.common import await_operands, dot, narrow, prefetch, prefetch_block
from opgraft.kernels.triton.heads import (
    NOTHING,
    Index,
    View,
    bias_of,
    biased,
    fetched,
    is_blind,
    located,
    mask_rows,
    places,
    prefetch_scale,
    prepared,
    projected,
    scanned,
    scatter,
    visible,
)
from opgraft.kernels.triton.instance import Instance, Pointers

_SHORTEST_SIDE = 16
_SCANNED_PER_WARP = 1024


@dataclass(frozen=True)
class _Part:
    """A query, a key or a value."""

    width: int
    padded: int
    norm: NormAttrs | None
    heads: int
    """That its norm spans."""
    rope: RopeAttrs | None
    rotated: Rotated | None
    full_cos: bool
    full_sin: bool


@dataclass(frozen=True)
class _Shape:
    attrs: DecodeAttentionAttrs
    parts: tuple[_Part, ...]
    groups: int
    sharing: int
    """The query heads in a group."""
    width: int
    value_width: int
    padded_width: int
    padded_value_width: int
    slice_width: int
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
    heads: tl.tuple, strides: tl.tuple, position: View, at: Index, shape: tl.constexpr
) -> tl.tuple:
    """Where the position, the key and the value of some new tokens lie."""
    key: tl.constexpr = shape.parts[1]
    value: tl.constexpr = shape.parts[2]
    offsets = at.batch * position.strides[0] + at.token * position.strides[3]
    return (
        ((position.start + offsets, at.exist),),
        located(projected(heads[1], strides[1]), at, key),
        located(projected(heads[2], strides[2]), at, value),
    )


@triton.jit
def _write(
    heads: tl.tuple, strides: tl.tuple, keys: View, values: View, at: Index, new: tl.tuple,
    length: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = keys.start.dtype.element_ty
    key_part: tl.constexpr = shape.parts[1]
    value_part: tl.constexpr = shape.parts[2]
    place = new[0][0].to(tl.int64) + at.token * shape.attrs.consecutive
    if shape.attrs.wraps:
        place = tl.where(place < 0, place + length, place)
    inside = (place >= 0) & (place < length)
    tl.device_assert(inside | ~at.exist, "a token's position is outside the cache")
    slots = Index(at.batch, at.head, place, at.exist & inside)
    key = prepared(new[1], projected(heads[1], strides[1]), at, key_part)
    value = prepared(new[2], projected(heads[2], strides[2]), at, value_part)
    scatter(keys, slots, tl.constexpr(shape.width), narrow(key, dtype))
    scatter(values, slots, tl.constexpr(shape.value_width), narrow(value, dtype))


@triton.jit
def _block(corners: tl.tuple, steps: tl.tuple, start: tl.tensor, end: tl.tensor) -> tl.tuple:
    """The keys, the values and any mask of the tokens from `start` on."""
    seen, moved = start + tl.arange(0, corners[0][0].shape[0]) < end, ()
    for at in tl.static_range(len(corners)):
        exist = corners[at][1] & (seen[:, None] if at < 2 else seen[None, :])
        moved += ((corners[at][0] + tl.cast(start, tl.int64) * steps[at], exist),)
    return fetched(moved)


@triton.jit
def _capped(scores: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    """`cap * tanh(scores / cap)`. Near 0 the quotient would cancel, and a series takes over."""
    x = scores / cap
    square = x * x
    tail = 2 / 15 + square * (-17 / 315 + square * (62 / 2835))
    series = x + x * square * (-1 / 3 + square * tail)
    return cap * tl.where(square < 1 / 16, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _gathered(
    before: tl.tuple, query: tl.tensor, block: tl.tuple, exist: tl.tensor, shape: tl.constexpr
) -> tl.tuple:
    """The sums, the top score and the total, after one more block."""
    sums, top, total = before
    scores = dot(query, block[0].T, tl.zeros((query.shape[0], exist.numel), tl.float32))
    scores *= shape.attrs.softmax.scale
    if shape.attrs.softmax.cap != 0:
        scores = _capped(scores, tl.constexpr(shape.attrs.softmax.cap))
    if shape.attrs.masked:
        scores = biased(scores, bias_of(block[2], shape))
    scores = tl.where(exist[None, :], scores, NOTHING)
    higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
    shift = tl.where(higher == NOTHING, 0.0, higher)
    weights, fade = tl.exp(scores - shift), tl.exp(top - shift)
    total = total * fade + tl.sum(weights, 1, keep_dims=True)
    return dot(narrow(weights, query.dtype), block[1], sums * fade), higher, total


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
    stages: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """With `split_k` slices of the cache, `out` is scratch memory for `add_slices`."""
    x, position = projected(heads[0], head_strides[0]), View(others[0], strides[0])
    mask = View(others[1], strides[1])
    keys, values = View(others[2], strides[2]), View(others[3], strides[3])
    dtype: tl.constexpr = keys.start.dtype.element_ty
    query_part: tl.constexpr = shape.parts[0]
    writes: tl.constexpr = len(heads) > 1
    queries = shape.sharing * tokens
    part, tile = tl.program_id(0) % split_k, tl.program_id(0) // split_k
    number, tile = tile // tl.cdiv(queries, tile_tokens), tile % tl.cdiv(queries, tile_tokens)
    batch, group = number // shape.groups, number % shape.groups
    row, token = tile * tile_tokens + tl.arange(0, tile_tokens), tl.arange(0, shape.token_block)
    at = Index(batch, group * shape.sharing + row // tokens, row % tokens, row < queries)
    new_at, cached = Index(batch, group, token, token < tokens), tl.arange(0, block_k)
    channel = tl.arange(0, shape.padded_width)[None, :]
    value_channel = tl.arange(0, shape.padded_value_width)[None, :]
    # With one block for each workgroup, it need not know what the mask leaves to the others.
    is_short = (length <= split_k * block_k) & (shape.mask_heads * tokens <= shape.token_block)
    own_first, own_end = part * block_k, tl.minimum((part + 1) * block_k, length)

    query, in_block = located(x, at, query_part), Index(batch, group, cached, cached >= 0)
    corners = (
        places(keys, in_block, channel, channel < shape.width),
        places(values, in_block, value_channel, value_channel < shape.value_width),
    )
    steps = keys.strides[2], values.strides[2], mask.strides[3]
    if writes:
        new = _new_rows(heads, head_strides, position, new_at, shape)
    if shape.attrs.masked:
        rows, own = mask_rows(batch, group, 0, tokens, shape), own_first + cached[None, :]
        has_one_row: tl.constexpr = shape.mask_heads * shape.token_block == 1
        corners += (places(mask, rows if has_one_row else at, cached[None, :], own >= 0),)
        own_mask = places(mask, rows, own, own < length)
    slot = ((number.to(tl.int64) * queries + row) * split_k + part)[:, None]
    slices, exist = out + slot * shape.slice_width, at.exist[:, None]
    if dependent_launch:
        guess = length
        if writes:
            # The position may be stale here, so it only guesses how much of the cache is in use.
            last = tl.load(position.start + batch * position.strides[0], volatile=True)
            guess = tl.where(last >= 0, tl.minimum(last.to(tl.int32) + tokens, length), length)
            key_part: tl.constexpr = shape.parts[1]
            prefetch_scale(new[1], key_part)
        prefetch_scale(query, query_part)
        first, end = _share(0, guess, part, split_k)
        first = tl.where(is_short, own_first, first)
        extent = first, tl.where(is_short, tl.minimum(own_end, guess), end)
        _prefetch(keys, batch, group, extent, tl.constexpr(shape.width), 2 * block_k)
        _prefetch(values, batch, group, extent, tl.constexpr(shape.value_width), 2 * block_k)
        await_operands()

    if shape.attrs.masked:
        own_mask = fetched((own_mask,))[0]
    if writes:
        new = fetched(new[0]), fetched(new[1]), fetched(new[2])
    query = fetched(query)
    if shape.attrs.masked:
        first, end, sees = scanned(own_mask, rows, own, length, shape)
        if (is_blind(rows, sees) != 0) | (not is_short):
            lowest, highest = visible(mask, batch, group, tokens, length, shape)
            first, end = _share(lowest, highest, part, split_k)
            first = tl.where(is_short, tl.maximum(own_first, lowest), first)
            end = tl.where(is_short, tl.minimum(own_end, highest), end)
    else:
        first, end = _share(0, length, part, split_k)
    if writes:
        _write(heads, head_strides, keys, values, new_at, new, length, shape)
        for start in range(shape.token_block, tokens, shape.token_block):
            later = Index(batch, group, start + token, start + token < tokens)
            more = _new_rows(heads, head_strides, position, later, shape)
            loaded = fetched(more[0]), fetched(more[1]), fetched(more[2])
            _write(heads, head_strides, keys, values, later, loaded, length, shape)
        tl.debug_barrier()
    # Loaded inside a loop that has no stages, the values would wait for the keys.
    if stages == 1:
        block = _block(corners, steps, first, end)
    query = narrow(prepared(query, x, at, query_part), dtype)

    nothing = tl.full((tile_tokens, 1), NOTHING, tl.float32)
    zeros = tl.zeros((tile_tokens, value_channel.numel), tl.float32)
    gathered = zeros, nothing, tl.zeros((tile_tokens, 1), tl.float32)
    for start in range(first, end, block_k):
        if stages > 1:
            block = _block(corners, steps, start, end)
        gathered = _gathered(gathered, query, block, start + cached < end, shape)
        if stages == 1 and start + block_k < end:
            block = _block(corners, steps, start + block_k, end)
    sums, top, total = gathered

    if split_k == 1:
        _store(View(out, out_strides), sinks, at, (sums, top, total), shape)
    else:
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
    head, token = number // tokens, number % tokens + tl.zeros((1,), tl.int32)
    if dependent_launch:
        if sinks is not None:
            prefetch(sinks + head % heads * shape.sink_stride)
        await_operands()
    tops = tl.load(slices + shape.padded_value_width, part < split_k, NOTHING)
    totals = tl.load(slices + shape.padded_value_width + 1, part < split_k, 0.0)
    sums = tl.load(slices + tl.arange(0, shape.padded_value_width)[None, :], part < split_k, 0.0)
    top = tl.max(tops)
    fade = tl.exp(tops - tl.where(top == NOTHING, 0.0, top))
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

    def part(at: int, name: str) -> _Part:
        _, heads, _, channels = views[name].shape
        rope, norm = attrs.rope if name != "value" else None, attrs.projections[name]
        padded, spanned = (
            cache.padded_widths[name == "value"],
            heads if attrs.norms_span_heads else 1,
        )
        return _Part(
            channels, padded, norm, spanned, rope, rope.tensors[at] if rope else None, *full
        )

    shape = _Shape(
        attrs,
        tuple(part(at, name) for at, name in enumerate(attrs.projections)),
        groups,
        sharing,
        width,
        value_width,
        padded_width=cache.padded_widths[0],
        padded_value_width=cache.padded_widths[1],
        slice_width=cache.slice_width,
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
        """With a cache's rows a fixed way apart, a block's loads share one address."""
        own = ((name in ("keys", "values"), views[name].strides) for name in names)
        return tuple((a, b, tl.constexpr(c) if fixed else c, d) for fixed, (a, b, c, d) in own)

    prologues = tuple(
        present(name, f"{name}_norm_weight", f"{name}_norm_epsilon", "cos", "sin")
        for name in attrs.projections
    )
    others = present("position", "mask", "keys", "values")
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
