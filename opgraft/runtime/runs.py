"""A run: consecutive grafted calls on a CPU, and the views between them, as data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import torch
from msgspec import Struct
from msgspec.structs import replace

from opgraft.runtime.specs import Tensors

Argument = int | str | None | list[int | str]
"""A text is the name of a dynamic size."""
Launch = Callable[[str, Tensors, str], Tensors]
"""As `run_in_place`: from a pattern, its operands and its spec, to its fresh results."""


class Call(Struct, tag=True, array_like=True):
    reads: list[str]
    makes: list[str]
    pattern: str
    spec: str


class View(Struct, tag=True, array_like=True):
    reads: list[str]
    makes: list[str]
    op: str
    """Of ATen, with its overload."""
    arguments: list[Argument]
    item: int | None
    """Which of its results, if it has many."""

    def taken(self, values: dict[str, Any]) -> torch.Tensor:
        name, overload = self.op.split(".")
        op = getattr(getattr(torch.ops.aten, name), overload)
        result = op(values[self.reads[0]], *_renamed(self.arguments, values.__getitem__))
        return result if self.item is None else result[self.item]  # type: ignore[no-any-return]


class Run(Struct):
    inputs: list[str]
    """Tensors and dynamic sizes."""
    steps: list[Call | View]
    results: list[str]

    @property
    def spec(self) -> str:
        return msgspec.json.encode(self).decode()

    def evaluate(self, inputs: Sequence[Any], launch: Launch) -> Tensors:
        """Step by step. It keeps a value no longer than it is needed."""
        values = dict(zip(self.inputs, inputs, strict=True))
        last = {name: step for step in self.steps for name in (*step.reads, *step.makes)}
        for step in self.steps:
            if isinstance(step, View):
                values[step.makes[0]] = step.taken(values)
            else:
                operands = [values[name] for name in step.reads]
                values.update(
                    zip(step.makes, launch(step.pattern, operands, step.spec), strict=True)
                )
            for name in {*step.reads, *step.makes}.difference(self.results):
                if last[name] is step:
                    del values[name]
        return [values[name] for name in self.results]

    def renamed_steps(self, names: Sequence[str], prefix: str) -> Iterator[Call | View]:
        """For a longer run. Its inputs and results get `names`, and the rest get `prefix`."""
        shared = dict(zip([*self.inputs, *self.results], names, strict=True))

        def rename(name: str) -> str:
            return shared.get(name, prefix + name)

        for step in self.steps:
            if isinstance(step, View):
                step = replace(step, arguments=_renamed(step.arguments, rename))
            yield replace(step, reads=[*map(rename, step.reads)], makes=[*map(rename, step.makes)])


@functools.lru_cache(maxsize=256)
def decode(spec: str) -> Run:
    return msgspec.json.decode(spec, type=Run)


def _renamed(argument: Any, rename: Callable[[str], Any]) -> Any:
    if isinstance(argument, list):
        return [_renamed(item, rename) for item in argument]
    return rename(argument) if isinstance(argument, str) else argument
