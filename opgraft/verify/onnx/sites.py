"""Checks each grafted node on the inputs that it received, against the nodes that it replaced."""

from __future__ import annotations

import shlex
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.hosts.onnx.nodes import attribute, kind_of, locate
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN, Signature
from opgraft.verify.compare import Tolerance, distance, is_float, site_fault, site_tolerance
from opgraft.verify.onnx.feeds import as_npz
from opgraft.verify.onnx.interpreter import RunFailed, Values
from opgraft.verify.onnx.site_pairs import STANDARD, SitePair
from opgraft.verify.verdict import Reproducer, WrongSite

_SUBTLE = 0.05


class SiteChecks:
    def __init__(self) -> None:
        self.checked: set[ir.Node] = set()
        self._idle: dict[ir.Node, str] = {}
        self.wrong: WrongSite | None = None
        self.is_subtle = False
        """Whether the wrong site is nearly right, which rules out a mere clash of names."""

    def visit(self, site: SitePair, values: Values) -> None:
        if not self.wrong:
            self._check(site, [values[value].array for value in site.rewritten.inputs])

    @property
    def idle(self) -> list[str]:
        """A cause for each site that has run, and could not have shown a fault."""
        return [cause for node, cause in self._idle.items() if node not in self.checked]

    def _check(self, site: SitePair, inputs: list[Any]) -> None:
        pattern, tolerance = _pattern_and_tolerance(site, inputs)
        results = site.original.results

        def fail(result: ir.Value, fault: str) -> None:
            place = locate(result.producer(), str(result.name))
            modules = (locate(node, "").module for node in site.original.nodes if _is_costly(node))
            others = [
                module for module in dict.fromkeys(modules) if module not in ("", place.module)
            ]
            reproduce = partial(_reproducer, site, inputs)
            self.wrong = WrongSite(f"{pattern} at {place}", others, fault, reproduce)

        copies = [np.copy(array) for array in inputs]
        try:
            references = site.references(inputs)
            ours = site.rewritten.run(copies)
        except RunFailed as error:
            return fail(results[0], str(error))
        if any(a.tobytes() != b.tobytes() for a, b in zip(inputs, copies, strict=True)):
            self.is_subtle = True
            return fail(results[0], "it wrote to one of its operands")
        for result, mine, (theirs, truth, meant) in zip(results, ours, references, strict=True):
            fault = site_fault(pattern, mine, theirs, truth, meant, tolerance)
            if fault:
                self.is_subtle = distance(mine, theirs) < _SUBTLE
                return fail(result, fault)
        if all(np.isfinite(truth).any() for _, truth, _ in references):
            self.checked.add(site.node)
        else:
            place = locate(results[0].producer(), str(results[0].name))
            self._idle[site.node] = f"The {pattern} at {place} never gave a finite element."
        return None


def _is_costly(node: ir.Node) -> bool:
    """Whether it stands for a layer of its own."""
    return any(word in node.op_type for word in ("MatMul", "Gemm", "Conv", "Reduce", "Norm"))


def _pattern_and_tolerance(site: SitePair, inputs: list[Any]) -> tuple[str, Tolerance]:
    if site.node.domain != DOMAIN:
        return STANDARD[kind_of(site.node)], site_tolerance(1, on_matrix_units=False)
    signature = Signature.parse(attribute(site.node, ATTRIBUTE))
    terms = signature.op().terms
    if not isinstance(terms, int):
        terms = max(max(array.shape, default=1) for array in inputs if is_float(array))
    kernels = site.rewritten.interpreter.nodes.kernels
    splits = bool(kernels and kernels.splits_weight(site.node))
    return signature.pattern, site_tolerance(terms, on_matrix_units=splits)


def _reproducer(site: SitePair, inputs: list[Any], folder: Path) -> Reproducer:
    names = (str(value.name) for value in site.rewritten.inputs)
    paths = [folder / name for name in ("original.onnx", "rewritten.onnx", "inputs.npz")]
    feeds = dict(zip(names, inputs, strict=True))
    models = (part.as_model(feeds).SerializeToString() for part in (site.original, site.rewritten))
    command = shlex.join(["opgraft", "verify", *map(str, paths[:2]), "--inputs", str(paths[2])])
    return Reproducer(dict(zip(paths, [*models, as_npz(feeds)], strict=True)), command)
