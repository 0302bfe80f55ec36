"""The Python objects that a call can change: modules, their caches, and what a function can see."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

Container = dict[Any, Any] | list[Any] | deque[Any]

_CONTAINERS = (dict, list, deque)
_DEPTH = 4
"""Of plain objects, below a module or a function. Further down lies the rest of the process."""


class ModelState:
    def __init__(self, model: Callable[..., Any]) -> None:
        self.names: dict[int, str] = {}
        """Of the tensors that it holds, by id."""
        self._earlier: list[tuple[str, Container, Container]] = []
        self._seen: set[int] = set()
        self._remember(model, "model", _DEPTH)

    def new_tensors(self) -> dict[str, torch.Tensor]:
        """Those that have been stored in it since."""
        return {
            name: leaf
            for path, container, _ in self._changed()
            for name, leaf in leaves(container, path)
            if isinstance(leaf, torch.Tensor) and self.names.get(id(leaf)) != name
        }

    def narrow_to_changes(self) -> bool:
        """From now on it watches only what has changed so far. Says whether anything has."""
        self._earlier = self._changed()
        return bool(self._earlier)

    def restore(self) -> None:
        for _, container, earlier in self._changed():
            container.clear()
            container.update(earlier) if isinstance(container, dict) else container.extend(earlier)

    def _changed(self) -> list[tuple[str, Container, Container]]:
        def ids(container: Container) -> list[int]:
            return [*map(id, container.values() if isinstance(container, dict) else container)]

        return [entry for entry in self._earlier if ids(entry[1]) != ids(entry[2])]

    def _remember(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            self.names.setdefault(id(value), path)
            return
        if id(value) in self._seen or isinstance(value, type | ModuleType):
            return
        if (depth := _DEPTH if isinstance(value, torch.nn.Module) else depth - 1) < 0:
            return
        self._seen.add(id(value))
        container = value if isinstance(value, _CONTAINERS) else getattr(value, "__dict__", None)
        if isinstance(container, _CONTAINERS):
            self._earlier.append((path, container, container.copy()))
        for step, part in (_parts(value) | _seen_by(value)).items():
            self._remember(part, path + step, depth)


def leaves(value: Any, path: str, outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Tensors and numbers, also those inside objects such as a cache of keys and values."""
    if isinstance(value, torch.Tensor | np.ndarray | int | float):
        yield path, value
    elif id(value) not in outer and not (callable(value) or isinstance(value, ModuleType)):
        for step, part in _parts(value).items():
            yield from leaves(part, path + step, (*outer, id(value)))


def _parts(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {f"[{key!r}]": part for key, part in value.items()}
    if isinstance(value, list | tuple | deque):
        return {f"[{index}]": part for index, part in enumerate(value)}
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    named = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return {f".{name}": part for name, part in {**named, **getattr(value, "__dict__", {})}.items()}


def _seen_by(function: Any) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        return {".func": function.func, ".args": function.args, ".keywords": function.keywords}
    if inspect.ismethod(function):
        return {".__self__": function.__self__}
    with contextlib.suppress(TypeError, ValueError):  # No function, or one with an empty cell.
        names = inspect.getclosurevars(function)
        return {f".{name}": part for name, part in {**names.globals, **names.nonlocals}.items()}
    return {}
