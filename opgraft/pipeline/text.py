"""Runs passes on IR text, with no host."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.parser import Parser
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from opgraft.ir.module import new_context, verify
from opgraft.passes import PASSES
from opgraft.pipeline.lower import Fuse, Lower
from opgraft.pipeline.options import require_known

_PASSES: tuple[type[ModulePass], ...] = (*PASSES, Fuse, Lower)
_PASSES_BY_NAME = {kind.name: kind for kind in _PASSES}


def run_passes(text: str, file_name: str, pipeline: str) -> Iterator[tuple[str, str]]:
    """The name of each step, parsing first, with the IR after it."""
    passes = _parse_passes(pipeline)
    context = new_context()
    module = Parser(context, text, file_name).parse_module()
    verify(module)
    yield "parsing", str(module)
    for graph_pass in passes:
        graph_pass.apply(context, module)
        verify(module)
        yield graph_pass.name, str(module)


def _parse_passes(pipeline: str) -> list[ModulePass]:
    try:
        specs = list(parse_pipeline(pipeline))
    except ArgSpecParseError:
        example = 'canonicalize,lower{target="my/card.toml" policy=always}'
        raise ValueError(f"cannot read {pipeline!r}: write passes like {example}") from None
    require_known("pass", [spec.name for spec in specs], _PASSES_BY_NAME)
    return [_PASSES_BY_NAME[spec.name].from_spec(spec) for spec in specs]
