"""A saved program holds its calls' specs, so those of each version must keep running."""

import json
from pathlib import Path

import pytest
import torch
from devices import TRITON_DEVICE
from launching import run_expansion

from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.ir.fused import FUSED_OPS
from opgraft.runtime.specs import decode

LINES = (Path(__file__).parent / "version_1" / "calls.jsonl").read_text("utf-8").splitlines()


def made_up(dtype, shape):
    values = torch.randn(shape) / 4 if "f" in dtype else torch.ones(shape)
    return values.to(TORCH_DTYPES[dtype])


@pytest.mark.parametrize("call", [*map(json.loads, LINES)], ids=lambda call: call["op"])
def test_a_call_of_version_1(call):
    kernels = call["spec"]["schedule"]["kernels"]
    device = "cpu" if kernels == "cpu" else TRITON_DEVICE
    operands = [made_up(*operand).to(device) for operand in call["operands"]]
    kind, spec = FUSED_OPS[call["op"]], json.dumps(call["spec"] | {"fallback": False})
    results = getattr(torch.ops.opgraft, call["op"])(operands, spec)
    expected = run_expansion(kind, decode(kind, spec)[0], operands)
    # On a GPU each of the softmax's weights is rounded to bf16, and they add up to 1.
    rounds_weights = call["op"] == "decode_attention" and kernels == "triton"
    bounds = {"atol": 2**-8 * float(operands[-1].abs().max()), "rtol": 2**-7}
    torch.testing.assert_close(results, expected, **(bounds if rounds_weights else {}))
