"""A linear layer's weight: the tensors that are stored, and the format that gives them meaning."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, TypeVar

from xdsl.ir import SSAValue

from opgraft.ir.builder import CoreBuilder
from opgraft.ir.op import Attrs
from opgraft.ir.quantisation import Scheme, elements_read
from opgraft.ir.schedule import Packing
from opgraft.ir.types import (
    ELEMENT_TYPES,
    FP8_DTYPES,
    INTEGER_DTYPES,
    KERNEL_DTYPES,
    NIBBLE_DTYPES,
    KernelDType,
)


class WeightFormat(Attrs, frozen=True, tag_field="name"):
    """Its methods take the parts in order. The defaults are those of one plain matrix."""

    @property
    def parts(self) -> Mapping[str, Collection[str]]:
        """The stored tensors, such as codes and scales, with their types. `weight` is first."""
        return {"weight": KERNEL_DTYPES}

    @property
    def tag(self) -> str:
        return str(self.__struct_config__.tag)

    def shape(self, shapes: Sequence[Sequence[Any]]) -> Sequence[Any]:
        """The logical one, with its axes in the order of the layer's `weight_axes`."""
        return shapes[0]

    def dtype(self, dtypes: Sequence[str]) -> str:
        """The float type that kernels load it as."""
        return dtypes[0]

    def fits(self, shapes: Sequence[Sequence[Any]], out_axis: int) -> bool:
        """Whether the parts make up a weight. Kernels rely on this."""
        return len(shapes[0]) == 2

    def contiguous_axis(self, stored: int | None) -> int | None:
        """The logical axis that is contiguous in memory, given that of the first part."""
        return stored

    def bits(self, dtypes: Sequence[str]) -> float:
        """How many are read for each element of the logical matrix."""
        return ELEMENT_TYPES[dtypes[0]].bits

    def dequantize(self, build: CoreBuilder, parts: Sequence[SSAValue]) -> SSAValue:
        """The logical matrix in fp32, as `core` ops."""
        return build.cast(parts[0], "fp32")

    def slice(
        self, build: CoreBuilder, parts: Sequence[SSAValue], out_axis: int, channels: range
    ) -> tuple[Format, Sequence[SSAValue]] | None:
        """These output channels, with no copy. None if they cannot be had so."""
        return None

    def text(self, shapes: Sequence[Sequence[Any]], dtypes: Sequence[str]) -> str:
        return f"{self.dtype(dtypes)}[{', '.join(map(str, self.shape(shapes)))}]"


class Dense(WeightFormat, frozen=True, tag="dense"):
    def slice(
        self, build: CoreBuilder, parts: Sequence[SSAValue], out_axis: int, channels: range
    ) -> tuple[Format, Sequence[SSAValue]] | None:
        return self, [build.slice(parts[0], out_axis, channels)]


class Panels(WeightFormat, frozen=True, tag="panels"):
    """[panel, input channel, `width` output channels], padded with zeros."""

    matrix: tuple[int, int]
    """The logical shape."""
    out_axis: Literal[0, 1]
    width: int

    @classmethod
    def of(cls, shape: Sequence[Any], packing: Packing) -> Panels:
        if [type(size) for size in shape] != [int, int]:
            raise ValueError(f"only a matrix of known shape can be in panels, not {list(shape)}")
        return cls((shape[0], shape[1]), packing.axis, packing.width)

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        outputs, inputs = self.matrix[self.out_axis], self.matrix[1 - self.out_axis]
        return -(-outputs // self.width), inputs, self.width

    def shape(self, shapes: Sequence[Sequence[Any]]) -> Sequence[Any]:
        return self.matrix

    def fits(self, shapes: Sequence[Sequence[Any]], out_axis: int) -> bool:
        return (tuple(shapes[0]), out_axis) == (self.stored_shape, self.out_axis)

    def contiguous_axis(self, stored: int | None) -> int | None:
        return self.out_axis

    def dequantize(self, build: CoreBuilder, parts: Sequence[SSAValue]) -> SSAValue:
        # onnxruntime holds the result of each step while it folds them, and slices no 16-bit type.
        (count, inputs, width), axis = self.stored_shape, self.out_axis
        turned = build.transpose(parts[0], (1, 0, 2) if axis else (0, 2, 1))
        padded = build.reshape(turned, (inputs, count * width) if axis else (count * width, inputs))
        return build.slice(build.cast(padded, "fp32"), axis, range(self.matrix[axis]))


class Quantised(WeightFormat, frozen=True, tag="quantised"):
    """Its axes are always (out, in)."""

    scheme: Scheme
    computed_in: KernelDType
    """The type that the graph multiplies in. Kernels do not round the weight to it."""

    @property
    def parts(self) -> Mapping[str, Collection[str]]:
        return _parts_of(self.scheme)

    def shape(self, shapes: Sequence[Sequence[Any]]) -> Sequence[Any]:
        return self.scheme.matrix

    def dtype(self, dtypes: Sequence[str]) -> str:
        return self.computed_in

    def fits(self, shapes: Sequence[Sequence[Any]], out_axis: int) -> bool:
        if out_axis or not all(isinstance(size, int) for shape in shapes for size in shape):
            return False
        sizes = dict(zip(self.parts, map(math.prod, shapes), strict=True))
        spans = ((*self.scheme.span(read), sizes[read.part]) for read in self.scheme.reads)
        return all(first >= 0 and last < size for first, last, size in spans)

    def contiguous_axis(self, stored: int | None) -> int | None:
        return None

    def bits(self, dtypes: Sequence[str]) -> float:
        widths = {n: ELEMENT_TYPES[t].bits for n, t in zip(self.parts, dtypes, strict=True)}
        read = sum(elements_read(read) * widths[read.part] for read in set(self.scheme.reads))
        return read / math.prod(self.scheme.matrix)

    def dequantize(self, build: CoreBuilder, parts: Sequence[SSAValue]) -> SSAValue:
        return build.dequantize(self.scheme, parts, "fp32")

    def slice(
        self, build: CoreBuilder, parts: Sequence[SSAValue], out_axis: int, channels: range
    ) -> tuple[Format, Sequence[SSAValue]] | None:
        scheme = self.scheme.rows(channels)
        return (Quantised(scheme, self.computed_in), parts) if scheme else None

    def text(self, shapes: Sequence[Sequence[Any]], dtypes: Sequence[str]) -> str:
        (outputs, inputs), group = self.scheme.matrix, self.scheme.group
        groups = f" in groups of {group}" if 1 < group < inputs else ""
        return f"(quantised {self.scheme.name}[{outputs}, {inputs}]{groups})"


@functools.lru_cache(maxsize=1024)
def _parts_of(scheme: Scheme) -> Mapping[str, Collection[str]]:
    reads, numbers = scheme.reads, (*KERNEL_DTYPES, *FP8_DTYPES, *INTEGER_DTYPES, *NIBBLE_DTYPES)
    whole = {own.part for read in reads for own in (read.index, read.shift) if own}
    # Kernels take bits out of 32 at most.
    types = dict.fromkeys(whole, INTEGER_DTYPES) | {
        r.part: INTEGER_DTYPES[1:] for r in reads if r.bits
    }
    return {part: types.get(part, numbers) for part in scheme.parts}


Format = Dense | Panels | Quantised
"""All that a layer's attributes can name."""
DENSE = Dense()


class Part(Protocol):
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> Sequence[Any]: ...


PartT = TypeVar("PartT", bound=Part)


@dataclass(frozen=True)
class Weight(Generic[PartT]):
    """Its parts are types in the IR, operands in a planner, and views in a kernel."""

    format: Format
    in_axis: int
    parts: Sequence[PartT]

    @property
    def shape(self) -> Sequence[Any]:
        return self.format.shape([part.shape for part in self.parts])

    @property
    def in_features(self) -> Any:
        return self.shape[self.in_axis]

    @property
    def out_features(self) -> Any:
        return self.shape[1 - self.in_axis]

    @property
    def dtype(self) -> str:
        return self.format.dtype([part.dtype for part in self.parts])

    @property
    def bits(self) -> float:
        return self.format.bits([part.dtype for part in self.parts])

    @property
    def text(self) -> str:
        return self.format.text([p.shape for p in self.parts], [p.dtype for p in self.parts])
