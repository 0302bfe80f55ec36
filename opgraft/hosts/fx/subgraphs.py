"""Recorded ATen calls as a value that can be hashed, and the FX graph that it stands for."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.proxy import GraphAppendingTracer

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.internals import FakeTensor, FakeTensorMode, expr_of

_ALIGNMENT = 16
"""In bytes. Inductor's GPU kernels rely on it wherever the traced tensor has it."""


@dataclass(frozen=True)
class Ref:
    """A call's tensor argument: the index of one of those that it reads."""

    index: int


@dataclass(frozen=True)
class Expr:
    """A number that follows from the dynamic sizes."""

    sympy: Any


@dataclass(frozen=True)
class _Number:
    """Compared by its text: in Python 1, 1.0 and True are equal, and so are 0.0 and -0.0."""

    text: str
    value: float = field(compare=False)


def frozen(value: Any, refer: Callable[[Tensor], Ref] | None = None) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, list | tuple):
        return tuple(frozen(item, refer) for item in value)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        expression = expr_of(value)
        return int(expression) if expression.is_Integer else Expr(expression)
    if isinstance(value, bool | float):
        return _Number(repr(value), value)
    return refer(value) if refer and isinstance(value, Tensor) else value


class Layout(NamedTuple):
    shape: tuple[int | Expr, ...]
    strides: tuple[int | Expr, ...]
    dtype: torch.dtype
    device: torch.device
    is_aligned: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        is_aligned = isinstance(tensor, FakeTensor) or is_aligned_in_memory(tensor)
        shape, strides = frozen(tensor.shape), frozen(tensor.stride())
        return cls(shape, strides, tensor.dtype, tensor.device, is_aligned)


def is_aligned_in_memory(tensor: Tensor) -> bool:
    """On a CPU it makes no difference, and a mapped checkpoint's layers would differ in it."""
    return tensor.is_cpu or not tensor.data_ptr() % _ALIGNMENT


class DynamicSizes:
    """Named sizes that are symbols while a graph is traced, and the guards that they collect."""

    def __init__(self, hints: Mapping[str, int]) -> None:
        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        # A kernel that is launched outside torch's dispatcher then fails, and is not missed.
        with internals.functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self.fake_mode = FakeTensorMode(shape_env=self._env)
        self.by_name: dict[str, Any] = {}
        self.symbols: dict[str, Any] = {}
        for name, hint in hints.items():
            source = internals.LocalSource(name, is_input=True)
            self.symbols[name] = symbol = self._env.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self.by_name[name] = self._env.create_symintnode(symbol, hint=hint, source=source)

    def fake(self, layout: Layout) -> Tensor:
        values = {self.symbols[name]: size for name, size in self.by_name.items()}
        shape, strides = (_thawed(sizes, values, []) for sizes in layout[:2])
        with self.fake_mode:
            fake = torch.empty_strided(shape, strides, dtype=layout.dtype, device=layout.device)
            if layout.is_aligned:
                return fake
            elements = fake.untyped_storage().nbytes() // fake.itemsize
            return fake.new_empty(elements + 1).as_strided(shape, strides, 1)

    def guards(self) -> Callable[[Mapping[str, int]], bool]:
        """Whether what has been traced so far is right at other sizes."""
        symbols, conditions = self.symbols, [guard.expr for guard in self._env.guards]

        @functools.lru_cache(maxsize=256)
        def holds(*sizes: int) -> bool:
            values = dict(zip(symbols.values(), sizes, strict=True))
            # torch takes a size of 0 or 1 as a constant, and assumes that a symbol is neither.
            in_range = all(size > 1 if s.is_symbol else size == s for s, size in values.items())
            return in_range and all(condition.subs(values) for condition in conditions)

        return lambda sizes: holds(*(sizes[name] for name in symbols))


class Call(NamedTuple):
    op: Any
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: tuple[int, ...]
    """Those of its results that are new tensors."""
    returns_many: bool
    line: str


class Subgraph(NamedTuple):
    """Its values are numbered in the order in which the calls first read or make them."""

    inputs: tuple[tuple[int, Layout], ...]
    calls: tuple[tuple[Call, tuple[int, ...]], ...]
    """Each with the values that it reads."""
    outputs: tuple[int, ...]

    def as_fx(self, sizes: DynamicSizes, paths: Sequence[str]) -> tuple[GraphModule, list[Any]]:
        """`paths` names each call's module. Its inputs are the sizes, then fake tensors."""
        graph = Graph()
        tracer = GraphAppendingTracer(graph)
        symbols = {s: Proxy(graph.placeholder(name), tracer) for name, s in sizes.symbols.items()}
        nodes = {number: graph.placeholder(f"input_{number}") for number, _ in self.inputs}
        numbers = itertools.filterfalse(set(nodes).__contains__, itertools.count())
        for (call, reads), path in zip(self.calls, paths, strict=True):
            operands = [nodes[number] for number in reads]
            arguments, keywords = _thawed((call.arguments, call.keywords), symbols, operands)
            node = graph.call_function(call.op, tuple(arguments), dict(keywords))
            file, _, line = call.line.rpartition(":")
            node.stack_trace = f'File "{file}", line {line}, in forward' if line else None
            node.meta["nn_module_stack"] = {path: (path, torch.nn.Module)}
            for index in call.results:
                nodes[next(numbers)] = _result(node, index) if call.returns_many else node
        graph.output([nodes[number] for number in self.outputs])
        fakes = [sizes.fake(layout) for _, layout in self.inputs]
        return GraphModule(torch.nn.Module(), graph), [*sizes.by_name.values(), *fakes]


def _result(node: Node, index: int) -> Node:
    result = node.graph.call_function(operator.getitem, (node, index))
    result.meta.update(node.meta)
    return result


def _thawed(value: Any, symbols: dict[Any, Any], operands: list[Node]) -> Any:
    match value:
        case tuple():
            return [_thawed(item, symbols, operands) for item in value]
        case Ref(index):
            return operands[index]
        case _Number(value=number):
            return number
        case Expr(expression):
            size = internals.sympy_interp(internals.PythonReferenceAnalysis, symbols, expression)
            return size.node if isinstance(size, Proxy) else size
    return value
