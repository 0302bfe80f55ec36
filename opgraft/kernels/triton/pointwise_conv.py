"""A 1x1 convolution as a matrix product, with a row for each pixel."""

from collections.abc import Mapping

import triton
import triton.language as tl

from opgraft.declarations.pointwise_conv import TritonConv
from opgraft.declarations.problem import Sizes
from opgraft.declarations.views import Strided, as_layer, as_product
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.kernels.triton.common import (
    Rows,
    Tile,
    await_operands,
    dot,
    index_type,
    load,
    narrow,
    row_offsets,
    span,
    unravel,
    with_new_axes,
)
from opgraft.kernels.triton.epilogue import allows_fp_fusion, finish, per_channel
from opgraft.kernels.triton.instance import Instance, Pointers


@triton.jit
def conv_pixels(
    x: tl.tensor,
    weight: tl.tensor,
    operands: tl.tuple,
    out: tl.tensor,
    pixels: tl.tensor,
    sizes: tl.tuple,
    x_strides: tl.tuple,
    operand_strides: tl.tuple,
    out_strides: tl.tuple,
    index: tl.constexpr,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    out_stride: tl.constexpr,
    in_stride: tl.constexpr,
    layer: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    block_k: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    across: tl.constexpr = (outputs + tile_channels - 1) // tile_channels
    last: tl.constexpr = len(sizes)
    pixel = (tl.program_id(0) // across).to(index) * tile_tokens + tl.arange(0, tile_tokens)
    channel = span(tl.program_id(0) % across, tile_channels)
    tile = Tile(unravel(pixel, sizes), pixel < pixels, channel, channel < outputs)
    x_rows = Rows(x + row_offsets(tile.rows, x_strides), tile.rows_exist, x_strides[last])
    weight_rows = Rows(weight + channel * out_stride, tile.channels_exist, in_stride)
    if dependent_launch:
        await_operands()

    early = per_channel(operands, operand_strides, tile)
    sums = tl.zeros((tile_tokens, tile_channels), tl.float32)
    for start in range(0, inputs, block_k):
        k = start + tl.arange(0, block_k)
        a = load(with_new_axes(x_rows, 1), k[None, :], inputs, "")
        sums = dot(a, load(with_new_axes(weight_rows, 0), k[:, None], inputs, ""), sums)

    finished = finish(sums, layer, operands, operand_strides, tile, early)
    result = narrow(finished, out.dtype.element_ty)
    offsets = row_offsets(tile.rows, out_strides)[:, None] + channel[None, :] * out_strides[last]
    tl.store(out + offsets, result, tile.rows_exist[:, None] & tile.channels_exist[None, :])


def instantiate(
    attrs: PointwiseConvAttrs, kernel: TritonConv, tensors: Mapping[str, Strided]
) -> list[Instance]:
    views = as_product(tensors)
    x, weight, out = views["x"], views["weight"], views["out"]
    layer, layer_names = as_layer(attrs)
    names = (layer_names.addend, *layer_names.steps)
    arguments = {
        "pixels": out.rows,
        "sizes": out.shape[:-1],
        "x_strides": x.strides,
        "operand_strides": tuple(views[name].strides if name else (0,) for name in names),
        "out_strides": out.strides,
        "index": index_type(out.rows),
        "inputs": x.shape[-1],
        "outputs": out.shape[-1],
        "out_stride": weight.strides[0],
        "in_stride": weight.strides[1],
        "layer": layer,
    }
    pointers: dict[str, Pointers] = {"x": "x", "weight": "weight", "operands": names, "out": "out"}
    (launch,) = kernel.launches(Sizes.of(attrs, tensors, out.rows)).values()
    return [Instance(conv_pixels, launch, pointers, arguments, fp_fusion=allows_fp_fusion([layer]))]
