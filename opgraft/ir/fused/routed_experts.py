"""A mixture of experts: for each token, the weighted sum of the MLPs that its ids name.

A layer's weight is a stack with a matrix for each expert. A quantised stack is one matrix, which
holds the output channels of one expert after those of another.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import epilogue
from opgraft.ir.fused.base import FusedOp, Roles, SizeT
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import GatedMlpAttrs, Layer, LayerNames, LinearAttrs, part_dtypes
from opgraft.ir.fused.norm import NormAttrs, after_each, merged_mismatch, merged_roles
from opgraft.ir.op import Attrs
from opgraft.ir.types import Dim, KernelDType, TensorType, may_be_equal, type_of
from opgraft.ir.weights import DENSE, Quantised, Weight


class RoutedExpertsAttrs(Attrs, frozen=True):
    experts: int
    layers: tuple[Layer, ...]
    """The gate, if there is one, the up projection and the down projection. An addend is a bias."""
    inner_dtype: KernelDType
    """Of what the down projection reads."""
    dtype: KernelDType
    """Of the weighted sum."""
    outside: core.Outside = "nan"
    """With `clamp`, an id outside whose routing weight is 0 adds 0 too."""
    interleaved: bool = False
    """Whether the gate and the up projection take turns in the output channels of one stack."""
    weighs_input: bool = False
    """Whether a routing weight scales what its expert reads, and not what that gives."""
    norm: NormAttrs | None = None
    epilogue: tuple[Step, ...] = ()

    @property
    def names(self) -> list[LayerNames]:
        def named(role: str, layer: Layer) -> LayerNames:
            stack = "gate_up" if self.interleaved and role != "down" else role
            parts = [f"{stack}_{part}" for part in layer.format.parts]
            bias = f"{role}_bias" if layer.addend else None
            return LayerNames(parts, bias, epilogue.operand_names(layer.epilogue, f"{role}_"), role)

        return [*map(named, ("gate", "up", "down")[-len(self.layers) :], self.layers)]

    @property
    def first(self) -> LinearAttrs:
        """The stacks that read x, as a linear op has its layers."""
        if len(self.layers) == 2 or self.interleaved:
            return LinearAttrs(self.layers[:1], self.norm)
        return GatedMlpAttrs(self.layers[:2], self.norm, dtype=self.inner_dtype)

    @property
    def down(self) -> LinearAttrs:
        return LinearAttrs(self.layers[-1:])

    def parts_of(self, is_down: bool) -> dict[str, str]:
        """The name that `first` or `down` has for each part of its weights, with ours."""
        ours, theirs = (self.names[-1:], self.down) if is_down else (self.names, self.first)
        pairs = zip(theirs.names, ours, strict=False)
        return {a: b for own, our in pairs for a, b in zip(own.parts, our.parts, strict=True)}

    def features(self, index: int, shapes: Mapping[str, Sequence[Any]]) -> tuple[Any, Any]:
        """The output and input channels of one expert's layer."""
        layer, names = self.layers[index], self.names[index]
        if isinstance(layer.format, Quantised):
            outputs, inputs = layer.format.scheme.matrix
            return outputs // self.experts, inputs
        outputs, inputs = shapes[names.weight][1:][:: 1 if layer.in_axis else -1]
        return outputs // 2 if self.interleaved and names.out != "down" else outputs, inputs


class RoutedExperts(FusedOp[RoutedExpertsAttrs]):
    """x is [tokens, channels]. `ids` and `routing_weights` are [tokens, top k]."""

    name = "fused.routed_experts"
    attrs_type = RoutedExpertsAttrs

    @staticmethod
    def operand_roles(attrs: RoutedExpertsAttrs) -> Roles:
        roles = {**merged_roles(attrs.first.norms)}
        roles |= {"ids": "index", "routing_weights": "activation"}
        roles |= dict.fromkeys((n for names in attrs.names for n in names.operands), "weight")
        steps = filter(None, epilogue.operand_names(attrs.epilogue))
        return roles | dict.fromkeys(steps, "activation")

    @staticmethod
    def other_dtypes(attrs: RoutedExpertsAttrs) -> Mapping[str, Collection[str]]:
        return part_dtypes(attrs.layers, attrs.names)

    def is_strided(self, name: str) -> bool:
        """No single stride steps through a part of a dense stack."""
        layers = zip(self.attrs.layers, self.attrs.names, strict=True)
        return any(name == names.weight and layer.format == DENSE for layer, names in layers)

    def share_read(self, name: str, tokens: int) -> float:
        pairs = tokens * int(type_of(self.named_operands["ids"]).shape[-1])
        is_stack = any(name in names.operands for names in self.attrs.names)
        return min(pairs / self.attrs.experts, 1) if is_stack else 1

    @classmethod
    def result_shapes(
        cls, attrs: RoutedExpertsAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        width, _ = attrs.features(-1, dict(zip(cls.operand_names(attrs), shapes, strict=True)))
        dtype = attrs.epilogue[-1].dtype if attrs.epilogue else attrs.dtype
        return {"out": ((shapes[0][0], width), dtype)}

    @property
    def terms(self) -> Dim:
        shapes = {name: type_of(value).shape for name, value in self.named_operands.items()}
        return sum(int(self.attrs.features(index, shapes)[1]) for index in (0, -1))

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        attrs, x, ids = self.attrs, types["x"], types["ids"]
        self.require(len(attrs.layers) in (2, 3), "has two layers, or three with a gate")
        for name in ("ids", "routing_weights"):
            own = types[name]
            fits = x.rank == own.rank == 2 and own.shape[1] == ids.shape[1]
            fits = fits and may_be_equal(x.shape[0], own.shape[0])
            self.require(fits, f"{name} {own.text} does not fit x {x.text}")
        chosen = ids.shape[1]
        self.require(isinstance(chosen, int) and chosen > 0, "needs a fixed top k, above zero")
        self.require_no(merged_mismatch(attrs.first.norms, types))
        for layer, names in zip(attrs.layers, attrs.names, strict=True):
            self._check_stack(layer, names, types)
        shapes = {name: type_.shape for name, type_ in types.items()}
        *first, (width, inner) = sizes = [
            attrs.features(i, shapes) for i in range(len(attrs.layers))
        ]
        fits = all(outputs == inner and may_be_equal(n, x.shape[1]) for outputs, n in first)
        self.require(fits, f"its layers do not fit each other and x {x.text}")
        for names, (outputs, _) in zip(attrs.names, sizes, strict=True):
            fits = not names.addend or shapes[names.addend] == (attrs.experts, outputs)
            self.require(fits, f"{names.addend} does not have a row for each expert")
        steps = epilogue.operand_names(attrs.epilogue)
        self.require_no(epilogue.mismatch(steps, types, (x.shape[0], width), axis=-1))

    def _check_stack(
        self, layer: Layer, names: LayerNames, types: Mapping[str, TensorType]
    ) -> None:
        attrs, shapes = self.attrs, [types[name].shape for name in names.parts]
        for name in filter(None, names.steps):
            self.require(not types[name].rank, f"{name} must be a scalar")
        shared = attrs.interleaved and names.out != "down"
        if isinstance(layer.format, Quantised):
            fits = layer.format.fits(shapes, 0) and not shared
            fits = fits and layer.format.scheme.matrix[0] % attrs.experts == 0
        else:
            fits = layer.format == DENSE and len(shapes[0]) == 3 and shapes[0][0] == attrs.experts
            fits = fits and all(isinstance(size, int) and size for size in shapes[0])
            fits = fits and not (shared and int(shapes[0][2 - layer.in_axis]) % 2)
        self.require(fits, f"{names.weight} is no stack of {attrs.experts} matrices of fixed size")

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        attrs, named = self.attrs, self.named_operands
        x, pairs = after_each(build, attrs.first.norms, named)[-1], type_of(named["ids"]).shape
        tokens, width = type_of(x).shape
        factors = build.reshape(build.cast(named["routing_weights"], "fp32"), (*pairs, 1))
        rows = build.reshape(build.cast(x, "fp32"), (tokens, 1, width))
        rows = build.mul(rows, factors) if attrs.weighs_input else rows
        rows = build.broadcast(rows, (*pairs, width))
        inner, *ups = (self._layer(build, index, rows) for index in range(len(attrs.layers) - 1))
        inner = build.cast(build.mul(inner, *ups) if ups else inner, attrs.inner_dtype)
        out = self._layer(build, -1, build.cast(inner, "fp32"))
        out = build.reduce(core.Sum, out if attrs.weighs_input else build.mul(out, factors), [1])
        out = build.cast(build.reshape(out, (tokens, type_of(out).shape[-1])), attrs.dtype)
        operands = [named.get(name or "") for name in epilogue.operand_names(attrs.epilogue)]
        return [epilogue.expand(build, out, attrs.epilogue, operands, axis=-1)]

    def _layer(self, build: CoreBuilder, index: int, rows: SSAValue) -> SSAValue:
        """In fp32."""
        attrs, named = self.attrs, self.named_operands
        layer, names = attrs.layers[index], attrs.names[index]
        indexing = core.Indexing(attrs.outside)
        stack = layer.format.dequantize(build, [named[name] for name in names.parts])
        sizes = attrs.features(index, {name: type_of(v).shape for name, v in named.items()})
        stack = stack if layer.format == DENSE else build.reshape(stack, (attrs.experts, *sizes))
        stack = build.transpose(stack, (0, 2, 1)) if layer.in_axis else stack
        if attrs.interleaved and names.out != "down":
            stack = build.slice(stack, 2, range(index, 2 * sizes[0], 2))
        out = build.computed(core.IndexedMatmul, rows, stack, named["ids"], attrs=indexing)
        if names.addend:
            biases = build.cast(named[names.addend], "fp32")
            out = build.add(out, build.computed(core.Take, biases, named["ids"], attrs=indexing))
        steps = [named.get(name or "") for name in names.steps]
        out = epilogue.expand(build, build.cast(out, layer.dtype), layer.epilogue, steps, axis=-1)
        return build.cast(out, "fp32")

    def describe(self) -> str:
        attrs = self.attrs
        types = {name: type_of(value) for name, value in self.named_operands.items()}
        down = Weight(attrs.layers[-1].format, 1, [types[name] for name in attrs.names[-1].parts])
        kind = f"quantised {down.format.scheme.name}" if isinstance(down.format, Quantised) else ""
        _, inner = attrs.features(-1, {name: type_.shape for name, type_ in types.items()})
        steps = epilogue.describe([step for layer in attrs.layers for step in layer.epilogue])
        return (
            f"{types['x'].text} through {types['ids'].shape[1]} of {attrs.experts} experts, "
            f"each with {inner} inner channels in {kind or down.dtype} ({steps})"
        )

    def extras(self) -> str:
        return epilogue.describe(self.attrs.epilogue)
