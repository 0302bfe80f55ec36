"""Adds a pattern, its planner and its kernels from outside the package."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_args

import msgspec
import torch

from opgraft.declarations.families import CustomKernel
from opgraft.declarations.kernel import KERNELS
from opgraft.declarations.problem import CannotRun
from opgraft.hosts.fx.formulas import read_formula
from opgraft.integrations.torch_compile import direct_calls
from opgraft.ir.fused import FUSED_OPS, custom_ops
from opgraft.ir.fused.custom import CustomOp, Definition
from opgraft.ir.schedule import Family
from opgraft.lowering import custom
from opgraft.lowering.custom import Choice, Operand, Problem, require_takes
from opgraft.lowering.planners import PLANNERS
from opgraft.pipeline.options import require_known
from opgraft.runtime import launch, torch_ops

__all__ = ["CannotRun", "Choice", "Operand", "Problem", "register_pattern", "remove_pattern"]

_FAMILIES = ("cpu", "triton")
_RESERVED = re.compile(r"checked|name|\w+_in_place")
"""In `torch.ops.opgraft`."""


def register_pattern(
    name: str,
    formula: Callable[..., torch.Tensor],
    *,
    planner: Callable[[Problem, Any], Choice],
    kernels: Mapping[str, Callable[..., object]],
    version: str | None = None,
) -> None:
    """From now on, torch graphs are searched for `formula` before the built-in patterns.

    Its arguments are tensors, except those declared as `float`. `planner(problem, target)` returns
    a `Choice` or raises `CannotRun`. `kernels` has a function for `"cpu"`, `"triton"` or both,
    which gets the formula's arguments, the choice's `params` and `out` by name.

    Graphs stay out of Inductor's cache unless each pattern has a `version`, which you must change
    along with its planner. Registering a name again replaces that pattern.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"{name!r} is no name for a pattern: use a to z, digits and _")
    if _RESERVED.fullmatch(name) or not issubclass(FUSED_OPS.get(name, CustomOp), CustomOp):
        raise ValueError(f"{name!r} is one of opgraft's own names")
    if not isinstance(kernels, Mapping) or not kernels:
        raise TypeError('kernels gives a function for each family, as in {"cpu": my_kernel}')
    require_known("family of kernels", kernels, _FAMILIES)
    for role, function in {"formula": formula, "planner": planner, **kernels}.items():
        if not callable(function):
            raise TypeError(f"{role} must be a function, not {type(function).__name__}")
    read = read_formula(formula)
    if "out" in (*read.tensors, *read.numbers):
        raise ValueError("`out` is the name of the kernel's result: rename the formula's argument")
    require_takes(f"the planner of {name}", planner, positional=("problem", "target"))
    for family, kernel in kernels.items():
        named = (*read.tensors, *read.numbers, "out")
        require_takes(f"the {family} kernel of {name}", kernel, named=named, and_more=True)

    if name in FUSED_OPS:
        remove_pattern(name)
    definition = Definition(read, planner, dict(kernels), version)
    kind = type(name, (CustomOp,), {"name": f"fused.{name}", "definition": definition})
    FUSED_OPS[name] = kind
    PLANNERS[name] = dict.fromkeys(get_args(Family), partial(custom.plan, kind))
    for family in kernels:
        declared = {"family": family, "name": name, "patterns": (name,)}
        msgspec.defstruct(name, [], bases=(CustomKernel,), namespace=declared)
    torch_ops.register()
    direct_calls.install()


def remove_pattern(name: str) -> None:
    """Compiled graphs may call its kernel, so torch.compile starts afresh."""
    if name not in (kind.pattern() for kind in custom_ops()):
        raise ValueError(f"no pattern was registered as {name!r}")
    del FUSED_OPS[name], PLANNERS[name]
    for family in _FAMILIES:
        KERNELS.pop((family, name), None)
    launch.forget()
    torch.compiler.reset()
    direct_calls.forget()
