"""A workgroup normalises one row. A linear layer's shader takes its norm from here too."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

from opgraft.declarations.problem import Sizes
from opgraft.declarations.rows import WgslNorm
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.norm import NormAttrs
from opgraft.ir.schedule import QUAD_BYTES
from opgraft.kernels.instances import filled
from opgraft.kernels.wgsl.buffers import Tensor, Tensors
from opgraft.kernels.wgsl.shader import Dispatch, Shader, constants, dispatches, number

_NORM = """
fn hidden(row: u32, quad: u32) -> vec4f { return $hidden; }

// All threads of a workgroup call it together. Their sums meet in a fixed order.
fn inverse_root(row: u32, thread: u32) -> vec4f {
  var squares = vec4f();
  for (var quad = thread; quad < QUADS; quad += THREADS) {
    let x = hidden(row, quad);
    squares += x * x;
  }
  staged[thread] = squares;
  workgroupBarrier();
  for (var half = THREADS / 2; half > 0; half /= 2) {
    if thread < half { staged[thread] += staged[thread + half]; }
    workgroupBarrier();
  }
  let mean = dot(staged[0], vec4f(1)) / $width;
  workgroupBarrier();
  return round_$round_root(vec4f(inverseSqrt(mean + $epsilon)));
}

fn normed(row: u32, quad: u32, root: vec4f) -> vec4f {
  return round_$dtype($normed);
}
"""
_MAIN = """
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let row = id.z * ROWS_IN_A_LAYER + id.x;
  if row >= ROWS { return; }
  let root = inverse_root(row, thread);
  for (var quad = thread; quad < QUADS; quad += THREADS) {
    store_out(row, quad, normed(row, quad, root));$store_sum
  }
}
"""


def norm_functions(attrs: NormAttrs, width: int, prefix: str = "") -> str:
    """They need `QUADS`, a power of two `THREADS`, and a quad of `staged` for each thread."""
    hidden, normed = "load_x(row, quad)", "hidden(row, quad) * root"
    if attrs.residual:
        hidden = f"round_{attrs.residual}({hidden} + load_residual(row, quad))"
    if attrs.weight:
        weight = f"load_{prefix}weight(0u, quad)"
        if attrs.one_plus_weight:
            weight = f"round_{attrs.one_plus_weight}({weight} + 1)"
        normed = f"round_{attrs.round_normed}({normed}) * {weight}"
    epsilon = f"load_{prefix}epsilon(0u, 0u).x" if attrs.epsilon is None else number(attrs.epsilon)
    return filled(
        _NORM,
        hidden=hidden,
        width=number(width),
        round_root=attrs.round_root,
        epsilon=epsilon,
        dtype=attrs.dtype,
        normed=normed,
    )


def norm_loop_steps(quads: int, threads: int) -> int:
    return math.ceil(quads / threads) + threads.bit_length() + 1


def instantiate(
    attrs: NormAttrs, kernel: WgslNorm, matrices: Mapping[str, Matrix]
) -> list[Dispatch]:
    roles = {"x": "tokens", "residual": "tokens", "out": "result", "sum": "result"}
    tensors = {name: Tensor.of(m, roles.get(name, "fixed")) for name, m in matrices.items()}
    return dispatches(tensors, kernel, partial(_shader, attrs, kernel))


def _shader(attrs: NormAttrs, kernel: WgslNorm, tensors: Tensors) -> Shader:
    x, threads = tensors["x"], kernel.workgroup_x
    grid = kernel.grid(Sizes.of(attrs, tensors, x.rows))
    sizes = constants(ROWS=x.rows, ROWS_IN_A_LAYER=grid[0], QUADS=x.quads, THREADS=threads)
    staged = "var<workgroup> staged: array<vec4f, THREADS>;\n"
    store_sum = "\n    store_sum(row, quad, hidden(row, quad));" if attrs.residual else ""
    source = f"\n{sizes}{staged}{norm_functions(attrs, x.channels)}"
    source += filled(_MAIN, store_sum=store_sum)
    steps = 2 * norm_loop_steps(x.quads, threads)
    return Shader(source, kernel.workgroup(), grid, threads * QUAD_BYTES, steps)
