from __future__ import annotations

from collections.abc import Mapping

from opgraft.declarations.pointwise_conv import CpuConv
from opgraft.declarations.views import Strided, as_product
from opgraft.ir.fused.epilogue import operand_names
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.kernels.cpu.instance import Call, Instance, epilogue, tensor


def instantiate(
    attrs: PointwiseConvAttrs, kernel: CpuConv, tensors: Mapping[str, Strided]
) -> Instance:
    views = as_product(tensors)
    x, weight, bias, out = (tensor(views, name) for name in ("x", "weight", "bias", "out"))
    steps = epilogue(attrs.epilogue, operand_names(attrs.epilogue), views)
    layer = Call(f"layer<{attrs.dtype}>", [weight, bias, 1.0, 1.0, steps])
    return Instance("pointwise_conv.h", kernel, [x, layer, out])
