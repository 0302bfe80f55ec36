"""What a recorded step depends on. A replay has no guards, so this is read at every `generate`."""

from __future__ import annotations

import enum
import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.internals import is_traceable_wrapper_subclass_type
from opgraft.hosts.fx.subgraphs import is_aligned_in_memory
from opgraft.integrations.transformers.quantised.forwards import (
    ExpertsForward,
    PackedForward,
    unwrapped,
)

ACCELERATOR = "_opgraft_accelerator"
"""The attribute under which a model holds ours."""
PLAIN = frozenset({NoneType, bool, int, float, str, torch.dtype, torch.device})
"""Types whose values say all about them."""
_BY_IDENTITY = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, enum.Enum)
_CONTAINERS = (dict, list, tuple, set)
_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_UNREAD = {*vars(nn.Module()), ACCELERATOR, "generate", "generation_config"} - {"training"}
_DEEPEST_OBJECT, _LONGEST_CONTAINER = 4, 4096
"""Past these, an attribute is known by its identity: a tokenizer, say, or a logger."""


class ModelState:
    """`signature` is equal for models that record alike. It holds no tensor, only their layouts."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self._parts: list[object] = []
        self._seen: dict[int, int] = {}
        self._containers: list[Any] = []
        self._visit(model, 0)
        kinds = dict.fromkeys(type(module) for module in self.modules)
        self._parts += [kind.forward for kind in kinds]
        for name in dict.fromkeys(kind.__module__ for kind in kinds):
            members = getattr(sys.modules.get(name), "__dict__", {}).values()
            self._parts += [member for member in members if type(member) is FunctionType]
        self._parts += (*AttentionInterface().values(), *AttentionMaskInterface().values())
        self.signature = (*self._parts, *_settings())

    def watch(self) -> Callable[[], bool]:
        """Whether it is unchanged. It is quick enough for each token, and holds the weights."""
        owners = [vars(module) for module in self.modules]
        dicts = (attributes[name] for attributes in owners for name in (*_MEMBERS, *_HOOKS))
        every = (*self._containers, *owners, *dicts)
        views = [each.values() if isinstance(each, dict) else each for each in every]
        plain = [t for t in self.tensors if type(t) in (Tensor, nn.Parameter) and not t.is_sparse]

        def places() -> list[object]:
            return [(t.data_ptr(), t.shape, t.stride()) for t in plain]

        members, known = [*chain.from_iterable(views)], places()

        def is_unchanged() -> bool:
            now = [*chain.from_iterable(views)]
            is_same = len(now) == len(members) and all(map(operator.is_, now, members))
            return is_same and places() == known

        return is_unchanged

    def _visit(self, value: Any, depth: int) -> None:
        parts, kind = self._parts, type(value)
        if isinstance(value, _CONTAINERS) and len(value) <= _LONGEST_CONTAINER:
            self._containers.append(value)
            if not value or kind is tuple or self._is_new(value):
                parts.append(tuple(value) if isinstance(value, dict) else len(value))
                self._visit_all(value.values() if isinstance(value, dict) else value, depth)
        elif isinstance(value, _BY_IDENTITY):
            parts.append(value)
        elif not self._is_new(value):
            return
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, Tensor):
            self._visit_tensor(value, depth)
        elif isinstance(value, np.ndarray) and value.size <= _LONGEST_CONTAINER:
            parts += (value.dtype, value.shape, value.tobytes())
        elif isinstance(value, ExpertsForward):
            parts += value.stacks
        elif isinstance(value, PackedForward):
            parts.append(value.packed.formula)
        elif isinstance(value, functools.partial):
            self._visit_all([value.func, value.args, value.keywords], depth)
        elif depth < _DEEPEST_OBJECT and hasattr(value, "__dict__"):
            # A larger one has fields that are not among its attributes.
            parts.append(
                kind if kind.__basicsize__ <= _Identity.__basicsize__ else _Identity(value)
            )
            self._visit(vars(value), depth + 1)
        else:
            parts.append(_Identity(value))

    def _visit_all(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if type(value) in PLAIN:
                self._parts.append(value)
            else:
                self._visit(value, depth)

    def _visit_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        attributes = vars(module)
        members = {name: attributes[name] for name in _own_names(*attributes)}
        for name in _MEMBERS:
            members.update(attributes[name].items())
        self._parts += (type(module), *members)
        self._visit_all(members.values(), 0)

    def _visit_tensor(self, tensor: Tensor, depth: int) -> None:
        self.tensors.append(tensor)
        self._parts += (type(tensor), tensor.dtype, tensor.shape, tensor.device)
        if type(tensor) is nn.Parameter or not is_traceable_wrapper_subclass_type(type(tensor)):
            is_dense = tensor.layout is torch.strided
            self._parts.append(is_dense and (tensor.stride(), is_aligned_in_memory(tensor)))
        if attributes := vars(tensor):  # Such as a quantised weight's codes and scales.
            self._visit(attributes, depth + 1)

    def _is_new(self, value: object) -> bool:
        """Tied weights, and weights that are no longer tied, differ in this."""
        count = len(self._seen)
        if (first := self._seen.setdefault(id(value), count)) != count:
            self._parts.append(("again", first))
        return first == count


@functools.lru_cache(maxsize=1024)
def _own_names(*names: str) -> list[str]:
    return [name for name in names if name not in _UNREAD]


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _settings() -> tuple[object, ...]:
    """Those of torch that choose which ops a model calls, or which kernels a CUDA graph holds."""
    cuda = torch.backends.cuda
    return (
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        *(torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")),
        cuda.matmul.fp32_precision,
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )


def hook_in(model: nn.Module) -> str | None:
    """A hook may do anything in Python, which a replay would not repeat."""
    if internals.global_forward_hooks or internals.global_forward_pre_hooks:
        return "torch has a forward hook on all modules"
    for path, module in model.named_modules():
        attributes, name = vars(module), path or "the model"
        for hook in (*attributes[_HOOKS[0]].values(), *attributes[_HOOKS[1]].values()):
            # transformers leaves these behind once it has collected attentions. They then rest.
            if getattr(hook, "__module__", "") != "transformers.utils.output_capturing":
                return f"{name} has a forward hook"
        is_ours = isinstance(attributes.get("forward"), PackedForward | ExpertsForward)
        if "forward" in attributes and not (is_ours or _is_own_forward(module)):
            return f"the forward of {name} has been replaced"
    return None


def _is_own_forward(module: nn.Module) -> bool:
    """As it is, or compiled by `torch.compile`."""
    forward = internals.innermost_fn(module.forward)
    own = getattr(forward, "__self__", None) is module
    # A function that only says that it wraps the class's may do anything else too.
    return own and unwrapped(module, getattr(forward, "__func__", None)) is type(module).forward


def shallow_copy(model: nn.Module, copies: dict[nn.Module, Any] | None = None) -> Any:
    """It shares all tensors and has no hooks. What is set on it stays off the user's model."""
    copies = {} if copies is None else copies
    if model not in copies:
        copies[model] = copy = object.__new__(type(model))
        attributes = vars(copy)
        for name, value in vars(model).items():
            attributes[name] = (
                value.copy() if type(value) in (dict, OrderedDict, list, set) else value
            )
        attributes.pop("_compiled_call_impl", None)
        if not isinstance(attributes.get("forward"), PackedForward | ExpertsForward):
            attributes.pop("forward", None)
        for name in _HOOKS:
            attributes[name].clear()
        for name, child in attributes["_modules"].items():
            attributes["_modules"][name] = None if child is None else shallow_copy(child, copies)
    return copies[model]
