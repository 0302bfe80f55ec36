from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from opgraft.functional.call import activation_steps, call, dtype_of, optional
from opgraft.functional.rms_norm import Norm, norm_attrs
from opgraft.functional.weights import QuantisedWeight, weight_of
from opgraft.ir.activations import Activation
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import GatedMlp, GatedMlpAttrs, Layer, Linear, LinearAttrs


def linear(
    x: Tensor,
    weight: Tensor | QuantisedWeight,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(norm(x) @ weight.T + bias) + residual`, in the type of `x`."""
    dtype = dtype_of("x", x)
    steps = activation_steps(activation, dtype)
    steps += () if residual is None else (Step("add", dtype),)
    format, parts = weight_of("weight", weight, x)
    layer = Layer(dtype, "out_in", bias is not None, epilogue=steps, format=format)
    attrs = LinearAttrs((layer,), None if norm is None else norm_attrs(norm, dtype))
    operands = _input(x, norm) | parts
    return call(Linear, attrs, operands | optional({"bias": bias, "residual": residual}))[0]


def linears(
    x: Tensor,
    weights: Sequence[Tensor | QuantisedWeight],
    biases: Sequence[Tensor | None] | None = None,
    *,
    norm: Norm | None = None,
) -> tuple[Tensor, ...]:
    """Several layers on one input, such as Q, K and V, in one launch."""
    biases = [None] * len(weights) if biases is None else biases
    if not len(weights) or len(biases) != len(weights):
        raise ValueError(
            f"weights has {len(weights)} tensors and biases {len(biases)}: give one or more of each"
        )
    dtype, layers, operands = dtype_of("x", x), [], _input(x, norm)
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        format, parts = weight_of(f"weights[{index}]", weight, x)
        layers.append(Layer(dtype, "out_in", bias is not None, format=format))
        operands |= parts | optional({f"biases[{index}]": bias})
    attrs = LinearAttrs(tuple(layers), None if norm is None else norm_attrs(norm, dtype))
    return tuple(call(Linear, attrs, operands))


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor | QuantisedWeight,
    up_weight: Tensor | QuantisedWeight,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: Activation = "silu",
    norm: Norm | None = None,
) -> Tensor:
    """`activation(gate(x)) * up(x)`, the input of the down projection.

    For a packed weight, pass `*packed.chunk(2)`: the halves are not copied.
    """
    dtype = dtype_of("x", x)
    steps = activation_steps(activation, dtype)
    gate_format, gate = weight_of("gate_weight", gate_weight, x)
    up_format, up = weight_of("up_weight", up_weight, x)
    layers = (
        Layer(dtype, "out_in", gate_bias is not None, epilogue=steps, format=gate_format),
        Layer(dtype, "out_in", up_bias is not None, format=up_format),
    )
    attrs = GatedMlpAttrs(layers, None if norm is None else norm_attrs(norm, dtype), dtype=dtype)
    operands = _input(x, norm) | gate | optional({"gate_bias": gate_bias})
    operands |= up | optional({"up_bias": up_bias})
    return call(GatedMlp, attrs, operands)[0]


def _input(x: Tensor, norm: Norm | None) -> dict[str, Tensor]:
    return {"x": x} | optional({"norm.weight": None if norm is None else norm.weight})
