"""Routed experts, on the sums of the linear kernels. A pair is a token and one of its ids.

The first launch waits for all operands before it lets the next one start. So that one may load
the ids, and the weights that they name, before it waits itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from opgraft.declarations.problem import Sizes
from opgraft.declarations.routed_experts import Mixture, TritonExperts
from opgraft.declarations.views import Matrix, Strided
from opgraft.ir.fused.epilogue import operand_names
from opgraft.ir.fused.linear import Layer, LayerNames
from opgraft.ir.fused.norm import merged_roles
from opgraft.ir.fused.routed_experts import RoutedExpertsAttrs
from opgraft.kernels.triton.common import Rows, Tile, await_operands, load, narrow, span, type_named
from opgraft.kernels.triton.epilogue import allows_fp_fusion, finish, per_channel
from opgraft.kernels.triton.fragments import dense_sums, round_of_weights
from opgraft.kernels.triton.instance import Instance, Pointers
from opgraft.kernels.triton.linear import Work, aligned_for, operand_strides, work_of
from opgraft.kernels.triton.norms import Inputs, input_strides, prefetch_vectors
from opgraft.kernels.triton.quantised import quantised_sums
from opgraft.kernels.triton.sums import first_steps, stored_for, sums_of
from opgraft.kernels.triton.weights import prefetch_weight

_NO_PAIR = tl.constexpr(2**31 - 1)


@dataclass(frozen=True)
class _Block:
    experts: int
    top_k: int
    slots: int
    """The top k, padded."""
    inner: int
    width: int
    outside: str
    interleaved: bool
    weighs_input: bool
    inner_dtype: str
    rows_per_pair: int
    layers: tuple[Layer, ...]
    """Without their formats, for `finish`. The last stands for the weighted sum."""


@dataclass(frozen=True)
class _Stacks:
    """Those that one launch reads."""

    work: Work
    outputs: int
    """Of one expert."""
    across: int
    strides: tuple[int, ...]
    """From one expert to the next. Quantised experts have none: their channels count on."""


class _Routes(NamedTuple):
    ids: tl.tensor
    weights: tl.tensor
    strides: tl.tuple


@triton.jit
def _route(
    routes: _Routes, token: tl.tensor, slot: tl.tensor, exist: tl.tensor, block: tl.constexpr
) -> tl.tuple:
    """The expert of each pair and its weight. A pair that reads none has -1, and what it adds."""
    token, strides = token.to(tl.int64), routes.strides
    given = tl.load(routes.ids + token * strides[0] + slot * strides[1], exist, 0).to(tl.int64)
    weight = tl.load(routes.weights + token * strides[2] + slot * strides[3], exist, 0.0)
    weight, rest = weight.to(tl.float32), 0.0
    if block.outside == "nan":
        given, rest = tl.where(given < 0, given + block.experts, given), float("nan")
    expert = tl.minimum(tl.maximum(given, 0), block.experts - 1)
    reads = expert == given
    if block.outside == "clamp":
        reads |= weight != 0
    weight = tl.where(reads, weight, rest)
    return tl.where(exist & reads, expert, -1).to(tl.int32), tl.where(exist, weight, 0.0)


@triton.jit
def _sharing(
    routes: _Routes, pair: tl.tensor, tokens: tl.tensor, block: tl.constexpr, height: tl.constexpr
) -> tl.tuple:
    """The pair's expert, and for each token of its tile: its pair with that expert, and its weight.

    That pair is -1 if the token has none. The expert is -1 unless this pair is the first of them.
    """
    own_token, own_slot = pair // block.top_k, pair % block.top_k
    if height == 1:
        expert, weight = _route(routes, own_token, own_slot, pair >= 0, block)
        pairs, weights = pair + tl.zeros((1,), tl.int32), weight + tl.zeros((1,), tl.float32)
    else:
        token = own_token // height * height + tl.arange(0, height)[:, None]
        slot = tl.arange(0, block.slots)[None, :]
        exist, number = (token < tokens) & (slot < block.top_k), token * block.top_k + slot
        experts, weights = _route(routes, token, slot, exist, block)
        expert, _ = _route(routes, own_token, own_slot, pair >= 0, block)
        firsts = tl.min(tl.where(experts == expert, number, _NO_PAIR), 1, keep_dims=True)
        # If a token has an id twice, the later pair works alone.
        is_first = tl.max((firsts == pair).to(tl.int32)) > 0
        shares = exist & tl.where(is_first, number == firsts, number == pair)
        pairs = tl.max(tl.where(shares, number, -1), 1)
        weights = tl.sum(tl.where(shares, weights, 0.0), 1)
        expert = tl.where(is_first & (tl.min(firsts) < pair), -1, expert)
    return expert, pairs, weights


@triton.jit
def _sums(
    inputs: Inputs, rows: tl.tensor, exist: tl.tensor, first: tl.tensor, end: tl.tensor,
    weights: tl.tuple, expert: tl.tensor, position: tl.tensor, stacks: tl.constexpr,
    channels: tl.constexpr, waits: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Of one tile of an expert. Its tokens are the `rows`, but `InWarps` takes all from `first`."""
    work: tl.constexpr = stacks.work
    channel, begin = position * channels, tl.zeros((), tl.int32)
    if len(stacks.strides):
        own = ()  # type: tl.tuple
        for at in tl.static_range(len(weights)):
            own += ((weights[at][0] + expert.to(tl.int64) * stacks.strides[at],),)
    else:
        own, channel = weights, channel + expert * stacks.outputs
    if len(work.plans):
        sums, ups = quantised_sums(inputs, own, first, end, channel, work, 0, waits)
    elif work.shares is not None:
        early = round_of_weights(own, channel, 0, 0, work)
        if waits:
            gdc_wait()
        sums, ups = dense_sums(inputs, own, early, first, end, channel, 0, work)
    else:
        placed: tl.constexpr = work.placed[0]
        index = channel.to(tl.int64) + tl.arange(0, channels)
        stored = stored_for(own, 0, index, work)
        early = first_steps(stored, 0, work)
        if waits:
            if len(stacks.strides) and not work.early_steps:
                prefetch_weight(own[0], placed, channel.to(tl.int64), begin, work, channels)
            gdc_wait()
        sums, ups = sums_of(inputs, rows, exist, stored, 0, early, begin, work)
    return sums, ups


@triton.jit
def _inner(scratch: tl.tensor, block: tl.constexpr) -> tl.tensor:
    return scratch.to(tl.pointer_type(type_named(block.inner_dtype)))


@triton.jit(do_not_specialize=["tokens"])
def first_layers(
    tensors: tl.tuple,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    weights: tl.tuple,
    gate_operands: tl.tuple,
    up_operands: tl.tuple,
    scratch: tl.tensor,
    tokens: tl.tensor,
    strides: tl.tuple,
    route_strides: tl.tuple,
    gate_strides: tl.tuple,
    up_strides: tl.tuple,
    block: tl.constexpr,
    stacks: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    pair, position = tl.program_id(0) // stacks.across, tl.program_id(0) % stacks.across
    inputs = Inputs(tensors, strides)
    if dependent_launch:
        if tl.program_id(0) == 0:
            prefetch_vectors(inputs, tl.constexpr(stacks.work.prologue.width))
        gdc_wait()
        gdc_launch_dependents()
    routes = _Routes(ids, routing_weights, route_strides)
    expert, pairs, factors = _sharing(routes, pair, tokens, block, tile_tokens)
    if expert >= 0:
        first, offset = pair // block.top_k // tile_tokens * tile_tokens, tl.arange(0, tile_tokens)
        sums, ups = _sums(
            inputs, first + offset, pairs >= 0, first, tokens, weights, expert, position, stacks,
            tile_channels, False,
        )  # fmt: skip
        channels: tl.constexpr = tile_channels // 2 if block.interleaved else tile_channels
        if block.interleaved:
            sums, ups = tl.split(tl.reshape(sums, (tile_tokens, channels, 2)))
        if block.weighs_input:
            sums, ups = sums * factors[:, None], ups * factors[:, None]
        rows, exist = pairs.to(tl.int64), pairs >= 0
        if block.rows_per_pair > 1:
            rows, exist = pair.to(tl.int64) * tile_tokens + offset, first + offset < tokens
        channel = span(position, channels)
        tile = Tile((expert + 0 * offset,), exist, channel, channel < block.inner)
        gate: tl.constexpr = block.layers[0]
        inner = finish(sums, gate, gate_operands, gate_strides, tile)
        if len(block.layers) == 4:
            up: tl.constexpr = block.layers[1]
            inner *= finish(ups, up, up_operands, up_strides, tile)
        out = _inner(scratch, block) + rows[:, None] * block.inner + channel[None, :]
        tl.store(out, narrow(inner, out.dtype.element_ty), exist[:, None] & tile.channels_exist)


@triton.jit(do_not_specialize=["tokens"])
def down_layer(
    ids: tl.tensor,
    routing_weights: tl.tensor,
    weights: tl.tuple,
    down_operands: tl.tuple,
    scratch: tl.tensor,
    tokens: tl.tensor,
    inner_size: tl.tensor,
    strides: tl.tuple,
    route_strides: tl.tuple,
    down_strides: tl.tuple,
    block: tl.constexpr,
    stacks: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """It leaves a row for each pair, which `add_experts` then weighs."""
    pair, position = tl.program_id(0) // stacks.across, tl.program_id(0) % stacks.across
    if dependent_launch:
        gdc_launch_dependents()
    routes = _Routes(ids, routing_weights, route_strides)
    expert, pairs, _ = _sharing(routes, pair, tokens, block, tile_tokens)
    if expert >= 0:
        first, exist = pair * tile_tokens, pairs >= 0
        count = tl.minimum(tokens - pair // block.top_k // tile_tokens * tile_tokens, tile_tokens)
        sums, _ups = _sums(
            Inputs((_inner(scratch, block),), strides), pairs, exist, first, first + count,
            weights, expert, position, stacks, tile_channels, dependent_launch,
        )  # fmt: skip
        channel = span(position, tile_channels)
        tile = Tile((expert + 0 * pairs,), exist, channel, channel < block.width)
        down: tl.constexpr = block.layers[-2]
        results = finish(sums, down, down_operands, down_strides, tile)
        out = scratch + inner_size + pairs.to(tl.int64)[:, None] * block.width + channel[None, :]
        tl.store(out, results, exist[:, None] & tile.channels_exist)
    elif dependent_launch and tl.program_id(0) == 0:
        gdc_wait()  # The next launch counts on this one to outlast the one before.


@triton.jit
def _token_tile(token: tl.tensor, channel: tl.tensor, block: tl.constexpr) -> Tile:
    row = token.to(tl.int64) + tl.arange(0, 1)
    return Tile((row,), row >= 0, channel, channel < block.width)


@triton.jit
def _store_sum(
    results: tl.tensor, expert: tl.tensor, factor: tl.tensor, operands: tl.tuple,
    strides: tl.tuple, early: tl.tuple, out: tl.tensor, tile: Tile, block: tl.constexpr,
) -> None:  # fmt: skip
    """`results` has a row for each of the token's ids."""
    weighed = results if block.weighs_input else results * factor[:, None]
    total = tl.sum(tl.where(expert[:, None] >= 0, weighed, factor[:, None]), 0, keep_dims=True)
    layer: tl.constexpr = block.layers[-1]
    total = finish(total, layer, operands, strides, tile, early)
    offsets = tile.rows[0][:, None] * block.width + tile.channels[None, :]
    tl.store(out + offsets, narrow(total, out.dtype.element_ty), tile.channels_exist[None, :])


@triton.jit
def add_experts(
    ids: tl.tensor,
    routing_weights: tl.tensor,
    out_operands: tl.tuple,
    scratch: tl.tensor,
    out: tl.tensor,
    inner_size: tl.tensor,
    route_strides: tl.tuple,
    out_strides: tl.tuple,
    block: tl.constexpr,
    tile_channels: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    across: tl.constexpr = (block.width + tile_channels - 1) // tile_channels
    token, slot = tl.program_id(0) // across, tl.arange(0, block.slots)
    tile = _token_tile(token, span(tl.program_id(0) % across, tile_channels), block)
    routes = _Routes(ids, routing_weights, route_strides)
    expert, factor = _route(routes, token, slot, slot < block.top_k, block)
    early = per_channel(out_operands, out_strides, tile)
    if dependent_launch:
        await_operands()
    rows = scratch + inner_size + (token.to(tl.int64) * block.top_k + slot)[:, None] * block.width
    results = tl.load(rows + tile.channels, (expert >= 0)[:, None] & tile.channels_exist, 0.0)
    _store_sum(results, expert, factor, out_operands, out_strides, early, out, tile, block)


@triton.jit
def down_and_add(
    ids: tl.tensor,
    routing_weights: tl.tensor,
    weights: tl.tuple,
    down_operands: tl.tuple,
    out_operands: tl.tuple,
    scratch: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    route_strides: tl.tuple,
    down_strides: tl.tuple,
    out_strides: tl.tuple,
    block: tl.constexpr,
    stacks: tl.constexpr,
    early_steps: tl.constexpr,
    block_k: tl.constexpr,
    tile_channels: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """For dense experts. Tensors are [ids, output channels, input channels]."""
    placed: tl.constexpr = stacks.work.placed[0]
    inner: tl.constexpr = block.inner
    slots: tl.constexpr = block.slots
    stride: tl.constexpr = placed.strides[0][1]
    token, slot = tl.program_id(0) // stacks.across, tl.arange(0, block.slots)
    tile = _token_tile(token, span(tl.program_id(0) % stacks.across, tile_channels), block)
    if dependent_launch:
        gdc_launch_dependents()
    routes = _Routes(ids, routing_weights, route_strides)
    expert, factor = _route(routes, token, slot, slot < block.top_k, block)
    reads, k = (expert >= 0)[:, None, None], tl.arange(0, block_k)[None, None, :]
    starts = weights[0][0] + expert.to(tl.int64)[:, None, None] * stacks.strides[0]
    starts += tile.channels[None, :, None] * placed.strides[0][0]
    rows = Rows(starts, reads & tile.channels_exist[None, :, None], stride)
    pairs = (token.to(tl.int64) * block.top_k + slot)[:, None, None]
    x = Rows(_inner(scratch, block) + pairs * inner, reads, strides[0][1])
    loaded = ()  # type: tl.tuple
    for step in tl.static_range(early_steps):
        loaded += (load(rows, step * block_k + k, inner, "evict_first"),)
    early = per_channel(out_operands, out_strides, tile)
    if dependent_launch:
        gdc_wait()
    sums = tl.zeros((slots, tile_channels, block_k), tl.float32)
    for step in tl.static_range(early_steps):
        sums += loaded[step].to(tl.float32) * load(x, step * block_k + k, inner, "").to(tl.float32)
    for start in range(early_steps * block_k, inner, block_k):
        later = load(rows, start + k, inner, "evict_first")
        sums += later.to(tl.float32) * load(x, start + k, inner, "").to(tl.float32)
    down: tl.constexpr = block.layers[-2]
    by_expert = Tile((expert,), expert >= 0, tile.channels, tile.channels_exist)
    results = finish(tl.sum(sums, 2), down, down_operands, down_strides, by_expert)
    _store_sum(results, expert, factor, out_operands, out_strides, early, out, tile, block)


def _stacks(
    attrs: RoutedExpertsAttrs, is_down: bool, kernel: Any, outputs: int, views: Mapping[str, Any]
) -> tuple[Pointers, dict[str, object]]:
    """One launch's weights, and its own arguments. `views` has the x that it reads."""
    linear, parts = attrs.down if is_down else attrs.first, attrs.parts_of(is_down)
    own = {theirs: views[ours] for theirs, ours in parts.items()}
    dense = {name: view for name, view in own.items() if isinstance(view, Strided)}
    work = work_of(linear, kernel, {**views, **own, **{n: v.matrix for n, v in dense.items()}})
    strides = tuple(view.strides[0] for view in dense.values())
    pointers = tuple(tuple(parts[name] for name in names.parts) for names in linear.names)
    stacks = _Stacks(work, outputs, triton.cdiv(outputs, kernel.tile[1]), strides)
    return pointers, {"stacks": stacks, "strides": input_strides(linear.norms, views)}


def instantiate(
    attrs: RoutedExpertsAttrs, kernel: TritonExperts, views: Mapping[str, Any]
) -> list[Instance]:
    x, norms = views["x"], attrs.first.norms
    sizes = Sizes.of(attrs, views, x.rows)
    mixture, launches = Mixture.of(sizes), kernel.launches(sizes)
    layers = [Layer(own.dtype, "out_in", own.addend, epilogue=own.epilogue) for own in attrs.layers]
    layers.append(Layer(attrs.dtype, "out_in", epilogue=attrs.epilogue))
    names = {"gate": attrs.names[0]} | {own.out: own for own in attrs.names}
    names["out"] = LayerNames([], None, operand_names(attrs.epilogue), "out")
    block = _Block(
        attrs.experts, mixture.top_k, triton.next_power_of_2(mixture.top_k), mixture.inner,
        mixture.width, attrs.outside, attrs.interleaved, attrs.weighs_input, attrs.inner_dtype,
        kernel.rows_per_pair, tuple(layers),
    )  # fmt: skip
    pointers: dict[str, Pointers] = {
        **{name: name for name in ("ids", "routing_weights", "scratch", "out")},
        "tensors": (*merged_roles(norms),),
        **{f"{role}_operands": (own.addend, *own.steps) for role, own in names.items()},
    }
    arguments: dict[str, object] = {
        "tokens": x.rows,
        "inner_size": kernel.inner_size(sizes),
        "route_strides": (*views["ids"][3:], *views["routing_weights"][3:]),
        **{f"{role}_strides": operand_strides(own, views) for role, own in names.items()},
        "block": block,
        "early_steps": kernel.early_steps,
    }
    instance = partial(
        Instance,
        scratch=kernel.scratch(sizes),
        fp_fusion=allows_fp_fusion([*norms.values(), *layers]),
        aligned=aligned_for(kernel.first, attrs.first, (own.weight for own in attrs.names)),
    )
    inner = Matrix(attrs.inner_dtype, mixture.pairs, mixture.inner, mixture.inner, 1)
    first = _stacks(attrs, False, kernel.first, mixture.first_outputs, views)
    down = _stacks(attrs, True, kernel.down, mixture.width, {**views, "x": inner})
    steps = {
        "main": (first_layers, first),
        "down": (down_layer if kernel.early_steps is None else down_and_add, down),
        "reduce": (add_experts, down),
    }
    return [
        instance(function, launches[name], {**pointers, "weights": weights}, arguments | own)
        for name, (function, (weights, own)) in steps.items()
        if name in launches
    ]
