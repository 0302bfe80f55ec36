"""What commands share: arguments, and one line for bad input."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NoReturn

import typer

Target = Annotated[
    str, typer.Option(help="`host` for this machine, vulkan, a built-in name, or a TOML file.")
]
Policy = Annotated[str, typer.Option(help="profitable, or always: graft whatever is legal.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Tuning = Annotated[Path | None, typer.Option(help="A file that `tune` wrote.")]
STATUSES = {"agree": 0, "differ": 1, "cannot judge": 3}
"""2 is for bad input."""


def fail(command: str, message: str) -> NoReturn:
    typer.echo(f"opgraft {command}: {' '.join(message.split())}", err=True)
    raise typer.Exit(2)


@contextlib.contextmanager
def exit_statuses(command: str) -> Iterator[None]:
    """Turns errors into one line and a status."""
    from opgraft.common.extras import Unavailable
    from opgraft.runtime.cpp_build import BuildError
    from opgraft.verify.verdict import CannotJudge, NotEquivalent

    # Its warnings about a broken file would come before our own line.
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    try:
        yield
    except NotEquivalent as error:
        typer.echo(f"opgraft {command}: {error}", err=True)
        outcome = "cannot judge" if isinstance(error, CannotJudge) else "differ"
        raise typer.Exit(STATUSES[outcome]) from None
    except OSError as error:
        fail(command, f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, BuildError, Unavailable) as error:
        fail(command, str(error))
