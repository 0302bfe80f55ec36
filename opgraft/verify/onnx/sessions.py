"""Runs onnxruntime on a whole file, or on one node."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as state

from opgraft.hosts.onnx import loading
from opgraft.hosts.onnx.nodes import kind_of
from opgraft.hosts.onnx.signature import DOMAIN

BF16 = np.dtype(ml_dtypes.bfloat16)
ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(k for k in vars(state).values() if isinstance(k, type) and issubclass(k, Exception)),
)
"""onnxruntime's have no common base."""
_ONLY_FATAL = 4
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
Attributes = Mapping[str, ir.Attr]
_Conversions = Mapping[np.dtype[Any], np.dtype[Any]]
_FP16, _FP32, _FP64 = map(np.dtype, ("float16", "float32", "float64"))
FLOATS = (BF16, _FP16, _FP32, _FP64)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_BY_REFERENCE = ("Conv", "RotaryEmbedding")
"""onnxruntime has these in fp32 at best. Its other such ops add too little error to matter."""
_BIAS = "in5"
_IR_VERSION = 10


class Refused(Exception):
    """A file cannot be run whole."""


def open_session(
    model: Path | bytes,
    library: Path | None,
    one_node: bool = False,
    takes_turns: bool = False,
    data_folder: Path | None = None,
    threads: int | None = None,
    profile_to: Path | None = None,
) -> Any:
    """As users open it. One of many sessions of `one_node` each holds no threads and no memory.

    The threads of one that `takes_turns` with others stop spinning as soon as a run ends.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
    options.intra_op_num_threads = threads or 0
    if profile_to:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
    if one_node:
        options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    if takes_turns:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if data_folder:
        options.add_session_config_entry(_DATA_FOLDER, str(data_folder))
    if library:
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], enable_fallback=False
    )


def refusal_of(model: Path, optimised: bool = False) -> str | None:
    """Why onnxruntime does not load it. Unoptimised, it maps external weights and reads none."""
    try:
        open_session(model, None, one_node=not optimised)
    except ERRORS as error:
        return str(error).rpartition("failed:")[2].strip()
    return None


def run_file(
    path: Path,
    library: Path | None,
    feeds: Mapping[str, Any],
    sampled: Mapping[str, Any],
    exposed: Sequence[str],
) -> dict[str, Any]:
    """As users run it, but random nodes give what was `sampled`, and more values are `exposed`."""
    model, folder = _edited(path, sampled, exposed) if sampled or exposed else (path, None)
    try:
        session = open_session(model, library, data_folder=folder)
    except ERRORS as error:
        raise Refused(str(error)) from None
    names = (value.name for value in session.get_outputs())
    return dict(zip(names, run(session, {**feeds, **sampled}), strict=True))


def _edited(path: Path, sampled: Mapping[str, Any], exposed: Sequence[str]) -> tuple[bytes, Path]:
    proto, folder = loading.relocatable(path)
    graph = proto.graph
    random = [index for index, node in enumerate(graph.node) if sampled.keys() & node.output]
    if sampled.keys() - {name for index in random for name in graph.node[index].output}:
        raise Refused("onnxruntime would draw other numbers inside a body or a function")
    for index in reversed(random):
        del graph.node[index]
    for name, array in sampled.items():
        dtype = ir.DataType.from_numpy(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, [None] * array.ndim))
    names = dict.fromkeys(exposed).keys() - {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
    return proto.SerializeToString(), folder


def run(session: Any, feeds: Mapping[str, Any]) -> list[Any]:
    """Unlike its own `run`, it takes bf16 and fp8 arrays, and skips feeds that are no input."""
    return bound(session, feeds)()


def bound(session: Any, feeds: Mapping[str, Any]) -> Callable[[], list[Any]]:
    """As `run`, for many runs on the same feeds."""
    inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
    feeds = {value.name: feeds[value.name] for value in inputs if value.name in feeds}
    types = " ".join(value.type for value in (*inputs, *session.get_outputs()))
    if "bfloat16" not in types and "float8" not in types:
        return partial(session.run, None, feeds)
    values = {name: _given(np.asarray(array, order="C")) for name, array in feeds.items()}
    return lambda: [_taken(value) for value in session.run_with_ort_values(None, values)]


def _given(array: Any) -> Any:
    if not hasattr(ml_dtypes, array.dtype.name):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    return wrap(array.view(f"u{array.itemsize}"), int(ir.DataType.from_numpy(array.dtype)))


def _taken(value: Any) -> Any:
    dtype = ir.DataType(value.element_type()).numpy()
    if not hasattr(ml_dtypes, dtype.name):
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, dtype).reshape(value.shape())


class Kernels(Protocol):
    """They run grafted nodes in the place of onnxruntime and our library."""

    def run(self, node: ir.Node, inputs: list[Any]) -> list[Any]: ...

    def splits_weight(self, node: ir.Node) -> bool: ...


class SingleNodes:
    """Runs one node on arrays: in the types that it names, or in float64."""

    def __init__(self, library: Path | None, kernels: Kernels | None = None) -> None:
        self.library, self.kernels = library, kernels
        self._sessions: dict[bytes, Any] = {}

    def as_written(
        self, node: ir.Node, attributes: Attributes, opsets: Mapping[str, int], inputs: list[Any]
    ) -> list[Any]:
        """onnxruntime has no bf16 arithmetic, so that is done in fp32 and then rounded."""
        floats = [a.dtype for a in _arrays(inputs) if a.dtype in FLOATS]
        if kind_of(node) == "RMSNormalization" and inputs[1].dtype.itemsize == 2:
            # The standard rounds before the scale too, which onnxruntime's kernel does not.
            x, scale = (array.astype(_FP32) for array in inputs)
            (normed,) = self._run(node, attributes, opsets, [x, np.ones_like(scale)], {})
            return [(normed.astype(inputs[1].dtype).astype(_FP32) * scale).astype(inputs[1].dtype)]
        if node.domain == DOMAIN and self.kernels:
            return self.kernels.run(node, inputs)
        if node.domain == DOMAIN:
            return self._run(node, attributes, opsets, inputs, {})
        results = self._run(node, attributes, opsets, inputs, {BF16: _FP32})
        # Of an op with several float types, the result has that of its scale.
        typed = floats[-1:] if kind_of(node).endswith(("Normalization", "CastLike")) else floats
        typed = floats if kind_of(node) == "BatchNormalization" else typed
        dtype = next(iter([*_named_types(attributes), *typed]), None)
        return _converted(results, {_FP32: BF16} if dtype == BF16 else {})

    def in_float64(
        self, node: ir.Node, attributes: Attributes, opsets: Mapping[str, int], inputs: list[Any]
    ) -> list[Any]:
        """An op that has no float64 kernel runs in fp32."""
        wide = dict.fromkeys(FLOATS, _FP64)
        try:
            return self._run(node, attributes, opsets, inputs, wide)
        except ERRORS:
            if kind_of(node) not in _BY_REFERENCE:
                return self._run(node, attributes, opsets, inputs, dict.fromkeys(FLOATS, _FP32))
        model, feeds = _model_of(node, attributes, opsets, inputs, wide)
        return list(ReferenceEvaluator(model).run(None, feeds))

    def _run(
        self,
        node: ir.Node,
        attributes: Attributes,
        opsets: Mapping[str, int],
        inputs: list[Any],
        types: _Conversions,
    ) -> list[Any]:
        model, feeds = _model_of(node, attributes, opsets, inputs, types)
        key, library = model.SerializeToString(), self.library if node.domain == DOMAIN else None
        session = self._sessions.get(key) or open_session(key, library, one_node=True)
        if not model.graph.initializer:
            self._sessions[key] = session
        results = iter(run(session, feeds))
        return [next(results) if value.name else None for value in node.outputs]


def _model_of(
    node: ir.Node,
    attributes: Attributes,
    opsets: Mapping[str, int],
    inputs: list[Any],
    types: _Conversions,
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """With no names and no sizes, so that nodes of one kind share a session."""
    names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    feeds = {name: a for name, a in zip(names, _converted(inputs, types), strict=True) if name}
    outputs = [f"out{index}" if value.name else "" for index, value in enumerate(node.outputs)]
    proto = helper.make_node(node.op_type, names, outputs, domain=node.domain)
    for name, attr in attributes.items():
        proto.attribute.append(ir.serde.serialize_attribute(_retyped(name, attr, types)))
    # onnxruntime takes 4-bit tensors only as constants.
    packed = [ir.tensor(feeds.pop(name), name=name) for name in names if is_packed(feeds.get(name))]
    declared = {name: _type_of(value) for name, value in feeds.items()}
    if node.op_type == "MatMulNBits" and _BIAS in feeds:  # It insists on this size.
        declared[_BIAS].tensor_type.shape.dim.add(dim_value=feeds[_BIAS].size)
    graph = helper.make_graph(
        [proto],
        "node",
        [helper.make_value_info(*pair) for pair in declared.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs if name],
        [*map(ir.serde.serialize_tensor, packed)],
    )
    imports = [helper.make_opsetid(d, v) for d, v in opsets.items() if d in ("", node.domain)]
    return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION), feeds


def is_packed(value: Any) -> bool:
    is_special = isinstance(value, np.ndarray) and hasattr(ml_dtypes, value.dtype.name)
    return is_special and ir.DataType.from_numpy(value.dtype).bitwidth < 8


def _retyped(name: str, attr: ir.Attr, types: _Conversions) -> ir.Attr:
    value = attr.value
    if name in _TYPE_ATTRIBUTES and (dtype := _numpy_type(value)) is not None and dtype in types:
        value = int(ir.DataType.from_numpy(types[dtype]))
    elif attr.type == ir.AttributeType.TENSOR:
        value = ir.tensor(_converted([value.numpy()], types)[0])
    return ir.Attr(name, attr.type, value)


def _named_types(attributes: Attributes) -> list[np.dtype[Any] | None]:
    """The type that its attributes give its result."""
    tensors = [a.value for a in attributes.values() if a.type == ir.AttributeType.TENSOR]
    named = [attributes[name].value for name in _TYPE_ATTRIBUTES if name in attributes]
    return [*map(_numpy_type, filter(None, named)), *(tensor.dtype.numpy() for tensor in tensors)]


def _numpy_type(number: Any) -> np.dtype[Any] | None:
    return ir.DataType(number).numpy() if isinstance(number, int) and number else None


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else np.zeros(0, _FP32)))
    return helper.make_tensor_type_proto(int(ir.DataType.from_numpy(value.dtype)), None)


def _arrays(values: Sequence[Any]) -> list[Any]:
    nested = (_arrays(value) if isinstance(value, list) else [value] for value in values)
    return [array for part in nested for array in part if isinstance(array, np.ndarray)]


def widened(values: Sequence[Any]) -> list[Any]:
    return _converted(values, dict.fromkeys(FLOATS, _FP64))


def _converted(values: Sequence[Any], types: _Conversions) -> list[Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return _converted(value, types)
        is_array = isinstance(value, np.ndarray)
        return value.astype(types.get(value.dtype, value.dtype), copy=False) if is_array else value

    with np.errstate(all="ignore"):
        return [*map(convert, values)]
