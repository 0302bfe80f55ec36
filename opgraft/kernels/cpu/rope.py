from __future__ import annotations

from collections.abc import Mapping

from opgraft.declarations.rows import CpuRope
from opgraft.declarations.views import Strided, with_shared_rows
from opgraft.ir.fused.rope import RopeAttrs, tensor_names
from opgraft.kernels.cpu.instance import Call, Instance, Tensor


def instantiate(attrs: RopeAttrs, kernel: CpuRope, tensors: Mapping[str, Strided]) -> Instance:
    rotations = []
    for (x, out), rotated in zip(tensor_names(attrs), attrs.tensors, strict=True):
        names = (out, x, "cos", "sin")
        views = with_shared_rows(*(tensors[name] for name in names))
        rotations.append(Call(f"rotation<{rotated.start}>", [*map(Tensor, names, views)]))
    return Instance("rope.h", kernel, rotations, constants(attrs))


def constants(attrs: RopeAttrs) -> dict[str, int]:
    return {
        "pairs": attrs.pairs,
        "reads_neighbours": int(attrs.reads == "interleaved"),
        "writes_neighbours": int(attrs.writes == "interleaved"),
        "first_sign": attrs.signs[0],
        "second_sign": attrs.signs[1],
    }
