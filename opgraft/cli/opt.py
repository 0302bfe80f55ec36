"""`opgraft opt`: runs named passes on IR text."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli.common import fail


def opt(
    file: Annotated[Path, typer.Argument(help="IR text, or - for standard input.")] = Path("-"),
    passes: Annotated[
        str,
        typer.Option(
            "--passes",
            "-p",
            help="In order, with commas between: canonicalize, match-rope, match-pointwise-conv, "
            "match-rms-norm, match-linear, fuse{...}, lower{...}. The last two take "
            "target=NAME policy=profitable|always replayed=true|false.",
        ),
    ] = "",
    print_after_all: Annotated[
        bool, typer.Option("--print-after-all", help="Print the IR after each pass.")
    ] = False,
) -> None:
    """Run passes on IR text and print the result.

    \b
    Example:
      opgraft opt layer.mlir -p 'canonicalize,match-linear,lower{target=h100}'
    """
    # Imported here, so that --help answers at once.
    from xdsl.utils.exceptions import ParseError, VerifyException

    from opgraft.pipeline.text import run_passes

    name = "<stdin>" if file == Path("-") else str(file)
    try:
        data = sys.stdin.buffer.read() if file == Path("-") else file.read_bytes()
        stages = run_passes(data.decode("utf-8-sig"), name, passes)
        for step, text in stages:
            if print_after_all:
                typer.echo(f"// after {step}\n{text}")
    except ParseError as error:
        place = error.span.get_location()
        fail("opt", f"{place.file}:{place.line}:{place.col}: {error.msg}")
    except (VerifyException, UnicodeDecodeError, OverflowError) as error:
        fail("opt", f"{name}: {error}")
    except (OSError, ValueError) as error:
        fail("opt", str(error))
    if not print_after_all:
        typer.echo(text)
