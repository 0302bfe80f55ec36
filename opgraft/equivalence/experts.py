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
"""Scores that are further apart belong to two different calls."""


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


class Choices:
    """The top-k calls of the model under test, so that runs of the original can follow them."""

    def __init__(self) -> None:
        self.calls: list[tuple[Array, Array]] = []
        """The scores and the chosen indices of each."""
        self.has_swapped = False
        """Whether any run has taken other indices than its own."""

    def followed(
        self, seen: dict[int, Array], scores: Array, own: Array, axis: int, is_sorted: bool
    ) -> Array:
        """One's `own` indices, or in a near tie those of the call that had about these scores.

        A compiler may reorder calls. `seen` collects the scores of one run, by call.
        """
        distances = {
            call: distance(theirs, scores)
            for call, (theirs, indices) in enumerate(self.calls)
            if (theirs.shape, indices.shape) == (scores.shape, own.shape) and call not in seen
        }
        call = min(distances, key=distances.__getitem__, default=None)
        if call is None or distances[call] > _SAME_SCORES or not own.size:
            return own
        seen[call] = scores
        theirs, indices = self.calls[call]
        with np.errstate(all="ignore"):
            scores, theirs = (array.astype(np.float64) for array in (scores, theirs))
            # No k-th largest value moves further than the scores do.
            reach = 2 * np.nan_to_num(np.abs(scores - theirs), nan=0).max(axis, keepdims=True)
            picks = (np.take_along_axis(scores, chosen, axis) for chosen in (own, indices))
            best, taken = (values if is_sorted else np.sort(values, axis) for values in picks)
            is_tie = ((best == taken) | (np.abs(best - taken) <= reach)).all(axis, keepdims=True)
        self.has_swapped |= bool((is_tie & (indices != own)).any())
        return np.where(is_tie, indices, own)

    def wrong_scores(self, original: dict[int, Array], exact: dict[int, Array]) -> list[Comparison]:
        """Wrong scores would make any choice look like a tie."""
        comparisons = (
            compare(f"the input of top-k {call}", scores, original[call], exact[call], OUTPUTS)
            for call, (scores, _) in enumerate(self.calls)
            if call in original and call in exact
        )
        return [comparison for comparison in comparisons if comparison.fault]
