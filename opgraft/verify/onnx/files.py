"""Opens two ONNX files, lines up their inputs and outputs, and reaches a verdict on them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from msgspec.structs import replace

from opgraft.hosts.onnx import functions, loading
from opgraft.hosts.onnx.attention import GROUP_QUERY
from opgraft.hosts.onnx.genai import model_in
from opgraft.hosts.onnx.nodes import attribute, kind_of
from opgraft.hosts.onnx.saving import Progress
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN, Signature
from opgraft.ir.fused.cached_attention import CachedAttention
from opgraft.ir.fused.linear import Layers
from opgraft.pipeline.options import Options
from opgraft.runtime.onnxruntime.library import library_for
from opgraft.verify.compare import (
    OUTPUTS,
    UNSTABLE,
    Array,
    Comparison,
    are_plain,
    blind_spot,
    type_text,
)
from opgraft.verify.onnx import digests
from opgraft.verify.onnx.coverage import Coverage, unreached_parts
from opgraft.verify.onnx.feeds import (
    GIVEN,
    Given,
    Variation,
    changed_inputs,
    feeds_for,
    feeds_for_other,
    sets_of,
    variations,
)
from opgraft.verify.onnx.input_shapes import caches_of
from opgraft.verify.onnx.interpreter import Interpreter, RunFailed
from opgraft.verify.onnx.outputs import Outputs, overflows
from opgraft.verify.onnx.random_ops import RandomOps
from opgraft.verify.onnx.references import on_integers
from opgraft.verify.onnx.sessions import Kernels, SingleNodes
from opgraft.verify.onnx.sites import SiteChecks, SitePairs, SiteVisitor
from opgraft.verify.onnx.whole_runs import WholeRuns
from opgraft.verify.verdict import Verdict, WrongSite

_SLACK = 16
"""For inputs of an unusual size, on which two right models can have very unequal errors."""


class Pair:
    def __init__(
        self,
        original: Path,
        other: Path,
        inputs: Given | Sequence[Given],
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
        synthetic inputs. A bad file or input raises `ValueError` or `OSError`.
        """
        progress("reading the models")
        original, other = model_in(original), model_in(other)
        self._paths, self._progress, self._is_rewrite = (original, other), progress, is_rewrite
        first, second = (loading.load(path, any_opset=True).model for path in self._paths)
        # A rewrite inlines the functions that hold a graft. This gives their values the same names.
        functions.inline(first, functions.inlinable(first) - functions.in_use(second))
        self._models, self._notes = (first, second), list[str]()
        self._feeds_for = functools.partial(
            feeds_for, first, dims=dims, seed=seed, like=second, smallest=smallest
        )
        self._given = sets_of(inputs)
        self._feeds, self._inputs = self._feeds_for(self._given[0])
        names = self._paired("inputs", _fed(second, self._feeds), _fed(first, self._feeds))
        if unknown := [name for name in _fed(second, {}) if name not in names]:
            raise ValueError(f"{other} has an input {unknown[0]!r}, which {original} has not")
        if not first.graph.outputs:
            raise ValueError(f"{original} has no output to compare")
        self._notes += changed_inputs(first, second, names)
        outputs = ([str(value.name) for value in model.graph.outputs] for model in (first, second))
        self._input_names, self._output_names = names, self._paired("outputs", *outputs)
        library = None if kernels else library_for(other, options or Options(), progress)
        # The original's grafted nodes run as their bodies.
        self._nodes = SingleNodes(None), SingleNodes(library, kernels)
        ours = [Signature.parse(attribute(n, ATTRIBUTE)).op() for n in _one_of_each(second)]
        layers = (layer for op in ours if isinstance(op, Layers) for layer in op.attrs.layers)
        # Such a rounding moves with the last bit before it, so outputs are held to its own error.
        self._products = on_integers(None) if any(layer.quantizes_x for layer in layers) else {}
        self._caches = caches_of(first)
        self._is_decoder = any(isinstance(op, CachedAttention) for op in ours)
        self._is_decoder |= any(kind_of(node) == GROUP_QUERY for node in first.graph)
        self._random_ops = RandomOps(self._models, seed)

        self._outputs: dict[str, Comparison] = {}
        self._coverage = Coverage(first), Coverage(second)
        self._sites: SiteChecks | None = SiteChecks()
        self._divergence: str | None = None
        self.wrong_site: WrongSite | None = None

    @property
    def synthetic(self) -> dict[str, str]:
        """The type of each input that the user did not give."""
        names = (name for name, text in self._inputs.items() if not text.endswith(GIVEN))
        return {name: type_text(self._feeds[name]) for name in names}

    @property
    def has_plain_inputs(self) -> bool:
        return are_plain(self._feeds.values())

    def verdict(self) -> Verdict:
        """The inputs are tried as they are, and synthetic ones in other forms too."""
        for given in self._given:
            if not self._differs:
                self._feeds, self._inputs = self._feeds_for(given)
                with self._refusing_failures():
                    runs = self._original_on(self._feeds)
                self._compare(runs, self._inputs)
        if self._is_decoder and self.synthetic and not self._differs:
            prompt = self._vary(Variation(axes="prompt"))
            caches = {past: prompt[new] for past, new in self._caches.items() if new in prompt}
            if not self._differs:
                self._vary(Variation(axes="step"), caches)
        for variation in variations(self._inputs, thorough=not self._is_rewrite):
            if not self._differs and (not variation.is_optional or self._blind_spots()):
                self._vary(variation)

        blind_spots = [] if self._differs else self._blind_spots()
        if unreached := self._coverage[0].worth_naming * (not self._differs and not blind_spots):
            more = f", and {len(unreached) - 3} more parts" * (len(unreached) > 3)
            self._notes.append(f"The inputs never reached {', '.join(unreached[:3])}{more}.")
        return Verdict(
            self._inputs,
            list(self._outputs.values()),
            len(self._sites.checked) if self._sites else 0,
            str(self.wrong_site) if self.wrong_site else None,
            self._divergence,
            list(dict.fromkeys(self._notes)),
            blind_spots=blind_spots,
        )

    def visit_sites(self, visit: SiteVisitor) -> None:
        runs = self._runs_on(self._feeds)
        with self._refusing_failures():
            runs.theirs  # noqa: B018
        self._visit(runs, visit)

    @property
    def _differs(self) -> bool:
        return bool(self.wrong_site) or any(output.fault for output in self._outputs.values())

    def _runs_on(self, feeds: Mapping[str, Array], slack: float = 1) -> WholeRuns:
        (first, second), names = self._models, self._input_names
        shared = {
            name: feeds[source]
            for name in _fed(second, feeds)
            if (source := names.get(name, name)) in feeds
        }
        copies = feeds_for_other(second, shared)
        shared_settings: dict[str, Any] = {
            "random_ops": self._random_ops,
            "integer_products": self._products,
        }
        models = (
            Interpreter(first, feeds, self._nodes[0], **shared_settings),
            Interpreter(second, copies, self._nodes[1], **shared_settings),
        )
        tolerance = OUTPUTS._replace(slack=slack)
        return WholeRuns(models, self._paths, self._output_names, self._is_rewrite, tolerance)

    def _original_on(self, feeds: Mapping[str, Array], slack: float = 1) -> WholeRuns:
        runs = self._runs_on(feeds, slack)
        self._progress("running the original, and again in float64")
        runs.exact  # noqa: B018
        return runs

    def _vary(self, variation: Variation, caches: Mapping[str, Array] = {}) -> Outputs:
        """Gives the original's outputs. Inputs that it cannot take show nothing."""
        slack = _SLACK if variation.is_unusual else 1
        try:
            feeds, inputs = self._feeds_for(self._given[-1], variation=variation)
            for name, cache in caches.items():
                if cache.shape == feeds[name].shape and not inputs[name].endswith(GIVEN):
                    feeds[name], inputs[name] = cache, f"{type_text(cache)}, from a prompt"
            runs = self._original_on(feeds, slack)
        except ValueError:
            return {}
        if not overflows(runs.theirs, runs.exact):
            if self._sites and variation.axes in ("prompt", "step"):
                self._sites.done.clear()  # Other kernels take these token counts.
            self._compare(runs, inputs, slack, variation.is_unusual or variation.is_optional)
        return runs.theirs

    def _compare(
        self, runs: WholeRuns, inputs: dict[str, str], slack: float = 1, is_extra: bool = False
    ) -> None:
        self._progress("running the other model")
        try:
            outputs = runs.compared()
        except RunFailed as error:
            fault = f"{self._paths[1]} does not run: {error}"
            self._outputs = {name: Comparison(name, "", fault) for name in self._output_names}
            self._inputs = inputs
            return
        finally:
            self._notes += runs.notes
        # Given enough tries, a model that magnifies its roundings would differ from any other.
        if is_extra and any(output.fault and output.own_error > UNSTABLE for output in outputs):
            return
        for output in outputs:
            doubt = None if output.fault else self._doubt(output, runs, slack)
            output = replace(output, doubt=doubt)
            earlier = self._outputs.setdefault(output.name, output)
            if output.fault or _weight(output, slack) > _weight(earlier, 1):
                self._outputs[output.name] = output
        for known, side in zip(self._coverage, (runs.original, runs.other), strict=True):
            known.add(side.coverage)

        self._check_sites(runs)
        faulty = {output.name for output in outputs if output.fault}
        wrong = {other: name for name, other in self._output_names.items() if name in faulty}
        if wrong and not self.wrong_site:
            self._progress("finding the first value that differs")
            self._divergence = runs.divergence(wrong)
        if self._differs:
            self._inputs = inputs

    def _doubt(self, output: Comparison, runs: WholeRuns, slack: float) -> str | None:
        """Why a fault could not have shown in it. None if one could, or if there can be none."""
        is_unstable = output.own_error * slack > UNSTABLE
        cause = output.doubt or blind_spot(output) or ("its inputs were unusual" * is_unstable)
        names = zip(
            self._coverage, (output.name, self._output_names.get(output.name, "")), strict=True
        )
        if not cause or (output.is_empty and all(c.is_always_empty(name) for c, name in names)):
            return None
        # A rewrite changes only its sites, and each is checked on its own inputs.
        is_cleared = is_unstable and not output.doubt
        is_cleared = is_cleared and (self._is_rewrite or runs.alike_in_float64[output.name])
        if not is_cleared and output.name not in self._same_outputs - runs.set_apart:
            return cause
        if slack == 1:
            self._notes.append(f"The check of {output.name} says little: {cause}.")
        return None

    @functools.cached_property
    def _same_outputs(self) -> set[str]:
        """Those that both models compute with the same nodes and weights."""
        first = digests.of_outputs(self._models[0], {name: name for name in self._feeds})
        second = digests.of_outputs(self._models[1], self._input_names)
        return {name for name, other in self._output_names.items() if first[name] == second[other]}

    def _check_sites(self, runs: WholeRuns) -> None:
        if not (sites := self._sites):
            return
        self._progress("checking each grafted node")
        with contextlib.suppress(*() if self._is_rewrite else (RunFailed,)):
            self._visit(runs, sites.visit, sites.done)
        if sites.wrong and not (self._is_rewrite or sites.is_subtle or self._differs):
            self._sites = None
            self._notes.append("The inner names of the two do not line up, so no site is checked.")
        else:
            self.wrong_site = sites.wrong

    def _visit(self, runs: WholeRuns, visit: SiteVisitor, done: Collection[ir.Node] = ()) -> None:
        models = runs.original.interpreter, runs.other.interpreter
        SitePairs(*models, self._is_rewrite, done).visit(runs.original.sizes, visit)

    def _blind_spots(self) -> list[str]:
        outputs = [f"{c.name} shows nothing: {c.doubt}." for c in self._outputs.values() if c.doubt]
        sites = self._sites.inconclusive if self._sites else []
        return [*outputs, *sites, *unreached_parts(*self._coverage)]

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
            inputs = "; ".join(f"{name} {text}" for name, text in self._inputs.items())
            raise ValueError(
                f"{self._paths[0]} does not run: {error}. Its inputs were: {inputs}. "
                "If those are the cause, give others (--dim, --inputs)"
            ) from None


def _one_of_each(model: ir.Model) -> list[ir.Node]:
    return [*{n.op_type: n for n in model.graph.all_nodes() if n.domain == DOMAIN}.values()]


def _weight(output: Comparison, slack: float) -> int:
    """Other inputs make up for an output with no numbers, and not for one that was unstable."""
    if not output.doubt:
        return 1
    return 0 if output.nothing_finite or output.is_empty or slack != 1 else 2


def _fed(model: ir.Model, feeds: Mapping[str, Array]) -> list[str]:
    return [str(v.name) for v in model.graph.inputs if v.name in feeds or not v.is_initializer()]
