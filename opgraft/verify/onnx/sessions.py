"""onnxruntime sessions that take and give bf16 and fp8 arrays, which its own `run` does not."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as state

from opgraft.hosts.onnx import loading

BF16 = np.dtype(ml_dtypes.bfloat16)
ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(k for k in vars(state).values() if isinstance(k, type) and issubclass(k, Exception)),
)
"""onnxruntime's have no common base."""
_ONLY_FATAL = 4
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class Refused(Exception):
    """A file cannot be run whole."""


def open_session(
    model: Path | bytes,
    library: Path | None,
    one_node: bool = False,
    takes_turns: bool = False,
    data_folder: Path | None = None,
) -> Any:
    """As users open it. One of many sessions of `one_node` each holds no threads and no memory.

    The threads of one that `takes_turns` with others stop spinning as soon as a run ends.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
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
    drawn: Mapping[str, Any],
    exposed: Sequence[str],
) -> dict[str, Any]:
    """As users run it, but random nodes give what was `drawn`, and more values are `exposed`."""
    model, folder = _edited(path, drawn, exposed) if drawn or exposed else (path, None)
    try:
        session = open_session(model, library, data_folder=folder)
    except ERRORS as error:
        raise Refused(str(error)) from None
    names = (value.name for value in session.get_outputs())
    return dict(zip(names, run(session, {**feeds, **drawn}), strict=True))


def _edited(path: Path, drawn: Mapping[str, Any], exposed: Sequence[str]) -> tuple[bytes, Path]:
    proto, folder = loading.relocatable(path)
    graph = proto.graph
    random = [index for index, node in enumerate(graph.node) if drawn.keys() & node.output]
    if drawn.keys() - {name for index in random for name in graph.node[index].output}:
        raise Refused("onnxruntime would draw other numbers inside a body or a function")
    for index in reversed(random):
        del graph.node[index]
    for name, array in drawn.items():
        dtype = ir.DataType.from_numpy(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, [None] * array.ndim))
    names = dict.fromkeys(exposed).keys() - {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
    return proto.SerializeToString(), folder


def run(session: Any, feeds: Mapping[str, Any]) -> list[Any]:
    """Passes over the feeds that the session does not take."""
    inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
    feeds = {value.name: feeds[value.name] for value in inputs if value.name in feeds}
    types = " ".join(value.type for value in (*inputs, *session.get_outputs()))
    if "bfloat16" not in types and "float8" not in types:
        return list(session.run(None, feeds))
    values = {name: _given(np.asarray(array, order="C")) for name, array in feeds.items()}
    return [_taken(value) for value in session.run_with_ort_values(None, values)]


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
