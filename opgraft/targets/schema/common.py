"""What the descriptors of all families share, and where our kernels beat the host's."""

from __future__ import annotations

from typing import Annotated, Generic, Literal, TypeVar, cast

import msgspec

Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]
Units = Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Rate = Annotated[float, msgspec.Meta(gt=0, le=1e12)]
Axes = tuple[Count, Count, Count]
T = TypeVar("T")


class Section(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    def _require(self, holds: bool, field: str, wanted: str) -> None:
        if not holds:
            raise ValueError(f"`{field}` is {getattr(self, field)}, and must be {wanted}")

    def _require_powers_of_two(self, *fields: str, least: int = 1) -> None:
        for field in fields:
            value = getattr(self, field)
            wanted = f"a power of two from {least} on"
            self._require(value >= least and value.bit_count() == 1, field, wanted)


class ByDType(Section, Generic[T], frozen=True):
    bf16: T
    fp16: T
    fp32: T

    def __getitem__(self, dtype: str) -> T:
        return cast(T, getattr(self, dtype))


class Limits(Section, frozen=True, kw_only=True):
    """Peak rates, for the roofline. A multiply-add counts as two operations."""

    bandwidth_gb_s: Rate | None = None
    matrix_tflops: Rate | None = None
    """For dense 16-bit operands."""
    fp32_tflops: Rate | None = None


class Tested(Section, frozen=True):
    """How far opgraft's own kernels have been tried with a built-in descriptor."""

    how: Literal["hardware", "compiled", "emulated", "planned"]
    note: str


class Descriptor(Section, frozen=True, kw_only=True, tag_field="kernels"):
    format: Literal[1]
    name: str
    description: str = ""
    detect: tuple[str, ...] = ()
    """A device gets a built-in one if it reports all of these: CPU flags, or words of its name."""
    tested: Tested | None = None


class LinearGains(Section, frozen=True):
    """Where a skinny linear beats the host's matmul. Gains are per MB of weights, by their type."""

    max_tokens: ByDType[Annotated[int, msgspec.Meta(ge=0)]]
    saved_us_per_mb: ByDType[Amount]
    one_token_saved_us_per_mb: ByDType[Amount]
    """Hosts have a kernel of their own for one token, which is harder to beat."""
    max_merged_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    """For 16-bit layers with a gate, siblings or an epilogue, which cost the host more launches."""


class ByHostKernel(Section, frozen=True):
    """A token count for each kind of `HostKernel`."""

    gemv: Annotated[int, msgspec.Meta(ge=0)] = 0
    gemm: Annotated[int, msgspec.Meta(ge=0)] = 0
    dequantize: Annotated[int, msgspec.Meta(ge=0)] = 0


class QuantisedGains(Section, frozen=True):
    """Per MB of a quantised weight. Without this table, only a dense copy is thought slower."""

    max_tokens: Annotated[int, msgspec.Meta(ge=0)]
    saved_us_per_mb: Amount
    """Where the host would write a dense copy of the weight, and read it back."""
    max_tokens_against_kernel: ByHostKernel
    saved_us_per_mb_against_kernel: Amount
    """Where it has a kernel of its own for the format."""


class NormGains(Section, frozen=True):
    saved_us_per_mb: Amount
    """Per MB of activations, where the host would also run the norm as a kernel of its own."""


class RopeGains(Section, frozen=True):
    """Over a complex product, which the host runs as several kernels. It fuses other spellings."""

    complex_saved_us: Amount
    complex_saved_us_per_mb: Amount


class ConvGains(Section, frozen=True):
    max_in_channels: Count
    """With more, arithmetic outweighs the saved pass over memory, and the host's is faster."""
    saved_us_per_mb: ByDType[Amount]
    """Per MB of results, for a channels-last input and with steps folded in."""


class CallGains(Section, frozen=True):
    """For each call. A descriptor without this table leaves the op to the host."""

    max_tokens: Annotated[int, msgspec.Meta(ge=0)]
    saved_us: ByDType[Amount]


NO_GAINS = CallGains(16, ByDType(0, 0, 0))


class NodeGains(Section, frozen=True):
    """Which ops beat onnxruntime's own nodes. They must do so at every token count."""

    linear: ByDType[bool]
    """By the type that the weights are stored in."""
    rms_norm: bool
    rope: bool
    pointwise_conv: bool
    quantised: bool = False
    decode_attention: bool = False
    layer_norm: bool = False
