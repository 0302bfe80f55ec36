"""The user's choices, checked once for every entry point."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from opgraft.ir.fused import site_patterns
from opgraft.lowering.tuning.file import Tuning, load_tuning
from opgraft.targets.catalog import own_files

POLICIES = ("profitable", "always")


@dataclass(frozen=True)
class Options:
    target: str | Path = "host"
    policy: str = "profitable"
    """`always` grafts whatever is legal, even where the host's own code is faster."""
    disable: tuple[str, ...] = ()
    """Patterns that are still found and reported, but never grafted."""
    approximate: bool = True
    """Whether a router with many tokens may split its fp32 weight into two shorter terms."""
    mode: str | None = None
    """Inductor's. torch.compile refuses `mode` beside `options`, so it is an option too."""
    verify: bool = False
    """Whether each grafted call of a compiled graph is checked the first time that it runs."""
    strict: bool = False
    """Whether a failure of ours raises. Otherwise the graph is left to Inductor, with a warning."""
    emulate: bool = False
    """Whether a GPU target's kernels run on CPU tensors too, in Triton's slow interpreter."""
    tuning: Tuning = field(default_factory=Tuning)
    """Given as the path of a file that the tuner wrote."""
    max_compute_units: int | None = None
    """The most that a persistent grid may hold, which leaves the rest to other streams."""
    tuning_file: Path | None = field(default=None, repr=False, compare=False)
    """Where `tuning` was read from. It is no option."""

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        require_known("option", given, [option.name for option in fields(cls) if option.compare])
        disable = given.get("disable") or ()
        listed = isinstance(disable, Iterable) and not isinstance(disable, str)
        patterns, tuning = tuple(disable) if listed else (disable,), _tuning(given.get("tuning"))
        is_file = isinstance(given.get("tuning"), str | os.PathLike)
        file = Path(given["tuning"]).expanduser().absolute() if is_file else None
        options = cls(**{**given, "disable": patterns, "tuning": tuning, "tuning_file": file})
        require_known("policy", [options.policy], POLICIES)
        require_known("pattern", options.disable, site_patterns())
        for name in ("approximate", "verify", "strict", "emulate"):
            if not isinstance(value := getattr(options, name), bool):
                raise ValueError(f"{name} is {value!r}: use True or False")
        cap = options.max_compute_units
        if cap is not None and (type(cap) is not int or cap < 1):
            raise ValueError(f"max_compute_units is {cap!r}: use an integer from 1 on, or None")
        return options

    @property
    def given(self) -> dict[str, Any]:
        """As `parse` takes them."""
        return {o.name: getattr(self, o.name) for o in fields(self) if o.compare}

    @property
    def files(self) -> dict[Path, str]:
        """Those that they name, which no output may replace."""
        tuning = {self.tuning_file: "it is the tuning file"} if self.tuning_file else {}
        return dict.fromkeys(own_files(self.target), "it is the target's descriptor") | tuning


def _tuning(given: object) -> Tuning:
    if isinstance(given, str | os.PathLike):
        return load_tuning(given)
    if given is not None and not isinstance(given, Tuning):
        raise ValueError(f"tuning is a {type(given).__name__}: use the path of a tuning file")
    return given or Tuning()


def require_known(what: str, given: Iterable[object], valid: Iterable[str]) -> None:
    names = list(valid)
    for name in given:
        if name not in names:
            raise ValueError(f"unknown {what} {name!r}: use one of {', '.join(names)}")


def refuse_unless_for(kind: str, **arguments: object) -> None:
    """Raises if any of the arguments is given."""
    for name in filter(arguments.get, arguments):
        raise ValueError(f"{name} is for {kind}")
