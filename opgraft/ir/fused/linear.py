"""Linear layers that read one activation, which may pass through norms first.

Each is `alpha * (x @ weight) + beta * addend`, summed in fp32 and rounded once, then an epilogue.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple, TypeVar

from msgspec.structs import replace
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import epilogue
from opgraft.ir.fused.base import FusedOp, Roles, SizeT
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.norm import MergedNorms, NormAttrs, after_each, merged_mismatch, merged_roles
from opgraft.ir.op import Attrs, AttrsT
from opgraft.ir.types import Dim, KernelDType, Shape, TensorType, may_be_equal, type_of
from opgraft.ir.weights import DENSE, Dense, Format, Panels, PartT, Quantised, Weight

LOW_SCALE = 1 / 256
"""A weight that was split beforehand is about `high + LOW_SCALE * low`."""


class Layer(Attrs, frozen=True):
    dtype: KernelDType
    """What the sum is rounded to. Each operand is read in its own type."""
    weight_axes: Literal["out_in", "in_out"]
    addend: bool = False
    """A bias, or any other tensor that is the same for all tokens or differs for each."""
    alpha: float = 1.0
    beta: float = 1.0
    epilogue: tuple[Step, ...] = ()
    format: Format = DENSE
    token_scale: bool = False
    """Whether an operand [..., 1] scales each token's sums, as for a quantised activation."""
    quantizes_x: bool = False
    """Whether the activation first goes through `core.dynamic_quantize`."""

    @property
    def in_axis(self) -> int:
        return 1 if self.weight_axes == "out_in" else 0

    @property
    def result_dtype(self) -> KernelDType:
        return self.epilogue[-1].dtype if self.epilogue else self.dtype


class LayerNames(NamedTuple):
    """Those of one layer's operands and result. An absent operand has none."""

    parts: list[str]
    """Of the weight."""
    addend: str | None
    steps: list[str | None]
    out: str
    token_scale: str | None = None

    @property
    def weight(self) -> str:
        return self.parts[0]

    @property
    def operands(self) -> list[str]:
        return [name for name in (*self.parts, self.token_scale, self.addend, *self.steps) if name]


def part_dtypes(layers: Sequence[Layer], names: Sequence[LayerNames]) -> dict[str, Collection[str]]:
    """The types that each part of their weights may have."""
    return {
        name: dtypes
        for layer, own in zip(layers, names, strict=True)
        for name, dtypes in zip(own.parts, layer.format.parts.values(), strict=True)
    }


class LinearAttrs(Attrs, frozen=True):
    rows_per_channel: ClassVar[int] = 1
    """How many rows of weights are summed for one channel of a result."""
    layers: tuple[Layer, ...]
    norm: NormAttrs | None = None
    shared_norm: NormAttrs | None = None
    """It comes before `norm`. Other ops read it too, so it is the last result, `normed`."""

    @property
    def names(self) -> list[LayerNames]:
        prefixes = [f"layer{index}_" if index else "" for index in range(len(self.layers))]
        return [
            LayerNames(
                [prefix + part for part in layer.format.parts],
                f"{prefix}addend" if layer.addend else None,
                epilogue.operand_names(layer.epilogue, prefix),
                f"{prefix}out",
                f"{prefix}token_scale" if layer.token_scale else None,
            )
            for prefix, layer in zip(prefixes, self.layers, strict=True)
        ]

    @property
    def norms(self) -> MergedNorms:
        norms = {"shared_norm_": self.shared_norm, "norm_": self.norm}
        return {prefix: norm for prefix, norm in norms.items() if norm}

    def activation_dtype(self, x: str) -> str:
        """Of what the weights multiply, if the first operand has the type `x`."""
        return norm.result_dtype if (norm := self.norm or self.shared_norm) else x

    def weights(self, operands: Mapping[str, PartT]) -> list[Weight[PartT]]:
        return [
            Weight(layer.format, layer.in_axis, [operands[name] for name in names.parts])
            for layer, names in zip(self.layers, self.names, strict=True)
        ]

    def out_features(self, shapes: Mapping[str, Sequence[SizeT]]) -> list[SizeT]:
        return [
            layer.format.shape([shapes[name] for name in names.parts])[1 - layer.in_axis]
            for layer, names in zip(self.layers, self.names, strict=True)
        ]


LinearAttrsT = TypeVar("LinearAttrsT", bound=LinearAttrs)


class Layers(FusedOp[LinearAttrsT]):
    """What `linear`, `gated_mlp` and `router` share."""

    @staticmethod
    def operand_roles(attrs: LinearAttrsT) -> Roles:
        roles = dict(merged_roles(attrs.norms))
        for names in attrs.names:
            roles |= {n: "weight" if n in names.parts else "activation" for n in names.operands}
        return roles

    @staticmethod
    def other_dtypes(attrs: LinearAttrs) -> Mapping[str, Collection[str]]:
        return part_dtypes(attrs.layers, attrs.names)

    @classmethod
    def result_shapes(
        cls, attrs: LinearAttrsT, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        widths = attrs.out_features(dict(zip(cls.operand_names(attrs), shapes, strict=True)))
        results: dict[str, tuple[Sequence[SizeT], str]] = {
            names.out: ((*shapes[0][:-1], width), layer.result_dtype)
            for layer, names, width in zip(attrs.layers, attrs.names, widths, strict=True)
        }
        if attrs.shared_norm:
            results["normed"] = shapes[0], attrs.shared_norm.result_dtype
        return results

    @property
    def terms(self) -> Dim:
        return type_of(self.operands[0]).shape[-1]

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        x, attrs = types["x"], self.attrs
        self.require(bool(attrs.layers), "has no layer")
        self.require_no(merged_mismatch(attrs.norms, types))
        for layer in attrs.layers:
            is_quantised = isinstance(layer.format, Quantised)
            self.require(is_quantised or not layer.quantizes_x, "quantises x for a dense layer")
        for weight, names in zip(attrs.weights(types), attrs.names, strict=True):
            fits = weight.format.fits([part.shape for part in weight.parts], 1 - weight.in_axis)
            fits = fits and x.rank >= 1 and may_be_equal(x.shape[-1], weight.in_features)
            self.require(fits, f"{names.weight} {weight.text} does not fit x {x.text}")
            result = (*x.shape[:-1], weight.out_features)
            if names.token_scale:
                *tokens, width = types[names.token_scale].shape or (1,)
                self.require(isinstance(weight.format, Quantised), "scales tokens of a dense layer")
                fits = width == 1 and _can_be_added((*tokens, 1), result)
                self.require(fits, f"{names.token_scale} has no single value for each token")
            if names.addend:
                addend = types[names.addend]
                what = f"{names.addend} {addend.text} does not fit the result"
                self.require(_can_be_added(addend.shape, result), what)
            self.require_no(epilogue.mismatch(names.steps, types, result, axis=-1))

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        attrs, named = self.attrs, self.named_operands
        normed, results = after_each(build, attrs.norms, named), []
        for layer, names in zip(attrs.layers, attrs.names, strict=True):
            weight = layer.format.dequantize(build, [named[name] for name in names.parts])
            if layer.weight_axes == "out_in":
                weight = build.transpose(weight, (1, 0))
            addend = build.cast(named[names.addend], "fp32") if names.addend else None
            scales = core.Scales(layer.alpha, layer.beta)
            rows = build.cast(normed[-1], "fp32")
            rows = build.unary(core.DynamicQuantize, rows) if layer.quantizes_x else rows
            if names.token_scale:
                rows = build.mul(rows, build.cast(named[names.token_scale], "fp32"))
            out = build.cast(build.matmul(rows, weight, addend, scales), layer.dtype)
            operands = [named[name] if name else None for name in names.steps]
            results.append(epilogue.expand(build, out, layer.epilogue, operands, axis=-1))
        return results + (normed[1:2] if attrs.shared_norm else [])

    def describe(self) -> str:
        types = {name: type_of(value) for name, value in self.named_operands.items()}
        x = f"({types['x'].text} as uint8)" if self.attrs.layers[0].quantizes_x else types["x"].text
        return ", ".join(
            f"{x} @ {weight.text}{'.T' * weight.in_axis}"
            + (f" + {types[names.addend].text}" if names.addend else "")
            for weight, names in zip(self.attrs.weights(types), self.attrs.names, strict=True)
        )

    def extras(self) -> str:
        return epilogue.describe([step for layer in self.attrs.layers for step in layer.epilogue])


class Linear(Layers[LinearAttrs]):
    name = "fused.linear"
    attrs_type = LinearAttrs


def with_panels(attrs: AttrsT, packed: Mapping[str, Panels]) -> AttrsT:
    """The weights named in `packed` are in panels, and no others.

    Stored formats note panels beside an op's attributes, since the file chose them, not the model.
    """
    weights = [names.weight for names in attrs.names] if isinstance(attrs, LinearAttrs) else []
    if others := packed.keys() - weights:
        raise ValueError(f"no kernel reads {min(others)} in panels")
    if not isinstance(attrs, LinearAttrs):
        return attrs
    layers = (
        replace(layer, format=packed.get(names.weight, DENSE))
        if isinstance(layer.format, Dense | Panels)
        else layer
        for layer, names in zip(attrs.layers, attrs.names, strict=True)
    )
    return replace(attrs, layers=tuple(layers))


def _can_be_added(addend: Shape, result: Shape) -> bool:
    tokens, channels = addend[:-1], addend[-1:]
    return (
        len(addend) <= len(result)
        and (tokens == result[:-1] or all(dim == 1 for dim in tokens))
        and channels in ((), (1,), result[-1:])
    )


class GatedMlpAttrs(LinearAttrs, frozen=True, kw_only=True):
    """The layers are the gate, with its activation as an epilogue, and the up projection."""

    rows_per_channel = 2
    dtype: KernelDType
    """Of the product."""


class GatedMlp(Layers[GatedMlpAttrs]):
    """`out = activation(gate(x)) * up(x)`. The down projection that follows is a `linear`."""

    name = "fused.gated_mlp"
    attrs_type = GatedMlpAttrs

    @classmethod
    def result_shapes(
        cls, attrs: GatedMlpAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        results = super().result_shapes(attrs, shapes)
        shape, _ = results.pop("layer1_out")
        return results | {"out": (shape, attrs.dtype)}

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        self.require(len(self.attrs.layers) == 2, "has two layers: the gate and the up projection")
        super().check_shapes(types)
        gate, up = (weight.out_features for weight in self.attrs.weights(types))
        self.require(gate == up, f"weight has {gate} output channels, and layer1_weight {up}")

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        gate, up, *normed = super().expand(build)
        product = build.mul(build.cast(gate, "fp32"), build.cast(up, "fp32"))
        return [build.cast(product, self.attrs.dtype), *normed]


class RouterAttrs(LinearAttrs, frozen=True):
    presplit: bool = False
    """Whether two bf16 terms of the weight, each (in, out), follow the other operands."""


class Router(Layers[RouterAttrs]):
    """A layer with a 16-bit activation and fp32 sums and results, as MoE routers have."""

    name = "fused.router"
    attrs_type = RouterAttrs
    also_counts_as = ("linear",)

    @staticmethod
    def operand_roles(attrs: RouterAttrs) -> Roles:
        terms: Roles = {"high": "weight", "low": "weight"} if attrs.presplit else {}
        return {**Layers.operand_roles(attrs), **terms}

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        layers = self.attrs.layers
        plain = len(layers) == 1 and not layers[0].epilogue and not self.attrs.norms
        self.require(plain and layers[0].dtype == "fp32", "is one fp32 layer, with no neighbour")
        self.require(types["x"].dtype != "fp32", "x must be bf16 or fp16, not fp32")
        super().check_shapes(types)
        shape = types["weight"].shape
        term = TensorType.of(shape[::-1] if layers[0].in_axis else shape, "bf16")
        for name in ("high", "low") if self.attrs.presplit else ():
            self.require(types[name] == term, f"{name} is {types[name].text}, not {term.text}")
