"""Finds the sites of an ONNX file for the tuner."""

from __future__ import annotations

import functools
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from opgraft.autotune.onnx_bench import bench_for
from opgraft.autotune.run import run
from opgraft.autotune.sites import Site
from opgraft.autotune.summary import TuningReport
from opgraft.hosts.onnx.locations import locate
from opgraft.hosts.onnx.nodes import attribute
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN, Signature
from opgraft.integrations.onnxruntime.rewrite import save_grafted
from opgraft.lowering.planners import plan_by_rule
from opgraft.pipeline.options import Options
from opgraft.runtime.onnxruntime.library import cpu_target
from opgraft.runtime.onnxruntime.op_table import stored_problem
from opgraft.targets.detect_cpu import cpu_features
from opgraft.targets.schema import CpuTarget
from opgraft.verify.onnx.feeds import Given
from opgraft.verify.onnx.files import Pair
from opgraft.verify.onnx.interpreter import Values
from opgraft.verify.onnx.site_pairs import SitePair


def tune(
    source: Path,
    inputs: Given,
    dims: Mapping[str, int],
    options: Options,
    output: str | os.PathLike[str],
    budget: float,
) -> TuningReport:
    """A dynamic batch or token axis with no size gets a size of 1."""
    target, made_up = cpu_target(options.target), dict[str, str]()
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:

        def find_sites(chosen: Options) -> list[Site]:
            rewritten = Path(folder) / "rewritten.onnx"
            save_grafted(source, rewritten, chosen, every_legal_op=True)
            pair = Pair(source, rewritten, inputs, dims, seed=0, is_rewrite=True, smallest=True)
            made_up.update(pair.made_up)
            return _sites_of(pair, target)

        report = run(find_sites, options, output, budget)
    if made_up:
        first = " is ".join(next(iter(made_up.items())))
        report.notes.append(f"Entries are for exactly the sizes that were timed: {first}.")
    return report


def _sites_of(pair: Pair, target: CpuTarget) -> list[Site]:
    sites, parsed = [], functools.cache(Signature.parse)
    is_here = cpu_features().issuperset(target.detect)

    def add(site: SitePair, values: Values) -> None:
        if site.node.domain != DOMAIN or (x := site.node.inputs[0]) is None or x not in values:
            return
        signature = parsed(attribute(site.node, ATTRIBUTE))
        op, shape = signature.op(), values[x].array.shape
        tokens = math.prod(shape) // max(shape[1 if op.pattern() == "pointwise_conv" else -1], 1)
        problem, result = stored_problem(op, target), site.original.results[0]
        ruled = plan_by_rule(op.pattern(), problem, target)
        location = str(locate(result.producer(), str(result.name)))
        inputs = [values[value].array for value in site.rewritten.inputs]
        bench = functools.partial(bench_for, site, inputs, ruled.schedule)
        if tokens:
            sites.append(Site(op, problem, ruled, tokens, target, is_here, location, bench))

    pair.visit_sites(add)
    return sites
