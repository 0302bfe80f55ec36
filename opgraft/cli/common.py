"""What commands share: arguments, progress on a terminal, and one line for bad input."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, NoReturn

import typer

Model = Annotated[Path, typer.Argument(help="An ONNX file.")]
Target = Annotated[str, typer.Option(help="host, vulkan, a built-in name, or a TOML file.")]
Policy = Annotated[str, typer.Option(help="profitable, or always: graft whatever is legal.")]
Disable = Annotated[
    list[str] | None, typer.Option(help="A pattern to leave as it is. May be given again.")
]
StandardOps = Annotated[
    bool,
    typer.Option(
        "--standard-ops",
        help="Use opset 23's RMSNormalization and RotaryEmbedding, and nothing of ours.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Html = Annotated[Path | None, typer.Option(help="Also write the report as a page, to this file.")]
Inputs = Annotated[
    Path | None, typer.Option(help="An .npz file of inputs, by name. Any others are made up.")
]
InputSets = Annotated[
    list[Path] | None,
    typer.Option(
        help="An .npz file of inputs, by name. Any others are made up. May be given again."
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=SIZE", help="The size of a dynamic axis. May be given again."),
]
Seed = Annotated[int, typer.Option(min=0, help="For the inputs that are made up.")]
Tuning = Annotated[Path | None, typer.Option(help="A file that `tune` wrote.")]
STATUSES = {"agree": 0, "differ": 1, "cannot judge": 3}
"""2 is for bad input."""


def parse_dims(command: str, dims: list[str] | None) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in dims or ():
        name, _, size = (part.strip() for part in text.rpartition("="))
        if not name or not size.isdecimal():
            fail(command, f"--dim {text!r}: write a name and a size, as in --dim tokens=8")
        if sizes.setdefault(name, int(size)) != int(size):
            fail(command, f"--dim gives {name!r} two sizes")
    return sizes


def check_page_path(command: str, page: Path | None, *models: Path) -> None:
    """Before any long work, and so that a page never takes a model's place."""
    if page is None:
        return
    if page.is_dir():
        fail(command, f"--html {page}: it is a folder. Name a file, such as report.html")
    if not page.parent.is_dir():
        fail(command, f"--html {page}: there is no folder {page.parent}")
    is_model = page.suffix.lower() in (".onnx", ".pt2")
    if is_model or page.resolve() in (model.resolve() for model in models):
        fail(command, f"--html {page}: that is a model's name. Give another, such as report.html")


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
        raise typer.Exit(
            STATUSES["cannot judge" if isinstance(error, CannotJudge) else "differ"]
        ) from None
    except OSError as error:
        fail(command, f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, BuildError, Unavailable) as error:
        fail(command, str(error))


@contextlib.contextmanager
def working(command: str) -> Iterator[Callable[[str], object]]:
    """The same, and gives a function that shows the current step."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    console.quiet = not console.is_terminal
    with exit_statuses(command), console.status("working") as status:
        yield lambda step: status.update(Text(step))
