"""Inductor's rewrites of a matmul neither hide it from us, nor are lost on one that we leave."""

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICES, HAS_GPU, TRITON_DEVICE
from grafting import assert_as_accurate_as_eager, run_compiled
from torch._inductor import config
from torch._inductor.fx_passes import pad_mm

import opgraft


@pytest.fixture
def lowered_graphs():
    seen = []
    with config.patch(post_grad_custom_post_pass=lambda graph: seen.append(str(graph))):
        yield seen


@pytest.fixture
def eager_padding(monkeypatch):
    """Inductor pads only on a GPU, and only where a timing says so. Now it always does."""
    if not HAS_GPU:
        monkeypatch.setattr(pad_mm, "check_device", lambda *_: True)
        monkeypatch.setattr(pad_mm, "has_triton", lambda: True)
    with config.patch(force_shape_pad=True):
        yield


def unaligned_operands(bias=False):
    shapes = [(3, 37), (21, 37), (21,)] if bias else [(3, 37), (21, 37)]
    return [torch.randn(shape, dtype=torch.float16, device=TRITON_DEVICE) for shape in shapes]


def linear(*operands):
    return F.linear(*operands)


@pytest.mark.parametrize("device", DEVICES)
def test_a_matmul_that_we_leave_still_gets_inductors_own_decomposition(device, lowered_graphs):
    """Inductor turns a product this small, or any of one token on a GPU, into a sum."""
    x, weight = torch.randn(1, 4, device=device), torch.randn(1, 4, device=device)
    with config.patch(coordinate_descent_tuning=True):
        result, report = run_compiled(lambda x, w: x @ w.T, x, weight, disable=["linear"])
    assert report.found == {"linear": 1}
    assert "aten.sum" in lowered_graphs[0]
    assert "aten.mm" not in lowered_graphs[0]
    assert_as_accurate_as_eager(result, F.linear, x, weight)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [(), (1,), (2,)])
def test_ropes_angles_are_no_matmul_and_so_fuse(device, batch, lowered_graphs):
    def cosines(frequencies, positions):
        return (frequencies @ positions).mT.cos()

    operands = torch.rand(*batch, 8, 1, device=device), torch.rand(*batch, 1, 3, device=device)
    result, _ = run_compiled(cosines, *operands)
    assert "aten.bmm" not in lowered_graphs[0]
    assert "aten.mm" not in lowered_graphs[0]
    assert_as_accurate_as_eager(result, cosines, *operands)


@pytest.mark.parametrize("bias", [False, True])
def test_padding_does_not_hide_a_weight(bias, eager_padding, lowered_graphs):
    operands = unaligned_operands(bias)
    result, report = run_compiled(linear, *operands, target="h100")
    assert report.fused == {"linear": 1}
    assert "constant_pad_nd" not in lowered_graphs[0]
    assert_as_accurate_as_eager(result, linear, *operands)


def test_padding_does_not_hide_a_weight_from_explain(eager_padding):
    report = opgraft.explain(linear, *unaligned_operands(), target="h100", policy="always")
    assert report.fused == {"linear": 1}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("wanted", [False, True])
def test_a_matmul_that_we_leave_is_padded_as_the_user_set(
    wanted, dynamic, eager_padding, lowered_graphs
):
    x, weight = unaligned_operands()
    torch._dynamo.mark_static(weight)
    with config.patch(shape_padding=wanted):
        result, report = run_compiled(
            linear, x, weight, dynamic=dynamic, target="h100", disable=["linear"]
        )
    assert (report.found, report.fused) == ({"linear": 1}, {})
    assert ("constant_pad_nd" in lowered_graphs[0]) == wanted
    assert_as_accurate_as_eager(result, linear, x, weight)
