"""Rare spellings: a weight on the left, RoPE by `roll` or by assignment, activations by `where`."""

import pytest
import torch
import torch.nn.functional as F
from both_hosts import WITH_KERNELS, Model, assert_left, judged, on_each_host

LINEAR, ROPE = {"linear": 1}, {"rope": 1}

ON_THE_LEFT = {
    "a vector": lambda x, w, b: w @ x[0],
    "a vector and a bias": lambda x, w, b: (w @ x[0] + b).relu(),
    "a column": lambda x, w, b: w @ x[:1].T + b[:, None],
    "a computed column": lambda x, w, b: w @ x[:1].tanh().T,
    "transposed back": lambda x, w, b: (w @ x.T).T,
    "addmm": lambda x, w, b: torch.addmm(b[:, None], w, x.T, alpha=0.5, beta=2).T,
    "einsum": lambda x, w, b: torch.einsum("oi,ti->to", w, x),
}


def on_the_left(function):
    return Model(function, w=torch.randn(80, 24), b=torch.randn(80)), torch.randn(3, 24)


@on_each_host
@pytest.mark.parametrize("name", ON_THE_LEFT)
def test_a_weight_on_the_left_is_the_weight(host, name):
    (site,) = judged(host, *on_the_left(ON_THE_LEFT[name]), expect=LINEAR).sites
    assert " @ fp32[80, 24].T" in site.problem or " @ fp32[24, 80]" in site.problem


@on_each_host
def test_tokens_that_stay_on_the_last_axis_are_a_near_miss(host):
    left = on_the_left(lambda x, w, b: w @ x.tanh().T)
    assert_left(host, *left, pattern="linear", because="write `x @ weight.T`")


def test_many_tokens_of_a_file_are_not_taken_for_the_weight_of_one_output():
    model = Model(lambda x, w: x @ w, w=torch.randn(24, 1))
    (site,) = judged("onnx bodies", model, torch.randn(80, 24), expect=LINEAR).sites
    assert site.problem == "fp32[80, 24] @ fp32[24, 1]"


def assigned(x, cos, sin, signs):
    out, (a, b), cos, sin = torch.zeros_like(x), (x[..., ::2], x[..., 1::2]), cos[:, :8], sin[:, :8]
    out[..., ::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def assigned_in_part(x, cos, sin, signs):
    out, part = x.clone(), x[..., :8]
    out[..., :8] = part * cos[:, :8] + torch.cat([-part[..., 4:], part[..., :4]], -1) * sin[:, :8]
    return out


ROTATIONS = {
    "roll": lambda x, cos, sin, signs: x * cos + x.roll(8, -1) * sin,
    "roll and signs": lambda x, cos, sin, signs: x * cos + x.roll(-8, -1) * signs * sin,
    "signs in the table": lambda x, cos, sin, signs: x * cos + x.roll(8, -1) * (signs * sin),
    "assigned": assigned,
    "assigned in part": assigned_in_part,
}


def rotation(function):
    cos, sin, signs = *torch.randn(2, 5, 16).unbind(), torch.arange(16).ge(8) * 2.0 - 1
    return Model(function, cos=cos.clone(), sin=sin.clone(), signs=signs), torch.randn(2, 3, 5, 16)


@on_each_host
@pytest.mark.parametrize("name", ROTATIONS)
def test_each_rotation(host, name):
    judged(host, *rotation(ROTATIONS[name]), expect=ROPE)


@pytest.mark.parametrize(("dynamo", "dynamic"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("function", [assigned, assigned_in_part])
def test_each_exporters_scatter(function, dynamo, dynamic):
    exporter = {"dynamo": dynamo, "opset": 18}
    if dynamo and dynamic:
        exporter["dynamic_shapes"] = [(dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)]
    judged("onnx bodies", *rotation(function), expect=ROPE, dynamic=dynamic, exporter=exporter)


@on_each_host
def test_a_roll_by_less_than_half_is_no_rotation(host):
    left = rotation(lambda x, cos, sin, signs: x * cos + x.roll(3, -1) * sin)
    assert_left(host, *left, pattern="rope", because="paired neither")


ACTIVATIONS = {
    "relu": lambda y: torch.where(y < 0, 0, y),
    "relu, NaN to zero": lambda y: torch.where(y > 0, y, torch.zeros_like(y)),
    "relu2": lambda y: F.relu(y).square(),
    "relu2, NaN to zero": lambda y: torch.where(y >= 0, y * y, 0),
    "-inf to NaN, relu": lambda y: y * (y > 0),
    "-inf to NaN, relu2": lambda y: y * F.relu(y),
    "leaky_relu": lambda y: torch.where(y > 0, y, 0.25 * y),
    "at least, hardswish": lambda y: torch.where(
        y <= -3, 0, torch.where(y >= 3, y, y * (y + 3) / 6)
    ),
    "relu6, NaN to zero": lambda y: torch.where(
        (y > 0) & (y < 6), y, torch.where(y >= 6, 6.0, 0.0)
    ),
}
OTHERS = {
    "another threshold": lambda y: torch.where(y > 0.5, y, 0),
    "a gap": lambda y: torch.where((y < 0) | (y > 5000), 0, y),
    "a narrow gap": lambda y: torch.where((y < 0) | (y > 100) & (y < 100.01), 0, y),
    "a gap in the square": lambda y: F.relu(y) * torch.where((y * y > 100) & (y * y < 200), 0, 1.0),
    "another tensor's sign": lambda y: torch.where(y.flip(0) < 0, 0, y),
}


def activated(activation):
    """The bias gives the activation every kind of number."""
    bias = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e4, -1e4, 4, -4, 7, 0, 0])
    layer = Model(lambda x, w, b: activation(F.linear(x, w, b)), w=torch.randn(10, 8), b=bias)
    return layer, torch.randn(3, 8)


@pytest.mark.parametrize("host", WITH_KERNELS)
@pytest.mark.parametrize("steps", ACTIVATIONS)
def test_an_activation_treats_nan_and_infinity_as_its_spelling_does(host, steps):
    (site,) = judged(host, *activated(ACTIVATIONS[steps]), expect=LINEAR).sites
    assert site.launch == f"linear, with {steps}"


@on_each_host
@pytest.mark.parametrize("name", OTHERS)
def test_any_other_choice_stays_outside_the_kernel(host, name):
    (site,) = judged(host, *activated(OTHERS[name]), expect=LINEAR).sites
    assert not site.launch


@on_each_host
@pytest.mark.parametrize("gate", [lambda g: g * (g > 0), lambda g: g.masked_fill(g < 0, 0) ** 2])
def test_such_a_gate_makes_a_gated_mlp(host, gate):
    v, w = torch.randn(2, 16, 8)
    model = Model(lambda x, v, w: gate(F.linear(x, v)) * F.linear(x, w), v=v.clone(), w=w.clone())
    judged(host, model, torch.randn(3, 8), expect={"linear": 2, "gated_mlp": 1})
