"""Judges the result of one grafted call."""

from __future__ import annotations

import numpy as np

from opgraft.equivalence.compare import (
    Array,
    Tolerance,
    compare,
    position,
)

_MULTIPLE = 4


def site_fault(
    pattern: str,
    ours: Array,
    original: Array,
    exact: Array,
    meaning: Array | None,
    tolerance: Tolerance,
) -> str | None:
    """What is wrong with a site's result. A router's is told by its experts, if they swap."""
    fault = _misranked(ours, original, exact, tolerance) if pattern == "router" else None
    return fault or compare("", ours, original, exact, tolerance, meaning).fault


def _misranked(ours: Array, original: Array, exact: Array, tolerance: Tolerance) -> str | None:
    """Holds a router's logits to the exact order, so that any number of the best are the same.

    Only experts that are closer than the original's own error and the floor may swap.
    """
    if ours.shape != exact.shape or not ours.size:
        return None
    order = np.argsort(-ours, axis=-1, kind="stable")
    ranked = np.take_along_axis(exact, order, -1)
    with np.errstate(all="ignore"):
        own = np.abs(original - exact).max(-1, keepdims=True)
        tie = _MULTIPLE * (own + tolerance.floor * np.abs(exact).max(-1, keepdims=True))
        gaps = np.maximum.accumulate(ranked[..., ::-1], -1)[..., ::-1] - ranked
        wrong = gaps > tie
    if not wrong.any():
        return None
    row, rank = divmod(int(wrong.argmax()), ours.shape[-1])
    experts, logits = (a.reshape(-1, ours.shape[-1])[row, rank:] for a in (order, ranked))
    better = logits.argmax()
    return (
        f"the experts of {np.count_nonzero(wrong.any(-1))} tokens are in another order. "
        f"The token at {position(row, ours.shape[:-1])} prefers expert {experts[0]} to expert "
        f"{experts[better]}, whose logit is larger by {logits[better] - logits[0]:.2g}"
    )
