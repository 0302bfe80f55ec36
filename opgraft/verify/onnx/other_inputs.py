"""The inputs of the second model, whose types and axes an optimiser may have narrowed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from opgraft.verify.compare import Array, type_text


def changed_inputs(original: ir.Model, other: ir.Model, twins: Mapping[str, str]) -> Iterator[str]:
    """A note on each change. `twins` maps the other's names to the original's."""
    first, second = ({value.name: value for value in m.graph.inputs} for m in (original, other))
    for name, twin in twins.items():
        old, new = first[twin], second[name]
        if old.dtype != new.dtype:
            yield f"The second model takes {name!r} as {new.dtype}, and the first as {old.dtype}."
        for axis, (dim, size) in enumerate(zip(old.shape or (), new.shape or (), strict=False)):
            if isinstance(size, int) and not isinstance(dim, int):
                yield (
                    f"The second model takes only {size} along axis {axis} of {name!r}, "
                    "which was dynamic."
                )


def feeds_for_other(other: ir.Model, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Copies with the same values, in its own types."""
    dtypes = {value.name: value.dtype for value in other.graph.inputs}
    copies = {}
    for name, array in feeds.items():
        dtype = dtypes[name]
        copies[name] = copy = array.astype(dtype.numpy() if dtype else array.dtype)
        if copy.dtype != array.dtype and not np.array_equal(copy, array, equal_nan=True):
            raise ValueError(
                f"the second model takes {name!r} as {type_text(copy)}, which cannot hold the "
                f"first model's {type_text(array)}"
            )
    return copies
