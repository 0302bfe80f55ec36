"""Runs two models on one set of inputs, in each way that can show a difference."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from opgraft.hosts.onnx.nodes import all_graphs, all_nodes, attribute, describe, kind_of
from opgraft.verify.choices import Choices, ForcedChoices, Taken
from opgraft.verify.compare import OUTPUTS, UNSTABLE, Array, Comparison, Tolerance, is_float
from opgraft.verify.onnx import sessions
from opgraft.verify.onnx.coverage import Coverage
from opgraft.verify.onnx.digests import may_hold_folded_roundings
from opgraft.verify.onnx.discontinuous import RANKINGS, UNFOLLOWED
from opgraft.verify.onnx.divergence import first_divergence
from opgraft.verify.onnx.interpreter import Interpreter, NodeRun, RunFailed
from opgraft.verify.onnx.outputs import Outputs, are_alike, compare_outputs


class _Run(NamedTuple):
    """One of the other model."""

    outputs: Outputs
    taken: Sequence[Taken] = ()
    ours_fp64: Outputs | None = None
    """The same run in float64."""


@dataclass
class _Side:
    """A model, and what its run a node at a time has shown."""

    path: Path
    interpreter: Interpreter

    def __post_init__(self) -> None:
        self.coverage, self.choices = Coverage(self.interpreter.model), Choices()
        self.sampled: dict[str, Array] = {}
        """The results of its random nodes, by name."""
        self.choosing: dict[ir.Node, None] = {}
        self.unfollowed: list[str] = []
        self.sizes: set[str] = set()
        """The names of its values that are no floats."""
        self.has_16_bits = False

    def observed(self, **settings: Any) -> Outputs:
        return self.by_nodes(choose=self.choices, on_node=self._note, **settings)

    def by_nodes(self, **settings: Any) -> Outputs:
        names = (str(value.name) for value in self.interpreter.model.graph.outputs)
        return dict(zip(names, self.interpreter.but(**settings).outputs(), strict=True))

    def whole(self, library: Path | None, exposed: Sequence[str] = ()) -> Outputs:
        """Optimised by onnxruntime. Raises `sessions.Refused` if it does not load."""
        try:
            return sessions.run_file(
                self.path, library, self.interpreter.feeds, self.sampled, exposed
            )
        except sessions.ERRORS as error:
            raise RunFailed(str(error)) from None

    def _note(self, visit: NodeRun) -> None:
        node, random_ops = visit.node, self.interpreter.random_ops
        self.coverage(visit)
        for value, array in zip(node.outputs, visit.results, strict=False):
            if isinstance(array, np.ndarray) and value.name:
                self.has_16_bits |= is_float(array) and array.dtype.itemsize == 2
                self.sizes.update(() if is_float(array) else [value.name])
                if random_ops and node in random_ops:
                    self.sampled[value.name] = array
        if visit.chooses:
            self.choosing[node] = None
        if kind_of(node) in UNFOLLOWED and visit.inputs[0].is_data:
            self.unfollowed += [describe(node)] * is_float(visit.inputs[0].array)


class WholeRuns:
    """The original runs first, since the types of its values decide which other runs count."""

    def __init__(
        self,
        models: tuple[Interpreter, Interpreter],
        paths: tuple[Path, Path],
        names: Mapping[str, str],
        is_rewrite: bool,
        tolerance: Tolerance = OUTPUTS,
    ) -> None:
        """`names` maps the original's outputs to the other's."""
        self.original, self.other = map(_Side, paths, models)
        self._output_names, self._is_rewrite, self._tolerance = names, is_rewrite, tolerance
        self.notes: list[str] = []
        self.set_apart: set[str] = set()
        """The outputs that differ once optimised, even if the same nodes compute them."""

    @functools.cached_property
    def theirs(self) -> Outputs:
        return self.original.observed()

    @functools.cached_property
    def exact(self) -> Outputs:
        """With the choices of `theirs`, so that only rounding sets the two apart."""
        self.theirs  # noqa: B018
        self._exact_choices = Choices(like=self.original.choices)
        return self.original.by_nodes(in_float64=True, choose=self._exact_choices)

    def compared(self) -> list[Comparison]:
        """For each output, the worst of the other model's runs."""
        worst: dict[str, Comparison] = {}
        for comparison in (one for run in self._judged_runs() for one in run):
            both = comparison, worst.get(comparison.name, comparison)
            worst[comparison.name] = max(
                both, key=lambda c: (bool(c.fault), bool(c.doubt), c.error)
            )
        outputs = list(worst.values())
        if _faulty(outputs) and not all(
            are_alike(self.original.by_nodes(), self.theirs, 0).values()
        ):
            return _doubted(outputs, "the original gives other results each time that it runs")
        return outputs

    @functools.cached_property
    def alike_in_float64(self) -> dict[str, bool]:
        """For each output, whether the two agree when neither rounds."""
        settings = {"in_float64": True, "exact_constants": True}
        try:
            ours = self._named(self.other.by_nodes(**settings))
        except RunFailed:
            ours = {}
        return are_alike(ours, self.original.by_nodes(**settings), OUTPUTS.formula)

    def divergence(self, wrong: Mapping[str, str]) -> str | None:
        """`wrong` maps the wrong outputs of the other model to the original's."""
        models = self.original.interpreter, self.other.interpreter
        try:
            found = first_divergence(*models, wrong, self._tolerance)
            if not found and self._needs_float64_run:
                first, second = (model.but(in_float64=True) for model in models)
                loose = self._tolerance._replace(floor=OUTPUTS.formula, fp64_floor=OUTPUTS.formula)
                found = first_divergence(first, second, wrong, loose)
        except RunFailed as error:
            return f"The inner values cannot be followed: {error}"
        return found or (
            "No inner value differs when the nodes run one at a time, so the cause may lie in "
            "onnxruntime's own optimisation of the second model."
        )

    def _judged_runs(self) -> Iterator[list[Comparison]]:
        """A node at a time, as the original ran. Then as users do, with and without our library."""
        if run := self._as_written():
            yield self._excused(run, *self._followed(run))
        nodes = self.other.interpreter.nodes
        for library in () if nodes.kernels else dict.fromkeys((nodes.library, None)):
            try:
                yield self._optimised(library, has_run_by_nodes=run is not None)
            except sessions.Refused as refusal:
                self._excuse_refusal(refusal)
                break
        else:
            if not nodes.kernels:
                return
        if not run or nodes.library or nodes.kernels:
            outputs = self._named(self.other.by_nodes(choose=(choices := Choices())))
            run = _Run(outputs, choices.taken)
            yield self._excused(run, *self._followed(run))

    def _as_written(self) -> _Run | None:
        """On a CPU onnxruntime computes fp16 in fp32, which hides a cast that a GPU would miss."""
        other, ours_fp64 = self.other, None
        try:
            outputs = self._named(other.observed(nodes=self.original.interpreter.nodes))
        except RunFailed as error:
            self.notes.append(f"The second model is not checked a node at a time: {error}")
            return None
        try:
            if self._needs_float64_run:
                ours_fp64 = self._named(
                    other.by_nodes(in_float64=True, choose=Choices(other.choices))
                )
        except RunFailed as error:
            self.notes.append(f"The second model is not checked in float64: {error}")
        return _Run(outputs, other.choices.taken, ours_fp64)

    def _optimised(self, library: Path | None, has_run_by_nodes: bool) -> list[Comparison]:
        run = _Run(self._named(self.other.whole(library)))
        outputs, unseen = self._followed(run)
        if _faulty(outputs) and self.other.choosing:
            run = self._with_its_choices(library)
            outputs, unseen = self._followed(run)
        if has_run_by_nodes:
            rechecked = (self._beside_theirs(c, run) if c.fault else c for c in outputs)
            outputs = [*filter(None, rechecked)]
        return self._excused(run, outputs, unseen)

    def _beside_theirs(self, faulty: Comparison, run: _Run) -> Comparison | None:
        """None if onnxruntime's fusions, which may round more than the nodes say, explain it."""
        name, theirs = faulty.name, self._theirs_optimised
        if name not in self.theirs:  # The scores of a choice, which the run by nodes has judged.
            return None if theirs else faulty
        if name not in theirs:
            return faulty
        first, second = ({name: outputs[name]} for outputs in (theirs, self.theirs))
        if _faulty(compare_outputs(run.outputs, first, self.exact, None, self._tolerance)):
            has_moved = _faulty(compare_outputs(first, second, self.exact, None, self._tolerance))
            if not (has_moved and self.original.choices.calls) and faulty.own_error <= UNSTABLE:
                return faulty
            self.set_apart.add(name)
            doubt = (
                "onnxruntime's optimiser sets the two apart, and the original magnifies roundings"
            )
            return replace(faulty, fault=None, doubt=doubt)
        self.notes.append(
            f"onnxruntime's optimiser changes {name!r} by more than rounding, in the original too."
        )
        return None

    @functools.cached_property
    def _theirs_optimised(self) -> Outputs:
        try:
            return self.original.whole(None)
        except (sessions.Refused, RunFailed):
            return {}

    def _with_its_choices(self, library: Path | None) -> _Run:
        """The same run, with the results of its choices as further outputs."""
        main = self.other.interpreter.model.graph
        names = [
            (
                str(node.outputs[kind_of(node) == "TopK"].name),
                str(node.inputs[0].name) if kind_of(node) in RANKINGS and node.inputs[0] else "",
            )
            for node in self.other.choosing
            if node.graph is main
        ]
        found = self.other.whole(library, [name for pair in names for name in pair if name])
        taken = [Taken(found[result], found.get(scores)) for result, scores in names if result]
        return _Run(self._named(found), taken)

    def _followed(self, run: _Run) -> tuple[list[Comparison], list[str]]:
        """With the original on its side of each near tie. Also gives those that were not seen."""
        outputs = compare_outputs(
            run.outputs, self.theirs, self.exact, run.ours_fp64, self._tolerance
        )
        own, original, wide = self.original.choices, self.original, self._exact_choices
        has_scores = any(taken.scores is not None for taken in run.taken)
        if not own.calls or not (has_scores or _faulty(outputs)):
            return outputs, []
        forced = ForcedChoices(own, wide, run.taken, run.outputs.values())
        theirs = original.by_nodes(choose=forced)
        if forced.swaps:
            exact = original.by_nodes(in_float64=True, choose=(wide := Choices(like=forced)))
            outputs = compare_outputs(run.outputs, theirs, exact, run.ours_fp64, self._tolerance)
            place = forced.swaps[0]
            self.notes.append(f"Rounding decided a near tie in {place}, so both took one side.")
            if forced.unstable and not self._is_rewrite:
                doubt = f"rounding alone could decide all of {forced.unstable[0]}"
                alike = self.alike_in_float64
                outputs = [c if alike.get(c.name) else replace(c, doubt=doubt) for c in outputs]
        wrong = forced.wrong_scores(wide, self._tolerance, only_order=True)
        return outputs + wrong, forced.unseen

    def _excused(self, run: _Run, outputs: list[Comparison], unseen: list[str]) -> list[Comparison]:
        """A near tie that could not be followed may explain a fault."""
        if not _faulty(outputs) or not (places := unseen or self.original.unfollowed):
            return outputs
        if not set(_faulty(outputs)) <= self.theirs.keys():
            return outputs  # Some scores are wrong, which no tie explains.
        # With its own choices, the float64 run shows how much a tie matters.
        free = self.original.by_nodes(in_float64=True)
        loose = compare_outputs(run.outputs, self.theirs, free, None, self._tolerance)
        if not _faulty(loose):
            return loose
        if all(self.alike_in_float64.get(name) for name in _faulty(loose)):
            return _doubted(loose, f"rounding may have decided a near tie in {places[0]}")
        return outputs

    def _excuse_refusal(self, refusal: sessions.Refused) -> None:
        # Somebody else may well have written bf16 for another provider.
        is_excused = _holds_bf16(self.other.interpreter.model) and not self._is_rewrite
        if sessions.refusal_of(self.other.path, optimised=True) is None:
            self.notes.append(f"Each node ran on its own, since {refusal}.")
        elif is_excused or sessions.refusal_of(self.original.path, optimised=True):
            self.notes.append(
                "onnxruntime cannot load it whole on a CPU, so each node ran on its own."
            )
        else:
            raise RunFailed(f"onnxruntime refuses it: {refusal}") from None

    @functools.cached_property
    def _needs_float64_run(self) -> bool:
        """In 16 bits, rounding hides another formula from all but a float64 run of both."""
        if not self.original.has_16_bits or self._is_rewrite:
            return False
        if may_hold_folded_roundings(self.original.interpreter.model, self.other.interpreter.model):
            self.notes.append(
                "The second model has new 16-bit constants, so a change of formula that is smaller "
                "than rounding does not show in its outputs."
            )
            return False
        return True

    def _named(self, others: Outputs) -> Outputs:
        """Of the other model's outputs, those that the original has, by its names."""
        return {name: others[other_name] for name, other_name in self._output_names.items()}


def _faulty(outputs: Sequence[Comparison]) -> list[str]:
    return [output.name for output in outputs if output.fault]


def _doubted(outputs: Sequence[Comparison], doubt: str) -> list[Comparison]:
    return [replace(c, fault=None, doubt=doubt) if c.fault else c for c in outputs]


def _holds_bf16(model: ir.Model) -> bool:
    values = (v for g in all_graphs(model) for v in (*g.inputs, *g.initializers.values()))
    casts = (attribute(node, "to") for node in all_nodes(model))
    return ir.DataType.BFLOAT16 in (*(value.dtype for value in values), *casts)
