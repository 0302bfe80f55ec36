"""Sorts a weight's formula into codes, zero, scale and offset, and names its parts by their use."""

from __future__ import annotations

import math
from collections.abc import Mapping

from msgspec.structs import replace
from torch.fx import Node

from opgraft.hosts.fx.quantised.bits import Unread
from opgraft.hosts.fx.quantised.nodes import dtype_of
from opgraft.hosts.fx.quantised.plain_ops import Interpreter
from opgraft.hosts.fx.types import dtype_name
from opgraft.ir.quantisation import (
    Apply,
    HostKernel,
    Lookup,
    Number,
    Read,
    Scheme,
    Stack,
    Term,
    apply,
    elements_read,
    is_table,
    name_of,
    reads_of,
)
from opgraft.ir.types import KERNEL_DTYPES


def scheme_of(
    formula: Term,
    matrix: tuple[int, int],
    interpreter: Interpreter,
    host_kernel: HostKernel | None = None,
) -> tuple[Scheme, list[Node]]:
    """With its parts in order."""
    scheme = replace(_affine(formula, matrix), host_kernel=host_kernel)
    codes, dtype = scheme.stored_codes, dtype_of(interpreter.parts[scheme.stored_codes.part])
    if cause := interpreter.causes.get(codes.part):
        raise Unread(cause)
    if dtype_name(dtype) in KERNEL_DTYPES:
        raise Unread("it has a float for each element")
    names = _names(scheme)
    renamed = scheme.changed(lambda read: replace(read, part=names[read.part]))
    return replace(renamed, name=name_of(scheme.codes, dtype_name(dtype))), [
        interpreter.parts[part] for part in scheme.parts
    ]


def _has_codes(term: Term, matrix: tuple[int, int]) -> bool:
    """Whether it reads other bits for each element of the matrix."""

    def count(read: Read) -> float:
        elements = elements_read(replace(read, index_digit=(1, 0)))
        return elements * (len(set(read.shifts)) or 1) * (count(read.shift) if read.shift else 1)

    if isinstance(term, Apply):
        return any(_has_codes(argument, matrix) for argument in term.arguments)
    return isinstance(term, Stack) or any(count(r) >= math.prod(matrix) for r in reads_of(term))


def _affine(term: Term, matrix: tuple[int, int]) -> Scheme:
    if not _has_codes(term, matrix):
        raise Unread("it has no code for each element")
    if isinstance(term, Read | Lookup | Stack):
        return Scheme(matrix, "", term)
    assert isinstance(term, Apply)
    function, (inner, *rest) = term.function, term.arguments
    if function in ("bf16", "fp16"):
        return _affine(inner, matrix)
    if function == "exp2" or all(_has_codes(own, matrix) for own in term.arguments):
        raise Unread("it is not its codes, less a zero point, times a scale")
    if _has_codes(inner, matrix):
        scheme, other = _affine(inner, matrix), rest[0]
    elif function == "div":
        raise Unread("it divides by its codes")
    else:
        scheme, other = _affine(rest[0], matrix), inner
        if function == "sub":
            scheme, function = scheme.times(Number(-1)), "add"
    if function in ("mul", "div"):
        return scheme.times(other, divides=function == "div")
    if scheme.scale == Number(1):
        return replace(
            scheme, zero=apply("add" if function == "sub" else "sub", scheme.zero, other)
        )
    return replace(
        scheme, offset=apply("sub" if function == "sub" else "add", scheme.offset, other)
    )


def _names(scheme: Scheme) -> Mapping[str, str]:
    """None comes from the model, so equal layers have equal schemes."""
    uses = {scheme.stored_codes.part: "weight"}
    for use, term in scheme.terms.items():
        for read in reads_of(term):
            uses.setdefault(read.part, "table" if is_table(read) else use)
            for own, inner in ((read.index, "index"), (read.shift, "shifts")):
                uses.setdefault(own.part, inner) if own else None
    order = [*uses.values()]
    return {
        part: use + f"_{order[:at].count(use)}" * (use in order[:at])
        for at, (part, use) in enumerate(uses.items())
    }
