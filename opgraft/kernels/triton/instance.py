"""One Triton kernel, with all the arguments of a call but its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opgraft.ir.schedule import Variant


@dataclass(frozen=True)
class Instance:
    kernel: Any
    """Its first parameters are pointers, named after the op's operands and results."""
    variant: Variant
    grid: int
    arguments: Mapping[str, object]

    def bind(self, pointers: Mapping[str, object]) -> list[object]:
        """The kernel's arguments in order. An absent operand is None."""
        tokens, channels = self.variant.tile
        schedule = {"tile_tokens": tokens, "tile_channels": channels, **self.variant.params}
        named = {**schedule, **self.arguments, **pointers}
        return [named.get(name) for name in self.kernel.arg_names]

    @property
    def options(self) -> dict[str, int]:
        params = self.variant.params
        return {
            "num_warps": params["warps"],
            "num_stages": params.get("stages", 1),
            "enable_fp_fusion": True,
            "launch_pdl": bool(params["dependent_launch"]),
        }
