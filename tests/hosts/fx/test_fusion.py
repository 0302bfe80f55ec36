import pytest
import torch
import torch.nn.functional as F
from attentions import cache_argument, decoder, prefilled
from devices import DEVICES
from grafting import assert_as_accurate_as_eager, run_compiled, run_grafted
from zoo import ZOO

import opgraft


def norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=0.1)


def operands(device="cpu"):
    shapes = [(2, 3, 40), (40, 40), (24, 40)]
    return [torch.randn(shape, device=device) / 4 for shape in shapes]


LAUNCHES = {
    "norm into a layer": (["rms_norm + linear"], lambda x, v, w: F.linear(norm(x), w)),
    "norm into siblings": (
        ["rms_norm + 2 linear, with relu"],
        lambda x, v, w: (F.linear(n := norm(x), v), F.linear(n, w).relu()),
    ),
    "norm before a flattening": (
        ["rms_norm + linear"],
        lambda x, v, w: F.linear(norm(x).flatten(0, 1), w),
    ),
    "a norm that is also a result": (
        ["rms_norm + linear"],
        lambda x, v, w: (n := norm(x), F.linear(n, w)),
    ),
    "a norm that parallel branches share": (
        ["layer_norm + linear", "2 linear + gated_mlp, with silu"],
        lambda x, v, w: (
            F.linear(n := F.layer_norm(x, [40], v[0], v[1]), w),
            F.silu(F.linear(n, v)) * F.linear(n, v[:, :].T.T),
        ),
    ),
    "norms after a layer and before the next": (
        ["linear", "2 rms_norm + linear"],
        lambda x, v, w: (h := x + norm(F.linear(x, v)), F.linear(norm(h), w)),
    ),
    "a norm after a layer, and a scale": (
        ["linear", "rms_norm + linear"],
        lambda x, v, w: (h := (x + norm(F.linear(x, v))) * v[0, :1], F.linear(h, w)),
    ),
    "a last norm after a layer": (
        ["linear", "rms_norm, with add"],
        lambda x, v, w: x + norm(F.linear(x, v)),
    ),
    "three norms in a row": (
        ["rms_norm", "2 rms_norm + linear"],
        lambda x, v, w: F.linear(norm(norm(norm(x))), w),
    ),
    "a norm for each head": (
        ["rms_norm", "linear"],
        lambda x, v, w: F.linear(norm(x.unflatten(-1, (4, 10))).flatten(-2), w),
    ),
    "a norm that is also the residual": (
        ["rms_norm", "linear, with add"],
        lambda x, v, w: F.linear(n := norm(x), v) + n,
    ),
    "activation and residual": (
        ["linear, with gelu, add"],
        lambda x, v, w: x + F.gelu(F.linear(x, v, w[0])),
    ),
    "residual before a norm": (
        ["linear, with add", "rms_norm + linear"],
        lambda x, v, w: (h := x + F.linear(x, v), F.linear(norm(h), w)),
    ),
    "an adapter": (
        ["linear", "linear", "linear, with add"],
        lambda x, v, w: F.linear(x, v) + F.linear(x, w) @ w,
    ),
    "a layer as its sibling's addend": (
        ["linear", "linear"],
        lambda x, v, w: torch.addmm((y := x[0]) @ v, y, v.T),
    ),
    "the sum of two layers": (
        ["linear", "linear, with add"],
        lambda x, v, w: F.linear(x, v) + x @ v,
    ),
    "layouts that differ": (["linear", "linear"], lambda x, v, w: (F.linear(x, w), x @ v)),
    "a sibling with one head": (
        ["rms_norm + 2 linear"],
        lambda x, v, w: (F.linear(n := norm(x), v), F.linear(n, w).unsqueeze(1)),
    ),
    "six siblings": (
        ["4 linear", "2 linear"],
        lambda x, v, w: [F.linear(x, part) for part in w.chunk(6)],
    ),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", LAUNCHES)
def test_launches(name, dynamic):
    (launches, function), inputs = LAUNCHES[name], operands()
    for weight in inputs[1:]:
        torch._dynamo.mark_static(weight)
    result, report = run_grafted(function, *inputs, dynamic=dynamic)
    assert (report.fused, report.launches) == (report.found, len(launches))
    assert {site.launch or site.pattern for site in report.sites if site.fused} == {*launches}
    assert_as_accurate_as_eager(result, function, *inputs)


@pytest.mark.parametrize("device", DEVICES)
def test_siblings_do_not_merge_across_a_write(device):
    def layers(x, first, second):
        before = F.linear(x, first)
        x.mul_(2)
        return before + x, F.linear(x, second)

    inputs = operands(device)
    result, report = run_compiled(layers, *(tensor.clone() for tensor in inputs))
    assert (report.fused, report.launches) == ({"linear": 2}, 2)
    assert_as_accurate_as_eager(result, layers, *inputs)


@pytest.fixture
def llama():
    entry = ZOO["llama"]
    return entry.build(torch.bfloat16), *entry.inputs(1, torch.bfloat16)


@pytest.mark.parametrize(("target", "policy"), [("h100", "profitable"), ("x86-avx2", "always")])
def test_a_llama_decode_layer_has_four_launches(llama, target, policy):
    report = opgraft.explain(*llama, target=target, policy=policy, disable=["rope"])
    layer = [
        site for site in report.sites if ".layers.1." in site.location and site.pattern != "rope"
    ]
    assert all(site.fused for site in layer)
    assert list(dict.fromkeys(site.launch for site in layer)) == [
        "rms_norm + 3 linear",
        "linear, with add",
        "rms_norm + 2 linear + gated_mlp, with silu",
    ]
    assert report.launches == 2 * 4 + 1


@pytest.mark.parametrize("pattern", ["rms_norm", "gated_mlp", "rope", "linear"])
def test_a_pattern_that_is_turned_off_is_found_and_the_others_are_grafted(llama, pattern):
    sites = {name: count for name, count in ZOO["llama"].sites.items() if count}
    result, report = run_grafted(*llama, disable=[pattern])
    assert report.found == sites
    assert report.fused == {name: count for name, count in sites.items() if name != pattern}
    assert all("turned off" in site.reason for site in report.sites if not site.fused)
    assert_as_accurate_as_eager(result, *llama, exact_dtype=torch.float32)


def test_a_merged_op_can_pay_where_its_parts_do_not():
    layers = [torch.nn.Linear(256, 256, bias=False, dtype=torch.bfloat16) for _ in range(2)]
    x = torch.randn(1, 256, dtype=torch.bfloat16)
    assert not opgraft.explain(layers[0], x, target="x86-avx2").fused
    report = opgraft.explain(lambda x: [layer(x) for layer in layers], x, target="x86-avx2")
    assert (report.fused, report.launches) == ({"linear": 2}, 1)


def test_the_report_marks_the_routers_split_and_an_option_turns_it_off():
    def router(x, weight):
        return F.linear(x.float(), weight).topk(2)

    inputs = torch.randn(64, 512).bfloat16(), torch.randn(16, 512)
    split = opgraft.explain(router, *inputs, target="h100")
    exact = opgraft.explain(router, *inputs, target="h100", approximate=False, policy="always")
    assert split.fused == exact.fused == {"router": 1, "linear": 1}
    assert "approximate: the weight is split into two bf16 terms" in str(split)
    assert "approximate" not in str(exact)


@pytest.mark.parametrize(
    ("family", "launches"),
    [("gpt_neox", 5), ("phi", 4), ("starcoder2", 5), ("gemma2", 5), ("olmo2", 5), ("glm4", 5)],
)
def test_no_family_takes_more_launches_for_a_layer_than_llama(family, launches):
    model = decoder(family, torch.bfloat16, attention="eager" if family == "gemma2" else "sdpa")
    cache, mask = prefilled(model, ids := torch.randint(1, 99, (1, 6)))

    def step(ids, mask, cache):
        return model(ids, attention_mask=mask, **cache_argument(model, cache)).logits

    report = opgraft.explain(step, ids[:, :1], mask, cache, target="h100", mode="reduce-overhead")
    assert report.launches == 2 * launches + 1
    assert not [site for site in report.sites if not site.fused]
