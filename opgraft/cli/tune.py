"""`opgraft tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli.arguments import Dims, Disable, Inputs, Json, Model, Policy, Target, parse_dims
from opgraft.cli.console import exit_statuses


def tune(
    model: Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The tuning file to write, or to add to.")
    ],
    budget: Annotated[float, typer.Option(help="About how many seconds to spend.")] = 120,
    target: Target = "host",
    policy: Policy = "profitable",
    disable: Disable = None,
    inputs: Inputs = None,
    dim: Dims = None,
    json: Json = False,
) -> None:
    """Time the kernels and the original of each site on this CPU, and write a tuning file.

    An entry is for exact sizes, so run it for each size that you serve. For a torch model, call
    opgraft.tune from Python.

    \b
    Example:
      opgraft tune model.onnx -o tuning.json --dim tokens=1 --budget 300
      opgraft rewrite model.onnx -o fast.onnx --tuning tuning.json
    """
    with exit_statuses("tune"):
        from opgraft.autotune import onnx_sites as api
        from opgraft.pipeline.options import Options

        options = Options.parse({"target": target, "policy": policy, "disable": disable})
        report = api.tune(model, inputs, parse_dims("tune", dim), options, output, budget)
    typer.echo(report.to_json() if json else report)
