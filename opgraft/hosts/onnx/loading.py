"""Opens a model without reading its external weights, and says what is wrong with a bad one."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from opgraft.hosts.onnx import sparse
from opgraft.hosts.onnx.nodes import all_graphs, all_nodes
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN, DOMAIN_VERSION
from opgraft.hosts.onnx.tensors import INLINE_BYTES, replace_tensors

_OLDEST_OPSET = 11
_LFS_POINTER = b"version https://git-lfs"
_ANY_VERSION = 1000
"""What onnxruntime writes for a library's domain, in each model that it saves."""
_CONTRIB, _ML = "com.microsoft", "ai.onnx.ml"
"""onnxruntime knows these domains without an import."""
MOST_NODES = 1_000_000
MOST_LEVELS = 30
"""Protobuf itself reads only a few more."""
TOO_DEEP = f"its bodies and function calls nest more than {MOST_LEVELS} deep, which is our limit"


@dataclass
class ModelFile:
    path: Path
    model: ir.Model
    data_files: set[Path]
    """Those that hold its external weights, with links resolved."""
    remainder: onnx.ModelProto
    """The fields that onnx-ir drops or sorts."""
    described: set[str]
    """The names in its `value_info`, to which onnx-ir would add every initializer."""
    map_types: dict[str, onnx.TypeProto]
    """By value. onnx-ir has no such type."""

    @property
    def weight_files(self) -> dict[Path, str]:
        return dict.fromkeys(self.data_files, "it holds the source's weights")

    @property
    def files(self) -> dict[Path, str]:
        """As `staging` takes them."""
        return {self.path.absolute(): "it is the model", **self.weight_files}


def load(path: Path, needs_bodies: bool = True, any_opset: bool = False) -> ModelFile:
    """Raises `ValueError` or `OSError`, with the file's name.

    With `needs_bodies`, a grafted node that has lost its function is refused.
    """
    with _naming(path):
        proto = _parsed(path)
        check_size(proto)
        sparse.to_nodes(proto)
        remainder = _take_remainder(proto)
        described = {value.name for value in proto.graph.value_info}
        map_types = _take_map_types(proto.graph)
        model = ir.serde.deserialize_model(proto)
        file = ModelFile(path, model, set(), remainder, described, map_types)
        if not any_opset:
            _check_opset(file.model)
        _check_wiring(file, needs_bodies)
        replace_tensors(file.model, lambda tensor: _checked(tensor, path, file.data_files))
    return file


def grafted_nodes(model: Path | bytes) -> set[tuple[str, str]]:
    """The op and the signature of each. Whether the rest is valid is for onnxruntime to say."""
    with _naming(model if isinstance(model, Path) else "the model"):
        proto = _parsed(model) if isinstance(model, Path) else _decoded(model)
    nodes = (n for graph in sparse.graphs_of(proto) for n in graph.node if n.domain == DOMAIN)
    return {
        (node.op_type, next((a.s for a in node.attribute if a.name == ATTRIBUTE), b"").decode())
        for node in nodes
    }


@contextlib.contextmanager
def _naming(subject: object) -> Iterator[None]:
    try:
        yield
    except ir.serde.SerdeError as error:
        cause = _first_cause(error)
        valid = isinstance(cause, NotImplementedError)
        verdict = "opgraft cannot read a part of it" if valid else "not a valid ONNX model"
        raise ValueError(f"{subject}: {verdict}: {cause}") from None
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from None


def data_files_named_by(path: Path) -> Iterator[str]:
    sparse.to_nodes(proto := _parsed(path))
    return (entry.value for entry in _locations(proto))


def relocatable(path: Path) -> tuple[onnx.ModelProto, Path]:
    """A model that can be run from memory, and the folder that its data is relative to."""
    sparse.to_nodes(proto := _parsed(path))
    files = [(entry, _data_file(entry.value, path)) for entry in _locations(proto)]
    folder = Path(os.path.commonpath([path.resolve().parent, *(file.parent for _, file in files)]))
    for entry, file in files:
        entry.value = str(file.relative_to(folder))
    sparse.from_nodes(proto)
    return proto, folder


def _locations(proto: onnx.ModelProto) -> Iterator[onnx.StringStringEntryProto]:
    for tensor in onnx.external_data_helper._get_all_tensors(proto):
        yield from (entry for entry in tensor.external_data if entry.key == "location")


def _parsed(path: Path) -> onnx.ModelProto:
    _refuse_lfs_pointer(path, "it")
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError("it is above 2 GB, which no ONNX file is. Give the model, not its data")
    return _decoded(path.read_bytes())


def _decoded(content: bytes) -> onnx.ModelProto:
    if not content:
        raise ValueError("the file is empty")
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ValueError(TOO_DEEP) from None
        raise ValueError("the file is truncated, or not an ONNX model") from None
    if not proto.HasField("graph") or not proto.opset_import:
        missing = "opset" if proto.HasField("graph") else "graph"
        raise ValueError(f"the file is truncated, or not an ONNX model: it has no {missing}")
    for imported in proto.opset_import:
        if imported.domain == "ai.onnx":
            imported.domain = ""
        if imported.domain == DOMAIN and DOMAIN_VERSION < imported.version != _ANY_VERSION:
            raise ValueError(
                f"a later release of opgraft wrote it, with version {imported.version} of its ops. "
                f"This one reads version {DOMAIN_VERSION}"
            )
    return proto


def _take_remainder(proto: onnx.ModelProto) -> onnx.ModelProto:
    taken = onnx.ModelProto(training_info=proto.training_info, metadata_props=proto.metadata_props)
    taken.graph.metadata_props.extend(proto.graph.metadata_props)
    del proto.metadata_props[:], proto.graph.metadata_props[:]
    return taken


def _take_map_types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    """onnx-ir cannot read them. The results of scikit-learn's classifiers have such types."""
    taken = {}
    for value in (*graph.input, *graph.output, *graph.value_info):
        if any(t.HasField("map_type") for t in (value.type, value.type.sequence_type.elem_type)):
            taken[value.name] = copy.deepcopy(value.type)
            value.ClearField("type")
    return taken


def _refuse_lfs_pointer(path: Path, subject: str) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{subject} is a Git LFS pointer. Fetch the file with `git lfs pull`")


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def _check_opset(model: ir.Model) -> None:
    if (opset := model.opset_imports.get("", _OLDEST_OPSET)) < _OLDEST_OPSET:
        raise ValueError(
            f"it has opset {opset}, and opgraft reads {_OLDEST_OPSET} and later. "
            "Upgrade it with onnx.version_converter"
        )


def _check_wiring(file: ModelFile, needs_bodies: bool) -> None:
    model = file.model
    imported = {
        *model.opset_imports,
        *(d for f in model.functions.values() for d in f.opset_imports),
    }
    if "" in imported:
        imported |= {_CONTRIB, _ML}
    for graph in all_graphs(model):
        for node in graph:
            if node.domain not in imported:
                raise ValueError(
                    f"the file is truncated or invalid: {node.op_type} is of the domain "
                    f"{node.domain or 'ai.onnx'!r}, which it does not import"
                )
            if node.domain == _CONTRIB:
                model.opset_imports.setdefault(_CONTRIB, 1)
        for value in (*(v for node in graph for v in node.inputs if v is not None), *graph.outputs):
            defined = value.producer() or value.is_graph_input() or value.is_initializer()
            if not defined:
                raise ValueError(f"not a valid ONNX model: nothing defines {value.name!r}")
    model.graph.sort()
    calls = (node for node in all_nodes(model) if node.domain == DOMAIN)
    lost = next((n for n in calls if n.op_identifier() not in model.functions), None)
    if lost and needs_bodies:
        raise ValueError(
            f"it has no function {lost.op_type!r}: the file is truncated, or onnxruntime saved it. "
            "Rewrite the original"
        )


def _checked(tensor: ir.TensorProtocol, model: Path, files: set[Path]) -> ir.TensorProtocol:
    if isinstance(tensor, ir.TensorProtoTensor):
        # onnx-ir has read these, and would write them twice.
        del tensor.raw.metadata_props[:]
        _check_length(tensor)
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    file, offset = _data_file(os.fspath(tensor.location), model), tensor.offset or 0
    if file not in files:
        _refuse_lfs_pointer(file, f"its external data {tensor.location!r}")
        files.add(file)
    if tensor.length not in (None, 0, tensor.nbytes):
        raise ValueError(f"{tensor.name!r} has {tensor.length} bytes, and needs {tensor.nbytes}")
    if (missing := offset + tensor.nbytes - file.stat().st_size) > 0:
        raise ValueError(
            f"its external data {tensor.location!r} is truncated: "
            f"{tensor.name!r} ends {missing} bytes past it"
        )
    notes: dict[str, Any] = {
        "doc_string": tensor.doc_string,
        "metadata_props": tensor.metadata_props,
    }
    found = ir.ExternalTensor(
        file, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=tensor.name, **notes
    )
    if tensor.nbytes > INLINE_BYTES:
        return found
    # Shape inference, here and in onnxruntime, reads only those that are in the model itself.
    return ir.Tensor(found.numpy().copy(), tensor.dtype, name=tensor.name, **notes)


def _check_length(tensor: ir.TensorProtoTensor) -> None:
    try:
        tensor.numpy()
    except ValueError:
        raise ValueError(
            f"not a valid ONNX model: the data of {tensor.name!r} does not fit its shape"
        ) from None


def _data_file(location: str, model: Path) -> Path:
    """A model that is a link, as in Hugging Face's cache, may keep data beside its target."""
    named = model.parent / location
    file, folders = named.resolve(), (model.parent.resolve(), model.resolve().parent)
    escapes = Path(location).is_absolute() or os.path.normpath(location).split(os.sep)[0] == ".."  # noqa: PTH206
    if escapes or not any(map(file.is_relative_to, folders)):
        raise ValueError(f"its external data {location!r} points outside the model's folder")
    if not file.is_file():
        raise ValueError(f"its external data is missing: there is no file {str(named)!r}")
    return file


def check_size(model: onnx.ModelProto) -> None:
    """Each call of a function counts with the function's nodes."""
    # A node of ours counts as one, so that no rewrite takes a model past a limit.
    functions = {(f.domain, f.name, f.overload): f for f in model.functions if f.domain != DOMAIN}
    measured: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Iterable[onnx.NodeProto], level: int) -> tuple[int, int]:
        """How many they are, and how many levels lie below them."""
        count = depth = 0
        if level > MOST_LEVELS:
            raise ValueError(TOO_DEEP)
        for node in nodes:
            bodies = (g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs))
            inner = [measure(body.node, level + 1) for body in bodies]
            if (id_ := (node.domain, node.op_type, node.overload)) in functions:
                if id_ not in measured:
                    measured[id_] = measure(functions[id_].node, level + 1)
                inner.append(measured[id_])
            count += 1 + sum(nodes_within for nodes_within, _ in inner)
            depth = max([depth, *(levels + 1 for _, levels in inner)])
            if count > MOST_NODES:
                raise ValueError(f"it has more than {MOST_NODES:,} nodes, which is our limit")
        if level + depth > MOST_LEVELS:
            raise ValueError(TOO_DEEP)
        return count, depth

    measure(model.graph.node, 0)
