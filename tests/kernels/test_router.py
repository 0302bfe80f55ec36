import pytest
import torch
from devices import ARM, DTYPES, HAS_GPU, TRITON_DEVICE, WEBGPU, device_of, needs_gpu
from epilogues import draw_tensor
from hypothesis import given
from hypothesis import strategies as st
from launching import (
    dtypes,
    examples,
    laid_out,
    planned,
    run_expansion,
    run_kernel,
    run_planned,
)

from opgraft.functional import split_weight
from opgraft.ir.fused.linear import Layer, Router, RouterAttrs

PLAIN = RouterAttrs((Layer("fp32", "out_in"),))
PRESPLIT = RouterAttrs(PLAIN.layers, presplit=True)


def operands(target, tokens, experts, width, dtype=torch.bfloat16):
    x, weight = (
        torch.randn(rows, width, device=device_of(target)) / 8 for rows in (tokens, experts)
    )
    return [x.to(dtype), weight]


def assert_within_the_published_tolerances(result, x, weight):
    expected = x.float() @ weight.T
    error = (result - expected).abs()
    torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-4)
    assert error.max() < 1e-4
    assert (error / (expected.abs() + 1e-6)).mean() < 1e-4
    # Logits within the error of each other may swap, as they do between two fp32 kernels.
    best, order = expected.topk(9)
    clear = (best[:, :-1] - best[:, 1:]).min(1).values > 2 * error.max()
    assert clear.float().mean() > 0.9
    assert torch.equal(result.topk(8).indices[clear], order[clear, :8])


@pytest.mark.parametrize("target", [ARM, "x86-avx2", "h100", WEBGPU])
@examples(6)
@given(data=st.data())
def test_any_shape_layout_and_type(target, data):
    def tensor(shape, dtype):
        return draw_tensor(data, target, shape, dtype, torch.randn(shape))

    leading = data.draw(st.sampled_from([(5,), (1,), (4,), (2, 9), (129,), (300,)]))
    width = data.draw(st.sampled_from([1100, 64, 7, 512]))
    experts = data.draw(st.sampled_from([70, 8, 1]))
    axes, has_bias = data.draw(st.sampled_from(["out_in", "in_out"])), data.draw(st.booleans())
    x = tensor((*leading, width), data.draw(st.sampled_from(["bf16", "fp16"])))
    weight = tensor((experts, width), data.draw(st.just("fp32") | dtypes))
    tensors = [
        x,
        weight if axes == "out_in" else weight.T,
        *[tensor((experts,), "fp32")] * has_bias,
    ]
    attrs = RouterAttrs((Layer("fp32", axes, has_bias, alpha=0.5),))

    (result,) = run_kernel(Router, attrs, tensors, target)
    (expected,) = run_expansion(Router, attrs, tensors)

    # Two terms keep 16 bits of each weight.
    terms = x.float().abs() @ weight.float().abs().T
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert ((result - expected).abs() <= 2**-17 * terms + 2**-22 * expected.abs()).all()


@pytest.mark.parametrize("target", ["x86-avx2", "h100", WEBGPU])
@pytest.mark.parametrize("tokens", [1, 40])
def test_the_published_tolerances(target, tokens):
    tensors = operands(target, tokens, 128, 3072)
    (result,) = run_kernel(Router, PLAIN, tensors, target)
    assert_within_the_published_tolerances(result, *tensors)


@needs_gpu
@pytest.mark.parametrize("shape", [(192, 4096), (128, 6144), (256, 3072)])
def test_the_published_tolerances_at_every_token_count(shape):
    """One logit near zero decides the mean relative error of a few, so each count gets 512 rows."""
    for tokens in (1, 4, 5, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384):
        x, weight = tensors = operands("h100", max(512 // tokens, 1) * tokens, *shape)
        spec = planned(Router, PLAIN, [x[:tokens], weight], "h100").spec()
        result, again = (
            torch.cat(
                [torch.ops.opgraft.router([rows, weight], spec)[0] for rows in x.split(tokens)]
            )
            for _ in range(2)
        )
        assert_within_the_published_tolerances(result, *tensors)
        assert torch.equal(result, again)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("presplit", [False, True])
@pytest.mark.parametrize("where", ["weight", "activation"])
def test_infinities_do_not_become_nan(dtype, presplit, where):
    x, weight = operands("h100", 20, 6, 1024, dtype)
    if where == "weight":
        weight[:4, 900] = torch.tensor([torch.inf, -torch.inf, 3.4e38, torch.nan])
    else:
        x[0, 700], weight[4, 700] = torch.inf, 1
    tensors = [x, *split_weight(weight)] if presplit else [x, weight]
    (result,) = run_kernel(Router, PRESPLIT if presplit else PLAIN, tensors, "h100")
    expected = (x.float()[:, None] * weight).sum(-1)
    torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 17, 2100 if HAS_GPU else 130])
def test_weights_that_bf16_cannot_tell_apart(tokens):
    x = torch.ones(tokens, 64, dtype=torch.bfloat16, device=TRITON_DEVICE)
    weight = (1 + torch.arange(8, device=x.device) * 2**-12)[:, None].repeat(1, 64)
    (result,) = run_kernel(Router, PLAIN, [x, weight], "h100")
    assert torch.equal(result, (64 * weight[:, 0]).expand(tokens, 8))


@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize("layout", ["sliced", "transposed"])
def test_many_tokens_get_a_launch_that_splits_the_weight_first(layout, split_k):
    x, weight = operands("h100", 150, 70, 300)
    weight[3, 5] = torch.inf
    tensors, many = [x, laid_out(weight, layout)], x.new_empty(4096, 300)
    op = planned(Router, PLAIN, [many, tensors[1]], "h100")
    (variant,) = op.schedule.variants
    assert variant.params["split_first"]
    variant.params["split_k"] = split_k
    torch.testing.assert_close(
        *run_planned(op, tensors), x.float() @ weight.T, rtol=1e-4, atol=1e-5
    )


def test_a_split_beforehand_gives_the_same_bits():
    x, weight = operands("h100", 20, 24, 200)
    (inside,) = run_kernel(Router, PLAIN, [x, weight], "h100")
    assert torch.equal(inside, *run_kernel(Router, PRESPLIT, [x, *split_weight(weight)], "h100"))


@pytest.mark.parametrize(
    ("tokens", "stored", "kernel", "terms", "splits"),
    [
        (1, "fp32", "multiply_sum", None, False),
        (16, "fp32", "split_terms", 2, True),
        (16, "bf16", "split_terms", 1, True),
        (16384, "fp32", "split_terms", 2, False),
    ],
)
def test_the_plan(tokens, stored, kernel, terms, splits):
    with torch.device("meta"):
        tensors = [torch.empty(tokens, 4096).bfloat16(), torch.empty(192, 4096).to(DTYPES[stored])]
    (variant,) = planned(Router, PLAIN, tensors, "h100").schedule.variants
    assert (variant.kernel, variant.params.get("terms")) == (kernel, terms)
    assert (variant.params.get("split_k", 1) > 1) == splits
    assert bool(variant.approximation) == (terms == 2)
