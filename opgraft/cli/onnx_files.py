"""The commands that take an ONNX file or a saved program. Late imports keep --help quick."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

import opgraft
from opgraft.cli.common import STATUSES, Json, Policy, Target, Tuning, exit_statuses, fail

Rewritable = Annotated[
    Path, typer.Argument(help="An ONNX file, a folder of onnxruntime-genai, or a .pt2 file.")
]
Model = Annotated[Path, typer.Argument(help="An ONNX file.")]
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
Sites = Annotated[bool, typer.Option("--sites", help="List every site, not one screen of them.")]
Kernels = Annotated[
    bool, typer.Option("--kernels", help="List every site with its kernel's parameters.")
]


def bench(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or a folder of onnxruntime-genai.")],
    inputs: Inputs = None,
    dim: Dims = None,
    seed: Seed = 0,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For both sessions. By default, one for each core.")
    ] = None,
    budget: Annotated[float, typer.Option(min=0, help="About how many seconds to time.")] = 10,
    target: Target = "host",
    policy: Policy = "profitable",
    disable: Disable = None,
    tuning: Tuning = None,
    json: Json = False,
    html: Html = None,
) -> None:
    """Time a model beside its rewrite in onnxruntime, after a check that they agree.

    A model with a cache gets one new token, unless you give sizes. Exit status 1 says that the
    results differ. For a torch model, call opgraft.benchmark from Python.

    \b
    Example:
      opgraft bench model.onnx --dim past_sequence_length=500 --html bench.html
    """
    _check_page_path("bench", html, model)
    with _working("bench") as progress:
        result = opgraft.benchmark(
            model,
            *filter(None, [inputs]),
            dims=_parse_dims("bench", dim),
            seed=seed,
            threads=threads,
            budget=budget,
            target=target,
            policy=policy,
            disable=disable or (),
            tuning=tuning,
            progress=progress,
        )
        if html:
            result.to_html(html)
    typer.echo(result.to_json() if json else result)


def explain(
    model: Rewritable,
    target: Target = "host",
    policy: Policy = "profitable",
    disable: Disable = None,
    tuning: Tuning = None,
    standard_ops: StandardOps = False,
    sites: Sites = False,
    kernels: Kernels = False,
    json: Json = False,
    html: Html = None,
) -> None:
    """Say what `rewrite` would graft, and why it would leave the rest.

    \b
    Example:
      opgraft explain model.onnx --policy always --html report.html
    """
    _check_page_path("explain", html, model)
    with _working("explain"):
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
    typer.echo(report.to_json() if json else report.to_text(sites=sites, kernels=kernels))


def rewrite(
    model: Rewritable,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The file to write, or a new folder.")
    ],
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
    sites: Sites = False,
    kernels: Kernels = False,
    json: Json = False,
    html: Html = None,
) -> None:
    """Write a model with fused ops. An ONNX file still runs in stock onnxruntime.

    \b
    Example:
      opgraft rewrite model.onnx -o fast.onnx --verify
      opgraft rewrite genai-folder -o fast-folder
    """
    _check_page_path("rewrite", html, model, output)
    with _working("rewrite") as progress:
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
            dims=_parse_dims("rewrite", dim),
            seed=seed,
            progress=progress,
        )
        if html:
            report.to_html(html)
    if json or report.fused or sites or kernels:
        typer.echo(report.to_json() if json else report.to_text(sites=sites, kernels=kernels))
    if not json:
        from opgraft.report.text import why_nothing

        done = "Verified, and written" if verify else "Written"
        nothing = f"Nothing to graft, so {output} is no faster than {model}: {why_nothing(report)}."
        typer.echo(f"{done} to {output}." if report.fused else nothing)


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
    with _working("verify") as progress:
        from opgraft.verify.onnx.files import Pair

        dims = _parse_dims("verify", dim)
        verdict = Pair(original, other, inputs, dims, seed, progress).verdict()
    typer.echo(verdict.to_json() if json else verdict)
    raise typer.Exit(STATUSES[verdict.outcome])


def library(
    models: Annotated[list[Path], typer.Argument(help="Files that `rewrite` wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The library to write.")],
    target: Annotated[
        list[str] | None,
        typer.Option(
            help="A built-in name or a TOML file, if not this machine. It may be repeated."
        ),
    ] = None,
    tuning: Tuning = None,
) -> None:
    """Write the onnxruntime custom-op library of rewritten models, for C++, C# or Java.

    It also has kernels for the wider instruction sets, and takes the widest that the CPU runs.

    \b
    Example:
      opgraft library fast.onnx -o libfast.so --target x86-avx2
    """
    with _working("library") as progress:
        from opgraft.common.messages import counted
        from opgraft.integrations.onnxruntime.sessions import carried_targets, write_library

        names = target or ["host"]
        ops = write_library(models, output, target=names, tuning=tuning, progress=progress)
        carried = dict.fromkeys(descriptor.name for descriptor, _ in carried_targets(names))
    typer.echo(f"wrote {output}, with {counted(len(ops), 'op')}")
    if len(carried) > 1:
        typer.echo(f"It has kernels for {', '.join(carried)}.", err=True)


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
    with _working("emit") as progress:
        from opgraft.aot import onnx_files
        from opgraft.pipeline.options import Options

        given = {"target": target, "policy": policy, "disable": disable, "tuning": tuning}
        sizes = _parse_dims("emit", dim)
        emitted = onnx_files.emit(model, sizes, Options.parse(given), dialect, output, progress)
    typer.echo(emitted.to_json() if json else emitted)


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
        from opgraft.autotune import onnx_sites
        from opgraft.pipeline.options import Options

        options = Options.parse({"target": target, "policy": policy, "disable": disable})
        report = onnx_sites.tune(model, inputs, _parse_dims("tune", dim), options, output, budget)
    typer.echo(report.to_json() if json else report)


def _parse_dims(command: str, dims: list[str] | None) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in dims or ():
        name, _, size = (part.strip() for part in text.rpartition("="))
        if not name or not size.isdecimal():
            fail(command, f"--dim {text!r}: write a name and a size, as in --dim tokens=8")
        if sizes.setdefault(name, int(size)) != int(size):
            fail(command, f"--dim gives {name!r} two sizes")
    return sizes


def _check_page_path(command: str, page: Path | None, *models: Path) -> None:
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


@contextlib.contextmanager
def _working(command: str) -> Iterator[Callable[[str], object]]:
    """`exit_statuses`, which also gives a function that shows the current step."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    console.quiet = not console.is_terminal
    with exit_statuses(command), console.status("working") as status:
        yield lambda step: status.update(Text(step))
