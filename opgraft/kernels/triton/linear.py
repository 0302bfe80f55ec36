"""Linear layers on one activation, which may pass through norms first, in one launch.

The weights' sizes and strides are compile-time constants. The token count is not.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from opgraft.declarations.linear.triton import DenseMma, Gemm, Gemv, InWarps, Mma, WaveSplitK
from opgraft.declarations.problem import Sizes
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.linear import GatedMlpAttrs, LayerNames, LinearAttrs
from opgraft.ir.fused.norm import merged_roles
from opgraft.kernels.triton.codes import Plan, plans_of
from opgraft.kernels.triton.common import Tile, await_operands, narrow, span
from opgraft.kernels.triton.epilogue import allows_fp_fusion, finish_with, step_operands
from opgraft.kernels.triton.fragments import Shares, dense_sums, round_of_weights, shares_of
from opgraft.kernels.triton.instance import Instance, Pointers
from opgraft.kernels.triton.norms import (
    Inputs,
    Prologue,
    input_strides,
    prefetch_vectors,
    store_normed,
)
from opgraft.kernels.triton.quantised import quantised_sums
from opgraft.kernels.triton.sums import first_steps, stored_for, sums_of
from opgraft.kernels.triton.weights import Placed, place, prefetch_weight

AnyKernel = Gemv | Gemm | WaveSplitK | Mma | DenseMma
_SMALL_TILE = tl.constexpr(1024)
"""The operands of its epilogue can wait in registers while it is summed."""


@dataclass(frozen=True)
class Work:
    """All that is fixed when the kernel is compiled."""

    placed: tuple[Placed, ...]
    gated: bool
    """Whether the one result is the product of the two layers."""
    prologue: Prologue
    across: int
    """The channel tiles of all results."""
    workgroups: int | None
    """So many persistent ones each take every n-th tile."""
    use_matrix_units: bool
    block_k: int
    """The input channels of one step."""
    fold: int | None
    """Off the matrix units: how many neighbouring products share one accumulator."""
    chunk: int | None
    """How much of a row a norm reads at once."""
    early_steps: int
    """The weights of so many are loaded before the wait. With none, the first is prefetched."""
    last_k: int
    """The input channels of the last of those, which are fewer if the row ends early in it."""
    split_k: int
    length: int
    """Of one slice of the input channels."""
    plans: tuple[Plan, ...]
    """For each result, if quantised weights go to the matrix units."""
    shares: Shares | None
    """If dense ones go there through registers."""
    token_strides: tuple[int, ...]
    """Of each layer's token scale, which is the last of its weight's pointers."""


@triton.jit(do_not_specialize=["tokens", "immutable"])
def linear(
    tensors: tl.tuple,
    weights: tl.tuple,
    operands: tl.tuple,
    outs: tl.tuple,
    normed: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    strides: tl.tuple,
    operand_strides: tl.tuple,
    immutable: tl.tensor,
    work: tl.constexpr,
    adds_slices: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """A workgroup computes one slice of one tile. A second launch then `adds_slices`.

    If there is a shared norm, the first workgroups each store one of its rows instead.
    """
    inputs, number = Inputs(tensors, strides), tl.program_id(0)
    prologue: tl.constexpr = work.prologue
    if dependent_launch and not adds_slices:  # noqa: SIM102 (decided when it is compiled)
        if number == 0:
            prefetch_vectors(inputs, tl.constexpr(prologue.width))
    if normed is not None and not adds_slices:
        if number < tokens:
            if dependent_launch:
                _let_next_start(immutable)
                gdc_wait()
            token = span(number, 1)
            chunk: tl.constexpr = work.chunk
            store_normed(inputs, token, token < tokens, normed, None, prologue, chunk)
            return
        number -= tokens
    if work.workgroups is None:
        _tile(
            number, inputs, weights, operands, outs, scratch, tokens, operand_strides, immutable,
            work, adds_slices, tile_tokens, tile_channels, dependent_launch,
        )  # fmt: skip
    else:
        while number < tl.cdiv(tokens, tile_tokens) * work.across:
            _tile(
                number, inputs, weights, operands, outs, scratch, tokens, operand_strides,
                immutable, work, adds_slices, tile_tokens, tile_channels, dependent_launch,
            )  # fmt: skip
            number += work.workgroups


@triton.jit
def _tile(
    number: tl.tensor,
    inputs: Inputs,
    weights: tl.tuple,
    operands: tl.tuple,
    outs: tl.tuple,
    scratch: tl.tensor,
    tokens: tl.tensor,
    strides: tl.tuple,
    immutable: tl.tensor,
    work: tl.constexpr,
    adds_slices: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    together: tl.constexpr = 1 if adds_slices else work.split_k
    is_small: tl.constexpr = tile_tokens * tile_channels <= _SMALL_TILE
    holds_operands: tl.constexpr = adds_slices or (is_small and not len(work.plans))
    part, number = number % together, number // together
    token, position = span(number // work.across, tile_tokens), number % work.across
    first_token, begin = number // work.across * tile_tokens, part * work.length
    for index in tl.static_range(len(outs)):
        if (position >= work.placed[index].first_tile) & (position < work.placed[index].end_tile):
            tile_number = position - work.placed[index].first_tile
            channel, first = span(tile_number, tile_channels), tile_number * tile_channels
            tile = Tile(
                (token,), token < tokens, channel, channel < work.placed[index].out_features
            )
            if adds_slices:
                if dependent_launch:
                    await_operands()
                loaded = _loaded(operands, strides, index, tile, work)
                sums, ups = _added_slices(scratch, position, tile, work)
            else:
                if dependent_launch:
                    _start_early(weights, index, tile_number, begin, immutable, work, tile_channels)
                if len(work.plans):
                    sums, ups = quantised_sums(
                        inputs, weights if work.gated else (weights[index],), first_token, tokens,
                        first, work, index, dependent_launch,
                    )  # fmt: skip
                else:
                    if work.shares is None:
                        stored = stored_for(weights, index, channel, work)
                        early = first_steps(stored, index, work)
                    else:
                        early = round_of_weights(weights, first, 0, index, work)
                    if dependent_launch:
                        gdc_wait()
                    if holds_operands and together == 1:
                        loaded = _loaded(operands, strides, index, tile, work)
                    if work.shares is None:
                        sums, ups = sums_of(
                            inputs, token, tile.rows_exist, stored, index, early, begin, work
                        )
                    else:
                        sums, ups = dense_sums(
                            inputs, weights, early, first_token, tokens, first, index, work
                        )
                sums = _by_token(sums, weights[index], index, tile, work)
                if work.gated:
                    ups = _by_token(ups, weights[1], 1, tile, work)
            if together > 1:
                exist = tile.rows_exist[:, None]
                tl.store(_slice(scratch, position, part, 0, tile, work), sums, exist)
                if work.gated:
                    tl.store(_slice(scratch, position, part, 1, tile, work), ups, exist)
            else:
                if not holds_operands:
                    loaded = _loaded(operands, strides, index, tile, work)
                _store(sums, ups, loaded, outs[index], index, tile, work)


@triton.jit
def _start_early(
    weights: tl.tuple,
    index: tl.constexpr,
    tile_number: tl.tensor,
    begin: tl.tensor,
    immutable: tl.tensor,
    work: tl.constexpr,
    channels: tl.constexpr,
) -> None:
    placed: tl.constexpr = work.placed[index]
    up: tl.constexpr = work.placed[-1]
    if placed.formula is None:  # noqa: SIM102 (this one is decided when it is compiled)
        if (immutable == 0) | (not work.early_steps):
            first = tile_number.to(tl.int64) * channels
            prefetch_weight(weights[index], placed, first, begin, work, channels)
            if work.gated:
                prefetch_weight(weights[1], up, first, begin, work, channels)
    _let_next_start(immutable)


@triton.jit
def _let_next_start(immutable: tl.tensor) -> None:
    """Weights that are not `immutable` may be the result of a kernel that is still running.

    Then this one waits before it loads them, and before it lets any later kernel start.
    """
    if immutable == 0:
        gdc_wait()
    gdc_launch_dependents()


@triton.jit
def _by_token(
    sums: tl.tensor, parts: tl.tuple, index: tl.constexpr, tile: Tile, work: tl.constexpr
) -> tl.tensor:
    if work.placed[index].layer.token_scale:
        scales = parts[len(parts) - 1] + tile.rows[0] * work.token_strides[index]
        sums *= tl.load(scales, tile.rows_exist, 0.0).to(tl.float32)[:, None]
    return sums


@triton.jit
def _slice(
    scratch: tl.tensor,
    position: tl.tensor,
    part: tl.tensor,
    which: tl.constexpr,
    tile: Tile,
    work: tl.constexpr,
) -> tl.tensor:
    """Tokens are outermost, so the two launches need not agree on a tile's height."""
    cols: tl.constexpr = tile.channels.numel
    own = (tile.rows[0][:, None] * work.across + position) * work.split_k + part
    return scratch + (own * (1 + work.gated) + which) * cols + tl.arange(0, cols)


@triton.jit
def _added_slices(
    scratch: tl.tensor, position: tl.tensor, tile: Tile, work: tl.constexpr
) -> tl.tuple:
    """In the order of the slices, so that a call repeats bit for bit."""
    sums = tl.zeros((tile.rows_exist.numel, tile.channels.numel), tl.float32)
    ups, exist = sums, tile.rows_exist[:, None]
    for part in tl.static_range(tl.constexpr(work.split_k)):
        sums += tl.load(_slice(scratch, position, part, 0, tile, work), exist, 0.0)
        if work.gated:
            ups += tl.load(_slice(scratch, position, part, 1, tile, work), exist, 0.0)
    return sums, ups


@triton.jit
def _loaded(
    operands: tl.tuple, strides: tl.tuple, index: tl.constexpr, tile: Tile, work: tl.constexpr
) -> tl.tuple:
    """For the epilogues of the layer, and of any up projection."""
    own = step_operands(operands[index], strides[index], tile)
    return own, step_operands(operands[1], strides[1], tile) if work.gated else own


@triton.jit
def _store(
    sums: tl.tensor,
    ups: tl.tensor,
    loaded: tl.tuple,
    out: tl.tensor,
    index: tl.constexpr,
    tile: Tile,
    work: tl.constexpr,
) -> None:
    placed: tl.constexpr = work.placed[index]
    layer: tl.constexpr = placed.layer
    up: tl.constexpr = work.placed[-1].layer
    result = finish_with(sums, layer, loaded[0])
    if work.gated:
        result *= finish_with(ups, up, loaded[1])
    offsets = tile.rows[0][:, None] * placed.out_features + tile.channels[None, :]
    mask = tile.rows_exist[:, None] & tile.channels_exist[None, :]
    tl.store(out + offsets, narrow(result, out.dtype.element_ty), mask)


def operand_strides(
    names: LayerNames, matrices: Mapping[str, Matrix]
) -> tuple[tuple[int, ...], ...]:
    """For `finish`. What is the same for all tokens has only a stride for the channels."""

    def strides(matrix: Matrix) -> tuple[int, ...]:
        return (matrix.row_stride, matrix.col_stride)[not matrix.row_stride :]

    return tuple(strides(matrices[name]) if name else (0,) for name in (names.addend, *names.steps))


def work_of(attrs: LinearAttrs, kernel: AnyKernel, matrices: Mapping[str, Matrix]) -> Work:
    x, gated, placed = matrices["x"], isinstance(attrs, GatedMlpAttrs), list[Placed]()
    for layer, names in zip(attrs.layers, attrs.names, strict=True):
        first_tile = placed[-1].end_tile if placed and not gated else 0
        placed.append(place(layer, [matrices[n] for n in names.parts], kernel.tile[1], first_tile))
    block_k = x.cols if isinstance(kernel, Mma) else kernel.block_k
    split_k, length = 1, block_k * max(triton.cdiv(x.cols, block_k), 1)
    early_steps, last_k, row_sums, shares = 0, block_k, None, None
    if isinstance(kernel, Gemm):
        split_k, length = kernel.slices(Sizes.of(attrs, matrices, x.rows))
    elif isinstance(kernel, Gemv):
        early_steps = min(kernel.early_load or 0, length // block_k)
        if attrs.norms and kernel.tile[0] == 1 and early_steps:
            # With less than a pair for each sum, Triton would change layouts in shared memory.
            row_sums, rest = block_k // kernel.fold, x.cols - (early_steps - 1) * block_k
            last_k = min(max(triton.next_power_of_2(rest), 2 * row_sums), block_k)
    elif isinstance(kernel, DenseMma):
        inputs = {name: matrices[name] for name in merged_roles(attrs.norms)}
        early_steps, shares = 1, shares_of(kernel, attrs.activation_dtype(x.dtype), inputs, placed)
    return Work(
        tuple(placed),
        gated,
        Prologue.of(attrs.norms, x.cols, row_sums),
        across=placed[-1].end_tile,
        workgroups=kernel.workgroups if isinstance(kernel, WaveSplitK) else None,
        use_matrix_units=isinstance(kernel, Gemm),
        block_k=block_k,
        fold=None if isinstance(kernel, Gemm | InWarps) else kernel.fold,
        chunk=None if isinstance(kernel, WaveSplitK) else kernel.chunk,
        early_steps=early_steps,
        last_k=last_k,
        split_k=split_k,
        length=length,
        plans=plans_of(attrs, kernel, matrices) if isinstance(kernel, Mma) else (),
        shares=shares,
        token_strides=tuple(
            matrices[n.token_scale].row_stride if n.token_scale else 0 for n in attrs.names
        ),
    )


def aligned_for(kernel: AnyKernel, attrs: LinearAttrs, weights: Iterable[str]) -> tuple[str, ...]:
    """Its `Instance.aligned`."""
    return (*merged_roles(attrs.norms), *weights) if isinstance(kernel, InWarps) else ()


def instantiate(
    attrs: LinearAttrs, kernel: AnyKernel, matrices: Mapping[str, Matrix]
) -> list[Instance]:
    sizes = Sizes.of(attrs, matrices, tokens := matrices["x"].rows)
    pointers: dict[str, Pointers] = {
        "tensors": (*merged_roles(attrs.norms),),
        "normed": "normed",
        "scratch": "scratch",
        "weights": tuple((*n.parts, *filter(None, [n.token_scale])) for n in attrs.names),
        "operands": tuple((names.addend, *names.steps) for names in attrs.names),
        "outs": tuple(names.out for names in attrs.names if names.out in matrices),
    }
    arguments = {
        "tokens": tokens,
        "strides": input_strides(attrs.norms, matrices),
        "operand_strides": tuple(operand_strides(names, matrices) for names in attrs.names),
        "immutable": 0,
        "work": work_of(attrs, kernel, matrices),
    }
    instance = partial(
        Instance,
        scratch=kernel.scratch(sizes),
        fp_fusion=allows_fp_fusion([*attrs.norms.values(), *attrs.layers]),
        aligned=aligned_for(kernel, attrs, (names.weight for names in attrs.names)),
    )
    return [
        instance(linear, launch, pointers, {**arguments, "adds_slices": step == "reduce"})
        for step, launch in kernel.launches(sizes).items()
    ]
