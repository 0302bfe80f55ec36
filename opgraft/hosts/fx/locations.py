"""Where in the user's model a node came from."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.fx import Node

from opgraft.hosts.fx.internals import source_name_of
from opgraft.ir.host import Location

TORCH_FOLDER, OPGRAFT_FOLDER = Path(torch.__file__).parent, Path(__file__).parents[2]
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in ', re.MULTILINE)
_ROOT = re.compile(r"^L\['(?:self|fn)'\]|^L\['args'\]\[0\]|^[LG](?=\[)")
"""The compiled module is `self`, `fn` if it is one of torch's, or a decorator's first argument."""
_KEY = re.compile(r"""(?:\.?_(?:modules|parameters|buffers))?\[['"]?(.*?)['"]?\]""")


def origin_of(node: Node) -> Node:
    """A view is placed at the op whose result it shows."""
    source = node
    while _is_view(source):
        source = source.all_input_nodes[0]
        node = source if source.stack_trace and source.op != "placeholder" else node
    return node


def locate(node: Node) -> Location:
    return Location(_module_path(node), _source_line(node))


def packages_of(nodes: Iterable[Node]) -> set[str]:
    """Those that define the modules that they came from. An exported program has only names."""
    kinds = {
        kind for node in nodes for _, kind in (node.meta.get("nn_module_stack") or {}).values()
    }
    return {str(getattr(kind, "__module__", kind)).partition(".")[0] for kind in kinds}


def input_name(placeholder: Node) -> str:
    """Of one of Dynamo's own graph."""
    return _dotted(source_name_of(placeholder.meta["grapharg"]))


def _dotted(path: str) -> str:
    """Dynamo writes `L['self'].layers[0].mlp`, where `named_modules` writes `layers.0.mlp`."""
    return _KEY.sub(r".\1", _ROOT.sub("", path)).lstrip(".")


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten.clone.default


def _module_path(node: Node) -> str:
    """A library may wrap a function in a global module, whose path says nothing of the layer."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    own = [path for path in paths if not path.startswith("G['__import_")]
    return _dotted(own[-1]) if own else ""


def _source_line(node: Node) -> str:
    """The innermost frame outside torch, which is the line that the user can read and change."""
    frames = [(Path(file), line) for file, line in _FRAME.findall(node.stack_trace or "")]
    frames = [frame for frame in frames if not frame[0].is_relative_to(OPGRAFT_FOLDER)]
    outside = [frame for frame in frames if not frame[0].is_relative_to(TORCH_FOLDER)]
    return next((f"{file.name}:{line}" for file, line in reversed(outside or frames)), "")
