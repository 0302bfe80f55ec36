"""`opgraft explain`, `rewrite`, `verify` and `library`. Late imports keep --help quick."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli.console import fail, working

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
Inputs = Annotated[
    Path | None, typer.Option(help="An .npz file of inputs, by name. Any others are made up.")
]
Dims = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=SIZE", help="The size of a dynamic axis. May be given again."),
]
Seed = Annotated[int, typer.Option(min=0, help="For the inputs that are made up.")]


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
    verify: Annotated[
        bool, typer.Option("--verify", help="Run `verify` first, and write only if it passes.")
    ] = False,
    inputs: Inputs = None,
    dim: Dims = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Write an ONNX model with fused nodes. It also runs in stock onnxruntime.

    \b
    Example:
      opgraft rewrite model.onnx -o fast.onnx --verify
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
            verify=verify,
            inputs=inputs,
            dims=_sizes("rewrite", dim),
            seed=seed,
            progress=progress,
        )
    typer.echo(report.to_json() if json else report)


def verify(
    original: Annotated[Path, typer.Argument(help="The ONNX file that is taken to be right.")],
    other: Annotated[Path, typer.Argument(help="The one to check, whoever optimised it.")],
    inputs: Inputs = None,
    dim: Dims = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Check that two ONNX models agree up to rounding. Exit status 1 says that they do not.

    \b
    Example:
      opgraft verify model.onnx fast.onnx --dim tokens=40
    """
    with working("verify") as progress:
        from opgraft.runtime.onnx.verify.files import Pair

        verdict = Pair(original, other, inputs, _sizes("verify", dim), seed, progress).verdict()
    typer.echo(verdict.to_json() if json else verdict)
    raise typer.Exit(0 if verdict.equivalent else 1)


def _sizes(command: str, dims: list[str] | None) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in dims or ():
        name, _, size = (part.strip() for part in text.rpartition("="))
        if not name or not size.isdecimal():
            fail(command, f"--dim {text!r}: write a name and a size, as in --dim tokens=8")
        if sizes.setdefault(name, int(size)) != int(size):
            fail(command, f"--dim gives {name!r} two sizes")
    return sizes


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
