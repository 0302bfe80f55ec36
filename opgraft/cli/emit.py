"""`opgraft emit`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli.arguments import Dims, Disable, Json, Model, Policy, Target, Tuning, parse_dims
from opgraft.cli.console import working


def emit(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write into.")],
    target: Target = "host",
    dialect: Annotated[
        str | None, typer.Option(help="torch or linalg: write the whole model as MLIR instead.")
    ] = None,
    policy: Policy = "profitable",
    disable: Disable = None,
    tuning: Tuning = None,
    dim: Dims = None,
    json: Json = False,
) -> None:
    """Write a target's kernels for a model, and their launch parameters in launch.json.

    They are WGSL, PTX, AMD code objects, C++ or MLIR, for fixed sizes. For a torch model, call
    opgraft.emit from Python.

    \b
    Example:
      opgraft emit model.onnx -o kernels --target mali-g715 --dim tokens=1
      opgraft emit model.onnx -o whole --target trainium2 --dialect linalg
    """
    with working("emit") as progress:
        from opgraft.aot import onnx_files
        from opgraft.pipeline.options import Options

        given = {"target": target, "policy": policy, "disable": disable, "tuning": tuning}
        sizes = parse_dims("emit", dim)
        emitted = onnx_files.emit(model, sizes, Options.parse(given), dialect, output, progress)
    typer.echo(emitted.to_json() if json else emitted)
