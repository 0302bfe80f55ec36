"""Opens two ONNX files, lines up their inputs and outputs, and reaches a verdict on them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from opgraft.equivalence.compare import Array, Comparison, blind_spots, type_text
from opgraft.equivalence.errors import WrongSite
from opgraft.equivalence.verdict import Verdict
from opgraft.hosts.onnx import functions, loading
from opgraft.hosts.onnx.saving import Progress
from opgraft.options import Options
from opgraft.runtime.onnx.library import library_for
from opgraft.runtime.onnx.verify.feeds import GIVEN, Given, feeds_for
from opgraft.runtime.onnx.verify.interpreter import Interpreter, RunFailed
from opgraft.runtime.onnx.verify.other_inputs import changed_inputs, feeds_for_other
from opgraft.runtime.onnx.verify.single_nodes import Kernels, SingleNodes
from opgraft.runtime.onnx.verify.site_pairs import SitePairs, Visit
from opgraft.runtime.onnx.verify.sites import SiteChecks
from opgraft.runtime.onnx.verify.whole_runs import WholeRuns


class Pair:
    def __init__(
        self,
        original: Path,
        other: Path,
        inputs: Given,
        dims: Mapping[str, int],
        seed: int,
        progress: Progress = lambda step: None,
        is_rewrite: bool = False,
        options: Options | None = None,
        smallest: bool = False,
        kernels: Kernels | None = None,
    ) -> None:
        """`is_rewrite`: whether it is known that opgraft made the other file from the original.

        Our kernels are planned by `options`, unless `kernels` are given. `smallest` is for the
        inputs that are made up. A bad file or input raises `ValueError` or `OSError`.
        """
        progress("reading the models")
        self._paths, self._progress, self._is_rewrite = (original, other), progress, is_rewrite
        first, second = (loading.load(path, any_opset=True).model for path in self._paths)
        # A rewrite inlines the functions that hold a graft. This gives their values the same names.
        functions.inline(first, functions.inlinable(first) - functions.in_use(second))
        self._notes: list[str] = []
        self.wrong_site: WrongSite | None = None
        feeds, self._inputs = feeds_for(first, inputs, dims, seed, second, smallest)
        names = self._paired("inputs", _fed(second, feeds), _fed(first, feeds))
        if unknown := [name for name in _fed(second, {}) if name not in names]:
            raise ValueError(f"{other} has an input {unknown[0]!r}, which {original} has not")
        if not first.graph.outputs:
            raise ValueError(f"{original} has no output to compare")
        self._notes += changed_inputs(first, second, names)
        outputs = ([str(value.name) for value in model.graph.outputs] for model in (first, second))
        self._outputs = self._paired("outputs", *outputs)
        self._feeds = feeds
        other_feeds = feeds_for_other(second, {name: feeds[twin] for name, twin in names.items()})
        library = None if kernels else library_for(other, options or Options(), progress)
        models = (
            Interpreter(first, feeds, SingleNodes(None)),  # Its grafted nodes run as their bodies.
            Interpreter(second, other_feeds, SingleNodes(library, kernels)),
        )
        self._runs = WholeRuns(models, self._paths, self._outputs, is_rewrite, self._notes)
        self._sites = SitePairs(*models, is_rewrite)

    @property
    def made_up(self) -> dict[str, str]:
        """The type of each input that the user did not give."""
        names = (name for name, text in self._inputs.items() if not text.endswith(GIVEN))
        return {name: type_text(self._feeds[name]) for name in names}

    def verdict(self) -> Verdict:
        with self._refusing_failures():
            self._progress("running the original")
            theirs = self._runs.original()
            self._progress("running the original in float64")
            exact = self._runs.exact()

        self._progress("running the other model")
        try:
            outputs = self._runs.compared(theirs, exact)
        except RunFailed as error:
            fault = f"{self._paths[1]} does not run: {error}"
            outputs = [Comparison(name, "", fault) for name in self._outputs]
            return Verdict(self._inputs, outputs, notes=self._notes)
        if self.made_up and all(o.nothing_finite and not o.fault for o in outputs):
            raise ValueError(self._refusal("gives no finite element to compare"))
        faulty = {output.name for output in outputs if output.fault}
        wrong = {twin: name for name, twin in self._outputs.items() if name in faulty}

        self._progress("checking each grafted node")
        sites = SiteChecks()
        with contextlib.suppress(*() if self._is_rewrite else (RunFailed,)):
            self._sites.visit(self._runs.sizes, sites.visit)
        if sites.wrong and not (self._is_rewrite or sites.is_subtle or wrong):
            sites.checked = 0
            self._notes.append("The inner names of the two do not line up, so no site is checked.")
        else:
            self.wrong_site = sites.wrong

        divergence = None
        if wrong and not self.wrong_site:
            self._progress("finding the first value that differs")
            divergence = self._runs.divergence(wrong)
        site = str(self.wrong_site) if self.wrong_site else None
        notes = self._notes + blind_spots(outputs)
        return Verdict(self._inputs, outputs, sites.checked, site, divergence, notes)

    def visit_sites(self, visit: Visit) -> None:
        with self._refusing_failures():
            self._runs.original()
        self._sites.visit(self._runs.sizes, visit)

    def _paired(self, what: str, wanted: Sequence[str], offered: Sequence[str]) -> dict[str, str]:
        """By name, or by position if only the names differ."""
        if len(wanted) == len(offered) and set(wanted) != set(offered):
            self._notes.append(f"The {what} have other names, and are paired in order.")
            rest = iter(name for name in offered if name not in wanted)
            return {name: name if name in offered else next(rest) for name in wanted}
        return {name: name for name in wanted if name in offered}

    @contextlib.contextmanager
    def _refusing_failures(self) -> Iterator[None]:
        """An original that does not run is bad input, and no difference."""
        try:
            yield
        except RunFailed as error:
            raise ValueError(self._refusal(f"does not run: {error}")) from None

    def _refusal(self, what: str) -> str:
        inputs = "; ".join(f"{name} {text}" for name, text in self._inputs.items())
        return (
            f"{self._paths[0]} {what}. Its inputs were: {inputs}. "
            "If those are the cause, give others (--dim, --inputs)"
        )


def _fed(model: ir.Model, feeds: Mapping[str, Array]) -> list[str]:
    return [str(v.name) for v in model.graph.inputs if v.name in feeds or not v.is_initializer()]
