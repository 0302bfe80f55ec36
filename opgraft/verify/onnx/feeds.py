"""A model's inputs: those that the user gives, and seeded ones that it will accept for the rest."""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from opgraft.common.messages import counted
from opgraft.verify.compare import Array, is_float, type_text
from opgraft.verify.onnx.input_shapes import Axes, InputShapes, Role, roles_of
from opgraft.verify.onnx.sessions import BF16

Given = Mapping[Any, Any] | str | os.PathLike[str] | None
"""Arrays by name or by position, or an .npz file of them."""

GIVEN = "given"
_MOST_ELEMENTS = 1 << 28
_FLAG, _NORMAL, _MASK = "flag", "normal", "a mask with one padded token"
_MOST_COMBINATIONS = 8


class Variation(NamedTuple):
    """Another form of the synthetic inputs."""

    number: int = 0
    """It seeds them, and its bits turn flags off."""
    scale: float = 1
    shift: float = 0
    """In units of `scale`."""
    axes: Axes = "usual"
    is_optional: bool = False
    """Whether it is tried only while a fault could still be hiding."""

    @property
    def is_unusual(self) -> bool:
        return (self.scale, self.shift) != (1, 0)


def variations(origins: Mapping[str, str], thorough: bool) -> Iterator[Variation]:
    """Small numbers show an epsilon, and large ones a clamp. A rewrite need not be `thorough`."""
    synthetic = [text for text in origins.values() if not text.endswith(GIVEN)]
    flags = sum(_FLAG in text for text in synthetic)
    has_floats, off = any(_NORMAL in text for text in synthetic), (1 << flags) - 1
    mixed = range(1, min(off, _MOST_COMBINATIONS - 1))
    yield from (Variation(number) for number in (off, *mixed) if number)
    if has_floats:
        yield from (Variation(scale=scale, is_optional=not thorough) for scale in (2**-10, 32))
        optional = [(1, 8), (1, -8), (1024, 0), (1 / 16, 8)]
        yield from (Variation(0, scale, shift, is_optional=True) for scale, shift in optional)
    if synthetic:
        yield Variation(off, axes="smallest", is_optional=not thorough)
        yield Variation(off, axes="no cache", is_optional=True)
        yield from (Variation(number << flags, is_optional=True) for number in range(1, 5))


def sets_of(inputs: Given | Sequence[Given]) -> list[Given]:
    is_several = isinstance(inputs, list | tuple)
    return [*inputs] or [None] if is_several else [inputs]  # type: ignore[misc, list-item]


def given_inputs(inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Given:
    """Arrays in order, one mapping or one .npz file, and any more by name."""
    first = inputs[0] if len(inputs) == 1 else None
    if isinstance(first, str | os.PathLike):
        if Path(first).suffix.lower() == ".onnx":
            raise ValueError("to compare two ONNX files, call opgraft.testing.verify")
        if kwargs:
            raise ValueError("give the inputs in a file or in kwargs, not in both")
        return first
    return {**(first if isinstance(first, Mapping) else dict(enumerate(inputs))), **kwargs}


def given_files(inputs: Given | Sequence[Given]) -> dict[Path, str]:
    paths = (given for given in sets_of(inputs) if isinstance(given, str | os.PathLike))
    return {Path(path).absolute(): "it holds the inputs" for path in paths}


def feeds_for(
    model: ir.Model,
    given: Given,
    dims: Mapping[str, int],
    seed: int,
    like: ir.Model | None = None,
    smallest: bool = False,
    variation: Variation = Variation(),  # noqa: B008
) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays, and a description of each. They get the sizes that `like` has fixed."""
    inputs = {str(value.name): value for value in model.graph.inputs}
    needed = [name for name, value in inputs.items() if not value.is_initializer()]
    feeds = {}
    for key, array in (given if isinstance(given, Mapping) else _read_npz(given)).items():
        name = needed[key] if isinstance(key, int) and key < len(needed) else key
        if name not in inputs:
            raise ValueError(f"the model has no input {key!r}: it takes {', '.join(needed)}")
        feeds[name] = _as_input(array, inputs[name])
    origins = dict.fromkeys(feeds, GIVEN)

    required = [inputs[name] for name in needed]
    roles, flags, masks = roles_of(required, model), 0, 0
    others = {str(value.name): value for value in (like.graph.inputs if like else ())}
    shapes = InputShapes(required, roles, feeds, dims, others, variation.axes, smallest)
    for index, name in enumerate(needed):
        if name not in feeds:
            shape = shapes.of(inputs[name])
            if np.prod(shape, dtype=object) > _MOST_ELEMENTS:
                raise ValueError(f"{name!r} would be {shape}, which is past 2^28 elements")
            random = np.random.default_rng([seed, index, *filter(None, [variation.number])])
            is_off = bool(variation.number >> flags & 1)
            array, origins[name] = _synthetic(
                roles[name], shape, shapes, random, variation, is_off, masks
            )
            flags, masks = flags + (_FLAG in origins[name]), masks + (origins[name] == _MASK)
            feeds[name] = array.astype(_dtype_of(inputs[name]))
    return feeds, {name: f"{type_text(feeds[name])}, {origins[name]}" for name in feeds}


def as_npz(arrays: Mapping[str, Array]) -> bytes:
    """`numpy.savez` would take a name such as `file` for an argument of its own."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return buffer.getvalue()


def _read_npz(path: str | os.PathLike[str] | None) -> dict[str | int, Array]:
    if path is None:
        return {}
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays: dict[Any, Array] = dict(archive)
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise ValueError(f"{path}: not an .npz file of plain arrays: {error}") from None
    # `numpy.savez` gives these names to arrays that come without one.
    is_ordered = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    return dict(enumerate(arrays.values())) if is_ordered else arrays


def _dtype_of(value: ir.Value) -> np.dtype[Any]:
    if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.UNDEFINED:
        raise ValueError(
            f"the input {value.name!r} has no tensor type, and only tensors can be fed"
        )
    return value.type.dtype.numpy()


def _as_input(given: Any, value: ir.Value) -> Array:
    dtype = _dtype_of(value)
    if hasattr(given, "detach"):  # A torch tensor. NumPy cannot read its bf16.
        given = (given.double() if given.is_floating_point() else given).numpy(force=True)
    array = np.asarray(given)
    if array.dtype == "V2" and dtype == BF16:  # How NumPy saves bf16.
        array = array.view(BF16)
    is_integer = array.dtype.kind in "iub"
    if dtype.kind == "O" and array.dtype.kind in "OU":
        return array.astype(dtype)
    if is_float(np.zeros(0, dtype)):
        # Integers for bf16 may be its bits.
        is_real = is_float(array) and (array.dtype.kind != "c" or dtype.kind == "c")
        if is_real or (is_integer and (array.dtype.itemsize, dtype) != (2, BF16)):
            return array.astype(dtype, order="C")
    elif is_integer and (array.astype(dtype) == array).all():
        return array.astype(dtype, order="C")
    raise ValueError(f"the input {value.name!r} takes {dtype.name}, and is {type_text(array)}")


def _synthetic(
    role: Role,
    shape: list[int],
    shapes: InputShapes,
    random: np.random.Generator,
    variation: Variation,
    is_off: bool,
    earlier_masks: int,
) -> tuple[Array, str]:
    past = shapes.past
    match role.kind:
        case "starts" | "lengths" | "lasts" | "total":
            # The last row of a batch is one token behind, so that one length cannot serve all.
            counts = np.full(
                shape,
                past + (shapes.tokens if role.kind != "starts" else 0) - (role.kind == "lasts"),
            )
            if counts.size > 1 and past:
                counts.flat[-1] -= 1
            return counts, f"for {counted(shapes.tokens, 'token')} after {past}"
        case "numbers":
            numbers = (random.standard_normal(shape) + variation.shift) * variation.scale
            shifted = f" {variation.shift:+g}" if variation.shift else ""
            scaled = f", times {variation.scale:g}" if variation.scale != 1 else ""
            return np.asarray(numbers), _NORMAL + shifted + scaled
        case "ids":
            return np.asarray(random.integers(0, role.limit, shape)), f"below {role.limit}"
        case "positions":
            steps = np.broadcast_to(past + np.arange(shape[-1]) if shape else past, shape).copy()
            # Attention sees only distances, so only a gap shows positions that were dropped.
            if len(shape) > 1 and steps.size:
                steps[-1, ..., shape[-1] // 2 :] += 2
            return np.asarray(steps % role.limit), f"positions from {past}, with a gap"
        case "counts" if variation.is_optional and variation.number:
            return np.asarray(random.integers(-2, 17, shape)), "from -2 to 16"
        case "counts":
            return np.asarray(random.integers(1, 8, shape)), "from 1 to 7"
        case "text":
            return np.asarray(random.choice(["one", "two", "three"], shape)), "words"
    # Padding shows a mask that was dropped. It must leave every token something to see.
    mask = np.ones(shape)
    if len(shape) < 2 or shape[-1] < 2 or not mask.size:
        if is_off and mask.size:
            mask.flat[random.permutation(mask.size)[: -(-mask.size // 2)]] = 0
        return mask, f"{int(mask.sum())} of {counted(mask.size, _FLAG)} on"
    # Each pads another token, or one mask could stand in for the other.
    step = earlier_masks % (shape[-1] - 1)
    mask[-1, ..., -1 - step if shape[-1] - past > 1 else step] = 0
    return mask, _MASK


def changed_inputs(original: ir.Model, other: ir.Model, names: Mapping[str, str]) -> Iterator[str]:
    """A note on each change. `names` maps the other's names to the original's."""
    first, second = ({value.name: value for value in m.graph.inputs} for m in (original, other))
    for name, old_name in names.items():
        old, new = first[old_name], second[name]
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
