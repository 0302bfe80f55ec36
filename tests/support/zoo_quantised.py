"""The zoo's Llama, quantised in each way that a CPU can build. It has 14 linears and a head.

`linears` counts those that are still quantised when they run. An entry imports its own library.
"""

import copy
import importlib
import subprocess
import sys
import tempfile
from collections import namedtuple
from functools import cache, partial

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


def _genai(folder, precision, tied=False, family="llama"):
    from tokenizers import Tokenizer, models

    model, source = zoo.ZOO[family].build(torch.float32).model, folder / "source"
    model.config.tie_word_embeddings = tied
    model.tie_weights()
    model.save_pretrained(source)
    words = Tokenizer(models.BPE({str(token): token for token in range(zoo.VOCAB)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    command = [
        sys.executable,
        "-m",
        "onnxruntime_genai.models.builder",
        "-e",
        "cpu",
        "-p",
        precision,
    ]
    command += [
        "-i",
        source,
        "-o",
        folder,
        "-c",
        folder / "cache",
        "--extra_options",
        "hf_token=false",
    ]
    subprocess.run(command, check=True)
    return folder / "model.onnx"


@cache
def _dense_export():
    model, inputs = LLAMA.build(torch.float32), LLAMA.inputs(5, torch.float32)
    proto = torch.onnx.export(model, inputs, opset_version=21, verbose=False).model_proto
    del proto.graph.value_info[:]
    return proto


def _exported(folder, qdq=False, **options):  # Five tokens, and no cache.
    from onnxruntime.quantization import QuantFormat, matmul_nbits_quantizer, quantize_dynamic

    proto, path = copy.deepcopy(_dense_export()), folder / "model.onnx"
    if "bits" in options:
        form = QuantFormat.QDQ if qdq else QuantFormat.QOperator
        quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(proto, quant_format=form, **options)
        quantiser.process()
        quantiser.model.save_model_to_file(str(path))
    else:
        quantize_dynamic(proto, path)
    return path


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
_q4 = partial(_exported, bits=4, block_size=32, is_symmetric=True)
ONNX = {
    "q4": Entry(_q4, 15),
    "q4_ragged": Entry(
        partial(_q4, block_size=128, is_symmetric=False), 15
    ),  # K = 192 in `down_proj`.
    "q4_embedding": Entry(partial(_q4, op_types_to_quantize=("MatMul", "Gather")), 15),
    "q4_qdq": Entry(partial(_q4, qdq=True), 15),
    "q2": Entry(partial(_q4, bits=2, is_symmetric=False), 15),
    "q8": Entry(partial(_q4, bits=8), 15),
    "int8_dynamic": Entry(_exported, 15),
    "genai_fp32": Entry(partial(_genai, precision="fp32"), 0),
    "genai_int4": Entry(
        partial(_genai, precision="int4"), 11
    ),  # Query, key and value are one matmul.
    "genai_int4_qwen3": Entry(partial(_genai, precision="int4", family="qwen3"), 11),
    "genai_int4_tied": Entry(partial(_genai, precision="int4", tied=True), 11),
}
