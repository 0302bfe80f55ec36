"""One C++ template, instantiated for the types and tiles of a call."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from opgraft.declarations.families import CpuKernel
from opgraft.declarations.views import Matrix, Strided
from opgraft.ir.fused.epilogue import Step

HEADERS = Path(__file__).parent
ERRORS = {
    1: "it ran out of memory",
    2: "the thread pool failed",
    3: "a token's position is outside the cache",
}
"""What a nonzero `Status` of call.h means."""


class Tensor(NamedTuple):
    """An operand or a result, and how the kernel is to see it."""

    name: str
    view: Matrix | Strided

    @property
    def dtype(self) -> str:
        return self.view.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape


@dataclass(frozen=True)
class Call:
    """A C++ function that builds one argument from several."""

    function: str
    arguments: Sequence[Argument]


Argument = Tensor | Call | float | None
"""None stands for an absent operand."""


def tensor(views: Mapping[str, Matrix | Strided], name: str | None) -> Tensor | None:
    return Tensor(name, views[name]) if name and name in views else None


class Program(NamedTuple):
    """It defines `int SYMBOL(const Launch*, void* data...)`, with a pointer for each tensor.

    Sizes, strides, scalars and tile counts go in the `Launch`, so one source serves all of them.
    """

    template: str
    sizes: list[int]
    scalars: list[float]

    def source(self, symbol: str, visibility: str = "default") -> str:
        return self.template.replace("VISIBILITY", visibility).replace("SYMBOL", symbol)

    def launch(self, parallel_for: int) -> bytes:
        """`parallel_for` is the address of the host's `ParallelFor`."""
        layout = f"P{len(self.sizes)}q{len(self.scalars)}d"
        return struct.pack(layout, parallel_for, *self.sizes, *self.scalars)


@dataclass(frozen=True)
class Instance:
    header: str
    kernel: CpuKernel
    arguments: Sequence[Argument]
    constants: dict[str, int] = field(default_factory=dict)

    def program(self, names: Sequence[str]) -> Program:
        """For pointers in the order of `names`."""
        sizes: list[int] = []
        scalars: list[float] = []

        def size(value: int) -> str:
            sizes.append(value)
            return f"sizes[{len(sizes) - 1}]"

        def text(argument: Argument) -> str:
            match argument:
                case None:
                    return "Absent{}"
                case Call(function, arguments):
                    return f"{function}({', '.join(map(text, arguments))})"
                case Tensor(name, view):
                    data = f"static_cast<{view.dtype}*>(data{names.index(name)})"
                    if isinstance(view, Matrix):
                        kind = f"Matrix<{view.dtype}, {int(view.col_stride == 1)}>"
                        return f"{kind}{{{{{', '.join(map(size, view[1:]))}}}, {data}}}"
                    kind = f"Strided<{view.dtype}, {len(view.shape)}, {int(view.strides[-1] == 1)}>"
                    shape, strides = (", ".join(map(size, part)) for part in view[1:])
                    return f"{kind}{{{{{shape}}}, {{{strides}}}, {data}}}"
            scalars.append(argument)
            return f"float(launch->scalars[{len(scalars) - 1}])"

        fixed = {name: int(n) for name, n in (self.kernel.arguments | self.constants).items()}
        given = {name: fixed.pop(name) for name in self.kernel.at_run_time}
        source = _SOURCE.format(
            lanes=fixed["lanes"],
            header=self.header,
            fixed="\n  ".join(f"static constexpr int64_t {k} = {v};" for k, v in fixed.items()),
            fields=", ".join(given),
            arguments=",\n      ".join(map(text, self.arguments)),
            given=", ".join(map(size, given.values())),
            sizes=len(sizes),
            scalars=len(scalars) + 1,
            pointers=", ".join(f"void* data{slot}" for slot in range(len(names))),
            kernel=self.kernel.name,
        )
        return Program(source, sizes, [*scalars, 0.0])


# The spare scalar is there because C++ has no empty arrays.
_SOURCE = """\
#define OPGRAFT_LANES {lanes}
#include "{header}"
using namespace opgraft;

namespace {{
struct Config {{
  {fixed}
  ParallelFor parallel_for;
  int64_t {fields};
}};

struct Launch {{
  ParallelFor parallel_for;
  int64_t sizes[{sizes}];
  double scalars[{scalars}];
}};
}}  // namespace

extern "C" __attribute__((visibility("VISIBILITY"))) int SYMBOL(const void* given, {pointers}) {{
  const Launch* launch = static_cast<const Launch*>(given);
  const int64_t* sizes = launch->sizes;
  return {kernel}(
      Config{{launch->parallel_for, {given}}},
      {arguments});
}}
"""


def epilogue(
    steps: Sequence[Step], names: Sequence[str | None], views: Mapping[str, Matrix | Strided]
) -> Call:
    calls = [
        Call(f"step<Kind::{s.kind}, {s.dtype}>", [tensor(views, name), s.epsilon or s.number])
        for s, name in zip(steps, names, strict=True)
    ]
    return Call("epilogue", calls)
