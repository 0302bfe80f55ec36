"""Reads a torch function as a formula, with no shapes and no types."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.fx import Node, map_arg, symbolic_trace

from opgraft.ir.formula import ONE, Formula, Term, term

_MOST_TERMS = 200
"""A value that is read twice counts twice."""


class _Attribute(str):
    """A tensor's `dtype` or `shape`, which differs between sites."""


def read_formula(function: Callable[..., Any]) -> Formula:
    parameters = inspect.signature(function).parameters
    if any(p.kind is not p.POSITIONAL_OR_KEYWORD for p in parameters.values()):
        raise ValueError("a formula takes plain arguments, with no * or /")
    is_float = {name: p.annotation in (float, "float") for name, p in parameters.items()}
    numbers = tuple(n for n, p in parameters.items() if is_float[n] or type(p.default) is float)
    tensors = tuple(name for name in parameters if name not in numbers)
    try:
        graph = symbolic_trace(function).graph
    except Exception as error:
        raise ValueError(f"torch.fx cannot trace the formula: {error}") from error
    leaves = [Term("number" if name in numbers else "tensor", leaf=name) for name in parameters]
    values = dict[Node, Any](zip(graph.find_nodes(op="placeholder"), leaves, strict=True))
    for node in graph.nodes:
        if node.op not in ("placeholder", "output"):
            values[node] = _read(node, *map_arg((node.args, node.kwargs), values.__getitem__))
    root = map_arg(graph.output_node().args[0], values.__getitem__)
    if not isinstance(root, Term) or not root.operands:
        raise ValueError("a formula returns one tensor that it has computed")
    if len(list(islice(root.walk(), _MOST_TERMS + 1))) > _MOST_TERMS:
        raise ValueError(f"the formula has more than {_MOST_TERMS} terms")
    if unused := [leaf.leaf for leaf in leaves if leaf not in root.walk()]:
        raise ValueError(f"the formula does not use {', '.join(unused)}")
    return Formula(root, tensors, numbers)


def _read(node: Node, args: Any, kwargs: Any) -> Any:
    if node.op not in ("call_function", "call_method"):
        raise ValueError("the formula reads a tensor or a module that is not one of its arguments")
    name = getattr(node.target, "__name__", str(node.target))
    if name not in _READERS:
        known = ", ".join(sorted(set(_READERS) - {"getattr", "getitem"}))
        raise ValueError(f"a formula cannot call {name}. It can call {known}")
    try:
        return _READERS[name](*args, **kwargs)
    except TypeError:
        raise ValueError(f"a formula cannot call {name} with these arguments") from None


def _step(kind: str, *operands: Any) -> Term:
    others = (operand for operand in operands if not isinstance(operand, Term))
    if not all(isinstance(number, int | float) and math.isfinite(number) for number in others):
        raise ValueError(f"the formula's {kind} takes tensors and finite numbers, not sizes")
    terms = [o if isinstance(o, Term) else Term("constant", leaf=float(o)) for o in operands]
    if all(operand.is_scalar for operand in terms):
        raise ValueError(
            f"the formula's {kind} has numbers alone. A model works that out before it is traced, "
            "so make its result an argument"
        )
    return term(kind, *terms)


def _binary(kind: str, x: Any, other: Any) -> Term:
    """A third argument, such as `alpha`, is refused."""
    return _step(kind, x, other)


def _activation(kind: str, x: Any, inplace: bool = False) -> Term:
    return _step(kind, x)


def _gelu(x: Any, approximate: str = "none") -> Term:
    return _step("gelu_tanh" if approximate == "tanh" else "gelu", x)


def _reduction(kind: str, x: Any, dim: Any = None, keepdim: bool = False) -> Term:
    if dim not in (-1, [-1], (-1,)) or not keepdim:
        raise ValueError(f"write the formula's {kind} as {kind}(-1, keepdim=True)")
    return _step(kind, x)


def _var(
    x: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: float = 1
) -> Term:
    if (unbiased and correction) or dim not in (-1, [-1], (-1,)) or not keepdim:
        raise ValueError("write the formula's var as var(-1, keepdim=True, correction=0)")
    return _step("variance", x)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    above = x if min is None else _step("max", x, min)
    return above if max is None else _step("min", above, max)


def _linear(x: Any, weight: Any, bias: Any = None) -> Term:
    product = _step("matmul", x, _step("transpose", weight))
    return product if bias is None else _step("add", product, bias)


def _normalised(
    centre: bool, x: Any, normalized_shape: Any, weight: Any, bias: Any, eps: Any
) -> Term:
    if normalized_shape != "shape[-1:]" or eps is None:
        raise ValueError("give the formula's norm the shape `x.shape[-1:]`, and an eps")
    variance = _step("variance", x) if centre else _step("mean", _step("mul", x, x))
    centred = _step("sub", x, _step("mean", x)) if centre else x
    normed = _step("mul", centred, _step("rsqrt", _step("add", variance, eps)))
    scaled = normed if weight is None else _step("mul", normed, weight)
    return scaled if bias is None else _step("add", scaled, bias)


def _layer_norm(x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Term:
    return _normalised(True, x, shape, weight, bias, eps)


def _rms_norm(x: Any, shape: Any, weight: Any = None, eps: Any = None) -> Term:
    return _normalised(False, x, shape, weight, None, eps)


def _attribute(x: Any, name: str) -> Any:
    return _step("transpose", x) if name == "T" else _Attribute(name)


def _item(whole: Any, index: Any) -> _Attribute:
    if not isinstance(whole, _Attribute):
        raise ValueError("a formula cannot index a tensor: make the part an argument")
    return _Attribute(f"{whole}[-1:]" if index == slice(-1, None) else f"{whole}[{index}]")


def _to(x: Any, dtype: Any) -> Any:
    """Where a model widens and rounds is its own business, and no part of the pattern."""
    if dtype not in (torch.float32, "dtype"):
        raise ValueError("a formula can cast only to torch.float32 and to another tensor's dtype")
    return x


_UNARY = ("neg", "abs", "sqrt", "rsqrt", "exp", "log", "erf", "sin", "cos", "tanh", "sigmoid")
_BINARY = ("add", "sub", "mul", "div", "pow", "matmul")
_ALIASES = {"truediv": "div", "maximum": "max", "minimum": "min"}

_READERS: dict[str, Callable[..., Any]] = {
    **{name: partial(_step, name) for name in _UNARY},
    **{name: partial(_binary, _ALIASES.get(name, name)) for name in (*_BINARY, *_ALIASES)},
    **{name: partial(_activation, name) for name in ("relu", "relu6", "silu", "hardswish")},
    **{name: partial(_reduction, name) for name in ("sum", "mean", "amax")},
    "square": lambda x: _step("mul", x, x),
    "reciprocal": lambda x: _step("div", ONE, x),
    "t": partial(_step, "transpose"),
    "gelu": _gelu,
    "var": _var,
    "clamp": _clamp,
    "linear": _linear,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "float": lambda x: x,
    "type_as": lambda x, other: x,
    "to": _to,
    "getattr": _attribute,
    "getitem": _item,
}
