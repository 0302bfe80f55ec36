"""Quantised models as their libraries make and load them, under torch.compile and `accelerate`."""

import copy
import gc
import json
import pickle
import weakref
from pathlib import Path
from unittest import mock

import pytest
import quantised_layers
import torch
import transformers
import zoo_quantised
from both_hosts import judged
from devices import DEVICES
from generating import Pair, built, codegen_on, prompts
from quantised_layers import AWQ_ORDER, nibbles
from torch import nn
from zoo_quantised import LLAMA, TORCH

import opgraft
from opgraft.integrations.transformers.quantised import layers

EVERY_SITE = {"linear": 15, "rms_norm": 5, "rope": 4, "gated_mlp": 2}


def quantised_sites(report):
    return sum(
        site.fused and site.pattern == "linear" and "quantised" in site.problem
        for site in report.sites
    )


@pytest.mark.filterwarnings("ignore:opgraft. The check of output says little")
@pytest.mark.parametrize("name", TORCH)
def test_each_entry_of_the_zoo_is_grafted_and_right(name):
    model, inputs = TORCH[name].build(torch.bfloat16), LLAMA.inputs(2, torch.bfloat16)
    if not TORCH[name].linears:
        opgraft.accelerate(model)
    with torch.no_grad():
        model(*inputs)  # bitsandbytes may repack.
    report = judged("fx", model, *inputs, expect=EVERY_SITE)
    assert quantised_sites(report) == 14
    assert report.launches == (15 if name in ("float8_dynamic", "compressed_fp8") else 11)


def assert_stays_packed(pair, allowed=1e-4):
    """Both are given the same tokens."""
    before = {name: (t.dtype, t.shape) for name, t in pair.fast.state_dict().items()}
    with torch.no_grad():
        ours, theirs = pair.results(
            max_new_tokens=3,
            sequence_bias={(7,): 1e4},
            output_logits=True,
            return_dict_in_generate=True,
        )
    error = (torch.stack(ours.logits) - torch.stack(theirs.logits)).norm() / torch.stack(
        theirs.logits
    ).norm()
    assert error < allowed
    assert quantised_sites(opgraft.reports()[-1]) == 14
    assert before == {name: (t.dtype, t.shape) for name, t in pair.fast.state_dict().items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "FP8_DYNAMIC", "W8A8"])
def test_a_compressed_checkpoint_stays_packed(preset, device):
    pair = Pair(zoo_quantised.compressed(torch.float32, preset).model.to(device))
    # One activation that rounds the other way moves a logit by a percent.
    assert_stays_packed(pair, 0.05 if "16" not in preset else 1e-4)


@pytest.mark.parametrize(
    "preset", ["FP8_DYNAMIC", "W8A8", "FP8", "FP8_BLOCK", "MXFP4A16", "MXFP8A16", "W2A16"]
)
def test_op_by_op_a_layer_gives_the_bits_of_its_own_forward(preset):
    model, x = zoo_quantised.compressed(torch.bfloat16, preset), torch.randn(2, 3, 128).bfloat16()
    stock = copy.deepcopy(model)
    stock(*LLAMA.inputs(2, torch.bfloat16))
    ours, theirs = (
        own.model.model.layers[0].mlp.up_proj for own in (opgraft.accelerate(model), stock)
    )
    assert ours(x).equal(theirs(x)) and ours(x).any()
    assert ours.quantization_status != theirs.quantization_status


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W8A8"])
def test_inductor_keeps_the_rounding_of_activations(preset, device):
    """It drops casts between 16 and 32 bits, and must not drop this one."""
    model = opgraft.accelerate(zoo_quantised.compressed(torch.float32, preset).to(device))
    layer, x = model.model.model.layers[0].mlp.up_proj, torch.randn(2, 128, device=device)
    with torch.no_grad():
        compiled = torch.compile(layer, backend="opgraft", options={"policy": "always"})
        torch.testing.assert_close(compiled(x), layer(x))
    assert quantised_sites(opgraft.reports()[-1]) == 1


def test_restore_gives_the_checkpoint_back_to_its_library():
    model = zoo_quantised.compressed(torch.bfloat16, "MXFP4A16").model
    expected = copy.deepcopy(model).generate(**prompts(model), max_new_tokens=2)
    opgraft.restore(opgraft.accelerate(opgraft.accelerate(model)))
    assert model.generate(**prompts(model), max_new_tokens=2).equal(expected)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16


def test_a_checkpoint_that_was_called_first_still_rounds_its_activations():
    model = zoo_quantised.compressed(torch.float32, "W8A8").model
    model(**prompts(model))
    with pytest.warns(match="made its weights dense in the model's first call"):
        pair = Pair(model)
    ours, theirs = pair.results(
        max_new_tokens=2, rows=1, output_logits=True, return_dict_in_generate=True
    )
    torch.testing.assert_close(ours.logits, theirs.logits)
    assert "accelerate it before" in str(opgraft.reports()[-1])


def test_a_format_that_is_not_read_is_named_and_runs_as_before():
    with pytest.warns(match="left as they are, since its weights are pack-quantized in 3 bits"):
        model = opgraft.accelerate(zoo_quantised.compressed(torch.bfloat16, "W3A16").model)
    with pytest.warns(match="has a forward hook"):
        assert model.generate(**prompts(model), max_new_tokens=2).shape == (3, 8)


@pytest.mark.parametrize("method", ["fp8", "mxfp4", "compressed-tensors"])
def test_a_checkpoint_that_the_loader_made_dense_is_pointed_out(tmp_path, method):
    built().save_pretrained(tmp_path)
    model, config = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
        Path(tmp_path, "config.json"),
    )
    config.write_text(
        json.dumps(
            json.loads(config.read_text()) | {"quantization_config": {"quant_method": method}}
        )
    )
    with pytest.warns(match=rf"quantised \({method}\), but was made dense as it was loaded"):
        opgraft.accelerate(model)


class Words(nn.Module):
    """A layer of GPTQ or AWQ, as the kernels' reference code computes it."""

    def __init__(self, dense, awq=False, first_format=False, act_order=False, shuffled=False):
        super().__init__()
        self.out_features, self.in_features = outputs, inputs = dense.weight.shape
        self.bits, self.group_size, self.awq, self.plus, self.shuffled = (
            4,
            32,
            awq,
            first_format,
            shuffled,
        )
        shapes = {"qweight": (inputs, outputs // 8) if awq else (inputs // 8, outputs)}
        for name, shape in (shapes | {"qzeros": (inputs // 32, outputs // 8)}).items():
            self.register_buffer(name, torch.randint(-(2**31), 2**31, shape).int())
        self.register_buffer("scales", torch.rand(inputs // 32, outputs) / 100)
        self.register_buffer(
            "g_idx", (torch.randperm if act_order else torch.arange)(inputs).int() // 32
        )
        self.bias = None

    def forward(self, x):
        order = AWQ_ORDER if self.awq else [*range(8)]
        zeros = nibbles(self.qzeros)[..., order].flatten(1) + self.plus & 15
        codes = (
            nibbles(self.qweight)[..., order].flatten(1)
            if self.awq
            else nibbles(self.qweight, axis=1).flatten(0, 1)
        )
        weight = (codes - zeros[self.g_idx]) * self.scales[self.g_idx]
        return x @ (weight.flip(0) if self.shuffled else weight)


class Blocks(nn.Linear):
    def __init__(self, dense):
        super().__init__(dense.in_features, dense.out_features, bias=False)
        self.block_size, blocks = (128, 128), [-(-size // 128) for size in self.weight.shape]
        self.weight = nn.Parameter(
            (dense.weight * 1000).to(torch.float8_e4m3fn), requires_grad=False
        )
        self.weight_scale_inv = nn.Parameter((torch.rand(blocks) + 0.5) / 1000)

    def forward(self, x):
        scales = torch.kron(self.weight_scale_inv, x.new_ones(128, 128))
        return x @ (self.weight.float() * scales[: self.out_features, : self.in_features]).T


def with_layers(kind, device="cpu", **how):
    model = built()
    for name, dense in [*model.model.named_modules()]:
        if type(dense) is nn.Linear:
            model.model.set_submodule(name, kind(dense, **how))
    return model.to(device).requires_grad_(False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", ["", "first_format", "act_order", "awq", "blocks"])
def test_gptq_awq_and_block_fp8_stay_packed(how, device):
    flags = {how: True} if how else {}
    assert_stays_packed(
        Pair(
            with_layers(Blocks, device) if how == "blocks" else with_layers(Words, device, **flags)
        )
    )


def test_layers_that_a_kernel_has_shuffled_are_left():
    model = with_layers(Words, shuffled=True)
    with pytest.warns(match='Words layers .* have repacked .* backend="torch"'):
        opgraft.accelerate(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_packed_model_is_copied_pickled_and_freed():
    model = opgraft.accelerate(with_layers(Words))
    ids, kept = prompts(model)["input_ids"], weakref.ref(model.model.layers[0].mlp.up_proj)
    expected, copies = model(ids).logits, [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    gc.disable()
    del model
    is_freed = kept() is None
    gc.enable()
    assert is_freed and all(own(ids).logits.equal(expected) for own in copies)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["int8", "compressed_w4a16"])
def test_a_prompt_takes_each_layer_compiled(name, device):
    model = TORCH[name].build(torch.float32).model.to(device)
    pair, compiled, compile_ = Pair(model, policy="profitable"), [], layers.Layers._compile

    def counted(self, function, rows, *rest):
        compiled.append(compile_(self, function, rows, *rest))
        return compiled[-1]

    with (
        mock.patch.object(layers, "_LEAST_BYTES", 12_000),
        mock.patch.object(layers.Layers, "_compile", counted),
        codegen_on(device),
    ):
        for length in (80, 3, 4, 99):
            ids = torch.arange(length, device=device)[None]
            ours, theirs = (
                own.generate(
                    ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
                ).logits
                for own in (pair.fast, pair.stock)
            )
            torch.testing.assert_close(ours, theirs)
    launches = [own.program.report().launches for own in compiled]
    assert launches == sorted(launches) and launches.count(0) == launches.count(1) > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("library", ["torchao", "compressed-tensors"])
def test_a_pretrained_model_keeps_its_perplexity(library, device):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if library == "torchao":
        quantize_(model.model, Int8WeightOnlyConfig(set_inductor_config=False))
    else:
        model = zoo_quantised.compressed(torch.bfloat16, "W4A16", model).model
    text = (Path(opgraft.__file__).parents[1] / "LICENSE").read_text("utf-8")
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(
        device
    )
    pair = Pair(model.to(device), policy="profitable")

    def perplexity(own):
        forced = {"prefix_allowed_tokens_fn": lambda _, so_far: [ids[0, len(so_far)]]}
        count, given = ids.shape[1] - 8, {"output_logits": True, "return_dict_in_generate": True}
        logits = own.generate(ids[:, :8], max_new_tokens=count, **forced, **given).logits
        return nn.functional.cross_entropy(torch.cat(logits).float(), ids[0, 8:]).exp().item()

    ours, theirs = perplexity(pair.fast), perplexity(pair.stock)
    print(f"{library}: perplexity {ours:.4f} against {theirs:.4f}")
    assert quantised_sites(opgraft.reports()[-1]) == 210 and ours == pytest.approx(theirs, rel=0.01)


class Rotating(Words):
    rotates = False

    def forward(self, x):
        return super().forward(x.roll(1, -1) if self.rotates else x)


@pytest.mark.parametrize("change", ["a setting", "a forward", "a forward of compressed-tensors"])
def test_what_one_layer_alone_does_is_kept(change):
    is_compressed = "compressed" in change
    model = (
        zoo_quantised.compressed(torch.float32, "W4A16").model
        if is_compressed
        else with_layers(Rotating)
    )
    inputs, stock = prompts(model), copy.deepcopy(model)
    for own in (model, stock):
        layer = own.model.layers[1].self_attn.o_proj
        if change == "a setting":
            layer.rotates = True
        else:
            layer.forward = (lambda _, x, old=layer.forward: -old(x)).__get__(layer)
    with pytest.warns(match="left as they are, since .*(do more than multiply|been replaced)"):
        opgraft.accelerate(model)
    assert model(**inputs).logits.equal(stock(**inputs).logits)


def test_its_library_can_still_make_a_checkpoint_dense():
    model = zoo_quantised.compressed(torch.float32, "W4A16").model
    inputs, stock = prompts(model), copy.deepcopy(model)
    opgraft.accelerate(model).hf_quantizer.compressor.decompress_model(model)
    assert model(**inputs).logits.equal(stock(**inputs).logits)


@pytest.mark.parametrize("name", ["awq", "mxfp4"])
def test_a_layer_of_ones_own_with_a_literal(name):
    def make(dense):
        sizes = dict(n=dense.out_features, k=dense.in_features, group=32)
        return quantised_layers.layer(name, dtype=torch.float32, **sizes)

    assert_stays_packed(Pair(with_layers(make)))
