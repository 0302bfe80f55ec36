"""Linear layers that read one activation, which a norm may scale first.

Each is `alpha * (x @ weight) + beta * addend`, summed in fp32 and rounded once, then an epilogue.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import epilogue
from opgraft.ir.fused.base import FusedOp, SizeT
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.rms_norm import RmsNorm, RmsNormAttrs, normalised
from opgraft.ir.op import Attrs
from opgraft.ir.types import Dim, KernelDType, Shape, TensorType, may_be_equal, type_of


class Layer(Attrs, frozen=True):
    dtype: KernelDType
    """What the sum is rounded to. Each operand is read in its own type."""
    weight_axes: Literal["out_in", "in_out"]
    addend: bool = False
    """A bias, or any other tensor that is the same for all tokens or differs for each."""
    alpha: float = 1.0
    beta: float = 1.0
    epilogue: tuple[Step, ...] = ()

    @property
    def in_axis(self) -> int:
        return 1 if self.weight_axes == "out_in" else 0

    @property
    def result_dtype(self) -> KernelDType:
        return self.epilogue[-1].dtype if self.epilogue else self.dtype


class LayerNames(NamedTuple):
    """Those of one layer's operands and result. An absent operand has none."""

    weight: str
    addend: str | None
    steps: list[str | None]
    out: str

    @property
    def operands(self) -> list[str]:
        return [name for name in (self.weight, self.addend, *self.steps) if name]


class LinearAttrs(Attrs, frozen=True):
    layers: tuple[Layer, ...]
    norm: RmsNormAttrs | None = None

    @property
    def names(self) -> list[LayerNames]:
        prefixes = [f"layer{index}_" if index else "" for index in range(len(self.layers))]
        return [
            LayerNames(
                f"{prefix}weight",
                f"{prefix}addend" if layer.addend else None,
                epilogue.operand_names(layer.epilogue, prefix),
                f"{prefix}out",
            )
            for prefix, layer in zip(prefixes, self.layers, strict=True)
        ]

    @property
    def norm_names(self) -> dict[str, str]:
        """The norm's own name for each of its operands, with ours."""
        names = RmsNorm.operand_names(self.norm) if self.norm else ("x",)
        return {name: name if name == "x" else f"norm_{name}" for name in names}


LinearAttrsT = TypeVar("LinearAttrsT", bound=LinearAttrs)


class Layers(FusedOp[LinearAttrsT]):
    """What `linear`, `gated_mlp` and `router` share."""

    @staticmethod
    def operand_names(attrs: LinearAttrsT) -> tuple[str, ...]:
        return (*attrs.norm_names.values(), *(n for names in attrs.names for n in names.operands))

    @classmethod
    def result_shapes(
        cls, attrs: LinearAttrsT, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        return layer_shapes(attrs, dict(zip(cls.operand_names(attrs), shapes, strict=True)))

    @property
    def terms(self) -> Dim:
        return type_of(self.operands[0]).shape[-1]

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        x, attrs = types["x"], self.attrs
        self.require(bool(attrs.layers), "has no layer")
        if attrs.norm:
            self.require(not attrs.norm.residual, "its norm cannot add a residual")
            own = {name: types[ours] for name, ours in attrs.norm_names.items()}
            self.require_no(RmsNorm.mismatch(own, prefix="norm_"))
        for layer, names in zip(attrs.layers, attrs.names, strict=True):
            weight = types[names.weight]
            fits = weight.rank == 2 and x.rank >= 1
            fits = fits and may_be_equal(x.shape[-1], weight.shape[layer.in_axis])
            self.require(fits, f"{names.weight} {weight.text} does not fit x {x.text}")
            result = (*x.shape[:-1], weight.shape[1 - layer.in_axis])
            if names.addend:
                addend = types[names.addend]
                what = f"{names.addend} {addend.text} does not fit the result"
                self.require(_can_be_added(addend.shape, result), what)
            self.require_no(epilogue.mismatch(names.steps, types, result, axis=-1))

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        attrs, named = self.attrs, self.named_operands
        x, results = named["x"], []
        if attrs.norm:
            (x,) = normalised(build, attrs.norm, {k: named[v] for k, v in attrs.norm_names.items()})
        for layer, names in zip(attrs.layers, attrs.names, strict=True):
            weight = build.cast(named[names.weight], "fp32")
            if layer.weight_axes == "out_in":
                weight = build.transpose(weight, (1, 0))
            addend = build.cast(named[names.addend], "fp32") if names.addend else None
            scales = core.Scales(layer.alpha, layer.beta)
            out = build.cast(
                build.matmul(build.cast(x, "fp32"), weight, addend, scales), layer.dtype
            )
            operands = [named[name] if name else None for name in names.steps]
            results.append(epilogue.expand(build, out, layer.epilogue, operands, axis=-1))
        return results

    def describe(self) -> str:
        types = {name: type_of(value).text for name, value in self.named_operands.items()}
        return ", ".join(
            f"{types['x']} @ {types[names.weight]}{'.T' if layer.weight_axes == 'out_in' else ''}"
            + (f" + {types[names.addend]}" if names.addend else "")
            for layer, names in zip(self.attrs.layers, self.attrs.names, strict=True)
        )

    def extras(self) -> str:
        return epilogue.describe([step for layer in self.attrs.layers for step in layer.epilogue])


class Linear(Layers[LinearAttrs]):
    name = "fused.linear"
    attrs_type = LinearAttrs


def layer_shapes(
    attrs: LinearAttrs, shapes: Mapping[str, Sequence[SizeT]]
) -> dict[str, tuple[Sequence[SizeT], str]]:
    tokens = shapes["x"][:-1]
    return {
        names.out: ((*tokens, shapes[names.weight][1 - layer.in_axis]), layer.result_dtype)
        for layer, names in zip(attrs.layers, attrs.names, strict=True)
    }


def _can_be_added(addend: Shape, result: Shape) -> bool:
    tokens, channels = addend[:-1], addend[-1:]
    return (
        len(addend) <= len(result)
        and (tokens == result[:-1] or all(dim == 1 for dim in tokens))
        and channels in ((), (1,), result[-1:])
    )
