"""The `opgraft` command."""

from __future__ import annotations

import typer

from opgraft.cli.onnx_files import bench, emit, explain, library, rewrite, tune, verify
from opgraft.cli.opt import opt
from opgraft.cli.targets import plan, targets

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
for command in (bench, explain, rewrite, verify, library, plan, targets, tune, emit, opt):
    app.command()(command)


@app.callback()
def main() -> None:
    """Finds the layers that general compilers run badly and grafts fused kernels in their place."""
