"""A pattern of your own: Gemma 2's output head, which caps its logits, in one kernel."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import opgraft
from opgraft.extend import CannotRun, Choice, Problem, register_pattern


def capped_head(x, weight, cap: float):
    """The pattern, written as a model would write it."""
    return torch.tanh(F.linear(x, weight) / cap) * cap


def plan(problem: Problem, target) -> Choice:
    """Whether the kernels can run a site, with which parameters, and whether they should."""
    weight = problem.operands["weight"]
    if None in weight.shape or not weight.is_dense:
        raise CannotRun("its weight has a dynamic shape, or is not stored by rows")
    if target.kernels == "cpu":
        return Choice({}, pays=False, reason="Inductor's own loop caps the logits as fast")
    depth = min(triton.next_power_of_2(weight.shape[1]), 8 * target.limits.lanes)
    reason = "the logits are capped before they are stored"
    return Choice({"rows": 8, "depth": depth}, pays=True, reason=reason, max_tokens=1)


@triton.jit
def _capped_rows(
    x, weight, out, cap, outputs, INPUTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr
):
    tiles = tl.cdiv(outputs, ROWS)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    rows = (tl.program_id(0) % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((ROWS, DEPTH), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        columns = start + tl.arange(0, DEPTH)
        inside = (rows < outputs)[:, None] & (columns < INPUTS)
        values = tl.load(x + token * INPUTS + columns, columns < INPUTS, 0).to(tl.float32)
        sums += values * tl.load(weight + rows[:, None] * INPUTS + columns, inside, 0)
    # Near zero the exponential form of tanh would cancel, so a series takes over.
    z = tl.sum(sums, 1) / cap
    series = z * (1 + z * z * (-1 / 3 + z * z * (2 / 15 + z * z * (-17 / 315 + z * z * 62 / 2835))))
    capped = cap * tl.where(tl.abs(z) < 0.25, series, 1 - 2 / (tl.exp(2 * z) + 1))
    tl.store(out + token * outputs + rows, capped, rows < outputs)


def on_gpu(x, weight, cap, rows, depth, out):
    """Operands are contiguous, and `out` has the shape and type of the site's result."""
    outputs, inputs = weight.shape
    grid = (out.numel() // outputs * triton.cdiv(outputs, rows),)
    _capped_rows[grid](x, weight, out, cap, outputs, inputs, rows, depth)


def on_cpu(x, weight, cap, out):
    logits = opgraft.functional.linear(x.float(), weight)
    out.copy_(logits.div_(cap).tanh_().mul_(cap))


kernels = {"cpu": on_cpu, "triton": on_gpu}
register_pattern("capped_head", capped_head, planner=plan, kernels=kernels)

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    head = torch.nn.Linear(256, 1000, bias=False, device=device, dtype=torch.bfloat16)
    hidden = 20 * torch.randn(1, 256, device=device, dtype=torch.bfloat16)

    def model(x):
        return 30.0 * (head(x) / 30.0).tanh()

    print(opgraft.testing.assert_equivalent(model, hidden, expect={"capped_head": 1}))
