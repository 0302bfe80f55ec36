"""Sizes that are not known until a graph runs: names, and sums and products of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

_Term = tuple[tuple[str, ...], int]


@functools.total_ordering
@dataclass(frozen=True)
class Polynomial:
    """Such as `past + new`. In a comparison, each name counts as larger than any number."""

    terms: tuple[_Term, ...]
    """The names and the coefficient of each, the highest degree first."""

    @staticmethod
    def of(dim: Dim) -> Any:
        """`dim` as something to do arithmetic with."""
        return Polynomial((((dim,), 1),)) if isinstance(dim, str) else dim

    def __add__(self, other: Polynomial | int) -> Any:
        return _collected([*self.terms, *_terms(other)])

    def __mul__(self, other: Polynomial | int) -> Any:
        pairs = itertools.product(self.terms, _terms(other))
        return _collected((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __lt__(self, other: Polynomial | int) -> bool:
        return _terms(self + -other)[0][1] < 0

    def __int__(self) -> int:
        raise ValueError(f"the size {self} is dynamic")

    @property
    def names(self) -> set[str]:
        return {name for names, _ in self.terms for name in names}

    def evaluate(self, size_of: Callable[[str], Any]) -> Any:
        return sum(factor * math.prod(map(size_of, names)) for names, factor in self.terms)

    def text(self, spell: Callable[[str], str] = str) -> str:
        products = ([str(n)] * (n != 1 or not own) + [*map(spell, own)] for own, n in self.terms)
        return " + ".join(map(" * ".join, products))

    __str__ = text


Dim = int | str | Polynomial
"""Equal names are equal sizes. Different names may still be equal."""


def as_dim(size: Any) -> Any:
    """A polynomial that is one name is that name."""
    match size:
        case Polynomial((((name,), 1),)):
            return name
    return size


def sum_of(sizes: Iterable[Any]) -> Any:
    """Of dims, or of a host's own symbolic sizes."""
    return as_dim(sum(map(Polynomial.of, sizes)))


def _terms(size: Polynomial | int) -> tuple[_Term, ...]:
    return (((), size),) if isinstance(size, int) else size.terms


def _collected(terms: Iterable[_Term]) -> Polynomial | int:
    sums = Counter[tuple[str, ...]]()
    for names, factor in terms:
        sums[names] += factor
    kept = sorted((term for term in sums.items() if term[1]), key=lambda t: (-len(t[0]), t[0]))
    return Polynomial(tuple(kept)) if kept and kept[0][0] else sums[()]
