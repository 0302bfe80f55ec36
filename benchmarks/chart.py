"""Draws a table as bars."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from results import Table

MOST_BARS = 26


def draw(table: Table, path: Path) -> None:
    """A long table is drawn by its summary. One with no peer has no chart."""
    import matplotlib  # Here, since no worker process draws.
    from matplotlib.figure import Figure

    rows = [*table.rows, *table.summary]
    if len(rows) > MOST_BARS and table.summary:
        rows = table.summary
    if not (rows := [row for row in rows if row.ratio and row.has_peer]):
        path.unlink(missing_ok=True)
        return
    style = {"svg.fonttype": "none", "svg.hashsalt": "opgraft", "font.size": 9}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(8.5, 1.3 + 0.3 * len(rows)), layout="constrained")
        axes = figure.subplots()
        colours = ["#3b7dd8" if row in table.rows else "#1b4079" for row in rows]
        axes.barh([row.name for row in rows], [row.ratio for row in rows], 0.62, color=colours)
        axes.axvline(1, color="#444444", linewidth=0.8, linestyle=":")
        labels = [f"{row.ratio:.2f}x   {row.note}" for row in rows]
        right = axes.secondary_yaxis("right")
        right.set_yticks(range(len(rows)), labels)
        right.spines[:].set_visible(False)
        for side in (axes, right):
            side.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(xlabel=table.axis, ylim=(len(rows) - 0.5, -0.5))
        figure.suptitle(f"{table.title}\n{table.machines}".strip())
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
