from __future__ import annotations

from collections.abc import Mapping

from opgraft.declarations.rows import CpuNorm
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.norm import NormAttrs
from opgraft.kernels.cpu.instance import Call, Instance, epilogue, tensor


def instantiate(attrs: NormAttrs, kernel: CpuNorm, matrices: Mapping[str, Matrix]) -> Instance:
    operands = [tensor(matrices, name) for name in ("x", "residual", "out", "sum")]
    return Instance("rms_norm.h", kernel, [norm(attrs, matrices), *operands])


def norm(attrs: NormAttrs, matrices: Mapping[str, Matrix], prefix: str = "") -> Call:
    scaled, one_plus = attrs.dtype if attrs.epilogue else "fp32", attrs.one_plus_weight or "Absent"
    types = attrs.result_dtype, scaled, one_plus, attrs.round_root, attrs.round_normed
    operands = [tensor(matrices, prefix + name) for name in ("weight", "epsilon")]
    steps = epilogue(attrs.epilogue, [prefix + name for name in attrs.steps], matrices)
    template = f"norm<{', '.join(types)}, {int(attrs.centred)}>"
    return Call(template, [*operands, attrs.epsilon or 0.0, steps])
