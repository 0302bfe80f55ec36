"""Shares a time budget out among a model's sites, and adds their entries to the tuning file."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import numbers
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import filelock
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from opgraft.autotune.search import CannotTune, search
from opgraft.autotune.sites import Site
from opgraft.autotune.summary import TunedSite, TuningReport
from opgraft.common.staging import staging_for, write_files
from opgraft.lowering.tuning.file import Entry, Tuning, load_tuning
from opgraft.pipeline.options import Options
from opgraft.runtime.cpp_build import cache_folder, writing_to_cache

FindSites = Callable[[Options], Sequence[Site]]
"""The ops that a kernel can run, merged as they are under these options."""

_FEW = 10
_SPARE_SHARE = 0.25
"""Of one site's time, kept for the parts of merged ops that lose."""


def run(
    find_sites: FindSites, options: Options, output: str | os.PathLike[str], budget: float
) -> TuningReport:
    """The budget runs from when the sites are found. Each entry is saved as soon as it is made."""
    if not isinstance(budget, numbers.Real) or not 0 < budget < float("inf"):
        raise ValueError(f"the budget is {budget!r}: give a number of seconds above 0")
    path = Path(output).expanduser()
    # Before any long work. Only a tuning file is ever replaced, so no model or data can be.
    with staging_for(path, {}), _locked(path):
        _stored(path)
    console = Console(stderr=True)
    text = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), text)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("finding the sites", total=None)
        if not (sites := _worth_timing(find_sites, options)):
            raise ValueError("the model has no site that the tuner can time: `explain` says why")

        def show(step: str, spent: float) -> None:
            bar.update(task, description=step, completed=spent, total=budget)

        tuner = _Tuner(path, budget, show)
        # When a merged op loses, its parts take its place, and are tuned in turn.
        while tuner.tune_all(sites) and time.monotonic() < tuner.deadline:
            tuning = Tuning().with_entries(site.entry for site in tuner.tuned)
            sites = _worth_timing(find_sites, dataclasses.replace(options, tuning=tuning))
    add_entries(path, [])  # The file exists even if no site got an entry.
    if rushed := sum(site.timed < _FEW and not site.exhausted for site in tuner.tuned):
        tuner.notes.append(
            f"A larger budget may find more: {rushed} of them got under {_FEW} candidates."
        )
    return TuningReport(
        str(path), round(time.monotonic() - tuner.started, 1), tuner.tuned, tuner.notes
    )


def _worth_timing(find_sites: FindSites, options: Options) -> list[Site]:
    """Leaves out the sites that would stay the host's, however fast they are alone."""
    sites = (site for site in find_sites(options) if site.spaces)
    always = options.policy == "always"
    return [s for s in sites if s.untuned.can_be_timed or s.untuned.profitable or always]


class _Tuner:
    def __init__(self, path: Path, budget: float, show: Callable[[str, float], object]) -> None:
        self._path, self._show, self.started = path, show, time.monotonic()
        self.deadline, self._seen = self.started + budget, set[tuple[bytes, int]]()
        self.tuned, self.notes = list[TunedSite](), list[str]()

    def tune_all(self, sites: Sequence[Site]) -> bool:
        """Those that read the most go first. Says whether an original won."""
        alike: dict[tuple[bytes, int], list[Site]] = {}
        for site in sites:
            alike.setdefault((site.key.text, site.tokens), []).append(site)
        groups = [group for key, group in alike.items() if key not in self._seen]
        groups.sort(key=lambda group: -len(group) * group[0].operand_bytes)
        self._seen |= alike.keys()
        model_bytes, before = sum(site.operand_bytes for site in sites), len(self.tuned)
        for index, group in enumerate(groups):
            now, left = time.monotonic(), len(groups) - index
            if now >= self.deadline and self.tuned:
                self.notes.append(f"The budget ran out with {left} of the problems not timed.")
                break
            deadline = now + (self.deadline - now) / (left + _SPARE_SHARE)
            self._tune(group, model_bytes, deadline, f"{index + 1} of {len(groups)}")
        return any(site.entry.faster == "original" for site in self.tuned[before:])

    def _tune(self, group: Sequence[Site], model_bytes: int, deadline: float, place: str) -> None:
        site = group[0]
        name = f"{site.op.pattern()} at {site.location}"

        def show(timed: int) -> None:
            step = f"problem {place}, {site.op.pattern()}: {timed} timed"
            self._show(step, time.monotonic() - self.started)

        show(0)
        if not site.is_on_its_device and not self.tuned:
            self._warn(f"The entries are for {site.target.name}, and this is another device.")
        try:
            with site.bench(site.copies(model_bytes)) as bench:
                found = search(site, bench, deadline, show)
        except CannotTune as cause:
            return self._warn(f"The {name} has no entry: {cause}")
        add_entries(self._path, [found.entry])
        at = "" if site.problem.static_tokens else f", with a row count of {site.tokens}"
        subject = (site.location, site.op.describe() + at, len(group))
        self.tuned.append(TunedSite(*subject, found.entry, found.timed, found.exhausted))
        if found.wrong:
            dropped = f"{len(found.wrong)} candidates of the {name} were wrong, and are dropped"
            self._warn(f"{dropped}. The first is {found.wrong[0]}")
        if found.unbuilt:
            self.notes.append(f"{found.unbuilt} candidates of the {name} did not compile.")
        return None

    def _warn(self, note: str) -> None:
        warnings.warn(f"opgraft: {note}", stacklevel=1)
        self.notes.append(note)


def add_entries(path: Path, entries: Iterable[Entry]) -> None:
    with _locked(path):
        write_files({path.resolve(): _stored(path).with_entries(entries).to_json().encode()}, {})


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """In the cache, so that no lock file is left in the user's repository."""
    name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
    with writing_to_cache():
        lock = filelock.FileLock(cache_folder() / "locks" / name)
        held = lock.acquire()
    with held:
        yield


def _stored(path: Path) -> Tuning:
    return load_tuning(path) if path.exists() and path.stat().st_size else Tuning()
