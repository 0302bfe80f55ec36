"""Where readers of quantised weights are known to go wrong, each with its right value."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import zoo_quantised
from both_hosts import Model, judged
from devices import device_of
from grafting import run_grafted
from msgspec.structs import replace
from quantised_layers import layer

from opgraft.hosts.fx.quantised import products
from opgraft.integrations.transformers.quantised.formulas import Formula
from opgraft.ir.quantisation import E2M1, NF4, Number, apply
from opgraft.runtime import launch
from opgraft.testing import NotEquivalent

pytestmark = pytest.mark.parametrize("target", ["host", "h100"])


def grafted(target, function, x, **parts):
    model = Model(function, **parts).to(device_of(target))
    with torch.no_grad():
        result, report = run_grafted(model, x.to(device_of(target)), target=target)
    assert report.fused == {"linear": 1}, str(report)
    return result.cpu()


def weight_of(target, formula, **parts):
    """[output, input], as the kernels read it."""
    x = torch.eye(formula.matrix[1], dtype=torch.bfloat16)
    return grafted(target, lambda x, **parts: formula(x, parts), x, **parts).T


def words(*shape, code):
    return torch.full(shape, code * 0x11111111, dtype=torch.int64).int()


@pytest.mark.parametrize(
    ("first_format", "stored", "code", "scale", "value"),
    [(True, 7, 9, 0.5, 0.5), (False, 7, 9, 0.5, 1), (True, 15, 3, 1, 3)],
)
def test_gptq_zero_points(target, first_format, stored, code, scale, value):
    formula = Formula("gptq", (8, 16), (1, 16), 4, int(first_format), first_format)
    parts = dict(codes=words(2, 8, code=code), zero=words(1, 1, code=stored))
    assert (
        weight_of(target, formula, **parts, scale=torch.full((1, 8), scale).half()) == value
    ).all()


def test_groups_in_activation_order(target):
    parts = dict(
        codes=words(1, 8, code=9), zero=words(2, 1, code=8), groups=torch.tensor([1, 0] * 4)
    )
    scale = torch.tensor([[1.0] * 8, [2.0] * 8])
    weight = weight_of(target, Formula("gptq", (8, 8), (1, 4), 4), **parts, scale=scale)
    assert weight[0].tolist() == [2, 1] * 4


def test_a_group_that_does_not_exist_gives_nan(target):
    parts = dict(
        codes=words(1, 8, code=9), zero=words(2, 1, code=8), groups=torch.tensor([1, 9] * 4)
    )
    assert (
        weight_of(target, Formula("gptq", (8, 8), (1, 4), 4), **parts, scale=torch.ones(2, 8))
        .isnan()
        .all()
    )


def test_awq_order(target):
    codes = torch.full((16, 1), 0x76543210, dtype=torch.int32)
    codes[1] = -0x01234568  # 0xFEDCBA98: the word is signed.
    parts = dict(codes=codes, zero=words(1, 1, code=0), scale=torch.ones(1, 8))
    weight = weight_of(target, Formula("awq", (8, 16), (1, 16), 4), **parts)
    assert weight[:, 0].tolist() == [0, 4, 1, 5, 2, 6, 3, 7] == (weight[:, 1] - 8).tolist()


def test_mxfp4_nibbles_and_scales(target):
    formula = Formula("e2m1", (2, 32), (1, 32), 4)
    parts = dict(
        codes=torch.full((2, 16), 0xF1, dtype=torch.uint8), table=torch.tensor(E2M1).half()
    )
    scale = torch.tensor([[128], [0]], dtype=torch.uint8)
    x = torch.eye(32, dtype=torch.bfloat16)[:2] * 2.0**100
    result = grafted(target, lambda x, **parts: formula(x, parts), x, **parts, scale=scale).T
    assert (result[0] / 2.0**100).tolist() == [1, -12] and (result[1] * 2.0**27).tolist() == [
        0.5,
        -6,
    ]


def test_a_short_last_block_of_rows(target):
    parts = dict(
        codes=torch.ones(192, 16).to(torch.float8_e4m3fn), scale=torch.tensor([[1.0], [2.0]])
    )
    weight = weight_of(target, Formula("bytes", (192, 16), (128, 128)), **parts)
    assert weight[:, 0].tolist() == [1] * 128 + [2] * 64


def test_a_scale_after_the_product_does_not_overflow(target):
    def forward(x, q, s):
        return F.linear(x, q.to(x.dtype)) * s

    x = torch.ones(1, 1024).half()
    parts = dict(
        q=torch.full((16, 1024), 127, dtype=torch.int8), s=torch.full((16,), 2.0**-7 / 127.5).half()
    )
    assert forward(x, **parts).isinf().all()
    assert grafted(target, forward, x, **parts)[0].tolist() == pytest.approx([7.97] * 16, abs=0.01)


def test_the_nans_of_fp8_stay_nans(target):
    codes = torch.zeros(16, 16, dtype=torch.uint8)
    codes[0, 0], codes[1, 5], codes[2, 9] = 0x7F, 0xFF, 0x7E
    parts = dict(codes=codes.view(torch.float8_e4m3fn), scale=torch.ones(16, 1))
    formula, x = Formula("bytes", (16, 16), (1, 16)), torch.ones(1, 16).bfloat16()
    result = grafted(target, lambda x, **parts: formula(x, parts), x, **parts)[0]
    assert result[:2].isnan().all() and result[2:4].tolist() == [448, 0]


def test_a_zero_row_of_torchaos_fp8_is_what_eager_gives(target):
    from torchao.quantization import Float8Tensor, PerRow

    dense = torch.randn(16, 32).bfloat16().index_fill(0, torch.tensor([3]), 0)
    weight, x = (
        Float8Tensor.from_hp(dense.to(device_of(target)), granularity=PerRow()),
        torch.ones(1, 32).bfloat16(),
    )
    result = grafted(target, lambda x, weight: F.linear(x, weight), x, weight=weight)
    torch.testing.assert_close(
        result[:, 3], F.linear(x.to(weight.device), weight)[:, 3].cpu(), equal_nan=True
    )


def test_an_nf4_block_runs_on_into_the_next_row(target):
    zoo_quantised.bitsandbytes()

    def forward(x, q, s):
        return torch.ops.bitsandbytes.gemm_4bit(x, q, [3, 96], s, 64, "nf4")

    parts = dict(q=torch.full((144, 1), 0xF0, dtype=torch.uint8), s=torch.arange(1.0, 6))
    weight = grafted(target, forward, torch.eye(96, dtype=torch.bfloat16)[::32], **parts).T
    assert NF4[15] == 1 and weight.tolist() == [[1, 1, 2], [2, 3, 3], [4, 4, 5]]


_CPU_INT4 = """
import sys, torch
from grafting import run_grafted
codes = torch.zeros(64, 16, dtype=torch.uint8)
codes[0, 0] = 0x21
pairs = torch.tensor([1.0, 8.0]).bfloat16().expand(1, 64, 2).contiguous()
product = lambda x, codes, pairs: torch._weight_int4pack_mm_for_cpu(x, codes, 32, pairs)
x = torch.eye(32).bfloat16()[:1]
result, report = run_grafted(product, x, codes, pairs)
assert report.fused == {"linear": 1} and result.equal(product(x, codes, pairs))
print(torch.backends.cpu.get_cpu_capability(), result.argmax().item())
"""


def test_the_order_of_a_cpus_int4_follows_torchs_kernels(target):
    """Each capability takes a process, so the two targets stand for the two lesser ones."""
    paths = os.pathsep.join([str(Path(zoo_quantised.__file__).parent), *sys.path])
    settings = {
        "ATEN_CPU_CAPABILITY": "avx2" if target == "host" else "default",
        "PYTHONPATH": paths,
    }
    ran = subprocess.run(
        [sys.executable, "-c", _CPU_INT4],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert ran.returncode == 0, ran.stderr
    capability, place = ran.stdout.split()[-2:]
    assert int(place) == {"AVX2": 16}.get(capability, 1)


FAULTS = {
    "nibble order": lambda scheme: scheme.changed(lambda r: replace(r, shifts=r.shifts[::-1])),
    "zero point": lambda scheme: replace(scheme, zero=apply("add", scheme.zero, Number(1))),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["bytes_low_first", "int4_op"])
@pytest.mark.parametrize("place", ["importer", "kernel"])
def test_a_planted_fault_is_caught(target, fault, name, place):
    read, instantiate = products.scheme_of, launch.prepared

    def misread(*arguments, **named):
        scheme, parts = read(*arguments, **named)
        return FAULTS[fault](scheme), parts

    def misbuilt(*arguments):
        op, spec, like = instantiate(*arguments)
        (own,) = op.attrs.layers
        wrong = replace(own, format=replace(own.format, scheme=FAULTS[fault](own.format.scheme)))
        return op.from_operands(replace(op.attrs, layers=(wrong,)), op.operands), spec, like

    planted = {
        "importer": (products, "scheme_of", misread),
        "kernel": (launch, "prepared", misbuilt),
    }
    with torch.device(device_of(target)):
        model, x = layer(name, k=128), torch.randn(1, 128).bfloat16()
    launch.forget()
    with (
        mock.patch.object(*planted[place]),
        pytest.raises(NotEquivalent, match="wrong result from linear"),
    ):
        judged("fx" if target == "host" else "fx h100", model, x, expect={"linear": 1})
    launch.forget()
