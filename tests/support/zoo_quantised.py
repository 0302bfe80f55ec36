"""The zoo's Llama, quantised in each way that a CPU can build. It has 14 linears and a head.

`linears` counts those that are still quantised when they run. An entry imports its own library.
"""

import importlib
import sys
import tempfile
from collections import namedtuple
from functools import partial

import torch
import transformers
import zoo

LLAMA = zoo.ZOO["llama"]
Entry = namedtuple("Entry", "build linears")


def _torchao(config, module="torchao.quantization"):
    def build(dtype):
        model, quantise = (
            LLAMA.build(dtype),
            importlib.import_module("torchao.quantization").quantize_,
        )
        chosen = config(importlib.import_module(module))
        chosen.set_inductor_config = False  # It would turn on TF32 and more for the whole process.
        quantise(model.model.model, chosen)
        return model

    return Entry(build, 14)  # The head is left out, as transformers leaves it.


def _float8_dynamic(dtype):  # torchao's config asks for a GPU, but its tensor runs on a CPU.
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization import Float8Tensor, PerRow
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs as Activations

    model, how = LLAMA.build(dtype), dict(granularity=PerRow(), mm_config=Float8MMConfig())
    for layer in (m for m in model.model.model.modules() if isinstance(m, torch.nn.Linear)):
        weight = Float8Tensor.from_hp(layer.weight, act_quant_kwargs=Activations(**how), **how)
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return model


def reloaded(model, dtype, edit=lambda folder: None, **options):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        edit(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    return zoo.Decoder(model).eval().requires_grad_(False)


def bitsandbytes():
    """With `kernels` at hand, importing it would ask the hub for one."""
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


def _nf4(dtype, nested=False, repacked=False):
    bitsandbytes()
    how = dict(
        bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_use_double_quant=nested
    )
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **how)
    model = reloaded(LLAMA.build(dtype).model, dtype, device_map="cpu", quantization_config=config)
    for layer in () if repacked else model.modules():
        layer.support_avx512bf16_for_cpu = False  # Keeps the layout and the op that a GPU has.
    return model


def compressed(dtype, preset, model=None):  # Packed as loaded, and dense after its first call.
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q

    model, scheme = model or LLAMA.build(dtype).model, q.preset_name_to_scheme(preset, ["Linear"])
    for rounded in filter(None, (scheme.weights, scheme.input_activations)):
        rounded.group_size = rounded.group_size and 32
        rounded.block_structure = rounded.block_structure and [32, 32]
    config = q.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    q.apply_quantization_config(model, config)
    for layer in (m for m in model.modules() if hasattr(m, "weight_scale")):
        rows, cols = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        blocks = layer.weight.view(rows, -1, cols, layer.in_features // cols)
        scale, zero = q.utils.calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights
        )
        layer.weight_scale.data = scale.view_as(layer.weight_scale)
        if not scheme.weights.symmetric:
            layer.weight_zero_point.data = zero
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.01)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return reloaded(model, dtype, compressor.update_config)


TORCH = {
    "int8": _torchao(lambda q: q.Int8WeightOnlyConfig()),
    "int8_grouped": _torchao(lambda q: q.Int8WeightOnlyConfig(granularity=q.PerGroup(32))),
    "intx4": _torchao(
        lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32), q.MappingType.ASYMMETRIC)
    ),
    # The op that GPTQ and AWQ also call on a CPU.
    "int4_cpu": _torchao(
        lambda q: q.PrototypeInt4WeightOnlyConfig(32), "torchao.prototype.quantization.int4"
    ),
    "float8": _torchao(lambda q: q.Float8WeightOnlyConfig()),
    "float8_dynamic": Entry(_float8_dynamic, 14),
    "nf4": Entry(_nf4, 14),
    "nf4_nested": Entry(partial(_nf4, nested=True), 14),
    "nf4_repacked": Entry(partial(_nf4, repacked=True), 14),  # Equals "nf4" without AVX512-BF16.
    "compressed_w4a16": Entry(partial(compressed, preset="W4A16"), 0),
    "compressed_fp8": Entry(partial(compressed, preset="FP8_DYNAMIC"), 0),
}
