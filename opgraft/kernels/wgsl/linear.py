"""Linear layers on one activation, which a norm may scale first, in one dispatch.

A workgroup stages a stretch of its tokens in workgroup memory. Each row of its threads has a quad
of output channels, and the lanes of that row share out the input channels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import partial

from opgraft.declarations.linear import LaneSplit
from opgraft.declarations.problem import Sizes
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.linear import GatedMlpAttrs, LinearAttrs
from opgraft.ir.fused.norm import merged_roles
from opgraft.ir.schedule import QUAD, QUAD_BYTES
from opgraft.kernels.instances import filled
from opgraft.kernels.wgsl.buffers import Tensor, Tensors
from opgraft.kernels.wgsl.rms_norm import norm_functions, norm_loop_steps
from opgraft.kernels.wgsl.shader import (
    Dispatch,
    Shader,
    constants,
    dispatches,
    finishers,
    lines,
    start_of,
)

_MAIN = """
fn weights(start: u32, rows: vec4u, k: u32) -> mat4x4f {
  let at = rows * QUADS + k;
  return mat4x4f($read(start, at.x), $read(start, at.y), $read(start, at.z), $read(start, at.w));
}

// Adds up the lanes' sums in their order.
fn total(slot: u32, row: u32) -> vec4f {
  var sums = vec4f();
  for (var lane = 0u; lane < LANES; lane++) { sums += staged[slot * THREADS + row * LANES + lane]; }
  return sums;
}

@compute @workgroup_size(LANES, ROWS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_id) local: vec3u) {
  let number = id.z * TILES_IN_A_LAYER + id.x;
  if number >= TILES { return; }
  let thread = local.y * LANES + local.x;
  let first_token = number / ACROSS * TILE_TOKENS;
  let tile = number % ACROSS;
  // Its layer's first tile, the start of that layer's weight, and its output channels.
  $layer
  let quad = (tile - layer.x) * ROWS + local.y;
  // A token or channel past the edge repeats the last one, and is not stored.
  let rows = min(4 * quad + vec4u(0, 1, 2, 3), vec4u(layer.z - 1));
  $tokens
  $sums

  for (var start = 0u; start < QUADS; start += DEPTH) {
    let count = min(DEPTH, QUADS - start);
    for (var k = thread; k < count; k += THREADS) {
      $stage
    }
    workgroupBarrier();
    for (var k = local.x; k < count; k += LANES) {
      $products
    }
    workgroupBarrier();
  }

  $share
  workgroupBarrier();
  if 4 * quad >= layer.z { return; }
  for (var slot = local.x; slot < min(TILE_TOKENS, TOKENS - first_token); slot += LANES) {
    let token = first_token + slot;
    $stores
  }
}
"""


def instantiate(
    attrs: LinearAttrs, kernel: LaneSplit, matrices: Mapping[str, Matrix]
) -> list[Dispatch]:
    tensors = {name: Tensor.of(matrices[name]) for name in merged_roles(attrs.norms)}
    for layer, names in zip(attrs.layers, attrs.names, strict=True):
        tensors |= {name: Tensor.of(matrices[name]) for name in names.operands}
        tensors[names.weight] = Tensor.of(matrices[names.weight], "fixed", layer.in_axis)
        if names.out in matrices:
            tensors[names.out] = Tensor.of(matrices[names.out], "result")
    return dispatches(tensors, kernel, partial(_shader, attrs, kernel))


def _shader(attrs: LinearAttrs, kernel: LaneSplit, tensors: Tensors) -> Shader:
    x, gated = tensors["x"], isinstance(attrs, GatedMlpAttrs)
    lanes, rows, block_k = kernel.workgroup_x, kernel.workgroup_y, kernel.block_k // QUAD
    height, layers = kernel.tile[0], attrs.names[:1] if gated else attrs.names
    weights = [tensors[names.weight] for names in layers]
    *firsts, across = itertools.accumulate((kernel.tiles(1, w.rows) for w in weights), initial=0)
    sizes = Sizes.of(attrs, tensors, x.rows)
    grid, staged = kernel.grid(sizes), kernel.shared_quads(sizes)
    starts = ["layer.y", *([f"{start_of(tensors['layer1_weight'])}u"] if gated else [])]
    slots = list(itertools.product(range(len(starts)), range(height)))

    source = "\n" + constants(
        TOKENS=x.rows,
        QUADS=x.quads,
        TILE_TOKENS=height,
        DEPTH=block_k,
        LANES=lanes,
        ROWS=rows,
        THREADS=lanes * rows,
        ACROSS=across,
        TILES=kernel.tiles(x.rows) * across,
        TILES_IN_A_LAYER=grid[0],
    )
    source += f"var<workgroup> staged: array<vec4f, {staged}>;\n"
    source += norm_functions(attrs.norm, x.channels, "norm_") if attrs.norm else ""
    source += finishers(zip(attrs.layers, attrs.names, strict=True), tensors)

    places = [
        f"layer = vec3u({first}, {start_of(w)}, {w.rows});"
        for first, w in zip(firsts, weights, strict=True)
    ]
    tokens = [f"let token{t} = min(first_token + {t}, TOKENS - 1);" for t in range(height)]
    load = "load_x(token{t}, start + k)"
    if attrs.norm:
        tokens += [f"let root{t} = inverse_root(token{t}, thread);" for t in range(height)]
        load = "normed(token{t}, start + k, root{t})"
    up = " * finish_layer1_out(total(TILE_TOKENS + slot, local.y), token, quad)" * gated
    source += filled(
        _MAIN,
        read=f"read_{weights[0].dtype}",
        layer=lines(
            f"if tile >= {first} {{ {place} }}" if first else f"var {place}"
            for first, place in zip(firsts, places, strict=True)
        ),
        tokens=lines(tokens),
        sums=lines(f"var sums{w}_{t} = vec4f();" for w, t in slots),
        stage=lines((f"staged[{t} * DEPTH + k] = {load.format(t=t)};" for t in range(height)), 3),
        products=lines(
            [
                *(f"let weights{w} = weights({s}, rows, start + k);" for w, s in enumerate(starts)),
                *(f"sums{w}_{t} += staged[{t} * DEPTH + k] * weights{w};" for w, t in slots),
            ],
            indent=3,
        ),
        share=lines(
            f"staged[{slot} * THREADS + thread] = sums{w}_{t};" for slot, (w, t) in enumerate(slots)
        ),
        stores=lines(
            (
                f"if layer.x == {first} {{ store_{names.out}(token, quad, "
                f"finish_{names.out}(total(slot, local.y), token, quad){up}); }}"
                for first, names in zip(firsts, layers, strict=True)
            ),
            indent=2,
        ),
    )
    # A bound on one thread's loop iterations: the stretches, the stores, and the norms.
    steps = math.ceil(x.quads / block_k) * (2 * math.ceil(block_k / lanes) + 3)
    steps += height * (len(attrs.layers) * (lanes + 1) + 2)
    steps += height * norm_loop_steps(x.quads, lanes * rows) if attrs.norm else 0
    return Shader(source, kernel.workgroup(), grid, staged * QUAD_BYTES, steps)
