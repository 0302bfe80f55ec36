"""No shape is square and no weight is 1, since those hide most mistakes."""

import pytest
import torch
import torch.nn.functional as F
from both_hosts import WITH_KERNELS, Model, assert_left, judged, on_each_host

NORM = {"rms_norm": 1}


def rows(*shape, dtype=torch.float32):
    return torch.randn(shape or (2, 5, 40)).to(dtype)


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def norm(x, epsilon=1e-6):
    return x * torch.rsqrt(mean_square(x) + epsilon)


def scaled_by(statistic):
    return lambda x, *others: x * torch.rsqrt(statistic(x, *others) + 1e-6)


LEFT = {
    "another axis": (scaled_by(lambda x: x.pow(2).mean(1, keepdim=True)), "not the last"),
    "several axes": (scaled_by(lambda x: x.pow(2).mean((1, 2), keepdim=True)), "not the last"),
    "no axes given": (scaled_by(lambda x: x.pow(2).mean()), "not the last"),
    "exponent 3": (scaled_by(lambda x: x.abs().pow(3).mean(-1, keepdim=True)), "not the square"),
    "exponent 2.001": (scaled_by(lambda x: x.abs().pow(2.001).mean(-1, True)), "not the square"),
    "two tensors": (scaled_by(lambda x: (x * x.tanh()).mean(-1, True)), "not the square"),
    "another tensor": (scaled_by(lambda x: mean_square(x.tanh())), "does not multiply"),
    "epsilon after the root": (lambda x: x / (mean_square(x).sqrt() + 0.1), "must be inside"),
    "a clamped mean": (lambda x: x * mean_square(x).clamp(min=0.9).rsqrt(), "clamping"),
    "an epsilon per channel": (lambda x: norm(x, x[0, 0].abs()), "not one number"),
    "a root of -0.499": (lambda x: x * (mean_square(x) + 1e-6).pow(-0.499), "square root"),
}


@on_each_host
@pytest.mark.parametrize("case", LEFT)
def test_another_function_is_left(host, case):
    function, reason = LEFT[case]
    assert_left(host, Model(function), rows(), pattern="rms_norm", because=reason)


@on_each_host
def test_a_dropped_axis_that_lines_up_with_the_channels_is_left(host):
    model = Model(scaled_by(lambda x: x.pow(2).mean(-1)))
    assert_left(host, model, rows(40, 40), pattern="rms_norm", because="does not line up")


@on_each_host
@pytest.mark.parametrize(
    ("statistic", "shape"),
    [(lambda x: x.pow(2).mean(), (40,)), (lambda x: x.pow(2).mean(-1)[..., None], (40, 40))],
    ids=["no axes of a vector", "a dropped axis that is put back"],
)
def test_what_is_provably_the_last_axis_is_grafted(host, statistic, shape):
    judged(host, Model(scaled_by(statistic)), rows(*shape), expect=NORM)


EPSILONS = {
    "on the left": (lambda x: x * torch.rsqrt(0.3 + mean_square(x)), 1),
    "tiny": (lambda x: norm(x, 1e-30), 1e-15),
    "torch's default": (lambda x: F.rms_norm(x, [40], x[0, 0]), 3e-4),
}


@on_each_host
@pytest.mark.parametrize("case", EPSILONS)
def test_the_real_epsilon_is_carried(host, case):
    function, scale = EPSILONS[case]
    exporter = {"dynamo": True, "opset": 23} if "default" in case else None
    judged(host, Model(function), rows() * scale, expect=NORM, exporter=exporter)


@on_each_host
@pytest.mark.parametrize("shape", [(), (1,), (5, 1), (5, 40), (1, 1, 40), (1, 1, 1, 40)], ids=str)
def test_a_weight_keeps_its_broadcast_and_the_results_rank(host, shape):
    judged(host, Model(lambda x, w: norm(x) * w, w=torch.randn(shape)), rows(), expect=NORM)


MIXED = {
    "an fp32 weight": lambda h, w: (norm(h.float()) * w).bfloat16(),
    "one plus an fp32 weight": lambda h, w: (norm(h.float()) * (1 + w)).bfloat16(),
    "a cast before an fp32 weight": lambda h, w: norm(h.float()).bfloat16().float() * w,
}


@on_each_host
@pytest.mark.parametrize("case", MIXED)
@pytest.mark.parametrize("residual", [False, True], ids=["alone", "residual"])
def test_each_operand_is_read_in_its_own_type(host, case, residual):
    model = Model(lambda x, r, w: (MIXED[case](x + r if residual else x, w), -r), w=rows(40))
    judged(host, model, *(rows(8, 9, 40, dtype=torch.bfloat16) for _ in range(2)), expect=NORM)


@pytest.mark.parametrize("host", WITH_KERNELS)
@pytest.mark.parametrize("early", [True, False], ids=["before the weight", "after it"])
def test_it_rounds_where_the_graph_rounds(host, early):
    def layer(x, w):
        normed = norm(x.float())
        return normed.half() * w if early else (normed * w.float()).half()

    model = Model(layer, w=rows(40, dtype=torch.half))
    (site,) = judged(host, model, rows(8, 9, 40, dtype=torch.half), expect=NORM).sites
    assert (".to(fp16) *" in site.problem) == early


@pytest.mark.parametrize("host", WITH_KERNELS)
@pytest.mark.filterwarnings("ignore:.*says little")
def test_fp16_near_300_and_a_row_of_zeros_stay_finite(host):
    """The original overflows, and gives zeros. Ours is held to the float64 run all the same."""
    x = (300 + rows(3, 40)).half()
    x[1] = 0
    judged(host, Model(lambda x: norm(x.float(), 1e-5).half()), x, expect=NORM)
    judged(host, Model(lambda x: norm(x, 1e-5)), x, expect=NORM)
