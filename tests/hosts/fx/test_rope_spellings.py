import pytest
import torch
import torch.nn.functional as F
from devices import DEVICES
from grafting import assert_as_accurate_as_eager, run_compiled, run_grafted

HEAD = 24


def swapped(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)


def halves(x, cos, sin):
    width = x.shape[-1]
    return x * cos[..., :width] + swapped(x) * sin[..., :width]


def rotated(a, b, cos, sin):
    cos, sin = cos[..., : a.shape[-1]], sin[..., : a.shape[-1]]
    return [a * cos - b * sin, a * sin + b * cos]


def neighbours(x, cos, sin):
    return torch.stack(rotated(x[..., ::2], x[..., 1::2], cos, sin), -1).flatten(-2)


def turned(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(turns[None, None] * pairs).flatten(-2).to(x.dtype)


def complex_table(cos, sin):
    return torch.complex(cos[..., :12].float(), sin[..., :12].float())


def packed_table(x, cos, sin):
    x, table = x.float().unflatten(-1, (-1, 2)), cos.unflatten(-1, (-1, 2))
    parts = rotated(x[..., 0], x[..., 1], table[..., 0], table[..., 1])
    return torch.stack(parts, -1).flatten(-2).to(cos.dtype)


def by_assignment(x, cos, sin):
    out = torch.empty_like(x)
    out[..., ::2], out[..., 1::2] = rotated(x[..., ::2], x[..., 1::2], cos, sin)
    return out


def prefix_by_assignment(x, cos, sin):
    out = x.clone()
    out[..., :8] = halves(x[..., :8], cos, sin)
    return out


def repeated_tables(x, cos, sin):
    cos, sin = (table[..., :12].repeat_interleave(2, -1) for table in (cos, sin))
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


SPELLINGS = {
    "halves, with tables whose halves differ": halves,
    "commuted": lambda x, c, s: s * swapped(x) + c * x,
    "the other way round": lambda x, c, s: x * c - swapped(x) * s,
    "split": lambda x, c, s: torch.cat(rotated(*x.chunk(2, -1), c, s), -1),
    "neighbours": neighbours,
    "neighbours to halves": lambda x, c, s: torch.cat(rotated(x[..., ::2], x[..., 1::2], c, s), -1),
    "reordered first": lambda x, c, s: halves(x.unflatten(-1, (-1, 2)).mT.flatten(-2), c, s),
    "unbound": lambda x, c, s: torch.stack(rotated(*x.unflatten(-1, (2, -1)).unbind(-2), c, s), -2),
    "flipped": lambda x, c, s: x * c + x.unflatten(-1, (2, -1)).flip(-2).flatten(-2) * s,
    "prefix": lambda x, c, s: torch.cat([halves(x[..., :8], c, s), x[..., 8:]], -1),
    "suffix": lambda x, c, s: torch.cat([x[..., :6], neighbours(x[..., 6:], c, s)], -1),
    "part of a packed head": lambda x, c, s: halves(x[..., 4:20], c, s),
    "in fp32": lambda x, c, s: halves(x.float(), c, s).to(x.dtype),
    "heads after tokens": lambda x, c, s: halves(x.transpose(1, 2), c[:, None], s[:, None]),
    "merged into one axis": lambda x, c, s: neighbours(x, c, s).flatten(1),
    "complex": lambda x, c, s: turned(x, complex_table(c, s)),
    "one table of pairs": packed_table,
    "axial tables": lambda x, c, s: halves(
        x, *(torch.cat([t[:, :12], t[:, 12:].tanh()], -1) for t in (c, s))
    ),
    "a head in two parts": lambda x, c, s: halves(
        torch.cat([x[..., :6], x[..., 6:].tanh()], -1), c, s
    ),
    "by assignment": by_assignment,
    "prefix by assignment": prefix_by_assignment,
    "repeated tables": repeated_tables,
}


def operands(tokens=5, dtype=torch.bfloat16, device="cpu"):
    shapes = [(2, 3, tokens, HEAD), (tokens, HEAD), (tokens, HEAD)]
    tensors = [torch.randn(shape).to(device, dtype) for shape in shapes]
    for tensor in tensors:
        torch._dynamo.mark_static(tensor, tensor.ndim - 1)
    return tensors


@pytest.mark.parametrize(("tokens", "dynamic"), [(1, False), (5, True)])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, tokens, dynamic):
    inputs = operands(tokens)
    result, report = run_grafted(SPELLINGS[name], *inputs, dynamic=dynamic)
    assert report.fused == {"rope": 1}
    assert len(report.sites) == 1
    assert_as_accurate_as_eager(result, SPELLINGS[name], *inputs)


@pytest.mark.parametrize("name", ["prefix", "suffix", "prefix by assignment"])
def test_the_copied_channels_are_part_of_the_kernel(name):
    _, report = run_grafted(SPELLINGS[name], *operands())
    assert report.sites[0].problem.startswith(f"bf16[2, 3, 5, {HEAD}], channels")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rotate", [halves, turned])
def test_a_query_and_a_key_cut_from_one_tensor_share_a_launch(device, rotate):
    def attend(x, cos, sin):
        heads = x.transpose(1, 2).contiguous().transpose(1, 2)
        tables = [complex_table(cos, sin)] if rotate is turned else [cos, sin]
        query, key = rotate(heads[:, :2], *tables), rotate(heads[:, 2:], *tables)
        return query, F.scaled_dot_product_attention(query, key, key, enable_gqa=True)

    inputs = operands(device=device, dtype=torch.float32)
    result, report = run_compiled(attend, *inputs)
    assert (report.fused, report.launches) == ({"rope": 2}, 1)
    assert result[0].stride() == attend(*inputs)[0].stride()
    assert_as_accurate_as_eager(result, attend, *inputs)


def test_a_rotation_of_a_rotation_keeps_its_own_launch():
    def twice(x, cos, sin):
        return halves(halves(x, cos, sin).tanh(), cos, sin)

    inputs = operands()
    result, report = run_grafted(twice, *inputs)
    assert (report.fused, report.launches) == ({"rope": 2}, 2)
    assert_as_accurate_as_eager(result, twice, *inputs)


def test_a_key_that_is_copied_over_the_query_keeps_its_own_launch():
    def overwriting(x, cos, sin):
        query = halves(x, cos, sin)
        return query + halves(query.clone().copy_(x[:, :1]), cos, sin)

    inputs = operands()
    result, report = run_grafted(overwriting, *inputs)
    assert (report.fused, report.launches) == ({"rope": 2}, 2)
    assert_as_accurate_as_eager(result, overwriting, *inputs)


def test_a_fixed_factor_beside_a_dynamic_one_is_left():
    def blend(x, first, second):
        a, b = x.chunk(2, -1)
        return first * a + second * b

    inputs = [torch.randn(3, 8), torch.randn(4), torch.randn(4)]
    for vector in inputs[1:]:
        torch._dynamo.mark_static(vector)
    result, report = run_grafted(blend, *inputs, dynamic=True)
    assert report.sites == []
    assert torch.equal(result, blend(*inputs))


def test_proportional_rope_turns_two_separate_ranges_of_channels():
    x, *_ = operands(dtype=torch.float32)
    frequencies = torch.cat([torch.rand(3), torch.zeros(9)]).repeat(2)
    angles = torch.arange(3, 8)[:, None] * frequencies
    result, report = run_grafted(halves, x, angles.cos(), angles.sin())
    assert report.fused == {"rope": 1}
    assert (result != x).flatten(0, 2).any(0).nonzero().flatten().tolist() == [0, 1, 2, 12, 13, 14]
    assert_as_accurate_as_eager(result, halves, x, angles.cos(), angles.sin())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, c, s: x * c + x.flip(-1) * s, "paired neither"),
        (lambda x, c, s: swapped(x) * s - x * c, "signs"),
        (lambda x, c, s: halves(x, c.flip(-1), s), "a table has neither"),
        (lambda x, c, s: halves(x[..., :1, :], c, s), "tables have rows"),
        (lambda x, c, s: halves(x.double(), c, s), "fp64"),
        (lambda x, c, s: x * c + swapped(x.tanh()) * s, "it is not `x * cos"),
    ],
)
def test_a_near_miss_is_left_with_its_reason(function, reason):
    inputs = operands()
    result, report = run_grafted(function, *inputs)
    assert not report.found
    assert reason in report.sites[0].reason
    assert torch.equal(result, function(*inputs))
