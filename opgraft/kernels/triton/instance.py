"""One Triton kernel, with all the arguments of a call but its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from opgraft.ir.schedule import Variant

Pointers = str | tuple["Pointers", ...] | None
"""The name of a tensor, or a tuple of them. None stands for an absent one."""


@dataclass(frozen=True)
class Instance:
    kernel: Any
    variant: Variant
    grid: int
    pointers: Mapping[str, Pointers]
    arguments: Mapping[str, object]
    scratch: int = 0
    """The size of an fp32 tensor named `scratch`, which belongs to one call."""
    then: Instance | None = None
    """A kernel to launch after this one."""
    asserts: bool = False
    """Whether its `device_assert`s are compiled in."""
    fp_fusion: bool = True
    """Whether a product and the sum after it may become one multiply-add."""

    def bind(self, tensors: Mapping[str, object]) -> list[object]:
        """The kernel's arguments in order."""
        tokens, channels = self.variant.tile
        schedule = {"tile_tokens": tokens, "tile_channels": channels, **self.variant.params}
        pointers = {name: resolve(names, tensors) for name, names in self.pointers.items()}
        named = {**schedule, **self.arguments, **pointers}
        return [named.get(name) for name in self.kernel.arg_names]

    @property
    def launches(self) -> list[Instance]:
        return [self, *(self.then.launches if self.then else ())]

    def immutable(self) -> Instance:
        """For weights that no kernel in flight writes. It is the same compiled kernel."""
        return replace(self, arguments={**self.arguments, "immutable": 1})

    @property
    def options(self) -> dict[str, int]:
        params = self.variant.params
        return {
            "num_warps": params["warps"],
            "num_stages": params.get("stages", 1),
            "enable_fp_fusion": self.fp_fusion,
            **({"debug": True, "sanitize_overflow": False} if self.asserts else {}),
            # Only Triton's CUDA backend knows these.
            **({"maxnreg": params["most_registers"]} if "most_registers" in params else {}),
            **({"launch_pdl": True} if params["dependent_launch"] else {}),
        }


def resolve(names: Pointers, tensors: Mapping[str, object]) -> object:
    if isinstance(names, tuple):
        return tuple([resolve(name, tensors) for name in names])
    return tensors.get(names) if names else None
