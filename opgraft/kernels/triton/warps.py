"""Instructions of an NVIDIA warp, on tensors that have one element for each thread.

Triton's own `dot` would take codes through shared memory into its own layout. Each function here
has a second, plain form, for the interpreter.
"""

import triton
import triton.language as tl

from opgraft.kernels.triton.common import INTERPRETED, narrow_as, type_named

_OWN_THREAD = tl.constexpr(
    "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.ne.b32 p, t, $2; @p trap; "
    "mov.b32 $0, $1; }"
)


@triton.constexpr_function
def _load_text(size: int, is_masked: bool, is_weight: bool) -> str:
    """If four lanes take a whole sector of a weight, none of it is read again."""
    count = max(size // 4, 1)
    results = ", ".join(f"${index}" for index in range(count))
    kind = f"v{count}.b32 {{{results}}}" if count > 1 else f"u{8 * size} $0"
    load = f"ld.global{'.L1::no_allocate.L2::128B' * (is_weight and size >= 8)}.{kind}, [${count}];"
    if not is_masked:
        return load
    zeros = " ".join(f"mov.b32 ${index}, 0;" for index in range(count))
    return f"{{ .reg .pred p; setp.ne.b32 p, ${count + 1}, 0; {zeros} @p {load} }}"


@triton.jit
def load_words(
    pointers: tl.tensor, size: tl.constexpr, mask: tl.tensor = None, is_weight: tl.constexpr = False
) -> tl.tuple:
    """`size` aligned bytes in one instruction, as 32-bit words.

    `tl.load` would need `tl.split`, and Triton 3.6 takes a time to compile it that is quadratic.
    """
    if INTERPRETED:
        kind = tl.uint8 if size == 1 else tl.uint16 if size == 2 else tl.int32
        words, exist = (), tl.full(pointers.shape, 1, tl.int1) if mask is None else mask
        for at in tl.static_range(max(size // 4, 1)):
            words += (tl.load(pointers.to(tl.pointer_type(kind)) + at, exist, 0).to(tl.int32),)
    else:
        text: tl.constexpr = _load_text(size, mask is not None, is_weight)
        count: tl.constexpr = max(size // 4, 1)
        given = [
            pointers.to(tl.int64),
            tl.zeros((), tl.int32) if mask is None else mask.to(tl.int32),
        ]
        if count == 1:
            words = (tl.inline_asm_elementwise(text, "=&r,l,r", given, tl.int32, False, 1),)
        elif count == 2:
            words = tl.inline_asm_elementwise(
                text, "=&r,=&r,l,r", given, (tl.int32, tl.int32), False, 1
            )
        else:
            words = tl.inline_asm_elementwise(
                text,
                "=&r,=&r,=&r,=&r,l,r",
                given,
                (tl.int32, tl.int32, tl.int32, tl.int32),
                False,
                1,
            )
    return words


@triton.jit
def load_run(
    row: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.constexpr, count: tl.constexpr,
    run: tl.constexpr, is_weight: tl.constexpr = False, exists: tl.tensor = None,
) -> tl.tuple:  # fmt: skip
    """`count` floats from `first` on, `run` of them in each load. Those from any `end` on are 0."""
    dtype: tl.constexpr = row.dtype.element_ty
    bits: tl.constexpr = dtype.primitive_bitwidth
    start, values = row + first.to(tl.int64) * stride, ()
    for at in tl.static_range(0, count, run):
        mask = exists
        if end is not None:
            mask = first + at < end if exists is None else exists & (first + at < end)
        words = load_words(start + at * stride, run * bits // 8, mask, is_weight)
        for value in tl.static_range(run):
            word = words[value * bits // 32] >> value * bits % 32
            values += ((word.to(tl.int16) if bits == 16 else word).to(dtype, bitcast=True),)
    return values


@triton.jit
def load_one(pointers: tl.tensor) -> tl.tensor:
    """As `tl.load`, by way of `load_words`."""
    dtype: tl.constexpr = pointers.dtype.element_ty
    bits: tl.constexpr = dtype.primitive_bitwidth
    if INTERPRETED or bits > 32:
        value = tl.load(pointers)
    else:
        word = load_words(pointers, bits // 8)[0]
        value = word.to(tl.int8 if bits == 8 else tl.int16 if bits == 16 else tl.int32).to(
            dtype, bitcast=True
        )
    return value


@triton.jit
def half_of(pairs: tl.tensor, upper: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return (pairs >> 16 * upper).to(tl.int16).to(type_named(dtype), bitcast=True)


@triton.jit
def pair_of(lower: tl.tensor, upper: tl.tensor) -> tl.tensor:
    """Two 16-bit floats in one word."""
    low, high = lower.to(tl.uint16, bitcast=True), upper.to(tl.uint16, bitcast=True)
    return low.to(tl.int32) | high.to(tl.int32) << 16


@triton.constexpr_function
def _masked_text(mask: int, flipped: int) -> str:
    return f"lop3.b32 $0, $1, {mask:#x}, {flipped:#x}, 0x6a;"


@triton.jit
def masked(words: tl.tensor, mask: tl.constexpr, flipped: tl.constexpr) -> tl.tensor:
    """`words & mask ^ flipped`, in both halves. The compiler would take two instructions."""
    if INTERPRETED or mask == 0:
        both = tl.full(words.shape, 0x10001, tl.int32)
        result = words & (both * mask) ^ (both * flipped)
    else:
        text: tl.constexpr = _masked_text(mask * 0x10001, flipped * 0x10001)
        result = tl.inline_asm_elementwise(text, "=r,r", [words], tl.int32, True, 1)
    return result


@triton.constexpr_function
def _add_text(dtype: str) -> str:
    if dtype == "fp16":
        return "add.rn.f16x2 $0, $1, $2;"
    return "{ .reg .b32 one; mov.b32 one, 0x3f803f80; fma.rn.bf16x2 $0, $1, one, $2; }"


@triton.jit
def add_pairs(lhs: tl.tensor, rhs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        lower = half_of(lhs, 0, dtype).to(tl.float32) + half_of(rhs, 0, dtype).to(tl.float32)
        upper = half_of(lhs, 1, dtype).to(tl.float32) + half_of(rhs, 1, dtype).to(tl.float32)
        sums = pair_of(narrow_as(lower, dtype), narrow_as(upper, dtype))
    else:
        sums = tl.inline_asm_elementwise(_add_text(dtype), "=r,r,r", [lhs, rhs], tl.int32, True, 1)
    return sums


@triton.jit
def picked_bytes(low: tl.tensor, high: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Each of the four lowest nibbles of `picks` names one of the eight bytes of the two words."""
    nibbles = tl.zeros_like(low) + picks
    if INTERPRETED:
        word = tl.zeros_like(low)
        for at in tl.static_range(4):
            pick = nibbles >> 4 * at & 7
            word |= (tl.where(pick < 4, low, high) >> 8 * (pick & 3) & 255) << 8 * at
    else:
        text: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        word = tl.inline_asm_elementwise(text, "=r,r,r,r", [low, high, nibbles], tl.int32, True, 1)
    return word


@triton.jit
def e4m3_pair(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The lowest two bytes. It needs sm_89, and has no form for the interpreter."""
    convert: tl.constexpr = "cvt.rn.f16x2.e4m3x2 $0, $1;"
    pair = tl.inline_asm_elementwise(convert, "=r,h", [codes.to(tl.int16)], tl.int32, True, 1)
    if dtype == "bf16":  # The upper half of an fp32 holds each exactly.
        low = half_of(pair, 0, "fp16").to(tl.float32).to(tl.int32, bitcast=True)
        high = half_of(pair, 1, "fp16").to(tl.float32).to(tl.int32, bitcast=True)
        pair = picked_bytes(low, high, 0x7632)
    return pair


@triton.jit
def from_lane(values: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Each thread takes the value of a lane of its warp. Only the lowest five bits name it."""
    if INTERPRETED:
        taken = tl.gather(values, tl.arange(0, values.numel) // 32 * 32 + (lanes & 31), 0)
    else:
        text: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        taken = tl.inline_asm_elementwise(text, "=r,r,r", [values, lanes], tl.int32, False, 1)
    return taken


@triton.jit
def in_own_register(word: tl.tensor) -> tl.tensor:
    """Hides that all lanes agree. ptxas would copy it out of a uniform register for each use."""
    lane = tl.arange(0, word.numel) % 32
    return from_lane(tl.where(lane < 2, word, 0), lane % 2)


@triton.jit
def _exchanged(first: tl.tensor, second: tl.tensor, bit: tl.constexpr) -> tl.tuple:
    thread = tl.arange(0, first.numel)
    is_upper = thread & bit != 0
    taken = from_lane(tl.where(is_upper, first, second), thread ^ bit)
    return tl.where(is_upper, taken, first), tl.where(is_upper, second, taken)


@triton.jit
def transposed_in_fours(words: tl.tuple) -> tl.tuple:
    """Of four neighbours, thread t gets the word t of each."""
    a, b = _exchanged(words[0], words[1], 1)
    c, d = _exchanged(words[2], words[3], 1)
    a, c = _exchanged(a, c, 2)
    b, d = _exchanged(b, d, 2)
    return a, b, c, d


@triton.jit
def _matrix(first: tl.tensor, second: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """[warp, g, 16]: what the four threads of each g have in two registers."""
    words = tl.join(first, second)
    values = tl.join(half_of(words, 0, dtype), half_of(words, 1, dtype)).to(tl.float32)
    return tl.reshape(values, (first.numel // 32, 8, 16))


@triton.constexpr_function
def _mma_text(dtype: str) -> str:
    name = dtype.replace("fp", "f")
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {operands};"


@triton.jit
def mma(
    upper: tl.tuple, lower: tl.tuple, x: tl.tuple, sums: tl.tuple, dtype: tl.constexpr
) -> tl.tuple:
    """Adds the products of two registers of each of two rows with two of the activation.

    The thread (g, t) gives its rows and the column g, and gets its rows' columns 2t and 2t + 1.
    """
    if INTERPRETED:
        columns, added = _matrix(x[0], x[1], dtype)[:, None, :, :], ()
        for row in tl.static_range(2):
            own = lower if row else upper
            products = tl.sum(_matrix(own[0], own[1], dtype)[:, :, None, :] * columns, 3)
            even, odd = tl.split(tl.reshape(products, (x[0].numel, 2)))
            added += (sums[2 * row] + even, sums[2 * row + 1] + odd)
    else:
        added = tl.inline_asm_elementwise(
            _mma_text(dtype),
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            [upper[0], lower[0], upper[1], lower[1], x[0], x[1],
             sums[0], sums[1], sums[2], sums[3]],
            (tl.float32, tl.float32, tl.float32, tl.float32), False, 1,
        )  # fmt: skip
    return added


@triton.jit
def stacked(values: tl.tuple) -> tl.tensor:
    """Along new axes of size 2."""
    if len(values) == 1:
        whole = values[0]
    else:
        joined = ()
        for at in tl.static_range(len(values) // 2):
            joined += (tl.join(values[at], values[at + len(values) // 2]),)
        whole = stacked(joined)
    return whole


@triton.jit
def in_own_thread(values: tl.tensor) -> tl.tensor:
    """Stops the kernel if Triton has not given element i to thread i, as all of this assumes."""
    if not INTERPRETED:
        given = [values, tl.arange(0, values.numel)]
        values = tl.inline_asm_elementwise(_OWN_THREAD, "=f,f,r", given, tl.float32, False, 1)
    return values
