"""The kernels for quantised weights, judged by the checker against the layers' own float64 runs."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from both_hosts import Model, judged, without_codegen
from devices import ARM, DTYPES, HAS_GPU, device_of
from grafting import run_grafted
from hypothesis import given
from hypothesis import strategies as st
from launching import examples
from quantised_layers import LAYERS, layer, nibbles

import opgraft
from opgraft import functional as G
from opgraft.kernels.triton import linear

PLAIN = [name for name in LAYERS if not name.endswith(("_op", "by_token"))]
KINDS = ["int8_scaled_after", "fp8_in_blocks", "words_with_packed_zeros", "gptq", "awq", "mxfp4"]
"""One for each way to load and to decode."""


def check(target, model, x, **expect):
    with without_codegen():
        return opgraft.testing.assert_equivalent(
            model, x, target=target, expect=expect or {"linear": 1}
        )


def built(target, name, *shape, dtype=torch.bfloat16, **sizes):
    with torch.device(device_of(target)):
        torch.manual_seed(0)
        return layer(name, dtype=dtype, **sizes), torch.randn(*shape, sizes.get("k", 256)).to(dtype)


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("name", LAYERS)
def test_each_format(target, name):
    if name == "int8_op" and target == "h100" and HAS_GPU and torch.__version__ < "2.12":
        pytest.skip("this torch has no such op for CUDA")
    tokens, n = (
        1 + [*LAYERS].index(name) % 3,
        64 if target == "host" or HAS_GPU or "awq" in name else 32,
    )
    check(target, *built(target, name, tokens, n=n))


@pytest.mark.parametrize("target", ["x86-avx2", ARM])
@pytest.mark.parametrize("name", [*KINDS, "int4_op", "flat_with_a_stored_table"])
def test_narrower_vectors(target, name):
    check(target, *built("host", name, 2))


@pytest.mark.parametrize("name", ["words_with_packed_zeros", "mxfp4"])
def test_one_token_whose_sums_take_the_scale(name):
    check("x86-avx2", *built("host", name, 1, group=128))


@pytest.mark.parametrize("name", ["bytes_low_first", "fp8_in_blocks", "gptq", "int4_op"])
def test_a_huge_activation_does_not_overflow_before_the_scale(name):
    model, x = built("host", name, 1, group=128)
    x[0, 7] = 1e38
    result, report = run_grafted(model, x, target="x86-avx2")
    assert report.fused == {"linear": 1} and model(x).isfinite().all()
    torch.testing.assert_close(result, model(x), rtol=0.02, atol=1e35)


@pytest.mark.parametrize("target", ["host", "h100"])
@examples(10)
@given(
    name=st.sampled_from(PLAIN),
    tokens=st.sampled_from([1, 2, 5, 8, 13, 17]),
    n=st.sampled_from([8, 24, 40, 72]),
    sizes=st.sampled_from([(96, 32), (192, 96), (256, 128), (64, 16), (160, 160)]),
    dtype=st.sampled_from([*DTYPES.values()]),
)
def test_any_size_and_type(target, name, tokens, n, sizes, dtype):
    torch.compiler.reset()
    check(target, *built(target, name, tokens, n=n, k=sizes[0], group=sizes[1], dtype=dtype))


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("name", ["fp8_in_blocks", "signed_nibbles", "int8_stored_in_out"])
@pytest.mark.parametrize(("k", "group"), [(192, 128), (200, 64)])
def test_a_short_last_group(target, name, k, group):
    check(target, *built(target, name, 2, n=65, k=k, group=group))


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("n", [16, 80])
def test_the_short_last_panel_of_the_int4_op(target, n):
    check(target, *built(target, "int4_op", 2, n=n, k=128, group=32))


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize(
    ("name", "tokens"), [("int4_op", 1), ("mxfp4", 2), ("scaled_mm_by_token", 3)]
)
def test_neighbours_merge_as_for_dense_weights(target, name, tokens):
    (query, x), (key, _), (gate, _), (up, _) = (
        built(target, name, tokens, n=n, k=128) for n in (128, 64, 64, 64)
    )
    for index, own in enumerate((query, key, gate, up)):
        codes = next(own.parameters()).view(torch.uint8)
        codes.copy_(codes.roll(index, 0))

    def forward(x, first, second):
        normed = F.rms_norm(x, [128], first, 1e-6)
        hidden = F.rms_norm(x.flip(-1), [128], second, 1e-6)
        return query(normed), key(normed), F.silu(gate(hidden)) * up(hidden)

    model = Model(forward, first=x[0].abs() + 0.5, second=x[0].abs() + 0.25)
    report = check(target, model, x, linear=4, gated_mlp=1, rms_norm=2)
    assert report.launches == (4 if name == "scaled_mm_by_token" else 2)


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("name", ["bytes_low_first", "int8_stored_in_out"])
def test_tensors_with_any_strides_and_addresses(target, name):
    model, x = built(target, name, 2, n=32, k=128)
    for part in model.parameters():
        wider = part.new_zeros(*part.shape[:-1], part.shape[-1] + 3)
        part.data = wider[..., 1:-2].copy_(part)
    check(target, model, x.new_zeros(2, 131)[:, 1:129].copy_(x))
    check(target, model, x.T.contiguous().T)


@pytest.mark.parametrize("target", ["host", "x86-avx2", "h100"])
@pytest.mark.parametrize(
    ("shape", "rows"),
    [
        ((2, 16, 192), lambda q: torch.cat([q[0], q[1]], 1)),
        ((16, 384), lambda q: torch.cat([q[:, 192:], q[:, :192]], 1)),
        ((16, 8, 96), lambda q: q[:, :, :80].flatten(1)),
    ],
)
def test_a_row_whose_codes_lie_in_several_pieces(target, shape, rows):
    q, s = torch.randint(-128, 128, shape, dtype=torch.int8), torch.rand(16, 1).bfloat16()
    model, device = Model(lambda x, q, s: F.linear(x, rows(q) * s), q=q, s=s), device_of(target)
    check(target, model.to(device), torch.randn(1, rows(q).shape[1]).to(device, s.dtype))


@pytest.mark.parametrize("target", ["host", "h100"])
def test_an_activation_that_is_padded_to_the_int4_ops_weight(target):
    inner, x = built(target, "int4_op", 1, n=144, k=128, group=32)
    check(target, Model(lambda x: inner(F.pad(x, (0, 32)))), x[:, :96].clone())


@pytest.mark.parametrize(("tokens", "normed"), [(1, True), (3, False), (9, False)])
def test_threads_that_have_pairs_of_codes_in_turns(tokens, normed):
    """As in the tiles of torch's int4 op, which only a GPU can pack."""

    def forward(x, q, s, w):
        codes = nibbles(q).view(16, 2, 4, 16, 2).transpose(2, 3).reshape(16, 2, 128)
        return F.linear(F.rms_norm(x, [256], w, 1e-6) if normed else x, (codes * s).flatten(1))

    with torch.device(device_of("h100")):
        x, q = torch.randn(tokens, 256).bfloat16(), torch.randint(-(2**31), 2**31, (16, 32)).int()
        model = Model(forward, q=q, s=torch.rand(16, 2, 1).bfloat16(), w=x[0] + 2)
    with mock.patch.object(linear, "plans_of", wraps=linear.plans_of) as planning:
        check("h100", model, x, linear=1, rms_norm=int(normed))
    assert linear.plans_of(*planning.call_args.args)[0].transposed


@pytest.mark.parametrize("target", ["host", "h100"])
def test_long_rows_take_several_rounds(target):
    check(target, *built(target, "bytes_high_first_with_offsets", 1, n=16, k=11 * 512, group=128))


@pytest.mark.parametrize("host", ["fx", "fx h100"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("x_dtype", [torch.bfloat16, torch.float16])
def test_every_fp8_code(host, dtype, x_dtype):
    codes = torch.zeros(256, 16, dtype=torch.uint8)
    codes[:, 3] = torch.arange(256)
    model = Model(lambda x, q: F.linear(x, q.to(x.dtype)), q=codes.view(dtype))
    judged(host, model, torch.ones(1, 16, dtype=x_dtype), expect={"linear": 1})


@pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")
def test_codes_past_2_to_the_31():
    codes = torch.zeros(2**19 + 16, 4096, dtype=torch.uint8, device="cuda")
    codes[-1] = 0x21
    weight = G.QuantisedWeight(codes, torch.ones(1, device="cuda"), bits=4)
    x = torch.ones(1, 8192, dtype=torch.float16, device="cuda")
    for own in (x, x.float()):
        assert G.linear(own, weight)[0, -2:].tolist() == [0, 3 * 4096]


@pytest.mark.parametrize(
    ("name", "bits"), [("int8", 8), ("FP8", 8), ("int4", 4.125), ("nf4", 4.25)]
)
def test_a_plan_counts_the_bytes_that_are_stored(name, bits):
    sizes = dict(target="h100", tokens=1, in_features=4096, out_features=4096)
    plan, dense = (
        opgraft.plan("linear", weight_format=name, **sizes),
        opgraft.plan("linear", **sizes),
    )
    assert plan.kernel == "mma_codes" and f"quantised {name.lower()}" in str(plan)
    assert plan.roofline.bytes / dense.roofline.bytes == pytest.approx(bits / 16, abs=0.002)


@pytest.mark.parametrize("target", ["webgpu", "trainium2"])
def test_a_target_with_no_kernel_for_codes_says_so(target):
    sizes = dict(tokens=1, hidden=4096, intermediate=8192, weight_format="int4")
    plan = opgraft.plan("gated_mlp", target=target, **sizes)
    assert not plan.legal and "quantised" in plan.reason
