"""Discontinuous ops: a top-k, a comparison, a rounding to integers.

In a near tie rounding decides them, and all that follows changes. So the original takes the other
model's result wherever its own scores allow that one too. Its outputs can then be held strictly.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeGuard

import ml_dtypes
import numpy as np

from opgraft.verify.compare import (
    OUTPUTS,
    UNSTABLE,
    Array,
    Comparison,
    Tolerance,
    compare,
    distance,
    is_float,
    scales_of,
)

_MULTIPLE = 2
"""Of the original's worst error: how far rounding may move each of two scores."""
_SAME_SCORES = 0.25
"""Scores that are further apart belong to two different calls."""
_NEARBY = 64
"""How many calls of one size an optimiser may have moved a call past."""

_Key = tuple[str, int]


@dataclass(frozen=True)
class Ranking:
    """The indices of the largest or smallest scores along an axis, which they keep."""

    place: str
    scores: Array
    result: Array
    axis: int
    is_sorted: bool = True
    breaks_ties: bool = False
    """Whether the op says which of two equal scores wins."""

    @property
    def operands(self) -> tuple[Array, ...]:
        return (self.scores,)

    def allows(self, indices: Array, margin: Array) -> Array:
        """For each row, whether these are the best too, if each score may move by its `margin`."""
        axis, scores = self.axis, self.scores.astype(np.float64)
        inside = np.clip(indices, 0, scores.shape[axis] - 1)
        are_distinct = np.diff(np.sort(indices, axis), axis=axis) != 0
        picks = [self.result, inside]
        if not self.is_sorted:
            orders = (np.argsort(np.take_along_axis(scores, p, axis), axis) for p in picks)
            picks = [np.take_along_axis(*pair, axis) for pair in zip(picks, orders, strict=True)]
        own, theirs = (np.take_along_axis(scores, chosen, axis) for chosen in picks)
        both = sum(np.take_along_axis(margin, chosen, axis) for chosen in picks)
        is_tie = (np.abs(own - theirs) <= both) | (picks[0] == picks[1])
        is_tie |= ~np.isfinite(own) & ((own == theirs) | (np.isnan(own) & np.isnan(theirs)))
        fits = (is_tie & (inside == indices)).all(axis, keepdims=True)
        return np.asarray(fits & are_distinct.all(axis, keepdims=True))

    def has_tie(self, margin: Array) -> bool:
        axis, scores = self.axis, self.scores.astype(np.float64)
        picked = np.take_along_axis(scores, self.result, axis)
        widest = 2 * np.take_along_axis(margin, self.result, axis).max(axis, keepdims=True)
        ordered = np.sort(scores, axis)
        counts = (ordered >= picked.min(axis, keepdims=True) - widest) & (
            ordered <= picked.max(axis, keepdims=True) + widest
        )
        return bool((np.diff(np.where(counts, ordered, np.nan), axis=axis) <= widest).any())

    def ranks_like(self, others: Array, margin: Array) -> bool:
        """The other model may negate its scores and take the smallest, or transpose them."""
        moved = (np.moveaxis(others, axis, self.axis) for axis in range(others.ndim))
        forms = (form.astype(np.float64) for form in moved if form.shape == self.scores.shape)
        return any(self._keeps_order(sign * form, margin) for form in forms for sign in (1, -1))

    def _keeps_order(self, others: Array, margin: Array) -> bool:
        """Whether they put no two scores in the opposite order, but for near ties."""
        scores = self.scores.astype(np.float64)
        order = np.lexsort((scores, others), self.axis)
        lows, highs = (np.take_along_axis(scores + r, order, self.axis) for r in (-margin, margin))
        return not (np.fmax.accumulate(lows, self.axis) > highs).any()

    def is_all_ties(self, margin: Array) -> bool:
        spread = np.ptp(self.scores.astype(np.float64), self.axis)
        return bool((spread <= 2 * margin.max(self.axis)).all())

    def is_exact_tie(self, exact: Ranking) -> Array:
        """Where the op's own rule decides, and no rounding could."""
        is_exact = self.breaks_ties and np.array_equal(self.scores, exact.scores)
        return np.asarray(is_exact and self.has_tie(np.zeros(self.scores.shape)))


@dataclass(frozen=True)
class Step:
    """An elementwise result that follows the `level` of one operand, or of the gap between two."""

    place: str
    operands: tuple[Array, ...]
    result: Array
    level: Callable[[Array], Array]

    def allows(self, result: Array, margin: Array) -> Array:
        moved = np.abs(result.astype(np.float64) - self.result.astype(np.float64))
        return np.asarray((moved <= self._levels_within(margin)) | (result == self.result))

    def has_tie(self, margin: Array) -> bool:
        return bool((self._levels_within(margin) > 0).any())

    def is_exact_tie(self, exact: Step) -> Array:
        """On the very step even in float64, as a ReLU's zeros are. There `>` is not `>=`."""
        return np.asarray(exact._levels_within(np.abs(np.spacing(exact._value))) > 0)

    @functools.cached_property
    def _value(self) -> Array:
        first, *second = (operand.astype(np.float64) for operand in self.operands)
        return np.broadcast_to(first - sum(second), self.result.shape)

    def _levels_within(self, margin: Array) -> Array:
        levels = self.level(self._value + margin) - self.level(self._value - margin)
        return np.where(margin >= 0, levels, 0)


Choice = Ranking | Step


class Taken(NamedTuple):
    """A result of the other model, which may be that of the same choice."""

    result: Array
    scores: Array | None = None


class Choices:
    """Those of one run. It is called with each, and gives the result to go on with."""

    def __init__(self, like: Choices | None = None) -> None:
        """It takes the results of `like`, another run of the same model."""
        self.calls: dict[_Key, Choice] = {}
        self._like, self._counts = like, Counter[str]()

    def __call__(self, choice: Choice) -> Array:
        if not choice.result.size:
            return choice.result
        self._counts[choice.place] += 1
        key = choice.place, self._counts[choice.place]
        with np.errstate(all="ignore"):
            result = self._result_for(key, choice)
        self.calls[key] = replace(choice, result=result)
        return result

    @property
    def taken(self) -> list[Taken]:
        choices = self.calls.values()
        return [Taken(c.result, c.scores if isinstance(c, Ranking) else None) for c in choices]

    def _result_for(self, key: _Key, choice: Choice) -> Array:
        earlier = self._like.calls.get(key) if self._like else None
        taken = earlier if _fits(earlier, choice) else choice
        return taken.result.astype(choice.result.dtype)


class ForcedChoices(Choices):
    """A run of the original that takes the other model's side in each near tie."""

    def __init__(
        self, own: Choices, exact: Choices, taken: Iterable[Taken], outputs: Iterable[object]
    ) -> None:
        """`exact` ran in float64 like `own`, so only rounding sets their scores apart."""
        super().__init__()
        self._own, self._exact = own, exact
        self._taken: dict[int, list[Taken]] = defaultdict(list)
        for one in taken:
            self._taken[one.result.size].append(one)
        self._outputs = [Taken(array) for array in outputs if isinstance(array, np.ndarray)]
        self._ordinals, self._their_scores = Counter[int](), dict[_Key, tuple[Array, Array]]()
        self.swaps: list[str] = []
        """The places where it took another result than its own."""
        self.unseen: list[str] = []
        """The places with a near tie, where the other model's choice could not be found."""
        self.unstable: list[str] = []
        """Those where it took the other side, though its scores were too uncertain to tell."""

    def wrong_scores(
        self, exact: Choices, tolerance: Tolerance = OUTPUTS, only_order: bool = False
    ) -> list[Comparison]:
        """A few indices can be right on wrong scores. `exact` ran like this run.

        With `only_order`, other scores will do if they rank alike, as those before a softmax do.
        """
        faults = []
        for number, (key, (theirs, margin)) in enumerate(self._their_scores.items()):
            own, wide = self.calls[key], exact.calls.get(key)
            assert isinstance(own, Ranking)
            if not wide or (only_order and own.ranks_like(theirs, margin * tolerance.slack)):
                continue
            name = f"the input of {own.place if only_order else f'top-k {number}'}"
            scores = theirs.astype(own.scores.dtype)
            faults.append(compare(name, scores, own.scores, wide.operands[0], tolerance))
        return [comparison for comparison in faults if comparison.fault]

    def _result_for(self, key: _Key, choice: Choice) -> Array:
        own, exact, size = self._own.calls.get(key), self._exact.calls.get(key), choice.result.size
        ordinal, self._ordinals[size] = self._ordinals[size], self._ordinals[size] + 1
        if own is None or exact is None or not _fits(exact, own):
            return choice.result
        errors = [*map(_worst_error, own.operands, exact.operands)]
        margin = functools.reduce(np.add, map(_margin, choice.operands, errors))
        widest = margin
        if _fits(own, choice):
            margin = np.where(own.is_exact_tie(exact), -np.inf, margin)  # type: ignore[arg-type]
        near = self._taken[size][max(ordinal - _NEARBY, 0) : ordinal + _NEARBY]
        in_turn = self._taken[size][ordinal : ordinal + 1]
        if isinstance(choice, Ranking):  # As many indices may come from another number of scores.
            near, in_turn = (
                [t for t in some if _could_rank(t, choice)] for some in (near, in_turn)
            )
        nearest = _counterpart(choice, near, in_turn) if isinstance(choice, Ranking) else []
        if nearest and nearest[0].scores is not None:
            self._their_scores[key] = nearest[0].scores, widest
        candidates = [*self._outputs, *nearest, *in_turn, *near]
        share, result = _best(choice, candidates, margin)
        if share < 0.5 and not nearest and choice.has_tie(margin):
            self.unseen.append(choice.place)
        if result.tobytes() != choice.result.tobytes():
            self.swaps.append(choice.place)
            is_noisy = max(map(distance, own.operands, exact.operands)) > UNSTABLE
            if is_noisy or (isinstance(choice, Ranking) and choice.is_all_ties(margin)):
                self.unstable.append(choice.place)
        return result


def _could_rank(taken: Taken, ranking: Ranking) -> bool:
    return taken.scores is None or taken.scores.size == ranking.scores.size


def _counterpart(ranking: Ranking, near: Sequence[Taken], in_turn: Sequence[Taken]) -> list[Taken]:
    """The call that had about the same scores, or else came in its turn with the same result."""
    scored = [(distance(t.scores, ranking.scores), t) for t in near if t.scores is not None]
    gap, nearest = min(scored, key=lambda pair: pair[0], default=(np.inf, None))
    if nearest is not None and gap <= _SAME_SCORES:
        return [nearest]
    alike = (t for t in in_turn if t.scores is not None and t.scores.shape == ranking.scores.shape)
    return [t for t in alike if np.array_equal(t.result.ravel(), ranking.result.ravel())]


def _fits(one: Choice | None, other: Choice) -> TypeGuard[Choice]:
    def shapes(choice: Choice) -> list[tuple[int, ...]]:
        return [array.shape for array in (*choice.operands, choice.result)]

    return one is not None and shapes(one) == shapes(other)


def _best(choice: Choice, candidates: Iterable[Taken], margin: Array) -> tuple[float, Array]:
    """The largest share of a candidate that the choice allows, and the result with that share."""
    best = 0.0, choice.result
    for result in _as_results(candidates, choice.result):
        allowed = choice.allows(result, margin)
        if (share := float(allowed.mean())) > best[0]:
            best = share, np.where(allowed, result, choice.result)
        if share == 1:
            break
    return best


def _as_results(candidates: Iterable[Taken], like: Array) -> Iterator[Array]:
    for result, _ in candidates:
        if result.size != like.size or result.dtype.kind in "OSUc":
            continue
        converted = result.reshape(like.shape).astype(like.dtype)
        if is_float(like) or np.array_equal(converted.ravel(), result.ravel()):
            yield converted
            if like.dtype == bool:
                yield ~converted  # It may be spelled as the opposite comparison.


def _worst_error(rounded: Array, exact: Array) -> float:
    """Relative. Among a few scores it may happen to be far below one rounding."""
    wide, truth = (np.atleast_1d(array).astype(np.float64) for array in (rounded, exact))
    errors = np.abs(wide - truth) / scales_of(truth, np.isfinite(truth))
    worst = float(errors.max(initial=0, where=np.isfinite(errors)))
    return worst and max(worst, float(ml_dtypes.finfo(rounded.dtype).eps) / 2)


def _margin(scores: Array, error: float) -> Array:
    wide = np.atleast_1d(scores).astype(np.float64)
    units = np.where(np.isfinite(wide), scales_of(wide, np.isfinite(wide)), 0)
    return np.reshape((_MULTIPLE * error + OUTPUTS.floor) * units, scores.shape)
