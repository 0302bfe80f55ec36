"""Choices of the largest scores. Rounding decides a near tie, and the other expert changes all."""

from __future__ import annotations

import numpy as np

from opgraft.equivalence.compare import (
    OUTPUTS,
    Array,
    Comparison,
    Tolerance,
    compare,
    distance,
    position,
)

_MULTIPLE = 4
_SAME_SCORES = 0.25


def site_fault(
    pattern: str,
    ours: Array,
    original: Array,
    exact: Array,
    meaning: Array | None,
    tolerance: Tolerance,
) -> str | None:
    """A router's is put in terms of its experts, if it changes their order."""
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


class Choices:
    """The top-k calls of the model under test, so that runs of the original can follow them."""

    def __init__(self) -> None:
        self.calls: list[tuple[Array, Array]] = []
        """The scores and the chosen indices of each."""

    def followed(self, scores: Array, own: Array, seen: dict[int, Array]) -> Array:
        """The indices that the call with about these scores chose, or else one's `own`.

        A compiler may reorder calls. `seen` collects the scores of one run, by call.
        """
        distances = {
            call: distance(theirs, scores)
            for call, (theirs, indices) in enumerate(self.calls)
            if (theirs.shape, indices.shape) == (scores.shape, own.shape) and call not in seen
        }
        call = min(distances, key=distances.__getitem__, default=None)
        if call is None or distances[call] > _SAME_SCORES:
            return own
        seen[call] = scores
        return self.calls[call][1]

    def wrong_scores(self, original: dict[int, Array], exact: dict[int, Array]) -> list[Comparison]:
        """Following hides a wrong choice from the outputs, but not from the scores behind it."""
        comparisons = (
            compare(f"the input of top-k {call}", scores, original[call], exact[call], OUTPUTS)
            for call, (scores, _) in enumerate(self.calls)
            if call in original and call in exact
        )
        return [comparison for comparison in comparisons if comparison.fault]
