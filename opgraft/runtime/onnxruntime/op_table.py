"""Turns the signature of a grafted node into kernels, and into its row of a library's table."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from opgraft.common.messages import warn_once
from opgraft.hosts.onnx.nodes import ONNX_DTYPES
from opgraft.hosts.onnx.signature import Signature, op_type_for
from opgraft.ir.fused import FusedOp
from opgraft.ir.host import Constant, Facts
from opgraft.ir.schedule import Schedule
from opgraft.ir.types import Dim, Shape, element_bytes
from opgraft.kernels.instances import Views, instantiate
from opgraft.kernels.views import Matrix, Strided
from opgraft.lowering.problem import Problem
from opgraft.lowering.tuning.entries import NO_LONGER_LEGAL
from opgraft.lowering.tuning.table import Tuning
from opgraft.pipeline.lower import plan_for, problem_of
from opgraft.pipeline.options import Options
from opgraft.targets.schema import CpuTarget


class Entry(NamedTuple):
    kernels: dict[str, str]
    """The source of each, by its symbol."""
    pointers: int
    """How many each of them takes."""
    row: str
    """An `Op` of onnxruntime_node.h."""


class _Stored(Facts):
    """The file has fixed how each weight is kept."""

    node_by_node = True

    def __init__(self, op: FusedOp[Any], signature: Signature) -> None:
        self._operands = dict(zip(op.operands, signature.operands, strict=True))

    def constant(self, value: SSAValue) -> Constant:
        operand = self._operands[value]
        return Constant(operand.dtype, private=operand.panels is not None)


class _Sizes:
    """Stands a huge number in for each dynamic size.

    Views only multiply sizes, and these numbers share no factor, so a product shows its parts.
    """

    def __init__(self, signature: Signature) -> None:
        dims = (dim for operand in signature.operands for dim in operand.shape)
        self.names = list(dict.fromkeys(dim for dim in dims if isinstance(dim, str)))

    def number(self, dim: Dim) -> int:
        return dim if isinstance(dim, int) else 1 + (self.names.index(dim) + 1) * math.factorial(64)

    def formula(self, product: int) -> str:
        factors = []
        for index, name in enumerate(self.names):
            while product and product % self.number(name) == 0:
                product //= self.number(name)
                factors.append(f"sizes[{index}]")
        return " * ".join([f"int64_t({product})", *factors])

    def entries(self, shape: Shape) -> str:
        return _listed(dim if isinstance(dim, int) else ~self.names.index(dim) for dim in shape)


def stored_problem(signature: Signature, op: FusedOp[Any], target: CpuTarget) -> Problem[Any]:
    return problem_of(op, target, Options(), _Stored(op, signature))


def entry_for(op_type: str, text: str, target: CpuTarget, tuning: Tuning) -> Entry:
    """Raises `ValueError` or `CannotRun` if `text` is no signature of an op that kernels run."""
    signature = Signature.parse(text)
    if op_type_for(signature.pattern, text) != op_type:
        raise ValueError("it is not the one that the op's name stands for")
    op = signature.op()
    plan = plan_for(op, stored_problem(signature, op, target), target, tuning)
    if NO_LONGER_LEGAL in plan.caveat:
        warn_once(f"A {op.pattern()} follows the rule{plan.caveat}.")
    return entry_with(text, plan.schedule)


def entry_with(text: str, schedule: Schedule) -> Entry:
    signature = Signature.parse(text)
    op, sizes, op_type = signature.op(), _Sizes(signature), op_type_for(signature.pattern, text)
    planned = {stored.operand: stored.panels for stored in schedule.storage}
    named = dict(zip(op.named_operands, signature.operands, strict=True))
    if any(operand.panels != planned.get(name) for name, operand in named.items()):
        raise ValueError("no kernel reads its operands as they are packed")

    results = op.result_shapes(op.attrs, [operand.shape for operand in signature.operands])
    views = views_of(op, signature, sizes.number)
    tokens = sizes.formula(math.prod(map(sizes.number, op.token_dims)))
    kernels, calls = {}, []
    for variant in schedule.variants:
        program = instantiate("cpu", op.pattern(), op.attrs, variant, views).program(list(views))
        symbol = f"kernel_{hashlib.sha256(program.template.encode()).hexdigest()[:24]}"
        kernels[symbol] = program.source(symbol, "hidden")
        calls.append(
            _CALL.format(
                condition=f"{tokens} <= {variant.max_tokens}" if variant.max_tokens else "true",
                symbol=symbol,
                counts=f"{len(program.sizes)}, {len(program.scalars)}",
                sizes=_listed(map(sizes.formula, program.sizes)),
                scalars=_listed(float(scalar).hex() for scalar in program.scalars),
                data=", ".join(f"data[{index}]" for index in range(len(views))),
            )
        )

    def tensor(name: str, dtype: str, shape: Sequence[Dim], sources: Sequence[int] = ()) -> str:
        type_ = f"{int(ONNX_DTYPES[dtype])}, {element_bytes(dtype)}"
        return f'{{"{name}", {type_}, {sizes.entries(tuple(shape))}, {_listed(sources)}}}'

    row = _ROW.format(
        name=json.dumps(op_type),
        spec=json.dumps(text),
        count=len(sizes.names),
        operands=_listed(tensor(name, o.dtype, o.stored_shape) for name, o in named.items()),
        results=_listed(
            tensor(name, dtype, shape, sources)
            for (name, (shape, dtype)), sources in zip(results.items(), _sources(op), strict=True)
        ),
        calls="".join(calls),
    )
    return Entry(kernels, len(views), row)


def views_of(op: FusedOp[Any], signature: Signature, size: Callable[[Dim], int]) -> Views:
    shapes = [operand.shape for operand in signature.operands]
    return {
        name: _view(op, o.dtype, [*map(size, o.stored_shape)], o.panels is not None)
        for name, o in zip(op.named_operands, signature.operands, strict=True)
    } | {
        name: _view(op, dtype, [*map(size, shape)])
        for name, (shape, dtype) in op.result_shapes(op.attrs, shapes).items()
    }


def _view(op: FusedOp[Any], dtype: str, shape: list[int], packed: bool = False) -> Matrix | Strided:
    """onnxruntime's tensors are contiguous."""
    if op.strided:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Strided(dtype, tuple(shape), strides)
    return Matrix.contiguous(dtype, [shape[0], math.prod(shape[1:])] if packed else shape or [1])


def _sources(op: FusedOp[Any]) -> Iterator[list[int]]:
    """For each result, the operands that it is computed from."""
    with op.expanded() as (steps, results):
        for result in results:
            needed = {result}
            for step in reversed(steps):
                if needed.intersection(step.results):
                    needed.update(step.operands)
            yield [index for index, operand in enumerate(op.operands) if operand in needed]


def _listed(items: Any) -> str:
    return f"{{{', '.join(map(str, items))}}}"


_ROW = """\
    {{{name},
     {spec},
     {count}, {operands}, {results},
     [](const int64_t* sizes, void* const* data) -> int {{{calls}
     }}}},
"""
_CALL = """
       if ({condition}) {{
         const Launch<{counts}> launch{{parallel_for, {sizes}, {scalars}}};
         return {symbol}(&launch, {data});
       }}"""
