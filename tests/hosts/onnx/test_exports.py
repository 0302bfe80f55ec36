"""The zoo as torch exports it, against eager. `pytest -m exhaustive` runs the rest."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from devices import DTYPES
from exports import export
from grafting import assert_as_accurate_as_eager
from onnx_graphs import BF16, op_types, rewritten, run, with_and_without_library
from zoo import MIXTURES, ZOO

from opgraft.verify.torch.float64 import array_of

FAMILIES = [family for family in ZOO if family != "llama4"]  # Complex numbers do not export.
IN_CI = ("llama", "gptj", "gemma4", "deepseek_v3", "resnet")


def cases(families):
    return [f if f in IN_CI else pytest.param(f, marks=pytest.mark.exhaustive) for f in families]


def feeds_of(inputs):
    return {f"in{index}": array_of(tensor) for index, tensor in enumerate(inputs)}


def tensor_of(array):
    if array.dtype == BF16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array)


def sites_of(family):
    # In an fp32 model a router has no casts.
    left = "router", *MIXTURES
    return {name: n for name, n in ZOO[family].sites.items() if n and name not in left}


def assert_agrees_with_eager(path, model, *all_inputs):
    runs = with_and_without_library(path, *map(feeds_of, all_inputs))
    for inputs, both in zip(all_inputs, runs, strict=True):
        for (result,) in both:
            assert_as_accurate_as_eager(tensor_of(result), model, *inputs)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def once(family, dtype="fp32", **options):
        model, inputs = ZOO[family].build(DTYPES[dtype]), ZOO[family].inputs(4, DTYPES[dtype])
        path = tmp_path_factory.mktemp(family) / "model.onnx"
        return export(model, inputs, path, **options), model, inputs

    return once


@pytest.mark.parametrize("family", cases(FAMILIES))
def test_each_family(exported, family):
    source, model, inputs = exported(family)
    assert_agrees_with_eager(rewritten(source, sites_of(family))[0], model, inputs)


@pytest.mark.parametrize("family", cases(["llama", "phi", "gptj"]))
def test_dynamic_legacy_exports(exported, family):
    source, model, _ = exported(family, dynamo=False, dynamic=True, opset=14)
    one, many = (ZOO[family].inputs(tokens, torch.float32) for tokens in (1, 40))
    batch = [tensor.repeat(3, 1) for tensor in ZOO[family].inputs(3, torch.float32)]
    assert_agrees_with_eager(rewritten(source, sites_of(family))[0], model, one, many, batch)


@pytest.mark.parametrize("family", cases(["gptj", "cohere", "phi", "t5"]))
def test_dynamic_exports_whose_sizes_only_the_file_states(tmp_path, family):
    model = ZOO[family].build(torch.float32)
    inputs = [[t.repeat(2, 1) for t in ZOO[family].inputs(n, torch.float32)] for n in (4, 7)]
    source = export(model, inputs[0], tmp_path / "model.onnx", dynamic=True)
    assert_agrees_with_eager(rewritten(source, sites_of(family))[0], model, inputs[1])


@pytest.mark.parametrize(
    ("dtype", "opset"), [("fp16", 18), pytest.param("fp32", 23, marks=pytest.mark.exhaustive)]
)
def test_other_types_and_opsets(exported, dtype, opset):
    source, model, inputs = exported("llama", dtype, opset=opset)
    assert_agrees_with_eager(rewritten(source, sites_of("llama"))[0], model, inputs)


class Router(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(24, 128, dtype=dtype))

    def forward(self, x):
        return torch.nn.functional.linear(x.float(), self.weight.float())


@pytest.mark.parametrize("stored", ["bf16", "fp32"])
def test_a_bf16_router(tmp_path, stored):
    model = Router(DTYPES[stored]).eval()
    inputs = [[torch.randn(2, tokens, 128, dtype=torch.bfloat16)] for tokens in (3, 1, 40)]
    source = export(model, inputs[0], tmp_path / "router.onnx", dynamic=True)
    path, _ = rewritten(source, {"linear": 1, "router": 1})
    assert_agrees_with_eager(path, model, *inputs)


@pytest.mark.parametrize("family", cases(f for f in FAMILIES if ZOO[f].sites["rope"]))
def test_standard_ops(exported, family):
    source, model, inputs = exported(family)
    sites = {name: n for name, n in sites_of(family).items() if name in ("rms_norm", "rope")}
    path, _ = rewritten(source, sites, standard_ops=True, policy="profitable")
    after = onnx.load(path)
    assert {(o.domain, o.version) for o in after.opset_import} == {("", 23)} and not after.functions
    counts = [op_types(after).count(op) for op in ("RMSNormalization", "RotaryEmbedding")]
    assert counts == [sites.get("rms_norm", 0), sites["rope"]]
    (result,) = run(onnxruntime.InferenceSession(path), feeds_of(inputs))
    assert_as_accurate_as_eager(tensor_of(result), model, *inputs)
