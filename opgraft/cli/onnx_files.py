"""`opgraft explain`, `rewrite`, `verify` and `library`. Late imports keep --help quick."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import opgraft
from opgraft.cli.arguments import (
    Dims,
    Disable,
    Html,
    InputSets,
    Json,
    Policy,
    Seed,
    StandardOps,
    Target,
    Tuning,
    check_page_path,
    parse_dims,
)
from opgraft.cli.console import STATUSES, working

Rewritable = Annotated[Path, typer.Argument(help="An ONNX file, or a .pt2 file from torch.export.")]


def explain(
    model: Rewritable,
    target: Target = "host",
    policy: Policy = "profitable",
    disable: Disable = None,
    tuning: Tuning = None,
    standard_ops: StandardOps = False,
    json: Json = False,
    html: Html = None,
) -> None:
    """Say what `rewrite` would graft, and why it would leave the rest.

    \b
    Example:
      opgraft explain model.onnx --policy always --html report.html
    """
    check_page_path("explain", html, model)
    with working("explain"):
        report = opgraft.explain(
            model,
            target=target,
            policy=policy,
            disable=disable or (),
            tuning=tuning,
            standard_ops=standard_ops,
        )
        if html:
            report.to_html(html)
    typer.echo(report.to_json() if json else report)


def rewrite(
    model: Rewritable,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    target: Target = "host",
    policy: Policy = "profitable",
    disable: Disable = None,
    tuning: Tuning = None,
    standard_ops: StandardOps = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Run `verify` first, and write only if it passes.")
    ] = False,
    inputs: InputSets = None,
    dim: Dims = None,
    seed: Seed = 0,
    json: Json = False,
    html: Html = None,
) -> None:
    """Write a model with fused ops. An ONNX file still runs in stock onnxruntime.

    \b
    Example:
      opgraft rewrite model.onnx -o fast.onnx --verify
    """
    check_page_path("rewrite", html, model, output)
    with working("rewrite") as progress:
        report = opgraft.rewrite(
            model,
            output,
            target=target,
            policy=policy,
            disable=disable or (),
            tuning=tuning,
            standard_ops=standard_ops,
            verify=verify,
            inputs=inputs or None,
            dims=parse_dims("rewrite", dim),
            seed=seed,
            progress=progress,
        )
        if html:
            report.to_html(html)
    typer.echo(report.to_json() if json else report)
    if verify and not json:  # A long report has scrolled its own note away.
        typer.echo(f"\nVerified, and written to {output}.")


def verify(
    original: Annotated[Path, typer.Argument(help="The ONNX file that is taken to be right.")],
    other: Annotated[Path, typer.Argument(help="The one to check, whoever optimised it.")],
    inputs: InputSets = None,
    dim: Dims = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Check that two ONNX models agree up to rounding.

    Exit status 1 says that they do not, and 3 that the check cannot judge.

    \b
    Example:
      opgraft verify model.onnx fast.onnx --dim tokens=40
    """
    with working("verify") as progress:
        from opgraft.verify.onnx.files import Pair

        verdict = Pair(original, other, inputs, parse_dims("verify", dim), seed, progress).verdict()
    typer.echo(verdict.to_json() if json else verdict)
    raise typer.Exit(STATUSES[verdict.outcome])


def library(
    models: Annotated[list[Path], typer.Argument(help="Files that `rewrite` wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The library to write.")],
    target: Target = "host",
    tuning: Tuning = None,
) -> None:
    """Write the onnxruntime custom-op library of rewritten models, for C++, C# or Java.

    \b
    Example:
      opgraft library fast.onnx -o libfast.so --target x86-avx2
    """
    with working("library") as progress:
        from opgraft.common.messages import counted
        from opgraft.integrations.onnxruntime.sessions import write_library

        ops = write_library(models, output, target=target, tuning=tuning, progress=progress)
    typer.echo(f"wrote {output}, with {counted(len(ops), 'op')}")
