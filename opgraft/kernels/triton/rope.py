"""`(a, b) -> (a * cos - b * sin, b * cos + a * sin)` for each pair of channels, and copies."""

from collections.abc import Mapping
from dataclasses import dataclass

import triton
import triton.language as tl

from opgraft.declarations.problem import Sizes
from opgraft.declarations.rows import TritonRope
from opgraft.declarations.views import Strided, with_shared_rows
from opgraft.ir.fused.rope import RopeAttrs, tensor_names
from opgraft.kernels.triton.common import (
    Rows,
    await_operands,
    index_type,
    narrow,
    row_offsets,
    unravel,
)
from opgraft.kernels.triton.instance import Instance


@dataclass(frozen=True)
class _Shape:
    attrs: RopeAttrs
    widths: tuple[int, ...]
    full_cos: bool
    """Whether the cache has a column for each member of a pair, and not one for both."""
    full_sin: bool


@triton.jit
def _rows(tensor: tl.tensor, index: tl.tuple, strides: tl.tuple, exist: tl.tensor) -> Rows:
    starts = tensor + row_offsets(index, strides)
    return Rows(starts[:, None], exist[:, None], strides[len(index)])


@triton.jit
def _places(rows: Rows, start: tl.constexpr, count: tl.constexpr, block: tl.constexpr) -> tl.tuple:
    channel = tl.arange(0, block)[None, :]
    pointers = rows.starts + (start + channel).to(tl.int64) * rows.stride
    return pointers, rows.exist & (channel < count)


@triton.jit
def _load(rows: Rows, start: tl.constexpr, count: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    pointers, mask = _places(rows, start, count, block)
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _store(rows: Rows, start: tl.constexpr, count: tl.constexpr, values: tl.tensor) -> None:
    pointers, mask = _places(rows, start, count, values.shape[1])
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)


@triton.jit
def _load_pairs(
    rows: Rows, start: tl.constexpr, pairs: tl.constexpr, pairing: tl.constexpr, block: tl.constexpr
) -> tl.tuple:
    """The pairing `shared` gives both members the same column."""
    if pairing == "interleaved":
        both = _load(rows, start, 2 * pairs, 2 * block)
        first, second = tl.split(tl.reshape(both, (both.shape[0], block, 2)))
    else:
        first = _load(rows, start, pairs, block)
        second = first if pairing == "shared" else _load(rows, start + pairs, pairs, block)
    return first, second


@triton.jit
def _copy(x: Rows, out: Rows, start: tl.constexpr, stop: tl.constexpr) -> None:
    if start < stop:
        block: tl.constexpr = triton.next_power_of_2(stop - start)
        sources, mask = _places(x, start, stop - start, block)
        targets, _ = _places(out, start, stop - start, block)
        values = tl.load(sources, mask)
        if values.dtype != targets.dtype.element_ty:
            values = narrow(values.to(tl.float32), targets.dtype.element_ty)
        tl.store(targets, values, mask)


@triton.jit
def _rotate(
    tensors: tl.tuple,
    strides: tl.tuple,
    index: tl.tuple,
    exist: tl.tensor,
    shape: tl.constexpr,
    which: tl.constexpr,
) -> None:
    pairs: tl.constexpr = shape.attrs.pairs
    start: tl.constexpr = shape.attrs.tensors[which].start
    reads: tl.constexpr = shape.attrs.reads
    writes: tl.constexpr = shape.attrs.writes
    cos_pairing: tl.constexpr = writes if shape.full_cos else "shared"
    sin_pairing: tl.constexpr = writes if shape.full_sin else "shared"
    block: tl.constexpr = triton.next_power_of_2(pairs)
    out = _rows(tensors[0], index, strides[0], exist)
    x = _rows(tensors[1], index, strides[1], exist)
    cos = _rows(tensors[2], index, strides[2], exist)
    sin = _rows(tensors[3], index, strides[3], exist)

    a, b = _load_pairs(x, start, pairs, reads, block)
    cos_a, cos_b = _load_pairs(cos, 0, pairs, cos_pairing, block)
    sin_a, sin_b = _load_pairs(sin, 0, pairs, sin_pairing, block)
    first = a * cos_a + b * sin_a * shape.attrs.signs[0]
    second = b * cos_b + a * sin_b * shape.attrs.signs[1]
    if writes == "interleaved":
        _store(out, start, 2 * pairs, tl.interleave(first, second))
    else:
        _store(out, start, pairs, first)
        _store(out, start + pairs, pairs, second)
    _copy(x, out, 0, start)
    _copy(x, out, start + 2 * pairs, shape.widths[which])


@triton.jit
def rotate_rows(
    tensors: tl.tuple,
    rows: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    index: tl.constexpr,
    shape: tl.constexpr,
    tile_tokens: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """The tiles of all tensors are numbered one after another."""
    if dependent_launch:
        await_operands()
    first = tl.program_id(0).to(index) * tile_tokens
    for which in tl.static_range(len(tensors)):
        if (first >= 0) & (first < rows[which]):
            row = first + tl.arange(0, tile_tokens)
            _rotate(
                tensors[which],
                strides[which],
                unravel(row, sizes[which]),
                row < rows[which],
                shape,
                which,
            )
        first -= (rows[which] + tile_tokens - 1) // tile_tokens * tile_tokens


def instantiate(
    attrs: RopeAttrs, kernel: TritonRope, tensors: Mapping[str, Strided]
) -> list[Instance]:
    names = tuple((out, x, "cos", "sin") for x, out in tensor_names(attrs))
    views = [with_shared_rows(*(tensors[name] for name in group)) for group in names]
    outs = [group[0] for group in views]
    (launch,) = kernel.launches(Sizes.of(attrs, tensors, outs[0].rows)).values()
    full = (tensors[cache].shape[-1] != attrs.pairs for cache in ("cos", "sin"))
    arguments = {
        "rows": tuple(out.rows for out in outs),
        "sizes": tuple(out.shape[:-1] for out in outs),
        "strides": tuple(tuple(view.strides for view in group) for group in views),
        "index": index_type(launch.grid[0] * kernel.tile[0]),
        "shape": _Shape(attrs, tuple(out.shape[-1] for out in outs), *full),
    }
    return [Instance(rotate_rows, launch, {"tensors": names}, arguments)]
