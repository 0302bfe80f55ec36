"""The option `verify`: a grafted call checks itself on the first operands that it is given.

It becomes `torch.ops.opgraft.checked`, which also takes what the nodes that it replaced would read.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.overrides import wrap_torch_function

from opgraft.declarations.kernel import kernel_for
from opgraft.hosts.fx.host import FxHost
from opgraft.ir.fused import FUSED_OPS, custom_ops
from opgraft.ir.host import Location
from opgraft.pipeline.options import Options
from opgraft.runtime import launch, specs, torch_ops
from opgraft.runtime.specs import Tensors, compact_copy
from opgraft.verify.compare import Tolerance, site_fault, site_tolerance
from opgraft.verify.torch import routing
from opgraft.verify.torch.float64 import EagerRun, Float64Run, array_of, same_bits
from opgraft.verify.torch.subgraphs import extract_pairs
from opgraft.verify.verdict import Reproducer, WrongSite

_numbers = itertools.count()


@dataclass(frozen=True)
class _Site:
    names: list[str]
    """The patterns that the call computes, each with its place."""
    original: GraphModule
    grafted: GraphModule
    results: list[tuple[int, str]]
    """For each tensor that those two return, the index of the call's result, and its site."""
    options: Options


_unchecked: dict[int, _Site] = {}


def install(before: Mapping[str, Node], host: FxHost, options: Options) -> None:
    """`before` is a snapshot of the host's graph as it was imported."""
    parts = list(extract_pairs(before, host.graph, host.grafts))
    for graft, part in zip(host.grafts, parts, strict=True):
        remarks = graft.op.site_remarks()
        names = [f"{r.pattern} at {host.locate(r.at) if r.at else Location()}" for r in remarks]
        # Sites of the op's own pattern come in the order of its results.
        pattern, outs = graft.op.site_pattern(), [*graft.op.named_results]
        own = [name for name, r in zip(names, remarks, strict=True) if r.pattern == pattern]
        sites = [
            names[0] if o == "normed" else own[min(i, len(own) - 1)] for i, o in enumerate(outs)
        ]
        results = [(index, sites[index]) for index in part.indices]
        number = next(_numbers)
        _unchecked[number] = _Site(names, part.original, part.grafted, results, options)
        graft.call.target = torch.ops.opgraft.checked.default
        graft.call.args = (*graft.call.args, graft.op.pattern(), part.tensors, part.sizes, number)


@contextlib.contextmanager
def watching() -> Iterator[list[str]]:
    """At its end, the list names each site from within it that was never checked on a number."""
    first, causes = next(_numbers), list[str]()
    yield causes
    causes += [
        f"The {site.names[0]} is not checked: it never ran, or gave no finite element."
        for number, site in _unchecked.items()
        if number > first
    ]


@wrap_torch_function(lambda operands, *_: operands)  # So that a `Recorder` sees it as one call.
def run(
    operands: Tensors, spec: str, pattern: str, tensors: Tensors, sizes: Sequence[int], number: int
) -> Tensors:
    if not (site := _unchecked.get(number)):
        return launch.run(pattern, operands, spec)
    inputs = [*tensors, *sizes]
    with torch.no_grad(), torch.autocast(operands[0].device.type, enabled=False):
        # These go first, in case the kernel writes where it should not.
        original = EagerRun(site.original).arrays(inputs)
        exact, ours_fp64 = (
            Float64Run(part).arrays(inputs) for part in (site.original, site.grafted)
        )
        copies = [operand.clone() for operand in operands]
        results = launch.run(pattern, operands, spec)
        untouched = all(map(same_bits, operands, copies))
        if pattern == "routing" and untouched:
            taken = routing.taken_by(operands, spec, results[0])
            original, exact = routing.on_our_side(site.original, inputs, taken)
            ours_fp64 = [None] * len(exact)  # In float64 it would make choices of its own.

    tolerance = _tolerance(pattern, spec, operands)
    for (index, name), theirs, truth, wide in zip(
        site.results, original, exact, ours_fp64, strict=True
    ):
        ours = array_of(results[index])
        ours = ours.reshape(theirs.shape) if ours.size == theirs.size else ours
        if (pattern, index) == ("routing", 0):
            fault = routing.wrong_experts(ours, theirs)
        else:
            fault = site_fault(pattern, ours, theirs, truth, wide, tolerance)
        if fault := fault if untouched else "it wrote to one of its operands":
            for operand, copy in zip(operands, copies, strict=True):
                if not same_bits(operand, copy):
                    operand.data.copy_(copy)
            kept = [*map(compact_copy, tensors), *sizes]
            case = partial(reproducer, site.original, kept, site.options)
            raise WrongSite(name, [other for other in site.names if other != name], fault, case)
    if any(np.isfinite(truth).any() for truth in exact):
        _unchecked.pop(number, None)  # An empty call proves nothing about the next.
    return results


def _tolerance(pattern: str, spec: str, operands: Tensors) -> Tolerance:
    kind = FUSED_OPS[pattern]
    attrs, decoded = specs.decode(kind, spec)
    op = specs.checked_op(kind, attrs, specs.layouts_of(operands))
    variant = decoded.schedule.variant_for(math.prod(map(int, op.token_dims)))
    kernel = kernel_for(decoded.schedule.kernels, pattern, variant)
    return site_tolerance(int(op.terms), on_matrix_units=kernel.splits_weight)


torch_ops.define(
    "checked(Tensor[] operands, str spec, str pattern, Tensor[] tensors, SymInt[] sizes, "
    "int number) -> Tensor[]",
    run,
    lambda operands, spec, pattern, *_: launch.fake(pattern, operands, spec),
)


_SCRIPT = '''\
"""The nodes that one grafted call replaced, on the inputs that it received."""

from math import inf, nan
from pathlib import Path

import torch
from torch import device

{imports}


{code}

inputs = torch.load(Path(__file__).with_name("inputs.pt"))
print(opgraft.testing.assert_equivalent(forward, None, *inputs, **{options!r}))
'''


def reproducer(
    original: GraphModule, inputs: Sequence[Any], options: Options, folder: Path
) -> Reproducer:
    torch.save(list(inputs), tensors := io.BytesIO())
    files = {folder / "inputs.pt": tensors.getvalue()}
    chosen = {
        "target": str(options.target),
        "disable": options.disable,
        "approximate": options.approximate,
    }
    if options.tuning.entries:
        files[folder / "tuning.json"] = options.tuning.to_json().encode()
        chosen["tuning"] = str(folder.absolute() / "tuning.json")
    if options.max_compute_units:
        chosen["max_compute_units"] = options.max_compute_units
    script = folder / "reproduce.py"
    # The module of a user's planner most likely registers the pattern.
    modules = {"opgraft", *(kind.definition.planner.__module__ for kind in custom_ops())}
    if "ops.transformers." in original.code:
        modules.add("transformers.integrations.moe")
    imports = "\n".join(f"import {name}" for name in sorted(modules - {"__main__"}))
    code = original.code.strip() + "\n"
    files[script] = _SCRIPT.format(imports=imports, code=code, options=chosen).encode()
    return Reproducer(files, shlex.join(["python", str(script)]))
