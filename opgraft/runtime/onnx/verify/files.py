"""Compares the outputs of two ONNX files, and says where a difference comes from."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.equivalence.compare import (
    OUTPUTS,
    Array,
    Comparison,
    blind_spots,
    is_float,
)
from opgraft.equivalence.errors import WrongSite
from opgraft.equivalence.experts import Choices
from opgraft.equivalence.verdict import Verdict
from opgraft.hosts.onnx import functions, loading
from opgraft.hosts.onnx.nodes import all_graphs, kind_of
from opgraft.hosts.onnx.saving import Progress
from opgraft.options import Options
from opgraft.runtime.onnx.library import library_for
from opgraft.runtime.onnx.verify import sessions
from opgraft.runtime.onnx.verify.divergence import first_divergence
from opgraft.runtime.onnx.verify.feeds import GIVEN, Given, feeds_for
from opgraft.runtime.onnx.verify.folding import may_hold_folded_roundings
from opgraft.runtime.onnx.verify.interpreter import Held, Interpreter, RunFailed
from opgraft.runtime.onnx.verify.other_inputs import changed_inputs, feeds_for_other
from opgraft.runtime.onnx.verify.outputs import Outputs, compare_outputs
from opgraft.runtime.onnx.verify.single_nodes import Kernels, SingleNodes
from opgraft.runtime.onnx.verify.site_pairs import SitePairs, Visit
from opgraft.runtime.onnx.verify.sites import SiteChecks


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
        self.paths, self.progress, self.is_rewrite = (original, other), progress, is_rewrite
        first, second = (loading.load(path, any_opset=True).model for path in self.paths)
        # A rewrite inlines the functions that hold a graft. This gives their values the same names.
        functions.inline(first, functions.inlinable(first) - functions.in_use(second))
        self.notes: list[str] = []
        self.wrong_site: WrongSite | None = None
        feeds, self.inputs = feeds_for(first, inputs, dims, seed, second, smallest)
        names = self._paired("inputs", _fed(second, feeds), _fed(first, feeds))
        if unknown := [name for name in _fed(second, {}) if name not in names]:
            raise ValueError(f"{other} has an input {unknown[0]!r}, which {original} has not")
        if not first.graph.outputs:
            raise ValueError(f"{original} has no output to compare")
        self.notes += changed_inputs(first, second, names)
        outputs = ([str(value.name) for value in model.graph.outputs] for model in (first, second))
        self.outputs = self._paired("outputs", *outputs)
        # Any grafted nodes of the original run as their bodies.
        self.original = Interpreter(first, feeds, SingleNodes(None))
        feeds = feeds_for_other(second, {name: feeds[twin] for name, twin in names.items()})
        library = None if kernels else library_for(other, options or Options(), progress)
        self.other = Interpreter(second, feeds, SingleNodes(library, kernels))
        self._sizes: set[str] = set()
        self._has_16_bits = False

    def verdict(self) -> Verdict:
        self.progress("running the original")
        try:
            theirs = self._of_original(on_value=self._note)
            self.progress("running the original in float64")
            exact = self._of_original(in_float64=True)
        except RunFailed as error:
            raise ValueError(self._refusal(f"does not run: {error}")) from None

        self.progress("running the other model")
        try:
            outputs = self._compared_outputs(theirs, exact)
        except RunFailed as error:
            fault = f"{self.paths[1]} does not run: {error}"
            outputs = [Comparison(name, "", fault) for name in self.outputs]
            return Verdict(self.inputs, outputs, notes=self.notes)
        is_made_up = any(not text.endswith(GIVEN) for text in self.inputs.values())
        if is_made_up and all(o.nothing_finite and not o.fault for o in outputs):
            raise ValueError(self._refusal("gives no finite element to compare"))
        faulty = {output.name for output in outputs if output.fault}
        wrong = {twin: name for name, twin in self.outputs.items() if name in faulty}

        self.progress("checking each grafted node")
        sites = SiteChecks()
        with contextlib.suppress(*() if self.is_rewrite else (RunFailed,)):
            SitePairs(self.original, self.other, self.is_rewrite).visit(self._sizes, sites.visit)
        if sites.wrong and not (self.is_rewrite or sites.is_subtle or wrong):
            sites.checked = 0
            self.notes.append("The inner names of the two do not line up, so no site is checked.")
        else:
            self.wrong_site = sites.wrong

        divergence = None
        if wrong and not self.wrong_site:
            self.progress("finding the first value that differs")
            divergence = self._divergence(wrong)
        site = str(self.wrong_site) if self.wrong_site else None
        notes = self.notes + blind_spots(outputs)
        return Verdict(self.inputs, outputs, sites.checked, site, divergence, notes)

    def visit_sites(self, visit: Visit) -> None:
        try:
            self._of_original(on_value=self._note)
        except RunFailed as error:
            raise ValueError(self._refusal(f"does not run: {error}")) from None
        SitePairs(self.original, self.other, self.is_rewrite).visit(self._sizes, visit)

    def _divergence(self, wrong: Mapping[str, str]) -> str | None:
        try:
            found = first_divergence(self.original, self.other, wrong, OUTPUTS)
            if not found and self._meaning_counts:
                first, second = (m.but(in_float64=True) for m in (self.original, self.other))
                loose = OUTPUTS._replace(floor=OUTPUTS.formula, fp64_floor=OUTPUTS.formula)
                found = first_divergence(first, second, wrong, loose)
        except RunFailed as error:
            return f"The inner values cannot be followed: {error}"
        return found or (
            "No inner value differs when the nodes run one at a time, so the cause may lie in "
            "onnxruntime's own optimisation of the second model."
        )

    @functools.cached_property
    def _meaning_counts(self) -> bool:
        """In 16 bits, rounding hides another formula from all but a float64 run of both."""
        if not self._has_16_bits or self.is_rewrite:
            return False
        if may_hold_folded_roundings(self.original.model, self.other.model):
            self.notes.append(
                "The second model has new 16-bit constants, so a change of formula that is smaller "
                "than rounding, such as another epsilon, does not show in its outputs."
            )
            return False
        return True

    def _of_original(self, **settings: Any) -> Outputs:
        names = (str(value.name) for value in self.original.model.graph.outputs)
        return dict(zip(names, self.original.but(**settings).outputs(), strict=True))

    def _named(self, others: list[Any]) -> Outputs:
        """Of the other model's outputs, those that the original has."""
        names = (value.name for value in self.other.model.graph.outputs)
        named = dict(zip(names, others, strict=True))
        return {name: named[twin] for name, twin in self.outputs.items()}

    def _meaning(self, **settings: Any) -> Outputs:
        if not self._meaning_counts:
            return {}
        outputs = self._by_nodes("in float64", in_float64=True, **settings)
        return self._named(outputs) if outputs else {}

    def _by_nodes(self, how: str, **settings: Any) -> list[Any] | None:
        """A further run of the other model, which it need not allow."""
        try:
            return self.other.but(**settings).outputs()
        except RunFailed as error:
            if (note := f"The second model is not checked {how}: {error}") not in self.notes:
                self.notes.append(note)
            return None

    def _compared_outputs(self, theirs: Outputs, exact: Outputs) -> list[Comparison]:
        meaning = self._meaning()
        runs = (self._named(run) for run in self._runs_of_other())
        groups = zip(*(compare_outputs(ours, theirs, exact, meaning) for ours in runs), strict=True)
        outputs = [max(group, key=lambda c: (bool(c.fault), c.error)) for group in groups]
        has_choices = any(kind_of(n) == "TopK" for g in all_graphs(self.other.model) for n in g)
        if has_choices and (blind_spots(outputs) or any(output.fault for output in outputs)):
            return self._with_the_same_choices() or outputs
        return outputs

    def _runs_of_other(self) -> Iterator[list[Any]]:
        """As users run it: optimised by onnxruntime, and with and without our library."""
        if self.other.nodes.kernels:
            yield self.other.outputs()
            return
        for library in dict.fromkeys((self.other.nodes.library, None)):
            try:
                session = sessions.open_session(self.paths[1], library)
            except sessions.ERRORS as error:
                # Somebody else may well have written bf16 for another provider.
                is_excused = _holds_bf16(self.other.model) and not self.is_rewrite
                if not is_excused and _loads(self.paths[0]):
                    raise RunFailed(f"onnxruntime refuses it: {error}") from None
                self.notes.append(
                    "onnxruntime cannot load it whole on a CPU, so each node ran on its own."
                )
                yield self.other.outputs()
                return
            try:
                yield sessions.run(session, self.other.feeds)
            except sessions.ERRORS as error:
                raise RunFailed(str(error)) from None
            del session
        # On a CPU onnxruntime computes fp16 in fp32, which hides a cast that a GPU would miss.
        if self._has_16_bits and not self.is_rewrite:
            yield from filter(None, [self._by_nodes("with each result rounded")])

    def _with_the_same_choices(self) -> list[Comparison] | None:
        """None unless some run has decided a near tie otherwise."""
        choices, seen = Choices(), [dict[int, Array]() for _ in range(3)]

        def record(scores: Array, indices: Array, *_: object) -> Array:
            choices.calls.append((scores, indices))
            return indices

        ours = self._named(self.other.but(top_k=record).outputs())
        own, wide, meant = (partial(choices.followed, scores) for scores in seen)
        theirs, exact = self._of_original(top_k=own), self._of_original(top_k=wide, in_float64=True)
        if not choices.has_swapped:
            return None
        self.notes.append("Rounding decided a near tie in a TopK, so both took one side.")
        outputs = compare_outputs(ours, theirs, exact, self._meaning(top_k=meant))
        return outputs + choices.wrong_scores(*seen[:2])

    def _paired(self, what: str, wanted: Sequence[str], offered: Sequence[str]) -> dict[str, str]:
        """By name, or by position if only the names differ."""
        if len(wanted) == len(offered) and set(wanted) != set(offered):
            self.notes.append(f"The {what} have other names, and are paired in order.")
            rest = iter(name for name in offered if name not in wanted)
            return {name: name if name in offered else next(rest) for name in wanted}
        return {name: name for name in wanted if name in offered}

    def _note(self, value: ir.Value, held: Held) -> None:
        if isinstance(array := held.array, np.ndarray):
            self._has_16_bits |= is_float(array) and array.dtype.itemsize == 2
            if not is_float(array):
                self._sizes.add(str(value.name))

    def _refusal(self, what: str) -> str:
        inputs = "; ".join(f"{name} {text}" for name, text in self.inputs.items())
        return (
            f"{self.paths[0]} {what}. Its inputs were: {inputs}. "
            "If those are the cause, give others (--dim, --inputs)"
        )


def _fed(model: ir.Model, feeds: Mapping[str, Array]) -> list[str]:
    return [str(v.name) for v in model.graph.inputs if v.name in feeds or not v.is_initializer()]


def _loads(path: Path) -> bool:
    with contextlib.suppress(*sessions.ERRORS):
        return bool(sessions.open_session(path, None))
    return False


def _holds_bf16(model: ir.Model) -> bool:
    graphs, bf16 = list(all_graphs(model)), ir.DataType.BFLOAT16
    values = (v for graph in graphs for v in (*graph.inputs, *graph.initializers.values()))
    casts = (node for graph in graphs for node in graph if "to" in node.attributes)
    return any(v.dtype == bf16 for v in values) or any(
        node.attributes["to"].value == bf16 for node in casts
    )
