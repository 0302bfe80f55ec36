"""Each spelling of a quantised weight is read as what it computes, or a remark says why not."""

import pytest
import torch
import torch.nn.functional as F
from both_hosts import Model, assert_left, judged, without_codegen
from devices import needs_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from quantised_layers import LAYERS, Random, layer, nibbles
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import opgraft
from opgraft.hosts.fx.importer import import_graph
from opgraft.hosts.fx.quantised.dense import dequantize
from opgraft.integrations.torch_compile.whole_matmuls import decomp_table
from opgraft.ir import core
from opgraft.ir.op import host_ids

N, K = 16, 32
X = torch.ones(1, K, dtype=torch.bfloat16)


def read_back(weight_of, *parts):
    """The matrix that the importer takes `weight_of(*parts)` for. None if it has left a remark."""
    _, cols = weight_of(*parts).shape

    def product(*parts):
        return torch.ones(1, cols) @ weight_of(*parts).float().T

    graph = make_fx(product, decomp_table(), tracing_mode="fake")(*parts).graph
    ops = [*import_graph(graph).ops]
    found = [op for op in ops if isinstance(op, core.Dequantize)]
    assert bool(found) != any(op.remarks for op in ops)
    if not found:
        return None
    given = dict(
        zip((node.name for node in graph.find_nodes(op="placeholder")), parts, strict=True)
    )
    stored = [given[host_ids(part)[0]] for part in found[0].operands]
    return dequantize(found[0].attrs, stored, lambda op, *args: op(*args))


INTEGER_STEPS = {
    ">>": lambda q, n: q >> n % 8,
    "<<": lambda q, n: q << n % 8,
    "&": lambda q, n: q & (1 << n % 7 + 1) - 1,
    "& high": lambda q, n: q & 0x70 >> n % 4,
    "^": lambda q, n: q ^ 1 << n % 7,
    "+": lambda q, n: q + (1 << n % 7),
    "-": lambda q, n: q - n,
    "%": lambda q, n: q % (2 << n % 6),
    "//": lambda q, n: q // (1 << n % 6),
    "cast": lambda q, n: q.to([torch.int8, torch.uint8, torch.int16, torch.int32][n % 4]),
    "sign": lambda q, n: torch.where(q >= 1 << n % 5, q - (2 << n % 5), q),
}


@settings(max_examples=150)
@given(
    st.sampled_from([torch.int8, torch.uint8, torch.int32]),
    st.sampled_from([1, 0x01030507]),
    st.lists(
        st.tuples(st.sampled_from([*INTEGER_STEPS]), st.integers(0, 15)), min_size=1, max_size=4
    ),
)
def test_integer_steps_are_followed_exactly_or_refused(dtype, spread, steps):
    def weight(q):
        for name, number in steps:
            q = INTEGER_STEPS[name](q, number)
        return q

    bytes_ = torch.arange(256, dtype=torch.uint8).view(16, 16)
    q = (bytes_.int() * spread).int() if dtype == torch.int32 else bytes_.view(dtype)
    if (matrix := read_back(weight, q)) is not None and weight(q).abs().max() < 1 << 22:
        assert matrix.equal(weight(q).float())


VIEW_STEPS = {
    "turn": lambda w, n: w.T,
    "tile": lambda w, n: (
        w.reshape(2, -1, w.shape[1]).transpose(0, 1).flatten(0, 1) if len(w) % 2 == 0 else w
    ),
    "fold": lambda w, n: (
        w.reshape(-1, 2 + n % 3 * 2) if w.numel() % (2 + n % 3 * 2) == 0 and w.numel() > 12 else w
    ),
    "cut": lambda w, n: w[n % 2 :, : max(w.shape[1] - n, 2)] if len(w) > 2 else w,
    "step": lambda w, n: w[:, n % 2 :: 2] if w.shape[1] > 4 else w,
    "flip": lambda w, n: w.flip(n % 2),
    "halves": lambda w, n: torch.cat(w.chunk(2, 1)[::-1], n % 2) if w.shape[1] % 4 == 0 else w,
}


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from([*VIEW_STEPS]), st.integers(0, 5)), min_size=1, max_size=4)
)
def test_views_are_followed_exactly_or_refused(steps):
    def weight(q, s):
        w = torch.stack([q & 15, q >> 4], -1).view(12, 3, 8) * s
        w = w.flatten(1)
        for name, number in steps:
            w = VIEW_STEPS[name](w, number)
        return w

    q, s = torch.randint(256, (12, 12), dtype=torch.uint8), torch.rand(12, 3, 1)
    assert (matrix := read_back(weight, q, s)) is None or matrix.equal(weight(q, s))


@pytest.mark.parametrize(
    "weight",
    [
        lambda q, s: (q.float() - 3) / s,
        lambda q, s: s * 2 - q * s,
        lambda q, s: -(q * s) * s.T[:, :1] + 1,
        lambda q, s: (q + s) * s.reciprocal() - s,
        lambda q, s: q * 2.0 ** s.T[:, :1],
        lambda q, s: torch.cat([(q & 15) * s, (q >> 4) * s], 0),
        lambda q, s: torch.cat(q.chunk(2, 1)[::-1], 1) * s,
        lambda q, s: q.split([8, K - 8], -1)[1] * s,
        lambda q, s: q.view(N, 2, -1).unbind(1)[1] * s,
        lambda q, s: q.repeat(1, 1)[3:].flip(1) * s[3:],
    ],
)
def test_any_affine_formula_is_read(weight):
    q, s = torch.randint(256, (N, K), dtype=torch.uint8), torch.rand(N, 1) + 0.5
    torch.testing.assert_close(read_back(weight, q, s), weight(q, s))


@pytest.mark.parametrize("name", LAYERS)
def test_each_spelling_is_one_quantised_site(name):
    (site,) = opgraft.explain(layer(name), torch.ones(1, 1, 256).bfloat16(), target="h100").sites
    assert site.fused and f"(quantised {LAYERS[name].text}[64, 256]" in site.problem
    assert site.schedule.variants[0].kernel == (
        "mma_codes" if LAYERS[name].in_vectors else "multiply_sum"
    )


UNREAD = {
    "may wrap around in int8": lambda q, s: (q - q[:, :1]) * s,
    "may wrap around in uint8": lambda q, s: ((q.view(torch.uint8) & 15) - 8) * s,
    "goes through tanh": lambda q, s: torch.tanh(q * s),
    "less a zero point, times a scale": lambda q, s: q * s * q,
    "packed in base 3": lambda q, s: q % 3 * s,
    "no run of bits": lambda q, s: (q & 5) * s,
    "goes through bitwise_or": lambda q, s: (q & 3 | q >> 6 << 2) * s,
}


@pytest.mark.parametrize("because", UNREAD)
def test_a_format_that_is_not_read_is_named(because):
    r = Random(N, K, K, torch.bfloat16)
    parts = dict(q=r.codes(N, K, dtype=torch.int8), s=r.scales(N, 1))
    model = Model(lambda x, q, s: F.linear(x, UNREAD[because](q, s)), **parts)
    (site,) = judged("fx", model, X, expect={}).sites
    assert "its weight is quantised, stored as int8[16, 32], and" in site.reason
    assert because in site.reason


@torch.library.custom_op("elsewhere::marlin_gemm", mutates_args=())
def marlin_gemm(x: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
    return x @ nibbles(packed).flatten(1).to(x.dtype).T


marlin_gemm.register_fake(lambda x, packed: x.new_empty(len(x), len(packed)))


def test_an_op_of_another_library_is_named():
    model = Model(marlin_gemm, packed=torch.ones(N, K // 8, dtype=torch.int32))
    because = "stored as int32[16, 4] for elsewhere.marlin_gemm, and opgraft has no reader"
    assert_left("fx", model, X, pattern="linear", because=because)


def test_a_masked_dense_weight_is_not_taken_for_codes():
    parts = dict(w=torch.randn(N, K).bfloat16(), mask=torch.ones(N, K, dtype=torch.bool))
    model = Model(lambda x, w, mask: F.linear(x, w * mask), **parts)
    assert_left("fx", model, X, pattern="linear", because="computed in the graph")


def test_a_scale_that_the_graph_computes_is_an_operand():
    r = Random(N, K, K, torch.bfloat16)
    parts = dict(q=r.codes(N, K, dtype=torch.int8), s=r.scales(N, 1))
    judged("fx", Model(lambda x, q, s: F.linear(x, q * s.exp()), **parts), X, expect={"linear": 1})


@pytest.mark.parametrize("host", ["fx", "fx h100"])
@pytest.mark.parametrize(
    "weight",
    [
        lambda q, z, s: (q - 8) * s,
        lambda q, z, s: (q.long() - (z.long() + 1)) * s,
        lambda q, z, s: q * torch.exp2((z - 12).float()),
    ],
)
def test_a_constant_beside_codes_in_32_bits(host, weight):
    parts = dict(q=torch.randint(16, (N, K)).int(), z=torch.randint(16, (N, 1)).int())
    model = Model(lambda x, q, z, s: F.linear(x, weight(q, z, s)), **parts, s=torch.rand(N, 1))
    judged(host, model, torch.randn(1, K), expect={"linear": 1})


@pytest.mark.parametrize("stored", [torch.int8, torch.uint8, torch.int32])
@pytest.mark.parametrize("seen", [torch.int8, torch.uint8, torch.int32])
def test_a_stored_shift_keeps_the_sign_that_it_is_given(stored, seen):
    def weight(q, shifts):
        return (q.to(seen)[..., None] >> shifts).flatten(1)

    q, shifts = torch.arange(-128, 128).view(16, 16).to(stored), torch.tensor([0, 4], dtype=seen)
    matrix = read_back(weight, q, shifts)
    assert matrix is None or matrix.equal(weight(q, shifts).float())
    assert matrix is not None or not (stored == seen != torch.int32)


@pytest.mark.parametrize("host", ["fx", "fx h100"])
def test_a_field_for_each_flat_block_that_runs_across_rows(host):
    def forward(x, q, z):
        blocks = (q.view(-1, 64).float() - (z & 15)) * torch.exp2((z >> 4).int() - 12)
        return F.linear(x, blocks.view(N, 96))

    q, z = (torch.randint(256, shape, dtype=torch.uint8) for shape in ([N * 96], [24, 1]))
    judged(host, Model(forward, q=q, z=z), torch.randn(1, 96), expect={"linear": 1})


def test_a_product_by_einsum():
    r = Random(N, K, K, torch.bfloat16)
    parts = dict(q=r.codes(N, K, dtype=torch.int8), s=r.scales(N, 1))
    model = Model(lambda x, q, s: torch.einsum("btk,nk->btn", x, q * s), **parts)
    judged("fx", model, X.repeat(2, 3, 1), expect={"linear": 1})


def by_bmm(x, q):
    """[groups, tokens, outputs]"""
    return torch.bmm(
        x.reshape(-1, 4, 8).transpose(0, 1), q.to(x.dtype).view(N, 4, 8).permute(1, 2, 0)
    )


def by_einsum(equation, x, q):
    x, q = x.unflatten(-1, (4, 8)), q.to(x.dtype).view(N, 4, 8)
    return torch.einsum(equation, *((q, x) if equation[0] == "n" else (x, q)))


SCALED_AFTER = {
    "bmm": lambda x, q, s: (by_bmm(x, q) * s.T[:, None]).sum(0),
    "divided": lambda x, q, s: (by_bmm(x, q) / s.T[:, None]).sum(0, keepdim=True),
    "in fp32": lambda x, q, s: (s.float() * by_einsum("btgk,ngk->btng", x, q).float()).sum(-1),
    "codes first": lambda x, q, s: (by_einsum("ngk,btgk->btgn", x, q) * s.T).sum(2),
    "blocks": lambda x, q, s: (by_bmm(x, q) * s[:4].T.repeat_interleave(4, 1)[:, None]).sum(0),
    "in turns": lambda x, q, s: (by_bmm(x.unflatten(-1, (8, 4)).mT, q) * s.T[:, None]).sum(0),
    "matmul": lambda x, q, s: (
        x.view(*x.shape[:2], 4, 8).transpose(1, 2)[0] @ q.to(x.dtype).T.view(4, 8, N) * s.T[:, None]
    ).sum(0),
}


@pytest.mark.parametrize("name", SCALED_AFTER)
@pytest.mark.parametrize(("tokens", "dynamic"), [(1, False), (4, False), (3, True)])
def test_a_groups_scale_after_the_product(name, tokens, dynamic):
    r = Random(N, K, 8, torch.bfloat16)
    model = Model(SCALED_AFTER[name], q=r.codes(N, K, dtype=torch.int8), s=r.scales(N, 4))
    judged("fx", model, torch.randn(1, tokens, K).bfloat16(), expect={"linear": 1}, dynamic=dynamic)


NOT_A_LAYER = {
    "do not add up to": lambda x, q, s: (by_bmm(x, q) * s.T[:, None]).sum(1),
    "differ from token to token": lambda x, q, s: (by_bmm(x, q) * s.T).sum(0),
}


@pytest.mark.parametrize("because", NOT_A_LAYER)
def test_sums_of_groups_that_are_no_layer(because):
    r = Random(N, K, 8, torch.bfloat16)
    model = Model(NOT_A_LAYER[because], q=r.codes(N, K, dtype=torch.int8), s=r.scales(N, 4))
    assert_left("fx", model, torch.randn(4, K).bfloat16(), pattern="linear", because=because)


@pytest.mark.parametrize("first", [lambda n: 0, lambda n: n - n % 8, lambda n: n - n // 7 - 1])
@pytest.mark.parametrize("dynamic", [False, True])
def test_groups_that_come_before_their_tokens(first, dynamic):
    def forward(x, q, s):
        codes = q.to(x.dtype).view(N, 4, 8).permute(1, 2, 0)
        return (torch.bmm(x[:, first(x.shape[1]) :], codes) * s.T[:, None]).sum(0)

    r = Random(N, K, 8, torch.float32)
    model = Model(forward, q=r.codes(N, K, dtype=torch.int8), s=r.scales(N, 4))
    options = {"policy": "always", "strict": True}
    compiled, x = torch.compile(model, backend="opgraft", options=options), torch.randn(4, 21, 8)
    torch._dynamo.maybe_mark_dynamic(x, [1] * dynamic)
    with without_codegen():
        torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)
    assert opgraft.reports()[-1].fused == {"linear": 1}


def test_a_norm_merges_into_groups_that_are_scaled_afterwards():
    inner = layer("groups_scaled_after")
    model, x = Model(lambda x: inner(F.rms_norm(x, [256]))), torch.randn(1, 2, 256).bfloat16()
    assert judged("fx", model, x, expect={"linear": 1, "rms_norm": 1}).launches == 1


def test_a_wider_scale_after_torchs_own_op():
    inner = layer("scaled_mm_by_token")

    def forward(x, q, s, t):
        a = x.abs().amax(-1, keepdim=True).float() / 448
        return torch._scaled_mm((x / a).to(q.dtype), q.T, a, s.T, out_dtype=x.dtype).float() * t

    model = Model(forward, q=inner.q, s=inner.s, t=torch.rand(64))
    judged("fx", model, torch.randn(1, 256).bfloat16(), expect={"linear": 1})


def test_a_packed_gate_and_up_share_their_codes():
    inner = layer("words_with_packed_zeros", n=64, k=128)

    def forward(x):
        gate, up = inner(x).chunk(2, -1)
        return F.silu(gate) * up

    report = judged(
        "fx", Model(forward), torch.randn(1, 128).bfloat16(), expect={"linear": 1, "gated_mlp": 1}
    )
    assert report.launches == 1


@pytest.mark.parametrize("name", ["int8_scaled_after", "gptq", "int4_op", "scaled_mm_by_token"])
def test_a_dynamic_token_count_and_an_exported_program(name, tmp_path):
    model, x = layer(name), torch.randn(3, 256).bfloat16()
    judged("fx", model, x, expect={"linear": 1}, dynamic=True)
    program = opgraft.rewrite(torch.export.export(model, (x,)), verify=True)
    assert opgraft.reports()[-1].fused == {"linear": 1}
    torch.export.save(program, tmp_path / "a.pt2")
    loaded = torch.export.load(tmp_path / "a.pt2").module()
    torch.testing.assert_close(loaded(x), model(x), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("target", ["webgpu", "trainium2"])
def test_a_target_with_no_kernel_declines(target):
    (site,) = opgraft.explain(layer("gptq"), torch.ones(1, 256).bfloat16(), target=target).sites
    assert not site.fused and ("no quantised weight" in site.reason or "only" in site.reason)


def test_the_report_counts_the_bytes_that_are_stored():
    report = opgraft.explain(layer("bytes_low_first"), torch.ones(1, 256).bfloat16())
    (call,) = report.graphs[0].calls
    assert call.after.bytes == 2 * 256 + 64 * 128 + 2 * 64 * 4 + 2 * 64
    assert call.before.bytes > call.after.bytes and not report.graphs[0].failures


@needs_gpu
def test_inductor_gives_no_prompt_to_its_int8_kernel():
    q, s = torch.randint(-128, 127, (64, 256)).cuda().char(), torch.rand(64).cuda().bfloat16()
    x = torch.randn(2, 100, 256).cuda().bfloat16()
    for layer_ in (lambda x: F.linear(x, q.to(x.dtype)) * s, lambda x: x[0] @ q.T.to(x.dtype) * s):
        compiled = torch.compile(layer_, backend="opgraft")
        result, (code,) = run_and_get_code(compiled, x)
        assert "_weight_int8pack_mm(" not in code
        assert (result - layer_(x)).norm() < 0.01 * result.norm()


@pytest.mark.parametrize(("name", "is_taken"), [("int8_op", True), ("scaled_mm_by_token", False)])
def test_a_prompt_is_taken_from_a_kernel_for_few_tokens(name, is_taken):
    model, x = layer(name, n=4096, k=4096), torch.ones(512, 4096).bfloat16()
    (site,) = opgraft.explain(model, x, target="h100", mode="reduce-overhead").sites
    assert site.fused == is_taken and (is_taken or "it has 512 tokens" in site.reason)
