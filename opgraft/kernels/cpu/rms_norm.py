from __future__ import annotations

from collections.abc import Mapping

from opgraft.declarations.rows import CpuNorm
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.rms_norm import RmsNormAttrs
from opgraft.kernels.cpu.instance import Call, Instance, tensor


def instantiate(attrs: RmsNormAttrs, kernel: CpuNorm, matrices: Mapping[str, Matrix]) -> Instance:
    operands = [tensor(matrices, name) for name in ("x", "residual", "out", "sum")]
    return Instance("rms_norm.h", kernel, [norm(attrs, matrices), *operands])


def norm(attrs: RmsNormAttrs, matrices: Mapping[str, Matrix], prefix: str = "") -> Call:
    types = attrs.dtype, attrs.one_plus_weight or "Absent", attrs.round_root, attrs.round_normed
    operands = [tensor(matrices, prefix + name) for name in ("weight", "epsilon")]
    return Call(f"norm<{', '.join(types)}>", [*operands, attrs.epsilon or 0.0])
