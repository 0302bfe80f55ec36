import copy

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICES

from opgraft import functional as G


@pytest.fixture(params=DEVICES)
def random(request):
    return lambda *shape: torch.randn(shape, device=request.param) / 2


def test_linear_with_all_its_neighbours(random):
    x, weight, bias, scale, residual = (
        random(3, 40),
        random(24, 40),
        random(24),
        random(40),
        random(3, 24),
    )
    norm = G.Norm(scale, 0.1, one_plus_weight=True)
    result = G.linear(x, weight, bias, norm=norm, activation="gelu", residual=residual)
    expected = F.gelu(F.linear(F.rms_norm(x, [40], 1 + scale, 0.1), weight, bias)) + residual
    torch.testing.assert_close(result, expected)


def test_linears_and_a_packed_gated_mlp(random):
    x, packed, bias = random(2, 3, 40), random(48, 40), random(24)
    gate, up = G.linears(x, packed.chunk(2), [None, bias])
    torch.testing.assert_close(
        [gate, up], [F.linear(x, packed[:24]), F.linear(x, packed[24:], bias)]
    )
    torch.testing.assert_close(G.gated_mlp(x, *packed.chunk(2), up_bias=bias), F.silu(gate) * up)


def test_an_fp32_norm_weight_beside_a_bf16_input(random):
    x, residual, weight = random(4, 300).bfloat16(), random(4, 300).bfloat16(), random(300)
    out, total = G.rms_norm(x, weight, 1e-5, residual=residual)
    assert torch.equal(total, x + residual)
    torch.testing.assert_close(out, F.rms_norm(total.float(), [300], weight, 1e-5).bfloat16())


@pytest.mark.parametrize("tokens", [1, 70])
def test_router(random, tokens):
    x, weight = random(tokens, 256).bfloat16() / 4, random(16, 256) / 4
    split = G.split_weight(weight)
    torch.testing.assert_close(
        split.high.float() + split.low.float() / 256, weight.T, rtol=2**-16, atol=0
    )
    for result in (G.router(x, weight), G.router(x, split), G.router(x, weight, approximate=False)):
        torch.testing.assert_close(result, F.linear(x.float(), weight))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", [lambda w: w.neg_(), lambda w: setattr(w, "data", -w)])
@pytest.mark.parametrize("kept", [lambda split: split, copy.deepcopy])
def test_a_split_weight_follows_its_weight(random, mode, change, kept):
    with mode():
        x, weight = random(70, 256).bfloat16() / 4, random(16, 256) / 4
        G.router(x, split := G.split_weight(weight))
        split = kept(split)
        change(weight := split.weight)
        torch.testing.assert_close(G.router(x, split), F.linear(x.float(), weight))
    assert weight.is_inference() or torch.equal(split.high, weight.T.bfloat16())


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_pointwise_conv(random, memory_format):
    x, weight = random(2, 6, 5, 7).contiguous(memory_format=memory_format), random(9, 6, 1, 1)
    norm, residual = (
        G.BatchNorm(random(9), random(9).abs(), random(9), random(9), 0.1),
        random(2, 9, 3, 4),
    )
    result = G.pointwise_conv(
        x, weight, None, 2, batch_norm=norm, residual=residual, activation="relu"
    )
    sums = F.conv2d(x.double(), weight.double(), stride=2).float()
    torch.testing.assert_close(result, F.relu(F.batch_norm(sums, *norm[:4], eps=0.1) + residual))
    assert result.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("last", [False, True])
def test_partial_rope_on_a_query_and_a_key(random, last):
    tensors = random(2, 4, 5, 32), random(2, 1, 5, 32)
    positions = torch.arange(3, 8, device=tensors[0].device)
    cos, sin = G.rope_tables(positions, 32, kind="partial", rotary_dim=8)
    turned = slice(24, None) if last else slice(8)
    for x, result in zip(
        tensors, G.rope(tensors, cos, sin, layout="interleaved", last=last), strict=True
    ):
        pairs = torch.complex(x[..., turned][..., ::2], x[..., turned][..., 1::2])
        expected = x.clone()
        expected[..., turned] = torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2)
        torch.testing.assert_close(result, expected)


@pytest.mark.parametrize(
    ("kind", "head_dim", "rotary_dim", "second", "last"),
    [
        ("proportional", 128, 64, 0.8659643, 0.0115478),
        ("proportional", 256, 64, 0.9305720, 0.1074608),
        ("partial", 128, 64, 0.7498942, 0.00013335),
        ("default", 64, 64, 0.7498942, 0.00013335),
    ],
)
def test_table_frequencies(kind, head_dim, rotary_dim, second, last):
    cos, sin = G.rope_tables(torch.tensor(1), head_dim, kind=kind, rotary_dim=rotary_dim)
    frequencies = torch.atan2(sin, cos)
    assert len(frequencies) == (head_dim if kind == "proportional" else rotary_dim) // 2
    assert frequencies[[1, 31]].tolist() == pytest.approx([second, last], rel=5e-5)
    assert not frequencies[32:].any()


def test_proportional_rope_leaves_the_still_channels_alone(random):
    x = random(5, 64)
    tables = G.rope_tables(
        torch.arange(3, 8, device=x.device), 64, kind="proportional", rotary_dim=16
    )
    assert (G.rope(x, *tables) != x).any(0).nonzero().flatten().tolist() == [
        *range(8),
        *range(32, 40),
    ]


X, W, IMAGE, KERNEL = (
    torch.ones(2, 8),
    torch.ones(4, 8),
    torch.ones(1, 8, 2, 2),
    torch.ones(4, 8, 1, 1),
)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: G.linear(X, W[:, 1:]), r"weight fp32\[4, 7\] does not fit x"),
        (lambda: G.linear(X, W, torch.ones(5)), r"^bias fp32\[5\]"),
        (lambda: G.linear(X, W, residual=X), r"^residual fp32\[2, 8\]"),
        (lambda: G.linear(X, W, norm=G.Norm(W)), r"^norm.weight fp32\[4, 8\]"),
        (lambda: G.linear(X, W.double()), "weight is fp64"),
        (lambda: G.linear(X, W.to("meta")), "weight is on meta, and x on cpu"),
        (lambda: G.linear(X, None), "weight must be a dense tensor"),
        (lambda: G.linear(X, W, activation="swish"), "unknown activation 'swish'"),
        (lambda: G.linears(X, [W, W.T]), r"^weights\[1\] fp32\[8, 4\]"),
        (lambda: G.gated_mlp(X, W, W[1:]), "gate_weight has 4 output channels, and up_weight 3"),
        (lambda: G.rms_norm(X, eps=-1), "eps must be"),
        (lambda: G.linears(X, [W, W.half()]), r"weights\[1\] fp16.*differ in their types"),
        (lambda: G.rms_norm(X, one_plus_weight=True), "one_plus_weight needs a weight"),
        (lambda: G.rope_tables(X, 64, dtype="bf16"), "dtype must be"),
        (lambda: G.router(X.half(), G.split_weight(W)._replace(low=None)), "weight.low must be"),
        (lambda: G.router(X, W), "x must be bf16 or fp16"),
        (lambda: G.split_weight(W.half()), "weight must be an fp32 matrix"),
        (lambda: G.pointwise_conv(IMAGE, torch.ones(4, 8, 3, 3)), "^weight fp32"),
        (lambda: G.pointwise_conv(IMAGE, KERNEL, stride=0), "stride must be"),
        (
            lambda: G.pointwise_conv(IMAGE, KERNEL, batch_norm=G.BatchNorm(X[0], X[0])),
            "running_mean",
        ),
        (lambda: G.rope(X, W[:, :4], W[:, :4]), r"^cos fp32\[4, 4\] does not fit x"),
        (lambda: G.rope(X, X, X), "x fp32.* at least 16"),
        (lambda: G.rope(X, X, X[:, :4]), "cos has 8 columns and sin 4"),
        (lambda: G.rope_tables(X, 64, kind="partial", rotary_dim=66), "rotary_dim must be even"),
        (lambda: G.rope_tables(X, 64, rotary_dim=16), "partial or proportional"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_gradient_is_refused_and_not_dropped():
    with torch.enable_grad(), pytest.raises(ValueError, match="weight needs a gradient"):
        G.linear(X, W.clone().requires_grad_())


def test_quantised_weights_beside_their_neighbours(random):
    x, scale, table, norm = random(2, 64), random(24, 2), random(16), random(64)
    codes = torch.randint(256, (24, 32), dtype=torch.uint8, device=x.device)
    zero = torch.randint_like(codes[:, :2], 16)
    fields = torch.stack([codes & 15, codes >> 4], -1).view(24, 2, 32).long()
    weights = (
        G.QuantisedWeight(codes, scale, zero, bits=4),
        G.QuantisedWeight(codes.view(torch.int32), scale, 8, bits=4),
        G.QuantisedWeight(codes, scale, bits=4, table=table),
    )
    values = fields - zero[..., None], fields - 8, table[fields]
    dense = [(own * scale[..., None]).flatten(1).double() for own in values]
    normed = F.rms_norm(x, [64], norm, 1e-6).double()
    for weight, matrix in zip(weights, dense, strict=True):
        exact = normed @ matrix.T
        torch.testing.assert_close(G.linear(x, weight, norm=G.Norm(norm, 1e-6)), exact.float())
    gate, up = G.linears(x, [weights[0], weights[0]._replace(scale=scale / 2)])
    torch.testing.assert_close([gate, up * 2], [(x.double() @ dense[0].T).float()] * 2)
    torch.testing.assert_close(G.gated_mlp(x, weights[0], weights[0]), F.silu(gate) * gate)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(codes=torch.ones(4, 16)), "weight.codes is fp32"),
        (dict(bits=3), "weight.bits is 3"),
        (dict(bits=4), "does not hold rows of 16 codes"),
        (dict(scale=torch.ones(4)), "weight.scale must have two axes"),
        (dict(scale=torch.ones(4, 3)), "weight needs a block"),
        (dict(block=(1, 4)), "a value for each block"),
        (dict(block=8), "two positive integers"),
        (dict(bits=8.0), "weight.bits is 8.0"),
        (dict(zero=torch.nan), "weight.zero is nan"),
        (dict(zero=torch.ones(4, 1)), "a value for each block"),
        (dict(table=torch.ones(16)), "one value for each integer code"),
        (dict(scale=0.5), "weight.scale must be a dense tensor"),
    ],
)
def test_a_quantised_weight_whose_parts_do_not_fit(change, message):
    weight = G.QuantisedWeight(torch.ones(4, 16, dtype=torch.int8), torch.ones(4, 2))
    with pytest.raises((TypeError, ValueError), match=message):
        G.linear(torch.ones(1, 16), weight._replace(**change))
