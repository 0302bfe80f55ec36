"""What must survive a graft. These go through Inductor, which trusts the graph that we leave."""

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICES
from grafting import assert_as_accurate_as_eager, run_compiled

pytestmark = pytest.mark.parametrize("device", DEVICES)


def operands(device):
    return torch.randn(2, 3, 40, device=device), torch.randn(24, 40, device=device)


def norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def test_a_write_between_two_layers_is_seen_by_the_second_and_by_the_caller(device):
    def layers(x, weight):
        before = F.linear(x, weight)
        x[:, 1].mul_(3)
        return before, F.linear(x, weight), x + 0

    inputs = operands(device)
    written = [tensor.clone() for tensor in inputs]
    result, report = run_compiled(layers, *written)
    assert report.fused == {"linear": 2}
    assert_as_accurate_as_eager(result, layers, *inputs)
    assert torch.equal(written[0], result[2])


def test_no_norm_is_fused_across_a_write(device):
    def interrupted(x):
        root = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        x.view(-1)[::2].add_(1)
        return x * root

    x, _ = operands(device)
    result, report = run_compiled(interrupted, x.clone())
    assert not report.fused
    assert "does not multiply" in report.sites[0].reason
    assert_as_accurate_as_eager(result, interrupted, x)


def test_inner_values_with_other_users_survive(device):
    def layer(x):
        mean = x.pow(2).mean(-1, keepdim=True)
        root = torch.rsqrt(mean + 1e-6)
        return x * root, mean, root

    x, _ = operands(device)
    result, report = run_compiled(layer, x)
    assert report.fused == {"rms_norm": 1}
    assert_as_accurate_as_eager(result, layer, x)


def test_outputs_keep_their_strides_and_stay_separate_tensors(device):
    def layers(x, weight):
        out = F.linear(x, weight)
        return norm(x.transpose(0, 1)), out, out.clone()

    inputs = operands(device)
    result, report = run_compiled(layers, *inputs)
    assert report.fused == {"linear": 1, "rms_norm": 1}
    assert_as_accurate_as_eager(result, layers, *inputs)
    assert [out.stride() for out in result] == [out.stride() for out in layers(*inputs)]
    assert result[1].data_ptr() != result[2].data_ptr()


@torch.library.custom_op(
    "tests::in_memory", mutates_args=(), tags=[torch.Tag.needs_fixed_stride_order]
)
def in_memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).clone()


in_memory.register_fake(lambda x: x.new_empty(x.numel()))

READERS_OF_STRIDES = {
    "as_strided": lambda y: y.as_strided((5, 7), (9, 1)) + 1,
    "a custom op": in_memory,
    "cond": lambda y: torch.cond(y.sum() > 0, lambda y: y + 1, lambda y: y * 2, (y,)),
}


@pytest.mark.parametrize("reader", READERS_OF_STRIDES)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_result_keeps_its_traced_layout_for_whatever_reads_it(device, reader, dynamic):
    def layers(x, weight):
        relaid = F.linear(x, weight).permute(2, 0, 1).contiguous().permute(1, 2, 0)
        return [READERS_OF_STRIDES[reader](y) for y in (relaid, norm(x.transpose(0, 1)))]

    inputs = operands(device)
    result, report = run_compiled(layers, *inputs, dynamic=dynamic)
    assert report.fused == {"linear": 1, "rms_norm": 1}
    assert_as_accurate_as_eager(result, layers, *inputs)


def test_a_reshape_with_an_inferred_dynamic_size(device):
    def layer(x, weight):
        return F.linear(x, weight).view(-1, 4, weight.shape[0])

    inputs = torch.randn(12, 40, device=device), operands(device)[1]
    result, report = run_compiled(layer, *inputs, dynamic=True)
    assert report.fused == {"linear": 1}
    assert_as_accurate_as_eager(result, layer, *inputs)


def test_random_numbers_are_drawn_in_the_same_order(device):
    def layer(x):
        hidden = x + x.flip(0)
        return torch.rand_like(hidden), torch.rand(5, device=device), norm(hidden)

    x, _ = operands(device)
    with torch._inductor.config.patch(fallback_random=True):
        torch.manual_seed(1)
        result, report = run_compiled(layer, x)
    torch.manual_seed(1)
    assert report.fused == {"rms_norm": 1}
    torch.testing.assert_close(result, layer(x))


def test_a_size_as_epsilon_is_left(device):
    def layer(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + x.shape[0])

    x, _ = operands(device)
    result, report = run_compiled(layer, x, dynamic=True)
    assert "only inside one of torch's ops" in report.sites[0].reason
    assert_as_accurate_as_eager(result, layer, x)


def test_changed_weights_are_used_by_the_next_call(device):
    x, weight = operands(device)
    layer = torch.nn.Linear(40, 24, device=device)
    changes = [
        lambda: layer.weight.data.add_(1),
        lambda: layer.load_state_dict({"weight": weight}, strict=False),
        lambda: layer.load_state_dict({"weight": -weight}, strict=False, assign=True),
    ]
    for change in [lambda: None, *changes]:
        change()
        result, report = run_compiled(layer, x)
        assert report.fused == {"linear": 1}
        assert_as_accurate_as_eager(result, layer, x)


def test_autocast_keeps_its_types(device):
    def layer(x, weight):
        with torch.autocast(device, torch.bfloat16):
            return F.linear(x, weight)

    inputs = operands(device)
    result, report = run_compiled(layer, *inputs)
    assert report.fused == {"linear": 1}
    assert_as_accurate_as_eager(result, layer, *inputs)


def test_both_branches_of_a_condition_are_grafted(device):
    def layer(x, weight):
        branches = (lambda x, w: F.linear(x, w), lambda x, w: F.linear(x, w) * 2)
        return torch.cond(x.sum() > 0, *branches, (x, weight))

    x, weight = operands(device)
    for signed in (x, -x):
        result, report = run_compiled(layer, signed, weight)
        assert report.fused == {"linear": 2}
        scale = 1 if signed.sum() > 0 else 2
        assert_as_accurate_as_eager(result / scale, F.linear, signed, weight)


def test_a_token_count_that_depends_on_data(device):
    def layer(x, weight):
        return F.linear(x[x[..., 0] > 0], weight)

    inputs = operands(device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        _, left = run_compiled(layer, *inputs, policy="profitable")
        result, report = run_compiled(layer, *inputs)
    assert left.sites[0].reason == "the token count is not known in advance"
    assert report.fused == {"linear": 1}
    assert_as_accurate_as_eager(result, layer, *inputs)
