"""Compares the outputs of two ONNX files, and says where a difference comes from."""

from __future__ import annotations

import contextlib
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
    compare,
    is_float,
    type_text,
)
from opgraft.equivalence.errors import WrongSite
from opgraft.equivalence.experts import Choices
from opgraft.equivalence.verdict import Verdict
from opgraft.hosts.onnx import functions, loading
from opgraft.hosts.onnx.nodes import all_graphs, kind_of
from opgraft.hosts.onnx.saving import Progress
from opgraft.runtime.onnx.library import library_for
from opgraft.runtime.onnx.verify import sessions
from opgraft.runtime.onnx.verify.divergence import first_divergence
from opgraft.runtime.onnx.verify.feeds import Given, feeds_for
from opgraft.runtime.onnx.verify.folding import may_hold_folded_roundings
from opgraft.runtime.onnx.verify.interpreter import Held, Interpreter, RunFailed
from opgraft.runtime.onnx.verify.single_nodes import SingleNodes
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
    ) -> None:
        """`is_rewrite`: whether it is known that opgraft made the other file from the original.

        A bad file or input raises `ValueError` or `OSError`.
        """
        progress("reading the models")
        self.paths, self.progress, self.is_rewrite = (original, other), progress, is_rewrite
        first, second = (loading.load(path, any_opset=True).model for path in self.paths)
        _inline_like(first, second)
        self.notes: list[str] = []
        self.wrong_site: WrongSite | None = None
        feeds, self.inputs = feeds_for(first, inputs, dims, seed)
        names = self._paired("inputs", _fed(second, feeds), _fed(first, feeds))
        if unknown := [name for name in _fed(second, {}) if name not in names]:
            raise ValueError(f"{other} has an input {unknown[0]!r}, which {original} has not")
        outputs = ([str(value.name) for value in model.graph.outputs] for model in (first, second))
        self.outputs = self._paired("outputs", *outputs)
        # Any grafted nodes of the original run as their bodies.
        self.original = Interpreter(first, feeds, SingleNodes(None))
        feeds = {name: feeds[twin].copy() for name, twin in names.items()}
        self.other = Interpreter(second, feeds, SingleNodes(library_for(other, progress)))
        self._sizes: set[str] = set()
        self._has_16_bits = False

    def verdict(self) -> Verdict:
        self.progress("running the original")
        try:
            theirs = self.original.but(on_value=self._note).outputs()
            self.progress("running the original in float64")
            exact = self.original.but(in_float64=True).outputs()
        except RunFailed as error:
            raise ValueError(self._refusal(error)) from None

        self.progress("running the other model")
        try:
            outputs = self._compared_outputs(theirs, exact)
        except RunFailed as error:
            fault = f"{self.paths[1]} does not run: {error}"
            outputs = [Comparison(name, "", fault) for name in self.outputs]
            return Verdict(self.inputs, outputs, notes=self.notes)
        faulty = {output.name for output in outputs if output.fault}
        wrong = {twin: name for name, twin in self.outputs.items() if name in faulty}

        self.progress("checking each grafted node")
        sites = SiteChecks(self.original, self.other, self.is_rewrite)
        with contextlib.suppress(*() if self.is_rewrite else (RunFailed,)):
            sites.run(self._sizes)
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

    def _divergence(self, wrong: Mapping[str, str]) -> str | None:
        try:
            found = first_divergence(self.original, self.other, wrong, OUTPUTS)
            if not found and self._meaning_counts():
                first, second = (m.but(in_float64=True) for m in (self.original, self.other))
                found = first_divergence(
                    first, second, wrong, OUTPUTS._replace(floor=OUTPUTS.formula)
                )
        except RunFailed as error:
            return f"The inner values cannot be followed: {error}"
        return found or (
            "No inner value differs when the nodes run one at a time, so the cause may lie in "
            "onnxruntime's own optimisation of the second model."
        )

    def _meaning_counts(self) -> bool:
        """In 16 bits, rounding hides another formula from all but a float64 run of both."""
        models = self.original.model, self.other.model
        return self._has_16_bits and not may_hold_folded_roundings(*models)

    def _compared_outputs(self, theirs: list[Any], exact: list[Any]) -> list[Comparison]:
        meaning, other = None, self.other.model
        if self._meaning_counts():
            with contextlib.suppress(RunFailed):
                meaning = self.other.but(in_float64=True).outputs()
        runs = [self._compared(ours, theirs, exact, meaning) for ours in self._runs_of_other()]
        outputs = [_worst(group) for group in zip(*runs, strict=True)]
        has_choices = any(kind_of(n) == "TopK" for g in all_graphs(other) for n in g)
        if has_choices and any(output.fault for output in outputs):
            pinned = self._with_the_same_choices()
            if not any(output.fault for output in pinned):
                self.notes.append("Rounding decided a near tie in a TopK, so both took one side.")
                return pinned
        return outputs

    def _runs_of_other(self) -> Iterator[list[Any]]:
        """As users run it: optimised by onnxruntime, and with and without our library."""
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

    def _with_the_same_choices(self) -> list[Comparison]:
        choices, seen = Choices(), (dict[int, Array](), dict[int, Array]())

        def record(scores: Array, indices: Array) -> Array:
            choices.calls.append((scores, indices))
            return indices

        ours = self.other.but(top_k=record).outputs()
        theirs, exact = (
            self.original.but(in_float64=wide, top_k=partial(choices.followed, seen=s)).outputs()
            for wide, s in zip((False, True), seen, strict=True)
        )
        return self._compared(ours, theirs, exact, None) + choices.wrong_scores(*seen)

    def _compared(
        self, ours: list[Any], theirs: list[Any], exact: list[Any], meaning: list[Any] | None
    ) -> list[Comparison]:
        first, second = self.original.model.graph, self.other.model.graph
        places = {value.name: index for index, value in enumerate(second.outputs)}
        comparisons = []
        for value, own, truth in zip(first.outputs, theirs, exact, strict=True):
            name, own, truth = str(value.name), _as_array(own), _as_array(truth)
            if name not in self.outputs:
                comparisons.append(Comparison(name, type_text(own), "the other model lacks it"))
                continue
            place = places[self.outputs[name]]
            meant = _as_array(meaning[place]) if meaning else None
            comparisons.append(compare(name, _as_array(ours[place]), own, truth, OUTPUTS, meant))
        return comparisons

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

    def _refusal(self, error: RunFailed) -> str:
        inputs = "; ".join(f"{name} {text}" for name, text in self.inputs.items())
        return (
            f"{self.paths[0]} does not run: {error}. Its inputs were: {inputs}. "
            "Give other sizes or inputs (--dim, --inputs)"
        )


def _inline_like(original: ir.Model, other: ir.Model) -> None:
    """A rewrite inlines the functions that hold a graft. This gives their values the same names."""
    if original.functions:
        called, pending = set(), list(other.graph.all_nodes())
        while pending:
            id_ = pending.pop().op_identifier()
            if id_ in other.functions and id_ not in called:
                called.add(id_)
                pending += other.functions[id_].graph.all_nodes()
        functions.inline(original, functions.inlinable(original) - called)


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


def _worst(comparisons: Sequence[Comparison]) -> Comparison:
    return max(comparisons, key=lambda c: (c.fault is not None, c.error))


def _as_array(output: Any) -> Array:
    """A sequence's elements in a row. Of a map, its values."""
    if isinstance(output, dict):
        return np.array(list(output.values()), np.float32)
    if isinstance(output, list):
        return np.concatenate([_as_array(part).ravel() for part in output] or [np.zeros(0)])
    return np.asarray(output)
