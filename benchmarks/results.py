"""A table's rows: merged into its JSON file, printed, and drawn."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import importlib
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from chart import draw
from timing import DEFAULT_DEVICE

from opgraft.targets.detect_cpu import cpu_name

DEFAULT_POLICY_FLOOR = 0.97
"""The least speed-up over Inductor that counts as no slower."""


class Target(msgspec.Struct, omit_defaults=True):
    what: str
    value: float
    met: bool
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        bound = f">= {self.at_least}" if self.at_most is None else f"<= {self.at_most}"
        return f"{self.what} {self.value:.3f} {bound} {'met' if self.met else 'MISSED'}"


def at_least(what: str, value: float, bound: float) -> Target:
    return Target(what, value, value >= bound, at_least=bound)


def at_most(what: str, value: float, bound: float) -> Target:
    return Target(what, value, value <= bound, at_most=bound)


class Row(msgspec.Struct, omit_defaults=True):
    name: str
    ratio: float | None = None
    """The peer's time over opgraft's, which is what the chart shows."""
    note: str = ""
    targets: list[Target] = []
    contenders: dict[str, dict[str, Any]] = {}
    facts: dict[str, Any] = {}
    failure: str = ""
    machine: dict[str, str] = {}
    share: float | None = None
    """Of the device's bandwidth."""

    @property
    def has_peer(self) -> bool:
        """Without one, `ratio` is no speed-up."""
        return len(self.contenders.keys() - {"read"}) != 1


class Table(msgspec.Struct):
    title: str
    axis: str
    method: str
    rows: list[Row] = []
    summary: list[Row] = []

    @property
    def machines(self) -> str:
        names = (
            f"{row.machine['device']}, torch {row.machine['torch']}"
            for row in self.rows
            if row.machine
        )
        return "; ".join(dict.fromkeys(names))


def geometric_mean(name: str, rows: Sequence[Row], needed: int, bound: float | None) -> list[Row]:
    """It is held to `bound` only if all the rows that the target names were measured."""
    if not (ratios := [row.ratio for row in rows if row.ratio]):
        return []
    mean = statistics.geometric_mean(ratios)
    targets = [at_least("speed-up", mean, bound)] if bound and len(ratios) == needed else []
    return [Row(name, mean, f"geometric mean of {len(ratios)}", targets)]


def argument_parser(description: str | None, device: str | None = None) -> argparse.ArgumentParser:
    """A script may be for one `device` alone."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--device",
        choices=[device] if device else ["cpu", "cuda"],
        default=device or DEFAULT_DEVICE,
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/figures")
    parser.add_argument("--patience", type=float, default=400, help="seconds to wait for compiles")
    return parser


def this_machine(device: str) -> dict[str, str]:
    cpu = f"{cpu_name()}, {torch.get_num_threads()} threads"
    packages = ["transformers", *(["triton"] if device == "cuda" else [])]
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else cpu,
        "torch": str(torch.__version__),
        **{name: importlib.import_module(name).__version__ for name in packages},
        "host": cpu,
        "date": datetime.date.today().isoformat(),
    }


class Recorder:
    """Saves each row as it comes, in place of an earlier one of its name."""

    def __init__(
        self,
        name: str,
        table: Table,
        arguments: argparse.Namespace,
        summarise: Callable[[list[Row]], list[Row]] = lambda rows: [],
    ) -> None:
        self.path = arguments.out / f"{name}-{arguments.device}.json"
        self.table, self.summarise, self.failed = table, summarise, []
        self.machine = this_machine(arguments.device)
        arguments.out.mkdir(parents=True, exist_ok=True)
        if self.path.exists():
            table.rows = load(self.path).rows
        self.order = [row.name for row in table.rows]

    def reserve(self, names: Sequence[str]) -> None:
        """Fixes the order of rows that may come in another."""
        self.order += names

    def add(self, row: Row) -> None:
        row.machine = self.machine
        rows = {old.name: old for old in (*self.table.rows, row)}
        self.order = list(dict.fromkeys([*self.order, *rows]))
        self.table.rows = [rows[name] for name in self.order if name in rows]
        self.table.summary = self.summarise(self.table.rows)
        self.path.write_bytes(msgspec.json.format(msgspec.json.encode(self.table)) + b"\n")

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A failure becomes the row, and the run goes on to fail at its end."""
        try:
            yield
        except Exception as error:
            print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            self.failed.append(name)
            self.add(Row(name, failure=str(error) or repr(error)))

    def finish(self) -> None:
        show(self.table)
        draw(self.table, self.path.with_suffix(".svg"))
        if self.failed:
            raise SystemExit(f"Failed: {'; '.join(self.failed)}")


def load(path: Path) -> Table:
    return msgspec.json.decode(path.read_bytes(), type=Table)


def show(table: Table) -> None:
    print(f"\n{table.title} ({table.machines})")
    rows = [*table.rows, *table.summary]
    width = max((len(row.name) for row in rows), default=0)
    for row in rows:
        outcome = "FAILED" if row.ratio is None else f"{row.ratio:5.2f}x  {row.note}"
        print(f"{row.name:{width}}  {outcome}", *row.targets, sep=" | ", flush=True)
