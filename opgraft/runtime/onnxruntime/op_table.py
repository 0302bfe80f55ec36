"""Turns the signature of a grafted node into kernels, and into its row of a library's table."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from opgraft.common.messages import warn_once
from opgraft.declarations.kernel import kernel_for
from opgraft.declarations.problem import Problem
from opgraft.declarations.views import Matrix, Strided, Views
from opgraft.hosts.onnx.nodes import ONNX_DTYPES
from opgraft.hosts.onnx.signature import Signature, op_type_for
from opgraft.ir.fused import FusedOp
from opgraft.ir.host import Constant, Facts
from opgraft.ir.schedule import Schedule
from opgraft.ir.sizes import Polynomial
from opgraft.ir.types import KERNEL_DTYPES, Shape, as_kernel_dtype, element_bytes, type_of
from opgraft.kernels.instances import instantiate
from opgraft.lowering.tuning.entries import NO_LONGER_LEGAL
from opgraft.lowering.tuning.file import Tuning
from opgraft.pipeline.lower import plan_for, problem_of
from opgraft.pipeline.options import Options
from opgraft.targets.schema import CpuTarget


class Entry(NamedTuple):
    kernels: dict[str, str]
    """The source of each, by its symbol."""
    pointers: int
    """How many each of them takes."""
    row: str
    """An `Op` of onnxruntime_table.h."""


class _Stored(Facts):
    """The file has fixed how each weight is kept, so none is narrowed or packed again."""

    node_by_node = True

    def constant(self, value: SSAValue) -> Constant | None:
        dtype = type_of(value).dtype
        return Constant(as_kernel_dtype(dtype), private=False) if dtype in KERNEL_DTYPES else None


class _Sizes:
    """Numbers a node's dynamic sizes: the names, the sums of them, and those that are read."""

    def __init__(self, op: FusedOp[Any]) -> None:
        dims = [dim for value in (*op.operands, *op.results) for dim in type_of(value).shape]
        self.read = op.sizes_from_values
        self.names = list(
            dict.fromkeys(d for d in dims if isinstance(d, str) and d not in self.read)
        )
        self.sums = list(dict.fromkeys(dim for dim in dims if isinstance(dim, Polynomial)))

    def formula(self, size: int | Polynomial) -> str:
        if isinstance(size, int):
            return f"int64_t({size})"
        dynamic = [*self.names, *self.sums, *self.read]
        if unknown := size.names.difference(self.names, self.read):
            raise ValueError(f"no operand gives {min(unknown)}, which is part of the size {size}")
        return size.text(lambda name: f"sizes[{dynamic.index(name)}]")

    def entries(self, shape: Shape) -> str:
        dynamic = [*self.names, *self.sums, *self.read]
        return _listed(dim if isinstance(dim, int) else ~dynamic.index(dim) for dim in shape)


def stored_problem(op: FusedOp[Any], target: CpuTarget) -> Problem[Any]:
    return problem_of(op, target, Options(), _Stored())


def entry_for(op_type: str, text: str, target: CpuTarget, tuning: Tuning) -> Entry:
    """Raises `ValueError` or `CannotRun` if `text` is no signature of an op that kernels run."""
    signature = Signature.parse(text)
    if op_type_for(signature.pattern, text) != op_type:
        raise ValueError("it is not the one that the op's name stands for")
    op = signature.op()
    plan = plan_for(op, stored_problem(op, target), target, tuning)
    if NO_LONGER_LEGAL in plan.caveat:
        warn_once(f"A {op.pattern()} follows the rule{plan.caveat}.")
    return entry_with(text, plan.schedule)


def entry_with(text: str, schedule: Schedule) -> Entry:
    signature = Signature.parse(text)
    op, op_type = signature.op(), op_type_for(signature.pattern, text)
    sizes, views, kernels, calls = _Sizes(op), views_of(op), {}, []
    tokens = sizes.formula(math.prod(map(Polynomial.of, op.token_dims)))
    for variant in schedule.variants:
        kernel = kernel_for("cpu", op.pattern(), variant)
        program = instantiate(op.attrs, kernel, views).program(list(views))
        symbol = f"kernel_{hashlib.sha256(program.template.encode()).hexdigest()[:24]}"
        kernels[symbol] = program.source(symbol, "hidden")
        calls.append(
            _CALL.format(
                condition=f"{tokens} <= {variant.max_tokens}" if variant.max_tokens else "true",
                symbol=symbol,
                counts=f"{len(program.sizes)}, {len(program.scalars)}",
                sizes=_listed(map(sizes.formula, program.sizes)),
                scalars=_listed(map(_literal, program.scalars)),
                data=", ".join(f"data[{index}]" for index in range(len(views))),
            )
        )

    def tensor(name: str, value: SSAValue, sources: Sequence[int] = ()) -> str:
        shape, dtype = type_of(value).data
        type_ = f"{int(ONNX_DTYPES[dtype])}, {element_bytes(dtype)}"
        return f'{{"{name}", {type_}, {sizes.entries(shape)}, {_listed(sources)}}}'

    computed = [*map(sizes.formula, sizes.sums)] + [
        f"larger_size(data[{[*views].index(operand)}], {sizes.formula(Polynomial.of(least))})"
        for operand, least in sizes.read.values()
    ]
    row = _ROW.format(
        name=json.dumps(op_type),
        spec=json.dumps(text),
        count=len(sizes.names),
        summed=len(computed),
        sums="".join(f" sizes[{n}] = {s};" for n, s in enumerate(computed, len(sizes.names))),
        operands=_listed(itertools.starmap(tensor, op.named_operands.items())),
        results=_listed(map(tensor, op.named_results, op.results, _sources(op))),
        calls="".join(calls),
    )
    return Entry(kernels, len(views), row)


def views_of(op: FusedOp[Any]) -> Views:
    """onnxruntime's tensors are contiguous. A weight has a row for each step of its first axis."""
    roles = op.operand_roles(op.attrs)

    def view(name: str, value: SSAValue) -> Matrix | Strided:
        shape, dtype = [*map(Polynomial.of, type_of(value).shape)], type_of(value).dtype
        if op.strided:
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            return Strided(dtype, tuple(shape), strides)
        if roles.get(name) == "weight" and len(shape) > 2:
            shape = [shape[0], math.prod(shape[1:])]
        return Matrix.contiguous(dtype, shape or [1])

    return {name: view(name, v) for name, v in (op.named_operands | op.named_results).items()}


def _sources(op: FusedOp[Any]) -> Iterator[list[int]]:
    """For each result, the operands that it is computed from."""
    with op.expanded() as (steps, results):
        for result in results:
            needed = {result}
            for step in reversed(steps):
                if needed.intersection(step.results):
                    needed.update(step.operands)
            yield [index for index, operand in enumerate(op.operands) if operand in needed]


def _literal(scalar: float) -> str:
    return float(scalar).hex().replace("inf", "__builtin_inf()")


def _listed(items: Any) -> str:
    return f"{{{', '.join(map(str, items))}}}"


_ROW = """\
    {{{name},
     {spec},
     {count}, {operands}, {results},
     {summed}, [](int64_t* sizes, void* const* data) {{{sums} }},
     [](const int64_t* sizes, void* const* data) -> int {{{calls}
     }}}},
"""
_CALL = """
       if ({condition}) {{
         const Launch<{counts}> launch{{parallel_for, {sizes}, {scalars}}};
         return {symbol}(&launch, {data});
       }}"""
