"""Runs the `opgraft` command in this process."""

from typer.testing import CliRunner

from opgraft.cli import app


def invoke(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)])


def assert_refused(result, cause):
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert cause in line
