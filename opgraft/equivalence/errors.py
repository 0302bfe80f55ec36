"""How a failed check reaches the user."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path


class NotEquivalent(AssertionError):
    """Two computations differ by more than rounding, or not all that was expected is grafted."""


class WrongSite(NotEquivalent):
    """A grafted call whose result differs from that of the nodes that it replaced."""

    def __init__(
        self, site: str, others: Sequence[str], fault: str, write_reproducer: Callable[[Path], str]
    ) -> None:
        """`write_reproducer` fills a folder, and returns the command that runs it."""
        launch = f"\n  The same launch computes: {'; '.join(others)}" if others else ""
        super().__init__(f"wrong result from {site}: {fault}{launch}")
        self.write_reproducer = write_reproducer

    def __reduce__(self) -> tuple[type[NotEquivalent], tuple[str]]:
        """For a pool of processes. The site's tensors stay behind."""
        return NotEquivalent, (str(self),)
