"""What a kernel's declaration states, and the table of all declarations."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from opgraft.common.rounding import ceil_div
from opgraft.declarations.problem import Problem, Sizes
from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.schedule import Family, Variant
from opgraft.ir.weights import Dense, WeightFormat
from opgraft.targets.schema.common import Count

Extent = tuple[int, int, int]
Knobs = Mapping[str, int]

KERNELS: dict[tuple[str, str], dict[str, type[Kernel]]] = {}
"""By family and pattern, and then by name. A subclass of `Kernel` that has a name is in it."""


class Use(msgspec.Struct, frozen=True):
    resource: str
    used: int
    limit: int | None
    """None if the descriptor does not give it."""


class Launch(NamedTuple):
    grid: Extent
    kernel: Any
    """The parameters that it is compiled with."""


class Knob(NamedTuple):
    start: int
    """What the rule takes."""
    tried: Sequence[int]
    """By the tuner, in rising order."""
    valid: Container[int]
    """All that the kernel is right for. A stored entry may hold any of these."""
    off: int | None = None
    """If given, an entry that does not name the knob was timed with this value."""


class Kernel(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A subclass's fields are its parameters. Their keys and their order are a stored format."""

    family: ClassVar[Family]
    name: ClassVar[str]
    """As schedules, plans and tuning files spell it."""
    patterns: ClassVar[tuple[str, ...]]
    """The fused ops that it runs. Its code is in `kernels/<family>/<the first of them>.py`."""
    launcher: ClassVar[str]
    """The module of `runtime/launchers/` that runs it on torch tensors."""
    formats: ClassVar[tuple[type[WeightFormat], ...]] = (Dense,)
    rule: ClassVar[str] = ""
    """How a plan describes it."""
    on_matrix_units: ClassVar[bool] = False
    splits_weight: ClassVar[bool] = False

    tile: tuple[Count, Count]
    """The tokens and output channels that one workgroup, CPU task or WGSL thread computes."""
    approximation: str = ""

    def __init_subclass__(cls) -> None:
        for pattern in cls.patterns if "name" in vars(cls) else ():
            KERNELS.setdefault((cls.family, pattern), {})[cls.name] = cls

    @classmethod
    def from_variant(cls, variant: Variant) -> Self:
        fields = {**variant.params, "tile": variant.tile, "approximation": variant.approximation}
        return msgspec.convert(fields, cls, strict=False)

    @property
    def arguments(self) -> dict[str, int]:
        """Its tile and its parameters, under the names that its code has for them."""
        own = {name: n for name, n in msgspec.structs.asdict(self).items() if isinstance(n, int)}
        return {"tile_tokens": self.tile[0], "tile_channels": self.tile[1], **own}

    @property
    def variant(self) -> Variant:
        """Its stored form."""
        fields = msgspec.to_builtins(self).items()
        params = {key: int(value) for key, value in fields if key not in Kernel.__struct_fields__}
        return Variant(self.name, self.tile, params, approximation=self.approximation)

    def results(self, sizes: Sizes) -> list[tuple[int, int]]:
        """The rows and channels of each matrix that tiles are laid over."""
        return [(sizes.tokens, sizes.shapes["x"][-1])]

    def tiles(self, rows: int, channels: int = 1) -> int:
        return ceil_div(rows, self.tile[0]) * ceil_div(channels, self.tile[1])

    def grid(self, sizes: Sizes) -> Extent:
        """Of the main launch, in workgroups or CPU tasks."""
        return sum(self.tiles(*result) for result in self.results(sizes)), 1, 1

    def launches(self, sizes: Sizes) -> dict[str, Launch]:
        """In order. One is named `main`."""
        return {"main": Launch(self.grid(sizes), self)}

    def workgroup(self, target: Any) -> Extent:
        return 1, 1, 1

    def resources(self, problem: Problem[Any], target: Any) -> list[Use]:
        """Rules, the tuner's candidates and stored entries are all held to this one account."""
        raise NotImplementedError(f"{self.name} declares no resources")

    def excess(self, problem: Problem[Any], target: Any, tokens: int | None = None) -> str | None:
        """Names a limit that it would pass, at `tokens` or else at the traced count."""
        for use in self.resources(problem.at(tokens), target):
            if use.limit is not None and use.used > use.limit:
                return f"it needs {use.used} {use.resource}, and the target has {use.limit}"
        return None

    def unreadable(self, attrs: object) -> str | None:
        """Names a weight format that it has no loader for."""
        for layer in attrs.layers if isinstance(attrs, LinearAttrs) else ():
            if not isinstance(layer.format, self.formats):
                return f"the {self.family} kernel {self.name} reads no {layer.format.tag} weight"
        return None

    def knobs(self, problem: Problem[Any], target: Any) -> dict[str, Knob]:
        """What the tuner may change: fields, `tile_tokens` and `tile_channels`."""
        return {}

    def tuned(self, values: Knobs, problem: Problem[Any], target: Any) -> Self:
        """With a valid value for each knob, made to fit each other but not yet the device."""
        fields = dict(values)
        tile = fields.pop("tile_tokens", self.tile[0]), fields.pop("tile_channels", self.tile[1])
        return replace(self, tile=tile, **fields)

    def worth_trying(self, problem: Problem[Any], target: Any) -> bool:
        return True


def kernel_for(family: str, pattern: str, variant: Variant) -> Kernel:
    """Raises `ValueError` for a kernel or a parameter that is not declared."""
    if not (kind := KERNELS.get((family, pattern), {}).get(variant.kernel)):
        raise ValueError(f"there is no {family} kernel {variant.kernel!r} for {pattern}")
    try:
        return kind.from_variant(variant)
    except msgspec.ValidationError as error:
        raise ValueError(f"the {family} kernel {variant.kernel}: {error}") from None


class Space:
    """The ways to tile one kernel for one problem, in the words of a tuning file."""

    def __init__(self, ruled: Kernel, problem: Problem[Any], target: Any) -> None:
        self.kernel, self._ruled, self._setting = ruled.name, ruled, (problem, target)
        keys = dict(zip(ruled.__struct_fields__, ruled.__struct_encode_fields__, strict=True))
        self._knobs = ruled.knobs(problem, target)
        self.knobs = {keys.get(field, field): knob for field, knob in self._knobs.items()}
        self.start = {key: knob.start for key, knob in self.knobs.items()}

    def build(self, values: Knobs) -> Kernel:
        fields = {field: values[key] for field, key in zip(self._knobs, self.knobs, strict=True)}
        return self._ruled.tuned(fields, *self._setting)

    def worth_trying(self, kernel: Kernel) -> bool:
        return kernel.worth_trying(*self._setting)


def one_of(start: int, values: Sequence[int], off: int | None = None) -> Knob:
    tried = sorted({int(start), *values})
    return Knob(int(start), tried, tried, off)


def powers(start: int, least: int, most: int) -> Knob:
    return one_of(start, [1 << n for n in range(least.bit_length() - 1, most.bit_length())])


def any_size(start: int, tried: Sequence[int], most: int, off: int | None = None) -> Knob:
    return Knob(start, sorted({start, *tried}), range(1, max(most, start) + 1), off)
