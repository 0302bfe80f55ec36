"""Tables hold arbitrary numbers, since at position 0 every layout gives the same result."""

import pytest
import torch
from both_hosts import WITH_KERNELS, Model, assert_left, judged, on_each_host

ROPE = {"rope": 1}


def halves(x):
    a, b = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return torch.cat([-b, a], -1)


def rotated(x, cos, sin, partner=halves):
    return x * cos + partner(x) * sin


def tensors(x=(2, 3, 5, 16), table=(5, 16)):
    return torch.randn(x), torch.randn(table), torch.randn(table)


@on_each_host
@pytest.mark.parametrize("start", [0, 4, 8], ids=["first", "middle", "last"])
def test_a_part_of_each_head_turns_within_its_own_width(host, start):
    def partial(x, cos, sin):
        turned = rotated(x[..., start : start + 16], cos, sin)
        return torch.cat([x[..., :start], turned, x[..., start + 16 :]], -1)

    (site,) = judged(host, Model(partial), *tensors((2, 3, 5, 24)), expect=ROPE).sites
    # In an ONNX file, a join with an empty part stays outside the kernel.
    width, first = (16, 0) if "onnx" in host and start != 4 else (24, start)
    assert site.problem.startswith(f"fp32[2, 3, 5, {width}], channels {first} to {first + 15},")


@pytest.mark.parametrize("host", WITH_KERNELS)
def test_the_rest_of_a_head_is_copied_bit_for_bit(host):
    def changed_bits(x, cos, sin):
        out = torch.cat([rotated(x[..., :16], cos, sin), x[..., 16:]], -1)
        # The reciprocal tells -0 from 0.
        return (out != x)[..., 16:], (1 / out != 1 / x)[..., 16:], out

    x, cos, sin = tensors((2, 3, 5, 24))
    x[..., 16:20] = torch.tensor([-0.0, 1e-42, torch.inf, torch.nan])
    (site,) = judged(host, Model(changed_bits), x, cos, sin, expect=ROPE).sites
    assert "fp32[2, 3, 5, 24]" in site.problem


def cat(*parts):
    return torch.cat(parts, -1)


PARTNERS = {
    "interleaved": lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
    "a flipped sign": lambda x: cat(x[..., 8:], -x[..., :8]),
    "no sign": lambda x: cat(x[..., 8:], x[..., :8]),
}
NO_PARTNERS = {
    "swapped halves": lambda x: cat(-x[..., :8], x[..., 8:]),
    "stepped slices": lambda x: cat(-x[..., 1::2], x[..., ::2]),
    "an offset slice": lambda x: cat(-x[..., 7:15], x[..., :8]),
    "uneven parts": lambda x: cat(-x[..., 6:], x[..., :6]),
    "another axis": lambda x: torch.cat([-x[:, 2:], x[:, :2]], 1),
}


@on_each_host
@pytest.mark.parametrize("case", PARTNERS)
def test_each_pairing_and_sign_is_followed(host, case):
    judged(host, Model(lambda *t: rotated(*t, PARTNERS[case])), *tensors(), expect=ROPE)


@on_each_host
@pytest.mark.parametrize("case", NO_PARTNERS)
def test_other_slices_are_left(host, case):
    model = Model(lambda *t: rotated(*t, NO_PARTNERS[case]))
    assert_left(host, model, *tensors((2, 4, 5, 16)), pattern="rope", because="paired")


@on_each_host
@pytest.mark.parametrize(
    "table", [(16,), (1, 1, 4, 16), (2, 1, 4, 16), (2, 4, 1, 16), (4, 1, 16)], ids=str
)
def test_tables_broadcast_as_in_the_graph(host, table):
    """Heads and tokens are equal in number, so that only the broadcast tells them apart."""
    judged(host, Model(rotated), *tensors((2, 4, 4, 16), table), expect=ROPE)


@on_each_host
@pytest.mark.parametrize("key_heads", [1, 2])
def test_a_query_and_fewer_keys_that_are_cut_from_one_tensor(host, key_heads):
    def both(packed, cos, sin):
        query, key = packed[:, :4], packed[:, 4 : 4 + key_heads]
        return rotated(query, cos, sin), rotated(key, cos, sin), packed + 1

    judged(host, Model(both), *tensors((2, 8, 5, 16)), expect={"rope": 2})
