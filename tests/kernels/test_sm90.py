import json
import os
import re
import subprocess
import sys
from pathlib import Path

from opgraft.lowering.catalog import load_target

PROGRAM = Path(__file__).parents[1] / "support" / "compile_for_sm90.py"


def test_planned_kernels_compile_for_an_h100_and_fit_it():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run([sys.executable, PROGRAM], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = [json.loads(line) for line in run.stdout.splitlines()]

    assert {kernel["kernel"] for kernel in kernels} == {"multiply_sum", "matrix_units", "norm_rows"}
    for kernel in kernels:
        ptx = kernel.pop("ptx")
        assert kernel["shared"] <= load_target("h100").limits.shared_bytes, kernel
        assert ".tf32" not in ptx, kernel
        assert ("mma." in ptx or "mma_async" in ptx) == (kernel["kernel"] == "matrix_units"), kernel
        before_wait, waits, _ = ptx.partition("griddepcontrol.wait")
        assert waits, kernel
        assert not any(op in before_wait for op in ("ld.global", "st.global", "cp.async")), kernel
        # Scalar loads of an aligned activation cost two thirds of the speed. A bias may use them.
        main_loop = ptx.partition("shfl")[0].partition("mma")[0]
        assert not (kernel["aligned"] and re.search(r"ld\.global\.b16", main_loop)), kernel
