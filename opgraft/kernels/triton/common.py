"""Device functions that all Triton kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

DTYPES = {"bf16": tl.bfloat16, "fp16": tl.float16, "fp32": tl.float32}


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to `dtype`, to nearest with ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter's own conversion truncates.
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        narrowed = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrowed = values.to(dtype)
    return narrowed


@triton.jit
def round_to(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nearest values that `dtype` can hold, still as fp32."""
    return narrow(values, dtype).to(tl.float32)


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
def await_operands() -> None:
    """With dependent launch a kernel starts while the one before it still runs.

    No operand may be loaded before this call, not even a weight: any graph input can be the result
    of that earlier kernel. Only `prefetch` is safe.
    """
    gdc_launch_dependents()
    gdc_wait()
