"""`opgraft explain`, `rewrite` and `library`. Their imports are late, so that --help is quick."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli.console import working

Model = Annotated[Path, typer.Argument(help="An ONNX file.")]
Target = Annotated[str, typer.Option(help="host, a built-in name, or the path of a TOML file.")]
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


def explain(
    model: Model,
    target: Target = "host",
    policy: Policy = "profitable",
    disable: Disable = None,
    standard_ops: StandardOps = False,
    json: Json = False,
) -> None:
    """Say what `rewrite` would graft, and why it would leave the rest.

    \b
    Example:
      opgraft explain model.onnx --policy always
    """
    with working("explain"):
        from opgraft.options import Options
        from opgraft.runtime.onnx import rewrite as api

        options = Options.parse({"target": target, "policy": policy, "disable": disable})
        report = api.explain(model, options, standard_ops)
    typer.echo(report.to_json() if json else report)


def rewrite(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    target: Target = "host",
    policy: Policy = "profitable",
    disable: Disable = None,
    standard_ops: StandardOps = False,
    json: Json = False,
) -> None:
    """Write an ONNX model with fused nodes. It also runs in stock onnxruntime.

    \b
    Example:
      opgraft rewrite model.onnx -o fast.onnx
    """
    with working("rewrite") as progress:
        from opgraft.runtime.onnx import rewrite as api

        report = api.rewrite(
            model,
            output,
            target=target,
            policy=policy,
            disable=disable or (),
            standard_ops=standard_ops,
            progress=progress,
        )
    typer.echo(report.to_json() if json else report)


def library(
    models: Annotated[list[Path], typer.Argument(help="Files that `rewrite` wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The library to write.")],
    target: Target = "host",
) -> None:
    """Write the onnxruntime custom-op library of rewritten models, for C++, C# or Java.

    \b
    Example:
      opgraft library fast.onnx -o libfast.so --target x86-avx2
    """
    with working("library") as progress:
        from opgraft.runtime.onnx.library import write_library

        ops = write_library(models, output, target=target, progress=progress)
    typer.echo(f"wrote {output}, with {len(ops)} op{'s' * (len(ops) > 1)}")
