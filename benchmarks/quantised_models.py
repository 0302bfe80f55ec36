"""The shapes of public language models, quantised by the usual libraries, head included."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass
from typing import Any

from language_models import Model
from torch import nn

GROUP = 128


@dataclass(frozen=True)
class Quantised:
    """With a `share` of 4, it has a quarter of the layers and of the vocabulary."""

    shape: Model
    format: str
    share: int = 1

    def build(self) -> Any:
        """Its layers are copies of one, so no dense model need fit in memory."""
        config = self.shape.config()
        layers, config.num_hidden_layers = max(config.num_hidden_layers // self.share, 1), 1
        config.vocab_size, config.tie_word_embeddings = config.vocab_size // self.share, False
        model = self.shape.build(config=config).requires_grad_(False)
        QUANTISERS[self.format](model)
        stack, config = model.model.layers, model.config
        for index in range(1, layers):
            stack.append(copy.deepcopy(stack[0], {id(config): config}))
            stack[-1].self_attn.layer_idx = index
        for layer in (module for module in model.modules() if hasattr(module, "quant_state")):
            layer.quant_state = layer.weight.quant_state  # Each had got a copy of its own.
        config.num_hidden_layers = layers
        return model


def stored_bytes(module: nn.Module) -> int:
    def size(tensor: Any) -> int:
        if hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "quant_state"):
            return sum(size(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
        state = getattr(tensor, "quant_state", None)
        return tensor.nbytes + (state.absmax.nbytes if state else 0)

    return sum(map(size, module.parameters()))


def _torchao(format: str, model: Any) -> None:
    from torchao import quantization as q

    if format != "int4":
        config = (
            q.Int8WeightOnlyConfig(version=2) if format == "int8" else q.Float8WeightOnlyConfig()
        )
    elif model.device.type == "cuda":
        config = q.Int4WeightOnlyConfig(GROUP, int4_packing_format="tile_packed_to_4d")
    else:
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

        config = PrototypeInt4WeightOnlyConfig(GROUP)
    config.set_inductor_config = False
    q.quantize_(model, config)


def _nf4(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, dense in [*model.named_modules()]:
        if isinstance(dense, nn.Linear):
            how = {"compress_statistics": False, "quant_type": "nf4"}
            layer = Linear4bit(
                dense.in_features, dense.out_features, False, model.dtype, device="meta", **how
            )
            layer.weight = Params4bit(dense.weight.data, False, module=layer, **how).to(
                dense.weight.device
            )
            model.set_submodule(name, layer.eval())


def _w4a16(model: Any) -> None:
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q

    scheme = q.preset_name_to_scheme("W4A16", ["Linear"])
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups={"all": scheme}))
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        groups = layer.weight.view(*layer.weight_scale.shape, -1)
        ranges = groups.amin(-1), groups.amax(-1)
        layer.weight_scale.data = q.utils.calculate_qparams(*ranges, scheme.weights)[0]
    ModelCompressor.from_pretrained_model(model).compress_model(model)


QUANTISERS = {
    **{name: functools.partial(_torchao, name) for name in ("int4", "int8", "fp8")},
    "nf4": _nf4,
    "w4a16": _w4a16,
}
