"""Device functions that all Triton kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_SECTOR_BITS = tl.constexpr(256)
"""What one prefetch is sure to bring into L2."""


class Tile(NamedTuple):
    rows: tl.tuple
    """Each row's index along each leading axis."""
    rows_exist: tl.tensor
    channels: tl.tensor
    channels_exist: tl.tensor


def index_type(count: int) -> tl.dtype:
    """Dividing in 64 bits takes several times as long."""
    return tl.int32 if count < 2**31 else tl.int64


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round to `dtype`, to nearest with ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter's own conversion truncates.
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        narrowed = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrowed = values.to(dtype)
    return narrowed


@triton.jit
def round_to(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nearest values that `dtype` can hold, still as fp32."""
    return narrow(values, dtype).to(tl.float32)


@triton.constexpr_function
def type_named(name: str) -> tl.dtype:
    return {"bf16": tl.bfloat16, "fp16": tl.float16}.get(name, tl.float32)


@triton.jit
def narrow_as(values: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """`narrow`, to a type under its name in the IR."""
    return narrow(values, type_named(name))


@triton.jit
def round_as(values: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return narrow_as(values, name).to(tl.float32)


@triton.jit
def dot(lhs: tl.tensor, rhs: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`sums + lhs @ rhs`, with exact products."""
    if INTERPRETED or lhs.dtype != rhs.dtype or lhs.dtype == tl.float32:
        # The default for fp32 would be tf32; the interpreter cannot multiply bf16.
        sums = tl.dot(lhs.to(tl.float32), rhs.to(tl.float32), sums, input_precision="ieee")
    else:
        sums = tl.dot(lhs, rhs, sums)
    return sums


@triton.jit
def folded(values: tl.tensor, length: tl.constexpr) -> tl.tensor:
    """With neighbours on the last of three axes added up, so that `length` sums remain."""
    fold: tl.constexpr = values.shape[2] // length
    if fold > 1:
        values = tl.sum(tl.reshape(values, (values.shape[0], values.shape[1], length, fold)), 3)
    return values


@triton.jit
def unravel(row: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """The index along each axis of the rows with these numbers."""
    index = ()  # type: tl.tuple
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        index = (row % sizes[axis],) + index  # noqa: RUF005 (Triton has no unpacking)
        row //= sizes[axis]
    return (row,) + index  # noqa: RUF005


@triton.jit
def row_offsets(index: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offsets = index[0].to(tl.int64) * strides[0]
    for axis in tl.static_range(1, len(index)):
        offsets += index[axis].to(tl.int64) * strides[axis]
    return offsets


@triton.jit
def load_tile(tensor: tl.tensor, strides: tl.tuple, tile: Tile) -> tl.tensor:
    """With a single stride it has a value for each channel, and is loaded as a vector."""
    offsets, mask = tile.channels * strides[len(strides) - 1], tile.channels_exist
    if len(strides) > 1:
        rows = row_offsets(tile.rows, strides)[:, None]
        values = tl.load(tensor + rows + offsets, tile.rows_exist[:, None] & mask, 0.0)
    else:
        values = tl.load(tensor + offsets, mask, 0.0)
    return values


@triton.jit
def span(tile: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """The indices in a tile. They are 64-bit, since times a stride they can pass 2**31."""
    return tile.to(tl.int64) * size + tl.arange(0, size)


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start bringing these addresses into L2, which stays coherent with any writer."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
        "=r,l",
        [pointers],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_block(
    corner: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
    row_stride: tl.tensor,
) -> None:
    """Its columns touch in memory. It is clamped to the `rows` x `cols` that exist."""
    step: tl.constexpr = min(tile_cols, _SECTOR_BITS // corner.dtype.element_ty.primitive_bitwidth)
    row = tl.minimum(tl.arange(0, tile_rows), rows - 1).to(tl.int64)
    col = tl.minimum(tl.arange(0, tile_cols // step) * step, cols - 1)
    prefetch(corner + row[:, None] * row_stride + col[None, :])


@triton.jit
def await_operands() -> None:
    """With dependent launch a kernel starts while the one before it still runs.

    Any operand can be the result of that kernel, so before this call only `prefetch` is safe.
    """
    gdc_launch_dependents()
    gdc_wait()


class Rows(NamedTuple):
    """A tile's rows of one operand, each running along the input channels."""

    starts: tl.tensor
    exist: tl.tensor
    stride: tl.tensor


@triton.jit
def load(rows: Rows, k: tl.tensor, end: tl.constexpr, eviction: tl.constexpr) -> tl.tensor:
    mask = rows.exist
    if tl.constexpr(end) % k.numel:
        mask = mask & (k < end)
    return tl.load(rows.starts + k.to(tl.int64) * rows.stride, mask, 0.0, eviction_policy=eviction)


@triton.jit
def with_new_axes(rows: Rows, axes: tl.constexpr) -> Rows:
    return Rows(tl.expand_dims(rows.starts, axes), tl.expand_dims(rows.exist, axes), rows.stride)
