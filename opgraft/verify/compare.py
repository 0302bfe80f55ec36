"""Judges one tensor beside the original's, with a float64 run of the original as the reference.

docs/equivalence.md gives the reason for each number here.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

Array = NDArray[Any]

_FP32_UNIT = 2.0**-24
_WORST_MULTIPLE = 4
_WORST_FLOORS = 8
_DRIFT_MULTIPLE = 2
_SIGMAS = 5
UNSTABLE = 0.05
"""An error that is past what rounding alone gives a bf16 model."""
_OUTLIER = 64
_SMALL = 4
_MASK = 1e9
"""From this size on, a value is taken to stand for infinity, as in an attention mask."""
_LEAST_MASK = 64
_MASK_GAP = 8
"""So is a negative one from `_LEAST_MASK` on, if it is so many times as large as all others."""
_FEW = 64
"""Among fewer elements, one sum that happens to cancel can be the whole tensor."""
_MULTIPLE = 4


class Tolerance(NamedTuple):
    multiple: float
    """Of the original's own error, as a root mean square, for a result in 16 bits."""
    wide_multiple: float
    """The same for a wider result, whose error depends on the order of sums."""
    floor: float
    """The relative error that fp32 arithmetic may add."""
    drift: float
    """The share of the original's own error by which all elements may lean one way."""
    formula: float
    """How far apart the two may be when both run in float64."""
    fp64_floor: float = 2.0**-40
    """The floor where the original has no fp32 step to excuse."""
    slack: float = 1
    """A factor on the original's own error, and on each floor."""


OUTPUTS = Tolerance(3, 4, 32 * _FP32_UNIT, 0.5, 2.0**-16)


def site_tolerance(terms: int, on_matrix_units: bool) -> Tolerance:
    """For a kernel that sums `terms` products into each element."""
    floor = max(16, math.sqrt(terms)) * _FP32_UNIT
    return Tolerance(1.1, 4, 2.0**-15 if on_matrix_units else floor, 0.25, floor)


class Comparison(msgspec.Struct, frozen=True):
    """Errors are relative to an element, or to the mean of its neighbours if that is larger."""

    name: str
    type: str
    fault: str | None = None
    """What is wrong, with its size and position."""
    error: float = 0.0
    own_error: float = 0.0
    largest_difference: float = 0.0
    """From the original's result."""
    nothing_finite: bool = False
    is_empty: bool = False
    doubt: str | None = None
    """Why a fault could not have shown in it."""


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name.startswith(("bfloat", "float"))


def are_plain(inputs: Iterable[Array]) -> bool:
    """Whether all are finite, and the first is not empty. A cache after it may be."""
    arrays = list(inputs)
    are_finite = all(np.isfinite(array).all() for array in filter(is_float, arrays))
    return are_finite and all(array.size for array in arrays[:1])


def type_text(array: Array) -> str:
    dtype = array.dtype.name.replace("bfloat", "bf").replace("float", "fp")
    return f"{dtype}[{', '.join(map(str, array.shape))}]"


def compare(
    name: str,
    ours: Array,
    original: Array,
    exact: Array,
    tolerance: Tolerance,
    ours_fp64: Array | None = None,
) -> Comparison:
    """`ours_fp64` is our computation run in float64, where rounding cannot hide another formula."""
    blank = Comparison(name, type_text(original), is_empty=not original.size)
    if (ours.dtype, ours.shape) != (original.dtype, original.shape):
        return replace(blank, fault=f"it is {type_text(ours)}, and the original is {blank.type}")
    if blank.is_empty:
        return blank
    if exact.shape != original.shape:
        exact, ours_fp64 = original, None  # Its size depends on rounding.
    if not is_float(original):
        return replace(blank, fault=_discrete_fault(ours, original, exact))
    with np.errstate(all="ignore"):
        return _Floats(ours, original, exact, tolerance).judge(blank, ours_fp64)


def blind_spot(comparison: Comparison) -> str | None:
    """Why its passing says little."""
    if comparison.own_error > UNSTABLE:
        return (
            f"the original itself is {comparison.own_error:.2g} from its float64 run. "
            "It may magnify its roundings, or overflow"
        )
    if comparison.nothing_finite:
        return "it has no finite element"
    return "it is empty" if comparison.is_empty else None


def blind_spots(comparisons: Sequence[Comparison]) -> list[str]:
    causes = ((comparison.name, blind_spot(comparison)) for comparison in comparisons)
    return [f"The check of {name} says little: {cause}." for name, cause in causes if cause]


def distance(ours: Array, theirs: Array) -> float:
    """Relative to `theirs`. It is infinite unless they agree in shape and in what is finite."""
    if ours.shape != theirs.shape:
        return math.inf
    with np.errstate(all="ignore"):
        ours, theirs = _real(ours), _real(theirs)
        finite = np.isfinite(theirs)
        if (_kinds(ours) != _kinds(theirs)).any():
            return math.inf
        errors = np.where(finite, (ours - theirs) / scales_of(theirs, finite), 0)
        return math.sqrt(np.square(errors).mean()) if errors.size else 0.0


def position(flat: int | np.intp, shape: tuple[int, ...]) -> str:
    return str([int(index) for index in np.unravel_index(flat, shape)])


def _discrete_fault(ours: Array, original: Array, exact: Array) -> str | None:
    """None may differ: `choices` has followed those that rounding could change."""
    wrong = np.flatnonzero((ours != original) & (ours != exact))
    if not len(wrong):
        return None
    first = f"{ours.item(wrong[0])!r}, and the original is {original.item(wrong[0])!r}"
    where = position(wrong[0], ours.shape)
    return f"{len(wrong)} of {ours.size} elements differ. The first, at {where}, is {first}"


class _Floats:
    def __init__(self, ours: Array, original: Array, exact: Array, tolerance: Tolerance) -> None:
        info = ml_dtypes.finfo(original.dtype)
        self.epsilon, self.tolerance = float(info.eps), tolerance
        self.multiple = tolerance.multiple if info.bits <= 16 else tolerance.wide_multiple
        self.ours, self.original, self.exact = _real(ours), _real(original), _real(exact)
        self.size, self.rounded = exact.size, _real(exact.astype(original.dtype))
        self.judged = np.isfinite(self.ours) & np.isfinite(self.exact)
        self.count = max(int(self.judged.sum()), 1)
        self.slack = (1 + _FEW / self.count) * tolerance.slack
        self.floor = tolerance.floor * self.slack
        self.smallest = float(info.smallest_normal)
        self.units = np.maximum(scales_of(self.exact, self.judged), self.smallest)
        self.errors = self._errors(self.ours)
        # Where only the original overflows, it is taken to be right to its last place.
        self.own = _finite(self._errors(self.original), self.epsilon)
        if info.bits == 64 and self._rms(self.own) < tolerance.fp64_floor:
            self.floor = tolerance.fp64_floor * self.slack
        self.own_error, self.own = self._rms(self.own), self.own * tolerance.slack

    def judge(self, blank: Comparison, ours_fp64: Array | None) -> Comparison:
        fault = self._not_finite() or self._worst() or self._overall() or self._drift()
        fault = fault or next(filter(None, map(self._small_slice, range(self.exact.ndim))), None)
        if not fault and ours_fp64 is not None and ours_fp64.size == self.size:
            fault = self._other_formula(_real(ours_fp64).reshape(self.exact.shape))
        differences = np.abs(self.ours - self.original)
        largest = differences.max(initial=0, where=np.isfinite(differences))
        errors = self._rms(self.errors), self.own_error
        nothing_finite = not self.judged.any()
        return Comparison(blank.name, blank.type, fault, *errors, float(largest), nothing_finite)

    def _errors(self, values: Array) -> Array:
        return np.where(self.judged, (values - self.exact) / self.units, 0)

    def _rms(self, errors: Array) -> float:
        return math.sqrt(np.square(errors).sum() / self.count)

    def _not_finite(self) -> str | None:
        kinds = _kinds(self.ours)
        wrong = (kinds != _kinds(self.original)) & (kinds != _kinds(self.rounded))
        if not wrong.any():
            return None
        count = f"{np.count_nonzero(wrong)} of {wrong.size} elements"
        return f"NaN or infinity is misplaced in {count}. {self._at(wrong, 'The first')}"

    def _worst(self) -> str | None:
        worst, own = (np.abs(errors).max(initial=0) for errors in (self.errors, self.own))
        limit = _WORST_MULTIPLE * own + 2 * self.epsilon + _WORST_FLOORS * self.floor
        return None if worst <= limit else self._too_far()

    def _overall(self) -> str | None:
        """The sum is set beside its own noise, so that a few unlucky roundings prove nothing."""
        excess = np.square(self.errors) - np.square(self.multiple * self.own)
        excess -= self.judged * self.floor**2
        sure = excess.sum() > _SIGMAS * math.sqrt(np.square(excess).sum())
        return self._too_far() if sure else None

    def _drift(self) -> str | None:
        """Roundings cancel in the error's slope against the exact result, and a scale does not."""
        direction = np.where(self.judged, self.exact / self.units, 0)
        if not (length := np.square(direction).sum()):
            return None
        slope, own = ((errors * direction).sum() / length for errors in (self.errors, self.own))
        noise = math.sqrt(np.square(self.errors * direction).sum()) / length
        allowed = _DRIFT_MULTIPLE * abs(own) + _SIGMAS * noise + self.floor
        if abs(slope) <= allowed + self.tolerance.drift * self._rms(self.own):
            return None
        size = f"{100 * abs(slope):.2g}% too {'large' if slope > 0 else 'small'}"
        return f"it is {size} throughout. {self._at(self.errors)}"

    def _small_slice(self, axis: int) -> str | None:
        """A small channel, such as scores beside pixels, is also held to its own size."""
        rest = tuple(other for other in range(self.exact.ndim) if other != axis)
        exact = np.where(self.judged, self.exact, 0)
        sizes = np.sqrt(np.square(exact).mean(rest, keepdims=True))
        # Not `mean`, which warns of a slice with nothing finite.
        units = self.units.sum(rest, keepdims=True, where=self.judged)
        is_small = _SMALL * sizes * self.judged.sum(rest, keepdims=True) < units
        if not is_small.any():
            return None
        # A slice that hardly varies has the same rounding in every element.
        is_small &= _OUTLIER * exact.var(rest, keepdims=True) > np.square(sizes)
        sizes = np.maximum(np.abs(exact), np.maximum(sizes, self.smallest))
        scale = np.where(is_small & self.judged, self.units / sizes, 0)
        allowed = np.square(_WORST_MULTIPLE * self.own) + (_WORST_FLOORS * self.floor) ** 2
        excess = (np.square(self.errors) - allowed) * np.square(scale) - (scale > 0) * UNSTABLE**2
        margins = excess.sum(rest) - _SIGMAS * np.sqrt(np.square(excess).sum(rest))
        if not (wrong := margins > 0).any():
            return None
        errors = self.errors * scale * np.expand_dims(wrong, rest)
        where = f"index {wrong.argmax()} of axis {axis}"
        return f"it is wrong at {where}, whose values are smaller than the rest. {self._at(errors)}"

    def _other_formula(self, ours_fp64: Array) -> str | None:
        gaps = _finite(self._errors(ours_fp64), 0)
        if (gap := self._rms(gaps)) <= self.tolerance.formula * self.slack:
            return None
        worst = np.abs(gaps).argmax()
        return (
            f"it computes another function: with no rounding at all, the two differ by {gap:.2g}. "
            f"The worst, at {position(worst, gaps.shape)}, is {ours_fp64.item(worst):.9g}, "
            f"and the original is {self.exact.item(worst):.9g}"
        )

    def _too_far(self) -> str:
        error, own = self._rms(self.errors), self.own_error
        return f"its error is {error:.2g}, and the original's is {own:.2g}. {self._at(self.errors)}"

    def _at(self, badness: Array, which: str = "The worst") -> str:
        flat = np.abs(badness).argmax()
        ours, original, exact = (a.item(flat) for a in (self.ours, self.original, self.exact))
        return (
            f"{which}, at {position(flat, badness.shape)}, is {ours:.9g}, "
            f"and the original is {original:.9g} ({exact:.9g} in float64)"
        )


def _real(array: Array) -> Array:
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    return np.atleast_1d(array).astype(np.float64, copy=False)


def _finite(values: Array, otherwise: float) -> Array:
    return np.where(np.isfinite(values), values, otherwise)


def _kinds(values: Array) -> Array:
    """0 for a finite value, and another number for NaN and for each infinity."""
    return np.nan_to_num(np.where(np.isfinite(values), 0, values), nan=2, posinf=1, neginf=-1)


def scales_of(exact: Array, judged: Array) -> Array:
    """An element near zero is a sum that cancelled, and is as uncertain as its neighbours.

    The larger of the mean sizes in its row and in the tensor stands for those.
    """
    sizes = np.where(judged, np.abs(exact), 0)
    counted = (sizes > 0) & (sizes < _MASK)
    counted &= ~_are_masks(exact, counted)
    # Nor may a few outliers excuse the rest.
    ceiling = _OUTLIER * np.median(sizes[counted]) if counted.any() else 1
    capped = np.where(counted, np.minimum(sizes, ceiling), 0)
    rows, whole = (
        capped.sum(axis, keepdims=True) / counted.sum(axis, keepdims=True) for axis in (-1, None)
    )
    return np.asarray(np.maximum(sizes, np.nan_to_num(np.fmax(rows, whole), nan=1)))


def _are_masks(exact: Array, counted: Array) -> Array:
    is_low = counted & (exact <= -_LEAST_MASK)
    lows = np.sort(-exact[is_low])
    others = np.abs(exact).max(initial=0, where=counted & ~is_low) if lows.size else 0
    below = np.maximum(np.append(0, lows[:-1]), others)[: lows.size]
    least = lows[(below > 0) & (lows > _MASK_GAP * below)].min(initial=np.inf)
    return np.asarray(exact <= -least)


def site_fault(
    pattern: str,
    ours: Array,
    original: Array,
    exact: Array,
    ours_fp64: Array | None,
    tolerance: Tolerance,
) -> str | None:
    """What is wrong with a site's result. A router's is told by its experts, if they swap."""
    fault = _misranked(ours, original, exact, tolerance) if pattern == "router" else None
    return fault or compare("", ours, original, exact, tolerance, ours_fp64).fault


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
