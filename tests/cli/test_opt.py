import subprocess
import sys

import pytest
from commands import assert_refused
from typer.testing import CliRunner

from opgraft.cli import app

LAYER = """\
%x = core.input : bf16[1, 8]
%w = core.input : bf16[8, 5]
%y = core.matmul %x, %w : bf16[1, 5]
core.output %y
"""


def opt(*arguments, text=None):
    return CliRunner().invoke(app, ["opt", *map(str, arguments)], input=text)


def test_it_prints_the_ir_after_each_pass():
    run = opt(
        "-p", "match-linear,lower{target=h100 policy=always}", "--print-after-all", text=LAYER
    )
    _, parsed, matched, lowered = run.stdout.split("// after ")
    assert parsed.startswith("parsing\n") and "core.matmul" in parsed
    assert matched.startswith("match-linear\n") and "fused.linear" in matched
    assert "schedule" not in matched
    assert lowered.startswith("lower\n") and "schedule" in lowered


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    file = tmp_path / "my layer.MLIR"
    file.write_text(LAYER, encoding="utf-8-sig", newline="\r\n")
    assert "core.matmul" in opt(file).stdout
    assert opt(file).stdout == opt(text=LAYER).stdout


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        (["missing.mlir"], None, "No such file"),
        (["-p", "fold"], LAYER, "unknown pass 'fold': use one of canonicalize, "),
        (["-p", "lower{"], LAYER, "cannot read 'lower{'"),
        (["-p", "lower"], LAYER, "target"),
        (["-p", "lower{target=h100 speed=9}"], LAYER, "speed"),
        (["-p", "lower{target=h300}"], LAYER, "unknown target 'h300'"),
        (["-p", "lower{target=host}"], LAYER, "`host` is detected"),
        ([], LAYER.replace("bf16[1, 5]", "bf16[]"), "core.matmul: returns bf16[1, 5]"),
        ([], "%x = core.input : bf16[2]\n%y = core.reshape %x : bf16[3]", "number of elements"),
        ([], b"\xff\xfe", "utf-8"),
        ([], LAYER.replace("core.matmul", "core.gemm"), "<stdin>:3:"),
        ([], LAYER.replace("%x, %w", "%x, %w {gamma = 2}"), "unknown field `gamma`"),
        ([], LAYER.replace("%x, %w", "%x"), "core.matmul: takes 2 or 3 operands"),
        ([], LAYER.replace("%x, %w", "%x, %v"), "3:22: SSA value used before"),
        ([], "%x = core.input : bf16[2]\n%y = core.add %x, %x : fp32[2]", "add a core.cast"),
        ([], "%x = core.input : bf16[2]\n%y = core.mean %x {axes = [1]} : bf16[1]", "out of range"),
        (
            [],
            LAYER.replace(
                "core.matmul %x, %w",
                'fused.linear %x, %w {layers = [{dtype = "bf16", weight_axes = "out_in"}]}',
            ),
            "weight bf16[8, 5] does not fit x bf16[1, 8]",
        ),
    ],
)
def test_bad_input_gives_one_line_and_exit_2(arguments, text, cause):
    assert_refused(opt(*arguments, text=text), cause)


def test_neither_the_package_nor_the_command_imports_a_host():
    program = (
        "import sys, opgraft, opgraft.cli, opgraft.pipeline.text\n"
        "print([name for name in ('torch', 'onnx', 'triton') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
