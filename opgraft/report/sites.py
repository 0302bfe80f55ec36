"""The places where a pattern was found, or nearly, and their names in alike layers."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from xdsl.dialects.builtin import ModuleOp

from opgraft.ir.fused import FusedOp
from opgraft.ir.host import Host, Location
from opgraft.ir.module import ops_of
from opgraft.ir.op import Op, Remark
from opgraft.ir.schedule import Schedule

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Site(msgspec.Struct, frozen=True):
    """One place in a graph where a pattern was found, or nearly."""

    pattern: str
    """Its name, such as `linear`."""
    location: str
    """The module path and the source line: `layers.0.mlp.up_proj (modeling_llama.py:184)`."""
    fused: bool
    """Whether it was grafted."""
    reason: str
    """Why it was or was not."""
    schedule: Schedule | None
    """The kernels that run it, with their parameters."""
    problem: str | None
    """Its operands. None for a near miss, which is listed but not counted as found."""
    launch: str = ""
    """All that its kernel computes, if that is more than this site."""

    @property
    def verdict(self) -> str:
        return "grafted" if self.fused else "left" if self.problem else "near miss"


def sites_of(module: ModuleOp, host: Host, disabled: Collection[str]) -> list[Site]:
    def site(op: Op[Any], remark: Remark) -> Site:
        schedule = None if remark.pattern in disabled else op.schedule
        return Site(
            pattern=remark.pattern,
            location=str(host.locate(remark.at) if remark.at else Location()),
            fused=schedule is not None,
            reason=remark.reason,
            schedule=schedule,
            problem=remark.problem,
            launch=_launch(op) if schedule and isinstance(op, FusedOp) else "",
        )

    return [site(op, remark) for op in ops_of(module) for remark in op.remarks or ()]


def _launch(op: FusedOp[Any]) -> str:
    sites = added_up(remark.pattern for remark in op.site_remarks())
    if extras := op.extras():
        return f"{sites}, with {extras}"
    return sites if op.site_remarks()[1:] else ""


def added_up(patterns: Iterable[str]) -> str:
    """`rms_norm + 3 linear`."""
    counts = Counter(patterns).items()
    return " + ".join(f"{count} {name}".removeprefix("1 ") for name, count in counts)


def any_layer(location: str) -> str:
    """`layers.*.mlp (modeling.py:184)`."""
    path, space, source = location.partition(" ")
    return _LAYER_NUMBER.sub("*", path) + space + source


def grouping_key(site: Site) -> str:
    """Equal for sites that differ only in the numbers in their module paths."""
    return repr(msgspec.structs.replace(site, location=any_layer(site.location)))


def stack_of(location: str) -> tuple[str, int] | None:
    """The outermost list of layers that it lies in, and its place there: `("layers", 3)`."""
    if not (number := _LAYER_NUMBER.search(location.partition(" ")[0])):
        return None
    return location[: number.start()], int(number.group())


def ranges(numbers: Iterable[int]) -> str:
    """`0-2, 5`."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends)


def folded(locations: Sequence[str]) -> str:
    """Locations that differ only in their numbers, as one: `layers.[0-29].mlp`."""
    path, space, source = locations[0].partition(" ")
    columns = zip(*(_LAYER_NUMBER.findall(x.partition(" ")[0]) for x in locations), strict=False)
    texts = (f"[{ranges(map(int, c))}]" if len(set(c)) > 1 else c[0] for c in columns)
    return _LAYER_NUMBER.sub(lambda number: next(texts, number.group()), path) + space + source


def braced(given: Iterable[str]) -> str:
    """Module paths, with what they share written once: `mlp.{gate, up}`."""
    paths = list(dict.fromkeys(given))
    parents = {path[: dot.start()] for path in paths for dot in re.finditer(r"\.", path)}
    paths = [path for path in paths if path not in parents]
    if len(paths) == 1:
        return paths[0]
    parts, shared = [path.split(".") for path in paths], 0
    while len({tuple(part[: shared + 1]) for part in parts}) == 1:
        shared += 1
    rests = ", ".join(".".join(part[shared:]) for part in parts)
    return f"{'.'.join(parts[0][:shared])}.{{{rests}}}" if shared else rests


def schedule_lines(site: Site) -> Iterator[str]:
    if site.schedule and site.schedule.storage:
        yield f"weights stored as {'; '.join(dict.fromkeys(map(str, site.schedule.storage)))}"
    for variant in site.schedule.variants if site.schedule else ():
        yield f"{f'tokens <= {variant.max_tokens}: ' if variant.max_tokens else ''}{variant}"
