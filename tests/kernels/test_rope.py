import pytest
import torch
from devices import ARM, WEBGPU, device_of
from epilogues import draw_tensor
from hypothesis import given
from hypothesis import strategies as st
from launching import dtypes, examples, run_expansion, run_kernel

from opgraft.ir.fused.rope import Rope, RopeAttrs, Rotated

pairings = st.sampled_from(["halves", "interleaved"])


def assert_like_expansion(attrs, tensors, target):
    """A fused multiply-add moves a sum by an fp32 unit, which can flip its rounding."""
    results = run_kernel(Rope, attrs, tensors, target)
    expected = run_expansion(Rope, attrs, tensors)
    for result, truth, rotated in zip(results, expected, attrs.tensors, strict=True):
        torch.testing.assert_close(result, truth, rtol=torch.finfo(truth.dtype).eps, atol=2e-6)
        for copied in (slice(rotated.start), slice(rotated.start + 2 * attrs.pairs, None)):
            assert torch.equal(result[..., copied], truth[..., copied])


@pytest.mark.parametrize("target", [ARM, "generic-cpu", "x86-avx2", "x86-avx512", "h100", WEBGPU])
@examples(6)
@given(data=st.data())
def test_any_shape_layout_and_type(target, data):
    def tensor(*shape):
        return draw_tensor(data, target, shape, values=torch.randn(shape))

    leading = data.draw(st.sampled_from([(2, 3, 5), (), (1,), (70,), (2, 1, 3, 2, 2)]))
    pairs = data.draw(st.sampled_from([16, 1, 3, 21, 64]))
    margins = st.tuples(*[st.sampled_from([0, 1, 32])] * 2)
    around = data.draw(st.lists(margins, min_size=1, max_size=2))
    tensors = [tensor(*leading, before + 2 * pairs + after) for before, after in around]
    for _ in range(2):
        rows = [data.draw(st.sampled_from([size, 1])) for size in leading]
        rows = rows[data.draw(st.integers(0, len(rows))) :]
        tensors.append(tensor(*rows, pairs * data.draw(st.integers(1, 2))))
    attrs = RopeAttrs(
        tuple(Rotated(data.draw(dtypes), before) for before, _ in around),
        pairs,
        data.draw(pairings),
        data.draw(pairings),
        data.draw(st.sampled_from([(-1, 1), (1, -1), (1, 1)])),
    )
    assert_like_expansion(attrs, tensors, target)


@pytest.mark.parametrize("target", ["x86-avx2", "h100", WEBGPU])
@pytest.mark.parametrize("key_heads", [1, 0])
def test_a_query_and_a_key_with_fewer_heads(target, key_heads):
    shapes = [(2, 9, 4, 32), (2, 9, key_heads, 32), (2, 9, 1, 8), (2, 9, 1, 8)]
    tensors = [torch.randn(shape, device=device_of(target)).transpose(1, 2) for shape in shapes]
    assert_like_expansion(RopeAttrs((Rotated("fp32"),) * 2, 8), tensors, target)
