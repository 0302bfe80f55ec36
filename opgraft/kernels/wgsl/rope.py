"""A thread computes one quad of one of the rotated tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

from opgraft.declarations.problem import Sizes
from opgraft.declarations.rows import WgslRope
from opgraft.declarations.views import Strided
from opgraft.ir.fused.rope import RopeAttrs, members, tensor_names
from opgraft.kernels.instances import filled
from opgraft.kernels.wgsl.buffers import Tensor, Tensors
from opgraft.kernels.wgsl.shader import Dispatch, Shader, dispatches, lines

_TURNED = """
fn turned_$x(row: u32, channel: u32) -> f32 {
  // Before the first rotated channel this wraps around, and so is too large as well.
  let place = channel - $start;
  if place >= 2 * $pairs { return load_$x(row, channel / 4)[channel % 4]; }
  let pair = $pair;
  let second = $second;
  let own = $start + pair * $pair_step + second * $member_step;
  let other = $start + pair * $pair_step + (1 - second) * $member_step;
  let cos = load_cos($cos_row, $cos_column / 4)[$cos_column % 4];
  let sin = load_sin($sin_row, $sin_column / 4)[$sin_column % 4];
  let sign = select($first_sign, $second_sign, second == 1);
  return load_$x(row, own / 4)[own % 4] * cos + sign * load_$x(row, other / 4)[other % 4] * sin;
}
"""
_STORE = """if number >= $first && number < $end {
    let row = (number - $first) / $quads;
    let at = (number - $first) % $quads * 4;
    store_$out(row, at / 4, vec4f(
      turned_$x(row, at), turned_$x(row, at + 1), turned_$x(row, at + 2), turned_$x(row, at + 3)));
  }"""
_MAIN = """
@compute @workgroup_size($threads)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let number = id.z * $in_a_layer + id.x;
  $stores
}
"""


def instantiate(attrs: RopeAttrs, kernel: WgslRope, views: Mapping[str, Strided]) -> list[Dispatch]:
    results = [out for _, out in tensor_names(attrs)]
    tensors = {
        name: Tensor(view.dtype, view.shape, role="result" if name in results else "tokens")
        for name, view in views.items()
    }
    return dispatches(tensors, kernel, partial(_shader, attrs, kernel))


def _shader(attrs: RopeAttrs, kernel: WgslRope, tensors: Tensors) -> Shader:
    pairs, threads, halves = attrs.pairs, kernel.workgroup_x, attrs.writes == "halves"
    firsts, seconds = members(attrs.reads, pairs)
    source, stores, end = "", [], 0
    for (x, out), rotated in zip(tensor_names(attrs), attrs.tensors, strict=True):
        caches = {}
        for name in ("cos", "sin"):
            caches[f"{name}_row"] = _cache_row(tensors[name], tensors[x])
            caches[f"{name}_column"] = "pair" if tensors[name].channels == pairs else "place"
        source += filled(
            _TURNED,
            x=x,
            start=rotated.start,
            pairs=pairs,
            pair=f"place % {pairs}" if halves else "place / 2",
            second=f"place / {pairs}" if halves else "place % 2",
            pair_step=firsts.step,
            member_step=seconds.start,
            first_sign=float(attrs.signs[0]),
            second_sign=float(attrs.signs[1]),
            **caches,
        )
        first, end = end, end + tensors[x].rows * tensors[x].quads
        stores.append(filled(_STORE, x=x, out=out, first=first, end=end, quads=tensors[x].quads))
    grid = kernel.grid(Sizes.of(attrs, tensors, tensors["x"].rows))
    source += filled(_MAIN, threads=threads, in_a_layer=grid[0] * threads, stores=lines(stores))
    return Shader(source, kernel.workgroup(), grid)


def _cache_row(cache: Tensor, x: Tensor) -> str:
    """The cache's row for `row` of `x`, along whose other axes it broadcasts."""
    terms = [
        f"row / {math.prod(x.shape[axis + 1 : -1])} % {cache.shape[axis]}"
        f" * {math.prod(cache.shape[axis + 1 : -1])}"
        for axis in range(-len(cache.shape), -1)
        if cache.shape[axis] > 1
    ]
    return " + ".join(terms) or "0u"
