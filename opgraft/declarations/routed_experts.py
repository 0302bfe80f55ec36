"""The kernels of routed experts. Each is two of a linear layer's: `first` reads x, `down` follows.

Their time follows from the ids, which the tuner does not make up, so they have no knobs.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from msgspec.structs import replace

from opgraft.common.rounding import ceil_div
from opgraft.declarations.families import CpuKernel, TritonKernel
from opgraft.declarations.kernel import Extent, Kernel, Launch, Use
from opgraft.declarations.linear.cpu import AddCodes, AddRows, DotCodes, DotRows
from opgraft.declarations.linear.triton import DenseMma, Gemm, Gemv, InWarps, Mma
from opgraft.declarations.problem import Operand, Problem, Sizes
from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.fused.routed_experts import RoutedExpertsAttrs
from opgraft.ir.schedule import Variant
from opgraft.ir.types import element_bytes
from opgraft.ir.weights import DENSE, Dense, Quantised

_DOWN = "down_"
_SUMMED_CHANNELS, _SUMMING_WARPS = 128, 4
"""Of the launch that adds up a token's experts."""


class Mixture(NamedTuple):
    tokens: int
    top_k: int
    first_outputs: int
    """The rows of weights that tiles of `first` are laid over, in one expert."""
    inner: int
    width: int

    @classmethod
    def of(cls, sizes: Sizes) -> Mixture:
        width, inner = sizes.attrs.features(-1, sizes.shapes)
        first_outputs = inner * (2 if sizes.attrs.interleaved else 1)
        return cls(sizes.tokens, sizes.shapes["ids"][-1], first_outputs, inner, width)

    @property
    def pairs(self) -> int:
        """Of a token and an expert that it chose."""
        return self.tokens * self.top_k


def as_linear(problem: Problem[RoutedExpertsAttrs], is_down: bool) -> Problem[LinearAttrs]:
    """The layers of one expert. A quantised weight still holds those of all."""
    attrs, operands = problem.attrs, dict(problem.operands)
    linear = attrs.down if is_down else attrs.first
    for theirs, ours in attrs.parts_of(is_down).items():
        operands[theirs] = part = problem.operands[ours]
        if linear.layers[0].format == DENSE:
            axis = part.contiguous_axis - 1 if part.contiguous_axis else None
            operands[theirs] = part._replace(shape=part.shape[1:], contiguous_axis=axis)
    if is_down:
        shape = problem.tokens, Mixture.of(problem.sizes).inner
        operands["x"] = Operand(attrs.inner_dtype, shape, problem.static_tokens, 1)
    return dataclasses.replace(problem, attrs=linear, operands=operands)  # type: ignore[arg-type,return-value]


class Experts(Kernel, frozen=True, kw_only=True):
    """It is stored as `first`, with the parameters of `down` under a prefix."""

    patterns = ("routed_experts",)
    kind: ClassVar[type[Kernel]]
    own: ClassVar[tuple[str, ...]] = ()
    """Its parameters beside theirs."""
    if TYPE_CHECKING:
        first: Any
        down: Any

    @classmethod
    def of(cls, first: Any, down: Any, **own: Any) -> Self:
        return cls(first.tile, first=first, down=down, **own)

    @classmethod
    def from_variant(cls, variant: Variant) -> Self:
        params = dict(variant.params)
        own = {name: params.pop(name) for name in cls.own if name in params}
        later = {key.removeprefix(_DOWN): params.pop(key) for key in [*params] if _DOWN in key}
        tile = variant.tile[0], later.pop("channels", 0)
        first = cls.kind.from_variant(Variant(cls.kind.name, variant.tile, params))
        return cls.of(first, cls.kind.from_variant(Variant(cls.kind.name, tile, later)), **own)

    @property
    def variant(self) -> Variant:
        later = {"channels": self.down.tile[1], **self.down.variant.params}
        params = self.first.variant.params | {_DOWN + key: n for key, n in later.items()}
        own = {key: n for key, n in super().arguments.items() if key in self.own}
        return Variant(self.name, self.tile, params | own)

    def grid(self, sizes: Sizes) -> Extent:
        mixture = Mixture.of(sizes)
        return mixture.pairs * ceil_div(mixture.first_outputs, self.tile[1]), 1, 1

    def resources(self, problem: Problem[Any], target: Any) -> list[Use]:
        """The larger of its two kernels' uses, but for their grids, which are not its own."""
        uses: dict[str, Use] = {}
        for is_down, kernel in enumerate((self.first, self.down)):
            for use in kernel.resources(as_linear(problem, bool(is_down)), target):
                uses[use.resource] = max(use, uses.get(use.resource, use), key=lambda u: u.used)
        most = max(launch.grid[0] for launch in self.launches(problem.sizes).values())
        return [replace(u, used=most) if "workgroups" in u.resource else u for u in uses.values()]

    def unreadable(self, attrs: Any) -> str | None:
        return self.first.unreadable(attrs.first) or self.down.unreadable(attrs.down)  # type: ignore[no-any-return]


class CpuExperts(Experts, CpuKernel, frozen=True, kw_only=True):
    """Both have the registers of `first`."""

    at_run_time = ("tile_channels", "tiles_per_task", "down_channels", "down_tiles_per_task")
    first: Any
    down: Any

    @classmethod
    def of(cls, first: Any, down: Any, **own: Any) -> Self:
        return cls(first.tile, lanes=first.lanes, first=first, down=down)

    @property
    def arguments(self) -> dict[str, int]:
        down = {"down_channels": self.down.tile[1], "down_tiles_per_task": self.down.tiles_per_task}
        return {**self.first.arguments, **down}


class ExpertsDotRows(CpuExperts, frozen=True, kw_only=True):
    name, kind, rule = "experts_dot_rows", DotRows, DotRows.rule


class ExpertsAddRows(CpuExperts, frozen=True, kw_only=True):
    name, kind, rule = "experts_add_rows", AddRows, "scaled rows of each chosen expert"


class ExpertsDotCodes(CpuExperts, frozen=True, kw_only=True):
    name, kind, rule, formats = "experts_dot_codes", DotCodes, DotCodes.rule, (Quantised,)


class ExpertsAddCodes(CpuExperts, frozen=True, kw_only=True):
    name, kind, rule, formats = "experts_add_codes", AddCodes, AddCodes.rule, (Quantised,)


class TritonExperts(Experts, TritonKernel, frozen=True, kw_only=True):
    """A workgroup takes one id and some channels, for all tokens of its tile that have that id.

    Unless it is the first of them, it ends at once.
    """

    own = ("early_steps",)
    first: Any
    down: Any
    early_steps: int | None = None
    """If given, a workgroup of `down` takes all of a token's experts and adds them up itself.

    It loads so many steps of their weights while `first` still runs.
    """

    def threads(self, target: Any) -> int:
        return int(self.first.threads(target))

    @property
    def rows_per_pair(self) -> int:
        """In the scratch buffer. `InWarps` reads tokens that follow one another."""
        return self.tile[0] if isinstance(self.first, InWarps) else 1

    def launches(self, sizes: Sizes) -> dict[str, Launch]:
        mixture, first = Mixture.of(sizes), {"main": Launch(self.grid(sizes), self.first)}
        across = ceil_div(mixture.width, self.down.tile[1])
        if self.early_steps is not None:
            return first | {"down": Launch((mixture.tokens * across, 1, 1), self.down)}
        summing = replace(self.down, tile=(1, _SUMMED_CHANNELS), warps=_SUMMING_WARPS)
        return first | {
            "down": Launch((mixture.pairs * across, 1, 1), self.down),
            "reduce": Launch((summing.tiles(mixture.tokens, mixture.width), 1, 1), summing),
        }

    def inner_size(self, sizes: Sizes) -> int:
        """What `first` writes, in fp32 elements. The results of `down` follow it, aligned."""
        mixture, size = Mixture.of(sizes), element_bytes(sizes.attrs.inner_dtype)
        return 16 * ceil_div(mixture.pairs * self.rows_per_pair * mixture.inner * size, 64)

    def scratch(self, sizes: Sizes) -> int:
        mixture = Mixture.of(sizes)
        return self.inner_size(sizes) + mixture.pairs * mixture.width * (self.early_steps is None)


class ExpertsGemv(TritonExperts, frozen=True, kw_only=True):
    name, kind, rule, formats = "experts_multiply_sum", Gemv, Gemv.rule, (Dense, Quantised)


class ExpertsGemm(TritonExperts, frozen=True, kw_only=True):
    name, kind, on_matrix_units = "experts_matrix_units", Gemm, True
    rule = "matrix units, with each chosen expert read once for a tile of tokens"


class ExpertsDenseMma(TritonExperts, frozen=True, kw_only=True):
    name, kind, rule, on_matrix_units = "experts_mma_dense", DenseMma, DenseMma.rule, True


class ExpertsMma(TritonExperts, frozen=True, kw_only=True):
    name, kind, rule, on_matrix_units = "experts_mma_codes", Mma, Mma.rule, True
    formats = (Quantised,)
