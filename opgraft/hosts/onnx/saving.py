"""Writes a model so that, at every moment, the destination is whole: the old one or the new.

A model and its data are two files, and only one can be renamed at a time. So a data file is never
written over: new data takes a free name, and renaming the model switches to it.
"""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import mmap
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

import onnx
import onnx_ir as ir

from opgraft.common.staging import Staging, errors_naming, require_writable
from opgraft.hosts.onnx import sparse
from opgraft.hosts.onnx.loading import ModelFile, data_files_named_by
from opgraft.hosts.onnx.nodes import all_nodes, attribute, kind_of
from opgraft.hosts.onnx.tensors import INLINE_BYTES, all_tensors, replace_tensors

_ALIGNMENT = 64
_FIRST_BYTE_OF_A_MODEL = b"\x08"
MOST_EMBEDDED_BYTES = onnx.checker.MAXIMUM_PROTOBUF * 7 // 8
"""Of the weights in one protobuf, which must leave room for the graph."""

Progress = Callable[[str], object]


def save(
    file: ModelFile,
    staging: Staging,
    progress: Progress = lambda step: None,
    check: Callable[[Path], object] = lambda staged: None,
) -> dict[Path, str]:
    """`check` gets the finished model while it is still staged, and may stop it by raising.

    Returns the files of the new model. It may take the source's place, but not that of its data.
    """
    destination, folder = staging.destination, staging.folder
    require_writable(destination, file.weight_files)
    with errors_naming(destination):
        outdated, data = _own_data_files(destination), None
        if file.data_files or _tensor_bytes(file.model) > MOST_EMBEDDED_BYTES:
            data = _externalize(file.model, destination, folder / "data", progress)
        if data:
            (folder / "data").rename(folder / data.name)
        (folder / "model").write_bytes(_proto_of(file).SerializeToString(deterministic=True))
    check(folder / "model")
    new_data = {folder / data.name: data} if data and not data.exists() else {}
    staging.publish({**new_data, folder / "model": destination})
    with errors_naming(destination):
        for old in outdated - {data}:
            if old.resolve() not in file.data_files and not _is_read_by_a_neighbour(old):
                old.unlink(missing_ok=True)
    weights = {data.absolute(): "it holds the new model's weights"} if data else {}
    return {destination.absolute(): "it is the new model", **weights}


def _proto_of(file: ModelFile) -> onnx.ModelProto:
    proto: onnx.ModelProto = ir.serde.serialize_model(file.model)
    proto.MergeFrom(file.remainder)
    sparse.from_nodes(proto)
    unasked, infos = file.model.graph.initializers.keys() - file.described, proto.graph.value_info
    for index in reversed([i for i, info in enumerate(infos) if info.name in unasked]):
        del infos[index]
    for value in (*proto.graph.input, *proto.graph.output, *infos):
        if value.name in file.map_types:
            value.type.CopyFrom(file.map_types[value.name])
    return proto


def _externalize(
    model: ir.Model, destination: Path, staged: Path, progress: Progress
) -> Path | None:
    """Moves the large tensors into `staged`, and returns the name that it is to get."""
    offsets: list[int] = []
    total = _tensor_bytes(model)
    # Inside a body, onnxruntime cannot find the external data of a sparse tensor.
    nodes = (node for node in all_nodes(model) if kind_of(node) == sparse.OP)
    kept = {id(attribute(node, part)) for node in nodes for part in ("values", "indices")}
    with staged.open("wb") as output:

        def write(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if _is_large(tensor) and id(tensor) not in kept:
                progress(f"writing weights: {output.tell() / 1e6:.0f} of {total / 1e6:.0f} MB")
                output.write(bytes(-output.tell() % _ALIGNMENT))
                offsets.append(output.tell())
                _write(tensor, output)
            return tensor

        replace_tensors(model, write)
    data, places = _name_for(staged, destination), iter(offsets)

    def external(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if id(tensor) in kept and isinstance(tensor, ir.ExternalTensor):
            return ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)
        if not _is_large(tensor) or id(tensor) in kept:
            return tensor
        return ir.ExternalTensor(
            data.name,
            next(places),
            tensor.nbytes,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=tensor.name or "",
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
        )

    replace_tensors(model, external)
    return data if offsets else None


def _write(tensor: ir.TensorProtocol, output: IO[bytes]) -> None:
    start = output.tell()
    tensor.tofile(output)  # type: ignore[attr-defined]
    if (size := output.tell() - start) != tensor.nbytes:
        raise ValueError(f"the weight {tensor.name!r} has {size} bytes, and needs {tensor.nbytes}")


def _name_for(staged: Path, destination: Path) -> Path:
    """That of an earlier copy of the same data, or else a free one."""
    for data in data_files_beside(destination):
        if not data.is_symlink() and filecmp.cmp(staged, data, shallow=False):
            return data
    suffixes = (f".{number}.data" if number else ".data" for number in itertools.count())
    names = (destination.with_name(destination.name + suffix) for suffix in suffixes)
    return next(name for name in names if not os.path.lexists(name))


def data_files_beside(destination: Path) -> list[Path]:
    pattern = re.compile(re.escape(destination.name) + r"(\.\d+)?\.data")
    return sorted(path for path in destination.parent.iterdir() if pattern.fullmatch(path.name))


def _own_data_files(destination: Path) -> set[Path]:
    """Those that the model which is about to be replaced both reads and has given its name."""
    if beside := data_files_beside(destination):
        with contextlib.suppress(ValueError, FileNotFoundError):
            named = set(data_files_named_by(destination))
            return {data for data in beside if data.name in named}
    return set()


def _is_read_by_a_neighbour(data: Path) -> bool:
    """A copy of a model still names the original's data. Any of them may be too large to parse."""
    entry = onnx.StringStringEntryProto(key="location", value=data.name).SerializeToString()
    for path in filter(Path.is_file, data.parent.iterdir()):
        with contextlib.suppress(OSError), path.open("rb") as file:
            if file.read(1) == _FIRST_BYTE_OF_A_MODEL:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                if content.find(entry, 0, onnx.checker.MAXIMUM_PROTOBUF) >= 0:
                    return True
    return False


def _is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > INLINE_BYTES


def _tensor_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in all_tensors(model))
