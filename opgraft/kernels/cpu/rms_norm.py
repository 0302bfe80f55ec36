from __future__ import annotations

from collections.abc import Mapping

from opgraft.ir.fused.rms_norm import RmsNormAttrs
from opgraft.ir.schedule import Variant
from opgraft.kernels.cpu.instance import Instance
from opgraft.kernels.matrix import Matrix


def instantiate(attrs: RmsNormAttrs, variant: Variant, matrices: Mapping[str, Matrix]) -> Instance:
    operands = [matrices.get(name) for name in ("x", "residual", "weight", "epsilon", "out", "sum")]
    types = {
        "one_plus_weight": attrs.one_plus_weight,
        "round_root": attrs.round_root,
        "round_normed": attrs.round_normed,
    }
    return Instance("rms_norm.h", variant, operands, [attrs.epsilon or 0.0], types)
