"""One C++ template, instantiated for the types and tiles of a call."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opgraft.ir.schedule import Variant
from opgraft.kernels.matrix import Matrix

HEADERS = Path(__file__).parent
ERRORS = {1: "it ran out of memory", 2: "the thread pool failed"}
"""What a nonzero `Status` of call.h means."""


@dataclass(frozen=True)
class Instance:
    """Its source exports `int run(const Launch*, void* data...)`, with a pointer for each matrix.

    Sizes, strides and scalars go in the `Launch`, so one library serves all of their values.
    """

    header: str
    variant: Variant
    matrices: Sequence[Matrix | None]
    """The kernel's operands and results in order. None stands for an absent one."""
    scalars: Sequence[float]
    types: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def present(self) -> list[Matrix]:
        return [matrix for matrix in self.matrices if matrix]

    def source(self) -> str:
        tokens, channels = self.variant.tile
        constants = {"tile_tokens": tokens, "tile_channels": channels, **self.variant.params}
        config = [f"static constexpr int64_t {name} = {size};" for name, size in constants.items()]
        config += [f"using {name} = {dtype or 'Absent'};" for name, dtype in self.types.items()]

        slots = iter(range(len(self.matrices)))
        arguments = [_argument(m, next(slots)) if m else "Absent{}" for m in self.matrices]
        arguments += [f"launch->scalars[{index}]" for index in range(len(self.scalars))]
        pointers = ", ".join(f"void* data{slot}" for slot in range(len(self.present)))
        return _SOURCE.format(
            lanes=constants["lanes"],
            header=self.header,
            config="\n  ".join(config),
            layouts=len(self.present),
            scalars=len(self.scalars),
            pointers=pointers,
            kernel=self.variant.kernel,
            arguments=",\n      ".join(arguments),
        )

    def launch(self, parallel_for: int) -> bytes:
        """The `Launch` of `source`, given the address of the host's `ParallelFor`."""
        sizes = [size for matrix in self.present for size in matrix[1:]]
        layout = f"P{len(sizes)}q{len(self.scalars)}d"
        return struct.pack(layout, parallel_for, *sizes, *self.scalars)


def _argument(matrix: Matrix, slot: int) -> str:
    dense = "true" if matrix.col_stride == 1 else "false"
    data = f"static_cast<{matrix.dtype}*>(data{slot})"
    return f"Matrix<{matrix.dtype}, {dense}>{{launch->layouts[{slot}], {data}}}"


_SOURCE = """\
#define OPGRAFT_LANES {lanes}
#include "{header}"
using namespace opgraft;

struct Config {{
  {config}
}};

struct Launch {{
  ParallelFor parallel_for;
  Layout layouts[{layouts}];
  double scalars[{scalars}];
}};

extern "C" __attribute__((visibility("default"))) int run(const Launch* launch, {pointers}) {{
  return {kernel}<Config>(
      launch->parallel_for,
      {arguments});
}}
"""
