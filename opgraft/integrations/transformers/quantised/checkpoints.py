"""Recognises the layers of quantised checkpoints by their tensors, and says how each is packed."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opgraft.integrations.transformers.quantised.formulas import Formula, Rounding, Tensors

TABLE = "_opgraft_table"
"""A buffer that a layer of MXFP4 is given, so that it moves with the model."""
_PROBE_ROWS, _PROBE_ERROR = 2, 0.02
"""Above the rounding of weights to bf16, and far below what another order or zero point gives."""


class NotRead(Exception):
    """The message says why, to the user."""


class Packed(NamedTuple):
    formula: Formula
    names: Mapping[str, str]
    """The layer's own name for each tensor that the formula takes."""

    def tensors(self, layer: nn.Module) -> Tensors:
        named = ((use, getattr(layer, name, None)) for use, name in self.names.items())
        return {use: tensor for use, tensor in named if tensor is not None}


def word(member: Any) -> str:
    """compressed-tensors holds a setting as an enum or as its text."""
    return str(getattr(member, "value", member))


def compressed(layer: Any) -> Packed:
    """A layer of compressed-tensors, which has a `quantization_scheme`."""
    scheme, status = layer.quantization_scheme, word(layer.quantization_status)
    if type(layer).forward is not nn.Linear.forward:
        raise NotRead(f"it has quantised a {type(layer).__name__}, which is no plain linear layer")
    if scheme.output_activations or status not in ("compressed", "decompressed"):
        raise NotRead("it rounds the layers' results, or has yet to compress them")
    matrix, weights = (layer.out_features, layer.in_features), scheme.weights
    formula = Formula("dense", matrix, rounding=_rounding(scheme.input_activations, matrix[1]))
    names = {"codes": "weight", "bias": "bias"}
    if formula.rounding and not scheme.input_activations.dynamic:
        names["input_scale"] = "input_scale"
    if status == "decompressed" or not weights or word(scheme.format) == "dense":
        return Packed(formula, names)

    blocks = {
        "tensor": matrix,
        "channel": (1, matrix[1]),
        "group": (1, weights.group_size),
        "block": tuple(weights.block_structure or ()),
    }
    packings: dict[tuple[str, int], Any] = {
        **{(f"{name}-quantized", 8): "bytes" for name in ("int", "float", "naive", "mxfp8")},
        **{("pack-quantized", bits): "rows" for bits in (2, 4, 8)},
        ("mxfp4-pack-quantized", 4): "e2m1",
    }
    block, packing = (
        blocks.get(word(weights.strategy)),
        packings.get((word(scheme.format), weights.num_bits)),
    )
    if not block or not packing or (packing == "rows" and not weights.symmetric and block[0] > 1):
        raise NotRead(
            f"its weights are {word(scheme.format)} in {weights.num_bits} bits "
            f"by {word(weights.strategy)}"
        )
    names |= {
        "scale": "weight_scale",
        **({} if weights.symmetric else {"zero": "weight_zero_point"}),
    }
    names |= {
        "bytes": {},
        "rows": {"codes": "weight_packed"},
        "e2m1": {"codes": "weight_packed", "table": TABLE},
    }[packing]
    groups = getattr(layer, "weight_g_idx", None)
    if groups is not None and groups.min() >= 0 and not _are_in_order(groups, block[1]):
        names["groups"] = "weight_g_idx"
    return Packed(formula._replace(packing=packing, block=block, bits=weights.num_bits), names)


def _rounding(given: Any, inputs: int) -> Rounding | None:
    if given is None:
        return None
    strategy = word(given.strategy)
    groups = {"tensor": None, "token": inputs, "group": given.group_size}
    is_plain = given.num_bits == 8 and given.symmetric and given.scale_dtype is None
    if not is_plain or strategy not in (groups if given.dynamic is True else ["tensor"]):
        raise NotRead(
            f"it rounds activations to {given.num_bits} bits by {strategy}, in a way of its own"
        )
    return Rounding("fp8" if word(given.type) == "float" else "int8", groups[strategy])


def _are_in_order(groups: Tensor, size: int) -> bool:
    return groups.long().equal(torch.arange(len(groups), device=groups.device) // size)


def block_fp8(layer: Any) -> Packed | None:
    """Its own kernels also round the activation. Its dense load does not, and neither do we."""
    scale = getattr(layer, "weight_scale_inv", None)
    if not isinstance(layer, nn.Linear) or scale is None or (weight := layer.weight).itemsize > 1:
        return None
    matrix = layer.out_features, layer.in_features
    block = tuple(getattr(layer, "block_size", None) or matrix)
    blocks = [-(-size // side) for size, side in zip(matrix, block, strict=True)]
    fits = weight.shape == matrix and [*(scale.shape or (1, 1))] == blocks
    if not fits or weight.dtype != torch.float8_e4m3fn or hasattr(layer, "n_groups"):
        raise NotRead(f"a {type(layer).__name__} has codes or blocks that are not those of FP8")
    names = {"codes": "weight", "scale": "weight_scale_inv", "bias": "bias"}
    return Packed(Formula("bytes", matrix, (block[0], block[1])), names)


class WordLayers:
    """GPTQ's and AWQ's. Their tensors do not say what a zero point means, nor whether a kernel has
    shuffled them. So one layer of each kind is run, and a formula must give its results."""

    def __init__(self) -> None:
        self._known: dict[object, Formula | None] = {}

    def packed(self, layer: Any) -> Packed | None:
        """None also if it is best left to repack itself, into an op that we read."""
        if not isinstance(getattr(layer, "qweight", None), Tensor):
            return None
        names = {"codes": "qweight", "zero": "qzeros", "scale": "scales", "bias": "bias"}
        formula = self._formula(layer)
        groups = getattr(layer, "g_idx", None)
        if groups is not None and len(groups) and not _are_in_order(groups, formula.block[1]):
            names["groups"] = "g_idx"
        tensors = Packed(formula, names).tensors(layer)
        # Only the highest code tells whether a zero point wraps.
        shifted = (tensors["zero"] >> shift for shift in range(0, 32, formula.bits))
        has_highest = any((~own & (1 << formula.bits) - 1 == 0).any() for own in shifted)
        version = layer.qzero_format() if hasattr(layer, "qzero_format") else None
        key: Any = type(layer), version, formula.packing, formula.bits, has_highest, *tensors
        key += _settings(layer)
        if key not in self._known:
            self._known[key] = _probed(layer, formula, tensors)
        if not (found := self._known[key]):
            return None
        return Packed(
            formula._replace(zero_plus=found.zero_plus, zero_wraps=found.zero_wraps), names
        )

    def _formula(self, layer: Any) -> Formula:
        parts: list[Any] = [getattr(layer, name, None) for name in ("qweight", "qzeros", "scales")]
        codes, zero, scale = parts
        inputs = getattr(layer, "in_features", None) or getattr(layer, "infeatures", 0)
        bits = getattr(layer, "bits", None) or getattr(layer, "w_bit", 0)
        if bits not in (2, 4, 8) or getattr(layer, "adapter", None):
            raise NotRead(f"a {type(layer).__name__} has {bits} bits, or an adapter inside")
        if (
            all(isinstance(t, Tensor) and t.ndim == 2 for t in parts)
            and codes.dtype == zero.dtype == torch.int32
        ):
            (count, outputs), each = scale.shape, 32 // bits
            packings: dict[Any, Any] = {
                (inputs // each, outputs): "gptq",
                (inputs, outputs // each): "awq",
            }
            group = size if (size := getattr(layer, "group_size", -1)) > 0 else inputs
            fits = zero.shape == (count, outputs // each) and count == -(-inputs // group)
            if fits and (packing := packings.get(tuple(codes.shape))):
                return Formula(packing, (outputs, inputs), (1, group), bits)
        raise _shuffled(layer)


def _settings(layer: nn.Module) -> tuple[object, ...]:
    """Layers of one class may differ, as where only some rotate their input."""
    plain = (
        (name, value if isinstance(value, int | float | str) else type(value))
        for name, value in vars(layer).items()
        if name != "name"
    )
    inner = *layer.named_parameters(), *layer.named_buffers(), *layer.named_children()
    return (*plain, *(name for name, _ in inner))


def _shuffled(layer: nn.Module) -> NotRead:
    return NotRead(
        f"its {type(layer).__name__} layers do more than multiply, or have repacked their weights "
        "for a kernel of their own. Against the second, "
        'load it with backend="torch" (or "torch_awq") in its quantization_config, and accelerate '
        "it before its first call"
    )


def _probed(layer: nn.Module, formula: Formula, tensors: Tensors) -> Formula | None:
    """On a copy, since some layers repack themselves in their first call."""
    scale, random = tensors["scale"], torch.Generator().manual_seed(0)
    # A zero point that is off by one shows in a positive input, and a wrong order in a centred one.
    x = torch.rand(_PROBE_ROWS, formula.matrix[1], generator=random, device="cpu") - 0.5
    x[0] += 0.5
    x = x.to(scale)
    try:
        twin = copy.deepcopy(layer)
        theirs = type(twin).forward(twin, x).float()
    except Exception as error:
        raise _shuffled(layer) from error
    if (
        x.is_cpu
        and "groups" in tensors
        and getattr(twin.qweight, "shape", None) != tensors["codes"].shape
    ):
        return None  # It sorts its groups, and is then read many times as fast.
    wide = {**tensors, "scale": scale.float()}
    zeros = ((0, False), (1, True), (1, False))
    candidates = [formula._replace(zero_plus=plus, zero_wraps=wraps) for plus, wraps in zeros]
    errors = [
        ((own(x.float(), wide) - theirs).norm(dim=1) / theirs.norm(dim=1)).max().item()
        for own in candidates
    ]
    if not min(errors) <= _PROBE_ERROR:
        raise _shuffled(layer)
    return candidates[errors.index(min(errors))]
