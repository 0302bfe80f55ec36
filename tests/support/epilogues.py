"""Draws epilogues, and holds a kernel that ends in one to its op's expansion."""

import torch
from devices import DTYPES, device_of
from hypothesis import strategies as st
from launching import dtypes, laid_out, layouts, run_expansion, run_kernel

from opgraft.ir.activations import ACTIVATIONS
from opgraft.ir.fused.epilogue import Step


def draw_tensor(data, target, shape, dtype=None, values=None):
    """Small dyadic values, whose products sum exactly in any order."""
    values = torch.randint(-8, 9, shape) / 16 if values is None else values
    stored = values.to(device_of(target), DTYPES[dtype or data.draw(dtypes)])
    return laid_out(stored, data.draw(layouts))


def draw_epilogue(data, target, result_shape, channels):
    """The steps, and their operands."""
    kinds = st.sampled_from(["add", "sub", "mul", "over_root", *ACTIVATIONS])
    steps, operands = [], []
    for kind in data.draw(st.lists(kinds, max_size=3)):
        steps.append(Step(kind, data.draw(dtypes), 0.25 if kind == "over_root" else 0.0))
        if steps[-1].has_operand:
            shape = data.draw(st.sampled_from([(channels,), result_shape]))
            operands.append(draw_tensor(data, target, shape, values=torch.rand(shape) + 0.5))
    return tuple(steps), operands


def assert_like_expansion(kind, attrs, tensors, target):
    """The sums are exact, so only a step's own fp32 error is left, which flips a rare rounding."""
    results = run_kernel(kind, attrs, tensors, target)
    for result, expected in zip(results, run_expansion(kind, attrs, tensors), strict=True):
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        flipped = ~torch.isclose(result.float(), expected.float(), rtol=2e-6, atol=2e-6)
        assert flipped.sum() <= 1 + 0.02 * result.numel()
        unit = torch.finfo(torch.bfloat16).eps
        torch.testing.assert_close(result.float(), expected.float(), rtol=2 * unit, atol=unit)
