"""An RMSNorm or a LayerNorm in a launch of its own."""

from collections.abc import Mapping

import triton
import triton.language as tl

from opgraft.declarations.problem import Sizes
from opgraft.declarations.rows import TritonNorm
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.norm import NormAttrs
from opgraft.kernels.triton.common import await_operands, span
from opgraft.kernels.triton.epilogue import allows_fp_fusion
from opgraft.kernels.triton.instance import Instance, Pointers
from opgraft.kernels.triton.norms import (
    Inputs,
    Prologue,
    input_strides,
    prefetch_vectors,
    store_normed,
)


@triton.jit(do_not_specialize=["tokens"])
def norm_rows(
    tensors: tl.tuple,
    out: tl.tensor,
    sum: tl.tensor,
    tokens: tl.tensor,
    strides: tl.tuple,
    prologue: tl.constexpr,
    tile_tokens: tl.constexpr,
    chunk: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    token, inputs = span(tl.program_id(0), tile_tokens), Inputs(tensors, strides)
    if dependent_launch:
        if tl.program_id(0) == 0:
            prefetch_vectors(inputs, tl.constexpr(prologue.width))
        await_operands()
    store_normed(inputs, token, token < tokens, out, sum, prologue, chunk)


def instantiate(
    attrs: NormAttrs, kernel: TritonNorm, matrices: Mapping[str, Matrix]
) -> list[Instance]:
    x, norms = matrices["x"], {"": attrs}
    pointers: dict[str, Pointers] = {"tensors": (*attrs.roles,), "out": "out", "sum": "sum"}
    arguments = {
        "tokens": x.rows,
        "strides": input_strides(norms, matrices),
        "prologue": Prologue.of(norms, x.cols),
    }
    (launch,) = kernel.launches(Sizes.of(attrs, matrices, x.rows)).values()
    return [Instance(norm_rows, launch, pointers, arguments, fp_fusion=allows_fp_fusion([attrs]))]
