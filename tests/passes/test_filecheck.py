"""Runs each .mlir file through the passes on its RUN line, and checks the result with FileCheck."""

import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from opgraft.cli import app

FILES = sorted(Path(__file__).parent.glob("*.mlir"))


def opt(text, passes):
    run = CliRunner().invoke(app, ["opt", "--passes", passes], input=text)
    assert run.exit_code == 0, run.output
    return run.stdout


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_file(file):
    text = file.read_text()
    passes = text.splitlines()[0].removeprefix("// RUN: ")
    output = opt(text, passes)
    command = [sys.executable, "-m", "filecheck", file]
    check = subprocess.run(command, input=output, capture_output=True, text=True)
    assert check.returncode == 0, check.stdout + check.stderr
    assert opt(output, passes) == output, "its own output must parse, and change no further"
