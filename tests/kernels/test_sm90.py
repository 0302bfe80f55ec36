import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from opgraft.lowering.catalog import load_target

PROGRAM = Path(__file__).parents[1] / "support" / "compile_for_sm90.py"


KERNELS = {
    "linear": {"multiply_sum", "matrix_units"},
    "merged": {"multiply_sum", "matrix_units"},
    "rms_norm": {"rms_norm"},
    "rope": {"rotate_rows"},
    "router": {"split_terms", "add_slices"},
    "pointwise_conv": {"conv_pixels"},
}


@pytest.mark.parametrize("group", KERNELS)
def test_planned_kernels_compile_for_an_h100_and_fit_it(group):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, PROGRAM, group]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = [json.loads(line) for line in run.stdout.splitlines()]

    assert {kernel["kernel"] for kernel in kernels} == KERNELS[group]
    for kernel in kernels:
        ptx = kernel.pop("ptx")
        assert kernel["shared"] <= load_target("h100").limits.shared_bytes, kernel
        name, x = kernel["kernel"], kernel["types"][0]
        assert (".tf32" in ptx) == (name == "split_terms" and x == "torch.float16"), kernel
        multiplies = name in ("matrix_units", "split_terms", "conv_pixels") and x != "torch.float32"
        assert ("mma." in ptx or "mma_async" in ptx) == multiplies, kernel
        before_wait, waits, _ = ptx.partition("griddepcontrol.wait")
        assert waits, kernel
        assert not any(op in before_wait for op in ("ld.global", "st.global", "cp.async")), kernel
        # Scalar loads of an aligned activation cost two thirds of the speed. A bias may use them.
        main_loop = ptx.partition("shfl")[0].partition("mma")[0]
        assert not (kernel["aligned"] and re.search(r"ld\.global\.b16", main_loop)), kernel
