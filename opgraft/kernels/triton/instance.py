"""One launch of a Triton function, with all its arguments but the tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opgraft.declarations.kernel import Launch
from opgraft.ir.types import FP8_DTYPES

Pointers = str | tuple["Pointers", ...] | None
"""The name of a tensor, or a tuple of them. None stands for an absent one."""


def pointer_type(dtype: str) -> str:
    """Kernels take fp8 as bytes: Triton has those types only for some GPUs."""
    return "uint8" if dtype in FP8_DTYPES else dtype


@dataclass(frozen=True)
class Instance:
    function: Any
    launch: Launch
    pointers: Mapping[str, Pointers]
    arguments: Mapping[str, object]
    scratch: int = 0
    """The size of an fp32 tensor named `scratch`, which the launches of one call share."""
    asserts: bool = False
    """Whether its `device_assert`s are compiled in."""
    fp_fusion: bool = True
    """Whether a product and the sum after it may become one multiply-add."""
    aligned: tuple[str, ...] = ()
    """The tensors that it loads 16 bytes of at once, whatever Triton knows of their addresses."""
    portable: bool = False
    """Without dependent launch or a register cap, for the interpreter or another GPU."""

    @property
    def _params(self) -> dict[str, int]:
        params: dict[str, int] = self.launch.kernel.arguments
        return params | {"dependent_launch": False, "maxnreg": 0} if self.portable else params

    def bind(self, tensors: Mapping[str, object]) -> list[object]:
        """The function's arguments in order."""
        pointers = {name: resolve(names, tensors) for name, names in self.pointers.items()}
        named = {**self._params, **self.arguments, **pointers}
        return [named.get(name) for name in self.function.arg_names]

    @property
    def options(self) -> dict[str, int]:
        params = self._params
        return {
            "num_warps": params["warps"],
            "num_stages": params.get("stages", 1),
            "enable_fp_fusion": self.fp_fusion,
            **({"debug": True, "sanitize_overflow": False} if self.asserts else {}),
            # Only Triton's CUDA backend knows these.
            **({"maxnreg": params["maxnreg"]} if params.get("maxnreg") else {}),
            **({"launch_pdl": True} if params["dependent_launch"] else {}),
        }


def resolve(names: Pointers, tensors: Mapping[str, object]) -> object:
    if isinstance(names, tuple):
        return tuple([resolve(name, tensors) for name in names])
    return tensors.get(names) if names else None
