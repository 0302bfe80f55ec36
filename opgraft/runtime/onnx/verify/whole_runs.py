"""Runs two models from their inputs to their outputs, in each way that can show a difference."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.equivalence.compare import OUTPUTS, Array, Comparison, blind_spots, is_float
from opgraft.equivalence.experts import Choices
from opgraft.hosts.onnx.nodes import all_graphs, all_nodes, attribute, kind_of
from opgraft.runtime.onnx.verify import sessions
from opgraft.runtime.onnx.verify.divergence import first_divergence
from opgraft.runtime.onnx.verify.folding import may_hold_folded_roundings
from opgraft.runtime.onnx.verify.interpreter import Held, Interpreter, RunFailed
from opgraft.runtime.onnx.verify.outputs import Outputs, compare_outputs


class WholeRuns:
    """The original runs first, since the types of its values decide which other runs count."""

    def __init__(
        self,
        models: tuple[Interpreter, Interpreter],
        paths: tuple[Path, Path],
        twins: Mapping[str, str],
        is_rewrite: bool,
        notes: list[str],
    ) -> None:
        """`twins` maps the original's outputs to the other's. Runs add to `notes`."""
        self._original, self._other = models
        self._paths, self._twins, self._is_rewrite, self._notes = paths, twins, is_rewrite, notes
        self._has_16_bits = False
        self.sizes: set[str] = set()
        """The names of the original's values that are no floats."""

    def original(self) -> Outputs:
        return self._of_original(on_value=self._note_type)

    def exact(self) -> Outputs:
        return self._of_original(in_float64=True)

    def compared(self, theirs: Outputs, exact: Outputs) -> list[Comparison]:
        """For each output, the worst of the other model's runs."""
        meaning = self._meaning()
        runs = (self._named(run) for run in self._runs_of_other())
        groups = zip(*(compare_outputs(ours, theirs, exact, meaning) for ours in runs), strict=True)
        outputs = [max(group, key=lambda c: (bool(c.fault), c.error)) for group in groups]
        has_choices = any(kind_of(node) == "TopK" for node in all_nodes(self._other.model))
        if has_choices and (blind_spots(outputs) or any(output.fault for output in outputs)):
            return self._with_the_same_choices() or outputs
        return outputs

    def divergence(self, wrong: Mapping[str, str]) -> str | None:
        """`wrong` maps the wrong outputs of the other model to the original's."""
        try:
            found = first_divergence(self._original, self._other, wrong, OUTPUTS)
            if not found and self._meaning_counts:
                first, second = (m.but(in_float64=True) for m in (self._original, self._other))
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
        if not self._has_16_bits or self._is_rewrite:
            return False
        if may_hold_folded_roundings(self._original.model, self._other.model):
            self._notes.append(
                "The second model has new 16-bit constants, so a change of formula that is smaller "
                "than rounding, such as another epsilon, does not show in its outputs."
            )
            return False
        return True

    def _of_original(self, **settings: Any) -> Outputs:
        names = (str(value.name) for value in self._original.model.graph.outputs)
        return dict(zip(names, self._original.but(**settings).outputs(), strict=True))

    def _named(self, others: list[Any]) -> Outputs:
        """Of the other model's outputs, those that the original has."""
        names = (value.name for value in self._other.model.graph.outputs)
        named = dict(zip(names, others, strict=True))
        return {name: named[twin] for name, twin in self._twins.items()}

    def _meaning(self, **settings: Any) -> Outputs:
        if not self._meaning_counts:
            return {}
        outputs = self._by_nodes("in float64", in_float64=True, **settings)
        return self._named(outputs) if outputs else {}

    def _by_nodes(self, how: str, **settings: Any) -> list[Any] | None:
        """A further run of the other model, which it need not allow."""
        try:
            return self._other.but(**settings).outputs()
        except RunFailed as error:
            if (note := f"The second model is not checked {how}: {error}") not in self._notes:
                self._notes.append(note)
            return None

    def _runs_of_other(self) -> Iterator[list[Any]]:
        """As users run it: optimised by onnxruntime, and with and without our library."""
        if self._other.nodes.kernels:
            yield self._other.outputs()
            return
        for library in dict.fromkeys((self._other.nodes.library, None)):
            try:
                session = sessions.open_session(self._paths[1], library)
            except sessions.ERRORS as error:
                # Somebody else may well have written bf16 for another provider.
                is_excused = _holds_bf16(self._other.model) and not self._is_rewrite
                if not is_excused and _loads(self._paths[0]):
                    raise RunFailed(f"onnxruntime refuses it: {error}") from None
                self._notes.append(
                    "onnxruntime cannot load it whole on a CPU, so each node ran on its own."
                )
                yield self._other.outputs()
                return
            try:
                yield sessions.run(session, self._other.feeds)
            except sessions.ERRORS as error:
                raise RunFailed(str(error)) from None
            del session
        # On a CPU onnxruntime computes fp16 in fp32, which hides a cast that a GPU would miss.
        if self._has_16_bits and not self._is_rewrite:
            yield from filter(None, [self._by_nodes("with each result rounded")])

    def _with_the_same_choices(self) -> list[Comparison] | None:
        """None unless some run has decided a near tie otherwise."""
        choices, seen = Choices(), [dict[int, Array]() for _ in range(3)]

        def record(scores: Array, indices: Array, *_: object) -> Array:
            choices.calls.append((scores, indices))
            return indices

        ours = self._named(self._other.but(top_k=record).outputs())
        own, wide, meant = (partial(choices.followed, scores) for scores in seen)
        theirs, exact = self._of_original(top_k=own), self._of_original(top_k=wide, in_float64=True)
        if not choices.has_swapped:
            return None
        self._notes.append("Rounding decided a near tie in a TopK, so both took one side.")
        outputs = compare_outputs(ours, theirs, exact, self._meaning(top_k=meant))
        return outputs + choices.wrong_scores(*seen[:2])

    def _note_type(self, value: ir.Value, held: Held) -> None:
        if isinstance(array := held.array, np.ndarray):
            self._has_16_bits |= is_float(array) and array.dtype.itemsize == 2
            if not is_float(array):
                self.sizes.add(str(value.name))


def _loads(path: Path) -> bool:
    with contextlib.suppress(*sessions.ERRORS):
        return bool(sessions.open_session(path, None))
    return False


def _holds_bf16(model: ir.Model) -> bool:
    values = (v for g in all_graphs(model) for v in (*g.inputs, *g.initializers.values()))
    casts = (attribute(node, "to") for node in all_nodes(model))
    return ir.DataType.BFLOAT16 in (*(value.dtype for value in values), *casts)
