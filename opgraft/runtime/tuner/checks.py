"""Holds a candidate's results to the original's, as `assert_equivalent` holds a site."""

from __future__ import annotations

import numpy as np

from opgraft.equivalence.compare import Array, site_tolerance
from opgraft.equivalence.sites import site_fault
from opgraft.ir.schedule import Variant
from opgraft.runtime.tuner.sites import Bench, Site

_SAMPLE = 1 << 18
"""Judging more elements takes longer than timing a candidate."""


def fault_of(variant: Variant, site: Site, bench: Bench, whole: bool) -> str | None:
    """Unless `whole`, a large result is judged on rows that are spread over it."""
    terms = site.op.terms if isinstance(site.op.terms, int) else 1
    tolerance = site_tolerance(terms, on_matrix_units=variant.kernel == "split_terms")
    for ours, reference in zip(bench.results(variant), bench.references, strict=True):
        arrays = (ours, *reference)
        if not whole and ours.shape == reference.original.shape:
            arrays = (_sample(ours), _sample(reference.original), _sample(reference.exact))
        if fault := site_fault(site.op.pattern(), *arrays, None, tolerance):
            return fault
    return None


def _sample(array: Array) -> Array:
    for axis in np.argsort(array.shape[:-1])[::-1]:
        count = max(array.shape[axis] * _SAMPLE // max(array.size, 1), 16)
        if count < array.shape[axis]:
            rows = np.linspace(0, array.shape[axis] - 1, count).round().astype(int)
            array = array[(slice(None),) * axis + (rows,)]
    return array
