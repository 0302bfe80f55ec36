"""How a failed check reaches the user."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple


class NotEquivalent(AssertionError):
    """Two computations differ by more than rounding, or not all that was expected is grafted."""


class CannotJudge(NotEquivalent):
    """No difference showed, and one could have gone unseen. The message says why."""


class Reproducer(NamedTuple):
    """One site as a case that needs no model."""

    files: dict[Path, bytes]
    command: str


Reproduce = Callable[[Path], Reproducer]
"""It takes the folder that the files are to go into."""


class WrongSite(NotEquivalent):
    """A grafted call whose result differs from that of the nodes that it replaced."""

    def __init__(self, site: str, others: Sequence[str], fault: str, reproduce: Reproduce) -> None:
        launch = f"\n  The same launch computes: {'; '.join(others)}" if others else ""
        super().__init__(f"wrong result from {site}: {fault}{launch}")
        self.reproduce = reproduce

    def __reduce__(self) -> tuple[type[NotEquivalent], tuple[str]]:
        """For a pool of processes. The site's tensors stay behind."""
        return NotEquivalent, (str(self),)
