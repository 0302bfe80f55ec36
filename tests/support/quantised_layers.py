"""Quantised layers as people write them, on random codes. Each is built by `layer(name, ...)`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from both_hosts import Model
from zoo_quantised import bitsandbytes

from opgraft.ir.quantisation import E2M1, NF4

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
LAYERS = {}


class Spelling(NamedTuple):
    build: object
    text: str
    """What the report calls its codes."""
    in_vectors: bool
    """Whether kernels decode many codes at once, and not each from the formula."""


def spelling(text, in_vectors=True):
    def register(build):
        LAYERS[build.__name__] = Spelling(build, text, in_vectors)
        return build

    return register


class Random:
    def __init__(self, n, k, group, dtype):
        self.n, self.k, self.group, self.dtype = n, k, group, dtype
        self.groups = -(-k // group)

    def codes(self, *shape, dtype=torch.uint8, bits=None):
        info = torch.iinfo(dtype)
        least, end = (0, 1 << bits) if bits else (info.min, info.max + 1)
        return torch.randint(least, end, shape, dtype=torch.int64).to(dtype)

    def scales(self, *shape, dtype=None, largest=8):
        return ((torch.rand(shape) + 0.5) / largest / self.k**0.5).to(dtype or self.dtype)

    def fp8(self, *shape, dtype=torch.float8_e4m3fn):
        return (torch.randn(shape) * 64).clamp(-448, 448).to(dtype)

    def grouped(self, codes):
        return codes.reshape(self.n, -1, self.group)

    def spread(self, scales):
        return scales.repeat_interleave(self.group, -1)[:, : self.k]


def layer(name, n=64, k=256, group=64, dtype=torch.bfloat16):
    function, weights = LAYERS[name].build(Random(n, k, group, dtype))
    return Model(function, **weights)


def nibbles(words, shifts=range(0, 32, 4), axis=-1):
    return torch.stack([words >> shift & 15 for shift in shifts], axis)


@spelling("int8")
def int8_scaled_after(r):
    def forward(x, q, s, b):
        return F.linear(x, q.to(x.dtype)) * s.to(x.dtype) + b

    scales = r.scales(r.n, dtype=torch.float32, largest=128)
    return forward, dict(
        q=r.codes(r.n, r.k, dtype=torch.int8), s=scales, b=torch.randn(r.n).to(r.dtype)
    )


@spelling("int8")
def int8_scaled_after_in_fp32(r):
    def forward(x, q, s):
        return ((x @ q.to(x.dtype).T).float() * s).to(x.dtype)

    scales = r.scales(1, r.n, dtype=torch.float32, largest=128)
    return forward, dict(q=r.codes(r.n, r.k, dtype=torch.int8), s=scales)


@spelling("int8")
def int8_with_one_scale(r):
    return lambda x, q, s: F.linear(x, q.to(x.dtype) / s), dict(
        q=r.codes(r.n, r.k, dtype=torch.int8), s=torch.tensor(1000.0).to(r.dtype)
    )


@spelling("int8")
def int8_stored_in_out(r):
    return lambda x, q, s: x @ (q * s), dict(
        q=r.codes(r.k, r.n, dtype=torch.int8), s=r.scales(r.n, largest=128)
    )


@spelling("int8")
def int8_as_a_transposed_view(r):
    return lambda x, q, s: F.linear(x, q * s), dict(
        q=r.codes(r.k, r.n, dtype=torch.int8).T, s=r.scales(r.n, 1, largest=128)
    )


@spelling("uint8")
def uint8_with_zero_points(r):
    def forward(x, q, s, z):
        weight = (r.grouped(q).int() - z[..., None].int()) * s[..., None]
        return F.linear(x, weight.flatten(1).to(x.dtype))

    scales = r.scales(r.n, r.groups, dtype=torch.float32, largest=128)
    return forward, dict(q=r.codes(r.n, r.k), s=scales, z=r.codes(r.n, r.groups))


@spelling("fp8 e4m3")
def fp8_in_blocks(r):
    def forward(x, q, s):
        each = r.spread(s).repeat_interleave(48, 0)[: r.n]
        return F.linear(x, (q.float() * each).to(x.dtype))

    scales = r.scales(-(-r.n // 48), r.groups, dtype=torch.float32, largest=64)
    return forward, dict(q=r.fp8(r.n, r.k), s=scales)


@spelling("fp8 e5m2")
def e5m2_by_channel(r):
    return lambda x, q, s: F.linear(x, q.to(x.dtype) * s), dict(
        q=r.fp8(r.n, r.k, dtype=torch.float8_e5m2), s=r.scales(r.n, 1, largest=64)
    )


@spelling("int4")
def bytes_low_first(r):
    def forward(x, q, s):
        codes = torch.stack([q & 15, q >> 4], -1).to(x.dtype) - 8
        return F.linear(x, (r.grouped(codes) * s[..., None]).view(r.n, r.k))

    return forward, dict(q=r.codes(r.n, r.k // 2), s=r.scales(r.n, r.groups))


@spelling("int4")
def bytes_high_first_with_offsets(r):
    def forward(x, q, s, o):
        codes = torch.empty(r.n, r.k, dtype=x.dtype, device=x.device)
        codes[:, 0::2], codes[:, 1::2] = (q & 0xF0) >> 4, q % 16
        return F.linear(x, codes * r.spread(s) - r.spread(o))

    shape = r.n, r.groups
    return forward, dict(
        q=r.codes(r.n, r.k // 2), s=r.scales(*shape), o=r.scales(*shape, largest=1)
    )


@spelling("int4")
def signed_nibbles(r):
    def forward(x, q, s):
        codes = torch.stack([q << 4 >> 4, q >> 4], -1).flatten(1)
        return F.linear(x, codes * r.spread(s))

    return forward, dict(q=r.codes(r.n, r.k // 2, dtype=torch.int8), s=r.scales(r.n, r.groups))


@spelling("int4")
def signed_by_comparison(r):
    def forward(x, q, s):
        codes = torch.stack([q & 15, q // 16], -1).flatten(1).to(torch.int8)
        return F.linear(x, torch.where(codes > 7, codes - 16, codes) * r.spread(s))

    return forward, dict(q=r.codes(r.n, r.k // 2), s=r.scales(r.n, r.groups))


@spelling("int4")
def words_with_packed_zeros(r):
    def forward(x, q, s, z):
        shifts = torch.arange(0, 32, 4, device=x.device, dtype=torch.int32)
        codes = ((q[..., None] >> shifts & 15) ^ 8) - 8
        zeros = (z[:, None] >> shifts[:, None] & 15).flatten(0, 1) - 8
        return F.linear(x, ((r.grouped(codes) - zeros[..., None]) * s[..., None]).flatten(1))

    words = dict(
        q=r.codes(r.n, r.k // 8, dtype=torch.int32),
        z=r.codes(r.n // 8, r.groups, dtype=torch.int32),
    )
    return forward, dict(s=r.scales(r.n, r.groups), **words)


@spelling("int2")
def two_bits(r):
    def forward(x, q, s):
        shifts = torch.tensor([0, 2, 4, 6], dtype=torch.uint8, device=x.device)
        return F.linear(
            x, ((q[..., None] >> shifts & 3).flatten(1) - 1.5).to(x.dtype) * r.spread(s)
        )

    return forward, dict(q=r.codes(r.n, r.k // 4), s=r.scales(r.n, r.groups, largest=2))


@spelling("int8")
def bytes_in_words(r):
    def forward(x, q, s):
        codes = torch.stack([q >> shift & 255 for shift in (0, 8, 16, 24)], -1).flatten(1) - 128
        return F.linear(x, codes * r.spread(s))

    return forward, dict(
        q=r.codes(r.n, r.k // 4, dtype=torch.int32), s=r.scales(r.n, r.groups, largest=128)
    )


@spelling("int4")
def groups_scaled_after(r):
    def forward(x, q, s, z):
        codes = r.grouped(torch.stack([q & 15, q >> 4], -1)).to(x.dtype) - z[..., None]
        sums = torch.einsum("...gk,ngk->...ng", x.unflatten(-1, (r.groups, -1)), codes)
        return (sums * s).sum(-1)

    shape = r.n, r.groups
    return forward, dict(q=r.codes(r.n, r.k // 2), s=r.scales(*shape), z=r.codes(*shape, bits=4))


@spelling("int4", in_vectors=False)
def halves_of_a_row(r):
    def forward(x, q, s):
        return F.linear(x, (torch.cat([q & 15, q >> 4], -1).to(x.dtype) - 8) * r.spread(s))

    return forward, dict(q=r.codes(r.n, r.k // 2), s=r.scales(r.n, r.groups))


def _gptq(r):
    words = dict(
        q=r.codes(r.k // 8, r.n, dtype=torch.int32),
        z=r.codes(r.groups, r.n // 8, dtype=torch.int32),
    )
    return dict(s=r.scales(r.groups, r.n), **words)


@spelling("int4")
def gptq(r):
    def forward(x, q, s, z):
        zeros = (nibbles(z).flatten(1) + 1) & 15
        codes = nibbles(q, axis=1).view(-1, r.group, r.n)
        return x @ ((codes - zeros[:, None]) * s[:, None]).flatten(0, 1)

    return forward, _gptq(r)


@spelling("int4", in_vectors=False)
def gptq_in_activation_order(r):
    def forward(x, q, s, z, g):
        codes = nibbles(q, axis=1).flatten(0, 1)
        return x @ (s[g.long()] * (codes - nibbles(z).flatten(1)[g.long()]))

    return forward, dict(_gptq(r), g=(torch.randperm(r.k) // r.group).int())


@spelling("int4", in_vectors=False)
def gptq_with_stored_shifts(r):
    def forward(x, q, s, z, shifts):
        codes = (q[:, None] >> shifts[:, None]).to(torch.int8) & 15
        zeros = (z[..., None] >> shifts).to(torch.int8) & 15
        groups = torch.arange(r.k, device=x.device) // r.group
        return x @ (s[groups] * (codes.flatten(0, 1) - zeros.flatten(1)[groups]))

    return forward, dict(_gptq(r), shifts=torch.arange(0, 32, 4, dtype=torch.int32))


@spelling("int4")
def awq(r):
    def forward(x, q, s, z):
        order = torch.arange(r.n, device=x.device).view(-1, 8)[:, AWQ_ORDER].flatten()
        codes, zeros = (nibbles(own).flatten(1)[:, order] for own in (q, z))
        return x @ ((codes - zeros.repeat_interleave(r.group, 0)) * s.repeat_interleave(r.group, 0))

    return forward, dict(_gptq(r), q=r.codes(r.k, r.n // 8, dtype=torch.int32))


@spelling("4-bit table")
def flat_with_a_stored_table(r):
    def forward(x, q, s, table):
        values = table[torch.stack([q >> 4, q & 15], -1).long()]
        return F.linear(x, (values.view(-1, r.group) * s[:, None]).view(r.n, r.k).to(x.dtype))

    scales = r.scales(r.n * r.k // r.group, dtype=torch.float32, largest=1)
    return forward, dict(q=r.codes(r.n * r.k // 2), s=scales, table=torch.tensor(NF4).to(r.dtype))


@spelling("nf4")
def nf4_with_a_constant_table(r):
    def forward(x, q, s):
        values = torch.tensor(NF4, device=x.device)[torch.stack([q >> 4, q & 15], -1).long()]
        return F.linear(x, (values.flatten(1) * r.spread(s)).to(x.dtype))

    return forward, dict(q=r.codes(r.n, r.k // 2), s=r.scales(r.n, r.groups, largest=1))


@spelling("nf4")
def nf4_op(r):
    """With nested scales."""
    bitsandbytes()
    blocks = r.n * r.k // r.group

    def forward(x, q, outer, inner, table, offset):
        nested = None, inner, table, offset
        return torch.ops.bitsandbytes.gemm_4bit(x, q, [r.n, r.k], outer, r.group, "nf4", *nested)

    outer = r.scales(-(-blocks // 256), dtype=torch.float32, largest=1)
    stored = dict(q=r.codes(r.n * r.k // 2, 1), outer=outer, inner=r.codes(blocks))
    return forward, dict(stored, table=torch.linspace(-1, 1, 256), offset=outer.max())


@spelling("fp4")
def mxfp4(r):
    def forward(x, q, s):
        table = torch.tensor(E2M1, dtype=x.dtype, device=x.device)
        values = table[torch.stack([q & 15, q >> 4], -1).int()].flatten(-2)
        return F.linear(x, torch.ldexp(values, s.int()[..., None] - 127).flatten(1).to(x.dtype))

    return forward, dict(q=r.codes(r.n, r.k // 32, 16), s=r.codes(r.n, r.k // 32, bits=2) + 120)


@spelling("int8")
def int8_op(r):
    def forward(x, q, s):
        return torch._weight_int8pack_mm(x.flatten(0, -2), q, s).view(*x.shape[:-1], -1)

    return forward, dict(q=r.codes(r.n, r.k, dtype=torch.int8), s=r.scales(r.n, largest=128))


@spelling("int4")
def int4_op(r):
    """As torchao calls each device's op."""
    codes = r.codes(r.n, r.k, dtype=torch.int32, bits=4)
    pairs = torch.stack([r.scales(r.groups, r.n), r.scales(r.groups, r.n, largest=16)], -1)

    def forward(x, q, pairs):
        op = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
        return op(x.flatten(0, -2), q, r.group, pairs).view(*x.shape[:-1], -1)

    if not codes.is_cuda:
        return forward, dict(q=torch._convert_weight_to_int4pack_for_cpu(codes, 1), pairs=pairs)
    packed = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
    return forward, dict(q=torch._convert_weight_to_int4pack(packed, 8), pairs=pairs)


@spelling("fp8 e4m3")
def scaled_mm_by_token(r):
    def forward(x, q, s, b):
        rows = x.flatten(0, -2)
        a = rows.abs().amax(-1, keepdim=True).float() / 448
        codes = (rows / a).clamp(-448, 448).to(q.dtype)
        return torch._scaled_mm(codes, q.T, a, s.T, b, out_dtype=x.dtype).view(*x.shape[:-1], -1)

    scales = r.scales(r.n, 1, dtype=torch.float32, largest=64)
    return forward, dict(q=r.fp8(r.n, r.k), s=scales, b=torch.randn(r.n).to(r.dtype))
