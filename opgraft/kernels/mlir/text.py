"""How MLIR spells our types, numbers and schedules."""

from __future__ import annotations

import struct

from opgraft.ir.schedule import Schedule, Variant


def float64(value: float) -> str:
    """MLIR writes an infinity or a NaN by its bits."""
    finite = abs(value) < float("inf")
    return f"{value:.16e}" if finite else f"0x{struct.pack('>d', value).hex().upper()}"


def schedule_attribute(schedule: Schedule) -> str:
    variants = ", ".join(map(_variant, schedule.variants))
    return f'{{format = 1, kernels = "{schedule.kernels}", variants = [{variants}]}}'


def _variant(variant: Variant) -> str:
    fields = {
        "kernel": f'"{variant.kernel}"',
        "tile": list(variant.tile),
        **variant.params,
        "max_tokens": variant.max_tokens,
        "approximation": f'"{variant.approximation}"' if variant.approximation else None,
    }
    return f"{{{', '.join(f'{k} = {v}' for k, v in fields.items() if v is not None)}}}"
