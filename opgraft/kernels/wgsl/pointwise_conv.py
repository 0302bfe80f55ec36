"""A thread computes a tile of 2 x 2 pixels by 8 channels, or of 2 x 1 pixels by 4.

Images lie with their pixels innermost, so neighbouring threads read neighbouring quads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import partial

from opgraft.declarations.pointwise_conv import WgslConv, WideTiles
from opgraft.declarations.problem import Sizes
from opgraft.declarations.views import Strided, as_layer
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.ir.schedule import QUAD
from opgraft.kernels.instances import filled
from opgraft.kernels.wgsl.buffers import Tensor, Tensors
from opgraft.kernels.wgsl.shader import Dispatch, Shader, constants, dispatches, finishers, lines

_MAIN = """
// The weights from one quad of inputs to one of outputs.
fn weights(quad: u32, k: u32) -> mat4x4f {
  let rows = min(4 * quad + vec4u(0, 1, 2, 3), vec4u(OUTPUTS - 1));
  return mat4x4f(
    load_weight(rows.x, k), load_weight(rows.y, k), load_weight(rows.z, k), load_weight(rows.w, k));
}

@compute @workgroup_size($x, $y)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let tile = id.z * TILES_IN_A_LAYER + id.$pixel_axis;
  let quad = id.$channel_axis * TILE_QUADS;
  if tile >= TILES || 4 * quad >= OUTPUTS { return; }
  let image = tile / (DOWN * ACROSS);
  let top = tile / ACROSS % DOWN * TILE_HEIGHT;
  let left = tile % ACROSS * 2;
  // A pixel or channel past the edge repeats the last one, and is not stored.
  $pixels
  $sums
  for (var k = 0u; k < INPUT_QUADS; k++) {
    $products
  }
  $stores
}
"""


def instantiate(
    attrs: PointwiseConvAttrs, kernel: WgslConv, views: Mapping[str, Strided]
) -> list[Dispatch]:
    def tensor(name: str, view: Strided) -> Tensor:
        if len(view.shape) == 1:
            return Tensor(view.dtype, view.shape, 0, "fixed")
        role = {"weight": "fixed", "out": "result"}.get(name, "tokens")
        return Tensor(view.dtype, view.shape, 1, role, rows_innermost=True)

    tensors = {name: tensor(name, view) for name, view in views.items()}
    return dispatches(tensors, kernel, partial(_shader, attrs, kernel))


def _shader(attrs: PointwiseConvAttrs, kernel: WgslConv, tensors: Tensors) -> Shader:
    x, y = kernel.workgroup_x, kernel.workgroup_y
    wide = isinstance(kernel, WideTiles)
    (batch, outputs, *rows, width), inputs = tensors["out"].shape, tensors["x"].quads
    height, tile_height, quads = math.prod(rows), kernel.tile[0] // 2, kernel.tile[1] // QUAD
    down, across = math.ceil(height / tile_height), math.ceil(width / 2)
    grid = kernel.grid(Sizes.of(attrs, tensors, tensors["x"].rows))
    sizes = constants(
        HEIGHT=height,
        WIDTH=width,
        INPUT_QUADS=inputs,
        OUTPUTS=outputs,
        TILE_HEIGHT=tile_height,
        TILE_QUADS=quads,
        DOWN=down,
        ACROSS=across,
        TILES=batch * down * across,
        TILES_IN_A_LAYER=grid[0] * x if wide else grid[1] * y,
    )

    pixels = {f"{dy}{dx}": (dy, dx) for dy in range(tile_height) for dx in range(2)}
    sums = list(itertools.product(pixels, range(quads)))
    main = filled(
        _MAIN,
        x=x,
        y=y,
        pixel_axis="x" if wide else "y",
        channel_axis="y" if wide else "x",
        pixels=lines(
            f"let pixel{p} = (image * HEIGHT + min(top + {dy}, HEIGHT - 1)) * WIDTH"
            f" + min(left + {dx}, WIDTH - 1);"
            for p, (dy, dx) in pixels.items()
        ),
        sums=lines(f"var sums{p}_{q} = vec4f();" for p, q in sums),
        products=lines(
            [
                *(f"let x{p} = load_x(pixel{p}, k);" for p in pixels),
                *(f"let weights{q} = weights(quad + {q}, k);" for q in range(quads)),
                *(f"sums{p}_{q} += x{p} * weights{q};" for p, q in sums),
            ],
            indent=2,
        ),
        stores=lines(
            f"if top + {pixels[p][0]} < HEIGHT && left + {pixels[p][1]} < WIDTH"
            f" && 4 * (quad + {q}) < OUTPUTS {{\n"
            f"    store_out(pixel{p}, quad + {q}, finish_out(sums{p}_{q}, pixel{p}, quad + {q}));\n"
            "  }"
            for p, q in sums
        ),
    )
    source = f"\n{sizes}{finishers([as_layer(attrs)], tensors)}{main}"
    return Shader(source, kernel.workgroup(), grid, loop_steps=inputs + 1)
