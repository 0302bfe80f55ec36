"""Gives the layers of a quantised checkpoint a forward in plain ops, and takes it back."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from opgraft.integrations.transformers.quantised.checkpoints import (
    TABLE,
    NotRead,
    Packed,
    WordLayers,
    block_fp8,
    compressed,
    word,
)
from opgraft.integrations.transformers.quantised.experts import fp8_stacks, run_experts
from opgraft.integrations.transformers.quantised.layers import Layers
from opgraft.ir.quantisation import E2M1

_HOOK, _KEPT_HOOK = "ct_decompress_hook", "_opgraft_decompress_hook"
"""With the first, compressed-tensors makes every weight dense in the model's first call."""
_QUANTISED_FORWARD = "set_forward_quantized.<locals>.quantized_forward"
_DENSE_AT_LOAD = {
    "compressed-tensors": "Load it without dequantize=True",
    "fp8": "It stays packed on a GPU of capability 8.9 or more, without dequantize=True",
    "mxfp4": "It stays packed only with dequantize=False and the hub's kernels, on a GPU",
}
_SHUFFLED_EXPERTS = (
    "This checkpoint's MXFP4 experts were shuffled for the hub's kernels as it was loaded, and are "
    "left to those. With dequantize=True in its quantization_config they are dense."
)


class PackedForward:
    """It stands among a layer's attributes, and does not keep the layer alive."""

    def __init__(
        self, layer: nn.Module, packed: Packed, layers: Layers, replaced: Any, status: object
    ) -> None:
        self._layer, self._layers, self._status = weakref.ref(layer), layers, status
        self.packed, self.replaced = packed, replaced

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._layer(), self.packed, self._layers, self.replaced, self._status
        return PackedForward, arguments

    @property
    def __func__(self) -> Callable[[nn.Module, Tensor], Tensor]:
        """compressed-tensors takes a forward for a method, which it wraps to move the layer."""
        return lambda _, input: self(input)

    def __call__(self, input: Tensor) -> Tensor:
        layer = self._layer()
        assert layer is not None
        if getattr(layer, "quantization_status", None) != self._status:  # It was made dense since.
            return self.replaced(input)  # type: ignore[no-any-return]
        formula, tensors = self.packed.formula, self.packed.tensors(layer)
        if torch.compiler.is_compiling() or formula.packing == "dense":
            return formula(input, tensors)
        return self._layers.run(formula, formula.__call__, input, tensors)


class ExpertsForward:
    """As `PackedForward`, for a module that holds these stacks of codes."""

    def __init__(self, module: nn.Module, stacks: list[str], replaced: Any) -> None:
        self._module, self.stacks, self.replaced = weakref.ref(module), stacks, replaced

    def __reduce__(self) -> tuple[Any, ...]:
        return ExpertsForward, (self._module(), self.stacks, self.replaced)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        return run_experts(module, self.stacks, *args, **kwargs)


def keep_packed(model: nn.Module, layers: Layers) -> list[str]:
    """Returns a note on each way in which the model's weights are not read as they were saved."""
    restore_forwards(model)
    notes = [*_dense_at_load(model)]
    if word(getattr(model, "quantization_method", "")) == "mxfp4":
        notes.append(_SHUFFLED_EXPERTS)
    with torch.no_grad():
        for find in (_compressed_layers, _other_layers, _experts):
            try:
                found: dict[nn.Module, Any] = dict(find(model))
            except NotRead as cause:
                notes.append(
                    f"This checkpoint's quantised layers are left as they are, since {cause}."
                )
                continue
            for layer, packed in found.items():
                _install(layer, packed, layers)
            if find is _compressed_layers and found:
                notes += _stop_decompression(model, found)
    return notes


def _compressed_layers(model: nn.Module) -> Iterator[tuple[nn.Module, Packed]]:
    for layer in model.modules():
        if getattr(layer, "quantization_scheme", None) and hasattr(layer, "quantization_status"):
            yield _plain(layer), compressed(layer)


def _other_layers(model: nn.Module) -> Iterator[tuple[nn.Module, Packed]]:
    words = WordLayers()
    for layer in model.modules():
        if packed := block_fp8(layer) or words.packed(layer):
            yield _plain(layer), packed


def _experts(model: nn.Module) -> Iterator[tuple[nn.Module, list[str]]]:
    for module in model.modules():
        if stacks := fp8_stacks(module):
            yield _plain(module), stacks


def _plain(layer: nn.Module) -> nn.Module:
    if _is_offloaded(layer) or not getattr(layer, "quantization_enabled", True):
        raise NotRead("they are spread over devices, or their quantisation is turned off")
    function = unwrapped(layer, getattr(layer.forward, "__func__", None))
    code = getattr(function, "__code__", None)
    is_of_library = code and code.co_qualname == _QUANTISED_FORWARD
    if function is not type(layer).forward and not is_of_library:
        name = type(layer).__name__
        raise NotRead(f"the forward of a {name} has been replaced, as by a patch or a device map")
    return layer


def _is_offloaded(module: nn.Module) -> bool:
    """compressed-tensors puts a cache in place of a module's parameters, which may move them."""
    cache = vars(module)["_parameters"]
    ends = (getattr(cache, name, None) for name in ("onload_device", "offload_device"))
    return len(set(map(str, ends))) > 1


def unwrapped(module: nn.Module, function: Any) -> Any:
    """A forward without the wrapper of that cache, if it has nothing to move."""
    wrapped = vars(module).get("_original_forward_func")
    is_idle = wrapped and getattr(function, "__wrapped__", None) is wrapped
    return wrapped if is_idle and not _is_offloaded(module) else function


def _install(layer: nn.Module, packed: Packed | list[str], layers: Layers) -> None:
    attributes = vars(layer)
    if isinstance(packed, list):
        attributes["forward"] = ExpertsForward(layer, packed, attributes.get("forward"))
        return
    if "table" in packed.names:
        values = torch.tensor(
            E2M1, dtype=torch.float16, device=layer.get_parameter("weight_packed").device
        )
        layer.register_buffer(TABLE, values, persistent=False)
    status = getattr(layer, "quantization_status", None)
    attributes["forward"] = PackedForward(layer, packed, layers, attributes.get("forward"), status)


def _stop_decompression(model: nn.Module, found: dict[nn.Module, Packed]) -> Iterator[str]:
    for module in model.modules():
        if (handle := vars(module).get(_HOOK)) and handle.id in handle.hooks_dict_ref():
            vars(module)[_KEPT_HOOK] = handle.hooks_dict_ref()[handle.id]
            handle.remove()
    if any(word(layer.quantization_status) == "decompressed" for layer in found):
        yield (
            "This checkpoint is quantised, but compressed-tensors made its weights dense in the "
            "model's first call. To keep them packed, accelerate it before that."
        )


def _dense_at_load(model: nn.Module) -> Iterator[str]:
    """transformers leaves no trace of it on the model, so the saved config is read again."""
    config: Any = getattr(model, "config", None)
    if getattr(config, "name_or_path", "") and not hasattr(config, "quantization_config"):
        with contextlib.suppress(OSError, ValueError):
            saved, _ = config.get_config_dict(config.name_or_path, local_files_only=True)
            method = (saved.get("quantization_config") or {}).get("quant_method", "")
            if advice := _DENSE_AT_LOAD.get(method):
                fact = (
                    f"This checkpoint is quantised ({method}), but was made dense as it was loaded"
                )
                yield f"{fact}. {advice}."


def restore_forwards(model: nn.Module) -> None:
    for module in model.modules():
        attributes = vars(module)
        if isinstance(forward := attributes.get("forward"), PackedForward | ExpertsForward):
            del attributes["forward"]
            attributes.update({"forward": forward.replaced} if forward.replaced else {})
            if hasattr(module, TABLE):
                delattr(module, TABLE)
        if hook := attributes.pop(_KEPT_HOOK, None):
            attributes[_HOOK] = module.register_forward_pre_hook(hook)
