"""Where in the user's model a node came from, as far as its exporter noted that."""

from __future__ import annotations

import re
from pathlib import PureWindowsPath

import onnx_ir as ir

from opgraft.ir.host import Location

_QUOTED = re.compile(r"'([^']*)'")
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in ', re.MULTILINE)


def locate(node: ir.Node | None, value_name: str) -> Location:
    if node is None:
        return Location(value_name)
    return Location(_module_path(node) or node.name or value_name, _source_line(node))


def _module_path(node: ir.Node) -> str:
    """The dynamo exporter lists the scopes. The legacy one names a node `/layers.0/up/MatMul`."""
    if scopes := _QUOTED.findall(node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))[:-1]:
        return str(scopes[-1])
    name = node.name or ""
    return ".".join(name.split("/")[1:-1]) if name.startswith("/") else ""


def _source_line(node: ir.Node) -> str:
    """The innermost frame outside torch. The file may have been exported on any system."""
    trace = node.metadata_props.get("pkg.torch.onnx.stack_trace", "")
    frames = [(PureWindowsPath(file), line) for file, line in _FRAME.findall(trace)]
    outside = [frame for frame in frames if "torch" not in frame[0].parts]
    return next((f"{file.name}:{line}" for file, line in reversed(outside or frames)), "")
